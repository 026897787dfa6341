"""Many data sets that were coded together, each fitted as `oj.fit` would fit it by itself."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.design import CodedRows, Design, stacked
from ordjax.design.formulas import names_read
from ordjax.design.frames import Labels
from ordjax.design.layout import Layout
from ordjax.errors import NothingToFitError, OrdjaxError
from ordjax.fitting.estimability import common_aliases
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import CONVERGED, ONE_LEVEL, Batch, Job, map_chunks
from ordjax.fitting.sandwich import Sampling
from ordjax.fitting.settings import Settings
from ordjax.fitting.single import fit_design
from ordjax.refits.blocks import REFUSED, Block
from ordjax.refits.fits import Fits
from ordjax.refits.own_levels import LevelClass, counts_cuts, has_rounding, level_classes

_PILOT = 12


@dataclass(frozen=True, eq=False)
class DataSets:
    """The arrays `outcomes` and `weights` hold the data sets' rows one after another."""

    coded: CodedRows
    keys: pd.Index
    sizes: np.ndarray
    outcomes: list[Labels]
    weights: np.ndarray | None
    rows: np.ndarray | None
    """The coded row of each, unless they come in order, in each data set or in all."""
    left_out: tuple[np.ndarray, list[np.ndarray]] | None
    """The data set and the outcomes' codes of any rows that were dropped as incomplete."""
    design_of: Callable[[int], Design]
    """One data set, read by itself."""
    is_sample: bool
    """Are the weights sampling weights?"""

    def fit(self, settings: Settings) -> Iterator[Fits]:
        """The fits, chunk by chunk. Data sets of like size and like levels go together."""
        alone = self._need_own_coding(settings)
        columns, failed = self._columns(~alone)
        alone = (alone | failed) & (self.sizes > 0)
        if (empty := self.sizes == 0).any():
            yield self._fits(Block.unfitted(self.keys[empty], ONE_LEVEL))
        work: list[Any] = []
        if len(members := np.flatnonzero(~alone & ~empty)):
            outcomes = self.outcomes
            if self.weights is not None:  # A row without weight gives its data set no level.
                outcomes = [o._replace(codes=np.where(self._used, o.codes, -1)) for o in outcomes]
            gaps_count = counts_cuts(self.coded, settings)
            for each in level_classes(
                self.coded.outcomes, outcomes, self._owner, members, gaps_count
            ):
                if each.outcomes is None:
                    nobs = np.bincount(
                        self._owner, self._used * (1 if self.weights is None else self.weights)
                    )
                    yield self._fits(
                        Block.unfitted(self.keys[each.members], ONE_LEVEL, nobs[each.members])
                    )
                    continue
                try:
                    layout = self.coded.layout(each.outcomes, self.sizes[each.members].max())
                    work += self._work(layout, each, columns, settings)
                except OrdjaxError:
                    alone[each.members] = True
        yield from map(self._fits, map_chunks(work))
        yield from (self._fit_alone(i, settings) for i in np.flatnonzero(alone).tolist())

    def _fits(self, block: Block) -> Fits:
        return Fits([block], notes=self.coded.notes)

    @cached_property
    def _owner(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.sizes), dtype=np.int32), self.sizes)

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.append(0, self.sizes.cumsum())

    @cached_property
    def _used(self) -> np.ndarray:
        """The rows that have weight and an outcome."""
        seen = np.any([labels.codes >= 0 for labels in self.outcomes], axis=0)
        return seen if self.weights is None else seen & (self.weights > 0)

    def _coded_rows(self, positions: np.ndarray) -> np.ndarray:
        return positions % self.coded.cases.size if self.rows is None else self.rows[positions]

    def _need_own_coding(self, settings: Settings) -> np.ndarray:
        """The data sets whose fit the common coding would change, or that need a sandwich."""
        count, covariates = len(self.sizes), self.coded.cases.covariates
        alone = np.full(count, self.is_sample)
        numeric = [i for i, labels in enumerate(self.outcomes) if labels.kind == "number"]
        for i in numeric:
            alone |= has_rounding(self.outcomes[i], self._owner, count)
        if self.left_out is not None and counts_cuts(self.coded, settings):
            # A value in an incomplete row is a level all the same, and so leaves a gap.
            owner, codes = self.left_out
            for i in numeric:
                size = np.int64(len(self.outcomes[i].levels) + 1)
                kept = self._owner * size + self.outcomes[i].codes
                alone[owner[(codes[i] >= 0) & ~np.isin(owner * size + codes[i], kept)]] = True
        if settings.shrinks:  # A ridge shrinks towards the reference level, which may be absent.
            factors = (f for c in self.coded.codings for t in c.categorical for f in t.factors)
            used = np.flatnonzero(self._used)
            for name in names_read(factors) & set(covariates):
                codes, values = pd.factorize(covariates[name][0])
                pairs = self._owner[used] * np.int64(len(values)) + codes[self._coded_rows(used)]
                alone |= np.bincount(pd.unique(pairs) // len(values), minlength=count) < len(values)
        return alone

    def _columns(self, wanted: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """If terms learn from the rows, as splines do, each data set's own family's x; and the data
        sets from which they could not learn.
        """
        coded, failed = self.coded, np.zeros(len(self.sizes), bool)
        all_rows = (self.sizes == coded.cases.size).all() and self._used.all()
        if all_rows or not coded.learns:
            return None, failed
        columns = np.zeros((len(coded.columns), len(self._used)))
        for i in np.flatnonzero(wanted & (self.sizes > 0)):
            positions = self._ends[i] + np.flatnonzero(
                self._used[self._ends[i] : self._ends[i + 1]]
            )
            rows = self._coded_rows(positions)
            some = {name: column.take(rows) for name, column in coded.cases.covariates.items()}
            try:
                columns[:, positions] = coded.relearnt(some, len(rows))
            except (ValueError, IndexError):
                failed[i] = True
        return columns, failed

    def _work(
        self,
        layout: Layout,
        level_class: LevelClass,
        columns: np.ndarray | None,
        settings: Settings,
    ) -> list[tuple[Job, Callable[[range], Block], range]]:
        """A job for each class of sizes."""
        sizes, reads = self.sizes[level_class.members], layout.structure.columns
        classes = np.ceil(np.log2(np.maximum(sizes, 8)) / 2) * (sizes.max() > 2 * sizes.min())
        order = np.argsort(classes, kind="stable")
        members, x = level_class.members[order], [self.coded.columns[i] for i in reads]

        def batch(numbers: range) -> Batch:
            chosen = members[numbers.start : numbers.stop]
            positions: Any = slice(self._ends[chosen[0]], self._ends[chosen[-1] + 1])
            if (np.diff(chosen) != 1).any():
                positions = np.concatenate([np.arange(*self._ends[i : i + 2]) for i in chosen])
            if columns is not None:
                own_x = [columns[i, positions] for i in reads]
            elif len(self._used) > self.coded.cases.size:  # Each data set has all the rows.
                own_x = x
            else:
                own_x = [
                    column[positions if self.rows is None else self.rows[positions]] for column in x
                ]
            weights = None if self.weights is None else self.weights[positions]
            if not (used := self._used[positions]).all():
                weights = used * (1.0 if weights is None else weights)
            return Batch(own_x, level_class.y[:, positions], weights, self.sizes[chosen])

        def fit(job: Job, start: np.ndarray | None, numbers: range) -> Block:
            fits, chosen = (
                job.solve(batch(numbers), start=start),
                order[numbers.start : numbers.stop],
            )
            if fits.confounded.any():  # An alias that all data sets have changes no meaning.
                count, involved = self._aliases_of_all(layout)
                more = (fits.aliased.sum(1) > count) | (fits.aliased & ~involved).any(1)
                fits = fits._replace(confounded=fits.confounded & more[:, None])
            levels = level_class.levels and [
                e._replace(codes=e.codes[chosen]) for e in level_class.levels
            ]
            return Block.of(layout, fits, self.keys[level_class.members[chosen]])._replace(
                levels=levels
            )

        edges = np.flatnonzero(np.diff(classes[order], prepend=-1, append=np.inf))
        jobs = []
        for numbers in starmap(range, pairwise(edges)):
            own = sizes[order[numbers]]
            jobs.append(
                (Job(layout, settings, len(own), int(own.mean()), longest=int(own.max())), numbers)
            )
        job, numbers = max(jobs, key=lambda each: len(each[1]))
        start = _typical(job, batch(numbers[:_PILOT])) if len(members) >= 20 * _PILOT else None
        return [(job, partial(fit, job, start), numbers) for job, numbers in jobs]

    def _fit_alone(self, number: int, settings: Settings) -> Fits:
        key = self.keys[number : number + 1]
        try:
            design = self.design_of(number)
            fit = fit_design(
                Fitted, design, settings, Sampling(self.is_sample, weighted=self.is_sample)
            )
        except NothingToFitError:
            return self._fits(Block.unfitted(key, ONE_LEVEL))
        except OrdjaxError as error:
            block = Block.unfitted(key, REFUSED)._replace(source=error)
            return Fits(
                [block], notes=[*self.coded.notes, f"Data set {key.tolist()[0]!r}: {error}"]
            )
        block = Block.of_fit(fit, key)
        if fit.confounded.any() and (~fit.kept).sum() > self._aliases_of_all(fit.layout)[0]:
            block = block.without(fit.confounded)
        return self._fits(block)

    def _aliases_of_all(self, layout: Layout) -> tuple[int, np.ndarray]:
        """`common_aliases` of the rows of all data sets, for a layout with these outcomes."""
        whole = replace(layout, codings=self.coded.codings)
        if (likelihood := whole.likelihood) not in self._aliases:
            rows = np.unique(self._coded_rows(np.flatnonzero(self._used)))
            x = [self.coded.columns[i][rows] for i in whole.structure.columns]
            self._aliases[likelihood] = common_aliases(likelihood, stacked(x, len(rows)))
        return self._aliases[likelihood]

    @cached_property
    def _aliases(self) -> dict[Any, tuple[int, np.ndarray]]:
        return {}


def _typical(job: Job, pilot: Batch) -> np.ndarray | None:
    """The mean estimate of a few data sets, if they agree well enough for it to save a step."""
    if job.likelihood.can_have_several_maxima:
        return None
    fits = job.solve(pilot)
    good = (fits.status == CONVERGED) & ~fits.dropped.any(1)
    if good.sum() < len(pilot) / 2:
        return None
    median = np.median(fits.params[good], axis=0)
    close = np.median(abs(fits.params[good] - median) / fits.se[good], axis=0).max() < 3
    return fits.params[good].mean(0)[None] if close else None
