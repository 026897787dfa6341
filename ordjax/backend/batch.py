"""Data sets laid end to end."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ordjax.core.likelihood import Rows


@dataclass(frozen=True)
class Batch:
    """Data sets, called lanes, of the given sizes.

    Each column of x, y (outcomes, rows) and the weights hold the lanes' rows one after another.
    One that holds the rows of a single lane is shared by all of them.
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
    def length(self) -> int:
        """Of the longest column of x."""
        return max(map(len, self.x), default=0)

    def tiled(self) -> "Batch":
        """The same batch, with all columns of x shared or none."""
        if all(len(column) == self.length for column in self.x):
            return self
        return replace(self, x=[self._unshared(column) for column in self.x])

    def take(self, lanes: np.ndarray) -> "Batch":
        """Some lanes of a batch whose lanes share y."""

        def some(values: Any) -> Any:
            shared = values is None or len(values) == self.sizes[0]
            return values if shared else values.reshape(len(self), -1)[lanes].ravel()

        return Batch(list(map(some, self.x)), self.y, some(self.weights), self.sizes[lanes])

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each lane begins (3, lanes) in x, y and the weights."""
        own, total = np.cumsum(self.sizes) - self.sizes, self.sizes.sum()
        lengths = [self.length, self.y.shape[1]]
        lengths.append(0 if self.weights is None else len(self.weights))
        return np.stack([own * (length == total) for length in lengths])

    def counts(self, levels: Sequence[int]) -> list[np.ndarray]:
        """Per outcome, each lane's weight (lanes, levels) at each level."""
        counts, lanes = [], len(self) if self.starts[1:].any() else 1
        for y, count in zip(self.y, levels, strict=True):
            if lanes == 1:
                totals = np.bincount(y, self.weights, count + 1)
            elif self.weights is not None and not self.starts[1].any() and count < 16:
                totals = np.einsum(
                    "ln,kn->lk", self.weights.reshape(lanes, -1), np.eye(count + 1)[:, y].copy()
                )
            else:
                keys = np.repeat(np.arange(lanes) * (count + 1), self.sizes) + self._unshared(y)
                totals = np.bincount(
                    keys,
                    None if self.weights is None else self._unshared(self.weights),
                    lanes * (count + 1),
                )
            counts.append(
                np.broadcast_to(totals.reshape(lanes, -1)[:, :-1], (len(self), count)).astype(float)
            )
        return counts

    def weight(self, levels: Sequence[int]) -> np.ndarray:
        """Each lane's weight on the rows that have some outcome."""
        seen: Any = (self.y < np.array(levels)[:, None]).any(0).astype(np.int32)
        return Batch((), 1 - seen[None], self.weights, self.sizes).counts([1])[0][:, 0]

    def sample(self, count: int) -> np.ndarray:
        """About that many rows of x (columns, rows), spread over the batch."""
        count = max(1, min(count, self.length))
        steps = np.arange(count) * ((self.length // count - 1) | 1)
        return np.array([column[steps % len(column)] for column in self.x], float).reshape(
            len(self.x), count
        )

    def thinned(self, stride: int) -> "Batch":
        """Every `stride`th row of a single lane."""
        weights = None if self.weights is None else self.weights[::stride]
        return Batch.single([column[::stride] for column in self.x], self.y[:, ::stride], weights)

    def lane(self, index: int) -> "Batch":
        x, y, w = (slice(start, start + self.sizes[index]) for start in self.starts[:, index])
        weights = None if self.weights is None else self.weights[w]
        return Batch.single(
            [column[x] if len(column) == self.length else column for column in self.x],
            self.y[:, y],
            weights,
        )

    def rectangle(self, lanes: np.ndarray, shared: bool = False) -> Rows:
        """Some lanes as arrays (lanes, ..., rows), filled up with rows of no weight.

        With `shared`, an array that is the same in all lanes has only one.
        """
        sizes = self.sizes[lanes, None]
        steps = np.arange(max(1, sizes.max()))
        even = (sizes == len(steps)).all()

        def laid_out(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
            if even and values.shape[-1] == len(steps):
                return values[..., None, :]
            return values[..., starts[lanes, None] + np.minimum(steps, sizes - 1)]

        columns = [laid_out(column, self.starts[0]) for column in self.x]
        x = np.empty((max(map(len, columns), default=1), len(columns), len(steps)))
        for i, column in enumerate(columns):
            x[:, i] = column
        weights = 1.0 if self.weights is None else laid_out(self.weights, self.starts[2])
        weights = (steps < sizes[: 1 if even else None]) * weights
        rows = Rows(x, laid_out(self.y, self.starts[1]).swapaxes(0, 1), weights)
        return rows if shared else Rows(*(a.repeat(len(lanes) // len(a), 0) for a in rows))

    def _unshared(self, values: np.ndarray) -> np.ndarray:
        return values if len(values) == self.sizes.sum() else np.tile(values, len(self))


def select(tree: Any, index: Any) -> Any:
    """Some lanes of a tree of arrays."""
    return jax.tree.map(lambda array: array[index], tree)


def select_shared(tree: Any, index: Any) -> Any:
    """`select`, where an array with a single lane stands for every lane."""
    return jax.tree.map(lambda array: array[index % len(array)], tree)


def joined(trees: Iterable[Any]) -> Any:
    """Trees of arrays, joined along their lanes."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *trees)


def with_replaced(tree: Any, index: Any, others: Any) -> Any:
    """A copy of a tree of arrays, with some lanes replaced."""

    def replaced(array: np.ndarray, other: np.ndarray) -> np.ndarray:
        array = array.copy()
        array[index] = other
        return array

    return jax.tree.map(replaced, tree, others)
