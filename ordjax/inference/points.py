"""The rows of a frame at which a fit is asked something."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.design.coding import UndefinedRowsError
from ordjax.design.design import among
from ordjax.design.frames import Column, Frame
from ordjax.design.variables import Equation, equations_of
from ordjax.errors import ModelError, listed, warn
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.response import Response
from ordjax.inference.differences import code_terms
from ordjax.inference.tables import crossed, explain
from ordjax.inference.typical import rows_of


class Points(NamedTuple):
    """The rows that have all covariates, and at which every term is defined."""

    response: Response
    complete: np.ndarray
    """Their positions in the frame."""
    index: pd.Index
    x: list[np.ndarray]

    def among_all(self, values: np.ndarray) -> np.ndarray:
        """Values (complete rows, ...) among the frame's rows, with NaN for the others."""
        return among(values, self.complete, len(self.index))

    def explain(self, gaps: np.ndarray) -> None:
        explain(gaps, self.index[self.complete] if gaps.any() else self.index, "rows")

    def crossed(self, labels: pd.Index) -> pd.MultiIndex:
        """An index with each of the labels for each of the frame's rows."""
        return crossed(self.index.to_flat_index().rename(self.index.name or "row"), labels)


def points(
    fit: Estimates, data: Any, part: int | None = None, scale: bool = True, effects: str = "average"
) -> Points:
    """The rows of `data`, by default those of the fit's frame.

    For one `part` of a model, with or without its `scale`, only those variables are read. The
    other columns are zero.
    """
    design, layout = rows_of(fit), fit.layout
    if data is None and design is None:
        raise ModelError("This fit has no rows of its own. Give the data to predict for.")
    frame = design.frame if design is not None and data is None else Frame(data)
    code: Callable[..., list[np.ndarray]] = fit.code
    if part is not None and (len(layout.parts) > 1 or not scale) and not layout.factors:
        equations = [each for each in equations_of(layout) if each.part == layout.parts[part]]
        equations = equations if scale else equations[:1]
        names = [name for equation in equations for name in equation.variables()]
        layout = replace(layout, covariates={name: layout.covariates[name] for name in names})
        code = partial(_code_part, fit, equations)
    covariates, complete = layout.read(frame, lenient=data is None)
    x: list[np.ndarray] = [np.empty(0)] * fit.likelihood.columns
    while len(complete):
        try:
            x = code(covariates, len(complete))
            break
        except UndefinedRowsError as error:
            warn(f"{error} These rows are NaN: {listed(frame.index[complete[error.rows]], 10)}.")
            covariates = {name: column.take(~error.rows) for name, column in covariates.items()}
            complete = complete[~error.rows]
    return Points(Response(fit, x, len(complete), effects), complete, frame.index, x)


def _code_part(
    fit: Estimates, equations: list[Equation], covariates: Mapping[str, Column], rows: int
) -> list[np.ndarray]:
    x = [np.zeros(rows)] * fit.likelihood.columns
    for equation in equations:
        columns = code_terms(fit, equation, list(equation.terms), covariates, rows)
        predictor = equation.predictor
        for row in (row for term in predictor.terms for row in term.columns or ()):
            x[row] = columns[fit.layout.sources[row].name]
        if predictor.offset is not None:
            x[predictor.offset] = columns[""]
    return x
