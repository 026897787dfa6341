"""What code needs to be written once for NumPy and JAX arrays.

Given NumPy arrays it computes in NumPy, which needs no compilation for each new formula.
"""

from functools import partial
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
    return np if all(isinstance(array, np.ndarray) for array in arrays) else jnp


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
