"""Estimates with their intervals, one below another."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from ordjax.design.references import factor_levels, reference_first
from ordjax.errors import ModelError, checks_keywords
from ordjax.inference.comparison import labelled
from ordjax.inference.odds import conditional
from ordjax.inference.subgroups import effects_by_subgroup
from ordjax.plot import axes as draw
from ordjax.report.effect_rows import effect_rows, joined, merged
from ordjax.report.grid import interval, p_value, significant
from ordjax.report.labels import Labeller, Labels
from ordjax.results import Fit

_INDENT = "    "
_MEASURES = {
    "odds_ratio": ("Odds ratio", 1.0),
    "superiority": ("Superiority", 0.5),
    "mean": ("Difference in means", 0.0),
}
"""Each one's name, and its value if there is no effect."""


class _Line(NamedTuple):
    label: str
    values: Any = None
    """The estimate and its limits."""
    note: str = ""
    """Stands in the place of those."""
    bold: bool = False
    fit: int = 0


def _draw(
    lines: list[_Line],
    title: str,
    null: float,
    is_ratio: bool,
    ax: Axes | None,
    fits: Sequence[str] = ("",),
) -> Axes:
    """With the labels on the left, and the numbers on the right."""
    notes = [line.note if line.values is None else _numbers(*line.values) for line in lines]
    width = 3.4 + 0.075 * (max(len(line.label) for line in lines) + max(map(len, notes)))
    ax = draw.one_panel(ax, title, "", (width, 0.8 + 0.25 * (len(lines) + len(fits) - 1)))
    ax.axvline(null, color="0.7", linewidth=1)
    for fit, (name, marker) in enumerate(zip(fits, cycle("soD^v"))):
        own = {i: line for i, line in enumerate(lines) if line.fit == fit}
        style: dict[str, Any] = {"color": f"C{fit - 1}" if fit else "k", "markersize": 4}
        rows = [i for i in own if own[i].values is not None]
        values = np.array([own[i].values for i in rows], float).reshape(-1, 3).T
        margins, label = draw.margins(*values), draw.text(name)
        ax.errorbar(values[0], rows, xerr=margins, fmt=marker, lw=1.2, label=label, **style)
        references = [i for i in own if own[i].note == "reference"]
        ax.plot([null] * len(references), references, marker, markerfacecolor="w", **style)
    if len(fits) > 1:
        ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
    ax.set_yticks(range(len(lines)), [draw.text(line.label) for line in lines], ha="left")
    ax.set_ylim(len(lines) - 0.4, -0.6)
    ax.spines["left"].set_visible(False)
    for tick, line in zip(ticks := ax.get_yticklabels(), lines, strict=True):
        tick.set_fontweight("bold" if line.bold else "normal")
    widest = max(tick.get_window_extent().width for tick in ticks) * 72 / ax.figure.dpi
    ax.tick_params("y", length=0, pad=widest + 6)
    right = ax.secondary_yaxis("right")
    right.set_yticks(range(len(lines)), notes)
    right.tick_params(length=0, pad=8)
    right.spines["right"].set_visible(False)
    if is_ratio:
        draw.ratio_axis(ax.xaxis)
    return ax


def _numbers(estimate: float, lower: float, upper: float) -> str:
    if np.isnan(estimate):
        return "not estimable"
    numbers = f"{significant(estimate, 3, upper - lower)} ({interval(lower, upper)})"
    return numbers.replace("-", "\N{MINUS SIGN}")


@checks_keywords
def forest(
    fit: Fit | Mapping[str, Fit],
    *,
    between: Mapping[str, Any] | None = None,
    at: Mapping[str, Any] | None = None,
    level: float = 0.95,
    labels: Labels = None,
    ax: Axes | None = None,
) -> Axes:
    """The model's odds ratios, with `between` and `at` as in `Fit.odds_ratios`.

    Under another link or with scale terms, it shows the same comparisons on the link's scale.
    A mapping from names to fits, as in `oj.side_by_side`, gives each fit a marker of its own.
    """
    named = labelled([fit])
    fits = list(named.values())
    is_ratio = fits[0].likelihood.has_odds_ratios
    lines: list[_Line] = []
    scales = {(f.likelihood.has_odds_ratios, *{m.link for m in f.likelihood.margins}) for f in fits}
    if len(scales) > 1:
        raise ModelError("These fits differ in their link or scale terms, so cannot share an axis.")
    for section, terms in merged(effect_rows(fits, Labeller(labels), between, at, level)).items():
        lines += [_Line(section, bold=True)] * bool(section)
        for term, details in terms.items():
            for (detail, _), rows in details.items():
                label = _INDENT * bool(section) + (_INDENT + detail if detail else term)
                lines += _lines(label, rows, is_ratio)
    if not lines:
        raise ModelError("The model has no terms whose effects could be drawn.")
    title = draw.with_interval("Odds ratio" if is_ratio else "Effect on the link's scale", level)
    conditions = [conditional(each) for each in fits]
    if all(conditions):
        title, conditions = draw.with_condition(title, fits[0]), [""] * len(fits)
    legend = [joined(str(name), how) for name, how in zip(named, conditions, strict=True)]
    return _draw(lines, title, float(is_ratio), is_ratio, ax, legend)


def _lines(label: str, rows: Mapping[int, Any], is_ratio: bool) -> list[_Line]:
    """One for each fit's estimate, of which the first has the label."""
    if all(row is None for row in rows.values()):
        return [_Line(label, note="reference" * bool(rows))]
    lines: list[_Line] = []
    for i, row in rows.items():
        line = _Line("" if lines else label, note="reference", fit=i)
        if row is not None:
            with np.errstate(over="ignore"):
                line = line._replace(
                    values=(np.exp if is_ratio else np.positive)(draw.limits(row)), note=""
                )
        lines.append(line)
    return lines


@checks_keywords
def subgroups(
    fit: Fit,
    variable: str,
    by: str | Sequence[str],
    *,
    treated: Any = None,
    control: Any = None,
    measure: str | None = None,
    outcome: str | None = None,
    effects: str = "average",
    level: float = 0.95,
    labels: Labels = None,
    ax: Axes | None = None,
) -> Axes:
    """A treatment's effect overall and in the subgroups of each column `by`, with their tests.

    The model needs the interactions, as "y ~ arm * (sex + region)" has. The `measure` is the
    "odds_ratio", whose logarithm is averaged over a subgroup's rows, or the "superiority" or "mean"
    of `Fit.treatment_effect`. The default is the first of these that the model has.
    """
    names, columns = Labeller(labels), [by] if isinstance(by, str) else list(by)
    measure, arms, (overall, *tables) = effects_by_subgroup(
        fit, variable, (treated, control), columns, measure, outcome, effects, level
    )
    lines = [
        _Line(f"Overall (n = {overall['n'].item():,.0f})", draw.limits(overall)[:, 0], bold=True)
    ]
    for name, table in zip(columns, tables, strict=True):
        p = p_value(table["p_interaction"].iloc[0]).replace("<", "< ")
        test = "" if p == "-" else f"interaction p {p if p[0] == '<' else '= ' + p}"
        lines.append(_Line(names.name(name), note=test, bold=True))
        lines += [
            _Line(f"{_INDENT}{names.level(name, group)} (n = {row['n']:,.0f})", draw.limits(row))
            for group, row in table.iterrows()
        ]
    what, null = _MEASURES[measure]
    versus = " vs ".join(names.level(variable, arm) for arm in arms)
    title = draw.with_interval(what, level)
    is_ratio = measure == "odds_ratio"
    title = draw.with_condition(title, fit) if is_ratio else draw.with_effects(title, fit, effects)
    title += f"\n{names.name(variable)}: {versus}"
    return _draw(lines, title, null, is_ratio, ax)


@checks_keywords
def marginal_effects(
    fit: Fit,
    variables: str | Sequence[str] | None = None,
    kind: str | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    outcome: str | None = None,
    effects: str = "average",
    level: float = 0.95,
    labels: Labels = None,
    ax: Axes | None = None,
) -> Axes:
    """Those of `Fit.marginal_effects`. Each has its own panel and scale, as their units differ."""
    if kind == "joint":
        raise ModelError(
            'Draw the effects on one outcome, of kind "level", "cumulative" or "mean".'
        )
    names, chosen = Labeller(labels), fit.layout.outcomes[fit.layout.part(outcome)]
    table = fit.marginal_effects(
        variables, kind, at=at, outcome=outcome, effects=effects, level=level
    )
    titles = {name: f"{names.name(name)}, per unit" for name in fit.layout.covariates}
    for name in fit.layout.covariates:
        first, *others = reference_first(fit.layout, name, factor_levels(fit.layout, name) or [""])
        versus = f"vs {names.level(name, first)}"
        titles |= {
            f"{name}[T.{other}]": f"{names.name(name)}: {names.level(name, other)} {versus}"
            for other in others
        }
    limits = {name: draw.limits(rows) for name, rows in table.groupby("variable", sort=False)}
    if kind == "mean" or fit.layout.many_levels:
        lines = [_Line(titles[name], values[:, 0]) for name, values in limits.items()]
        title = draw.with_interval(f"Change in mean {names.name(chosen.name)}", level)
        return _draw(lines, draw.with_effects(title, fit, effects), 0, False, ax)
    levels = chosen.as_reported.levels.tolist()
    ticks = [names.level(chosen.name, each) for each in levels]
    ticks = [names.cut(chosen.name, each) for each in levels[1:]] if kind == "cumulative" else ticks
    shown = [titles[name] for name in limits]
    ylabel = draw.with_effects("Change in probability", fit, effects)
    axes = draw.panels(ax, shown, names.name(chosen.name), ylabel, share=False)
    for panel, values in zip(axes, limits.values(), strict=True):
        panel.axhline(0, color="0.7", linewidth=1)
        panel.errorbar(range(len(ticks)), values[0], draw.margins(*values), fmt="ko", markersize=4)
        draw.label_ticks(panel, ticks, 40 if len(axes) == 1 else 24)
        panel.set_xlim(-0.5, len(ticks) - 0.5)
    draw.say_where(axes, names, at or {})
    return axes[0]
