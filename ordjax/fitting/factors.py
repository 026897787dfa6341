"""The values of a fit's factors, and which of them the others are compared with."""

import re
from typing import Any

import numpy as np

from ordjax.design.coding import Coding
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
    found = []
    for coding in fit.layout.codings:
        for term in (term for term in coding.side.terms if term in coding.categorical):
            names = ":".join(coding.columns[term])
            for factor in term.factors:
                coded = set(
                    re.findall(rf"(?:^|:){re.escape(factor.expr)}\[T\.(.*?)\](?=:|$)", names)
                )
                rest = set(map(str, _levels(fit, coding, factor.expr))) - coded if coded else ()
                if len(rest) == 1:
                    plain = re.match(r"C\((\w+)[,)]", factor.expr)
                    found.append((plain[1] if plain else factor.expr, min(rest)))
    return list(dict.fromkeys(found))


def _levels(fit: Fitted, coding: Coding, factor: str) -> Any:
    if coding.spec is not None and factor in coding.spec.encoder_state:
        return coding.spec.encoder_state[factor][1]["categories"]
    return factor_values(fit, factor)
