"""Plots of a fit. Each draws on the matplotlib axes `ax`, or on new ones, and returns them."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy

from ordjax.design.frames import Labels
from ordjax.design.names import cut_names
from ordjax.design.references import factor_levels
from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.inference.binary_fits import LoneOutcome
from ordjax.inference.proportional_odds import term_forms
from ordjax.inference.tables import critical
from ordjax.report.equations import slope_places
from ordjax.report.summary import shown_parameters
from ordjax.results import Fit

try:
    import matplotlib.pyplot as plt
    from matplotlib import ticker
    from matplotlib.axes import Axes
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("Plots need matplotlib: pip install matplotlib") from error

_STYLES = [("-", "o"), ("--", "s"), (":", "^"), ("-.", "D")]
"""The line and the marker of each group."""


def _text(value: object) -> str:
    # matplotlib would typeset what stands between dollar signs, and hide a legend's "_name".
    text = str(value).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def _axes(
    ax: Axes | None, xlabel: object, ylabel: object, size: tuple[float, float] = (6, 4)
) -> Axes:
    if ax is None:
        _, ax = plt.subplots(figsize=size, layout="constrained")
    ax.set(xlabel=_text(xlabel), ylabel=_text(ylabel))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _label_ticks(ax: Axes, values: Sequence[object]) -> None:
    """Label the x axis at 0, 1, ..., on a slant if the labels would run into each other."""
    labels = list(map(_text, values))
    ax.set_xticks(range(len(labels)), labels)
    if max(map(len, labels)) * len(labels) > 40:
        plt.setp(ax.get_xticklabels(), rotation=40, ha="right")


def _legend_beside(ax: Axes, title: str | None = None) -> None:
    ax.legend(title=title, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


def _say_where(ax: Axes, values: Mapping[str, Any]) -> None:
    """Show the values at which a plot holds the other variables."""
    shown = (f"{k} = {v:.4g}" if isinstance(v, float) else f"{k} = {v}" for k, v in values.items())
    if values:
        text = textwrap.fill(f"At {', '.join(shown)}", 70, max_lines=3, placeholder=" ...")
        ax.set_title(_text(text), fontsize="small")


def _ratio_axis(axis: Any) -> None:
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    span = np.ptp(np.log10(axis.get_view_interval()))
    if span < 0.8:
        axis.set_major_locator(ticker.MaxNLocator(6))
    else:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if span < 3 else (1,)))
    axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axis.set_minor_locator(ticker.NullLocator())


def _effect_scale(fit: Fit) -> tuple[str, np.ufunc]:
    """What a plotted effect is called, and the function that makes it from a coefficient."""
    if fit.likelihood.has_odds_ratios:
        return "Odds ratio", np.exp
    return "Coefficient", np.positive


def _intervals(table: pd.DataFrame) -> np.ndarray:
    return table[["estimate", "lower", "upper"]].to_numpy().T


@checks_keywords
def odds_by_cut(
    fit: Fit,
    column: str,
    *,
    outcome: str | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """A column's odds ratio from a binary fit at each cut, with its proportional and trend fits."""
    part, alone = fit.layout.part(outcome), LoneOutcome.of(fit, outcome, "odds_by_cut")
    choose("column", column, alone.effects)
    fits, position = alone.binary(), 1 + list(alone.effects).index(column)
    coefficients, errors = fits.params[:, position], alone.errors(fits)[:, position]
    widths = critical(level, fit.df_residual) * errors
    effect_name, as_effect = _effect_scale(fit)
    estimate, lower, upper = as_effect([coefficients, coefficients - widths, coefficients + widths])
    chosen, term = (
        fit.layout.outcomes[part],
        alone.fit.layout.sources[alone.effects[column].row].term,
    )
    cuts = np.arange(len(chosen.levels) - 1)

    ax = _axes(ax, f"Cut of {chosen.name}", f"{effect_name} of {column}")
    ax.axhline(as_effect(0.0), color="0.8", linewidth=1)
    lines = term_forms(fit, part, [term])[term].effects(column)
    ax.plot(cuts, as_effect(lines[0]), "--", label="Proportional")
    ax.plot(cuts, as_effect(lines[1]), label="Trend")
    margins = [estimate - lower, upper - estimate]
    ax.errorbar(cuts, estimate, margins, fmt="ko", capsize=3, label="Separate fits")
    # An estimate that separation drives off the scale points out of the plot, from its edge.
    for sign, marker, height, limit in ((1, "^", 0.97, np.inf), (-1, "v", 0.03, -np.inf)):
        beyond = cuts[np.isnan(coefficients) & (sign * fits.point[:, position] > 0)]
        if len(beyond):
            label = "Separate fit: " + f"{as_effect(limit):g}".replace("inf", "infinite")
            heights, edge = np.full(len(beyond), height), ax.get_xaxis_transform()
            ax.plot(beyond, heights, "k" + marker, transform=edge, label=label)
    ax.margins(y=0.1)
    _label_ticks(ax, cut_names(chosen.levels))
    if fit.likelihood.has_odds_ratios:
        _ratio_axis(ax.yaxis)
    _legend_beside(ax)
    return ax


def _typical(fit: Fit, at: Mapping[str, Any] | None) -> dict[str, Any]:
    """Each variable at its weighted median, or its commonest value if it is a factor."""
    for name, value in (at or {}).items():
        choose("variable", name, fit.design.covariates)
        if np.ndim(value):
            raise ModelError(
                f"at takes one value of {name!r}. To compare groups, give by={name!r}."
            )
    weights = fit.design.frequencies()
    values = {}
    for name, column in fit.design.covariates.items():
        if isinstance(column, Labels) or factor_levels(fit.layout, name):
            codes = pd.factorize(column[0])[0]
            is_typical = codes == np.bincount(codes, weights).argmax()
        else:
            median = np.quantile(column.values, 0.5, weights=weights, method="inverted_cdf")
            is_typical = column.values == median
        values[name] = fit.design.column(name)[is_typical.argmax()]
    return values | dict(at or {})


def _categories(fit: Fit, variable: str) -> list[Any] | None:
    """The values of a factor, or of a number that has only two."""
    choose("variable", variable, fit.design.covariates)
    values = pd.Series(fit.design.column(variable)).drop_duplicates()
    return factor_levels(fit.layout, variable) or (sorted(values) if len(values) == 2 else None)


def _evenly_spaced(observed: pd.Series) -> pd.Series:
    """Points across the observed range, which may be one of dates."""
    return observed.min() + (observed.max() - observed.min()) * pd.Series(np.linspace(0, 1, 100))


@checks_keywords
def probabilities(
    fit: Fit,
    variable: str,
    at: Mapping[str, Any] | None = None,
    *,
    by: str | None = None,
    cumulative: bool = False,
    outcome: str | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Each level's probability along a variable, for each group `by` another if one is named.

    The other variables are `at` given values, or else at their median or commonest one.
    """
    categories, chosen = _categories(fit, variable), fit.layout.outcomes[fit.layout.part(outcome)]
    if len(chosen.levels) > 20:
        raise ModelError(
            f"{len(chosen.levels):,} levels are too many lines. Plot fit.quantiles or "
            "fit.exceedance instead."
        )
    groups = [{}] if by is None else [{by: value} for value in _categories(fit, by) or ()]
    if by == variable or not 0 < len(groups) <= len(_STYLES):
        raise ModelError(
            f"by needs another variable with up to {len(_STYLES)} groups, unlike {by!r}."
        )
    grid = categories or _evenly_spaced(pd.Series(fit.design.column(variable)))
    held = {name: value for name, value in _typical(fit, at).items() if name not in (variable, by)}
    kind = "cumulative" if cumulative else "level" if len(fit.layout.outcomes) == 1 else "marginal"

    ax = _axes(ax, variable, "Probability")
    for g, (group, (line, marker)) in enumerate(zip(groups, _STYLES, strict=False)):
        data = pd.DataFrame({**held, **group, variable: grid})
        table = fit.probabilities(data, kind, outcome=outcome, level=level)
        levels = table.groupby(level=1, sort=False)
        for i, (name, rows) in enumerate(levels):
            label = ", ".join([str(name), *(f"{by} = {value}" for value in group.values())])
            color = plt.cm.viridis(0.8 * i / max(len(levels) - 1, 1))
            estimate, lower, upper = _intervals(rows)
            if categories:
                shift = 0.5 * ((i + (g + 0.5) / len(groups)) / len(levels) - 0.5)
                margins = np.maximum([estimate - lower, upper - estimate], 0)
                dodged = np.arange(len(categories)) + shift
                ax.errorbar(dodged, estimate, margins, fmt=marker, color=color, label=_text(label))
            else:
                ax.plot(grid, estimate, line, color=color, label=_text(label))
                ax.fill_between(grid, lower, upper, color=color, alpha=0.15, linewidth=0)
    if categories:
        _label_ticks(ax, categories)
    ax.set_ylim(bottom=0)
    _legend_beside(ax, _text(chosen.name))
    _say_where(ax, held)
    return ax


@checks_keywords
def joint(
    fit: Fit,
    at: Mapping[str, Any] | None = None,
    *,
    departure: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """A heat map of the joint probabilities, or of their `departure` from independence.

    The variables are `at` given values, or else at their median or commonest one.
    """
    if len(fit.layout.outcomes) != 2:
        raise ModelError("A joint distribution needs a model of two outcomes: see oj.GlobalOdds.")
    first, second = fit.layout.outcomes
    held = _typical(fit, at)
    table = fit.predict(pd.DataFrame(held, [0])).to_numpy().reshape(fit.likelihood.levels)
    colors, number_format, label = "Blues", ".3f", "Probability"
    if departure:
        table = table - np.outer(table.sum(1), table.sum(0))
        colors, number_format, label = "RdBu_r", "+.3f", "Excess over independence"
    top = abs(table).max()
    bottom = -top if departure else 0

    ax = _axes(ax, second.name, first.name, (5.5, 4.2))
    image = ax.imshow(table, colors, vmin=bottom, vmax=top, origin="lower", aspect="auto")
    ax.set_yticks(range(len(first.levels)), list(map(_text, first.levels)))
    _label_ticks(ax, second.levels.tolist())
    _say_where(ax, held)
    if table.size <= 64:
        for (i, j), value in np.ndenumerate(table):
            color = "w" if abs(value) > 0.6 * top else "k"
            ax.text(j, i, format(value, number_format), ha="center", va="center", color=color)
    plt.colorbar(image, ax=ax, label=label)
    return ax


@checks_keywords
def forest(fit: Fit, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """The coefficients, intercepts aside, with intervals; as odds ratios under the logit link."""
    table, places = fit.tidy(level), slope_places(fit)
    labels = []
    for p, value in zip(shown_parameters(fit), table["estimate"], strict=True):
        place = places.get((p.part, p.column)) if p.role == "slope" else None
        label = f"{p.name} at {place}" if place else p.name
        labels.append(_text(f"{label} (not finite)" if np.isnan(value) else label))
    shown = [not p.is_intercept or p.part == "association" for p in shown_parameters(fit)]
    table = table.set_axis(labels)[shown]
    effect_name, as_effect = _effect_scale(fit)
    estimate, lower, upper = as_effect(_intervals(table))
    ax = _axes(ax, f"{effect_name} ({level:.0%} interval)", "", (6, 1.2 + 0.3 * len(table)))
    ax.axvline(as_effect(0.0), color="0.8", linewidth=1)
    margins = [estimate - lower, upper - estimate]
    ax.errorbar(estimate, range(len(table)), xerr=margins, fmt="ks", markersize=4)
    ax.set_yticks(range(len(table)), table.index)
    ax.set_ylim(len(table) - 0.4, -0.6)
    if fit.likelihood.has_odds_ratios:
        _ratio_axis(ax.xaxis)
    return ax


@checks_keywords
def profile(fit: Fit, parameter: str, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """A parameter's profile deviance, with Wald's parabola and the interval's height."""
    table = fit.profile(parameter, 1 - (1 - level) / 5, 41)
    wald = ((table["value"] - fit.params[parameter]) / fit.se[parameter]) ** 2
    limit = scipy.special.chdtri(1, 1 - level)
    ax = _axes(ax, parameter, "Deviance from the maximum")
    ax.axhline(limit, color="0.6", linewidth=1, label=f"{level:.0%} limit")
    ax.plot(table["value"], table["deviance"], label="Profile")
    ax.plot(table["value"], wald, "--", label="Wald")
    ax.set_ylim(bottom=0)
    ax.legend(frameon=False, loc="upper center")
    return ax
