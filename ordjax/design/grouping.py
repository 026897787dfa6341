"""Groups of rows: data sets, clusters, strata, and rows that are alike."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.design import Design
from ordjax.design.frames import Frame, Labels, read_labels
from ordjax.errors import DataError, listed


def read_groups(frame: Frame, by: Any, role: str = "by") -> dict[str, Labels]:
    """A column's name, several names, or a label per row, as one set of labels under one name."""
    given = by if names_columns(frame, by) else [by]
    columns = dict(frame.aligned(column, role) for column in given)
    each = {name: read_labels(name, series) for name, series in columns.items()}
    if len(each) > 1 and role == "cluster":
        raise DataError(
            f"cluster takes one column, not {listed(each)}: there are no two-way errors. If one "
            "is nested in the other, give the outer one; to cluster on their combinations, join "
            "them in a new column."
        )
    if len(each) > 1:
        return {", ".join(each): _crossed(each, len(frame))}
    ((name, labels),) = each.items()
    used = labels.levels if labels.kind == "number" else labels.levels[labels.used()]
    used = used.rename(name)
    return {name: labels.recoded(used)._replace(levels=used)}


def names_columns(frame: Frame, by: Any) -> bool:
    """Is it a list of columns' names? One as long as the frame may instead label the rows."""
    if not (isinstance(by, list | tuple) and by and all(isinstance(name, str) for name in by)):
        return False
    return len(by) != len(frame) or all(name in frame for name in by)


def _crossed(each: dict[str, Labels], rows: int) -> Labels:
    """The combinations of labels that occur."""
    known = np.all([labels.codes >= 0 for labels in each.values()], axis=0)
    levels = [labels.levels for labels in each.values()]
    shape = list(map(len, levels))
    combined = np.ravel_multi_index([labels.codes[known] for labels in each.values()], shape)
    codes = np.full(rows, -1, np.int32)
    codes[known], used = pd.factorize(combined, sort=True)
    index = pd.MultiIndex(levels, np.unravel_index(used, shape), names=list(each))
    return Labels(codes, index, "categorical")


def group_codes(design: Design, by: Any, role: str) -> np.ndarray:
    """For each row that a fit used, the number from zero of its group."""
    ((name, labels),) = read_groups(design.frame, by, role).items()
    codes = design.kept(labels.codes)
    if missing := np.count_nonzero(codes < 0):
        raise DataError(
            f"{name!r} is missing in {missing:,} of the fit's rows. Fill it in, or fit without "
            "those rows."
        )
    return pd.factorize(codes, sort=True)[0]


def patterns(columns: Iterable[np.ndarray], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's number among the distinct rows, and the first row with each number."""
    codes, count = np.zeros(rows, np.int64), 1
    for column in columns:
        column_codes, values = pd.factorize(column)
        codes, count = codes * len(values) + column_codes, count * len(values)
        if count >= rows:  # Renumber only when the codes could otherwise grow too large.
            codes, distinct = pd.factorize(codes)
            if (count := len(distinct)) == rows:
                break
    codes, distinct = pd.factorize(codes)
    first = np.empty(len(distinct), np.intp)
    first[codes[::-1]] = np.arange(rows)[::-1]
    return codes, first
