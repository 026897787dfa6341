"""Data sets that are one set of rows with some changes, which can be drawn on any device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import jax
import numpy as np

from ordjax.backend.batch import Batch, select
from ordjax.core import variates
from ordjax.core.arrays import AnyArray

OUTCOMES = -1
"""Among the rows of x that vary, this stands for y."""

Pad = Callable[[Any], Any]
"""Fills the last axis of a tree's arrays with zeros, up to a length that many jobs share."""


class Changes(NamedTuple):
    """How some replicates differ from the rows that they share. Each array leads with them."""

    weights: Any = None
    """(replicates, rows)."""
    y: Any = None
    """(replicates, outcomes, rows)."""
    columns: Any = None
    """(replicates, varying columns, rows)."""
    summary: Any = None
    """(replicates, numbers): what a source has to say of each, which its fit hands on."""


class Source(Protocol):
    """A pytree of arrays that draws replicates, in NumPy or in compiled code."""

    def draw(self, items: Any) -> Changes:
        """From each replicate's random stream, or from its given values."""

    def padded(self, pad: Pad) -> Self:
        """The same draws, with any further rows."""


@runtime_checkable
class Guess(Protocol):
    """A pytree of arrays that gives each replicate a start, in NumPy or in compiled code."""

    def at(self, changes: Changes) -> AnyArray:
        """(replicates, parameters), in the user's units."""

    def padded(self, pad: Pad) -> Self: ...


class Given(NamedTuple):
    """The source whose items are the changes themselves."""

    def draw(self, items: Changes) -> Changes:
        return items

    def padded(self, pad: Pad) -> Self:
        return self


@dataclass(frozen=True)
class Seeded:
    """The random streams of numbered replicates."""

    seed: int
    numbers: range

    def streams(self) -> np.ndarray:
        numbers = np.arange(self.numbers.start, self.numbers.stop)
        return variates.bits(variates.root(self.seed), numbers)


@dataclass(frozen=True)
class Replicates:
    base: Batch
    """A single data set. Its varying columns hold values like the replicates' own."""
    varying: tuple[int, ...]
    """The rows of x that the source draws, and `OUTCOMES` if it draws y."""
    source: Source
    items: Any
    """`Seeded`, or arrays (replicates, ..., rows)."""

    @classmethod
    def of(cls, batch: Batch, varying: tuple[int, ...]) -> Self:
        """Data sets that share y, and all but those rows of x."""
        shape = len(batch), batch.sizes[0]

        def each(values: np.ndarray) -> np.ndarray:
            return np.broadcast_to(values.reshape(-1, shape[1]), shape)

        weights = each(np.ones(shape[1]) if batch.weights is None else batch.weights)
        columns = np.stack([each(batch.x[i]) for i in varying], 1) if varying else None
        return cls(batch.dataset(0), varying, Given(), Changes(weights, columns=columns))

    def __len__(self) -> int:
        items = self.items
        return len(items.numbers if isinstance(items, Seeded) else jax.tree.leaves(items)[0])

    @property
    def size(self) -> int:
        return int(self.base.sizes[0])

    def numbered(self, numbers: range) -> Self:
        """Other replicates from the same seed."""
        return replace(self, items=Seeded(self.items.seed, numbers))

    def changes(self, which: np.ndarray | slice = slice(None)) -> Changes:
        """Of some replicates, drawn in NumPy."""
        items = self.items.streams() if isinstance(self.items, Seeded) else self.items
        return self.source.draw(select(items, which))

    def dataset(self, index: int) -> Batch:
        return self.batch(self.changes(np.array([index])))

    def batch(self, changes: Changes | None = None) -> Batch:
        """The replicates written out, or those that have these changes."""
        changes, base = changes or self.changes(), self.base
        x, y, weights = list(base.x), base.y, base.weights
        if changes.columns is not None:
            for row, column in zip(self.varying, changes.columns.swapaxes(0, 1), strict=True):
                x[row] = column.ravel()
        if changes.y is not None:
            y = changes.y.swapaxes(0, 1).reshape(len(y), -1)
        if changes.weights is not None:
            weights = changes.weights[:, : self.size].ravel()
        return Batch(x, y, weights, np.full(len(jax.tree.leaves(changes)[0]), self.size))
