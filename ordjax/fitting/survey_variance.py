"""The variance of a survey's weighted sums: between the units of its strata, or over replicates.

Each kind gives a matrix S such that S'S is that variance, which stays sparse if the terms are.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse

from ordjax.design.grouping import patterns
from ordjax.fitting.quantity import Matrix
from ordjax.fitting.sandwich import sum_by


class Stage(NamedTuple):
    """One stage of sampling. Past the first, the strata are the units of the stage before."""

    unit: np.ndarray
    """Of each row. Units are numbered stratum by stratum."""
    stratum: np.ndarray
    """Of each row."""
    sampled: np.ndarray
    """Each stratum's number of units, those without a row in the fit included. It is infinite for
    a lone unit that is compared with zero."""
    scale: np.ndarray
    """The factor on each stratum's sum of squares."""
    averaged: np.ndarray
    """Which strata have a lone unit, and take the mean variance of the others that have rows."""

    def scale_in(self, strata: np.ndarray, domains: np.ndarray) -> np.ndarray:
        """The `scale` of the strata that have rows, each listed once for each domain that it is in.

        Within a domain, the other strata make up for the `averaged` ones.
        """
        others = np.bincount(domains, ~self.averaged[strata]).clip(1)
        return self.scale[strata] * (np.bincount(domains) / others)[domains]

    def contrasts(self, weights: np.ndarray, rows: Matrix) -> Iterator[Matrix]:
        """Orthonormal contrasts among each stratum's units, scaled.

        Subtracting the stratum's mean would fill a sparse matrix. So neighbours are compared and
        merged, round by round, as in a pairwise sum of squares.
        """
        _, first, unit = np.unique(self.unit, return_index=True, return_inverse=True)
        strata = self.stratum[first]
        used, scale = np.unique(strata), np.zeros(len(self.scale))
        scale[used] = self.scale_in(used, np.zeros_like(used))
        # The units without rows have totals of zero, and enter as one group ahead of the others.
        absent = self.sampled - np.bincount(strata, minlength=len(self.sampled))
        short = np.intersect1d(strata, np.flatnonzero(absent))
        totals = sum_by(unit + np.searchsorted(short, self.stratum, "right"), weights, rows)
        places = np.searchsorted(strata, short)
        counts: np.ndarray = np.insert(np.ones(len(strata)), places, absent[short])
        strata = np.insert(strata, places, short)
        while True:
            leads = (np.arange(len(strata)) - np.searchsorted(strata, strata)) % 2 == 0
            second = np.flatnonzero(~leads)
            a, b = counts[second - 1], counts[second]
            length = np.sqrt(scale[strata[second]] / (1 / a + 1 / b))[:, None]
            yield totals[second - 1] * (length / a[:, None]) - totals[second] * (
                length / b[:, None]
            )
            if leads.all():
                return
            pair = leads.cumsum() - 1
            totals = sum_by(pair, np.ones(len(pair)), totals)
            counts, strata = np.bincount(pair, counts), strata[leads]


class Stages(NamedTuple):
    """Strata and clusters, for errors by linearisation."""

    stages: tuple[Stage, ...]
    stated_df: float | None

    @property
    def units(self) -> np.ndarray:
        """Each row's cluster of the first stage, numbered from zero."""
        return np.unique(self.stages[0].unit, return_inverse=True)[1]

    @property
    def counts(self) -> tuple[int, int]:
        """Of the first stage's units and strata that have rows."""
        return len(np.unique(self.stages[0].unit)), len(np.unique(self.stages[0].stratum))

    @property
    def df(self) -> float:
        return float(self.stated_df or np.subtract(*self.counts))

    @property
    def description(self) -> str:
        units, strata = self.counts
        noun = "rows" if units == len(self.stages[0].unit) else "clusters"
        return f"{units:,} {noun}" + f" in {strata:,} strata" * (strata > 1)

    def of_rows(self, rows: np.ndarray) -> Stages:
        stages = (s._replace(unit=s.unit[rows], stratum=s.stratum[rows]) for s in self.stages)
        return self._replace(stages=tuple(stages))

    def by_unit(self, weights: np.ndarray, rows: Matrix) -> Matrix:
        parts = [part for stage in self.stages for part in stage.contrasts(weights, rows)]
        return (
            scipy.sparse.vstack(parts, "csr") if scipy.sparse.issparse(rows) else np.vstack(parts)
        )


class ReplicateWeights(NamedTuple):
    """Replicate weights."""

    factors: np.ndarray
    """Their ratios (rows, replicates) to the full sample's weights."""
    scale: np.ndarray
    """The factor on each replicate's squared deviation."""
    mse: bool
    """Are the deviations from the full sample's estimate, and not from the replicates' mean?"""
    stated_df: float | None

    @property
    def units(self) -> np.ndarray:
        """Rows that every replicate treats alike are one cluster."""
        return patterns((column.round(3) for column in self.factors.T), len(self.factors))[0]

    @property
    def df(self) -> float:
        if self.stated_df is not None:
            return float(self.stated_df)
        squares = self.factors.T @ self.factors
        return float(np.linalg.matrix_rank(squares, hermitian=True, rtol=1e-10) - 1)

    @property
    def description(self) -> str:
        return f"{len(self.scale):,} replicate weights"

    def of_rows(self, rows: np.ndarray) -> ReplicateWeights:
        return self._replace(factors=self.factors[rows])

    def by_unit(self, weights: np.ndarray, rows: Matrix) -> np.ndarray:
        return self.spread(self.changes(weights, rows))

    def changes(self, weights: np.ndarray, rows: Matrix) -> np.ndarray:
        """Each replicate's weighted sums (replicates, ...), less the full sample's."""
        return ((self.factors - 1) * weights[:, None]).T @ rows

    def spread(self, changes: np.ndarray) -> np.ndarray:
        centre = 0 if self.mse else changes[self.scale > 0].mean(0)
        return np.sqrt(self.scale)[:, None] * (changes - centre)
