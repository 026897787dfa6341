"""Compiled functions of single rows, applied to any number of rows without compiling again."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ordjax.engine import resources

_SHORT, _LONG = 504, 8064


def each_block(
    function: Callable[..., Any], shared: tuple[Any, ...], *arrays: Any, per_row: int = 1
) -> Iterator[tuple[int, Any]]:
    """Call `function(*shared, *blocks)` in float64, on blocks of the arrays' last axis.

    A list of columns stands for the array that would hold them.
    Yields the number of real rows in each block, and its result. The last block is filled up with
    zeros. `per_row` is about how many numbers the function holds for each row.
    """
    size = arrays[-1].shape[-1]
    block = (
        _LONG if size > 16 * _SHORT and per_row < 256 else max(1, min(_SHORT, 4_000_000 // per_row))
    )
    device = next(
        d
        for d in (*resources.devices(0), *jax.local_devices())
        if d.process_index == jax.process_index()
    )

    def call(first: int) -> tuple[int, Any]:
        count = min(block, size - first)
        blocks = [_block(array, first, count, block) for array in arrays]
        with jax.enable_x64(True), jax.default_device(device):
            return count, jax.tree.map(np.asarray, function(*shared, *blocks))

    return resources.spread(
        call, range(0, max(size, 1), block), None if block == _LONG or per_row >= 256 else 1
    )


def _block(array: Any, first: int, count: int, length: int) -> np.ndarray:
    if isinstance(array, list):
        block = np.zeros((len(array), length))
        for row, column in zip(block, array, strict=True):
            row[:count] = column[first : first + count]
        return block
    block = np.zeros((*array.shape[:-1], length), array.dtype)
    block[..., :count] = array[..., first : first + count]
    return block


def map_rows(
    function: Callable[..., Any], shared: tuple[Any, ...], *arrays: np.ndarray, per_row: int = 1
) -> Any:
    """The results for all rows, which are on the last axis."""
    parts = [
        jax.tree.map(lambda a, count=count: a[..., :count], result)
        for count, result in each_block(function, shared, *arrays, per_row=per_row)
    ]
    return jax.tree.map(lambda *each: np.concatenate(each, axis=-1), *parts)
