"""The rows of a frame that a fit uses."""

from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np

from ordjax.design import limits
from ordjax.design.frames import Column, Frame, Labels, Numbers
from ordjax.design.text import check_not_numbers, check_spelling
from ordjax.errors import NothingToFitError, UnusableRowsError, counted, listed


class CompleteCases(NamedTuple):
    """The columns of the usable rows."""

    covariates: dict[str, Column]
    outcomes: list[Labels]
    weights: np.ndarray | None
    rows: np.ndarray | None
    """Their positions in the frame, or None for all."""
    size: int
    notes: list[str]


def complete_cases(
    frame: Frame,
    variables: Mapping[str, bool],
    outcomes: Mapping[str, Labels],
    weights: Mapping[str, Numbers],
    required: Mapping[str, Column],
) -> CompleteCases:
    """Keep the rows that have weight, an outcome, every covariate and the `required` columns."""
    covariates = {name: frame.covariate(name) for name in variables}
    gaps = _gaps(outcomes, {**required, **covariates, **weights})
    dropped = np.any([*gaps.values()], axis=0)
    notes = []
    if dropped.any():
        counts = ", ".join(f"{name}: {rows.sum():,}" for name, rows in gaps.items() if rows.any())
        were = "were" if dropped.sum() > 1 else "was"
        share = f"{dropped.sum():,} of {counted(len(frame))} {were}"
        notes.append(f"{share} dropped for missing values ({counts}).")
    weight = next((column.values for column in weights.values()), None)
    if weight is not None and (weightless := (weight == 0) & ~dropped).any():
        which = counted(
            weightless.sum(), "row has zero weight and was", "rows have zero weight and were"
        )
        notes.append(f"{which} left out.")
        dropped = dropped | weightless
    rows = np.flatnonzero(~dropped) if dropped.any() else None
    count = len(frame) if rows is None else len(rows)
    if count == 0:
        raise NothingToFitError(" ".join(["There are no rows to fit.", *notes]))

    kept = slice(None) if rows is None else rows
    for name, column in covariates.items():
        column = covariates[name] = column.take(kept)
        if isinstance(column, Labels):
            covariates[name] = _factor(name, column, variables[name], notes)
        elif name in gaps:
            check_finite(name, column.values, rows)
    for name, column in (covariates | dict(outcomes)).items():
        if isinstance(column, Labels) and column.respelt:
            notes.append(
                f"Labels of {name!r} that differ only in their Unicode form are one level."
            )
    labels = [labels.take(kept) for labels in outcomes.values()]
    for name, outcome in zip(outcomes, labels, strict=True):
        if len(labels) > 1 and (partial := outcome.missing()) is not None:
            one = f"row lacks {name!r} and contributes only its other outcome."
            several = f"rows lack {name!r} and contribute only their other outcome."
            notes.append(counted(partial.sum(), one, several))
    return CompleteCases(
        covariates, labels, None if weight is None else weight[kept], rows, count, notes
    )


def _gaps(outcomes: Mapping[str, Labels], columns: Mapping[str, Column]) -> dict[str, np.ndarray]:
    """The missing rows of each column that is not all finite. The outcomes count as one column."""
    gaps = {name: column.missing() for name, column in columns.items()}
    absent = [rows for labels in outcomes.values() if (rows := labels.missing()) is not None]
    if outcomes and len(absent) == len(outcomes):
        gaps = {" and ".join(outcomes): reduce(np.logical_and, absent), **gaps}
    return {name: rows for name, rows in gaps.items() if rows is not None}


def check_finite(name: str, values: np.ndarray, rows: np.ndarray | None = None) -> None:
    """`rows` are the values' positions in a frame, or None for all."""
    if (infinite := np.isinf(values)).any():
        error = UnusableRowsError(
            f"Column {name!r} is infinite in {counted(infinite.sum())}. Correct them, or make "
            "them missing to leave them out."
        )
        raise error.at(infinite, rows)


def _factor(name: str, labels: Labels, declared: bool, notes: list[str]) -> Labels:
    if not declared:
        check_not_numbers(name, labels)
    used = labels.used()
    if labels.kind != "text" and not used.all():
        notes.append(
            f"Levels of {name!r} that no row has were dropped: {listed(labels.levels[~used])}."
        )
    labels = labels.recoded(labels.levels[used])
    limits.check_factor(name, len(labels.levels), len(labels.codes))
    check_spelling(name, labels)
    return labels
