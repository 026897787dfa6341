"""Linear predictors that vary over cuts. Their terms differ only in how they vary."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

STATIC = {"static": True}
"""Marks a field as part of a pytree's structure."""


def matmul(a: Any, b: Any) -> Array:
    """A product in the inputs' own precision, which a GPU would lower for float32."""
    return jnp.matmul(a, b, precision="highest")


@register_dataclass
@dataclass(frozen=True, eq=False)
class Term:
    """Columns of the design that vary over the cuts in the same way.

    Each column has `width` parameters, stored column after column. A "uniform" term acts alike at
    every cut, an "each" term has a parameter per cut, and a "scored" term has one per row of
    `scores`.
    """

    role: str = field(metadata=STATIC)
    variation: Literal["uniform", "scored", "each"] = field(metadata=STATIC)
    columns: range | None = field(metadata=STATIC)
    """Its rows of x, or None for the constant one."""
    params: range = field(metadata=STATIC)
    scores: Any = None

    @cached_property
    def count(self) -> int:
        return 1 if self.columns is None else len(self.columns)

    @cached_property
    def width(self) -> int:
        return len(self.params) // self.count

    def coefficients(self, params: Any) -> Any:
        """Its parameters as (..., columns, width)."""
        own = params[..., self.params.start : self.params.stop]
        return own.reshape(*own.shape[:-1], self.count, self.width)

    def covariates(self, x: Array) -> Array:
        if self.columns is None:
            return jnp.ones((1, x.shape[1]), x.dtype)
        return x[self.columns.start : self.columns.stop]

    def value(self, params: Array, x: Array, cut: Array) -> Array:
        """Its contribution to each row's predictor at that row's cut."""
        coefficients = self.coefficients(params)
        if self.variation == "each":
            return (take(coefficients, cut) * self.covariates(x)).sum(0)
        effects = matmul(coefficients.T, self.covariates(x))
        return effects[0] if self.variation == "uniform" else (effects * self._at(cut, x)).sum(0)

    def table(self, params: Any) -> Any:
        """The coefficient (..., columns, cuts) of each column at each cut; one cut if uniform."""
        coefficients = self.coefficients(params)
        return coefficients @ self.scores if self.variation == "scored" else coefficients

    def design(self, x: Array, cut: Array) -> Array:
        """The matrix (parameters, rows) whose product with the parameters is `value`."""
        if self.variation == "uniform":
            return self.covariates(x)
        return (self.covariates(x)[:, None] * self._at(cut, x)).reshape(len(self.params), -1)

    def _at(self, cut: Array, x: Array) -> Array:
        if self.variation == "each":
            return jnp.where(
                jnp.arange(self.width, dtype=cut.dtype)[:, None] == cut[None], 1.0, 0.0
            ).astype(x.dtype)
        return take(jnp.asarray(self.scores, x.dtype), cut)


@register_dataclass
@dataclass(frozen=True, eq=False)
class Predictor:
    """A sum of terms and an offset, with a value for each row at each cut."""

    cuts: int = field(metadata=STATIC)
    terms: tuple[Term, ...]
    offset: int | None = field(default=None, metadata=STATIC)

    @cached_property
    def varies(self) -> bool:
        return any(term.variation != "uniform" for term in self.terms)

    def at_every_cut(self, params: Array, x: Array) -> Array:
        """The predictor as (cuts, rows)."""
        total: Any = sum(matmul(term.table(params).T, term.covariates(x)) for term in self.terms)
        total += 0 if self.offset is None else x[self.offset][None]
        return jnp.broadcast_to(total, (self.cuts, x.shape[1]))

    def values(self, params: Array, x: Array, cuts: list[Array]) -> list[Array]:
        """The predictor at each of the given cuts, which are numbered per row."""
        shared: Any = 0 if self.offset is None else x[self.offset]
        shared += sum(t.value(params, x, cuts[0]) for t in self.terms if t.variation == "uniform")
        varying = [term for term in self.terms if term.variation != "uniform"]
        return [sum((term.value(params, x, cut) for term in varying), shared) for cut in cuts]


def take(table: Array, cut: Array) -> Array:
    """The table's columns at indices known to be in range."""
    return table.at[:, cut].get(mode="promise_in_bounds", wrap_negative_indices=False)
