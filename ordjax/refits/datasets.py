"""Many data sets that were coded together, and which of them that common coding does not serve."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ordjax.core.likelihood import Likelihood
from ordjax.design.design import CodedRows, Design, build, stacked
from ordjax.design.formulas import names_read
from ordjax.design.frames import Frame, Labels
from ordjax.design.layout import Layout
from ordjax.design.weights import unnamed
from ordjax.fitting.drawn import Drawn
from ordjax.fitting.estimability import common_aliases
from ordjax.fitting.jobs import Batch
from ordjax.fitting.sandwich import Sampling
from ordjax.fitting.settings import Settings
from ordjax.fitting.survey_variance import ReplicateWeights
from ordjax.models import Model
from ordjax.refits.own_levels import counts_cuts, has_rounding


@dataclass(frozen=True, eq=False)
class DataSets:
    """Their rows are stacked, one data set after another. A data set is known by its number."""

    coded: CodedRows
    keys: pd.Index
    sizes: np.ndarray
    outcomes: list[Labels]
    weights: np.ndarray | None
    rows: np.ndarray | None
    """The coded row of each stacked row. None if they come in order, once or for each data set."""
    left_out: tuple[np.ndarray, list[np.ndarray]] | None
    """The data set and the outcomes' codes of any rows that were dropped as incomplete."""
    design_of: Callable[[int], tuple[Design, Sampling]]
    """One data set, read by itself."""
    sampling: Sampling
    """Of the frame's rows."""
    _aliases: dict[Likelihood, tuple[int, np.ndarray]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def owner(self) -> np.ndarray:
        """The data set of each stacked row."""
        return np.repeat(np.arange(len(self), dtype=np.int32), self.sizes)

    @cached_property
    def used(self) -> np.ndarray:
        """The stacked rows that have weight and an outcome."""
        seen = np.any([labels.codes >= 0 for labels in self.outcomes], axis=0)
        return seen if self.weights is None else seen & (self.weights > 0)

    @cached_property
    def nobs(self) -> np.ndarray:
        counted = self.weights is None or self.sampling.weighted
        return np.bincount(self.owner, self.used * (1.0 if counted else self.weights), len(self))

    def weighted_outcomes(self) -> list[Labels]:
        """With rows of no weight as missing, since those give their data set no level."""
        if self.weights is None:
            return self.outcomes
        return [each._replace(codes=np.where(self.used, each.codes, -1)) for each in self.outcomes]

    def batch(self, members: np.ndarray, layout: Layout, y: np.ndarray) -> Batch:
        """Some data sets, whose codes y are given for all the stacked rows."""
        positions = self._positions_of(members)
        x = [self.coded.columns[i] for i in layout.structure.columns]
        if self._relearnt is not None:
            x = [self._relearnt[i, positions] for i in layout.structure.columns]
        elif len(self.used) == self.coded.cases.size:  # Otherwise each data set has all the rows.
            rows = positions if self.rows is None else self.rows[positions]
            x = [column[rows] for column in x]
        weights = None if self.weights is None else self.weights[positions]
        if not (used := self.used[positions]).all():
            weights = used * (1.0 if weights is None else weights)
        if weights is not None and self.sampling.weighted:  # To a mean of one in each data set.
            sizes = self.sizes[members]
            totals = np.add.reduceat(weights, sizes.cumsum() - sizes).clip(1e-300)
            weights = weights * (self.nobs[members] / totals).repeat(sizes)
        return Batch(x, y[:, positions], weights, self.sizes[members])

    def frame_rows(self, members: np.ndarray) -> np.ndarray:
        """Where the rows of their `batch` lie in the frame."""
        positions = self._positions_of(members)
        if isinstance(positions, slice):
            positions = np.arange(positions.start, positions.stop)
        rows = self._coded_rows(positions)
        return rows if self.coded.cases.rows is None else self.coded.cases.rows[rows]

    def need_own_fit(self, settings: Settings) -> np.ndarray:
        """Those with random effects or replicate weights, or that the common coding changes."""
        if self.coded.groups or isinstance(self.sampling.survey, ReplicateWeights):
            return self.sizes > 0
        needy = np.zeros(len(self), bool)
        for part, labels in enumerate(self.outcomes):
            needy |= has_rounding(labels, self.owner, len(self))
            if labels.kind == "number" and counts_cuts(self.coded, settings):
                needy[self._with_levels_left_out(part)] = True
        if settings.shrinks:  # A ridge shrinks towards the reference level, which may be absent.
            needy |= self._lack_a_factor_level()
        if self._relearnt is not None:
            needy[self.owner[np.isnan(self._relearnt).any(0)]] = True
        return needy & (self.sizes > 0)

    def aliases_of_all(self, layout: Layout) -> tuple[int, np.ndarray]:
        """`common_aliases` of the rows of all data sets, for a layout with these outcomes."""
        whole = replace(layout, codings=self.coded.codings)
        if whole.likelihood not in self._aliases:
            rows = np.unique(self._coded_rows(np.flatnonzero(self.used)))
            x = stacked([self.coded.columns[i][rows] for i in whole.structure.columns], len(rows))
            self._aliases[whole.likelihood] = common_aliases(whole.likelihood, x)
        return self._aliases[whole.likelihood]

    def _with_levels_left_out(self, part: int) -> np.ndarray:
        """The data sets with a value that only incomplete rows have, which still is a level."""
        if self.left_out is None:
            return np.empty(0, int)
        (owner, every), labels = self.left_out, self.outcomes[part]
        codes, size = every[part], np.int64(len(labels.levels) + 1)
        elsewhere = np.isin(owner * size + codes, self.owner * size + labels.codes)
        return owner[(codes >= 0) & ~elsewhere]

    def _lack_a_factor_level(self) -> np.ndarray:
        terms = (term for coding in self.coded.codings for term in coding.categorical)
        covariates, used = self.coded.cases.covariates, np.flatnonzero(self.used)
        lacking = np.zeros(len(self), bool)
        for name in names_read(f for term in terms for f in term.factors) & set(covariates):
            codes, levels = pd.factorize(covariates[name][0])
            pairs = self.owner[used] * np.int64(len(levels)) + codes[self._coded_rows(used)]
            lacking |= np.bincount(pd.unique(pairs) // len(levels), None, len(self)) < len(levels)
        return lacking

    @cached_property
    def _relearnt(self) -> np.ndarray | None:
        """If terms learn from the rows, as splines do: each data set's own columns, stacked.

        They are NaN where a data set's rows are too few to learn from.
        """
        cases = self.coded.cases
        if ((self.sizes == cases.size).all() and self.used.all()) or not self.coded.learns:
            return None
        columns = np.zeros((len(self.coded.columns), len(self.used)))
        for member in np.flatnonzero(self.nobs):
            positions = (every := self._positions(member))[self.used[every]]
            rows = self._coded_rows(positions)
            covariates = {name: column.take(rows) for name, column in cases.covariates.items()}
            try:
                columns[:, positions] = self.coded.relearnt(covariates, len(rows))
            except ValueError:
                columns[:, positions] = np.nan
        return columns

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.append(0, self.sizes.cumsum())

    def _positions(self, member: int | np.integer) -> np.ndarray:
        return np.arange(self._ends[member], self._ends[member + 1])

    def _positions_of(self, members: np.ndarray) -> slice | np.ndarray:
        if (np.diff(members) == 1).all():
            return slice(self._ends[members[0]], self._ends[members[-1] + 1])
        return np.concatenate([self._positions(member) for member in members])

    def _coded_rows(self, positions: np.ndarray) -> np.ndarray:
        if self.rows is not None:
            return self.rows[positions]
        size = self.coded.cases.size
        return positions if len(self.used) == size else positions % size


def read_alone(
    model: Model, part: Frame, drawn: Drawn, positions: np.ndarray
) -> tuple[Design, Sampling]:
    """A data set that holds those rows of the frame that was `drawn`."""
    own = drawn.take(positions)
    design = build(model, part, unnamed(own.weights), own.required)
    return design, own.of_rows(design.positions, 0)[0]
