"""What models predict of one outcome in each row, reduced to what their scores need.

Several models, such as a bootstrap's refits, are taken together on a first axis.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ordjax.backend import elementwise
from ordjax.backend.rowwise import in_blocks, map_rows
from ordjax.core.likelihood import Likelihood, Margin, RowModel, level_map, place_of
from ordjax.core.predictors import Predictor, Term
from ordjax.fitting.held_out import nearest_present
from ordjax.fitting.interpolation import Nodes, nodes_for
from ordjax.fitting.sandwich import sum_by


class Forecasts(NamedTuple):
    """Arrays (models, rows)."""

    mean: np.ndarray
    """The mean outcome, or anything that rises with it."""
    rps: np.ndarray
    """The mean over the cuts of (P(Y > cut) - [y > cut])^2."""
    probability: np.ndarray
    """Of the row's own level."""

    @classmethod
    def of_table(cls, table: np.ndarray, y: np.ndarray, scores: np.ndarray) -> Forecasts:
        """From one model's probabilities (rows, levels)."""
        above = table[:, :0:-1].cumsum(1).T[None, ::-1]
        return cls(np.diff(scores) @ above, _rps(above, y), table[None, np.arange(len(y)), y])


class Models(NamedTuple):
    """One outcome's margin under several estimates, at the same rows. Not for random effects."""

    likelihood: Likelihood
    part: int
    points: np.ndarray
    """(models, parameters)"""
    present: np.ndarray
    """(models, levels): those that a model's own data had. It gives the others no probability."""
    x: np.ndarray
    """(columns, rows)"""

    @property
    def margin(self) -> Margin:
        return self.likelihood.margins[self.part]

    @property
    def is_shift(self) -> bool:
        """Do the covariates move all the cuts alike, as under proportional odds?"""
        return self.margin.scale is None and not self.margin.can_cross

    def some(self, models: Any) -> Models:
        return self._replace(points=self.points[models], present=self.present[models])

    def linear(self) -> tuple[np.ndarray, np.ndarray]:
        """For a shift, x'beta (models, rows) with any offset, centred so that it keeps its digits.

        With it come its intercepts (models, cuts), which are NaN for a model that lacks a level.
        """
        location, centre = self.margin.location, self.x.mean(1, keepdims=True)
        intercepts = _sum(location, location.terms, self.points, centre)[..., 0]
        values = _sum(location, location.terms[1:], self.points, self.x - centre)[:, 0]
        return values, np.where(self.present.all(1, keepdims=True), intercepts, np.nan)

    def arguments(self, cuts: np.ndarray) -> np.ndarray:
        """The link's argument (models, cuts, rows), which is infinite past a model's levels."""
        x, edges = self.x, level_map(self.present)[:, 2, cuts + 1]
        values = np.empty((*edges.shape, x.shape[1]))
        for (i, j), edge in np.ndenumerate(edges):
            values[i, j] = -np.inf if edge else np.inf
            if 0 < edge < self.margin.levels:
                values[i, j] = self.margin.at_cut(self.points[i], x, np.full(x.shape[1], edge - 1))
        return values

    def forecasts(self, y: np.ndarray, scores: np.ndarray) -> Forecasts:
        """For rows at the levels y, whose values are the `scores`."""
        x = self.x
        if nodes_for(self.likelihood, self._filled(0), x[:, :1000]) is None:
            per_row = len(self.points) * self.margin.levels
            return map_rows(lambda x, y: self._at_cuts(x, y, scores), x, y, per_row=per_row)
        each = (self._at_nodes(i, x, y, scores) for i in range(len(self.points)))
        return Forecasts(*map(np.array, zip(*each, strict=True)))

    def _at_cuts(self, x: np.ndarray, y: np.ndarray, scores: np.ndarray) -> Forecasts:
        margin = self.margin
        table = _sum(margin.location, margin.location.terms, self.points, x)
        if margin.scale is not None:
            table *= np.exp(-_sum(margin.scale, margin.scale.terms, self.points, x))
        above = np.empty((len(table), margin.levels + 1, len(y)))
        above[:, 0], above[:, 1:-1], above[:, -1] = 1, elementwise.sides(margin.link, table)[0], 0
        lacking = ~self.present.all(1)
        for i in np.flatnonzero(lacking).tolist():
            above[i] = above[i, level_map(self.present[i])[2]]
        flat, own = above.reshape(len(above), -1), y * len(y) + np.arange(len(y))
        probability, above = flat.take(own, 1) - flat.take(own + len(y), 1), above[:, 1:-1]
        # That difference loses the digits of a small probability, and has none for an absent level.
        for i in np.flatnonzero(lacking | (probability < 1e-7).any(1)).tolist():
            probability[i] = self._probability(i, x, y)
        return Forecasts(np.diff(scores) @ above, _rps(above, y), probability)

    def _at_nodes(self, i: int, x: np.ndarray, y: np.ndarray, scores: np.ndarray) -> Forecasts:
        """One model's, in linear time.

        P(Y > cut) is W p for the probabilities p at a few nodes. So its sum of squares over the
        cuts is p'W'W p, and its sum below y is p times a running sum of W's rows.
        """
        nodes = nodes_for(self.likelihood, self._filled(i), x)
        assert isinstance(nodes, Nodes)
        first, last = np.flatnonzero(self.present[i])[[0, -1]]
        weights = nodes.weights[level_map(self.present[i])[2, first + 1 : last + 1] - 1]
        inside, order = y.clip(first, last) - first, np.argsort(y)
        first_above = inside[order].searchsorted(np.arange(last - first), "right")
        steps = sum_by(first_above, np.ones(last - first), weights)
        steps.resize(len(y) + 1, weights.shape[1])
        gram, rises = weights.T @ weights, np.diff(scores)[first:last] @ weights
        mean, squares = np.empty((2, len(y)))
        running, done = np.zeros((1, weights.shape[1])), 0

        def at_nodes(x: np.ndarray) -> np.ndarray:
            arguments = nodes.likelihood.margins[0].at_every_cut(nodes.params, x)
            return elementwise.sides(self.margin.link, arguments)[0]

        for above in in_blocks(at_nodes, x[:, order], per_row=2 * weights.shape[1]):
            block, done = slice(done, done + above.shape[1]), done + above.shape[1]
            running = running[-1] + steps[block].toarray().cumsum(0)
            mean[order[block]] = rises @ above
            squares[order[block]] = ((gram @ above - 2 * running.T) * above).sum(0)
        rps = (squares + inside + abs(y - first - inside)) / (self.margin.levels - 1)
        return Forecasts(mean, rps, self._probability(i, x, y))

    def _filled(self, i: int) -> np.ndarray:
        """A model's parameters, with a neighbour's intercept for each level that it lacks."""
        point, kept = self.points[i].copy(), np.flatnonzero(self.present[i])[1:] - 1
        cuts = np.arange(self.likelihood.band)
        point[cuts] = point[kept[kept.searchsorted(cuts).clip(max=len(kept) - 1)]]
        return point

    def _probability(self, i: int, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        margin, present = self.margin, self.present[i]
        place = place_of(nearest_present(present)[y], margin.levels, level_map(present))
        arguments = [margin.at_cut(self.points[i], x, cut) for cut in place.cuts]
        return elementwise.probability(RowModel((margin.link,), (False,)), arguments, [place])


def _sum(
    predictor: Predictor, terms: Sequence[Term], points: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """Some terms and the offset, as (models, cuts, rows), or with one cut if they do not vary."""
    total = np.zeros((len(points), 1, x.shape[1]))
    total += 0 if predictor.offset is None else x[predictor.offset]
    for term in reversed(terms):  # The intercepts last, so that the sum stays small until then.
        table = term.table(points)
        total = total + (
            np.tensordot(table, term.covariates(x), (1, 0)) if term.columns else table.mT
        )
    return total


def _rps(above: np.ndarray, y: np.ndarray) -> np.ndarray:
    errors = above - (y > np.arange(above.shape[1])[:, None])
    return np.einsum("mkn,mkn->mn", errors, errors) / above.shape[1]
