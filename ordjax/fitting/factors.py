"""The values of a fit's factors, and which of them the others are compared with."""

import re
from typing import Any

import numpy as np

from ordjax.design.formulas import is_lookup, names_read
from ordjax.design.frames import Labels
from ordjax.design.references import references
from ordjax.fitting.fitted import Fitted


def factor_values(fit: Fitted, variable: str) -> list[Any] | None:
    """The values of a variable that is used as a factor."""
    column = fit.design.covariates[variable]
    if isinstance(column, Labels):
        return column.levels.tolist()
    if column.kind == "boolean":
        return [False, True]
    factors = (f for coding in fit.layout.codings for f in coding.side.factors if not is_lookup(f))
    # In C(age >= 65), the factor is not the variable itself.
    itself = re.compile(rf"C\(\s*`?{re.escape(variable)}`?\s*[,)]")
    if any(itself.match(factor.expr) for factor in factors):
        return [
            int(value) if value == int(value) else value
            for value in np.unique(column.values).tolist()
        ]
    return None


def reference_first(fit: Fitted, variable: str, values: list[Any]) -> list[Any]:
    """A factor's values, starting with the one that the formula gives no column."""
    columns = [
        name
        for coding in fit.layout.codings
        for term, names in coding.columns.items()
        if len(term.factors) == 1 and variable in names_read(term.factors)
        for name in names
    ]
    return sorted(values, key=lambda value: any(c.endswith(f"[T.{value}]") for c in columns))


def reference_levels(fit: Fitted) -> list[tuple[str, str]]:
    """Each factor that has treatment contrasts, and the level that they are against."""
    pairs = []
    for factor, (baseline, levels) in references(fit.layout).items():
        if len(baseline) == 1 < len(levels):
            plain = re.match(r"C\((\w+)[,)]", factor)
            pairs.append((plain[1] if plain else factor, baseline[0]))
    return list(dict.fromkeys(pairs))
