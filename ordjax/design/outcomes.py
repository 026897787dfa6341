"""An outcome's levels and their order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.design.frames import Frame, Labels, read_labels
from ordjax.design.text import check_not_numbers, check_spelling
from ordjax.errors import DataError, listed


class Outcome(NamedTuple):
    name: str
    declared: pd.Index
    used: np.ndarray
    """Which of the declared levels the data have."""

    @property
    def levels(self) -> pd.Index:
        return (self.declared if self.used.all() else self.declared[self.used]).rename(self.name)

    def codes(self, labels: Labels) -> np.ndarray:
        """Codes into `levels`, and their count where missing."""
        count = np.count_nonzero(self.used)
        codes = labels.recoded(self.declared if self.used.all() else self.levels).codes
        if labels.missing() is None:
            return codes
        return np.where(codes < 0, count, codes).astype(np.int32)


def remaining_cuts(used: np.ndarray) -> np.ndarray:
    """The numbers, among the declared cuts, of those that the used levels keep."""
    return np.flatnonzero(used)[1:] - 1


def read_outcome(frame: Frame, name: str, levels: Sequence[Any] | None) -> Labels:
    return in_order(name, read_labels(name, frame.series(name)), levels)


def in_order(name: str, labels: Labels, levels: Sequence[Any] | None) -> Labels:
    """The outcome with its levels from lowest to highest."""
    if levels is not None:
        order = pd.Index(levels)
        found = labels.levels[labels.used()]
        if len(unknown := found[order.get_indexer(found) < 0]):
            raise DataError(
                f"The outcome {name!r} has values that are not in levels={list(levels)!r}: "
                f"{listed(unknown)}. Add them, correct them, or make them missing."
            )
        return labels.recoded(order)
    if labels.levels.dtype.kind == "f" and np.isinf(labels.levels).any():
        raise DataError(
            f"The outcome {name!r} has infinite values. Correct them, or make them missing."
        )
    if labels.kind == "ordered":
        check_spelling(name, labels)
    if labels.kind in ("ordered", "number"):
        return labels
    if labels.levels.dtype.kind in "iufb":
        return labels.recoded(labels.levels.sort_values())
    how = f'oj.Cumulative("{name} ~ ...", levels=[{listed(labels.levels, 12)}])'
    try:
        check_not_numbers(name, labels)
        check_spelling(name, labels)
    except DataError as error:
        cause = str(error).split(" To use it")[0]
        raise DataError(
            f"The outcome {name!r} has no stated order. {cause} Or state the order with levels=."
        ) from None
    raise DataError(
        f"The outcome {name!r} is text with no stated order. List its levels from lowest to "
        f"highest, as in {how} but in the right order, or make it an ordered categorical."
    )


def observed(name: str, labels: Labels) -> tuple[Outcome, list[str]]:
    """The outcome of rows whose labels are in order, and a note on its unused levels."""
    used = labels.used()
    if used.sum() < 2:
        found = f"only one level, {listed(labels.levels[used])}," if used.any() else "no values"
        raise DataError(
            f"The outcome {name!r} has {found} in the rows used. A model needs at least two levels."
        )
    if used.all():
        return Outcome(name, labels.levels, used), []
    unused = f"Levels of {name!r} that no row has were dropped: {listed(labels.levels[~used])}."
    return Outcome(name, labels.levels, used), [unused]
