"""Plots that check a model: its proportional odds, its calibration and its Wald intervals."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ordjax.design.formulas import label
from ordjax.design.variables import equations_of
from ordjax.design.weights import Weights
from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.inference.binary_fits import LoneOutcome
from ordjax.inference.calibration import calibration_table
from ordjax.inference.contrasts import one_parameter
from ordjax.inference.proportional_odds import term_forms
from ordjax.inference.ranges import criticals, wald_distance
from ordjax.inference.tables import critical
from ordjax.plot import axes as draw
from ordjax.report.effect_rows import cut_labels
from ordjax.report.labels import Labeller, Labels
from ordjax.results import Fit


@checks_keywords
def odds_by_cut(
    fit: Fit,
    column: str,
    *,
    outcome: str | None = None,
    level: float = 0.95,
    labels: Labels = None,
    ax: Axes | None = None,
) -> Axes:
    """A column's odds ratio from a binary fit at each cut, with its proportional and trend fits.

    A variable's name stands for its columns, which then have a panel each.
    """
    part, alone = fit.layout.part(outcome), LoneOutcome.of(fit, outcome, "odds_by_cut")
    names, (equation, *_) = Labeller(labels), equations_of(alone.fit.layout)
    choose("column", column, dict.fromkeys([*alone.effects, *equation.variables()]))
    terms = {name: term for term, own in equation.coding.columns.items() for name in own}
    columns = [name for name in alone.effects if terms[name] in equation.reading(column)]
    if not (columns := [column] if column in alone.effects else columns):
        raise ModelError(f"{column!r} has no coefficients in this outcome's location.")
    described = [names.column(terms[name], name) for name in columns]
    titles = [": ".join(filter(None, each)) for each in described]
    is_ratio, fits = equation.has_odds_ratios, alone.binary()
    ylabel, as_effect = ("Odds ratio", np.exp) if is_ratio else ("Coefficient", np.positive)
    widths = critical(level, fit.df_residual) * alone.errors(fits)
    forms = term_forms(fit, part, list(dict.fromkeys(label(terms[name]) for name in columns)))
    ticks = cut_labels(equation, names)
    cuts = np.arange(len(ticks))

    if len(columns) == 1:
        ylabel, titles = f"{ylabel} of {titles[0]}", [""]
    axes = draw.panels(ax, titles, f"Cut of {names.name(equation.part)}", ylabel)
    for panel, name in zip(axes, columns, strict=True):
        position = 1 + list(alone.effects).index(name)
        estimate, width = fits.params[:, position], widths[:, position]
        panel.axhline(as_effect(0.0), color="0.8", linewidth=1)
        flat, sloped = as_effect(forms[label(terms[name])].effects(name))
        if not alone.fit.infinite[alone.effects[name].positions].any():
            panel.plot(cuts, flat, "--", label="Proportional")
            panel.plot(cuts, sloped, label="Trend")
        values = as_effect([estimate, estimate - width, estimate + width])
        panel.errorbar(cuts, values[0], draw.margins(*values), fmt="ko", label="Separate fits")
        # An estimate that separation drives off the scale points out of the plot, from its edge.
        for sign, marker, height in ((1, "k^", 0.97), (-1, "kv", 0.03)):
            if len(beyond := cuts[np.isnan(estimate) & (sign * fits.point[:, position] > 0)]):
                limit = f"Separate fit: {as_effect(sign * np.inf):g}".replace("inf", "infinite")
                heights, edge = np.full(len(beyond), height), panel.get_xaxis_transform()
                panel.plot(beyond, heights, marker, transform=edge, label=limit)
        panel.margins(0.1)
        draw.label_ticks(panel, ticks, 40 if len(axes) == 1 else 24)
    if is_ratio:
        draw.ratio_axis(axes[0].yaxis)
    draw.legend_beside(axes)
    return axes[0]


@checks_keywords
def calibration(
    fit: Fit,
    data: Any = None,
    *,
    groups: int = 10,
    predictions: Any = None,
    weights: Any = None,
    fractional_weights: Any = None,
    sampling_weights: Any = None,
    outcome: str | None = None,
    level: float = 0.95,
    labels: Labels = None,
    ax: Axes | None = None,
) -> Axes:
    """The observed share at or above each cut against the predicted one, in `groups` of rows.

    The rows are the fit's, or those of `data` with any weights, as in `oj.fit`. They are
    grouped by quantiles of the prediction. The intervals are Wilson's, and for the fit's rows they
    allow for its clusters, groups or survey. Predictions average over any random effects. Of
    more than nine cuts, those at the quartiles are shown.

    `predictions` are other probabilities for those rows, laid out as `Fit.predict`'s, such as the
    held-out ones of `oj.cross_validate`.
    """
    names, name = Labeller(labels), fit.layout.parts[fit.layout.part(outcome)]
    given = Weights.of(weights, fractional_weights, sampling_weights)
    table = calibration_table(fit, data, given, predictions, outcome, groups, level)
    cuts = dict(list(table.groupby("cut", sort=False)))
    titles = [f"{names.name(name)} {names.cut(name, cut)}" for cut in cuts]
    axes = draw.panels(ax, titles, "Predicted probability", "Observed share", share=False)
    for panel, rows in zip(axes, cuts.values(), strict=True):
        values = draw.limits(rows)
        panel.errorbar(rows["predicted"], values[0], draw.margins(*values), fmt="ko", markersize=4)
        ends = [*panel.get_xlim(), *panel.get_ylim()]
        panel.axline((0, 0), (1, 1), color="0.7", linewidth=1, zorder=0)
        panel.set(xlim=(min(ends), max(ends)), ylim=(min(ends), max(ends)))
    return axes[0]


@checks_keywords
def profile(fit: Fit, parameter: str, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """A parameter's profile deviance, with Wald's parabola and the interval's height."""
    parameter = one_parameter(fit, parameter)
    table = fit.profile(parameter, 1 - (1 - level) / 5, 41)
    position = fit.position(parameter)
    wald = pd.Series(wald_distance(fit, position, table["value"].to_numpy()) ** 2)
    ends = criticals(fit, level, "lr")[position] ** 2
    limit = ends[(table["value"] > fit.finite_values[position]).to_numpy(int)]
    ax = draw.one_panel(ax, parameter, "Deviance from the maximum")
    ax.step(table["value"], limit, color="0.6", linewidth=1, label=f"{level:.0%} limit")
    ax.plot(table["value"], table["deviance"], label="Profile")
    if wald.notna().any():
        ax.plot(table["value"], wald, "--", label="Wald")
    ax.set_ylim(0, 1.5 * max(table["deviance"].max(), *ends))
    ax.legend(frameon=False, loc="upper center")
    return ax
