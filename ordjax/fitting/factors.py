"""The values of a fit's factors, and which of them the others are compared with."""

from typing import Any

import numpy as np

from ordjax.design.formulas import is_lookup, names_in, names_read
from ordjax.design.frames import Labels
from ordjax.fitting.fitted import Fitted


def factor_values(fit: Fitted, variable: str) -> list[Any] | None:
    """The values of a variable that is used as a factor."""
    column = fit.design.covariates[variable]
    if isinstance(column, Labels):
        return column.levels.tolist()
    if column.kind == "boolean":
        return [False, True]
    factors = (f for coding in fit.layout.codings for f in coding.side.factors if not is_lookup(f))
    if any(
        factor.expr.startswith("C(") and variable in names_in(factor.expr, False)
        for factor in factors
    ):
        return [
            int(value) if value == int(value) else value
            for value in np.unique(column.values).tolist()
        ]
    return None


def _without_a_column(fit: Fitted, variable: str, values: list[Any]) -> list[Any]:
    """The values that have no treatment contrast."""
    coded = {
        name.partition("[T.")[2]
        for coding in fit.layout.codings
        for term, names in coding.columns.items()
        if len(term.factors) == 1 and variable in names_read(term.factors)
        for name in names
    }
    return [value for value in values if f"{value}]" not in coded]


def reference_first(fit: Fitted, variable: str, values: list[Any]) -> list[Any]:
    """A factor's values, starting with the one that the formula gives no column."""
    references = set(_without_a_column(fit, variable, values))
    return sorted(values, key=lambda value: value not in references)


def reference_levels(fit: Fitted) -> dict[str, Any]:
    """Of the factors that are coded by treatment contrasts."""
    factors = (term for coding in fit.layout.codings for term in coding.categorical)
    read = names_read(factor for term in factors for factor in term.factors)
    found = {}
    for variable in (name for name in fit.design.covariates if name in read):
        values = factor_values(fit, variable) or []
        if len(references := _without_a_column(fit, variable, values)) == 1:
            found[variable] = references[0]
    return found
