"""The observed information and its linear algebra.

With many levels, the intercepts' block is tridiagonal and is stored as a band. With few, the band
is empty and `dense_block` is the whole matrix. Everything here is linear in the band's length.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ordjax.core.arrays import ArrayT, matmul
from ordjax.core.lapack import cholesky, solve_lower


class Information[ArrayT: Any](NamedTuple):
    """The symmetric matrix [[band, border], [border', dense_block]]."""

    diagonal: ArrayT
    """(band)."""
    off_diagonal: ArrayT
    """(band): entry i joins i to the next parameter of the band that is free."""
    border: ArrayT
    """(band, other parameters)."""
    dense_block: ArrayT

    def main_diagonal(self) -> Array:
        return jnp.concatenate([self.diagonal, jnp.diagonal(self.dense_block)])

    def dense(self) -> Array:
        """The whole matrix, when every parameter of the band is free."""
        above = jnp.eye(len(self.diagonal), k=1, dtype=self.diagonal.dtype)
        above *= self.off_diagonal[:, None]
        band = jnp.diag(self.diagonal) + above + above.T
        return jnp.block([[band, self.border], [self.border.T, self.dense_block]])

    def factor(self, free: Array, ridge: Array) -> Factor:
        """Factor the matrix of the free parameters, with `ridge` added to its diagonal."""
        band = len(self.diagonal)
        in_band, in_block, added = free[:band], free[band:], jnp.where(free, ridge, 1)
        dense_block = jnp.where(in_block[:, None] & in_block[None], self.dense_block, 0)
        dense_block += jnp.diag(added[band:])
        factored = Band(self.diagonal, self.off_diagonal, in_band)
        coupling: Array = self.border
        if band:
            factored = factor_band(self.diagonal + added[:band], self.off_diagonal, in_band)
            border = jnp.where(in_block[None], self.border, 0)
            coupling = factored.solve(border)
            dense_block -= matmul(border.T, coupling)
        return Factor(factored, coupling, cholesky(dense_block))


class Band(NamedTuple):
    """A tridiagonal matrix as L D L', in which parameters that are not free are skipped."""

    pivots: Array
    """The diagonal of D."""
    ratios: Array
    """The subdiagonal of L."""
    free: Array

    def solve(self, matrix: Array) -> Array:
        """band^-1 matrix, by a forward and a backward substitution."""

        def down(carried: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
            value, pivot, ratio, free = row
            solved = value - carried
            return jnp.where(free, ratio * solved, carried), solved / pivot

        def up(following: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
            value, ratio, free = row
            solved = value - ratio * following
            return jnp.where(free, solved, following), jnp.where(free, solved, 0)

        zeros = jnp.zeros_like(matrix[0])
        forward = lax.scan(down, zeros, (matrix, *self))[1]
        return lax.scan(up, zeros, (forward, self.ratios, self.free), reverse=True)[1]

    def inverse_diagonal(self) -> Array:
        def up(following: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
            pivot, ratio, free = row
            variance = 1 / pivot + ratio * ratio * following
            return jnp.where(free, variance, following), jnp.where(free, variance, 0)

        if not len(self.pivots):
            return self.pivots
        return lax.scan(up, jnp.zeros((), self.pivots.dtype), tuple(self), reverse=True)[1]


def factor_band(diagonal: Array, off_diagonal: Array, free: Array) -> Band:
    def down(carried: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        entry, next_to, free = row
        pivot = jnp.where(free, entry - carried, 1)
        return jnp.where(free, next_to * next_to / pivot, carried), pivot

    pivots = lax.scan(down, jnp.zeros((), diagonal.dtype), (diagonal, off_diagonal, free))[1]
    return Band(pivots, off_diagonal / pivots, free)


class Factor(NamedTuple):
    """A factored `Information`. It holds NaN unless the matrix is positive definite."""

    band: Band
    coupling: Array
    """band^-1 border."""
    lower: Array
    """The Cholesky factor of the band's Schur complement."""

    def is_definite(self) -> Array:
        return (self.lower[-1, -1] > 0 if self.lower.size else True) & (self.band.pivots > 0).all()

    def solve(self, vector: Array) -> Array:
        band = len(self.coupling)
        head, rest = vector[:band, None], vector[band:, None]
        rest = self._divide(self._divide(rest - matmul(self.coupling.T, head)), transpose=True)
        if band:
            head = self.band.solve(head) - matmul(self.coupling, rest)
        return jnp.concatenate([head, rest])[:, 0]

    def cov_factor(self) -> Array:
        """R, such that the inverse is R R' plus, in its block, the band's own inverse."""
        rest = self._divide(jnp.eye(len(self.lower), dtype=self.lower.dtype), transpose=True)
        return jnp.concatenate([-matmul(self.coupling, rest), rest])

    def _divide(self, matrix: Array, transpose: bool = False) -> Array:
        return solve_lower(self.lower, matrix, transpose)
