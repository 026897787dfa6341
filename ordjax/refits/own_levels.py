"""Sorting data sets into classes that one layout serves, so that each has its own levels."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ordjax.core.likelihood import BANDED_FROM
from ordjax.design.design import CodedRows
from ordjax.design.frames import Labels
from ordjax.design.outcomes import Outcome, rounding_share, without_rounding
from ordjax.fitting.settings import Settings
from ordjax.models import GlobalOdds
from ordjax.penalties import Smooth
from ordjax.refits.blocks import OwnLevels


class LevelClass(NamedTuple):
    members: np.ndarray
    """The data sets' numbers."""
    outcomes: list[Outcome] | None
    """None if an outcome does not vary."""
    y: np.ndarray
    """The codes (outcomes, rows) of the rows of all data sets, right for the members' rows."""
    levels: list[OwnLevels] | None


def counts_cuts(coded: CodedRows, settings: Settings) -> bool:
    """Does the fit depend on how many levels lie between those that the rows have?"""
    scored = any(terms for coding in coded.codings for _, terms in coding.side.scored)
    model = coded.model
    trend_baseline = isinstance(model, GlobalOdds) and model.association.baseline == "trend"
    return scored or trend_baseline or isinstance(settings.penalty, Smooth)


def has_rounding(labels: Labels, owner: np.ndarray, count: int) -> np.ndarray:
    """The data sets that have values of an outcome that differ only by rounding."""
    values, affected = labels.levels.to_numpy(), np.zeros(count, bool)
    if labels.kind != "number" or values.dtype.kind != "f" or len(values) < 3:
        return affected
    if np.diff(values).min() <= rounding_share(values.dtype) * abs(values).max():
        codes, ends, _ = _distinct(labels, owner, count)
        for i, each in enumerate(np.split(values[codes], ends[1:-1])):
            affected[i] = without_rounding(each) is not each
    return affected


def level_classes(
    names: Sequence[str],
    outcomes: Sequence[Labels],
    owner: np.ndarray,
    members: np.ndarray,
    gaps_count: bool,
) -> Iterator[LevelClass]:
    """The classes of some data sets. `owner` is the number of each row's data set.

    A few levels can be shared, since the estimator merges away those that a data set lacks. That
    will not do if a level that only another data set has would count as a gap, or if there are
    many. Then each data set's outcome is coded by its own ranks.
    """
    union = [Outcome(n, each.levels, each.used()) for n, each in zip(names, outcomes, strict=True)]
    declared = [labels.kind != "number" for labels in outcomes]
    sizes = [outcome.used.sum() for outcome in union]
    if max(sizes) < BANDED_FROM and (all(declared) or not gaps_count):
        y = np.stack([outcome.codes(each) for outcome, each in zip(union, outcomes, strict=True)])
        yield LevelClass(members, union if min(sizes) > 1 else None, y, None)
        return
    count = max(owner.max(), members.max()) + 1
    distinct = [_distinct(labels, owner, count) for labels in outcomes]
    y = np.stack([ranks for *_, ranks in distinct])
    # Declared levels that a data set lacks stay as gaps, so there it matters which those are.
    with_gaps = [gaps_count and is_declared for is_declared in declared]
    classes: dict[tuple[bytes | int, ...], list[tuple[np.ndarray, ...]]] = {}
    for member in members:
        present = [codes[ends[member] : ends[member + 1]] for codes, ends, _ in distinct]
        key = (c.tobytes() if gaps else len(c) for c, gaps in zip(present, with_gaps, strict=True))
        classes.setdefault(tuple(key), []).append((member, *present))
    for rows in classes.values():
        numbers, *codes = map(np.array, zip(*rows, strict=True))
        levels = list(map(OwnLevels, (labels.levels for labels in outcomes), codes))
        varies = min(each.shape[1] for each in codes) > 1
        yield LevelClass(
            numbers, list(map(_outcome, names, levels, with_gaps)) if varies else None, y, levels
        )


def _outcome(name: str, levels: OwnLevels, with_gaps: bool) -> Outcome:
    """That of the first of some data sets."""
    labels, codes = levels
    if with_gaps:
        return Outcome(name, labels, np.isin(np.arange(len(labels)), codes[0]))
    return Outcome(name, labels[codes[0]], np.ones(codes.shape[1], bool))


def _distinct(labels: Labels, owner: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """Each data set's sorted codes end to end, where they start and end, and each row's rank.

    The rank of a missing outcome is its data set's number of levels.
    """
    seen, size = labels.codes >= 0, max(len(labels.levels), 1)
    inverse, keys = pd.factorize(owner[seen] * np.int64(size) + labels.codes[seen], sort=True)
    ends = np.searchsorted(keys, np.arange(count + 1) * size)
    ranks = np.diff(ends)[owner]
    ranks[seen] = inverse - ends[owner[seen]]
    return keys % size, ends, ranks.astype(np.int32)
