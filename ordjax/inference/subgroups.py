"""One measure of a treatment's effect, overall and in several sets of subgroups."""

from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.variables import Equation
from ordjax.errors import ModelError, choose, listed
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.quantity import Quantity
from ordjax.inference.differences import Steps, code_terms, difference, step_weights
from ordjax.inference.hypotheses import wald_of_known
from ordjax.inference.odds import equations_in
from ordjax.inference.tables import as_ratios, explain, wald_table
from ordjax.inference.treatment_effect import (
    arms_of,
    interacts,
    observations,
    subgroups,
    treatment_effect,
)
from ordjax.inference.typical import as_column


def effects_by_subgroup(
    fit: Fitted,
    variable: str,
    arms: tuple[Any, Any],
    columns: list[str],
    measure: str | None,
    outcome: str | None,
    effects: str,
    level: float,
) -> tuple[str, tuple[Any, Any], list[pd.DataFrame]]:
    """The measure, the treated and control values, and a table overall and then for each column.

    A column's table has a row per subgroup, with its size `n` and the `p_interaction`.
    """
    choose("effects", effects, ["average", "zero"])
    arms, part = arms_of(fit, variable, *arms), fit.layout.part(outcome)
    equations = equations_in(fit, fit.layout.parts[part], variable)
    if not any(equation.modifiers(variable) for equation in equations):
        raise ModelError(
            f"The model assumes that {variable!r} has one effect in all subgroups. Add its "
            f"interactions with {listed(columns)} to the formula."
        )
    options, steps = ["superiority", "mean"], {}
    if equations[0].has_odds_ratios:
        steps = _steps_by_row(fit, equations[0], variable, arms)
        # An odds ratio that differs between cuts is not one measure.
        if step_weights(equations[0], {k: step[:1] for k, step in steps.items()})[0].shape[1] == 1:
            options.insert(0, "odds_ratio")
    choose("measure", measure := measure or options[0], options)

    tables = []
    for by in [None, *columns]:
        everyone = pd.Index(["overall"]), [np.arange(fit.design.size)]
        groups, members = everyone if by is None else subgroups(fit, by)
        if measure == "odds_ratio":
            table = _mean_odds_ratios(fit, equations[0], steps, groups, members, level)
            if by is not None and not interacts(fit, part, variable, [by]):
                table["p_interaction"] = np.nan
        else:
            table = treatment_effect(
                fit, variable, *arms, by=by, outcome=outcome, effects=effects, level=level
            )
            table = table.xs(measure, level="measure").set_axis(groups)
        tables.append(table.assign(n=[observations(fit, part, rows) for rows in members]))
    return measure, arms, tables


def _steps_by_row(fit: Fitted, equation: Equation, variable: str, arms: tuple[Any, Any]) -> Steps:
    """From the control to the treated value, in each of the fit's rows."""
    size, terms = fit.design.size, equation.reading(variable)
    ends = (as_column(fit, variable, [arm]).take(np.zeros(size, int)) for arm in arms)
    high, low = (
        code_terms(fit, equation, terms, {**fit.design.covariates, variable: end}, size)
        for end in ends
    )
    return {name: high[name] - low[name] for name in low}


def _mean_odds_ratios(
    fit: Fitted,
    equation: Equation,
    steps: Steps,
    groups: pd.Index,
    members: list[np.ndarray],
    level: float,
) -> pd.DataFrame:
    """Each group's mean log odds ratio, with its covariates held fixed, as a ratio."""
    weights = fit.design.frequencies()
    means = {
        name: np.array([np.average(step[rows], weights=weights[rows]) for rows in members])
        for name, step in steps.items()
    }
    value, gradient = difference(fit, equation, means)
    quantity = Quantity(value.ravel(), gradient)
    value, se, gaps = fit.assess(quantity)
    explain(gaps, groups)
    table = as_ratios(wald_table(value, se, groups, level, fit.df_of(quantity)))
    if len(groups) == 1:
        return table.assign(p_interaction=np.nan)
    dense = gradient if isinstance(gradient, np.ndarray) else gradient.toarray()
    changes = Quantity(np.diff(value), np.diff(dense, axis=0))
    test = wald_of_known(fit, changes, np.array(np.isnan(se).any()))
    return table.assign(p_interaction=test.columns(fit.df_residual)["p"])
