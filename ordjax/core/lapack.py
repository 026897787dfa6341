"""Dense factorisations that are quick under `vmap`.

A library takes a batch of small matrices one at a time, so for those the loops are written out,
and the batch fills the vectors.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

_UNROLLED_TO = 8
"""The longest side for which the loops are written out."""


def cholesky(matrix: Array) -> Array:
    """The lower factor, whose last entry is NaN unless the matrix is positive definite."""
    return _batched(partial(lax.linalg.cholesky, symmetrize_input=False), _by_columns)(matrix)


def solve_lower(lower: Array, matrix: Array, transpose: bool) -> Array:
    """lower^-1 matrix, or lower'^-1 matrix."""
    solve = partial(lax.linalg.triangular_solve, left_side=True, lower=True, transpose_a=transpose)
    return _batched(solve, partial(_by_substitution, transpose=transpose))(lower, matrix)


def _by_columns(matrix: Array) -> Array:
    side = matrix.shape[-1]
    columns: list[Array] = []
    for j in range(side):
        rest = matrix[..., j] - sum(column * column[..., j, None] for column in columns)
        columns.append(jnp.where(jnp.arange(side) >= j, rest * lax.rsqrt(rest[..., j, None]), 0))
    return jnp.stack(columns, -1)


def _by_substitution(lower: Array, matrix: Array, transpose: bool) -> Array:
    side, triangle = lower.shape[-1], lower.mT if transpose else lower
    rows: dict[int, Array] = {}
    for i in reversed(range(side)) if transpose else range(side):
        known = sum(triangle[..., i, j, None] * row for j, row in rows.items())
        rows[i] = (matrix[..., i, :] - known) / triangle[..., i, i, None]
    return jnp.stack([rows[i] for i in range(side)], -2)


def _batched(
    function: Callable[..., Array], unrolled: Callable[..., Array]
) -> Callable[..., Array]:
    """The same function of matrices, of which the first is square."""

    @custom_vmap
    def batched(*matrices: Array) -> Array:
        is_small_batch = matrices[0].ndim > 2 and 0 < matrices[0].shape[-1] <= _UNROLLED_TO
        return (unrolled if is_small_batch else function)(*matrices)

    @batched.def_vmap
    def with_one_more_axis(size: int, mapped: list[bool], *matrices: Array) -> tuple[Array, bool]:
        full = (
            matrix if has_axis else jnp.broadcast_to(matrix, (size, *matrix.shape))
            for matrix, has_axis in zip(matrices, mapped, strict=True)
        )
        return batched(*full), True

    return batched
