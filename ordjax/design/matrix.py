"""Matrices with a row per row of the data: weights, outcomes or candidates."""

from collections.abc import Iterator
from datetime import date, timedelta
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.frames import Frame
from ordjax.errors import DataError

_VALUES_PER_BUNDLE = 2_000_000


class Matrix:
    """A frame or array with a row per row of the data, read a few columns at a time."""

    def __init__(self, frame: Frame, values: Any, role: str, first: int = 0) -> None:
        """An array's columns are numbered from `first`."""
        frame.check_index(values, role)
        if hasattr(values, "columns"):
            self.table: Frame | None = Frame(values)
            self.values, self.index = (
                self.table.data,
                pd.Index(list(values.columns), tupleize_cols=False),
            )
        else:
            self.table, self.values = (
                None,
                values if np.ma.isMaskedArray(values) else np.asarray(values),
            )
        check_shape(frame, self.values.shape, role)
        if self.table is None:
            self.index = pd.RangeIndex(first, first + self.values.shape[1])
        self.role = role

    def columns(self, which: range) -> np.ndarray:
        """Some columns (rows, columns) as they are stored, but with NaN where masked."""
        span = slice(which.start, which.stop)
        if self.table is None:
            block = self.values[:, span]
            if np.ma.is_masked(block):
                return block.astype(float if block.dtype.kind in "fiub" else object).filled(np.nan)
            return np.asarray(block)
        positional = self.values.iloc if isinstance(self.values, pd.DataFrame) else self.values
        return positional[:, span].to_numpy()

    def numbers(self, which: range, rows: np.ndarray | None) -> np.ndarray:
        """Some columns of the rows used, NaN where missing. They may be the caller's own memory."""
        block = self.columns(which)
        block = block if rows is None else block[rows]
        if block.dtype.kind in "fiub":
            return block
        block = np.where(pd.isna(block), np.nan, pd.DataFrame(block).astype(object))
        for name, column in zip(self.index[which.start :], block.T, strict=False):
            if any(isinstance(value, str | date | timedelta) for value in column):
                raise DataError(
                    f"Column {name!r} of {self.role} holds text or times. Convert it with "
                    "pd.to_numeric, or code it as dummies."
                )
        return block.astype(float)

    def type_of(self, column: int) -> Any:
        """What columns must share to be read together."""
        if self.table is None:
            return None
        dtype = self._types[column]
        return (
            (dtype.ordered, *dtype.categories) if isinstance(dtype, pd.CategoricalDtype) else dtype
        )

    @cached_property
    def _types(self) -> list[Any]:
        return list(self.values.dtypes)

    def series(self, which: range) -> pd.Series:
        """Columns of one type, end to end."""
        if self.table is None:
            return pd.Series(self.columns(which).T.ravel())
        each = (self.table.series_at(column) for column in which)
        return pd.concat(each, ignore_index=True)

    def bundles(self, *others: Matrix) -> Iterator[range]:
        """Runs of columns that are of one type in each of these matrices, and fit in memory."""
        step = max(1, _VALUES_PER_BUNDLE // len(self.values))
        runs = groupby(range(len(self.index)), lambda i: [m.type_of(i) for m in (self, *others)])
        for first, *rest in (run for _, run in runs):
            run = range(first, first + 1 + len(rest))
            yield from (run[i : i + step] for i in range(0, len(run), step))


def check_shape(frame: Frame, shape: tuple[int, ...], role: str) -> None:
    if len(shape) != 2 or shape[0] != len(frame) or not shape[1]:
        hint = " Transpose it." if shape[::-1][:1] == (len(frame),) and len(shape) == 2 else ""
        raise DataError(
            f"{role} must have the data's {len(frame):,} rows and a column for each, but has "
            f"shape {shape}.{hint}"
        )
