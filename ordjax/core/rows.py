"""The arrays of data sets, and the blocks of rows that compiled code reads from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from ordjax.core.arrays import AnyArray, ArrayT, read_slice
from ordjax.core.likelihood import Likelihood


class Rows[ArrayT: Any](NamedTuple):
    """Data with the rows on the last axis, and any data sets on the first."""

    x: Any
    """An array (columns, rows), or in the kernel a `SharedX`."""
    y: ArrayT
    """(outcomes, rows): codes from zero, and the number of levels where an outcome is missing."""
    weights: ArrayT

    def used(self, likelihood: Likelihood) -> ArrayT:
        """Which rows have weight and an outcome."""
        return (self.y < np.array(likelihood.levels)[:, None]).any(-2) & (self.weights > 0)


@register_dataclass
@dataclass(frozen=True)
class SharedX:
    """An x for use under `vmap`, in which the data sets share all but a few columns.

    Each of those is a term by itself, and is kept as (1, rows) under its row of x.
    """

    shared: AnyArray
    varying: Mapping[int, AnyArray]

    def __getitem__(self, rows: slice | int) -> AnyArray:
        if isinstance(rows, slice) and rows.start in self.varying:
            return self.varying[rows.start]
        return self.shared[rows]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shared.shape

    @property
    def dtype(self) -> np.dtype:
        return self.shared.dtype


def window(
    likelihood: Likelihood,
    rows: Rows,
    starts: Sequence[Array | int],
    size: Array | int,
    index: Array,
    block: int,
    keep_weightless: bool = False,
) -> Rows:
    """One block of a data set of `size` rows, which begins at `starts` in x, y and the weights.

    Rows past its end become rows whose outcomes are missing, and so do rows of no weight, which
    may be impossible. The arrays must extend to the end of the last block.
    """
    first = (index * block).astype(jnp.int32)
    inside = jnp.arange(block, dtype=jnp.int32) < size - first

    def read(
        array: AnyArray, start: Array | int, fill: AnyArray | int = 0, where: Array = inside
    ) -> Array:
        values = read_slice(array, start + first, block, -1)
        return jnp.where(jnp.broadcast_to(where, values.shape), values, fill)

    (in_x, in_y, in_weights), missing = starts, np.array(likelihood.levels, np.int32)[:, None]
    x, weights = jax.tree.map(lambda x: read(x, in_x), rows.x), read(rows.weights, in_weights)
    kept = inside if keep_weightless else weights != 0
    return Rows(x, read(rows.y, in_y, missing, kept), weights)
