"""Predicted probabilities for the rows of a frame."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from ordjax.core import validity
from ordjax.core.likelihood import Likelihood
from ordjax.design.frames import Frame
from ordjax.design.names import cell_names
from ordjax.engine.kernel import jit
from ordjax.engine.rowwise import each_block, map_rows
from ordjax.errors import ModelError, listed, warn
from ordjax.fitting.fitted import Fitted

_NEGATIVE = -1e-10
"""Above this, a negative slack is a zero on the boundary, rounded."""

_probabilities, _slack = jit(Likelihood.probabilities), jit(validity.slack)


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
    x = (
        fit.layout.code(covariates, len(complete))
        if len(complete)
        else [np.empty(0)] * fit.likelihood.columns
    )
    return Points(fit.standardised(x, len(complete)), complete, frame.index)


def raw_probabilities(fit: Fitted, x: np.ndarray) -> np.ndarray:
    """The probabilities (cells, rows) at standard x, negative ones included."""
    cells = int(np.prod(fit.likelihood.levels))
    return map_rows(_probabilities, (fit.likelihood, fit.standard.params), x, per_row=cells)


def invalid_rows(fit: Fitted, x: np.ndarray) -> np.ndarray:
    """Which rows of standard x have a negative probability, found without computing them all."""
    if not fit.likelihood.can_be_invalid:
        return np.zeros(x.shape[1], bool)
    return map_rows(_slack, (fit.likelihood, fit.standard.params), x).min(0) < _NEGATIVE


def cell_probabilities(fit: Fitted, x: np.ndarray) -> np.ndarray:
    """The probabilities (rows, cells) at standard x, NaN in rows where one would be negative."""
    found = raw_probabilities(fit, x)
    found[:, invalid_rows(fit, x)] = np.nan
    return np.maximum(found, 0, out=found).T


def with_errors(
    fit: Fitted,
    function: Callable[..., Any],
    outputs: int,
    *arrays: np.ndarray,
    shared: tuple[Any, ...] = (),
) -> tuple[np.ndarray, np.ndarray]:
    """Values (rows, outputs) of `function(likelihood, params, *shared, x, ...)`, and their standard
    errors.
    """
    size = outputs * fit.likelihood.size
    if size > 4_000_000:
        raise ModelError(
            f"Intervals for all {outputs:,} levels at once are too many. Use exceedance, "
            "quantiles or mean."
        )
    blocks = each_block(
        _differentiated(function),
        (fit.likelihood, fit.standard.params, shared),
        *arrays,
        per_row=size,
    )
    parts = [
        (values[:count], fit.covariance.errors(gradients[:count]))
        for count, (gradients, values) in blocks
    ]
    values, errors = map(np.concatenate, zip(*parts, strict=True))
    return values, errors * (np.nan if fit.status == "not converged" else 1)


@cache
def _differentiated(function: Callable[..., Any]) -> Any:
    def rows(likelihood: Likelihood, params: Any, shared: tuple[Any, ...], *arrays: Any) -> Any:
        def one(params: Any, *row: Any) -> tuple[Any, Any]:
            values = function(likelihood, params, *shared, *(entry[..., None] for entry in row))[
                :, 0
            ]
            return values, values

        return jax.vmap(partial(jax.jacrev(one, has_aux=True), params), -1)(*arrays)

    return jit(rows)


def warn_of_invalid(at: Points, invalid: np.ndarray) -> None:
    if invalid.any():
        warn(
            f"{invalid.sum():,} rows are NaN: at their covariates, the model's trend, nominal or "
            "association terms would give a negative probability. The rows are "
            f"{listed(at.index[at.complete[invalid]], 10)}."
        )


def predict(fit: Fitted, data: Any = None) -> pd.DataFrame:
    """The probability of each level, or of each cell, for each row of `data` (by default the
    fit's).

    A row is NaN if it lacks a covariate, or lies where the model is not valid.
    """
    at = points(fit, data)
    found = cell_probabilities(fit, at.x)
    warn_of_invalid(at, np.isnan(found[:, 0]))
    return pd.DataFrame(at.spread(found), at.index, cell_names(fit.layout), copy=False)
