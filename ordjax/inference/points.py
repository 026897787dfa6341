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
from ordjax.design.variables import Equation, equations_with_bars
from ordjax.errors import ModelError, counted, listed, warn
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.hierarchy import known_groups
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
    other columns are zero. Random `effects` are as in `Response`.
    """
    design, layout = rows_of(fit), fit.layout
    if data is None and design is None:
        raise ModelError("This fit has no rows of its own. Give the data to predict for.")
    frame = design.frame if design is not None and data is None else Frame(data)
    code: Callable[..., list[np.ndarray]] = fit.code
    if part is not None and (len(layout.parts) > 1 or not scale):
        equations = [e for e in equations_with_bars(layout, part) if scale or not e.is_scale]
        names = [name for equation in equations for name in equation.variables()]
        layout = replace(layout, covariates={name: layout.covariates[name] for name in names})
        code = partial(code_equations, fit, equations)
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
    if effects == "groups" and fit.likelihood.effects:
        x, complete = _in_known_groups(fit, frame, x, complete, warns=data is not None)
    return Points(Response(fit, x, len(complete), effects), complete, frame.index, x)


def _in_known_groups(
    fit: Estimates, frame: Frame, x: list[np.ndarray], complete: np.ndarray, warns: bool
) -> tuple[list[np.ndarray], np.ndarray]:
    """Those of the rows whose groups the fit knows, with their codes in x."""
    _ = fit.posterior  # Refuses a fit that does not know its groups.
    design, effects = rows_of(fit), fit.likelihood.effects
    assert design is not None and effects is not None
    codes = known_groups(design, frame)[:, complete]
    known = (codes >= 0).all(0)
    if warns and not known.all():
        lacking = [name for name, own in zip(design.groups, codes, strict=True) if (own < 0).any()]
        warn(
            f"{counted((~known).sum(), 'row is', 'rows are')} NaN: the group of {listed(lacking)} "
            'is missing, or is not one of the fit\'s. For new groups, use effects="average". Rows: '
            f"{listed(frame.index[complete[~known]], 10)}."
        )
    x = [*x[: effects.groups.start], *codes, *x[effects.groups.stop :]]
    return [column[known] for column in x], complete[known]


def code_equations(
    fit: Estimates, equations: list[Equation], covariates: Mapping[str, Column], rows: int
) -> list[np.ndarray]:
    """The likelihood's x, with zero for the columns of any other equations."""
    x = [np.zeros(rows)] * fit.likelihood.columns
    for equation in equations:
        columns = code_terms(fit, equation, list(equation.terms), covariates, rows)
        predictor, is_bar = equation.predictor, equation.coding.side.bar is not None
        columns = {"Intercept": np.ones(rows), **columns}
        terms = (term for term in predictor.terms if (term.role == "effect") == is_bar)
        for row in (row for term in terms for row in term.columns or ()):
            # An outcome's effects may come from several bars.
            x[row] = columns.get(fit.layout.sources[row].name, x[row])
        if predictor.offset is not None and not is_bar:
            x[predictor.offset] = columns[""]
    return x
