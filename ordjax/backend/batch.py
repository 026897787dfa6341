"""Data sets laid end to end, and records of arrays that lead with an axis of data sets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ordjax.core.rows import Rows

Columns = Sequence[np.ndarray] | np.ndarray
"""An x, as (columns, rows) or as a list of its columns."""
Index = int | slice | Sequence[int] | np.ndarray | jax.Array


@dataclass(frozen=True)
class Batch:
    """Data sets of the given sizes.

    Each column of x, y (outcomes, rows) and the weights hold the data sets' rows one after another.
    One that holds the rows of a single data set is shared by all of them.
    """

    x: Columns
    y: np.ndarray
    weights: np.ndarray | None
    sizes: np.ndarray

    @classmethod
    def single(cls, x: Columns, y: np.ndarray, weights: np.ndarray | None) -> Batch:
        return cls(x, y, weights, np.array([y.shape[1]]))

    @classmethod
    def repeated(cls, x: Columns, y: np.ndarray, weights: np.ndarray | None, count: int) -> Batch:
        """`count` data sets that share y."""
        return cls(x, y, weights, np.full(count, y.shape[1]))

    @classmethod
    def of(cls, rows: Rows) -> Batch:
        """The inverse of `rectangle`."""
        count, size = rows.weights.shape
        x, y = (a.swapaxes(0, 1).reshape(a.shape[1], count * size) for a in (rows.x, rows.y))
        return cls(x, y, rows.weights.ravel(), np.full(count, size))

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def length(self) -> int:
        """Of the longest column of x."""
        return max(map(len, self.x), default=0)

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each data set begins (3, data sets) in x, y and the weights."""
        unshared, total = np.cumsum(self.sizes) - self.sizes, self.sizes.sum()
        lengths = self.length, self.y.shape[1], 0 if self.weights is None else len(self.weights)
        return np.stack([unshared * (length == total) for length in lengths])

    def with_even_columns(self) -> Batch:
        """The same batch, with all columns of x shared or none."""
        if all(len(column) == self.length for column in self.x):
            return self
        return replace(self, x=[self._unshared(column) for column in self.x])

    def dataset(self, index: int) -> Batch:
        starts = self.starts[:, index]
        in_x, in_y, in_weights = map(slice, starts, starts + self.sizes[index])
        x = [column[in_x] if len(column) == self.length else column for column in self.x]
        weights = None if self.weights is None else self.weights[in_weights]
        return Batch.single(x, self.y[:, in_y], weights)

    def thinned(self, stride: int) -> Batch:
        """Every `stride`th row of a single data set."""
        weights = None if self.weights is None else self.weights[::stride]
        return Batch.single([column[::stride] for column in self.x], self.y[:, ::stride], weights)

    def sample(self, count: int) -> np.ndarray:
        """About that many rows of x (columns, rows), spread over the batch."""
        count = max(1, min(count, self.length))
        rows = np.arange(count) * ((self.length // count - 1) | 1)
        columns = [column[rows % len(column)] for column in self.x]
        return np.array(columns, float).reshape(len(self.x), count)

    def counts(self, levels: Sequence[int]) -> list[np.ndarray]:
        """Per outcome, each data set's weight (data sets, levels) at each level."""
        totals = (self._totals(y, count + 1) for y, count in zip(self.y, levels, strict=True))
        return [np.broadcast_to(t, (len(self), t.shape[1]))[:, :-1].astype(float) for t in totals]

    def weight(self, levels: Sequence[int]) -> np.ndarray:
        """Each data set's weight on the rows that have some outcome."""
        missing = np.all(self.y >= np.array(levels)[:, None], axis=0).astype(np.int32)
        return np.broadcast_to(self._totals(missing, 2)[:, 0], len(self)).astype(float)

    def _totals(self, y: np.ndarray, codes: int) -> np.ndarray:
        """The weight (data sets, codes) of each code; one row if they share y and the weights."""
        _, y_differs, weights_differ = self.starts.max(1, initial=0)
        if not (y_differs or weights_differ):
            return np.bincount(y, self.weights, codes)[None]
        if self.weights is not None and not y_differs and codes <= 16:
            members = np.eye(codes)[:, y].copy()
            return np.einsum("dn,kn->dk", self.weights.reshape(len(self), -1), members)
        keys = np.repeat(np.arange(len(self)) * codes, self.sizes) + self._unshared(y)
        weights = None if self.weights is None else self._unshared(self.weights)
        return np.bincount(keys, weights, len(self) * codes).reshape(len(self), codes)

    def rectangle(self, datasets: np.ndarray, shared: bool = False) -> Rows:
        """Some data sets as arrays (data sets, ..., rows), filled up with rows of no weight.

        With `shared`, an array that is the same in all data sets holds only one.
        """
        sizes, (in_x, in_y, in_weights) = self.sizes[datasets, None], self.starts[:, datasets, None]
        row = np.arange(max(1, sizes.max()))
        even = (sizes == len(row)).all()

        def laid_out(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
            if even and values.shape[-1] == len(row):
                return values[..., None, :]
            return values[..., starts + np.minimum(row, sizes - 1)]

        columns = [laid_out(column, in_x) for column in self.x]
        x = np.empty((max(map(len, columns), default=1), len(columns), len(row)))
        for i, column in enumerate(columns):
            x[:, i] = column
        weights = 1.0 if self.weights is None else laid_out(self.weights, in_weights)
        weights = (row < sizes[: 1 if even else None]) * weights
        rows = Rows(x, laid_out(self.y, in_y).swapaxes(0, 1), weights)
        return rows if shared else Rows(*(a.repeat(len(datasets) // len(a), 0) for a in rows))

    def _unshared(self, values: np.ndarray) -> np.ndarray:
        return values if len(values) == self.sizes.sum() else np.tile(values, len(self))


def select(tree: Any, index: Index) -> Any:
    """Some data sets of a tree of arrays."""
    return jax.tree.map(lambda array: array[index], tree)


def select_shared(tree: Any, index: int | np.ndarray) -> Any:
    """`select`, where an array with a single data set stands for all."""
    return jax.tree.map(lambda array: array[index % len(array)], tree)


def joined(trees: Iterable[Any]) -> Any:
    """Trees of arrays, joined along their axis of data sets. Fields that are one array stay so."""
    done: dict[tuple[int, ...], np.ndarray] = {}

    def join(*arrays: np.ndarray) -> np.ndarray:
        if (key := tuple(map(id, arrays))) not in done:
            done[key] = np.concatenate(arrays)
        return done[key]

    return jax.tree.map(join, *trees)


def with_replaced(tree: Any, index: Index, others: Any) -> Any:
    """A copy of a tree of arrays, with some data sets replaced."""

    def replaced(array: np.ndarray, other: np.ndarray) -> np.ndarray:
        array = array.copy()
        array[index] = other
        return array

    return jax.tree.map(replaced, tree, others)
