"""A pilot's subjects, assigned to the arms anew."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from ordjax.design.frames import read_labels
from ordjax.design.grouping import patterns
from ordjax.errors import ModelError, choose


class Randomisation(NamedTuple):
    """Draws subjects from a table, and deals them to arms of fixed sizes in a random order."""

    subjects: pd.DataFrame
    shares: np.ndarray
    arms: pd.Series
    allocation: np.ndarray

    @classmethod
    def of(
        cls, subjects: pd.DataFrame, shares: np.ndarray, name: str, allocation: Mapping | None
    ) -> Randomisation:
        """The arms are the values in the column `name`, by default of equal size."""
        choose("covariate", name, subjects.columns)
        codes, first = np.unique(read_labels(name, subjects[name]).codes, return_index=True)
        arms = subjects[name].iloc[first[codes >= 0]].reset_index(drop=True)
        allocation = dict.fromkeys(arms.tolist(), 1) if allocation is None else dict(allocation)
        for arm in allocation:
            choose(f"value of {name!r}", arm, arms.tolist())
        sizes = np.array([allocation.get(arm, np.nan) for arm in arms.tolist()], float)
        if not (np.isfinite(sizes) & (sizes > 0)).all():
            raise ModelError(f"allocation needs a positive share for each of {arms.tolist()}.")
        return cls(subjects, shares, arms, sizes / sizes.sum())

    def __call__(self, rng: np.random.Generator, n: int) -> dict[Any, Any]:
        arms = np.repeat(np.arange(len(self.arms)), apportioned(self.allocation, n))
        return self.columns(rng.choice(len(self.shares), n, p=self.shares), rng.permutation(arms))

    def table(self) -> tuple[pd.DataFrame, np.ndarray]:
        """Every subject in every arm, with its share."""
        arms, rows = np.indices((len(self.arms), len(self.shares))).reshape(2, -1)
        return pd.DataFrame(self.columns(rows, arms)), self.allocation[arms] * self.shares[rows]

    def columns(self, rows: np.ndarray, arms: np.ndarray) -> dict[Any, Any]:
        def take(column: pd.Series, positions: np.ndarray) -> Any:
            plain = isinstance(column.dtype, np.dtype)
            return (column.to_numpy() if plain else column.array).take(positions)

        columns = {name: take(column, rows) for name, column in self.subjects.items()}
        return columns | {self.arms.name: take(self.arms, arms)}


def apportioned(shares: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers in those proportions that sum to the total."""
    return np.diff(np.floor(np.cumsum(shares) * total + 0.5).astype(np.int64), prepend=0)


def balanced(table: pd.DataFrame, shares: np.ndarray, total: int) -> np.ndarray:
    """`apportioned` among a table's rows, so that its columns of few values keep their shares."""
    codes = (column.factorize(use_na_sentinel=False)[0] for _, column in table.items())
    order = np.lexsort([np.arange(len(table)), *sorted(codes, key=np.max)[::-1]])
    counts = np.empty(len(table), np.int64)
    counts[order] = apportioned(shares[order], total)
    return counts


def interleaved(labels: list[np.ndarray], sizes: np.ndarray) -> np.ndarray:
    """An order of units in which the first so many keep the labels' shares, the first label's best.

    Among units with the same labels, the sizes come in a scattered order that begins at the median.
    """
    cells = [patterns(labels[:depth], len(sizes))[0] for depth in range(len(labels) + 1)]
    places = np.empty(len(sizes))
    for members in pd.RangeIndex(len(sizes)).groupby(cells[-1]).values():
        # The multiples of the golden ratio are evenly spread, however many are taken.
        quantiles = (0.5 + np.arange(len(members)) * scipy.constants.golden) % 1
        places[members[sizes[members].argsort(stable=True)]] = quantiles.argsort()
    for cell in reversed(cells):
        ranks = pd.Series(places).groupby(cell).rank(method="first").to_numpy()
        places = (ranks - 0.5) / np.bincount(cell)[cell]
    return places.argsort()
