"""What a factor's coefficients are measured from, and which parameters depend on that."""

import re
from typing import Any, NamedTuple

import numpy as np
from formulaic.parser.types import Term

from ordjax.design.coding import Coding
from ordjax.design.formulas import label
from ordjax.design.frames import Labels
from ordjax.design.layout import Layout
from ordjax.design.names import parameters


class Reference(NamedTuple):
    baseline: tuple[str, ...]
    """The level without a column; under other contrasts than treatment's, all the levels."""
    levels: tuple[str, ...]


def references(layout: Layout) -> dict[str, Reference]:
    """For each factor that is coded by contrasts, under its expression."""
    result = {}
    for coding in layout.codings:
        for term, factor, levels in _contrasts(layout, coding):
            names = ":".join(coding.columns.get(term, ()))
            rest = tuple(level for level in levels if f"{factor}[T.{level}]" not in names)
            result[factor] = Reference(rest if len(rest) == 1 else levels, levels)
    return result


def reference_levels(layout: Layout) -> list[tuple[str, str]]:
    """Each factor that has treatment contrasts, and the level that they are against."""
    pairs = [
        (factor_variable(factor), baseline[0])
        for factor, (baseline, levels) in references(layout).items()
        if len(baseline) == 1 < len(levels)
    ]
    return list(dict.fromkeys(pairs))


def factor_levels(layout: Layout, variable: str) -> list[Any] | None:
    """The values of a variable that is used as a factor."""
    column = layout.covariates[variable]
    if isinstance(column, Labels):
        return column.levels.tolist()
    if column.kind == "boolean":
        return [False, True]
    for coding in layout.codings:
        for factor in coding.side.factors:
            if factor_variable(factor.expr) == variable != factor.expr:
                return list(_levels(layout, coding, factor.expr))
    return None


def factor_variable(factor: str) -> str:
    """The x of C(x) or C(x, ...). In C(age >= 65), the factor is not the variable itself."""
    itself = re.match(r"C\(\s*(?:`([^`]+)`|(\w+))\s*[,)]", factor)
    return itself[1] or itself[2] if itself else factor


def reference_first(layout: Layout, variable: str, values: list[Any]) -> list[Any]:
    """A factor's values, starting with the one that the formula compares the others with."""
    baselines = [
        reference.baseline
        for factor, reference in references(layout).items()
        if factor_variable(factor) == variable
    ]
    return sorted(values, key=lambda value: (str(value),) not in baselines[:1])


def depending_on(layout: Layout, factors: set[str]) -> np.ndarray:
    """The parameters whose meaning changes with the references of these factors.

    They are those of each term with such a factor, and of the same term without it.
    """
    sides = [(o.name, is_scale) for o in layout.outcomes for is_scale in (False, True)]
    every, affected = parameters(layout), np.zeros(layout.likelihood.size, bool)
    for (part, is_scale), coding in zip(
        [*sides, ("association", False)], layout.codings, strict=False
    ):
        for term, factor, _ in _contrasts(layout, coding):
            if factor not in factors:
                continue
            rest = {other for other in term.factors if other.expr != factor}
            terms = {label(t) for t in coding.side.terms if t == term or set(t.factors) == rest}
            for i, p in enumerate(every):
                in_terms = (
                    (p.role == "scale") == is_scale and not p.is_intercept and p.term in terms
                )
                # A scale has no intercept: the whole location is measured in its unit.
                constant = p.role != "scale" if is_scale else p.is_intercept
                affected[i] |= p.part == part and (in_terms or (constant and not rest))
    return affected


def _contrasts(layout: Layout, coding: Coding) -> list[tuple[Term, str, tuple[str, ...]]]:
    """Each term's factors and their levels, except where every level has a column."""
    each = []
    for term in coding.side.terms:
        names = ":".join(coding.columns.get(term, ()))
        for factor in (factor.expr for factor in term.factors):
            levels = tuple(map(str, _levels(layout, coding, factor)))
            if not all(f"{factor}[{level}]" in names for level in levels):
                each.append((term, factor, levels))
    return each


def _levels(layout: Layout, coding: Coding, factor: str) -> Any:
    if coding.spec is not None and factor in coding.spec.encoder_state:
        return coding.spec.encoder_state[factor][1].get("categories", ())
    column = layout.covariates.get(factor)
    return column.levels if isinstance(column, Labels) else ()
