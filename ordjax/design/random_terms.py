"""A model's random effects, once their slopes are coded: what they are, and which are allowed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ordjax.core.effects import Entry
from ordjax.design.bars import Bar
from ordjax.design.frames import Labels
from ordjax.errors import ModelError, listed

MOST_EFFECTS = 3
"""Of one grouping factor. The nodes of the integration are a power of their number."""


class Effect(NamedTuple):
    bar: Bar
    column: int
    """Of the family's x."""
    groups: int
    """The column that holds its factor's codes."""
    block: object
    """Effects are correlated if they have this in common."""
    is_intercept: bool


def entries(effects: Sequence[Effect]) -> tuple[Entry, ...]:
    """For each part and factor, the diagonal of L and then what lies above it."""
    every = [
        Entry(effect.bar.part, effect.column, effect.groups, a, b, effect.is_intercept)
        for a, effect in enumerate(effects)
        for b in range(a, len(effects))
        if effects[b].block == effect.block
    ]
    return tuple(sorted(every, key=lambda e: (e.part, e.groups, e.effect != e.normal, e.effect)))


def check_effects(named: Sequence[tuple[Bar, str]], outcomes: int) -> None:
    """Refuse what cannot be fitted. Each effect comes with the name of its column."""
    for (_, factor, name), count in Counter((b.part, b.name, name) for b, name in named).items():
        if count > 1:
            raise ModelError(
                f"The effect {name!r} of {factor!r} is in the formula twice. For a slope without "
                f"another intercept, write (0 + x | {factor})."
            )
    factors = list(dict.fromkeys(bar.name for bar, _ in named))
    slopes = [name for _, name in named if name != "Intercept"]
    if outcomes == 2 and (slopes or len(factors) > 1):
        raise ModelError(
            "With two outcomes, each can have a random intercept of one grouping factor, and no "
            "more. Fit slopes or further factors to one outcome at a time."
        )
    if slopes and len(factors) > 1:
        raise ModelError(
            f"Random slopes ({listed(slopes)}) need a single grouping factor, and the model has "
            f"{listed(factors)}. Drop the slopes, or make the other factors fixed terms."
        )
    if len(factors) == 1 and len(named) > MOST_EFFECTS:
        raise ModelError(
            f"{factors[0]!r} has {len(named)} random effects, and the limit is {MOST_EFFECTS}. "
            f"Drop some of {listed(slopes)}."
        )


def combinations(columns: Mapping[str, Labels], rows: np.ndarray | None) -> Labels:
    """The groups of some complete rows, sorted. Several columns' labels are joined by a colon."""
    each = [labels if rows is None else labels.take(rows) for labels in columns.values()]
    codes = np.zeros(len(each[0].codes), np.int64)
    for labels in each:
        codes = pd.factorize(codes * len(labels.levels) + labels.codes, sort=True)[0]
    first = np.empty(codes.max() + 1, np.intp)
    first[codes] = np.arange(len(codes))
    levels, *others = (labels.levels[labels.codes[first]] for labels in each)
    for other in others:
        levels = levels.astype(str) + ":" + other.astype(str)
    return Labels(codes.astype(np.int32), levels, "categorical")
