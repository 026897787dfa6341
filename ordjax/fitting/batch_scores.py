"""The scores of the rows of many data sets, each at its own estimates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ordjax.backend import elementwise
from ordjax.core.jacobian import Jacobian, few_groups
from ordjax.core.likelihood import Likelihood, Place, level_map, place_between
from ordjax.design.design import stacked
from ordjax.fitting.jobs import Batch, Solution


@dataclass(frozen=True, eq=False)
class Stacked:
    """A `Batch` that shares nothing."""

    x: list[np.ndarray]
    y: np.ndarray
    weights: np.ndarray | None
    sizes: np.ndarray
    places: np.ndarray
    """Where each row is in a `Sampling`."""

    @classmethod
    def of(cls, batch: Batch, places: np.ndarray) -> Stacked:
        def unshared(values: np.ndarray) -> np.ndarray:
            return values if values.shape[-1] == len(places) else np.tile(values, len(batch))

        weights = None if batch.weights is None else unshared(batch.weights)
        return cls(list(map(unshared, batch.x)), unshared(batch.y), weights, batch.sizes, places)

    @cached_property
    def owner(self) -> np.ndarray:
        return np.arange(len(self.sizes)).repeat(self.sizes)

    def frequencies(self) -> np.ndarray:
        return np.ones(len(self.places)) if self.weights is None else self.weights

    def datasets(self, span: slice) -> Stacked:
        first = self.sizes[: span.start].sum()
        return self._rows(slice(first, first + self.sizes[span].sum()), self.sizes[span])

    def with_weight(self) -> Stacked:
        """Without the rows of no weight."""
        if self.weights is None or self.weights.all():
            return self
        rows = np.flatnonzero(self.weights)
        return self._rows(rows, np.bincount(self.owner[rows], minlength=len(self.sizes)))

    def _rows(self, rows: slice | np.ndarray, sizes: np.ndarray) -> Stacked:
        weights = None if self.weights is None else self.weights[rows]
        return Stacked(
            [x[rows] for x in self.x], self.y[:, rows], weights, sizes, self.places[rows]
        )


ByUnit = Callable[[Stacked, np.ndarray], Iterator[tuple[np.ndarray, np.ndarray]]]


def whitened_scores(
    likelihood: Likelihood, rows: Stacked, fits: Solution, factor: np.ndarray, by_unit: ByUnit
) -> np.ndarray:
    """(SR)'(SR) of each data set, for its units' scores S and its `factor` R."""
    rows, band = rows.with_weight(), likelihood.band
    meat = np.zeros((len(factor), factor.shape[2], factor.shape[2]))
    if not len(rows.places):
        return meat
    with np.errstate(all="ignore"):
        places = _places(likelihood, rows, fits.present)
        scores, at_cuts = _scores(likelihood, rows, fits.point, places)
        if band:  # A row has only two of the intercepts, so it is whitened before it is summed.
            ends = [factor[rows.owner, cut].T for cut in places[0].cuts]
            whitened = (_padded(scores.T, rows.sizes) @ factor[:, band:])[_filled(rows.sizes)]
            scores = whitened.T + at_cuts[0] * ends[0] + at_cuts[1] * ends[1]
        for terms, sizes in by_unit(rows, scores):
            whitened = _padded(terms, sizes) if band else _padded(terms, sizes) @ factor
            meat += whitened.mT @ whitened
    return meat


def _places(likelihood: Likelihood, rows: Stacked, present: np.ndarray) -> list[Place]:
    if present.all():
        return likelihood.places(rows.y)
    each, places = likelihood.by_outcome(present), []
    for y, levels, merged in zip(rows.y, likelihood.levels, map(level_map, each), strict=True):
        floor, ceiling = (merged[:, i].take(rows.owner * (levels + 1) + y) for i in range(2))
        places.append(place_between(floor, ceiling, levels))
    return places


def _scores(
    likelihood: Likelihood, rows: Stacked, points: np.ndarray, places: list[Place]
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients (parameters, rows) past any band, and those in the first two slots."""
    x, cuts, slots = stacked(rows.x, len(rows.places)), likelihood.cuts(places), []
    for predictor, at in zip(likelihood.predictors, cuts, strict=True):
        values = np.zeros((len(at), x.shape[1]))
        values += 0 if predictor.offset is None else x[predictor.offset]
        for term in predictor.terms:
            tables = term.table(points).swapaxes(0, 1)
            if term.variation == "uniform":
                values += _row_products(tables[..., 0], term.covariates(x), rows.sizes)
                continue
            for value, cut in zip(values, at, strict=True):
                own = tables.reshape(len(tables), -1).take(
                    rows.owner * predictor.cuts + cut, axis=1
                )
                value += own[0] if term.columns is None else (own * term.covariates(x)).sum(0)
        slots += list(values)
    first = elementwise.gradient(likelihood.row_model, slots, places)
    jacobian = Jacobian.at(likelihood, few_groups(likelihood), x, places)
    return jacobian.transposed_times(first, range(likelihood.band, likelihood.size)), first[:2]


def _row_products(slopes: np.ndarray, x: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each row's x'b, from each data set's slopes (columns, data sets)."""
    if sizes.min() == sizes.max():
        return (slopes.T[:, None] @ x.reshape(len(x), len(sizes), -1).swapaxes(0, 1)).ravel()
    return np.einsum("cr,cr->r", slopes.repeat(sizes, 1), x)


def _filled(sizes: np.ndarray) -> np.ndarray:
    return np.arange(sizes.max()) < sizes[:, None]


def _padded(terms: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """From the data sets' terms end to end to (data sets, most, ...), filled up with zeros."""
    if sizes.min() == sizes.max():
        return terms.reshape(len(sizes), sizes[0], terms.shape[1])
    padded = np.zeros((terms.shape[1], len(sizes) * sizes.max()))
    padded[:, np.flatnonzero(_filled(sizes))] = terms.T
    return padded.T.reshape(len(sizes), sizes.max(), -1)
