"""Probabilities, means and odds ratios along a variable."""

from collections.abc import Mapping, Sequence
from datetime import date
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from ordjax.design.references import reference_first
from ordjax.design.variables import equations_with_bars
from ordjax.errors import ModelError, checks_keywords
from ordjax.inference.differences import Comparisons, effects_of
from ordjax.inference.odds import effects_table, equations_in, require_odds_ratios
from ordjax.inference.typical import By, categories, groups, held, quantiles_of
from ordjax.plot import axes as draw
from ordjax.report.effect_rows import cut_labels, cuts_shown, joined
from ordjax.report.labels import Labeller, Labels
from ordjax.results import Fit


def _grid(fit: Fit, variable: str) -> list[Any]:
    """A factor's levels, or points across the observed range, which may be one of dates."""
    if values := categories(fit, variable):
        return values
    low, high = quantiles_of(fit, variable, [0, 1])
    return [*(low + (high - low) * share for share in np.linspace(0, 1, 100)[:-1]), high]


def _apart(fit: Fit, values: Any, effects: str) -> tuple[Any, dict[str, Any]]:
    """A mapping's values of covariates, and those that only name the groups of random effects."""
    if effects != "groups" or not isinstance(values, Mapping):
        return values, {}
    grouping = {name for bar in fit.layout.factors for name in bar.factor}
    own = {name: values[name] for name in values if name in grouping - set(fit.layout.covariates)}
    return {name: values[name] for name in values if name not in own}, own


def _each_group(by: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(by, values, strict=True)) for values in product(*by.values())]


def _layout(
    fit: Fit, part: int, variable: str, at: Any, by: Any, effects: str
) -> tuple[list[Any], list[dict[str, Any]], dict[str, Any]]:
    """The values along a variable, those of each group, and those that are held fixed."""
    (at, at_groups), (by, by_groups) = (_apart(fit, each, effects) for each in (at, by))
    by = groups(fit, by) | {name: np.atleast_1d(each).tolist() for name, each in by_groups.items()}
    grid = _grid(fit, variable)
    if variable in by:
        raise ModelError(f"by needs another variable than {variable!r}.")
    used = (name for each in equations_with_bars(fit.layout, part) for name in each.variables())
    fixed = held(fit, [name for name in used if name not in (variable, *by)], at) | at_groups
    return grid, _each_group(by), fixed


def _series(
    ax: Axes, grid: list[Any], ticks: list[str], series: list[tuple[str, np.ndarray]], room: int
) -> None:
    """Estimates with limits (3, grid): as curves with bands, or as points at a factor's `ticks`."""
    colours = draw.ordered_colours(len(series)) if len(series) > 1 else ["k"]
    for i, (label, values) in enumerate(series):
        style: dict[str, Any] = {"color": colours[i], "label": draw.text(label)}
        if ticks:
            dodged = np.arange(len(grid)) + 0.6 * ((i + 0.5) / len(series) - 0.5)
            ax.errorbar(dodged, values[0], draw.margins(*values), fmt="o", markersize=4, **style)
        else:
            ax.plot(grid, values[0], **style)
            ax.fill_between(grid, *values[1:], color=colours[i], alpha=0.15, linewidth=0)
    if isinstance(grid[0], date) and not ticks:
        ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=room // 5))
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    if ticks:
        draw.label_ticks(ax, ticks, room)
        ax.set_xlim(-0.5, len(ticks) - 0.5)


def _ticks(fit: Fit, names: Labeller, variable: str) -> list[str]:
    return [names.level(variable, value) for value in categories(fit, variable) or ()]


@checks_keywords
def probabilities(
    fit: Fit,
    variable: str,
    at: Mapping[str, Any] | None = None,
    *,
    by: By = None,
    cumulative: bool = False,
    outcome: str | None = None,
    effects: str = "average",
    level: float = 0.95,
    labels: Labels = None,
    ax: Axes | None = None,
) -> Axes:
    """Each level's probability along a variable, with a panel for each group `by` another.

    The other variables are `at` given values, or else at their median or commonest one. Random
    `effects` are as in `Fit.predict`. For "groups", name the groups in `at`, or in a mapping `by`.
    """
    names, chosen = Labeller(labels), fit.layout.outcomes[part := fit.layout.part(outcome)]
    draw.require_few_colours(chosen)
    grid, each, fixed = _layout(fit, part, variable, at, by, effects)
    kind = "cumulative" if cumulative else "level" if len(fit.layout.outcomes) == 1 else "marginal"
    levels = chosen.as_reported.levels.tolist()
    legend = [names.level(chosen.name, each) for each in levels]
    legend = [names.cut(chosen.name, each) for each in levels[1:]] if cumulative else legend

    curves = []
    for group in each:
        data = pd.DataFrame({**fixed, **group, variable: grid})
        table = fit.probabilities(data, kind, outcome=outcome, effects=effects, level=level)
        curves.append(draw.limits(table).reshape(3, len(grid), -1).transpose(2, 0, 1))
    ylabel = draw.with_effects("Probability", fit, effects)
    axes = draw.panels(ax, list(map(names.where, each)), names.name(variable), ylabel)
    for panel, values in zip(axes, curves, strict=True):
        series = list(zip(legend, values, strict=True))
        _series(panel, grid, _ticks(fit, names, variable), series, 40 if len(axes) == 1 else 24)
    axes[0].set_ylim(bottom=0)
    draw.legend_beside(axes, names.name(chosen.name))
    draw.say_where(axes, names, fixed)
    return axes[0]


@checks_keywords
def mean(
    fit: Fit,
    variable: str,
    at: Mapping[str, Any] | None = None,
    *,
    by: By = None,
    scores: Sequence[float] | None = None,
    outcome: str | None = None,
    effects: str = "average",
    level: float = 0.95,
    labels: Labels = None,
    ax: Axes | None = None,
) -> Axes:
    """`Fit.mean` along a variable, with a curve for each group `by` another.

    It suits any number of levels. `at` and `effects` are as in `probabilities`.
    """
    names, part = Labeller(labels), fit.layout.part(outcome)
    grid, each, fixed = _layout(fit, part, variable, at, by, effects)
    series = []
    for group in each:
        data = pd.DataFrame({**fixed, **group, variable: grid})
        table = fit.mean(data, scores=scores, outcome=outcome, effects=effects, level=level)
        series.append((names.where(group), draw.limits(table)))
    ylabel = draw.with_effects(f"Mean of {names.name(fit.layout.parts[part])}", fit, effects)
    ax = draw.one_panel(ax, names.name(variable), ylabel, (7.5 if by else 6, 4))
    _series(ax, grid, _ticks(fit, names, variable), series, 40)
    if by:
        draw.legend_beside([ax])
    draw.say_where([ax], names, fixed)
    return ax


@checks_keywords
def odds_ratios(
    fit: Fit,
    variable: str,
    *,
    along: str | None = None,
    reference: Any = None,
    by: By = None,
    at: Mapping[str, Any] | None = None,
    part: str | None = None,
    level: float = 0.95,
    labels: Labels = None,
    ax: Axes | None = None,
) -> Axes:
    """The odds ratio of each value of a variable against a `reference`, by default the median.

    With `along`, it is the variable's odds ratio at each value of another, as for a treatment
    whose effect changes with age. There is a curve for each cut where they differ, and a panel for
    each group. `by`, `at` and `part` are as in `Fit.odds_ratios`.
    """
    names = Labeller(labels)
    equations = equations_in(fit, part, variable)
    require_odds_ratios(equations)
    if len(equations) > 1:
        fit.layout.part(None, association=True)  # Asks which part is meant.
    grid = _grid(fit, along or variable)
    each: list[tuple[Any, Any]]  # A pair of values, if it is fixed, and a group.
    if along is None:
        if reference is None:
            levels = categories(fit, variable)
            middle = None if levels else quantiles_of(fit, variable, [0.5])
            reference = (middle or reference_first(fit.layout, variable, grid))[0]
        compared = Comparisons.of(fit, equations, variable, (reference, grid), by, at)
        each, ylabel = [(None, group) for group in _each_group(compared.by)], "Odds ratio against "
        ylabel += names.level(variable, reference, not categories(fit, variable))
    else:
        if along in (variable, *(at or ())):
            raise ModelError(f"along cannot name {along!r}, which is compared or is set by at.")
        compared = Comparisons.of(
            fit, equations, variable, None, by, {**(at or {}), along: grid[0]}
        )
        if reference is not None:
            values = dict.fromkeys(value for pair in compared.pairs for value in pair)
            compared = compared._replace(pairs=[(reference, v) for v in values if v != reference])
        each = list(product(compared.pairs, _each_group(compared.by)))
        ylabel = f"Odds ratio of {names.name(variable)}"
    fixed = {name: value for name, value in compared.at.items() if name != along}

    titles, curves, cuts = [], [], cut_labels(equations[0], names)
    for pair, group in each:
        own = compared._replace(by={}, at=fixed | group)
        if along is not None:
            own = own._replace(pairs=[pair], by={along: grid})
        effects = effects_of(fit, equations[0], own)
        index = pd.MultiIndex.from_product([grid, effects[0].cuts])
        values = np.exp(draw.limits(effects_table(effects, index, level))).reshape(3, len(grid), -1)
        curves.append([(cuts[i], values[..., i]) for i in cuts_shown(fit, values.shape[2])])
        versus = " vs ".join(names.level(variable, value) for value in reversed(pair or ()))
        titles.append(joined(versus, names.where(group)))
    axes = draw.panels(ax, titles, names.name(along or variable), draw.with_condition(ylabel, fit))
    for panel, series in zip(axes, curves, strict=True):
        ticks = _ticks(fit, names, along or variable)
        _series(panel, grid, ticks, series, 40 if len(axes) == 1 else 24)
        panel.axhline(1, color="0.7", linewidth=1, zorder=0)
    draw.ratio_axis(axes[0].yaxis)
    if len(curves[0]) > 1:
        draw.legend_beside(axes, names.name(equations[0].part))
    draw.say_where(axes, names, fixed)
    return axes[0]
