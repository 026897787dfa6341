"""Predicted probabilities for the rows of a frame."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.backend.rowwise import in_blocks, least_slack
from ordjax.design.frames import Frame
from ordjax.design.names import cell_names
from ordjax.design.row_dependent import recode
from ordjax.errors import ModelError, checks_keywords, listed, warn
from ordjax.fitting.fitted import Fitted
from ordjax.inference.events import Cells

_NEGATIVE = -1e-10
"""Above this, a negative slack is a zero on the boundary, rounded."""


class Points(NamedTuple):
    """The rows of a frame that have all covariates, in standard coordinates."""

    x: np.ndarray
    complete: np.ndarray
    index: pd.Index

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Values (complete rows, ...) among the frame's rows, with NaN for the others."""
        if len(self.complete) == len(self.index):
            return values
        every = np.full((len(self.index), *values.shape[1:]), np.nan)
        every[self.complete] = values
        return every

    def crossed(self, labels: pd.Index) -> pd.MultiIndex:
        """An index with each of the labels for each of the frame's rows."""
        rows = self.index.to_flat_index().rename(self.index.name or "row").repeat(len(labels))
        each = labels[np.tile(np.arange(len(labels)), len(self.index))]
        return pd.MultiIndex.from_arrays([rows, *map(each.get_level_values, range(each.nlevels))])


def points(fit: Fitted, data: Any) -> Points:
    frame = fit.design.frame if data is None else Frame(data)
    covariates, complete = fit.layout.read(frame, lenient=data is None)
    x: list[np.ndarray] = [np.empty(0)] * fit.likelihood.columns
    if len(complete):
        x = recode(fit.design, covariates, len(complete))
    return Points(fit.standardised(x, len(complete)), complete, frame.index)


def raw_probabilities(fit: Fitted, x: np.ndarray) -> np.ndarray:
    """The probabilities (cells, rows) at standard x, negative ones included."""
    cells, found = Cells(fit.likelihood), np.empty((x.shape[1], fit.likelihood.cells))

    def fill(x: np.ndarray, own: np.ndarray) -> None:
        own[...] = cells.derivatives(cells.slots(fit.standard.params, x), 0)[0]

    list(in_blocks(fill, x, found.T, per_row=4 * len(cells)))
    return found.T


def invalid_rows(fit: Fitted, x: np.ndarray) -> np.ndarray:
    """Which rows of standard x have a negative probability, found without computing them all."""
    if not fit.likelihood.can_be_invalid:
        return np.zeros(x.shape[1], bool)
    return least_slack(fit.likelihood, fit.standard.params, x) < _NEGATIVE


def cell_probabilities(fit: Fitted, x: np.ndarray) -> np.ndarray:
    """The probabilities (rows, cells) at standard x, NaN in rows where one would be negative."""
    found = raw_probabilities(fit, x)
    found[:, invalid_rows(fit, x)] = np.nan
    return np.maximum(found, 0, out=found).T


def with_errors(
    fit: Fitted, function: Callable[..., Any], outputs: int, *arrays: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Values (rows, outputs) and their standard errors.

    `function` gives the values of a block of the arrays, and their gradients.
    """
    size = outputs * fit.likelihood.size
    if size > 4_000_000:
        raise ModelError(
            f"Intervals for all {outputs:,} levels at once are too many. Use exceedance, "
            "quantiles or mean."
        )

    def block(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = function(*arrays)
        return values, fit.covariance.errors(gradients)

    blocks = in_blocks(block, *arrays, per_row=size + 4 * fit.likelihood.cells)
    values, errors = map(np.concatenate, zip(*blocks, strict=True))
    return values, errors * (np.nan if fit.status == "not converged" else 1)


def warn_of_invalid(at: Points, invalid: np.ndarray) -> None:
    if invalid.any():
        warn(
            f"{invalid.sum():,} rows are NaN: at their covariates, the model's trend, nominal or "
            "association terms would give a negative probability. The rows are "
            f"{listed(at.index[at.complete[invalid]], 10)}."
        )


@checks_keywords
def predict(fit: Fitted, data: Any = None) -> pd.DataFrame:
    """The probability of each level or cell, for each row of `data` (by default the fit's).

    A row is NaN if it lacks a covariate, or lies where the model is not valid.
    """
    at = points(fit, data)
    found = cell_probabilities(fit, at.x)
    warn_of_invalid(at, np.isnan(found[:, 0]))
    return pd.DataFrame(at.spread(found), at.index, cell_names(fit.layout), copy=False)
