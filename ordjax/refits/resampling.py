"""Refits of a fit's own rows under other weights or outcomes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.core.likelihood import every_cell
from ordjax.design.design import Design
from ordjax.design.grouping import group_codes, patterns
from ordjax.errors import ModelError
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import Batch, Job, Solution
from ordjax.fitting.response import Response
from ordjax.fitting.sandwich import Sampling
from ordjax.fitting.warm_start import warm_start
from ordjax.refits import draws


class Units(NamedTuple):
    """What is resampled: clusters, or the observations of the rows, with equal rows merged."""

    rows: np.ndarray
    """The fit's rows that are refitted."""
    unit: np.ndarray
    """The unit of each."""
    share: np.ndarray
    """The weight that each gets from one copy of its unit."""
    copies: np.ndarray
    """How many copies of each unit the data have."""
    strata: np.ndarray
    clustered: bool

    def weights(self, copies: np.ndarray) -> np.ndarray:
        """The rows' weights (replicates, rows) for other numbers of copies (replicates, units)."""
        by_row = copies[:, self.unit] if self.clustered else copies
        return np.multiply(by_row, self.share, dtype=float)


def units(
    fit: Fitted, purpose: str, cluster: Any = None, strata: Any = None, merge: bool = True
) -> Units:
    fit.require_resampling(purpose)
    design = fit.design
    every = np.arange(design.size)
    clusters = fit.sampling.clusters if cluster is None else group_codes(design, cluster, "cluster")
    layers = stratum_codes(design, strata)
    if clusters is None:
        repeats = draws.observations(fit, purpose)
        share = design.frequencies() / repeats
        codes = first = every
        if merge:
            codes, first = patterns([*_columns(design), *design.y, layers, share], design.size)
        copies = np.bincount(codes, repeats).astype(np.int64)
        return Units(first, np.arange(len(first)), share[first], copies, layers[first], False)
    if strata is None:
        unit, first = clusters, np.unique(clusters, return_index=True)[1]
    else:
        # A cluster's label need only be distinct within its stratum.
        unit, first = patterns([layers, clusters], design.size)
        if fit.sampling.clusters is not None and len(first) > clusters.max() + 1:
            raise ModelError(
                "Some of the fit's clusters lie in several strata. Each must lie in one."
            )
    copies = np.ones(len(first), np.int64)
    return Units(every, unit, design.frequencies(), copies, layers[first], True)


def _columns(design: Design) -> list[np.ndarray]:
    """What rows must share to stand for each other, in the fit and in its effects."""
    return [*design.x, *(column[0] for column in design.covariates.values())]


def stratum_codes(design: Design, strata: Any) -> np.ndarray:
    return np.zeros(design.size, int) if strata is None else group_codes(design, strata, "strata")


def redraw(units: Units, rng: np.random.Generator, count: int) -> np.ndarray:
    """Copies (count, units), drawn with replacement within each stratum."""
    size, total = len(units.copies), units.copies.sum()
    # With many copies of each unit, drawing their counts is quicker than drawing every copy.
    if total > 8 * size:
        copies = np.empty((count, size))
        for members in pd.Series(units.strata).groupby(units.strata).indices.values():
            counts = units.copies[members]
            copies[:, members] = rng.multinomial(counts.sum(), counts / counts.sum(), count)
        return copies
    if not units.strata.any():
        chosen: Any = rng.integers(total, size=(count, total), dtype=np.int32)
        chosen = chosen if total == size else np.repeat(np.arange(size), units.copies)[chosen]
    else:
        order = np.argsort(units.strata, kind="stable")
        pool = np.repeat(order, units.copies[order])
        sizes = np.bincount(units.strata, units.copies).astype(int)
        starts = np.repeat(np.cumsum(sizes) - sizes, sizes)
        chosen = pool[starts + rng.integers(np.repeat(sizes, sizes), size=(count, total))]
    keys = chosen + size * np.arange(count)[:, None]
    return np.bincount(keys.ravel(), minlength=count * size).reshape(count, size)


def reweighted(
    fit: Fitted, units: Units, numbers: range, copies: Callable[[range], np.ndarray]
) -> Iterator[tuple[range, Solution]]:
    """The fit with other numbers of copies of the units, chunk by chunk."""
    x, y = [column[units.rows] for column in fit.design.x], fit.design.y[:, units.rows]
    job = Job(fit.layout, fit.settings, len(numbers), len(units.rows), varying=())
    arguments = warm_start(fit, units.rows, len(numbers))

    def refit(chunk: range) -> tuple[range, Solution]:
        weights = units.weights(copies(chunk))
        batch = Batch.repeated(x, y, weights.ravel(), len(chunk))
        return chunk, job.solve(batch, **arguments(weights))

    return job.map(refit, numbers)


@dataclass(frozen=True, eq=False)
class Resamples:
    """The numbered replicates of a fit's units, drawn with replacement."""

    fit: Fitted
    units: Units
    seed: int

    def refits(self, numbers: range) -> Iterator[tuple[range, Solution]]:
        return reweighted(self.fit, self.units, numbers, self._copies)

    def rows_of(self, number: int) -> tuple[Design, Sampling]:
        """One replicate as data of its own. Each copy of a cluster is a cluster."""
        (copies,), design, units = (
            self._copies(range(number, number + 1)),
            self.fit.design,
            self.units,
        )
        sampling, repeats = self.fit.sampling, copies.astype(int)[units.unit]
        if design.weights is not None and not (units.clustered or sampling.weighted):
            rows, weights = units.rows[repeats > 0], repeats[repeats > 0].astype(float)
            return design.resampled(rows, design.y[:, rows], weights), sampling
        each = draws.written_out(repeats)
        if sampling.clusters is not None:
            copy = np.arange(len(each)) - (repeats.cumsum() - repeats)[each]
            sampling = sampling._replace(clusters=patterns([units.unit[each], copy], len(each))[0])
        rows, weights = units.rows[each], None if design.weights is None else units.share[each]
        return design.resampled(rows, design.y[:, rows], weights), sampling

    def _copies(self, numbers: range) -> np.ndarray:
        return draws.drawn(self.seed, numbers, len(self.units.copies), partial(redraw, self.units))


class Resimulations:
    """The numbered replicates of outcomes drawn from a fit. Outcomes that were missing stay so."""

    def __init__(self, fit: Fitted, seed: int) -> None:
        if fit.sampling.robust:
            raise ModelError(
                "A parametric bootstrap assumes the model and independent rows, which this fit "
                "does not. Leave out parametric=True, to resample its rows or clusters."
            )
        self.fit, self._seed, design, cells = fit, seed, fit.design, fit.likelihood.cells
        codes, first = patterns([*_columns(design), *design.missing], design.size)
        self._totals = np.bincount(codes, draws.observations(fit, "A bootstrap")).astype(np.int64)
        self._as_table = len(first) * cells < self._totals.sum()
        drawn_at = first if self._as_table else first[draws.written_out(self._totals)]
        self._rows = first.repeat(cells) if self._as_table else drawn_at
        self._response = Response(fit, [column[drawn_at] for column in design.x], len(drawn_at))

    def refits(self, numbers: range) -> Iterator[tuple[range, Solution]]:
        fit, size, draw = self.fit, len(self._rows), self._drawing()
        x = [column[self._rows] for column in fit.design.x]
        job = Job(
            fit.layout, fit.settings, len(numbers), size, varying=() if self._as_table else None
        )

        def refit(chunk: range) -> tuple[range, Solution]:
            return chunk, job.solve(Batch(x, *draw(chunk), np.full(len(chunk), size)), **fit.near)

        return job.map(refit, numbers)

    def rows_of(self, number: int) -> tuple[Design, Sampling]:
        y, weights = self._drawing()(range(number, number + 1))
        used = slice(None) if weights is None else weights > 0
        counts = None if weights is None else weights[used]
        return self.fit.design.resampled(self._rows[used], y[:, used], counts), self.fit.sampling

    def _drawing(self) -> Callable[[range], tuple[np.ndarray, np.ndarray | None]]:
        """From some replicates' numbers to their outcomes and weights."""
        levels, missing = self.fit.likelihood.levels, self.fit.design.missing[:, self._rows]
        absent = np.array(levels, np.int32)[:, None]
        if self._as_table:
            probabilities = self._response.valid_probabilities()
            y = np.where(missing, absent, np.tile(every_cell(levels), len(self._totals)))
            return lambda numbers: (
                y,
                draws.tables(self._seed, numbers, self._totals, probabilities).ravel(),
            )
        sample = self._response.sampler()

        def draw(numbers: range) -> tuple[np.ndarray, None]:
            codes = sample(draws.uniform(self._seed, numbers, len(self._rows)))
            return np.where(np.tile(missing, len(numbers)), absent, codes), None

        return draw
