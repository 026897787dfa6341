"""Linear predictors that vary over cuts. Their terms differ only in how they vary.

Throughout, x is (columns, rows), and a `cut` holds the number of a cut for each row.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from jax.tree_util import register_dataclass

from ordjax.core.arrays import AnyArray, ArrayT, matmul, namespace, take
from ordjax.core.kinds import Variation

STATIC = {"static": True}
"""Marks a field as part of a pytree's structure."""


@register_dataclass
@dataclass(frozen=True, eq=False)
class Term:
    """Columns of the design that vary over the cuts in the same way.

    Each column has `width` parameters, stored column after column. A "uniform" term acts alike at
    every cut, an "each" term has a parameter per cut, and a "scored" term has one per row of
    `scores`.
    """

    role: str = field(metadata=STATIC)
    """Its entry in `KINDS`."""
    variation: Variation = field(metadata=STATIC)
    columns: range | None = field(metadata=STATIC)
    """Its rows of x, or None for the constant one."""
    params: range = field(metadata=STATIC)
    scores: Any = None
    """For a scored term, an array (width, cuts)."""
    origins: tuple[int, ...] = field(default=(), metadata=STATIC)
    """For random effects: which of its columns absorbs a constant added to each, or -1."""

    @cached_property
    def count(self) -> int:
        return 1 if self.columns is None else len(self.columns)

    @cached_property
    def width(self) -> int:
        return len(self.params) // self.count

    @property
    def is_nominal(self) -> bool:
        """Do its columns have a parameter at each cut, so that it spans any other term on them?"""
        return self.variation == "each" and self.columns is not None

    def coefficients(self, params: ArrayT) -> ArrayT:
        """Its parameters as (..., columns, width)."""
        flat = params[..., self.params.start : self.params.stop]
        return flat.reshape(*flat.shape[:-1], self.count, self.width)

    def covariates(self, x: ArrayT) -> ArrayT:
        """Its rows of x."""
        if self.columns is None:
            return namespace(x).ones((1, *x.shape[1:]), x.dtype)
        return x[self.columns.start : self.columns.stop]

    def value(self, params: AnyArray, x: ArrayT, cut: AnyArray) -> ArrayT:
        """Its contribution to each row's predictor at that row's cut."""
        coefficients = self.coefficients(params)
        if self.variation == "each":
            return (take(coefficients, cut) * self.covariates(x)).sum(0)
        effects = matmul(coefficients.T, self.covariates(x))
        return (
            effects[0] if self.variation == "uniform" else (effects * self._weights(cut, x)).sum(0)
        )

    def table(self, params: ArrayT) -> ArrayT:
        """The coefficient (..., columns, cuts) of each column at each cut; one cut if uniform."""
        coefficients = self.coefficients(params)
        return matmul(coefficients, self.scores) if self.variation == "scored" else coefficients

    def transposed(self, per_cut: ArrayT) -> ArrayT:
        """The transpose of `table`: from (..., cuts, rows) to (..., width, rows)."""
        if self.variation == "uniform":
            return per_cut.sum(-2, keepdims=True)
        return matmul(self.scores, per_cut) if self.variation == "scored" else per_cut

    def design(self, x: ArrayT, cut: AnyArray) -> ArrayT:
        """The matrix (parameters, rows) whose product with the parameters is `value`."""
        if self.variation == "uniform":
            return self.covariates(x)
        if self.columns is None:
            return self._weights(cut, x)
        design = self.covariates(x)[:, None] * self._weights(cut, x)
        return design.reshape(len(self.params), *cut.shape)

    def _weights(self, cut: AnyArray, x: ArrayT) -> ArrayT:
        """The weights (width, rows) of a column's parameters at each row's cut."""
        xp = namespace(cut, x)
        if self.variation != "each":
            return take(xp.asarray(self.scores, x.dtype), cut)
        chosen = xp.arange(self.width, dtype=cut.dtype).reshape(-1, *[1] * cut.ndim) == cut[None]
        # XLA vectorises a choice between numbers, but not a conversion.
        return xp.asarray(chosen if xp is np else xp.where(chosen, 1.0, 0.0), x.dtype)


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

    def at_every_cut(self, params: AnyArray, x: ArrayT) -> ArrayT:
        """The predictor as (cuts, rows)."""
        total: Any = sum(matmul(term.table(params).T, term.covariates(x)) for term in self.terms)
        total += 0 if self.offset is None else x[self.offset][None]
        return namespace(total, x).broadcast_to(total, (self.cuts, x.shape[1]))

    def values(self, params: AnyArray, x: ArrayT, cuts: list[AnyArray]) -> list[ArrayT]:
        """The predictor at each of the given cuts, which are numbered per row."""
        uniform = (t.value(params, x, cuts[0]) for t in self.terms if t.variation == "uniform")
        shared: Any = sum(uniform, 0 if self.offset is None else x[self.offset])
        varying = [term for term in self.terms if term.variation != "uniform"]
        return [sum((term.value(params, x, cut) for term in varying), shared) for cut in cuts]
