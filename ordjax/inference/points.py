"""The rows of a frame at which a fit is asked something."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.design.design import among
from ordjax.design.frames import Frame
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.response import Response
from ordjax.inference.tables import explain


class Points(NamedTuple):
    """The rows that have all covariates."""

    response: Response
    complete: np.ndarray
    """Their positions in the frame."""
    index: pd.Index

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
    if len(complete):
        x = fit.code(covariates, len(complete))
    return Points(Response(fit, x, len(complete)), complete, frame.index)
