"""An outcome's levels and their order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.design.frames import Frame, Labels, composed, plain_levels, read_labels
from ordjax.design.text import check_not_numbers, check_spelling
from ordjax.errors import DataError, NothingToFitError, listed


class Outcome(NamedTuple):
    name: str
    declared: pd.Index
    used: np.ndarray
    """Which of the declared levels the data have."""
    reported: np.ndarray | None = None
    """Those that get a column in results, if more: a replicate reports its fit's levels."""

    @property
    def levels(self) -> pd.Index:
        return (self.declared if self.used.all() else self.declared[self.used]).rename(self.name)

    @property
    def as_reported(self) -> Outcome:
        return self if self.reported is None else Outcome(self.name, self.declared, self.reported)

    @property
    def levels_below(self) -> np.ndarray:
        """For each reported level, and for one past the last, how many used levels lie below."""
        return np.append(0, self.used[self.as_reported.used].cumsum())

    def labels(self, codes: np.ndarray) -> Labels:
        """The inverse of `codes`."""
        return Labels(np.append(np.flatnonzero(self.used), -1)[codes], self.declared, "ordered")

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
        order = pd.Index(list(map(composed, levels)))
        present = labels.levels[labels.used()]
        if len(unknown := present[order.get_indexer(present) < 0]):
            raise DataError(
                f"The outcome {name!r} has values that are not in levels={list(levels)!r}: "
                f"{listed(unknown)}. Add them, correct them, or make them missing."
            )
        return labels.recoded(order)._replace(kind="ordered")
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
        check_not_numbers(name, labels, as_factor=False)
        check_spelling(name, labels)
    except DataError as error:
        raise DataError(
            f"The outcome {name!r} has no stated order. {error} Or state the order with levels=, "
            f"from lowest to highest, as in {how} but in the right order."
        ) from None
    raise DataError(
        f"The outcome {name!r} is text with no stated order. List its levels from lowest to "
        f"highest, as in {how} but in the right order, or make it an ordered categorical."
    )


def without_rounding(values: np.ndarray) -> np.ndarray:
    """Sorted distinct numbers, with one value for those that differ only by rounding error.

    A gap is such an error if it lies in the last third of the digits of a large value, and all
    other gaps are far wider. The gaps of a continuous outcome have no such break.
    """
    if values.dtype.kind != "f" or len(values) < 3:
        return values
    gaps = np.diff(values)
    noise = rounding_share(values.dtype) * np.sort(abs(values))[3 * len(values) // 4]
    slight = gaps <= noise
    if slight.all() or not slight.any() or gaps[~slight].min() < 1e4 * gaps[slight].max():
        return values
    starts = np.append(True, ~slight)
    decimals = -int(np.ceil(np.log10(noise)))
    rounded = values[starts].astype(float).round(decimals) + 0.0  # The sum turns -0 into 0.
    return rounded[starts.cumsum() - 1]


def rounding_share(dtype: Any) -> float:
    return float(np.finfo(dtype).eps) ** (2 / 3)


def observed(name: str, labels: Labels) -> tuple[Outcome, list[str]]:
    """The outcome of rows whose labels are in order, and a note on its unused levels."""
    used = labels.used()
    if used.sum() < 2:
        content = f"only one level, {listed(labels.levels[used])}," if used.any() else "no values"
        raise NothingToFitError(
            f"The outcome {name!r} has {content} in the rows used. A model needs at least two "
            "levels."
        )
    if used.all():
        return Outcome(name, labels.levels, used), []
    unused = f"Levels of {name!r} that no row has were dropped: {listed(labels.levels[~used])}."
    return Outcome(name, labels.levels, used), [unused]


def numeric_levels(name: str, labels: Labels) -> tuple[Labels, list[str]]:
    """Where none are declared, the levels are the column's values, up to rounding."""
    if labels.kind != "number":
        return labels, []
    distinct = labels.levels.to_numpy()
    if (values := without_rounding(distinct)) is distinct:
        return labels, []
    merged = labels.merged(plain_levels(pd.Index(values)))
    return merged, [
        f"Values of {name!r} that differ only by rounding error are one level: its "
        f"{len(distinct):,} values make {len(merged.levels):,} levels."
    ]


def as_levels(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """With each value that is one of the sorted levels but for rounding replaced by that level.

    So it is within 12 digits, or if one of the two is the other in single precision.
    """
    values, levels = np.asarray(values, float), np.asarray(levels, float)
    nearest = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, values)]
    with np.errstate(over="ignore"):
        single = (np.float32(values) == nearest) | (np.float32(nearest) == values)
    return np.where(single | np.isclose(values, nearest, 1e-12, 0), nearest, values)
