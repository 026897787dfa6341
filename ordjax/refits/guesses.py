"""Close guesses of refits under other weights, from a Taylor series about the fit."""

from collections.abc import Callable

import numpy as np

from ordjax.backend.batch import Batch
from ordjax.backend.plan import plan_for
from ordjax.backend.rowwise import scores_along
from ordjax.estimation.score_statistic import derivatives_at
from ordjax.estimation.solution import Overrides
from ordjax.fitting.fitted import Fitted


def near(fit: Fitted) -> Overrides:
    return Overrides(fit.point[None] if fit.status == "converged" else None, ~fit.shown[None])


def guesser(fit: Fitted, rows: np.ndarray, lanes: int) -> Callable[[Batch], Overrides]:
    """Overrides for batches of some of the fit's rows, which saves each refit two of four passes.

    A lane's gradient and Hessian at the fit are linear in its weights, so one product gives its
    Newton step. The third derivative, which corrects that step, is nearly the fit's own.
    """
    likelihood, point, size = fit.likelihood, fit.standard.params, fit.likelihood.size
    ordinary = fit.status == "converged" and fit.settings.penalty is None
    ordinary &= not (likelihood.band or likelihood.can_have_several_maxima)
    if not ordinary or lanes < 8 * size or len(rows) * size**2 > 5e7:
        return lambda _: near(fit)
    (x, y, weights), shown = fit.rows(), np.flatnonzero(fit.shown)
    directions, (i, j) = np.eye(size)[shown], np.triu_indices(len(shown))
    first, second = scores_along(likelihood, point, directions, x[:, rows], y[:, rows])
    features = np.vstack([first.dense[shown], second.dense[i, shown[j]]]).astype(np.float32).T
    steps = np.linalg.norm(fit.standard.cov_factor, axis=1)[shown, None] / 10
    points = point + np.vstack([np.zeros(size), steps * directions])
    estimator = fit.settings.estimator(
        fit.layout, plan_for(likelihood, fit.design.size, len(points))
    )
    found = derivatives_at(estimator, Batch.repeated(x, y, weights, len(points)), None, points)[
        0
    ].derivatives
    information = found.information.dense_block[:, shown[:, None], shown] / fit.nobs
    third = (information[1:] - information[0]).reshape(len(shown), -1) / steps

    def options(batch: Batch) -> Overrides:
        assert batch.weights is not None
        own = batch.weights.reshape(len(batch), -1)
        totals = np.maximum(own.sum(1, keepdims=True), np.finfo(float).tiny)
        sums = own.astype(np.float32) @ features / totals
        curvature = np.empty((len(batch), len(shown), len(shown)))
        curvature[:, i, j] = curvature[:, j, i] = -sums[:, len(shown) :]
        inverse = np.linalg.inv(curvature + 1e-4 * information[0])
        step = newton = inverse @ sums[:, : len(shown), None]
        for _ in range(2):
            step = newton - inverse @ (step.mT @ third).reshape(curvature.shape) @ step / 2
        # The series is no guide far from the fit.
        step *= (step.mT @ information[0] @ step < 0.1) & (abs(step) < 3).all(1, keepdims=True)
        guess, _ = fit.standard.coordinates.restore(likelihood, point + step[..., 0] @ directions)
        return near(fit)._replace(guess=guess)

    return options
