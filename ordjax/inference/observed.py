"""The odds and odds ratios that a table of counts shows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.design import build
from ordjax.design.frames import Frame
from ordjax.design.grouping import read_groups
from ordjax.design.names import cut_names
from ordjax.design.weights import Weights
from ordjax.errors import ModelError, checks_keywords
from ordjax.inference.tables import as_ratios, wald_table
from ordjax.models import Cumulative, GlobalOdds

Ratio = tuple[list[float], list[float]]
"""The counts to multiply by, and those to divide by."""


@checks_keywords
def observed_odds(
    data: Any,
    *outcomes: str,
    by: Any = None,
    weights: Any = None,
    fractional_weights: Any = None,
    sampling_weights: Any = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """The odds and odds ratios that the data show without a model, with Wald intervals.

    For each of one or two outcomes, the odds of being at or above each cut; for two, also the
    global odds ratio at each pair of cuts. With `by`, these come for each group, along with each
    group's odds ratios against the first. The weights are as for `fit`.
    """
    if len(outcomes) not in (1, 2):
        raise ModelError("Name one or two outcome columns.")
    frame, margins = Frame(data), [Cumulative(f"`{name}` ~ 1") for name in outcomes]
    model = margins[0] if len(margins) == 1 else GlobalOdds(margins[0], margins[1])
    groups = {} if by is None else read_groups(frame, by)
    given = Weights.of(weights, fractional_weights, sampling_weights)
    design = build(model, frame, given.read(frame), groups)
    codes, names = np.zeros(design.size, int), ["all"]
    for labels in groups.values():
        codes, names = design.kept(labels.codes), list(labels.levels)
    cuts = [[o.name + cut for cut in cut_names(o.levels)] for o in design.layout.outcomes]

    def ratios(weights: np.ndarray) -> dict[tuple[Any, ...], Ratio]:
        tables = np.zeros((len(names), *(count + 1 for count in design.layout.likelihood.levels)))
        np.add.at(tables, (codes, *design.y), weights)
        return {
            (names[group], *key): ratio for group, *key, ratio in _ratios(tables, cuts, names[0])
        }

    # A log count has the variance sum(w) / sum(w)^2, or with sampling weights sum(w^2) / sum(w)^2.
    counts = ratios(design.frequencies())
    variances = ratios(design.frequencies() ** 2) if given.sampling else counts
    with np.errstate(all="ignore"):
        estimate = np.array([np.log(up).sum() - np.log(down).sum() for up, down in counts.values()])
        shares = (np.ravel(variances[key]) / np.ravel(counts[key]) ** 2 for key in counts)
        se = np.sqrt([np.nan_to_num(each, nan=np.inf).sum() for each in shares])
        index = pd.MultiIndex.from_tuples(counts, names=["group", "measure", "cut"])
        table = as_ratios(wald_table(estimate, se, index, level, np.inf))
    return table if groups else table.droplevel(0)


def _ratios(
    tables: np.ndarray, cuts: list[list[str]], first: object
) -> Iterator[tuple[int, str, str, Ratio]]:
    """Each group's ratios. Each outcome's axis of the tables ends with its missing values."""
    margins = [tables.sum(2), tables.sum(1)] if len(cuts) == 2 else [tables]
    sides = [(m[:, -2:0:-1].cumsum(1)[:, ::-1], m[:, :-2].cumsum(1)) for m in margins]
    for group in range(len(tables)):
        for names, (above, below) in zip(cuts, sides, strict=True):
            for cut, up, down in zip(names, above.T, below.T, strict=True):
                yield group, "odds", cut, ([up[group]], [down[group]])
                if group:
                    ratio = [up[group], down[0]], [down[group], up[0]]
                    yield group, f"odds ratio against {first}", cut, ratio
        for i, j in np.ndindex(*map(len, cuts)) if len(cuts) == 2 else ():
            halves = np.add.reduceat(tables[group, :-1, :-1], [0, i + 1])
            (a, b), (c, d) = np.add.reduceat(halves, [0, j + 1], 1)
            yield group, "global odds ratio", f"{cuts[0][i]}, {cuts[1][j]}", ([a, d], [b, c])
