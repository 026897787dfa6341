"""Several fits in one table."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, product
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from ordjax.core.kinds import KINDS
from ordjax.design.variables import equations_of
from ordjax.errors import ModelError, checks_keywords
from ordjax.fitting.fitted import Fitted
from ordjax.inference.comparison import labelled
from ordjax.inference.odds import conditional, require_odds_ratios
from ordjax.report.effect_rows import (
    Row,
    column_labels,
    cut_labels,
    effect_rows,
    joined,
    merged,
    section_of,
)
from ordjax.report.equations import in_order, slope_places
from ordjax.report.grid import Detail, Grid, interval, p_value, significant
from ordjax.report.labels import Labeller, Labels
from ordjax.report.summary import integration, shown_parameters, tidy


@checks_keywords
def side_by_side(
    *fits: Fitted | Mapping[str, Fitted],
    digits: int = 3,
    odds_ratios: bool = False,
    level: float = 0.95,
    labels: Labels = None,
    between: Mapping[str, Any] | None = None,
    at: Mapping[str, Any] | None = None,
) -> Grid:
    """One fit or several in a table to print: `to_text`, `to_html`, `to_latex` or `to_frame`.

    Args:
        digits: Significant digits. A number gets more where its interval is too narrow for them.
        odds_ratios: Show those of `Fit.odds_ratios`, with intervals, in place of the coefficients.
        labels: Text for variables, outcomes and levels, as in {"age": "Age (years)", "M": "Men"}.
            The key ("arm", 1) names a level of one variable only.
        between: For odds ratios, the values to compare, as in {"age": (40, 50)}. By default, a
            number in a spline or an interaction has the quartiles of the first fit that has it.
        at: For odds ratios, the values of variables that modify another's effect.
    """
    named, names = labelled(fits), Labeller(labels)
    each = list(named.values())
    if not isinstance(digits, Integral) or digits < 1:
        raise ModelError(f"digits counts significant digits, from 1 up, and cannot be {digits!r}.")
    if odds_ratios:
        for fit in each:
            require_odds_ratios(equations_of(fit.layout))
        columns = ["Odds ratio", f"{100 * level:g}% interval", "p"]
        by_fit = effect_rows(each, names, between, at, level)
    elif between or at:
        raise ModelError("between and at choose the odds ratios to show: add odds_ratios=True.")
    else:
        columns, by_part = ["Estimate", "SE", "p"], any(len(f.layout.outcomes) == 2 for f in each)
        by_fit = [list(_coefficient_rows(fit, names, by_part)) for fit in each]
    is_named = len(each) > 1 or isinstance(fits[0], Mapping)
    header = [["", *map(str, named)]] * is_named + [["", *columns * len(each)]]
    rows = [*_merged(by_fit, digits, odds_ratios)]
    rows += _merged(
        [_random_rows(fit, names, level, odds_ratios) for fit in each], digits, odds_ratios, False
    )
    rows += [["Fit"], *_statistics(each, names)]
    owners: dict[str, list[str]] = {}
    for name, fit in named.items():
        for note in _notes(fit, names, odds_ratios):
            owners.setdefault(note, []).append(str(name))
    notes = [f"{joined(*own)}: {note}" if is_named else note for note, own in owners.items()]
    return Grid([], header, rows, notes)


def _coefficient_rows(fit: Fitted, names: Labeller, by_part: bool) -> Iterator[Row]:
    """In sections by part, or else by role, so that models of different outcomes share rows."""
    equations = {(each.part, each.is_scale): each for each in equations_of(fit.layout)}
    columns = {key: column_labels(each, names) for key, each in equations.items()}
    cuts = {
        (equation.part, f"[{cut}]"): label
        for equation in equations.values()
        for cut, label in zip(equation.cuts, cut_labels(equation, names), strict=True)
    }
    begun: set[tuple[str, str]] = set()
    table, folded = tidy(fit), fit.layout.intercepts_hidden
    for p, (_, values) in zip(
        shown_parameters(fit)[folded:], table[folded:].iterrows(), strict=True
    ):
        if p.role == "effect":
            continue
        own = columns.get((p.part, p.role == "scale"), {})
        term, detail, reference = own.get(p.column, (p.column, "", None))
        suffix = p.label.removeprefix(p.column)
        section = KINDS[p.role].heading
        if by_part:
            section = section_of(fit, names, p.part) or names.name(p.part)
        if suffix == KINDS[p.role].suffix and not p.is_intercept:
            term += f" ({p.role})" * bool(suffix and by_part)
        else:
            detail = joined(detail, cuts.get((p.part, suffix), suffix.strip("[]")))
        if p.is_intercept and not by_part:
            term, detail = detail, ""
        if reference is not None and (section, term) not in begun:
            begun.add((section, term))
            yield Row(section, term, reference, None)
        yield Row(section, term, detail, values)


def _random_rows(fit: Fitted, names: Labeller, level: float, odds_ratios: bool) -> list[Row]:
    table = tidy(fit, level).query("role == 'effect'") if fit.likelihood.effects else pd.DataFrame()
    heading = KINDS["effect"].heading + " (not odds ratios)" * odds_ratios
    labels, effects = {}, fit.layout.effect_names
    for factor, a, b in product(fit.layout.factors, effects, effects):
        term = f"{names.effect(a)}|{names.effect(factor.name)}"
        labels[f"sd({a}|{factor.name})"] = f"sd({term})"
        labels[f"cor({b},{a}|{factor.name})"] = f"cor({names.effect(b)},{term})"
    return [Row(heading, names.name(n, labels[n]), "", table.loc[n]) for n in table.index]


def _merged(
    by_fit: list[list[Row]], digits: int, intervals: bool, are_logs: bool = True
) -> Iterator[list[str]]:
    """Each section's terms, and under each term its details, with three cells for each fit."""
    for section, terms in merged(by_fit).items():
        yield from [[section]] * bool(section)
        for term, details in terms.items():
            for (detail, _), values in details.items():
                cells = [[""] * 3] * len(by_fit)
                for i, own in values.items():
                    cells[i] = _cells(own, digits, intervals, are_logs)
                yield [Detail(detail) if detail else term, *chain(*cells)]


def _cells(values: Any, digits: int, intervals: bool, are_logs: bool) -> list[str]:
    """With `intervals`, values that `are_logs` are shown as ratios."""
    if values is None:
        return ["1" if intervals else "0", "reference", ""]
    estimate, p = values["estimate"], p_value(values["p"])
    if not intervals:
        return [significant(estimate, digits, values["se"]), significant(values["se"], digits), p]
    with np.errstate(over="ignore"):
        shown = np.array([estimate, values["lower"], values["upper"]])
        estimate, lower, upper = (np.exp(shown) if are_logs else shown).tolist()
    return [significant(estimate, digits, upper - lower), interval(lower, upper, digits), p]


def _statistics(fits: list[Fitted], names: Labeller) -> Iterator[list[str]]:
    yield ["Outcome", *(", ".join(names.name(o.name) for o in f.layout.outcomes) for f in fits)]
    links = [joined(*dict.fromkeys(m.link for m in fit.likelihood.margins)) for fit in fits]
    if set(links) != {"logit"}:
        yield ["Link", *links]
    yield ["Observations", *(f"{fit.nobs:,.10g}" for fit in fits)]
    counts = [fit.hierarchy.counts for fit in fits]
    for name in dict.fromkeys(name for own in counts for name in own):
        cells = (f"{own[name]:,}" if name in own else "-" for own in counts)
        yield [f"Groups of {names.effect(name)}", *cells]
    for title, values in (
        ("Log-likelihood", [f.loglik for f in fits]),
        ("AIC", [f.aic for f in fits]),
    ):
        if not np.isnan(values).all():
            yield [title, *("-" if np.isnan(value) else f"{value:,.2f}" for value in values)]


def _notes(fit: Fitted, names: Labeller, odds_ratios: bool) -> Iterable[str]:
    if fit.status != "converged":
        yield f"The fit's status is {fit.status}."
    if fit.sampling.robust or fit.imputations:
        yield f"Standard errors: {fit.sampling.description}."
    if fit.likelihood.effects:
        what = "Odds ratios" if odds_ratios else "Coefficients"
        yield f"{what} are {conditional(fit)}. Integration: {integration(fit)}."
    for outcome in fit.layout.outcomes:
        if outcome.levels.dtype.kind in "iuf" and not outcome.levels.is_monotonic_increasing:
            yield f"The levels of {names.name(outcome.name)} rise as {in_order(outcome)}."
    columns: dict[tuple[str, str], list[str]] = {}
    for (part, column), place in ({} if odds_ratios else slope_places(fit)).items():
        columns.setdefault((part, place), []).append(names.name(column))
    for (part, place), own in columns.items():
        where = f"{names.name(part)} {place.replace('>=', '≥ ')}" if ">=" in place else place
        alone = sum(part == other for other, _ in columns) == 1
        which = "a term with a trend" if alone else joined(*own)
        yield f"The slope of {which} is its effect at {where}."
