"""A fit's coefficients for people and as a frame, and several fits side by side."""

from collections.abc import Mapping
from itertools import groupby

import numpy as np
import pandas as pd

from ordjax.design.names import Parameter
from ordjax.errors import checks_keywords
from ordjax.fitting.fitted import Fitted
from ordjax.inference.comparison import labelled
from ordjax.inference.wald import normal_table
from ordjax.models import GlobalOdds
from ordjax.report.grid import Grid, number, p_value

_HEADINGS = {
    "intercept": "Intercepts",
    "slope": "Slopes",
    "trend": "Trends (change in slope per unit of score)",
    "nominal": "Nominal terms",
    "scale": "Log scale",
}
_BASELINES = {
    "constant": "alpha",
    "trend": "alpha + gamma v_i w_j",
    "additive": "alpha + row_i + column_j",
    "free": "alpha_ij",
}


def _shown(fit: Fitted) -> list[Parameter]:
    return [parameter for parameter, shown in zip(fit.parameters, fit.shown, strict=True) if shown]


@checks_keywords
def tidy(fit: Fitted, level: float = 0.95) -> pd.DataFrame:
    """A row per parameter: its estimate, Wald test and interval, and its part, role and term."""
    table = normal_table(
        fit.params.to_numpy(), fit.se.to_numpy(), fit.index.rename("parameter"), level
    )
    return table.assign(
        **{name: [getattr(p, name) for p in _shown(fit)] for name in ("part", "role", "term")}
    )


def _listing(values: list[object], joint: str) -> str:
    return joint.join(
        map(
            str,
            values
            if len(values) <= 12
            else [*values[:3], f"... ({len(values):,} in all) ...", *values[-2:]],
        )
    )


def _equations(fit: Fitted) -> list[str]:
    lines = []
    for model, margin, outcome in zip(
        fit.model.margins, fit.likelihood.margins, fit.layout.outcomes, strict=True
    ):
        roles = {term.role for term in margin.location.terms} | (
            {"offset"} if margin.location.offset is not None else set()
        )
        pieces = {
            "intercept": "alpha_i",
            "slope": "x'beta",
            "trend": "t_i x'gamma",
            "nominal": "x'delta_i",
            "offset": "offset",
        }
        right = " + ".join(text for role, text in pieces.items() if role in roles)
        right = right if margin.scale is None else f"({right}) / exp(z'zeta)"
        chance = f"P({outcome.name} >= level i+1)"
        left = {"cloglog": f"-log(-log {chance})", "loglog": f"log(-log(1 - {chance}))"}.get(
            margin.link, f"{margin.link} {chance}"
        )
        lines += [
            model.formula.strip(),
            f"  {left} = {right}",
            f"  Levels: {_listing(outcome.levels.tolist(), ' < ')}",
        ]
        for term in margin.location.terms:
            if term.role == "trend":
                names = dict.fromkeys(
                    fit.layout.sources[column].term for column in term.columns or ()
                )
                lines.append(
                    f"  Scores t_i of {', '.join(names)}: "
                    f"{_listing([f'{t:g}' for t in term.scores[0]], ', ')}"
                )
    if isinstance(fit.model, GlobalOdds) and fit.likelihood.association is not None:
        roles = {term.role for term in fit.likelihood.association.terms}
        terms = [
            text for role, text in (("slope", "x'beta"), ("nominal", "x'delta_ij")) if role in roles
        ]
        lines += [f"association ~ {fit.model.association.formula.strip(' ~')}"]
        lines += [
            "  log global odds ratio = "
            f"{' + '.join([_BASELINES[fit.model.association.baseline], *terms])}"
        ]
    return lines


def _errors(fit: Fitted) -> str:
    sampling = fit.sampling
    if sampling.clusters is not None:
        return f"robust to {sampling.clusters.max() + 1:,} clusters of {sampling.cluster_name}"
    return "sandwich" if sampling.robust else "observed information"


@checks_keywords
def summary(fit: Fitted, level: float = 0.95) -> Grid:
    """The model, its coefficients by part, fit statistics and notes. As text or HTML."""
    table, rows, band = (
        normal_table(fit.params.to_numpy(), fit.se.to_numpy(), fit.index, level).to_numpy(),
        [],
        fit.likelihood.band,
    )
    two = len(fit.layout.outcomes) == 2
    for heading, members in groupby(
        enumerate(_shown(fit)), lambda item: item[1].part if two else _HEADINGS[item[1].role]
    ):
        rows.append([heading])
        for i, parameter in members:
            if 0 < i < band - 1:
                rows += [[f"  ... {band - 2:,} more, in .params"]] * (i == 1)
                continue
            estimate, se, z, p, *limits = table[i]
            first = "not finite" if np.isnan(estimate) else number(estimate)
            rows.append(
                [
                    parameter.label,
                    first,
                    number(se),
                    number(z, 2) if abs(z) >= 0.1 or np.isnan(z) else f"{z:.2f}",
                    p_value(p),
                    *map(number, limits),
                ]
            )
    lines = [
        *_equations(fit),
        "A positive coefficient means higher outcomes"
        + ", or a stronger positive association." * two
        + "." * (not two),
        f"Status: {fit.status}   Observations: {fit.nobs:,.10g}   Standard errors: {_errors(fit)}",
        f"Log-likelihood: {fit.loglik:,.3f}   AIC: {fit.aic:,.2f}   BIC: {fit.bic:,.2f}   "
        f"Parameters: {fit.df:.6g}",
        *([] if fit.settings.penalty is None else [f"Penalty: {fit.settings.penalty}"]),
    ]
    header = [
        "",
        "Estimate",
        "SE",
        "z",
        "p",
        f"{50 * (1 - level):.4g}%",
        f"{50 * (1 + level):.4g}%",
    ]
    return Grid(lines, [header], rows, [f"Note: {note}" for note in fit.notes])


@checks_keywords
def side_by_side(*fits: Fitted | Mapping[str, Fitted], digits: int = 3) -> Grid:
    """Several fits in one table, with `to_text`, `to_html` and `to_latex`."""
    named = labelled(fits)
    # Models of one outcome share their rows, whatever the outcome.
    by_part = any(len(fit.layout.outcomes) == 2 for fit in named.values())
    cells: dict[str, dict[str, list[str]]] = {}
    for i, fit in enumerate(named.values()):
        for parameter, row in list(zip(_shown(fit), tidy(fit).itertuples(), strict=True))[
            fit.likelihood.band :
        ]:
            own = cells.setdefault(
                parameter.part if by_part else _HEADINGS[parameter.role], {}
            ).setdefault(parameter.label, [""] * 3 * len(named))
            own[3 * i : 3 * i + 3] = (
                number(row.estimate, digits),
                number(row.se, digits),
                p_value(row.p),
            )
    rows = [
        row
        for part, own in cells.items()
        for row in ([part], *([label, *texts] for label, texts in own.items()))
    ]
    rows.append(["Fit"])
    for label, form in (
        ("Outcome", "{1}"),
        ("Observations", "{0.nobs:,.10g}"),
        ("Log-likelihood", "{0.loglik:,.2f}"),
        ("AIC", "{0.aic:,.2f}"),
    ):
        rows.append(
            [
                label,
                *(
                    text
                    for fit in named.values()
                    for text in (
                        form.format(fit, ", ".join(o.name for o in fit.layout.outcomes)),
                        "",
                        "",
                    )
                ),
            ]
        )
    header = [
        ["", *(text for name in named for text in (str(name), "", ""))],
        ["", *["Estimate", "SE", "p"] * len(named)],
    ]
    notes = [
        f"{name}: status {fit.status}." for name, fit in named.items() if fit.status != "converged"
    ]
    notes += [
        f"{name}: standard errors are {_errors(fit)}."
        for name, fit in named.items()
        if fit.sampling.robust
    ]
    return Grid([], header, rows, notes)
