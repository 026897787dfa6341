"""J = d slots / d params, the linear map from the parameters to each row's slots.

J is sparse and is never formed. Each group of terms has a few designs, and a design X with factors
f adds f[s] X'b to each of its slots s, where b holds the group's parameters.

The rows are on the last axis. NumPy arrays may have an axis of data sets just before it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ordjax.core.arrays import AnyArray, matmul, namespace, take
from ordjax.core.jets import times, total_of
from ordjax.core.likelihood import Likelihood, Place
from ordjax.core.predictors import Term

Factors = dict[int, Any]
"""Slots, each with an array of one factor per row, or with the integer 1."""


class SlotDesign(NamedTuple):
    factors: Factors
    matrix: AnyArray
    """(parameters, rows)."""
    shared: bool = False
    """Is the matrix the same in all data sets?"""


GroupDesigns = list[list[SlotDesign]]
"""The designs of each of some groups."""


@dataclass(frozen=True, eq=False)
class TermGroup:
    """Terms of one predictor whose designs are stacked, so as to share matrix products."""

    terms: list[Term]
    slots: range
    shared: bool = False

    @cached_property
    def params(self) -> np.ndarray:
        return np.array([index for term in self.terms for index in term.params], np.int32)

    def designs(self, x: AnyArray, cuts: list[AnyArray]) -> list[SlotDesign]:
        """One design for all slots where they differ only by a factor, and else one for each."""
        xp, first = namespace(x), self.terms[0]
        factors: Factors = dict.fromkeys(self.slots, 1)
        if len(self.terms) == 1 and _has_one_score(first):
            factors = {s: take(xp.asarray(first.scores, x.dtype), cuts[s])[0] for s in self.slots}
        elif first.variation != "uniform":
            by_slot = {s: [term.design(x, cuts[s]) for term in self.terms] for s in self.slots}
            return [SlotDesign({s: 1}, xp.concatenate(by_slot[s]), self.shared) for s in by_slot]
        matrix = xp.concatenate([term.covariates(x) for term in self.terms])
        return [SlotDesign(factors, matrix, self.shared)]


def has_one_dataset(matrix: AnyArray) -> bool:
    return matrix.ndim == 2 or matrix.shape[1] == 1


def _has_one_score(term: Term) -> bool:
    return term.variation == "scored" and term.width == 1


@lru_cache(64)
def few_groups(likelihood: Likelihood) -> list[TermGroup]:
    """The groups for NumPy, where each operation costs: a predictor's uniform terms, and the rest.

    The intercepts of a band are left out.
    """
    terms = [term for term in likelihood.terms if term.params[0] >= likelihood.band]
    return _groups(likelihood, terms, lambda term: term.variation != "uniform")


def fine_groups(
    likelihood: Likelihood, varying_columns: tuple[int, ...] | None = None
) -> tuple[list[TermGroup], list[TermGroup]]:
    """The groups for compiled code, where only arithmetic costs; then the intercepts'.

    Each term with one score is a group by itself. With `varying_columns`, data sets share all
    other rows of x, and those are grouped apart.
    """

    def kind(term: Term) -> tuple[int, ...]:
        if _has_one_score(term):
            return 1, term.params.start
        return (0,) if term.variation == "uniform" else (2,)

    intercepts = [t for t in likelihood.terms if t.variation == "each" and t.columns is None]
    others = [term for term in likelihood.terms if term not in intercepts]
    grouped = partial(_groups, likelihood, kind=kind, varying=varying_columns)
    return grouped(others), grouped(intercepts)


def _groups(
    likelihood: Likelihood,
    terms: list[Term],
    kind: Callable[[Term], Any],
    varying: tuple[int, ...] | None = None,
) -> list[TermGroup]:
    """Sorted by kind, the terms that agree in it, in their predictor and in being shared."""
    pairs = zip(likelihood.predictors, likelihood.slot_ranges, strict=True)
    slots = {term: its_slots for predictor, its_slots in pairs for term in predictor.terms}

    def key(term: Term) -> tuple[Any, int, bool]:
        varies = varying is None or (term.columns is not None and term.columns.start in varying)
        return kind(term), slots[term].start, varies

    runs = [(list(run), varies) for (*_, varies), run in groupby(sorted(terms, key=key), key)]
    return [TermGroup(run, slots[run[0]], not varies) for run, varies in runs]


class Jacobian(NamedTuple):
    """The columns of J that belong to some groups, for some rows."""

    groups: list[TermGroup]
    designs: GroupDesigns

    @classmethod
    def at(
        cls, likelihood: Likelihood, groups: list[TermGroup], x: AnyArray, places: list[Place]
    ) -> Jacobian:
        cuts = likelihood.slot_cuts(places)
        return cls(groups, [group.designs(x, cuts) for group in groups])

    def times(self, vectors: AnyArray) -> dict[int, Any]:
        """J v for vectors (count, parameters): (count, rows) for each slot that the groups reach.

        With an axis of data sets, each has its own vector.
        """
        xp = namespace(vectors)
        slots: dict[int, Any] = {}
        for group, designs in zip(self.groups, self.designs, strict=True):
            coefficients = take(vectors, group.params)
            for factors, matrix, _ in designs:
                if has_one_dataset(matrix):
                    effect = matmul(coefficients, matrix.reshape(len(matrix), matrix.shape[-1]))
                else:
                    effect = matmul(coefficients[:, None], matrix.swapaxes(0, 1))[:, 0]
                for slot, factor in factors.items():
                    part = effect if isinstance(factor, int) else effect * xp.atleast_2d(factor)
                    slots[slot] = slots[slot] + part if slot in slots else part
        return slots

    def transposed_times(self, in_slots: np.ndarray, params: range) -> np.ndarray:
        """Each row's J'u, from (..., slots, rows) to (..., params, rows)."""
        in_params = np.zeros((*in_slots.shape[:-2], len(params), in_slots.shape[-1]))
        for group, designs in zip(self.groups, self.designs, strict=True):
            in_params[..., group.params - params.start, :] = total_of(
                total_of(times(in_slots[..., s, None, :], f) for s, f in factors.items()) * matrix
                for factors, matrix, _ in designs
            )
        return in_params
