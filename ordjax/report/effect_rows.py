"""A model's effects as the rows of a printed table or a forest plot."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.design.references import factor_levels, factor_variable, reference_first, references
from ordjax.design.variables import Equation, equations_of
from ordjax.fitting.estimates import Estimates
from ordjax.inference.differences import Comparisons, Effect, effects_of, overview, unit_effects
from ordjax.inference.odds import effects_table, global_odds_ratios
from ordjax.inference.typical import categories, held, quantiles_of
from ordjax.report.labels import Labeller

_CUTS_OF_MANY = 5
"""With many levels, an effect that varies is shown at so many cuts."""


class Row(NamedTuple):
    """An estimate on the link's scale, or a reference level, which has none."""

    section: str
    term: str
    detail: str
    """The level, group and cut within the term, if any."""
    values: pd.Series | None
    """A row of a `wald_table`."""


Merged = dict[str, dict[str, dict[tuple[str, int], dict[int, pd.Series | None]]]]
"""By section, term, and detail with its repetition: the values of each fit that has that row."""
ColumnLabels = dict[str, tuple[str, str, str | None]]
"""For each coded column: its term, its level, and the reference level if it has one."""
Described = Iterator[tuple[str, str, Effect | None]]
"""Terms and details, each with its effect, or None for a reference level."""


def effect_rows(
    fits: Sequence[Estimates], names: Labeller, between: Any, at: Any, level: float
) -> list[list[Row]]:
    """For each fit, those of `odds_ratios` for the model, with one where all cuts are alike."""
    earlier: dict[tuple[str, str], Comparisons] = {}
    each = zip(fits, _shared(fits, between), _shared(fits, at), strict=True)
    by_fit = [_rows_of(fit, names, two, values, level, earlier) for fit, two, values in each]
    if all(len(fit.layout.outcomes) == 1 for fit in fits):
        return by_fit
    return [
        [row._replace(section=row.section or names.name(fit.layout.parts[0])) for row in own]
        for fit, own in zip(fits, by_fit, strict=True)
    ]


def _shared(fits: Sequence[Estimates], values: Any) -> list[Any]:
    """For each fit, without the variables that only the other fits have."""
    if not isinstance(values, Mapping):
        return [values] * len(fits)
    known = {name for fit in fits for name in fit.layout.covariates}
    return [
        {k: v for k, v in values.items() if k in fit.layout.covariates or k not in known}
        for fit in fits
    ]


def _rows_of(
    fit: Estimates,
    names: Labeller,
    between: Any,
    at: Mapping[str, Any] | None,
    level: float,
    earlier: dict[tuple[str, str], Comparisons],
) -> list[Row]:
    """The fits of one table share `earlier`, the first comparison of each section and variable."""
    rows: list[Row] = []
    for equation in equations_of(fit.layout):
        section = section_of(fit, names, equation.part, equation.is_scale)
        if equation.predictor is fit.likelihood.association:
            rows += _association(fit, equation, names, section, at, level)
        labels = column_labels(equation, names)
        for entry in overview(fit, equation, between, at):
            if isinstance(entry, Comparisons):
                entry = _like(fit, entry, earlier.setdefault((section, entry.variable), entry))
                described = _compared(fit, equation, names, entry)
            else:
                described = _columns(labels, unit_effects(fit, equation, entry))
            for term, detail, effect in described:
                if effect is None:
                    rows.append(Row(section, term, detail, None))
                    continue
                index = pd.Index([joined(term, detail, cut) for cut in effect.cuts])
                table = effects_table([effect], index, level)
                cuts = cut_labels(equation, names) if len(table) > 1 else [""]
                rows += [
                    Row(section, term, joined(detail, cuts[i]), table.iloc[i])
                    for i in cuts_shown(fit, len(table))
                ]
    return rows


def _like(fit: Estimates, own: Comparisons, first: Comparisons) -> Comparisons:
    """With another fit's quartiles and medians, where they are in range, so that rows line up."""

    def covers(name: str, *values: Any) -> bool:
        if categories(fit, name) or not all(isinstance(value, float) for value in values):
            return False
        low, high = quantiles_of(fit, name, [0, 1])
        return isinstance(low, float) and low <= min(values) and max(values) <= high

    if own is first:
        return own
    at = {name: first.at[name] for name in own.at if covers(name, first.at.get(name))}
    shared = len(first.pairs) == 1 and covers(own.variable, *first.pairs[0])
    return own._replace(pairs=first.pairs if shared else own.pairs, at=own.at | at)


def merged(by_fit: Sequence[Sequence[Row]]) -> Merged:
    """The rows of several fits, lined up. A term's own row comes before its details."""
    sections: Merged = {}
    for i, rows in enumerate(by_fit):
        seen: Counter[tuple[str, ...]] = Counter()  # Two rows may have been given one label.
        for section, term, detail, values in rows:
            details = sections.setdefault(section, {}).setdefault(term, {("", 0): {}})
            details.setdefault((detail, seen[section, term, detail]), {})[i] = values
            seen[section, term, detail] += 1
    return sections


def joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def section_of(fit: Estimates, names: Labeller, part: str, is_scale: bool = False) -> str:
    title = "" if len(fit.layout.outcomes) == 1 else names.name(part)
    title = "Association" if title == "association" else title
    return joined(title, "log scale" if title else "Log scale") if is_scale else title


def cut_labels(equation: Equation, names: Labeller) -> list[str]:
    """In the order of `equation.cuts`."""
    each = {
        outcome.name: [names.cut(outcome.name, level) for level in outcome.levels.tolist()[1:]]
        for outcome in equation.layout.outcomes
    }
    if equation.part in each:
        return each[equation.part]
    named = ([f"{names.name(outcome)} {cut}" for cut in cuts] for outcome, cuts in each.items())
    return [" and ".join(pair) for pair in product(*named)]


def cuts_shown(fit: Estimates, count: int) -> list[int]:
    """All of them, or with many levels the middles of a few equal runs."""
    if not fit.layout.many_levels or count <= _CUTS_OF_MANY:
        return list(range(count))
    return [(2 * i + 1) * count // (2 * _CUTS_OF_MANY) for i in range(_CUTS_OF_MANY)]


def column_labels(equation: Equation, names: Labeller) -> ColumnLabels:
    labels: ColumnLabels = {}
    baselines = references(equation.layout)
    for term, columns in equation.coding.columns.items():
        (first, *others), reference = term.factors, None
        if not others and first.expr in baselines and len(baselines[first.expr].baseline) == 1:
            reference = names.level(factor_variable(first.expr), baselines[first.expr].baseline[0])
        labels |= {column: (*names.column(term, column), reference) for column in columns}
    return labels


def _columns(labels: ColumnLabels, effects: list[Effect]) -> Described:
    term, _, reference = labels[effects[0].name]
    if reference is not None:
        yield term, reference, None
    for effect in effects:
        yield *labels[effect.name][:2], effect


def _compared(
    fit: Estimates, equation: Equation, names: Labeller, compared: Comparisons
) -> Described:
    variable, pairs, by, at = compared
    is_number = categories(fit, variable) is None

    def value(one: Any) -> str:
        return names.level(variable, one, is_number)

    # Values are listed under their reference, unless they are one pair of numbers or in groups.
    listed = not by and (len(pairs) > 1 or not is_number)
    in_heading = not listed and len(pairs) == 1
    versus = f" vs {value(pairs[0][0])}"
    term = joined(names.name(variable), (value(pairs[0][1]) + versus) * in_heading)
    term += f" (at {names.where(at)})" * bool(at)
    if listed:
        yield term, value(pairs[0][0]), None
    for (pair, group), effect in zip(
        compared.rows, effects_of(fit, equation, compared), strict=True
    ):
        other = "" if in_heading else value(pair[1]) + versus * (not listed)
        yield term, joined(other, names.where(group)), effect


def _association(
    fit: Estimates,
    equation: Equation,
    names: Labeller,
    section: str,
    at: Mapping[str, Any] | None,
    level: float,
) -> list[Row]:
    """The global odds ratio that the association's effects multiply, at the reference levels."""
    levels = {name: factor_levels(fit.layout, name) for name in equation.variables()}
    first = {name: reference_first(fit.layout, name, own)[0] for name, own in levels.items() if own}
    values = held(fit, levels, first | dict(at or {}))
    table = global_odds_ratios(fit, pd.DataFrame(values, [0]), level)
    with np.errstate(divide="ignore"):
        table = np.log(table).assign(p=table["p"])
    term = "Global odds ratio" if fit.likelihood.has_odds_ratios else "Log global odds ratio"
    term += f" (at {names.where(values)})" * bool(values)
    cuts = cut_labels(equation, names) if equation.predictor.varies else [""]
    return [Row(section, term, cut, table.iloc[i]) for i, cut in enumerate(cuts)]
