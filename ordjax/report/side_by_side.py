"""Several fits in one table."""

from collections.abc import Iterable, Mapping

import numpy as np

from ordjax.design.variables import equations_of
from ordjax.errors import checks_keywords
from ordjax.fitting.fitted import Fitted
from ordjax.inference.comparison import labelled
from ordjax.inference.odds import require_odds_ratios
from ordjax.report.equations import slope_places
from ordjax.report.grid import Grid, number, p_value
from ordjax.report.summary import heading, shown_parameters, tidy


@checks_keywords
def side_by_side(
    *fits: Fitted | Mapping[str, Fitted],
    digits: int = 3,
    odds_ratios: bool = False,
    level: float = 0.95,
) -> Grid:
    """Several fits in one table, with `to_text`, `to_html`, `to_latex` and `to_frame`.

    With `odds_ratios`, it shows those and their intervals, and leaves out the margins' intercepts.
    """
    named = labelled(fits)
    each, columns = list(named.values()), ["Estimate", "SE", "p"]
    if odds_ratios:
        for fit in each:
            require_odds_ratios(equations_of(fit.layout))
        columns = ["Odds ratio", f"{100 * level:g}% interval", "p"]
    header = [_one_per_fit("", map(str, named)), ["", *columns * len(each)]]
    rows = [
        *_coefficient_rows(each, digits, odds_ratios, level),
        ["Fit"],
        _one_per_fit("Outcome", (", ".join(o.name for o in fit.layout.outcomes) for fit in each)),
        _one_per_fit("Observations", (f"{fit.nobs:,.10g}" for fit in each)),
        _one_per_fit("Log-likelihood", (f"{fit.loglik:,.2f}" for fit in each)),
    ]
    if any(fit.has_likelihood for fit in each):
        rows.append(
            _one_per_fit("AIC", (f"{f.aic:,.2f}" if f.has_likelihood else "-" for f in each))
        )
    notes = [
        f"{name}: status {fit.status}." for name, fit in named.items() if fit.status != "converged"
    ]
    for name, fit in named.items():
        if fit.sampling.robust or fit.imputations:
            notes.append(f"{name}: standard errors are {fit.sampling.description}.")
        for (part, column), place in slope_places(fit).items():
            column = f"{part}:{column}" if len(fit.layout.outcomes) == 2 else column
            notes.append(f"{name}: {column} has a trend, so its slope is its effect at {place}.")
    return Grid([], header, rows, notes)


def _one_per_fit(label: str, values: Iterable[str]) -> list[str]:
    """A row with a value in the first of each fit's three columns."""
    return [label, *(cell for value in values for cell in (value, "", ""))]


def _coefficient_rows(
    fits: list[Fitted], digits: int, odds_ratios: bool, level: float
) -> list[list[str]]:
    # Models of one outcome share their rows, whatever the outcome.
    by_part = any(len(fit.layout.outcomes) == 2 for fit in fits)
    sections: dict[str, dict[str, list[str]]] = {}
    for i, fit in enumerate(fits):
        entries = list(zip(shown_parameters(fit), tidy(fit, level).itertuples(), strict=True))
        for parameter, row in entries[fit.layout.folded :]:
            if odds_ratios and parameter.role == "intercept" and parameter.part != "association":
                continue
            section = sections.setdefault(heading(parameter, by_part), {})
            cells = section.setdefault(parameter.label, [""] * 3 * len(fits))
            estimate, spread = number(row.estimate, digits), number(row.se, digits)
            if odds_ratios:
                ratios = np.exp([row.estimate, row.lower, row.upper])
                estimate, lower, upper = (number(ratio, digits) for ratio in ratios)
                spread = f"{lower} to {upper}" if np.isfinite(row.se) else "-"
            cells[3 * i : 3 * i + 3] = estimate, spread, p_value(row.p)
    rows = []
    for title, section in sections.items():
        rows.append([title])
        rows += [[label, *cells] for label, cells in section.items()]
    return rows
