"""The calibration slope: the factor on a model's predictor that fits the outcomes best."""

from collections.abc import Callable

import numpy as np

from ordjax.core.families import CumulativeFamily
from ordjax.fitting.jobs import NOT_CONVERGED, Batch, Job
from ordjax.fitting.settings import Settings

_MOST_CUTS = 9


def common_slopes(
    link: str,
    linear: np.ndarray,
    ranks: np.ndarray,
    weights: np.ndarray | None,
    intercepts: np.ndarray | None = None,
) -> np.ndarray:
    """b in P(Y > k) = G(a_k + b linear), for each model's linear predictor (models, rows).

    The weights are (rows,) or (models, rows), and the models' own `intercepts` are a start.
    """
    start = None if intercepts is None else np.column_stack([intercepts, np.ones(len(linear))])
    weights = None if weights is None else weights.ravel()
    return _last(link, Batch.repeated([linear.ravel()], ranks[None], weights, len(linear)), start)


def slopes_by_cut(
    link: str, arguments: Callable[[np.ndarray], np.ndarray], y: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """b in the binary regressions P(Y > k) = G(a_k + b argument_k), fitted together.

    This is for a predictor that varies over the cuts. `arguments` gives it (models, cuts, rows) at
    some cuts: those that divide the rows, or the deciles if they are many.
    """
    cuts = np.unique(y)[:-1]
    if len(cuts) > _MOST_CUTS:
        deciles = np.arange(1, _MOST_CUTS + 1) / (_MOST_CUTS + 1)
        mass = np.atleast_2d(weights).sum(0) * (y < y.max())
        cuts = np.unique(np.quantile(y, deciles, method="inverted_cdf", weights=mass))
    values = arguments(cuts)
    weights = np.isfinite(values) * weights[..., None, :]
    x = [
        *np.eye(len(cuts))[1:].repeat(len(y), 1),
        np.nan_to_num(values, posinf=0, neginf=0).ravel(),
    ]
    above = (y > cuts[:, None]).astype(np.int32).reshape(1, -1)
    batch = Batch.repeated(x, above, weights.ravel(), len(values)).with_even_columns()
    return _last(link, batch, None)


def _last(link: str, batch: Batch, start: np.ndarray | None) -> np.ndarray:
    """The last column's slope, or NaN where it is constant or separates the outcomes."""
    likelihood, _ = CumulativeFamily(int(batch.y.max()) + 1, link=link).bind(len(batch.x))
    job = Job(likelihood, Settings(), len(batch), batch.y.shape[1])
    fits = job.solve(batch, start=start, local=True)
    return np.where(fits.status < NOT_CONVERGED, fits.params[:, -1], np.nan)
