"""Data sets that share one design, and differ in their weights or outcomes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from ordjax.backend.batch import Batch
from ordjax.design import formulas
from ordjax.design.complete_cases import check_weights, read_weights
from ordjax.design.design import build
from ordjax.design.frames import Frame, Labels, read_labels
from ordjax.design.outcomes import in_order
from ordjax.errors import DataError
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.settings import Settings
from ordjax.fitting.single import fit_design
from ordjax.models import Model
from ordjax.refits.fits import Fits
from ordjax.refits.guesses import guesser
from ordjax.refits.work import chunks, solve_chunks


class Matrix:
    """A frame or array with a row per row of the data, read a few columns at a time."""

    def __init__(self, frame: Frame, values: Any, role: str) -> None:
        frame.check_index(values, role)
        if hasattr(values, "columns"):
            self.table: Frame | None = Frame(values)
            self.values, self.index = (
                self.table.data,
                pd.Index(list(values.columns), tupleize_cols=False),
            )
        else:
            self.table, self.values = None, np.asarray(values)
        shape = self.values.shape
        if len(shape) != 2 or shape[0] != len(frame) or not shape[1]:
            hint = " Transpose it." if shape[::-1][:1] == (len(frame),) and len(shape) == 2 else ""
            raise DataError(
                f"{role} must have the data's {len(frame):,} rows and a column for each, but has "
                f"shape {shape}.{hint}"
            )
        if self.table is None:
            self.index = pd.RangeIndex(shape[1])
        self.role = role

    def columns(self, which: range) -> np.ndarray:
        """Some columns as they are stored, (rows, columns)."""
        span = slice(which.start, which.stop)
        if self.table is None:
            return self.values[:, span]
        positional = self.values.iloc if isinstance(self.values, pd.DataFrame) else self.values
        return positional[:, span].to_numpy()

    def numbers(self, which: range, rows: np.ndarray | None) -> np.ndarray:
        """Some columns of the rows used, NaN where missing. They may be the caller's own memory."""
        block = self.columns(which)
        block = block if rows is None else block[rows]
        if block.dtype.kind in "fiub":
            return block
        block = np.where(pd.isna(block), np.nan, block)
        for name, column in zip(self.index[which.start :], block.T, strict=False):
            if any(isinstance(value, str) for value in column):
                raise DataError(
                    f"Column {name!r} of {self.role} holds text. Convert it with pd.to_numeric, "
                    "or code it as dummies."
                )
        return block.astype(float)

    def series(self, column: int) -> pd.Series:
        if self.table is None:
            return pd.Series(self.values[:, column])
        return self.table.series(str(list(self.values.columns)[column]))


def fit_weight_columns(
    model: Model, frame: Frame, matrix: Matrix, settings: Settings
) -> Iterator[Fits]:
    design = build(model, frame, {})
    whole = fit_design(Fitted, design, settings)

    def batch(lanes: range) -> Batch:
        weights = np.ascontiguousarray(matrix.numbers(lanes, design.rows).T, float)
        if not 0 <= weights.min() <= weights.max() < np.inf:
            for name, own in zip(matrix.index[lanes.start :], weights, strict=False):
                check_weights(name, own)
            weights = np.nan_to_num(weights)
        return Batch.repeated(design.x, design.y, weights.ravel(), len(lanes))

    parts = chunks(design.layout.likelihood, range(len(matrix.index)), design.size, own=())
    options = guesser(whole, np.arange(design.size), len(matrix.index))
    for lanes, solution in solve_chunks(design.layout, settings, parts, batch, options):
        yield Fits.of(design.layout, solution, matrix.index[lanes.start : lanes.stop], design.notes)


def fit_outcome_columns(
    model: Model, frame: Frame, matrices: list[Matrix], weights: Any, settings: Settings
) -> Iterator[Fits]:
    names, count = formulas.parse(model, frame.names).outcomes, len(matrices[0].index)
    if len(matrices) != len(names) or any(len(matrix.index) != count for matrix in matrices):
        raise DataError(
            "outcomes must be a matrix, or for two outcomes a pair of equal width; the model has "
            f"{len(names)}."
        )
    levels = [
        _levels(name, matrix, margin.levels)
        for name, matrix, margin in zip(names, matrices, model.margins, strict=True)
    ]
    design = build(model, frame, read_weights(frame, weights), levels=levels)

    def batch(lanes: range) -> Batch:
        blocks = (design.kept(matrix.columns(lanes)).T.ravel() for matrix in matrices)
        codes = np.stack([own.get_indexer(next(blocks)) for own in levels])
        missing = np.array(design.layout.likelihood.levels)[:, None]
        y = np.where(codes < 0, missing, codes).astype(np.int32)
        used = design.weights
        if (unseen := (codes < 0).all(0)).any():
            used = np.tile(design.frequencies(), len(lanes)) * ~unseen
        return Batch(design.x, y, used, np.full(len(lanes), design.size))

    parts = chunks(design.layout.likelihood, range(count), design.size)
    for lanes, solution in solve_chunks(design.layout, settings, parts, batch):
        yield Fits.of(
            design.layout, solution, matrices[0].index[lanes.start : lanes.stop], design.notes
        )


def _levels(name: str, matrix: Matrix, stated: Any) -> pd.Index:
    """The levels of all of a matrix's outcomes, in order."""
    step = max(1, 1_000_000 // len(matrix.values))
    blocks = (matrix.columns(range(i, i + step)) for i in range(0, len(matrix.index), step))
    found = read_labels(
        name, pd.Series(np.concatenate([pd.unique(block.ravel("K")) for block in blocks]))
    )
    first = read_labels(name, matrix.series(0))
    if stated is None and first.kind == "ordered":
        stated = first.levels.tolist()
    return in_order(
        name, Labels(np.arange(len(found.levels)), found.levels, found.kind), stated
    ).levels
