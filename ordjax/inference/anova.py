"""Tests by variable."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import scipy.linalg

from ordjax.design.curvature import departures_from_line, row_space, synthetic_rows
from ordjax.design.formulas import Term, is_lookup, label, names_read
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
    def weights(equation: Equation, terms: list[Term]) -> tuple[np.ndarray, np.ndarray]:
        """Of the terms' columns, one by one."""
        names = [name for term in terms for name in equation.coding.columns.get(term, ())]
        return step_weights(equation, as_steps(names, np.eye(len(names))), fit.kept)

    def mask(terms: dict[Equation, list[Term]]) -> np.ndarray:
        positions = np.concatenate([weights(*each)[1] for each in terms.items()])
        return np.isin(np.arange(len(fit.kept)), positions)

    own = {equation: equation.reading(variable) for equation in equations}
    every = mask(own)
    yield "any", wald_of_parameters(fit, every)
    if every.sum() > 1 and (nonlinear := _nonlinear(fit, equations, variable)).df != every.sum():
        yield "nonlinear", nonlinear
    joint = {e: [t for t in terms if len(e.variables([t])) > 1] for e, terms in own.items()}
    yield "interactions", wald_of_parameters(fit, mask(joint))
    location, *scale = equations
    by_cut, positions = weights(location, own[location])
    yield "non-proportional", _test(fit, [(np.diff(by_cut, axis=1), positions)])
    for equation in scale:
        yield "scale", wald_of_parameters(fit, mask({equation: own[equation]}))


def _nonlinear(fit: Estimates, equations: list[Equation], variable: str) -> ChiSquare:
    constraints, design = [], rows_of(fit)
    for equation in equations if factor_levels(fit.layout, variable) is None else ():
        terms = [t for t in equation.reading(variable) if t not in equation.coding.side.offsets]
        factors = (f for term in terms for f in term.factors if variable in names_read([f]))
        if all(map(is_lookup, factors)):
            continue
        if changing := row_dependent(fit, terms):
            return _unknown(variable, f"{label(changing[0])!r} depends on all of the fit's rows")
        estimated = column_effects(fit.layout, equation.predictor, fit.kept)
        data = synthetic_rows(equation, terms, estimated) if design is None else design.covariates
        if data is None:
            return _unknown(variable, "its terms cannot be explored without the fit's rows")
        names, departures = departures_from_line(equation, terms, variable, data)
        constraints.append(step_weights(equation, as_steps(names, departures), fit.kept))
    return _test(fit, constraints)


def _unknown(variable: str, reason: str) -> ChiSquare:
    warn(f"The test that {variable!r} is linear is NaN: {reason}.")
    return ChiSquare(np.nan, np.nan)


def _test(fit: Estimates, constraints: list[tuple[np.ndarray, np.ndarray]]) -> ChiSquare:
    """That all of some weights (..., positions) of the parameters at their positions give zero."""
    constraints = [(weights, positions) for weights, positions in constraints if weights.size]
    if not constraints:
        return ChiSquare(np.nan, 0)
    blocks = (row_space(weights.reshape(-1, len(at))) for weights, at in constraints)
    weights = scipy.linalg.block_diag(*blocks)
    if not len(weights):
        return ChiSquare(np.nan, 0)
    return wald_of_fit(fit, fit.combination(weights, np.concatenate([at for _, at in constraints])))
