"""Functions of the `detailed` fits of many data sets, with their errors by the delta method."""

from typing import Any

import jax
import numpy as np

from ordjax.backend import resources
from ordjax.backend.compiling import jit
from ordjax.core.likelihood import Likelihood, level_map
from ordjax.fitting.jobs import Solution, joined, select
from ordjax.fitting.response import NEGATIVE


def standard_errors(fits: Solution, gradients: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """(data sets, outputs), from gradients (..., outputs, positions) in some parameters.

    They are NaN where a parameter that an output needs has no error.
    """
    unknown = (np.isnan(fits.se[:, None, positions]) & (gradients != 0)).any(2)
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(gradients @ np.nan_to_num(fits.cov_factor[:, positions]), axis=2)
    return np.where(unknown, np.nan, errors)


def linear_functions(
    fits: Solution, weights: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The values and errors (data sets, outputs) of combinations (outputs, positions)."""
    errors = standard_errors(fits, weights, positions)
    return np.where(np.isnan(errors), np.nan, fits.point[:, positions] @ weights.T), errors


def probabilities_of_each(
    likelihood: Likelihood, fits: Solution, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities and errors (data sets, rows * cells) at x (columns, rows)."""
    assert likelihood.effects is None
    arrays = np.nan_to_num(fits.params), *map(level_map, likelihood.by_outcome(fits.present))
    count, outputs = len(fits.status), x.shape[1] * likelihood.cells
    step, parts = max(1, min(504, 4_000_000 // (outputs * likelihood.size))), []
    # An absent level's parameters are not needed, but a lost column's are.
    known = fits._replace(se=np.where(fits.dropped & ~fits.aliased, 0, fits.se))
    for first in range(0, count, step):
        block = np.arange(first, first + step) % count  # All blocks have one shape.
        with resources.locally():
            values, gradients = map(
                np.asarray, _linearised(likelihood, x, *(a[block] for a in arrays))
            )
        se = standard_errors(select(known, block), gradients, np.arange(likelihood.size))
        negative = values.reshape(step, -1, likelihood.cells) < NEGATIVE
        invalid = negative.any(2).repeat(likelihood.cells, 1)
        parts.append((np.where(invalid | np.isnan(se), np.nan, values), se))
    return select(joined(parts), slice(count))


@jit
def _linearised(likelihood: Likelihood, x: Any, params: Any, *level_maps: Any) -> tuple[Any, Any]:
    def flat(params: Any, *level_maps: Any) -> tuple[Any, Any]:
        return (likelihood.probabilities(params, x, level_maps).T.ravel(),) * 2

    gradients, values = jax.vmap(jax.jacfwd(flat, has_aux=True))(params, *level_maps)
    return values, gradients
