"""Data sets laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ordjax.core.likelihood import Rows


@dataclass(frozen=True)
class Batch:
    """Data sets, called lanes, of the given sizes.

    Each of x (a sequence of columns), y (outcomes, rows) and the weights holds the lanes' rows one
    after another. One that holds the rows of a single lane is shared by all of them.
    """

    x: Sequence[np.ndarray] | np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    sizes: np.ndarray

    @classmethod
    def single(cls, x: Any, y: np.ndarray, weights: np.ndarray | None) -> "Batch":
        return cls(x, y, weights, np.array([y.shape[1]]))

    @classmethod
    def repeated(cls, x: Any, y: np.ndarray, weights: np.ndarray | None, lanes: int) -> "Batch":
        """One data set, as several lanes."""
        return cls(x, y, weights, np.full(lanes, y.shape[1]))

    @classmethod
    def of(cls, rows: Rows) -> "Batch":
        """The inverse of `rectangle`."""
        lanes, size = rows.weights.shape
        x, y = (np.moveaxis(a, 0, 1).reshape(a.shape[1], lanes * size) for a in rows[:2])
        return cls(x, y, rows.weights.ravel(), np.full(lanes, size))

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each lane begins (3, lanes) in x, y and the weights."""
        own, total = np.cumsum(self.sizes) - self.sizes, self.sizes.sum()
        lengths = [len(self.x[0]) if len(self.x) else 0, self.y.shape[1]]
        lengths.append(0 if self.weights is None else len(self.weights))
        return np.stack([own * (length == total) for length in lengths])

    def counts(self, levels: Sequence[int]) -> list[np.ndarray]:
        """Per outcome, each lane's weight (lanes, levels) at each level."""
        weights = None if self.weights is None else self._unshared(self.weights)
        counts = []
        for y, count in zip(self.y, levels, strict=True):
            keys = y if len(self) == 1 else np.repeat(np.arange(len(self)) * (count + 1), self.sizes) + self._unshared(y)
            totals = np.bincount(keys, weights, len(self) * (count + 1))
            counts.append(totals.reshape(len(self), -1)[:, :-1].astype(float))
        return counts

    def weight(self, levels: Sequence[int]) -> np.ndarray:
        """Each lane's weight on the rows that have some outcome."""
        seen = (self.y < np.array(levels)[:, None]).any(0).astype(np.int32)
        return Batch((), 1 - seen[None], self.weights, self.sizes).counts([1])[0][:, 0]

    def sample(self, count: int) -> np.ndarray:
        """About that many rows of x (columns, rows), spread over the batch."""
        if not len(self.x):
            return np.empty((0, 1))
        stride = len(self.x[0]) // count | 1
        return np.array([column[::stride] for column in self.x], float)

    def thinned(self, stride: int) -> "Batch":
        """Every `stride`th row of a single lane."""
        weights = None if self.weights is None else self.weights[::stride]
        return Batch.single([column[::stride] for column in self.x], self.y[:, ::stride], weights)

    def lane(self, index: int) -> "Batch":
        x, y, w = (slice(start, start + self.sizes[index]) for start in self.starts[:, index])
        weights = None if self.weights is None else self.weights[w]
        return Batch.single([column[x] for column in self.x], self.y[:, y], weights)

    def rectangle(self, lanes: np.ndarray) -> Rows:
        """Some lanes as arrays (lanes, ..., rows), filled up with rows of no weight."""
        sizes = self.sizes[lanes, None]
        steps = np.arange(max(1, sizes.max()))
        x, y, w = self.starts[:, lanes, None] + np.minimum(steps, sizes - 1)
        columns = np.empty((len(lanes), len(self.x), len(steps)))
        for i, column in enumerate(self.x):
            columns[:, i] = column[x]
        weights = (steps < sizes) * (1.0 if self.weights is None else self.weights[w])
        return Rows(columns, np.moveaxis(self.y[:, y], 0, 1), weights)

    def _unshared(self, values: np.ndarray) -> np.ndarray:
        return values if len(values) == self.sizes.sum() else np.tile(values, len(self))
