"""The array API computes in float32 at least, whatever its inputs and its device."""

from collections.abc import Callable
from functools import wraps

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def widened(values: ArrayLike) -> Array:
    """The values as an array, in float32 if they are floats of fewer bits."""
    array = jnp.asarray(values)
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(jnp.float32) if narrow else array


def full_precision[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Keep an accelerator from rounding the inputs of the function's matrix products."""

    @wraps(function)
    def precise(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with jax.default_matmul_precision("highest"):
            return function(*args, **keywords)

    return precise
