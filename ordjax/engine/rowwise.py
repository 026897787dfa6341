"""Compiled functions of single rows, applied to any number of rows without compiling again."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ordjax.engine import resources

_SHORT, _LONG = 504, 16_128


def each_block(
    function: Callable[..., Any], shared: tuple[Any, ...], *arrays: np.ndarray, per_row: int = 1
) -> Iterator[tuple[int, Any]]:
    """Call `function(*shared, *blocks)` in float64, on blocks of the arrays' last axis.

    Yields the number of real rows in each block, and its result. The last block is filled up with
    zeros. `per_row` is about how many numbers the function holds for each row.
    """
    size = arrays[0].shape[-1]
    block = _LONG if size > 16 * _SHORT and per_row < 256 else max(8, min(_SHORT, 4_000_000 // per_row))
    device = next(d for d in (*resources.devices(0), *jax.local_devices()) if d.process_index == jax.process_index())

    def call(first: int) -> tuple[int, Any]:
        count = min(block, size - first)
        blocks = [np.zeros((*array.shape[:-1], block), array.dtype) for array in arrays]
        for own, array in zip(blocks, arrays, strict=True):
            own[..., :count] = array[..., first : first + count]
        with jax.enable_x64(True), jax.default_device(device):
            return count, jax.tree.map(np.asarray, function(*shared, *blocks))

    return resources.spread(call, range(0, max(size, 1), block), None if block == _LONG or per_row >= 256 else 1)


def map_rows(function: Callable[..., Any], shared: tuple[Any, ...], *arrays: np.ndarray, per_row: int = 1) -> Any:
    """The results for all rows, which are on the last axis."""
    parts = [
        jax.tree.map(lambda a, count=count: a[..., :count], result)
        for count, result in each_block(function, shared, *arrays, per_row=per_row)
    ]
    return jax.tree.map(lambda *each: np.concatenate(each, axis=-1), *parts)
