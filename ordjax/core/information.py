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
            coupling = factored.forward(self.border, in_block)
            dense_block -= matmul(coupling.T * factored.pivots, coupling)
        return Factor(factored, coupling, cholesky(dense_block))


class Band(NamedTuple):
    """A tridiagonal matrix as L D L', in which parameters that are not free are skipped."""

    pivots: Array
    """The diagonal of D."""
    ratios: Array
    """The subdiagonal of L."""
    free: Array

    def solve(self, matrix: Array) -> Array:
        """band^-1 matrix."""
        return self.backward(self.forward(matrix))

    def forward(self, matrix: Array, columns: Array | bool = True) -> Array:
        """(L D)^-1 matrix, with zeros outside the free rows and the chosen columns."""

        def down(carried: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
            value, pivot, ratio, free = row
            solved = jnp.where(free & columns, value - carried, 0)
            return jnp.where(free, ratio * solved, carried), solved / pivot

        return lax.scan(down, jnp.zeros_like(matrix[0]), (matrix, *self))[1]

    def backward(self, matrix: Array) -> Array:
        """L'^-1 matrix."""

        def up(following: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
            value, ratio, free = row
            solved = value - ratio * following
            return jnp.where(free, solved, following), jnp.where(free, solved, 0)

        return lax.scan(up, jnp.zeros_like(matrix[0]), (matrix, *self[1:]), reverse=True)[1]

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
    """`band.forward` of the border."""
    lower: Array
    """The Cholesky factor of the band's Schur complement."""

    def is_definite(self) -> Array:
        return (self.lower[-1, -1] > 0 if self.lower.size else True) & (self.band.pivots > 0).all()

    def solve(self, vector: Array) -> Array:
        band = len(self.coupling)
        head, rest = vector[:band], vector[band:]
        if band:
            head = self.band.forward(head)
            rest -= matmul(head * self.band.pivots, self.coupling)
        rest = self._divide(self._divide(rest[:, None]), transpose=True)[:, 0]
        if band:
            head = self.band.backward(head - matmul(self.coupling, rest))
        return jnp.concatenate([head, rest])

    def cov_factor(self) -> Array:
        """R, such that the inverse is R R' plus, in its block, the band's own inverse."""
        rest = self._divide(jnp.eye(len(self.lower), dtype=self.lower.dtype), transpose=True)
        head = matmul(self.coupling, -rest)
        return jnp.concatenate([self.band.backward(head) if len(head) else head, rest])

    def _divide(self, matrix: Array, transpose: bool = False) -> Array:
        return solve_lower(self.lower, matrix, transpose)
