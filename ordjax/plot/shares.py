"""Whole distributions: of one outcome in each arm, and of two together."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.fitting.events import Cells
from ordjax.fitting.quantity import Gap, of_values
from ordjax.inference.samples import Sample
from ordjax.inference.tables import explain
from ordjax.inference.treatment_effect import observations, subgroups
from ordjax.inference.typical import groups, held
from ordjax.plot import axes as draw
from ordjax.report.labels import Labeller, Labels
from ordjax.results import Fit

_ROOM_FOR_NUMBER = 0.035
"""The least share that is written in its bar."""


_Bars = list[tuple[str, np.ndarray]]
"""Each bar's label, and its share at each level."""


def _observed(fit: Fit, part: int, variable: str, names: Labeller, among: np.ndarray) -> _Bars:
    """The weighted shares of each arm that is `among` some rows."""
    y, weights, bars = fit.design.y[part], fit.design.frequencies(), []
    for arm, rows in zip(*subgroups(fit, variable), strict=True):
        if len(rows := np.intersect1d(rows[~fit.design.missing[part][rows]], among)):
            totals = np.bincount(y[rows], weights[rows], fit.likelihood.levels[part])
            label = f"{names.level(variable, arm)}\n(n = {observations(fit, part, rows):,.0f})"
            bars.append((label, totals / totals.sum()))
    return bars


def _adjusted(
    fit: Fit, part: int, variable: str, names: Labeller, among: np.ndarray, effects: str
) -> _Bars:
    """The mean probabilities `among` some rows, with all of them in each arm."""
    bars = []
    for arm in groups(fit, variable)[variable]:
        sample = Sample.of(fit, effects).at({variable: arm})
        average = sample.average(Cells(fit.likelihood, part), among)
        results = fit.assess(average.mean()).without(average.is_invalid(), Gap.INVALID)
        explain(of_values(results.gap), pd.Index([arm]), "bars")
        bars.append((names.level(variable, arm), results.value))
    return bars


@checks_keywords
def bars(
    fit: Fit,
    variable: str,
    *,
    by: str | None = None,
    adjusted: bool = False,
    outcome: str | None = None,
    effects: str = "average",
    labels: Labels = None,
    ax: Axes | None = None,
) -> Axes:
    """The outcome's distribution in each arm, as stacked bars.

    They show the fit's rows, with their weights. If `adjusted`, they show the model's distribution
    with everyone in that arm, which is what `Fit.treatment_effect` compares. With `by`, such as
    the visit, each of that column's values has its own bars, from its own rows.
    """
    names, chosen = Labeller(labels), fit.layout.outcomes[part := fit.layout.part(outcome)]
    draw.require_few_colours(chosen)
    found = partial(_adjusted, effects=effects) if adjusted else _observed
    if not isinstance(variable, str) or by == variable:
        raise ModelError('bars takes a variable, and any other as by=, as in "arm", by="visit".')
    members = [("", np.arange(fit.design.size))]
    if by is not None:
        values, rows_of = subgroups(fit, by)
        members = [(names.where({values.name: v}), r) for v, r in zip(values, rows_of, strict=True)]
    # A group's heading takes half of a bar's place.
    drawn_bars, places, headings, place = [], [], {}, 0.0
    for heading, among in members:
        if heading:
            headings[place - 0.1], place = heading, place + 0.5
        for bar in found(fit, part, variable, names, among):
            drawn_bars.append(bar)
            places.append(place)
            place += 1
    arms, each = zip(*drawn_bars, strict=True)
    shares, rows = np.array(each), np.array(places)

    xlabel = draw.with_effects("Adjusted share", fit, effects) if adjusted else "Observed share"
    ax = draw.one_panel(ax, xlabel, names.name(variable), (7, 1.5 + (0.5 if by else 0.7) * place))
    starts = shares.cumsum(1) - shares
    colours = plt.cm.Blues(np.linspace(0.1, 0.9, len(chosen.levels)))
    for i, name in enumerate(chosen.levels):
        label = draw.text(names.level(chosen.name, name))
        drawn = ax.barh(rows, shares[:, i], 0.6, starts[:, i], color=colours[i], label=label)
        plt.setp(drawn, edgecolor="w", linewidth=0.8)
        numbers = [f"{100 * s:.0f}" if s >= _ROOM_FOR_NUMBER else "" for s in shares[:, i]]
        ink = "w" if 2 * i >= len(colours) else "k"
        ax.bar_label(drawn, numbers, label_type="center", color=ink, fontsize="small")
    for i in np.flatnonzero(np.diff(rows) == 1).tolist():
        ax.plot(starts[i : i + 2, 1:], rows[i] + np.array([0.3, 0.7]), color="0.5", linewidth=0.6)
    for height, heading in headings.items():
        ax.text(0, height, draw.text(heading), va="center", fontweight="bold")
    ax.set_yticks(rows, list(map(draw.text, arms)))
    ax.set(xlim=(0, 1), ylim=(place - 0.55, -0.45))
    ax.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    ax.spines["left"].set_visible(False)
    ax.tick_params("y", length=0)
    handles, texts = ax.get_legend_handles_labels()
    ncols = min(len(texts), max(70 // (max(map(len, texts)) + 5), 1))
    # A legend is filled by columns, and is read by rows.
    order = sorted(range(len(texts)), key=lambda i: i % ncols)
    ax.legend(
        [handles[i] for i in order],
        [texts[i] for i in order],
        title=draw.text(names.name(chosen.name)),
        ncols=ncols,
        frameon=False,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        handlelength=1,
        columnspacing=1.2,
    )
    return ax


@checks_keywords
def joint(
    fit: Fit,
    at: Mapping[str, Any] | None = None,
    *,
    departure: bool = False,
    effects: str = "average",
    labels: Labels = None,
    ax: Axes | None = None,
) -> Axes:
    """A heat map of the joint probabilities, or of their `departure` from independence.

    The variables are `at` given values, or else at their median or commonest one. Random
    `effects` are averaged over, or at "zero".
    """
    if len(fit.layout.outcomes) != 2:
        raise ModelError("A joint distribution needs a model of two outcomes: see oj.GlobalOdds.")
    names, (first, second) = Labeller(labels), fit.layout.outcomes
    fixed = held(fit, fit.layout.covariates, at)
    choose("effects", effects, ["average", "zero"])
    table = fit.predict(pd.DataFrame(fixed, [0]), effects=effects).to_numpy()
    table = table.reshape(fit.likelihood.levels)
    colors, number_format, label = "Blues", ".3f", "Probability"
    if departure:
        table = table - np.outer(table.sum(1), table.sum(0))
        colors, number_format, label = "RdBu_r", "+z.3f", "Excess over independence"
    top = abs(table).max()
    bottom = -top if departure else 0

    ax = draw.one_panel(ax, names.name(second.name), names.name(first.name), (5.5, 4.2))
    image = ax.imshow(table, colors, vmin=bottom, vmax=top, origin="lower", aspect="auto")
    down, across = ([names.level(o.name, each) for each in o.levels] for o in (first, second))
    ax.set_yticks(range(len(down)), list(map(draw.text, down)))
    draw.label_ticks(ax, across)
    draw.say_where([ax], names, fixed)
    if table.size <= 64:
        for (i, j), value in np.ndenumerate(table):
            color = "w" if abs(value) > 0.6 * top else "k"
            ax.text(j, i, format(value, number_format), ha="center", va="center", color=color)
    plt.colorbar(image, ax=ax, label=draw.with_effects(label, fit, effects))
    return ax
