"""Close starting values for refits under other weights, from a Taylor series about the fit."""

from typing import Any, NamedTuple, Self

import numpy as np

from ordjax.backend.rowwise import scores_along
from ordjax.core.arrays import AnyArray, matmul, namespace
from ordjax.estimation.score_statistic import derivatives_at
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import Batch, Changes, Job, Pad
from ordjax.fitting.working import Working


class OtherWeights(NamedTuple):
    """A data set's gradient and Hessian at the fit are linear in its weights, so one product gives
    them. Its third derivative is nearly the fit's own. The maximum of that cubic saves a refit two
    of four passes. All are per unit of weight, in the k parameters that the fit kept.
    """

    working: Working
    directions: AnyArray
    """(k, parameters)."""
    features: AnyArray
    """(1 + k + pairs, rows): a one, then each row's first and second derivatives."""
    pairs: AnyArray
    """(k, k): where each second derivative lies among the features."""
    information: AnyArray
    covariance: AnyArray
    third: AnyArray
    """(k, k * k): the slopes of the information."""

    def at(self, changes: Changes) -> AnyArray:
        xp, (likelihood, coordinates, point) = namespace(changes.weights), self.working
        sums = matmul(changes.weights.astype(np.float32), self.features.T).astype(float)
        sums = sums / sums[:, :1]
        gradient, hessian = sums[:, 1 : 1 + len(self.pairs)], sums[:, self.pairs]
        step = gradient @ self.covariance
        for _ in range(5):  # The chord method, which inverts no data set's own Hessian.
            slope = hessian - (step @ self.third).reshape(hessian.shape) / 2
            step = step + (gradient + (slope * step[:, None]).sum(2)) @ self.covariance
        # The series is no guide far from the fit.
        near = ((step @ self.information * step).sum(1) < 0.1) & (abs(step) < 3).all(1)
        step = xp.where(near[:, None], step, 0)
        return coordinates.restore(likelihood, point + step @ self.directions)[0]

    def padded(self, pad: Pad) -> Self:
        return self._replace(features=pad(self.features))


def warm_start(fit: Fitted, rows: np.ndarray, count: int) -> dict[str, Any]:
    """The arguments of `Job.solve` for `count` refits of some of the rows under other weights."""
    likelihood, _, point = fit.working
    size = likelihood.size
    ordinary = fit.status == "converged" and fit.settings.penalty is None
    ordinary &= not (likelihood.band or likelihood.effects or likelihood.can_have_several_maxima)
    if not ordinary or count < 8 * size or len(rows) * size**2 > 5e7:
        return fit.near
    x, y, kept = fit.working_x(), fit.design.y, np.flatnonzero(fit.kept)
    directions, (i, j) = np.eye(size)[kept], np.triu_indices(len(kept))
    first, second = scores_along(likelihood, point, directions, x[:, rows], y[:, rows])
    features = np.vstack(
        [np.ones(len(rows)), first.dense[kept], second.dense[i, kept[j]]], dtype=np.float32
    )
    pairs = np.empty((len(kept), len(kept)), np.int32)
    pairs[i, j] = pairs[j, i] = 1 + len(kept) + np.arange(len(i))
    steps = np.linalg.norm(fit.bread.factor, axis=1)[kept, None] / 10
    points = point + np.vstack([np.zeros(size), steps * directions])
    estimator = Job(fit.layout, fit.settings, len(points), fit.design.size).estimator
    estimator = estimator.for_remainder(fit.design.size, len(points))
    batch = Batch.repeated(x, y, fit.design.frequencies(), len(points))
    derivatives = derivatives_at(estimator, batch, None, points)[0].derivatives
    information = derivatives.information.dense_block[:, kept[:, None], kept] / fit.nobs
    third = (information[1:] - information[0]).reshape(len(kept), -1) / steps
    covariance = np.linalg.inv(information[0])
    guess = OtherWeights(
        fit.working, directions, features, pairs, information[0], covariance, third
    )
    return fit.near | {"start": guess}
