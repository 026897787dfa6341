"""Several fits in one table."""

from collections.abc import Iterable, Mapping

from ordjax.errors import checks_keywords
from ordjax.fitting.fitted import Fitted
from ordjax.inference.comparison import labelled
from ordjax.report.grid import Grid, number, p_value
from ordjax.report.summary import describe_errors, heading, shown_parameters, tidy


@checks_keywords
def side_by_side(*fits: Fitted | Mapping[str, Fitted], digits: int = 3) -> Grid:
    """Several fits in one table, with `to_text`, `to_html` and `to_latex`."""
    named = labelled(fits)
    each = list(named.values())
    header = [_one_per_fit("", map(str, named)), ["", *["Estimate", "SE", "p"] * len(each)]]
    rows = [
        *_coefficient_rows(each, digits),
        ["Fit"],
        _one_per_fit("Outcome", (", ".join(o.name for o in fit.layout.outcomes) for fit in each)),
        _one_per_fit("Observations", (f"{fit.nobs:,.10g}" for fit in each)),
        _one_per_fit("Log-likelihood", (f"{fit.loglik:,.2f}" for fit in each)),
        _one_per_fit("AIC", (f"{fit.aic:,.2f}" for fit in each)),
    ]
    notes = [
        f"{name}: status {fit.status}." for name, fit in named.items() if fit.status != "converged"
    ]
    for name, fit in named.items():
        if fit.sampling.robust:
            notes.append(f"{name}: standard errors are {describe_errors(fit)}.")
    return Grid([], header, rows, notes)


def _one_per_fit(label: str, values: Iterable[str]) -> list[str]:
    """A row with a value in the first of each fit's three columns."""
    return [label, *(cell for value in values for cell in (value, "", ""))]


def _coefficient_rows(fits: list[Fitted], digits: int) -> list[list[str]]:
    # Models of one outcome share their rows, whatever the outcome.
    by_part = any(len(fit.layout.outcomes) == 2 for fit in fits)
    sections: dict[str, dict[str, list[str]]] = {}
    for i, fit in enumerate(fits):
        entries = list(zip(shown_parameters(fit), tidy(fit).itertuples(), strict=True))
        for parameter, row in entries[fit.likelihood.band :]:
            section = sections.setdefault(heading(parameter, by_part), {})
            cells = section.setdefault(parameter.label, [""] * 3 * len(fits))
            estimate, se = number(row.estimate, digits), number(row.se, digits)
            cells[3 * i : 3 * i + 3] = estimate, se, p_value(row.p)
    rows = []
    for title, section in sections.items():
        rows.append([title])
        rows += [[label, *cells] for label, cells in section.items()]
    return rows
