"""Which of a likelihood's terms share a matrix product in its Hessian, and through which slots."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ordjax.core.likelihood import Likelihood
from ordjax.core.predictors import Term, take

Slots = dict[int, Any]
"""Slots that a design feeds, each with the factor that it is multiplied by there."""


class Group(NamedTuple):
    """Terms of one predictor whose designs are stacked into one matrix."""

    predictor: int
    terms: list[Term]
    shared: bool
    """Is its design the same in every lane?"""

    @property
    def params(self) -> list[int]:
        return [index for term in self.terms for index in term.params]

    def channels(self, x: Array, cuts: list[list[Array]]) -> list[tuple[Slots, Array]]:
        """The sets of slots that share a design, each with that design."""
        slots = list(zip(slots_of(cuts, self.predictor), cuts[self.predictor], strict=True))
        term = self.terms[0]
        if term.variation == "uniform" or _has_one_score(term):
            factors = {slot: _score(term, cut, x.dtype) for slot, cut in slots}
            return [(factors, jnp.concatenate([term.covariates(x) for term in self.terms]))]
        return [
            ({slot: 1}, jnp.concatenate([term.design(x, cut) for term in self.terms]))
            for slot, cut in slots
        ]


def _has_one_score(term: Term) -> bool:
    """Then its designs at all cuts are multiples of one, and so take one matrix product."""
    return term.variation == "scored" and term.width == 1


def _score(term: Term, cut: Array, dtype: Any) -> Any:
    return 1 if term.scores is None else take(jnp.asarray(term.scores, dtype), cut)[0]


class Scheme(NamedTuple):
    """Which sums are matrix products, and which are taken per cell."""

    groups: list[Group]
    intercepts: list[Group]
    few_cuts: bool
    """Then the intercepts' Hessian with the groups is cheaper as rows of the products."""

    def below(self, group: int) -> list[Group]:
        """What a group's product holds, beneath its gradient."""
        return self.groups[group:] + (self.intercepts if self.few_cuts else [])

    @property
    def per_cell(self) -> list[Group]:
        return [] if self.few_cuts else self.groups


def slots_of(cuts: list[list[Array]], predictor: int) -> range:
    first = sum(map(len, cuts[:predictor]))
    return range(first, first + len(cuts[predictor]))


def params_of(groups: list[Group]) -> list[int]:
    return [index for group in groups for index in group.params]


def scheme_for(likelihood: Likelihood, own: tuple[int, ...] | None) -> Scheme:
    def is_shared(term: Term) -> bool:
        return own is not None and not (term.columns and term.columns.start in own)

    def select(wanted: Callable[[Term], bool]) -> list[Group]:
        groups = (
            Group(
                i,
                [term for term in predictor.terms if wanted(term) and is_shared(term) == shared],
                shared,
            )
            for i, predictor in enumerate(likelihood.predictors)
            for shared in (True, False)
        )
        return [group for group in groups if group.terms]

    def per_cell(term: Term) -> bool:
        return term.variation == "each" and term.columns is None

    uniform = select(lambda term: term.variation == "uniform")
    trends = [
        group._replace(terms=[term]) for group in select(_has_one_score) for term in group.terms
    ]
    varying = select(lambda t: not (t.variation == "uniform" or _has_one_score(t) or per_cell(t)))
    intercepts = select(per_cell)
    return Scheme(uniform + trends + varying, intercepts, len(params_of(intercepts)) <= 12)
