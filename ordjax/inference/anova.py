"""Tests by variable."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import scipy.linalg

from ordjax.design.curvature import departures_from_line, dependence_on, row_space, synthetic_rows
from ordjax.design.formulas import Term, is_lookup, label, names_read
from ordjax.design.frames import Column
from ordjax.design.references import factor_levels
from ordjax.design.variables import Equation, equations_of
from ordjax.errors import warn
from ordjax.fitting.estimates import Estimates
from ordjax.inference.differences import (
    as_steps,
    column_effects,
    row_dependent,
    step_weights,
)
from ordjax.inference.hypotheses import ChiSquare, wald_of_fit, wald_of_parameters
from ordjax.inference.term_tests import term_index
from ordjax.inference.typical import rows_of

_Constraints = tuple[np.ndarray, np.ndarray]
"""Weights (..., positions), and the positions of their parameters."""


def anova(fit: Estimates) -> pd.DataFrame:
    """Wald tests of each variable, through all the terms that it is in.

    Each tests the model against a simpler one that it contains, and is left out if there is none:

    - "any": the variable has no effect at all.
    - "nonlinear": its effect is a straight line, also within its interactions. For a spline of
      log(x), that is a line in log(x).
    - "interactions": its effect does not depend on other variables.
    - "non-proportional": its trend and nominal terms act alike at all cuts. To test a term that
      the model holds proportional, use `check_odds`.
    - "scale": it has no effect on the scale.

    None depends on how the variables are centred or coded. Of a variable with a random slope,
    they test the mean slope.
    """
    tests = {}
    for part in fit.layout.parts:
        equations = [each for each in equations_of(fit.layout) if each.part == part]
        for variable in dict.fromkeys(name for each in equations for name in each.variables()):
            for name, test in _tests(fit, equations, variable):
                if test.df:
                    tests[part, variable, name] = test.columns(fit.df_residual)
    index = term_index(fit, list(tests), ("variable", "test"))
    table = pd.DataFrame(list(tests.values()), index, ["statistic", "df", "p"])
    return table if tests else table.astype(float)


def _tests(
    fit: Estimates, equations: list[Equation], variable: str
) -> Iterator[tuple[str, ChiSquare]]:
    location, *scale = effects = [_constraints(fit, each, variable, False) for each in equations]
    yield "any", (overall := _test(fit, effects))
    if overall.df != 1 and (nonlinear := _nonlinear(fit, equations, variable)).df != overall.df:
        yield "nonlinear", nonlinear
    yield (
        "interactions",
        _test(fit, [_constraints(fit, each, variable, True) for each in equations]),
    )
    yield "non-proportional", _test(fit, [(np.diff(location[0], axis=1), location[1])])
    for constraints in scale:
        yield "scale", _test(fit, [constraints])


def _constraints(fit: Estimates, equation: Equation, variable: str, joint: bool) -> _Constraints:
    """What is zero if a variable has no effect, or if `joint`, none that depends on others.

    In a model that has each interaction's margins, those are the coefficients of its terms. In
    another, such as g + g:x, a term holds effects that are not its own, and the rows tell which.
    """
    terms = [t for t in equation.reading(variable) if len(equation.variables([t])) > joint]
    names = [name for term in terms for name in equation.coding.columns.get(term, ())]
    weights = np.eye(len(names))
    if any(map(equation.holds_margins, terms)):
        if (data := _rows(fit, equation, terms := equation.among(terms), variable)) is None:
            weights = weights * np.nan
        else:
            estimated = column_effects(fit.layout, equation.predictor, fit.kept)
            names, weights = dependence_on(equation, terms, variable, joint, data, estimated)
    return step_weights(equation, as_steps(names, weights), fit.kept)


def _rows(
    fit: Estimates, equation: Equation, terms: list[Term], variable: str
) -> Mapping[str, Column] | None:
    """Rows on which to explore some terms, or None with a warning."""
    if changing := row_dependent(fit, terms):
        reason = f"{label(changing[0])!r} depends on all of the fit's rows"
    elif (design := rows_of(fit)) is not None:
        return design.covariates
    else:
        estimated = column_effects(fit.layout, equation.predictor, fit.kept)
        if (data := synthetic_rows(equation, terms, estimated)) is not None:
            return data
        reason = "its terms cannot be explored without the fit's rows"
    warn(f"A test of {variable!r}, such as that it is linear, is NaN: {reason}.")
    return None


def _nonlinear(fit: Estimates, equations: list[Equation], variable: str) -> ChiSquare:
    constraints = []
    for equation in equations if factor_levels(fit.layout, variable) is None else ():
        terms = [t for t in equation.reading(variable) if t not in equation.coding.side.offsets]
        factors = (f for term in terms for f in term.factors if variable in names_read([f]))
        if all(map(is_lookup, factors)):
            continue
        if (data := _rows(fit, equation, terms, variable)) is None:
            return ChiSquare(np.nan, np.nan)
        names, departures = departures_from_line(equation, terms, variable, data)
        constraints.append(step_weights(equation, as_steps(names, departures), fit.kept))
    return _test(fit, constraints)


def _test(fit: Estimates, constraints: list[_Constraints]) -> ChiSquare:
    """That all of the weights give zero."""
    constraints = [(weights, positions) for weights, positions in constraints if weights.size]
    if any(np.isnan(weights).any() for weights, _ in constraints):
        return ChiSquare(np.nan, np.nan)
    blocks = [row_space(weights.reshape(-1, len(at))) for weights, at in constraints]
    if not sum(map(len, blocks)):
        return ChiSquare(np.nan, 0)
    weights, positions = (
        scipy.linalg.block_diag(*blocks),
        np.concatenate([at for _, at in constraints]),
    )
    if len(weights) == len(positions):
        return wald_of_parameters(fit, np.isin(np.arange(len(fit.kept)), positions))
    return wald_of_fit(fit, fit.combination(weights, positions))
