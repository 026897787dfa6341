"""What code needs to be written once for NumPy and JAX arrays.

Given NumPy arrays it computes in NumPy, which needs no compilation for each new formula.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

AnyArray = np.ndarray | jax.Array
ArrayT = TypeVar("ArrayT", bound=Any)
"""NumPy's or JAX's array: the same throughout a signature or a record.

Bound to `AnyArray`, mypy would take each slice of one kind for possibly the other.
"""

# Their starts are never negative, so they need no test of that.
read_slice = partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)
write_slice = partial(jax.lax.dynamic_update_slice_in_dim, allow_negative_indices=False)


def namespace(*arrays: AnyArray) -> Any:
    """`numpy` if all the arrays are NumPy's, and else `jax.numpy`."""
    return np if all(isinstance(array, np.ndarray | np.generic) for array in arrays) else jnp


def matmul(a: AnyArray, b: AnyArray) -> Any:
    """a @ b in the inputs' own precision, which a GPU would lower for float32."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a @ b
    return jnp.matmul(a, b, precision="highest")


def take(table: AnyArray, index: AnyArray) -> Any:
    """table[:, index], for indices known to be in range."""
    if namespace(table, index) is np:
        return table.take(index, axis=1)
    return (
        jnp.asarray(table).at[:, index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    )


def add_at(totals: jax.Array, index: AnyArray, values: AnyArray) -> jax.Array:
    """totals[index] += values, where an index may repeat and is known to be in range."""
    return totals.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def sum_at(index: AnyArray, values: AnyArray, length: int) -> Any:
    """The sum of the values at each index. NumPy's values lead with an axis of data sets."""
    if not isinstance(values, np.ndarray):
        return add_at(jnp.zeros(length, values.dtype), index, values)
    keys = np.arange(0, len(values) * length, length)[:, None] + index
    return np.bincount(keys.ravel(), values.ravel(), len(values) * length).reshape(-1, length)


def tally(index: AnyArray, values: AnyArray, length: int) -> Any:
    """For each data set, the sum (data sets, length) of its values at each index.

    The values are integers, whose sums do not depend on the order in which a GPU takes them.
    """
    xp = namespace(index, values)
    index, values = xp.broadcast_arrays(index, values)
    if xp is np:
        return sum_at(index, values, length)
    keys = index + length * jnp.arange(len(index), dtype=index.dtype)[:, None]
    return sum_at(keys.ravel(), values.ravel(), len(index) * length).reshape(-1, length)


@cache
def triangle_positions(side: int) -> np.ndarray:
    """(side, side): where each entry of a symmetric matrix lies in its upper triangle, by rows."""
    positions, (i, j) = np.empty((side, side), np.int32), np.triu_indices(side)
    positions[i, j] = positions[j, i] = np.arange(len(i))
    return positions


def while_loop(running: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    if namespace(*jax.tree.leaves(state)) is jnp:
        return jax.lax.while_loop(running, step, state)
    while running(state):
        state = step(state)
    return state


def resized(array: AnyArray, length: int) -> Any:
    """With its last axis cut or filled with zeros."""
    missing = max(length - array.shape[-1], 0)
    return namespace(array).pad(array[..., :length], [(0, 0)] * (array.ndim - 1) + [(0, missing)])


def as_floats(array: AnyArray) -> Any:
    """In float64, and in NumPy with its last axis contiguous."""
    return (
        np.ascontiguousarray(array, float) if isinstance(array, np.ndarray) else array.astype(float)
    )
