"""Plots of a fit. Each draws on the matplotlib axes `ax`, or on new ones, and returns them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy

from ordjax.design.frames import Labels
from ordjax.design.names import cut_names
from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.inference.assumptions import term_forms
from ordjax.inference.averages import factor_values
from ordjax.results import Fit

try:
    import matplotlib.pyplot as plt
    from matplotlib import ticker
    from matplotlib.axes import Axes
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("Plots need matplotlib: pip install matplotlib") from error


def _text(value: object) -> str:
    """matplotlib would typeset what stands between dollar signs, and hide a legend's "_name"."""
    text = str(value).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def _axes(
    ax: Axes | None, xlabel: object, ylabel: object, size: tuple[float, float] = (6, 4)
) -> Axes:
    ax = plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax
    ax.set(xlabel=_text(xlabel), ylabel=_text(ylabel))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _ratio_axis(axis: Any) -> None:
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    span = np.ptp(np.log10(axis.get_view_interval()))
    axis.set_major_locator(
        ticker.MaxNLocator(6)
        if span < 0.8
        else ticker.LogLocator(subs=(1, 2, 5) if span < 3 else (1,))
    )
    axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axis.set_minor_locator(ticker.NullLocator())


@checks_keywords
def odds_by_cut(
    fit: Fit,
    column: str,
    *,
    outcome: str | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """A column's odds ratio from a separate binary fit at each cut, against its proportional and
    trend fits.
    """
    part, separate = (
        fit.part(outcome),
        fit.binary_fits(outcome=outcome, level=level).drop("Intercept", level=0),
    )
    choose("column", column, separate.index.unique("column"))
    own, logit = fit.layout.outcomes[part], fit.likelihood.has_odds_ratios
    term = next(p.term for p in fit.parameters if (p.part, p.column) == (own.name, column))
    shown, at = np.exp if logit else np.positive, np.arange(len(own.levels) - 1)
    estimate, lower, upper = shown(
        separate.loc[column, ["estimate", "lower", "upper"]].to_numpy().T
    )
    ax = _axes(ax, f"Cut of {own.name}", f"{'Odds ratio' if logit else 'Coefficient'} of {column}")
    ax.axhline(float(logit), color="0.8", linewidth=1)
    lines = term_forms(fit, part, [term]).effects(column)
    ax.plot(at, shown(lines[0]), "--", label="Proportional")
    ax.plot(at, shown(lines[1]), label="Trend")
    ax.errorbar(
        at,
        estimate,
        [estimate - lower, upper - estimate],
        fmt="ko",
        capsize=3,
        label="Separate fits",
    )
    ax.set_xticks(at, list(map(_text, cut_names(own.levels))))
    if logit:
        _ratio_axis(ax.yaxis)
    ax.legend(frameon=False)
    return ax


def _typical(fit: Fit, at: Mapping[str, Any] | None) -> dict[str, Any]:
    """Each variable at its weighted median, or its commonest value if it is a factor."""
    for name in at or {}:
        choose("variable", name, fit.design.covariates)
    values, weights = {}, fit.design.frequencies()
    for name, column in fit.design.covariates.items():
        if isinstance(column, Labels) or factor_values(fit, name):
            codes = pd.factorize(column[0])[0]
            row = np.argmax(codes == np.bincount(codes, weights).argmax())
        else:
            row = np.argmax(
                column.values
                == np.quantile(column.values, 0.5, weights=weights, method="inverted_cdf")
            )
        values[name] = fit.design.kept(fit.design.frame.series(name).array)[row]
    return values | dict(at or {})


@checks_keywords
def probabilities(
    fit: Fit,
    variable: str,
    at: Mapping[str, Any] | None = None,
    *,
    cumulative: bool = False,
    outcome: str | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Each level's probability along a variable, with the others `at` given or typical values."""
    choose("variable", variable, fit.design.covariates)
    own, values = fit.layout.outcomes[fit.part(outcome)], factor_values(fit, variable)
    if len(own.levels) > 20:
        raise ModelError(
            f"{len(own.levels):,} levels are too many lines. Plot fit.quantiles or fit.exceedance "
            "instead."
        )
    observed = pd.Series(fit.design.kept(fit.design.frame.series(variable).array))
    grid = values or observed.min() + (observed.max() - observed.min()) * pd.Series(
        np.linspace(0, 1, 100)
    )
    kind = "cumulative" if cumulative else "level" if len(fit.layout.outcomes) == 1 else "marginal"
    table = fit.probabilities(
        pd.DataFrame({**_typical(fit, at), variable: grid}), kind, outcome=outcome, level=level
    )
    ax, groups = _axes(ax, variable, "Probability"), table.groupby(level=1, sort=False)
    for i, (name, rows) in enumerate(groups):
        style: dict[str, Any] = {
            "color": plt.cm.viridis(0.8 * i / max(len(groups) - 1, 1)),
            "label": _text(name),
        }
        estimate, lower, upper = rows[["estimate", "lower", "upper"]].to_numpy().T
        if values:
            margins = np.maximum([estimate - lower, upper - estimate], 0)
            ax.errorbar(
                np.arange(len(values)) + 0.5 * ((i + 0.5) / len(groups) - 0.5),
                estimate,
                margins,
                fmt="o",
                **style,
            )
            ax.set_xticks(range(len(values)), list(map(_text, values)))
        else:
            ax.plot(grid, estimate, **style)
            ax.fill_between(grid, lower, upper, color=style["color"], alpha=0.15, linewidth=0)
    ax.set_ylim(bottom=0)
    ax.legend(title=_text(own.name), frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


@checks_keywords
def joint(
    fit: Fit,
    at: Mapping[str, Any] | None = None,
    *,
    departure: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """A heat map of the joint probabilities, or of their `departure` from independence."""
    if len(fit.layout.outcomes) != 2:
        raise ModelError("A joint distribution needs a model of two outcomes: see oj.GlobalOdds.")
    first, second = fit.layout.outcomes
    table = (
        fit.predict(pd.DataFrame(_typical(fit, at), [0])).to_numpy().reshape(fit.likelihood.levels)
    )
    table = table - departure * np.outer(table.sum(1), table.sum(0))
    ax, top = _axes(ax, second.name, first.name, (5.5, 4.2)), abs(table).max()
    image = ax.imshow(
        table,
        "RdBu_r" if departure else "Blues",
        vmin=-top * departure,
        vmax=top,
        origin="lower",
        aspect="auto",
    )
    for axis, own in ((ax.yaxis, first), (ax.xaxis, second)):
        axis.set_ticks(range(len(own.levels)), list(map(_text, own.levels)))
    for (i, j), value in np.ndenumerate(table) if table.size <= 64 else ():
        ax.text(
            j,
            i,
            f"{value:{'+' * departure}.3f}",
            ha="center",
            va="center",
            color="w" if abs(value) > 0.6 * top else "k",
        )
    plt.colorbar(image, ax=ax, label="Excess over independence" if departure else "Probability")
    return ax


@checks_keywords
def forest(fit: Fit, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """The covariates' coefficients with intervals; as odds ratios under the logit link."""
    table, logit = fit.tidy(level).query("term != 'Intercept'"), fit.likelihood.has_odds_ratios
    estimate, lower, upper = (np.exp if logit else np.positive)(
        table[["estimate", "lower", "upper"]].to_numpy().T
    )
    ax = _axes(
        ax,
        f"{'Odds ratio' if logit else 'Coefficient'} ({level:.0%} interval)",
        "",
        (6, 1.2 + 0.3 * len(table)),
    )
    ax.axvline(float(logit), color="0.8", linewidth=1)
    ax.errorbar(
        estimate,
        range(len(table)),
        xerr=[estimate - lower, upper - estimate],
        fmt="ks",
        markersize=4,
    )
    labels = [
        _text(name) + " (not finite)" * bool(np.isnan(value))
        for name, value in zip(table.index, estimate, strict=True)
    ]
    ax.set_yticks(range(len(table)), labels)
    ax.set_ylim(len(table) - 0.4, -0.6)
    if logit:
        _ratio_axis(ax.xaxis)
    return ax


@checks_keywords
def profile(fit: Fit, parameter: str, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """A parameter's profile deviance, with Wald's parabola and the interval's height."""
    table = fit.profile(parameter, 1 - (1 - level) / 5, 41)
    ax = _axes(ax, parameter, "Deviance from the maximum")
    ax.axhline(
        scipy.special.chdtri(1, 1 - level), color="0.6", linewidth=1, label=f"{level:.0%} limit"
    )
    ax.plot(table["value"], table["deviance"], label="Profile")
    ax.plot(
        table["value"],
        ((table["value"] - fit.params[parameter]) / fit.se[parameter]) ** 2,
        "--",
        label="Wald",
    )
    ax.set_ylim(bottom=0)
    ax.legend(frameon=False, loc="upper center")
    return ax
