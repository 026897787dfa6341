"""The odds and odds ratios that a table of counts shows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.complete_cases import read_weights
from ordjax.design.design import build
from ordjax.design.frames import Frame
from ordjax.design.grouping import read_groups
from ordjax.design.names import cut_names
from ordjax.errors import ModelError, checks_keywords
from ordjax.inference.wald import ratio_table
from ordjax.models import Cumulative, GlobalOdds

Ratio = tuple[list[float], list[float]]
"""The counts to multiply by, and those to divide by."""


@checks_keywords
def observed_odds(
    data: Any, *outcomes: str, by: Any = None, weights: Any = None, level: float = 0.95
) -> pd.DataFrame:
    """The odds and odds ratios that the data show without a model, with Wald intervals.

    For each of one or two outcomes, the odds of being at or above each cut; for two, also the
    global odds ratio at each pair of cuts. With `by`, these come for each group, along with each
    group's odds ratios against the first.
    """
    if len(outcomes) not in (1, 2):
        raise ModelError("Name one or two outcome columns.")
    frame, margins = Frame(data), [Cumulative(f"`{name}` ~ 1") for name in outcomes]
    model = margins[0] if len(margins) == 1 else GlobalOdds(margins[0], margins[1])
    groups = {} if by is None else read_groups(frame, by)
    design = build(model, frame, read_weights(frame, weights), groups)
    codes, names = np.zeros(design.size, int), ["all"]
    for labels in groups.values():
        codes, names = design.kept(labels.codes), list(labels.levels)
    tables = np.zeros((len(names), *(count + 1 for count in design.layout.likelihood.levels)))
    np.add.at(tables, (codes, *design.y), design.frequencies())
    cuts = [[o.name + cut for cut in cut_names(o.levels)] for o in design.layout.outcomes]
    found = {
        (names[group], measure, cut): ratio
        for group in range(len(names))
        for measure, cut, ratio in _ratios(tables, group, cuts, names[0])
    }
    index = pd.MultiIndex.from_tuples(found, names=["group", "measure", "cut"])
    with np.errstate(all="ignore"):
        estimate = np.array([np.log(up).sum() - np.log(down).sum() for up, down in found.values()])
        se = np.array([np.sqrt(np.reciprocal([*up, *down]).sum()) for up, down in found.values()])
        result = ratio_table(estimate, se, index, level)
    return result if groups else result.droplevel(0)


def _ratios(
    tables: np.ndarray, group: int, cuts: list[list[str]], first: object
) -> Iterator[tuple[str, str, Ratio]]:
    """One group's ratios. Each outcome's axis of the tables ends with its missing values."""
    for axis, own in enumerate(cuts):
        margin = tables.sum(2 - axis) if len(cuts) == 2 else tables
        for i, cut in enumerate(own, 1):
            above, below = margin[:, i:-1].sum(1), margin[:, :i].sum(1)
            yield "odds", cut, ([above[group]], [below[group]])
            if group:
                ratio = [above[group], below[0]], [below[group], above[0]]
                yield f"odds ratio against {first}", cut, ratio
    for i, j in np.ndindex(*map(len, cuts)) if len(cuts) == 2 else ():
        halves = np.add.reduceat(tables[group, :-1, :-1], [0, i + 1])
        (a, b), (c, d) = np.add.reduceat(halves, [0, j + 1], 1)
        yield "global odds ratio", f"{cuts[0][i]}, {cuts[1][j]}", ([a, d], [b, c])
