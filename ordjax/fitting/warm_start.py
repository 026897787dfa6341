"""Close starting values for refits under other weights, from a Taylor series about the fit."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ordjax.backend.rowwise import scores_along
from ordjax.estimation.score_statistic import derivatives_at
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import Batch, Job


def warm_start(fit: Fitted, rows: np.ndarray, count: int) -> Callable[[np.ndarray], dict[str, Any]]:
    """From weights (data sets, rows) of some of the fit's rows to the arguments of `Job.solve`.

    A data set's gradient and Hessian at the fit are linear in its weights, so one product gives
    its Newton step. The third derivative, which corrects that step, is nearly the fit's own. This
    saves each of `count` refits two of four passes.
    """
    likelihood, coordinates, point = fit.working
    size = likelihood.size
    ordinary = fit.status == "converged" and fit.settings.penalty is None
    ordinary &= not (likelihood.band or likelihood.can_have_several_maxima)
    if not ordinary or count < 8 * size or len(rows) * size**2 > 5e7:
        return lambda _: fit.near
    x, y, kept = fit.working_x(), fit.design.y, np.flatnonzero(fit.kept)
    directions, (i, j) = np.eye(size)[kept], np.triu_indices(len(kept))
    first, second = scores_along(likelihood, point, directions, x[:, rows], y[:, rows])
    features = np.vstack([first.dense[kept], second.dense[i, kept[j]]]).astype(np.float32).T
    steps = np.linalg.norm(fit.bread.factor, axis=1)[kept, None] / 10
    points = point + np.vstack([np.zeros(size), steps * directions])
    estimator = Job(fit.layout, fit.settings, len(points), fit.design.size).estimator
    batch = Batch.repeated(x, y, fit.design.frequencies(), len(points))
    derivatives = derivatives_at(estimator, batch, None, points)[0].derivatives
    information = derivatives.information.dense_block[:, kept[:, None], kept] / fit.nobs
    third = (information[1:] - information[0]).reshape(len(kept), -1) / steps

    def arguments(weights: np.ndarray) -> dict[str, Any]:
        totals = np.maximum(weights.sum(1, keepdims=True), np.finfo(float).tiny)
        sums = weights.astype(np.float32) @ features / totals
        curvature = np.empty((len(weights), len(kept), len(kept)))
        curvature[:, i, j] = curvature[:, j, i] = -sums[:, len(kept) :]
        inverse = np.linalg.inv(curvature + 1e-4 * information[0])
        step = newton = inverse @ sums[:, : len(kept), None]
        for _ in range(2):
            step = newton - inverse @ (step.mT @ third).reshape(curvature.shape) @ step / 2
        # The series is no guide far from the fit.
        step *= (step.mT @ information[0] @ step < 0.1) & (abs(step) < 3).all(1, keepdims=True)
        start, _ = coordinates.restore(likelihood, point + step[..., 0] @ directions)
        return fit.near | {"start": start}

    return arguments
