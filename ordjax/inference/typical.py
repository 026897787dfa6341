"""The values at which a variable is compared or held, where the caller names none."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.design import Design
from ordjax.design.frames import Column, Frame, Labels
from ordjax.design.layout import like
from ordjax.design.references import factor_levels
from ordjax.errors import ModelError, OrdjaxError, choose
from ordjax.fitting.estimates import Estimates

By = str | Sequence[str] | Mapping[str, Any] | None
"""One variable, several, or a mapping from variables to their values."""

_FEW_VALUES = 12
"""Up to so many, a number's values are groups of their own, as visits and doses are."""
_QUARTILES = [0, 0.25, 0.5, 0.75, 1]


def summaries(fit: Estimates) -> dict[str, dict[str, Any]]:
    """For each variable, all that this module takes from the rows. A saved model keeps it."""
    each: dict[str, dict[str, Any]] = {}
    for name in fit.layout.covariates:
        each[name] = {"held": _typical(fit, name)}
        if factor_levels(fit.layout, name) is None:
            each[name]["quartiles"] = quantiles_of(fit, name, _QUARTILES)
            each[name]["values"] = categories(fit, name, _FEW_VALUES)
    return each


def rows_of(fit: Estimates) -> Design | None:
    """A fit's rows, which a saved model lacks."""
    try:
        return getattr(fit, "design", None)
    except OrdjaxError:
        return None


def _rows(fit: Estimates, variable: str) -> Design:
    if (design := rows_of(fit)) is None:
        raise ModelError(
            f"This fit has no rows from which to choose values of {variable!r}. Give them, with "
            "between=, at= or by={name: values}."
        )
    return design


def as_column(fit: Estimates, variable: str, values: Any) -> Column:
    """Values that a caller gave, read as the fitted column was."""
    choose("variable", variable, fit.layout.covariates)
    series = Frame({variable: list(values)}).series(variable)
    column = like(variable, series, fit.layout.covariates[variable])
    if column.missing() is not None:
        raise ModelError(f"{variable!r} cannot be set to a missing value.")
    return column


def quantiles_of(fit: Estimates, variable: str, q: Any) -> list[Any]:
    """NumPy's and R's default quantiles, as if rows were repeated by weight. Dates stay whole."""
    if fit.summaries and set(q) <= set(_QUARTILES):
        return [fit.summaries[variable]["quartiles"][_QUARTILES.index(share)] for share in q]
    design = _rows(fit, variable)
    column, weights = design.covariates[variable], design.frequencies()
    order = np.argsort(column[0])
    ranks = weights[order].cumsum() / min(weights.mean(), 1)
    below, share = np.divmod((ranks[-1] - 1) * np.asarray(q, float), 1)
    ends = order[ranks.searchsorted([below + 1e-9, below + 1 + 1e-9]).clip(max=len(order) - 1)]
    ends[:, np.equal(q, 1)] = order[-1]  # However little that row weighs.
    if column.kind != "number":
        return list(design.column(variable)[ends[0]])
    low, high = column[0][ends]
    return (low + (high - low) * share).tolist()


def categories(fit: Estimates, variable: str, most: int = 2) -> list[Any] | None:
    """The values of a factor, or of a number that has no more than a few."""
    choose("variable", variable, fit.layout.covariates)
    levels, design = factor_levels(fit.layout, variable), rows_of(fit)
    if levels is None and fit.summaries:
        values = fit.summaries[variable]["values"]
        return values if values and len(values) <= most else None
    if levels is not None or design is None:
        return levels
    first = np.unique(design.covariates[variable][0], return_index=True)[1]
    return pd.Series(design.column(variable)[first]).tolist() if len(first) <= most else None


def held(fit: Estimates, variables: Iterable[str], at: Mapping[str, Any] | None) -> dict[str, Any]:
    """Each variable `at` its given value, or else at its median or its commonest category."""
    for name, value in (at := at or {}).items():
        choose("variable", name, fit.layout.covariates)
        if np.ndim(value):
            raise ModelError(
                f"at takes one value of {name!r}. To compare groups, give by={name!r}."
            )
    return {name: at[name] if name in at else _typical(fit, name) for name in variables}


def _typical(fit: Estimates, variable: str) -> Any:
    if fit.summaries:
        return fit.summaries[variable]["held"]
    if categories(fit, variable) is None:
        return quantiles_of(fit, variable, [0.5])[0]
    design = _rows(fit, variable)
    codes = pd.factorize((column := design.covariates[variable])[0])[0]
    row = (codes == np.bincount(codes, design.frequencies()).argmax()).argmax()
    if isinstance(column, Labels):
        return column.levels[column.codes[row]]
    return design.column(variable)[row]


def groups(fit: Estimates, by: By) -> dict[str, list[Any]]:
    """The values of each variable: as given, or all if they are few, or else the quartiles."""
    if isinstance(by, Mapping):
        for name in by:
            choose("variable", name, fit.layout.covariates)
        return {name: list(values) if np.ndim(values) else [values] for name, values in by.items()}
    return {
        name: categories(fit, name, _FEW_VALUES)
        or list(dict.fromkeys(quantiles_of(fit, name, [0.25, 0.5, 0.75])))
        for name in ([by] if isinstance(by, str) else by or ())
    }


def shown(value: Any) -> str:
    """A variable's value in a label."""
    if isinstance(value, float | np.floating):
        digits = max(4, len(f"{abs(value):.0f}") + 1)
        return f"{value:z.{digits}g}"
    if isinstance(value, pd.Timestamp) and value == value.normalize():
        return str(value.date())
    return str(value)


def where(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {shown(value)}" for name, value in values.items())
