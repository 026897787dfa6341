"""Refits of a fit's own rows under other weights or outcomes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from ordjax.core import variates
from ordjax.core.arrays import AnyArray, take, tally
from ordjax.core.jets import stored
from ordjax.core.likelihood import every_cell
from ordjax.design.design import Design
from ordjax.design.grouping import group_codes, patterns
from ordjax.errors import DataError, ModelError
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import (
    OUTCOMES,
    Batch,
    Changes,
    Job,
    Pad,
    Replicates,
    Seeded,
    Solution,
    Source,
)
from ordjax.fitting.outcome_draws import Counts, ManyLevels
from ordjax.fitting.response import Response
from ordjax.fitting.sandwich import Sampling
from ordjax.fitting.warm_start import warm_start
from ordjax.refits import draws, whole_groups

_COPIES_PER_COUNT = 24
"""Drawing a binomial count takes about as long as drawing so many copies."""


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

    @property
    def lost_to_strata(self) -> float:
        """Drawing n of n units shrinks a variance by (n - 1) / n, and strata do so in each."""
        count = self.copies.sum()
        return (count - 1) / (count - len(np.unique(self.strata)))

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
    if design.groups:
        groups = whole_groups.independent_groups(design, purpose)
        clusters = groups if clusters is None else clusters
        whole_groups.check_whole(design, clusters, "cluster")
        whole_groups.check_whole(design, layers, "strata")
    if clusters is None:
        repeats = draws.observations(fit, purpose)
        share = design.frequencies() / repeats
        codes = first = every
        if merge:
            codes, first = patterns([*_columns(design), *design.y, layers, share], design.size)
        copies = np.bincount(codes, repeats).astype(np.int64)
        return Units(first, np.arange(len(first)), share[first], copies, layers[first], False)
    unit, first = clusters, np.unique(clusters, return_index=True)[1]
    if strata is not None:
        count, (unit, first) = len(first), patterns([layers, clusters], design.size)
        if len(first) > count:
            raise ModelError(
                "Some clusters lie in several strata, and each must lie in one. If their labels "
                "start anew in each stratum, give each cluster a label of its own."
            )
    copies = np.ones(len(first), np.int64)
    return Units(every, unit, design.frequencies(), copies, layers[first], True)


def _columns(design: Design) -> list[np.ndarray]:
    """What rows must share to stand for each other, in the fit and in its effects."""
    return [*design.x, *(column[0] for column in design.covariates.values())]


def stratum_codes(design: Design, strata: Any) -> np.ndarray:
    return np.zeros(design.size, int) if strata is None else group_codes(design, strata, "strata")


class EachCopy(NamedTuple):
    """Draws every copy from its stratum. The arrays have an entry per copy, sorted by stratum."""

    units: AnyArray
    starts: AnyArray
    sizes: AnyArray
    """Of the copy's stratum."""

    def copies(self, streams: AnyArray, count: int) -> Any:
        """Of `count` units, as (replicates, count)."""
        place = stored((variates.uniform(streams, len(self.units)) * self.sizes).astype(np.int32))
        chosen = take(self.units[None], self.starts + place)[0]
        return tally(chosen, (self.sizes > 0).astype(np.int32), count)


class EachCount(NamedTuple):
    """Draws how many copies each unit gets, which is quicker if they are many."""

    table: AnyArray
    """(strata, their units): the copies in the data."""
    stratum: AnyArray
    place: AnyArray
    """With `stratum`, where each unit lies in the table."""

    def copies(self, streams: AnyArray, count: int) -> Any:
        counts = variates.multinomial(streams, self.table.sum(1), self.table)
        return counts[:, self.stratum, self.place]


class Resampling(NamedTuple):
    """The `Source` that draws units with replacement within each stratum."""

    method: EachCopy | EachCount
    unit: Any
    """Of each row, if they are clustered."""
    share: AnyArray

    @classmethod
    def of(cls, units: Units) -> Self:
        order, members = np.argsort(units.strata, kind="stable"), np.bincount(units.strata)
        method: EachCopy | EachCount
        if units.copies.sum() > _COPIES_PER_COUNT * len(members) * members.max():
            place = np.argsort(order) - (members.cumsum() - members)[units.strata]
            method = EachCount(np.zeros((len(members), members.max())), units.strata, place)
            method.table[units.strata, place] = units.copies
        else:
            sizes = np.bincount(units.strata, units.copies).astype(int)
            arrays = (
                order.repeat(units.copies[order]),
                *np.repeat([sizes.cumsum() - sizes, sizes], sizes, 1),
            )
            method = EachCopy(*np.array(arrays, np.int32))
        return cls(method, units.unit if units.clustered else None, units.share)

    def draw(self, streams: AnyArray) -> Changes:
        copies = self.method.copies(streams, len(self.share))
        return Changes(
            weights=(copies if self.unit is None else take(copies, self.unit)) * self.share
        )

    def padded(self, pad: Pad) -> Self:
        return pad(self)


def reweighted(
    fit: Fitted, units: Units, numbers: range, source: Source, items: Callable[[range], Any]
) -> Iterator[tuple[range, Solution]]:
    """The fit under other weights, chunk by chunk. The source gets the items of each chunk."""
    x, y = [column[units.rows] for column in fit.design.x], fit.design.y[:, units.rows]
    base, arguments = Batch.single(x, y, None), warm_start(fit, units.rows, len(numbers))
    job = Job(fit.layout, fit.settings, len(numbers), len(units.rows), varying=())

    def refit(chunk: range) -> tuple[range, Solution]:
        return chunk, job.solve(Replicates(base, (), source, items(chunk)), **arguments)

    return job.map(refit, numbers)


@dataclass(frozen=True, eq=False)
class Resamples:
    """The numbered replicates of a fit's units, drawn with replacement."""

    fit: Fitted
    units: Units
    seed: int

    def __post_init__(self) -> None:
        if np.bincount(self.units.strata, self.units.copies).max() < 2:
            raise DataError(
                "Every resample would be the data themselves, since there is only one row or "
                "cluster to draw in each stratum. Give more clusters, or fewer strata."
            )

    def refits(self, numbers: range) -> Iterator[tuple[range, Solution]]:
        if self.fit.design.groups:
            return self._written_out_refits(numbers)
        return reweighted(self.fit, self.units, numbers, self._source, partial(Seeded, self.seed))

    def _written_out_refits(self, numbers: range) -> Iterator[tuple[range, Solution]]:
        """A weight of two would make a group twice as large, and not two groups."""
        fit, design = self.fit, self.fit.design
        job = Job(fit.layout, fit.settings, len(numbers), design.size)

        def refit(chunk: range) -> tuple[range, Solution]:
            each = [draws.copies_of_rows(copies[self.units.unit]) for copies in self.copies(chunk)]
            rows, copy = np.hstack(each)
            codes = [g.codes[rows] + len(g.levels) * copy for g in design.groups.values()]
            x = whole_groups.with_codes(fit.layout, [column[rows] for column in design.x], codes)
            sizes = np.array([len(own) for own, _ in each])
            batch = Batch(x, design.y[:, rows], self.units.share[rows], sizes)
            return chunk, job.solve(batch, detailed=True, **fit.near)._replace(cov_factor=None)

        return job.map(refit, numbers)

    def weights(self, numbers: range) -> np.ndarray:
        """(replicates, rows of the units)"""
        return self.units.weights(self.copies(numbers))

    def rows_of(self, number: int) -> tuple[Design, Sampling]:
        """One replicate as data of its own. Each copy of a cluster or a group is another."""
        design, units, sampling = self.fit.design, self.units, self.fit.sampling
        repeats = self.copies(range(number, number + 1))[0, units.unit]
        if design.weights is not None and not (units.clustered or sampling.weighted):
            rows, weights = units.rows[repeats > 0], repeats[repeats > 0].astype(float)
            return design.resampled(rows, design.y[:, rows], weights), sampling
        each, copy = draws.copies_of_rows(repeats)
        if sampling.clusters is not None:
            sampling = sampling._replace(clusters=patterns([units.unit[each], copy], len(each))[0])
        rows, weights = units.rows[each], None if design.weights is None else units.share[each]
        drawn = design.resampled(rows, design.y[:, rows], weights)
        return whole_groups.with_distinct_copies(drawn, copy) if drawn.groups else drawn, sampling

    def copies(self, numbers: range) -> np.ndarray:
        """Of each unit, as (replicates, units)."""
        streams = Seeded(self.seed, numbers).streams()
        return self._source.method.copies(streams, len(self.units.copies)).astype(int)

    @cached_property
    def _source(self) -> Resampling:
        return Resampling.of(self.units)


class Resimulations:
    """The numbered replicates of outcomes drawn from a fit, each with new random effects.

    Outcomes that were missing stay so.
    """

    def __init__(self, fit: Fitted, seed: int) -> None:
        if fit.sampling.robust:
            raise ModelError(
                "A parametric bootstrap assumes the model and independent rows, which this fit "
                "does not. Leave out parametric=True, to resample its rows or clusters."
            )
        self.fit, self.seed, design, cells = fit, seed, fit.design, fit.likelihood.cells
        codes, first = patterns([*_columns(design), *design.missing], design.size)
        self._totals = np.bincount(codes, draws.observations(fit, "A bootstrap")).astype(np.int64)
        self._as_table = len(first) * cells < self._totals.sum() and not design.groups
        drawn_at = first if self._as_table else first[draws.written_out(self._totals)]
        self._rows = first.repeat(cells) if self._as_table else drawn_at
        self._response = Response(fit, [column[drawn_at] for column in design.x], len(drawn_at))

    def refits(self, numbers: range) -> Iterator[tuple[range, Solution]]:
        fit, replicates = self.fit, self._replicates
        job = Job(
            fit.layout, fit.settings, len(numbers), replicates.size, varying=replicates.varying
        )

        def refit(chunk: range) -> tuple[range, Solution]:
            return chunk, job.solve(replicates.numbered(chunk), **fit.near)

        return job.map(refit, numbers)

    def rows_of(self, number: int) -> tuple[Design, Sampling]:
        batch = self._replicates.numbered(range(number, number + 1)).batch()
        used = slice(None) if batch.weights is None else batch.weights > 0
        counts = None if batch.weights is None else batch.weights[used]
        design = self.fit.design.resampled(self._rows[used], batch.y[:, used], counts)
        return design, self.fit.sampling

    @cached_property
    def _replicates(self) -> Replicates:
        design, levels, rows = self.fit.design, self.fit.likelihood.levels, self._rows
        floor = design.missing[:, rows] * np.array(levels, np.int32)[:, None]
        source: Source
        if self._as_table:
            y = np.maximum(floor, np.tile(every_cell(levels), len(self._totals)))
            source = Counts(self._totals.astype(float), self._response.valid_probabilities())
        else:
            y, source = design.y[:, rows], self._response.sampler()
            source = source if isinstance(source, ManyLevels) else source._replace(floor=floor)
        base = Batch.single([column[rows] for column in design.x], y, None)
        return Replicates(
            base, () if self._as_table else (OUTCOMES,), source, Seeded(self.seed, range(0))
        )
