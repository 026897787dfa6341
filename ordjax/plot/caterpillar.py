"""Each group's random effects, in order."""

import numpy as np
from matplotlib.axes import Axes

from ordjax.errors import checks_keywords, choose
from ordjax.inference.tables import critical
from ordjax.plot import axes as draw
from ordjax.report.labels import Labeller, Labels
from ordjax.results import Fit

_MOST_NAMED = 40
"""Groups, whose labels then fit beside a panel."""


@checks_keywords
def random_effects(
    fit: Fit,
    group: str | None = None,
    *,
    level: float = 0.95,
    labels: Labels = None,
    ax: Axes | None = None,
) -> Axes:
    """A caterpillar plot of `Fit.random_effects`, for all grouping factors or one `group`.

    Each effect has a panel, in which the groups are sorted by their modes. The intervals take the
    estimates as known. Up to 40 groups are named.
    """
    names, table, z = Labeller(labels), fit.random_effects(), critical(level)
    if group is not None:
        choose("group", group, fit.hierarchy.counts)
        table = table[table["group"] == group]
    each = list(table.groupby(["group", "term"], sort=False))
    titles = [f"{names.effect(term)} | {names.effect(factor)}" for (factor, term), _ in each]
    axes = draw.panels(ax, titles, draw.with_interval("Effect", level), "", share=False)
    named = [len(rows) for _, rows in each if len(rows) <= _MOST_NAMED]
    if ax is None and named:
        width, height = axes[0].figure.get_size_inches()  # type: ignore[union-attr]
        height = max(height, (1 + 0.15 * max(named)) * (1 + (len(axes) > 3)))
        axes[0].figure.set_size_inches(width, height)  # type: ignore[union-attr]
    for panel, ((factor, _), rows) in zip(axes, each, strict=True):
        rows, few = rows.sort_values("mode"), len(rows) <= _MOST_NAMED
        ranks, mode, margin = np.arange(len(rows)) + 1, rows["mode"], z * rows["sd"]
        panel.hlines(ranks, mode - margin, mode + margin, "k" if few else "0.75", linewidth=0.8)
        panel.axvline(0, color="0.5", linewidth=1, zorder=2)
        panel.plot(mode, ranks, "ko", markersize=3.5 if few else 1.5)
        if few:
            ticks = [draw.text(names.level(factor, name)) for name in rows["level"]]
            panel.set_yticks(ranks, ticks, fontsize="small")
        else:
            panel.set_ylabel("Rank")
    return axes[0]
