"""Records as rows of numbers. One array in and one out of a call saves transfers and compilation.

A template is a record whose arrays give the shapes and types for one data set.
"""

import math
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from ordjax.backend.problem import Problem, SolveResult
from ordjax.core.arrays import AnyArray, namespace
from ordjax.core.derivatives import Derivatives
from ordjax.core.information import Information
from ordjax.core.newton import Criterion, NewtonResult


def pack(record: object, lead: tuple[int, ...]) -> Any:
    """Its arrays, whose shapes begin with `lead`, side by side as (*lead, numbers)."""
    leaves = [a.reshape(*lead, a.size // math.prod(lead)) for a in jax.tree.leaves(record)]
    return namespace(*leaves).concatenate(leaves, axis=-1, dtype=np.float64)


def unpack[Record](packed: AnyArray, template: Record, typed: bool = True) -> Record:
    """The inverse of `pack`. Unless `typed`, all fields stay floats, and in NumPy are views."""
    leaves, structure = jax.tree.flatten(template)
    fields, end = [], 0
    for leaf in leaves:
        field = packed[..., end : (end := end + leaf.size)].reshape(packed.shape[:-1] + leaf.shape)
        fields.append(field.astype(leaf.dtype, copy=False) if typed else field)
    return jax.tree.unflatten(structure, fields)


def packed_length(template: object) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(template))


def _blank(*shape: int, dtype: DTypeLike = np.float64) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)


_integers = partial(_blank, dtype=np.int32)


@cache
def problem_template(size: int, band: int, levels: tuple[int, ...] = ()) -> Problem:
    vector, scalar, dense = _blank(size), _blank(), size - band
    free = _blank(size, dtype=bool)
    criterion = Criterion(free, vector, scalar, _blank(dense, dense), _blank(dense), scalar)
    return Problem(vector, vector, criterion, tuple(_integers(3, count + 1) for count in levels))


@cache
def result_template(size: int, band: int, parts: int = 0) -> SolveResult:
    vector, scalar, count, dense = _blank(size), _blank(), _integers(), size - band
    endpoint = NewtonResult(
        vector, vector, scalar, count, count, scalar, _blank(size, dense), _blank(band)
    )
    information = Information(_blank(band), _blank(band), _blank(band, dense), _blank(dense, dense))
    return SolveResult(endpoint, Derivatives(scalar, vector, information), _blank(parts))


def aligned(count: int, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """Empty arrays (count, *shape) on cache lines, so that a CPU device need not copy them."""
    size, per_line = math.prod(shape), 64 // np.dtype(dtype).itemsize
    stride = size + -size % per_line
    memory = np.empty(count * stride + per_line, dtype)
    first = -memory.ctypes.data % 64 // memory.itemsize
    padded = memory[first : first + count * stride].reshape(count, stride)
    return padded[:, :size].reshape(count, *shape)
