"""A fit's odds ratios."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ordjax.core.kinds import KINDS
from ordjax.design.frames import Frame
from ordjax.design.layout import Layout
from ordjax.design.names import cut_names
from ordjax.design.variables import Equation, equations_of
from ordjax.errors import ModelError, checks_keywords, choose, without_warnings
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.quantity import Estimated, Gap
from ordjax.inference.differences import (
    Comparisons,
    CutEffects,
    Effect,
    column_effects,
    effects_of,
    entry_effects,
    overview,
)
from ordjax.inference.points import points
from ordjax.inference.tables import as_ratios, explain, wald_table
from ordjax.inference.term_tests import term_index
from ordjax.inference.typical import By, shown, where


def cut_effects(layout: Layout, part: int, kept: np.ndarray | None = None) -> dict[str, CutEffects]:
    """For each column of a margin's location, among the `kept` parameters."""
    return column_effects(layout, layout.likelihood.margins[part].location, kept)


def require_odds_ratios(equations: list[Equation]) -> None:
    if not all(equation.has_odds_ratios for equation in equations):
        raise ModelError(
            "Coefficients are log odds ratios only under the logit link without scale terms. Use "
            "marginal_effects."
        )


def equations_in(fit: Estimates, part: str | None, variable: str | None = None) -> list[Equation]:
    """Of one part or of all; with a variable, only those in which it has an effect."""
    if part is not None:
        fit.layout.part(part, association=True)  # Refuses a part that the model lacks.
    equations = [each for each in equations_of(fit.layout) if part in (None, each.part)]
    if variable is None:
        return equations
    choose("variable", variable, [name for each in equations for name in each.variables()])
    return [each for each in equations if each.reading(variable)]


def effects_table(effects: list[Effect], index: pd.Index, level: float) -> pd.DataFrame:
    """The `wald_table` of effects, with a row for each of their cuts."""
    each: list[Any] = [np.empty((4, 0)), *([*effect.results, effect.df] for effect in effects)]
    value, se, gaps, df = np.concatenate(each, 1)
    explain(gaps, index)
    return wald_table(value, se, index, level, df)


@checks_keywords
def odds_ratios(
    fit: Estimates,
    variable: str | None = None,
    level: float = 0.95,
    *,
    between: Any = None,
    by: By = None,
    at: Mapping[str, Any] | None = None,
    part: str | None = None,
) -> pd.DataFrame:
    """Odds ratios of a higher outcome between values of a variable, through all of its terms.

    The index has what varies: the part, the pair of values, the groups and the cut. The heading
    says the rest. For the association, they are ratios of global odds ratios. With random effects,
    they compare rows whose effects are the same; `treatment_effect` describes the population.

    Without a variable it covers the model, at each cut. A column that stands alone has its odds
    ratio per unit, and a variable in a spline or an interaction is compared by the defaults below.
    A trend also has a row "trend", the factor per unit of score. With 32 levels or more, a
    proportional term has the single row "all".

    Args:
        variable: A variable of the data, or a coded column for its odds ratio per unit.
        between: The reference value and another, or a list of others. By default a factor's levels
            are compared with its reference, and a number's upper quartile with its lower one.
            Without `variable`, a mapping from variables to such pairs.
        by: The variables whose values each get a row, or a mapping from them to their values. A
            number with over 12 values has its quartiles. By default, the factors that interact
            with the variable.
        at: Values of the other variables that interact with it; by default the median or the
            commonest value.
        part: For two outcomes, one of them or "association". By default, all.
    """
    if isinstance(variable, float):  # The level, which used to come first.
        variable, level = None, variable
    coded = [source.name for source in fit.layout.sources if source.term]
    is_column = variable in coded and variable not in fit.layout.covariates
    if variable is None or is_column:
        if by is not None or (is_column and between is not None):
            raise ModelError('Name the variable to compare, as in odds_ratios("age", by="sex").')
        return _of_model(fit, equations_in(fit, part), variable, between, at, level)
    equations = equations_in(fit, part, variable)
    require_odds_ratios(equations)
    comparisons = Comparisons.of(fit, equations, variable, between, by, at)
    effects = [effect for each in equations for effect in effects_of(fit, each, comparisons)]
    keys = [
        (each.equation.part, _versus(each.pair), *(each.where[n] for n in comparisons.by), cut)
        for each in effects
        for cut in each.cuts
    ]
    index = pd.MultiIndex.from_tuples(keys, names=["part", variable, *comparisons.by, "cut"])
    heading = f"{variable}: {keys[0][1]}" if comparisons.by and len(comparisons.pairs) == 1 else ""
    idle = {
        0: len(fit.layout.outcomes) == 1 or part is not None,
        1: bool(heading),
        index.nlevels - 1: len(keys) == len(effects),
    }
    table = effects_table(effects, index.droplevel([i for i in idle if idle[i]]), level)
    return _ratios(fit, table, heading, f"at {where(comparisons.at)}" * bool(comparisons.at))


def conditional(fit: Estimates) -> str:
    """What a heading must add about a fit's odds ratios, if anything."""
    return "conditional on the random effects" * bool(fit.likelihood.effects)


def _ratios(fit: Estimates, table: pd.DataFrame, *headings: str) -> pd.DataFrame:
    heading = ", ".join(filter(None, [*headings, conditional(fit)]))
    return as_ratios(table).rename_axis(columns=heading or None)


def _versus(pair: Any) -> str:
    return f"{shown(pair[1])} vs {shown(pair[0])}"


def _of_model(
    fit: Estimates,
    equations: list[Equation],
    column: str | None,
    between: Any,
    at: Mapping[str, Any] | None,
    level: float,
) -> pd.DataFrame:
    """Of every term, or of one coded column."""
    require_odds_ratios(equations)
    keys, effects = [], []
    for equation in equations:
        estimated = column_effects(fit.layout, equation.predictor, fit.kept)
        repeats = (
            not fit.layout.many_levels and equation.predictor is not fit.likelihood.association
        )
        entries: list[Any] = [[column]] * (column in estimated)
        if column is None:
            entries = overview(fit, equation, between, at)
        for effect in entry_effects(fit, equation, entries):
            name, cuts = effect.name, equation.cuts if repeats else effect.cuts
            if effect.pair is not None:
                name = ", ".join(
                    filter(None, [f"{name}: {_versus(effect.pair)}", where(effect.where)])
                )
            *results, df = (np.resize(array, len(cuts)) for array in (*effect.results, effect.df))
            effects.append(effect._replace(results=Estimated(*results), df=df))
            keys += [(equation.part, name, cut) for cut in cuts]
            if effect.pair is None:
                last = estimated[name].positions[-1:]
                if KINDS[role := fit.parameters[last[0]].role].scores:
                    trend = fit.combination(np.eye(1), last)
                    df = np.resize(fit.df_of(trend), 1)
                    effects.append(effect._replace(results=fit.assess(trend, np.inf), df=df))
                    keys.append((equation.part, name, role))
    return _ratios(fit, effects_table(effects, term_index(fit, keys, ("column", "cut")), level))


@checks_keywords
def global_odds_ratios(fit: Estimates, data: Any = None, level: float = 0.95) -> pd.DataFrame:
    """The global odds ratio at each pair of cuts, for each row of `data` (by default the fit's)."""
    if fit.likelihood.association is None:
        raise ModelError(
            "Global odds ratios belong to a model of two outcomes with an association: see "
            "oj.GlobalOdds."
        )
    at = points(fit, data, 2, effects="zero")
    invalid = np.zeros(len(at.complete), bool)
    # Only with the margins' columns can one tell whether a row has a valid table.
    if fit.likelihood.can_be_invalid and (
        data is None or set(fit.layout.covariates) <= set(Frame(data).names)
    ):
        with without_warnings():
            whole = points(fit, data, effects="zero")
        invalid = np.isin(at.complete, whole.complete[whole.response.invalid()])
    results = at.response.log_global_odds().without(invalid[:, None], Gap.INVALID)
    at.explain(results.gap)
    estimate, se = (at.among_all(values).ravel() for values in results[:2])
    cuts = [pd.Index(cut_names(o.levels), name=o.name) for o in fit.layout.outcomes]
    index = at.crossed(pd.MultiIndex.from_product(cuts))
    return _ratios(fit, wald_table(estimate, se, index, level, fit.df_residual))
