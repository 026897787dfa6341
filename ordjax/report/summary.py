"""A fit's coefficients, for people and as a frame."""

import textwrap
from itertools import compress, groupby

import numpy as np
import pandas as pd

from ordjax.core.kinds import KINDS
from ordjax.design.names import Parameter
from ordjax.design.references import reference_levels
from ordjax.errors import checks_keywords
from ordjax.fitting.fitted import Fitted
from ordjax.inference.odds import conditional
from ordjax.inference.ranges import wald_limits
from ordjax.inference.tables import wald_table
from ordjax.report.equations import equations
from ordjax.report.grid import Grid, number, p_value


def shown_parameters(fit: Fitted) -> list[Parameter]:
    return list(compress(fit.parameters, fit.kept))


def heading(parameter: Parameter, by_part: bool) -> str:
    by_part &= parameter.role != "effect"
    return parameter.part if by_part else KINDS[parameter.role].heading


def _wald_table(fit: Fitted, level: float) -> pd.DataFrame:
    index, df = fit.index.rename("parameter"), fit.parameter_df[fit.kept]
    null = np.where(fit.likelihood.having("effect"), np.nan, 0)[fit.kept]
    table = wald_table(fit.values[fit.kept], fit.errors[fit.kept], index, level, df, null)
    if fit.likelihood.effects:
        table[["lower", "upper"]] = wald_limits(fit, level)[fit.kept]
    return table


def _has_own_df(fit: Fitted) -> bool:
    return bool(fit.imputations or np.isfinite(fit.between.df).any())


@checks_keywords
def tidy(fit: Fitted, level: float = 0.95) -> pd.DataFrame:
    """A row per parameter: its estimate, Wald test and interval, and its part, role and term.

    After imputation or with random effects it has its own `df`, and after imputation `fmi`, its
    fraction of missing information. Random effects have no Wald test, and have the intervals of
    `confint`.
    """
    shown, table = shown_parameters(fit), _wald_table(fit, level)
    if _has_own_df(fit):
        table["df"] = np.where(fit.likelihood.having("effect"), np.nan, fit.parameter_df)[fit.kept]
    if fit.imputations:
        table["fmi"] = fit.missing_information()[fit.kept]
    return table.assign(
        part=[p.part for p in shown], role=[p.role for p in shown], term=[p.term for p in shown]
    )


@checks_keywords
def summary(fit: Fitted, level: float = 0.95) -> Grid:
    """The model, its coefficients by part, fit statistics and notes. As text or HTML."""
    rows = _coefficient_rows(fit, level)
    meaning = "A positive coefficient means higher outcomes"
    if fit.likelihood.association is not None:
        meaning += ", or a stronger positive association"
    criteria = f"AIC: {fit.aic:,.2f}   BIC: {fit.bic:,.2f}   " if fit.has_likelihood else ""
    loglik = "" if np.isnan(fit.loglik) else f"Log-likelihood: {fit.loglik:,.3f}   "
    lines = [
        *equations(fit),
        f"{meaning}.",
        f"Status: {fit.status}   Observations: {fit.nobs:,.10g}   "
        f"Standard errors: {fit.sampling.description}",
        f"{loglik}{criteria}Parameters: {fit.df:.6g}",
    ]
    if references := reference_levels(fit.layout):
        levels = ", ".join(f"{factor} = {value}" for factor, value in references)
        lines[-2:-2] = textwrap.wrap(f"Reference levels: {levels}", 100, subsequent_indent="  ")
    if fit.likelihood.effects:
        lines.append(f"Groups: {group_counts(fit)}   Integration: {integration(fit)}")
        what = "Coefficients and odds ratios" if fit.likelihood.has_odds_ratios else "Coefficients"
        lines.append(f"{what} are {conditional(fit)}, and not population averages.")
    if fit.settings.penalty is not None:
        lines.append(f"Penalty: {fit.settings.penalty}")
    limits = [f"{50 * (1 - level):.4g}%", f"{50 * (1 + level):.4g}%"]
    if (uses_t := np.isfinite(fit.df_residual)) and not fit.imputations:
        lines.append(f"Tests and intervals use t with {fit.df_residual:,.0f} degrees of freedom")
    header = ["", "Estimate", "SE", "t" if uses_t or _has_own_df(fit) else "z", "p", *limits]
    header += ["df"] * _has_own_df(fit) + ["FMI"] * bool(fit.imputations)
    return Grid(lines, [header], rows, [f"Note: {note}" for note in fit.notes])


def group_counts(fit: Fitted) -> str:
    return ", ".join(f"{count:,} of {name}" for name, count in fit.hierarchy.counts.items())


def integration(fit: Fitted) -> str:
    return "exact" if fit.hierarchy.exact else "Laplace approximation"


def _coefficient_rows(fit: Fitted, level: float) -> list[list[str]]:
    """Of many intercepts, only the first and the last get a row."""
    table, folded = _wald_table(fit, level).to_numpy(), fit.layout.intercepts_hidden
    own = tidy(fit).filter(["df", "fmi"]).to_numpy() if _has_own_df(fit) else None
    by_part = len(fit.layout.outcomes) == 2
    numbered = sorted(enumerate(shown_parameters(fit)), key=lambda item: item[1].role == "effect")
    rows = []
    for title, members in groupby(numbered, lambda item: heading(item[1], by_part)):
        rows.append([title])
        for i, parameter in members:
            if not 0 < i < folded - 1:
                rows.append([parameter.label, *_cells(*table[i])])
                if parameter.role == "effect":  # A correlation with a constant is not infinite.
                    rows[-1][1] = number(table[i, 0])
                if own is not None:
                    rows[-1] += [number(own[i, 0], 1), *(f"{fmi:.2f}" for fmi in own[i, 1:])]
            elif i == 1:
                rows.append([f"  ... {folded - 2:,} more, in .params"])
    return rows


def _cells(estimate: float, se: float, z: float, p: float, *limits: float) -> list[str]:
    estimate_text = "not finite" if np.isnan(estimate) else number(estimate)
    z_text = f"{z:.2f}" if abs(z) < 0.1 else number(z, 2)
    return [estimate_text, number(se), z_text, p_value(p), *map(number, limits)]
