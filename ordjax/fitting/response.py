"""The distribution of the outcomes at given covariates: predictions, their errors, and draws.

An x is a list of the likelihood's columns, or an array (columns, rows), in the user's units.
"""

import math
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ordjax.backend import elementwise, resources
from ordjax.backend.compiling import jit
from ordjax.backend.rowwise import in_blocks, map_rows, row_slack
from ordjax.core.cells import dependence
from ordjax.core.likelihood import BANDED_FROM, Likelihood, every_cell
from ordjax.core.links import LINKS
from ordjax.design.design import stacked
from ordjax.errors import ModelError
from ordjax.fitting import outcome_draws
from ordjax.fitting.covariance import Covariance
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.events import Above, Cells, Events
from ordjax.fitting.interpolation import nodes_for
from ordjax.fitting.mixing import Mixing, mixing_of
from ordjax.fitting.quantity import Estimated, Gap, Matrix, Quantity, of_values
from ordjax.fitting.sandwich import with_intercepts

NEGATIVE = -1e-10
"""Above this, a negative slack is a zero on the boundary, rounded."""


class Response:
    """The model at some estimates, and at the `rows` rows of an x.

    Random `effects` are averaged over, at "zero", or those of the "groups" whose codes x holds.
    """

    def __init__(self, estimates: Estimates, x: Any, rows: int, effects: str = "average") -> None:
        self.likelihood, coordinates, self._params = estimates.working
        self._covariance, self.rows = estimates.covariance, rows
        self._x = coordinates.apply(stacked(x, rows))
        self._mixing, self._fixed = mixing_of(estimates, self._x, effects), Mixing(estimates)

    def raw_probabilities(self, part: int | None = None) -> np.ndarray:
        """(rows, cells), or one outcome's (rows, levels). Negative ones are included."""
        cells = Cells(self.likelihood, part)
        table = np.empty((self.rows, len(cells)))

        def given(x: np.ndarray) -> list[np.ndarray]:
            return [cells.derivatives(cells.slots(self._params, x), 0)[0].T]

        def fill(x: np.ndarray, block: np.ndarray) -> None:
            block[...] = self._mixing.mean(given, x)[0].T

        list(in_blocks(fill, self._x, table.T, per_row=4 * len(cells) * self._mixing.nodes))
        return table

    def given(self, x: np.ndarray) -> np.ndarray:
        """The x of a fixed model with the groups' effects, or else with none."""
        return self._mixing.given(x)

    def invalid(self, part: int | None = None) -> np.ndarray:
        """The rows with a negative probability in one outcome's margin, or by default anywhere."""
        return invalid_rows(Cells(self.likelihood, part).modelled, self._params, self._x)

    def gaps(self) -> np.ndarray:
        """Each row's `Gap`: why it has no distribution, if so."""
        gaps = np.zeros(self.rows, int)
        if self._covariance.is_deficient:
            band = self.likelihood.band
            events = Above(self.likelihood, 0, np.full((1, band), 1 / band)) if band else None
            gaps = self.of_events(events or Cells(self.likelihood)).gap.max(1)
        return np.where(self.invalid(), Gap.INVALID, of_values(gaps))

    def of_events(self, events: Events) -> Estimated:
        """The events' outputs (rows, outputs)."""
        nodes = None if events.matrix is None else nodes_for(self.likelihood, self._params, self._x)
        if nodes is None or len(nodes.params) * events.outputs > self.rows:
            return self._assessed(partial(self._linearised, events), events.outputs, events.unit)
        # A gradient is then a combination of one row of a basis per node and per other parameter.
        band, count = nodes.weights.shape
        at_nodes = Above(nodes.likelihood, 0, events.matrix @ nodes.weights)
        size = len(nodes.params)
        (weights,) = events.matrix
        basis = np.eye(size, self.likelihood.size, band - count)
        basis[:count] = 0
        basis[:count, :band] = (nodes.weights * weights[:, None]).T.toarray()

        def block(x: np.ndarray) -> Quantity:
            probabilities, slopes = at_nodes.derivatives(at_nodes.slots(nodes.params, x), 1)
            gradients = at_nodes.gradients(slopes, x)
            gradients[:, 0, :count] = slopes[0].T
            return Quantity(at_nodes.combined(probabilities).T, gradients)

        return self._in_blocks(self._covariance.in_basis(basis), block, 8 * size, events.unit)

    def conditional(self, part: int) -> Estimated:
        """Each cell's share (rows, cells) of the probability of the other outcome's level."""
        cells = Cells(self.likelihood)

        def block(x: np.ndarray) -> Quantity:
            probabilities, gradients = self._linearised(cells, x)
            tables = np.concatenate([probabilities[..., None], gradients], 2)
            tables = tables.reshape(len(tables), *self.likelihood.levels, tables.shape[2])
            given = tables.sum(1 + part, keepdims=True)
            shares = tables[..., :1] / given[..., :1]
            slopes = (tables - shares * given)[..., 1:] / given[..., :1]
            return Quantity(shares.reshape(probabilities.shape), slopes.reshape(gradients.shape))

        return self._assessed(block, len(cells))

    def link_gaps(self, part: int, cuts: np.ndarray) -> np.ndarray:
        """The `Gap` (rows, cuts) of the link's argument itself, which may be infinite."""
        if not self._covariance.is_deficient:
            return np.zeros((self.rows, len(cuts)), int)
        cuts = np.tile(cuts[:, None], self.rows)
        return of_values(self.link_arguments(part, cuts, unit=1.0).gap)

    def link_arguments(self, part: int, cuts: np.ndarray, unit: float | None = None) -> Estimated:
        """The link's argument (rows, count) at each row's own cuts (count, rows).

        By default, a change in it matters only as far as it moves the probability.
        """
        margin, params, band = self.likelihood.margins[part], self._params, self.likelihood.band
        terms = margin.location.terms[1:] if band else margin.location.terms

        def given(x: np.ndarray, cut: np.ndarray) -> tuple[np.ndarray, Matrix]:
            value = margin.at_cut(params, x, cut)
            gradient = np.zeros((self.likelihood.size - band, len(cut)))
            for term in terms:
                design = margin.rescaled(term.design(x, cut), params, x)
                gradient[term.params.start - band : term.params.stop - band] = design
            for term in margin.scale.terms if margin.scale else ():
                gradient[term.params.start - band : term.params.stop - band] = (
                    -value * term.covariates(x)
                )
            gradients = gradient.T
            if band:
                stretch = margin.rescaled(np.ones((1, len(cut))), params, x)[0]
                gradients = with_intercepts(band, cut, stretch, gradients)
            return value, gradients

        def block(x: np.ndarray, cuts: np.ndarray) -> Estimated:
            value, gradients = self._on_link(part, given, x.repeat(len(cuts), 1), cuts.T.ravel())
            above, below = elementwise.sides(margin.link, value := value.reshape(-1, len(cuts)))
            quantity = Quantity(value, gradients)
            return self._mixing.assess(self._covariance, quantity, x, unit or 1 / (above * below))

        per_row = 4 * len(cuts) * (self.likelihood.size - band + 4) * self._mixing.nodes
        return _joined(in_blocks(block, self._x, cuts.astype(np.int32), per_row=per_row))

    def log_global_odds(self) -> Estimated:
        """The association (rows, pairs of cuts)."""
        association = self.likelihood.association
        assert association is not None

        def block(x: np.ndarray) -> Quantity:
            gradients = np.zeros((x.shape[1], association.cuts, self.likelihood.size))
            for term, cut in product(association.terms, range(association.cuts)):
                gradients[:, cut, term.params] = term.design(x, np.full(x.shape[1], cut)).T
            return Quantity(association.at_every_cut(self._params, x).T, gradients)

        return self._assessed(block, association.cuts)

    def above(self, part: int, cuts: np.ndarray) -> np.ndarray:
        """P(above) and P(below), on a first axis, at each row's own cuts (..., rows)."""
        margin = self.likelihood.margins[part]

        def given(x: np.ndarray, cuts: np.ndarray) -> list[np.ndarray]:
            arguments = np.array([margin.at_cut(self._params, x, cut) for cut in cuts])
            return [elementwise.sides(margin.link, arguments).T]

        def block(x: np.ndarray, cuts: np.ndarray) -> np.ndarray:
            return self._mixing.mean(given, x, cuts)[0].T

        flat = cuts.reshape(math.prod(cuts.shape[:-1]), self.rows)
        per_row = (2 * len(self._x) + 8 * len(flat)) * self._mixing.nodes
        sides = map_rows(block, self._x, flat, per_row=per_row)
        return sides.reshape(2, *cuts.shape)

    def cuts_above(self, part: int, latent: np.ndarray) -> np.ndarray:
        """How many of each row's link arguments exceed values (count, rows), by bisection."""
        margin = self.likelihood.margins[part]

        def given(x: np.ndarray, cut: np.ndarray) -> list[np.ndarray]:
            return [margin.at_cut(self._params, x, cut)]

        def block(x: np.ndarray, latent: np.ndarray) -> np.ndarray:
            x, values = np.tile(x, len(latent)), latent.ravel()
            count = np.zeros(len(values), np.int32)
            for bit in reversed(range(margin.levels.bit_length())):
                more = np.minimum(count + (1 << bit), margin.levels - 1)
                count = np.where(self._on_link(part, given, x, more - 1)[0] > values, more, count)
            return count.reshape(latent.shape)

        return map_rows(
            block, self._x, latent, per_row=len(latent) * (len(self._x) + 8) * self._mixing.nodes
        )

    def valid_probabilities(self) -> np.ndarray:
        """(rows, cells), for drawing from."""
        self._require_valid()
        return self.raw_probabilities().clip(0)

    def sampler(self) -> outcome_draws.Sampler:
        """What draws outcomes at these rows, with new effects for the groups that x holds."""
        likelihood = self.likelihood
        if likelihood.effects and self._mixing.nodes > 1:
            return outcome_draws.InGroups.of(likelihood.effects, self._x, self._sampler_given)
        if len(likelihood.levels) == 1 and likelihood.levels[0] >= BANDED_FROM:
            self._require_valid()
            return outcome_draws.ManyLevels(self._levels_at, self.rows)
        edges, codes = self.valid_probabilities().T.cumsum(0)[:-1], every_cell(likelihood.levels)
        return outcome_draws.Cells(edges, codes, np.zeros((len(codes), self.rows), np.int32))

    def _sampler_given(self, x: np.ndarray) -> outcome_draws.Sampler:
        given = copy(self)
        given._x, given._mixing = x, self._fixed
        return given.sampler()

    def _levels_at(self, uniform: np.ndarray) -> np.ndarray:
        latent = LINKS[self.likelihood.margins[0].link].quantile(1 - uniform, np)
        return self.cuts_above(0, latent)[:, None]

    def _require_valid(self) -> None:
        if self.invalid().any():
            raise ModelError(
                "This needs a distribution in every row, and the model gives some rows a negative "
                "probability."
            )

    def _assessed(
        self, function: Callable[[np.ndarray], Quantity], outputs: int, unit: Any = 1.0
    ) -> Estimated:
        size = outputs * self.likelihood.size
        if size > 4_000_000:
            raise ModelError(
                f"Intervals for all {outputs:,} levels at once are too many. Use exceedance, "
                "quantiles or mean."
            )
        per_row = size + 4 * self.likelihood.cells
        return self._in_blocks(self._covariance, function, per_row * self._mixing.nodes, unit)

    def _in_blocks(
        self, covariance: Covariance, function: Callable[..., Quantity], per_row: int, unit: Any
    ) -> Estimated:
        def block(x: np.ndarray) -> Estimated:
            return self._mixing.assess(covariance, function(x), x, unit)

        return _joined(in_blocks(block, self._x, per_row=per_row))

    def _linearised(self, events: Events, x: np.ndarray) -> Quantity:
        def given(x: np.ndarray) -> Quantity:
            probabilities, slopes = events.derivatives(events.slots(self._params, x), 1)
            return Quantity(events.combined(probabilities).T, events.gradients(slopes, x))

        return Quantity(*self._mixing.mean(given, x))

    def _on_link(self, part: int, function: Callable[..., Any], *arrays: np.ndarray) -> list[Any]:
        """A function's link arguments and any gradients. What is averaged is the probability."""
        if self._mixing.nodes == 1:
            return self._mixing.mean(function, *arrays)
        link = self.likelihood.margins[part].link

        def as_probability(*arrays: np.ndarray) -> list[np.ndarray]:
            argument, *gradients = function(*arrays)
            jet = elementwise.above(link, [argument])
            return [jet.value, *(jet.first.T * gradient for gradient in gradients)]

        probability, *gradients = self._mixing.mean(as_probability, *arrays)
        argument = LINKS[link].quantile(probability.clip(1e-300, 1 - 1e-16), np)
        return [
            argument,
            *(each / elementwise.above(link, [argument]).first.T for each in gradients),
        ]


def link_probability(link: str, arguments: np.ndarray) -> np.ndarray:
    """The link's distribution function."""
    return elementwise.sides(link, arguments)[0]


def joint_probability(u: np.ndarray, v: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
    """Plackett's probability of both of two events, whose own are u and v."""
    with resources.locally():
        return u * v * np.asarray(_dependence(u, 1 - u, v, 1 - v, log_odds))


_dependence = jit(dependence)


def invalid_rows(likelihood: Likelihood, params: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Which rows have a negative probability, found without computing them all."""
    if not likelihood.can_be_invalid:
        return np.zeros(x.shape[1], bool)
    return row_slack(likelihood, params, x) < NEGATIVE


def _joined(blocks: Iterator[Estimated]) -> Estimated:
    return Estimated(*map(np.concatenate, zip(*blocks, strict=True)))
