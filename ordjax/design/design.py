"""A model and a frame, as the arrays that the engine fits."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.design import formulas, limits
from ordjax.design.coding import code
from ordjax.design.frames import Column, Frame, Labels, Numbers, read_labels
from ordjax.design.layout import Layout
from ordjax.design.outcomes import in_order, observed
from ordjax.design.sample import draw_sample
from ordjax.models import GlobalOdds, Model


class Design(NamedTuple):
    layout: Layout
    frame: Frame
    rows: np.ndarray | None
    """The positions in the frame of the rows used, or None for all."""
    covariates: dict[str, Column]
    x: list[np.ndarray]
    y: np.ndarray
    weights: np.ndarray | None
    notes: list[str]

    @property
    def size(self) -> int:
        return self.y.shape[1]

    def kept(self, values: Any) -> Any:
        """The used rows of something that has one entry per row of the frame."""
        return values if self.rows is None else values[self.rows]

    def among_all(self, values: np.ndarray, fill: float = np.nan) -> np.ndarray:
        """Values of the used rows, placed among all of the frame's."""
        if self.rows is None:
            return values
        every = np.full((len(self.frame), *values.shape[1:]), fill)
        every[self.rows] = values
        return every

    def frequencies(self) -> np.ndarray:
        return np.ones(self.size) if self.weights is None else self.weights


def stacked(columns: Any, rows: int) -> np.ndarray:
    """Columns as one array (columns, rows), even if there are none."""
    return np.array(columns, float).reshape(len(columns), rows)


def build(
    model: Model,
    frame: Frame,
    weights: Mapping[str, Numbers],
    required: Mapping[str, Column] | None = None,
    levels: Sequence[pd.Index] | None = None,
) -> Design:
    """`required` are further columns that a row must have.

    With the outcomes' `levels`, the frame's own outcomes are not read, and y is all missing.
    """
    required = required or {}
    parsed = formulas.parse(
        model, tuple(name for name in frame.names if name not in {**weights, **required})
    )
    labels = {
        name: in_order(name, read_labels(name, frame.series(name)), margin.levels)
        for name, margin in zip(parsed.outcomes, model.margins, strict=True)
        if levels is None
    }
    sample = draw_sample(frame, formulas.variables(parsed.sides, frame), labels, weights, required)
    every = (
        sample.outcomes
        if levels is None
        else [Labels(np.arange(len(own)), own, "ordered") for own in levels]
    )
    found, level_notes = zip(*map(observed, parsed.outcomes, every), strict=True)
    counts = [int(outcome.used.sum()) for outcome in found]
    for margin, outcome, count in zip(model.margins, found, counts, strict=True):
        if margin.nominal:
            limits.check_nominal(outcome.name, count)
    if isinstance(model, GlobalOdds):
        limits.check_pair(
            parsed.outcomes,
            counts,
            model.association.baseline == "free" or bool(model.association.nominal),
        )

    codings, coded = zip(
        *(code(side, sample.covariates, sample.size) for side in parsed.sides), strict=True
    )
    layout = Layout(
        model, found, {name: column.take([]) for name, column in sample.covariates.items()}, codings
    )
    layout.check_size(sample.size)
    notes = [*parsed.notes, *sample.notes, *(note for own in level_notes for note in own)]
    empty = [
        formulas.label(term) for c in codings for term in c.side.terms if not c.columns.get(term)
    ]
    notes += [
        f"{name!r} is constant in the rows used and was dropped." for name in dict.fromkeys(empty)
    ]
    y = np.broadcast_to(np.array(counts, np.int32)[:, None], (len(counts), sample.size))
    if levels is None:
        y = np.stack(
            [outcome.codes(own) for outcome, own in zip(found, sample.outcomes, strict=True)]
        )
    return Design(
        layout,
        frame,
        sample.rows,
        sample.covariates,
        layout.arrange(coded),
        y,
        sample.weights,
        notes,
    )
