"""What the plots share: panels, scales, colours, and text that stays text."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from ordjax.design.outcomes import Outcome
from ordjax.errors import ModelError
from ordjax.fitting.estimates import Estimates
from ordjax.inference.odds import conditional
from ordjax.report.labels import Labeller

_MOST_PANELS, _MOST_COLOURS = 16, 20


def text(value: object) -> str:
    # matplotlib would typeset what stands between dollar signs, and hide a legend's "_name".
    escaped = str(value).replace("$", r"\$")
    return " " + escaped if escaped.startswith("_") else escaped


def one_panel(
    ax: Axes | None, xlabel: object, ylabel: object, size: tuple[float, float] = (6, 4)
) -> Axes:
    if ax is None:
        _, ax = plt.subplots(figsize=size, layout="constrained")
    ax.set(xlabel=text(xlabel), ylabel=text(ylabel))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def panels(
    ax: Axes | None, titles: Sequence[str], xlabel: object, ylabel: object, share: bool = True
) -> list[Axes]:
    """One for each title, in the place of `ax`, which becomes the first."""
    if not 0 < (count := len(titles)) <= _MOST_PANELS:
        raise ModelError(
            f"A plot has 1 to {_MOST_PANELS} panels, and this would have {count:,}. Name fewer "
            "groups, columns or variables."
        )
    rows = math.ceil(count / (3 if count in (3, 5, 6, 9) else 2 if count <= 4 else 4))
    columns = math.ceil(count / rows)
    size = (6, 4) if count == 1 else (1.5 + 2.9 * columns, 0.8 + 2.7 * rows)
    axes = [one_panel(ax, xlabel, ylabel, size)]
    if count > 1:
        if (place := axes[0].get_subplotspec()) is None:
            raise ModelError("Several panels need axes from plt.subplots, or else ax=None.")
        grid = place.subgridspec(rows, columns)
        axes[0].set_subplotspec(grid[0])
        for i in range(1, count):
            new = axes[0].figure.add_subplot(grid[i], sharey=axes[0] if share else None)
            axes.append(one_panel(new, xlabel, "" if i % columns else ylabel))
            new.tick_params(labelleft=not (share and i % columns))
    for panel, title in zip(axes, titles, strict=True):
        panel.set_title(text(textwrap.fill(title, 32)), fontsize="medium", loc="left")
    return axes


def label_ticks(ax: Axes, values: Sequence[object], room: int = 40) -> None:
    """Label the x axis at 0, 1, ..., on a slant if they need more characters than the `room`."""
    labels = list(map(text, values))
    ax.set_xticks(range(len(labels)), labels)
    if max(map(len, labels)) * len(labels) > room:
        plt.setp(ax.get_xticklabels(), rotation=40, ha="right", rotation_mode="anchor")


def legend_beside(axes: Sequence[Axes], title: str | None = None) -> None:
    """To the right of the first row of panels."""
    last = max(axes, key=lambda ax: ax.get_position().x0)
    title = title and text(textwrap.fill(title, 18))
    handles, labels = last.get_legend_handles_labels()
    for ax in axes:
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True):
            if label not in labels:
                handles, labels = [*handles, handle], [*labels, label]
    last.legend(
        handles, labels, title=title, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5)
    )


def say_where(axes: Sequence[Axes], names: Labeller, values: Mapping[str, Any]) -> None:
    """Show the values at which a plot holds the other variables."""
    if not values:
        return
    note = text(textwrap.fill(f"At {names.where(values)}", 70, max_lines=3, placeholder=" ..."))
    if not axes[0].get_title("left"):
        axes[0].set_title(note, fontsize="small")
    else:
        # As a title, it would push the panels apart. So the first one's title makes room for it.
        room = "\n" * (2 + note.count("\n"))
        title = axes[0].set_title(room + axes[0].get_title("left"), fontsize="medium", loc="left")
        axes[0].annotate(note, (0, 1), xycoords=title, va="top", size="small", in_layout=False)


def ratio_axis(axis: Any) -> None:
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    span = np.ptp(np.log10(axis.get_view_interval()))
    if span < 0.4:
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    else:
        subs = (1, 1.5, 2, 3, 5, 7) if span < 1.1 else (1, 2, 5) if span < 2.5 else (1,)
        axis.set_major_locator(ticker.LogLocator(subs=subs))
    axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axis.set_minor_locator(ticker.NullLocator())


def ordered_colours(count: int) -> np.ndarray:
    """From dark to light, which also holds in grey."""
    return plt.cm.viridis(np.linspace(0, 0.8, count))


def require_few_colours(outcome: Outcome) -> None:
    if len(outcome.levels) > _MOST_COLOURS:
        raise ModelError(
            f"{len(outcome.levels):,} levels are too many to tell apart. Use plot.mean, or "
            "draw fit.quantiles or fit.exceedance."
        )


def limits(table: pd.DataFrame | pd.Series) -> np.ndarray:
    return table[["estimate", "lower", "upper"]].to_numpy(float).T


def margins(estimate: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """An interval as `errorbar` takes it."""
    with np.errstate(invalid="ignore"):
        return np.maximum([estimate - lower, upper - estimate], 0)


def with_condition(title: str, fit: Estimates) -> str:
    """The title of an axis of odds ratios or coefficients."""
    return ",\n".join(filter(None, [title, conditional(fit)]))


def with_effects(title: str, fit: Estimates, effects: str) -> str:
    """The title of an axis of probabilities, with how it treats any random effects."""
    if not fit.likelihood.effects:
        return title
    how = {"average": "population average", "zero": "effects at zero", "groups": "known groups"}
    return f"{title}\n({how[effects]})"


def with_interval(what: str, level: float) -> str:
    return f"{what} ({100 * level:g}% interval)"
