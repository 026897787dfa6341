"""The rows of a frame at which a fit is asked something."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.design.coding import UndefinedRowsError
from ordjax.design.design import among
from ordjax.design.frames import Frame
from ordjax.errors import listed, warn
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.response import Response
from ordjax.inference.tables import explain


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
        rows = self.index.to_flat_index().rename(self.index.name or "row").repeat(len(labels))
        each = labels[np.tile(np.arange(len(labels)), len(self.index))]
        return pd.MultiIndex.from_arrays([rows, *map(each.get_level_values, range(each.nlevels))])


def points(fit: Estimates, data: Any) -> Points:
    """The rows of `data`, by default those of the fit's frame."""
    frame = fit.design.frame if data is None and isinstance(fit, Fitted) else Frame(data)
    covariates, complete = fit.layout.read(frame, lenient=data is None)
    x: list[np.ndarray] = [np.empty(0)] * fit.likelihood.columns
    while len(complete):
        try:
            x = fit.code(covariates, len(complete))
            break
        except UndefinedRowsError as error:
            warn(f"{error} These rows are NaN: {listed(frame.index[complete[error.rows]], 10)}.")
            covariates = {name: column.take(~error.rows) for name, column in covariates.items()}
            complete = complete[~error.rows]
    return Points(Response(fit, x, len(complete)), complete, frame.index, x)
