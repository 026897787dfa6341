"""A model and a frame, as the arrays that the engine fits."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.design import formulas, limits
from ordjax.design.coding import Coding, code
from ordjax.design.complete_cases import complete_cases
from ordjax.design.frames import Column, Frame, Labels, Numbers
from ordjax.design.layout import Layout
from ordjax.design.outcomes import Outcome, observed, read_outcome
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

    def column(self, name: str) -> Any:
        """The used rows of one of the frame's columns, as the frame holds them."""
        return self.kept(self.frame.series(name).array)

    def among_all(self, values: np.ndarray, fill: float = np.nan) -> np.ndarray:
        """Values of the used rows, placed among all of the frame's."""
        if self.rows is None:
            return values
        every = np.full((len(self.frame), *values.shape[1:]), fill, float)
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
    unused = tuple(name for name in frame.names if name not in weights and name not in required)
    parsed = formulas.parse(model, unused)
    labels = {}
    if levels is None:
        for name, margin in zip(parsed.outcomes, model.margins, strict=True):
            labels[name] = read_outcome(frame, name, margin.levels)
    sample = complete_cases(
        frame, formulas.variables(parsed.sides, frame), labels, weights, required
    )
    values = sample.outcomes
    if levels is not None:
        values = [Labels(np.arange(len(own)), own, "ordered") for own in levels]
    outcomes, level_notes = zip(*map(observed, parsed.outcomes, values), strict=True)
    _check_levels(model, outcomes)

    sides = [code(side, sample.covariates, sample.size) for side in parsed.sides]
    codings, coded = zip(*sides, strict=True)
    emptied = {name: column.take([]) for name, column in sample.covariates.items()}
    layout = Layout(model, outcomes, emptied, codings)
    layout.check_size(sample.size)

    x = layout.arrange(coded)
    if levels is None:
        y = np.stack([outcome.codes(own) for outcome, own in zip(outcomes, values, strict=True)])
    else:
        missing = np.array([[outcome.used.sum()] for outcome in outcomes], np.int32)
        y = np.broadcast_to(missing, (len(outcomes), sample.size))
    notes = [*parsed.notes, *sample.notes, *chain(*level_notes), *_constant_notes(codings)]
    return Design(layout, frame, sample.rows, sample.covariates, x, y, sample.weights, notes)


def _check_levels(model: Model, outcomes: Sequence[Outcome]) -> None:
    counts = [int(outcome.used.sum()) for outcome in outcomes]
    for margin, outcome, count in zip(model.margins, outcomes, counts, strict=True):
        if margin.nominal:
            limits.check_nominal(outcome.name, count)
    if isinstance(model, GlobalOdds):
        per_pair = model.association.baseline == "free" or bool(model.association.nominal)
        limits.check_pair([outcome.name for outcome in outcomes], counts, per_pair)


def _constant_notes(codings: Sequence[Coding]) -> list[str]:
    empty = [term for c in codings for term in c.side.terms if not c.columns.get(term)]
    names = dict.fromkeys(map(formulas.label, empty))
    return [f"{name!r} is constant in the rows used and was dropped." for name in names]
