"""Dense factorisations that are safe under `vmap`.

Before JAX 0.12, a batched LAPACK call of enough work queues its parts on XLA's thread pool, and
waits for them on a thread of that pool. If every thread does so, the process hangs. So on a CPU
a batch is taken in parts too small to be queued.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

_QUEUED_FROM = 200_000
"""The batch's size times the cube of a matrix's side."""


def cholesky(matrix: Array) -> Array:
    """The lower factor, or NaN unless the matrix is positive definite."""
    return _in_parts(partial(lax.linalg.cholesky, symmetrize_input=False))(matrix)


def solve_lower(lower: Array, matrix: Array, transpose: bool) -> Array:
    """lower^-1 matrix, or lower'^-1 matrix."""
    solve = partial(lax.linalg.triangular_solve, left_side=True, lower=True, transpose_a=transpose)
    return _in_parts(solve)(lower, matrix)


def _in_parts(function: Callable[..., Array]) -> Callable[..., Array]:
    """The same function of matrices, the first being square and the last shaped as the result."""
    if jax.__version_info__ >= (0, 12):
        return function

    def by_parts(*matrices: Array) -> Array:
        most = max(1, (_QUEUED_FROM - 1) // matrices[0].shape[-1] ** 3)
        stacks = [matrix.reshape(-1, *matrix.shape[-2:]) for matrix in matrices]
        if len(stacks[0]) <= most:
            return function(*matrices)
        results = lax.map(lambda each: function(*each), stacks, batch_size=most)
        return results.reshape(matrices[-1].shape)

    @custom_vmap
    def batched(*matrices: Array) -> Array:
        if matrices[0].ndim == 2 or not matrices[0].size:
            return function(*matrices)
        return lax.platform_dependent(*matrices, cpu=by_parts, default=function)

    @batched.def_vmap
    def with_one_more_axis(size: int, mapped: list[bool], *matrices: Array) -> tuple[Array, bool]:
        full = (
            matrix if has_axis else jnp.broadcast_to(matrix, (size, *matrix.shape))
            for matrix, has_axis in zip(matrices, mapped, strict=True)
        )
        return batched(*full), True

    return batched
