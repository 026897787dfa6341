"""The covariance from a survey's replicate weights, which are refitted as one batch."""

from dataclasses import replace
from itertools import compress

import numpy as np

from ordjax.design import names
from ordjax.errors import listed
from ordjax.fitting.covariance import Covariance, square_factor
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import BOUNDARY, NOT_CONVERGED, Batch, Job, Solution, joined
from ordjax.fitting.survey_variance import ReplicateWeights
from ordjax.fitting.warm_start import warm_start


def replicated(
    fit: Fitted, replicates: ReplicateWeights, unseen: np.ndarray | None
) -> tuple[Covariance, np.ndarray, list[str]]:
    """The covariance, the parameters that some replicate cannot estimate, and warnings.

    A replicate that has no estimates like the fit's is taken to first order. So is one that lacks
    a level, as every one does of a continuous outcome's.
    """
    weights, count = fit.design.frequencies(), len(replicates.scale)
    steps = fit.bread.times(replicates.changes(weights, fit.row_scores()).T)
    refits = _refits(fit, replicates.factors)
    exact = np.maximum(refits.status, fit.maximum.status) <= BOUNDARY
    exact &= ~(refits.dropped & fit.kept).any(1) & (replicates.factors >= 0).all(0)
    steps[:, exact] = fit.working.from_user_units((refits.point[exact] - fit.point).T)
    factor = replicates.spread(steps.T).T
    factor = square_factor(factor) if count > len(factor) else factor

    infinite = np.isnan(refits.params) & ~refits.dropped & (refits.status < NOT_CONVERGED)[:, None]
    lost = (refits.aliased | infinite | (refits.confounded & ~fit.confounded)).any(0)
    lost &= ~np.isnan(fit.errors)
    notes = []
    if lost.any():
        # Whatever depends on these gets no error either.
        positions = np.flatnonzero(lost)
        directions = np.zeros((len(lost), len(positions)))
        directions[positions, np.arange(len(positions))] = 1e3 * fit.errors[positions]
        directions = fit.working.from_user_units(directions)
        unseen = directions if unseen is None else np.hstack([unseen, directions])
        notes.append(
            f"Some replicates cannot estimate {listed(compress(names.names(fit.layout), lost))}, "
            "whose errors are therefore NaN. Merge rare levels."
        )
    if not (exact.all() or fit.layout.many_levels):
        notes.append(
            f"{(~exact).sum():,} of {count:,} replicates were taken to first order, since they "
            "lack a level, have negative weights or have no finite maximum."
        )
    return replace(fit.bread, factor=factor, band=None, unseen=unseen), lost, notes


def _refits(fit: Fitted, factors: np.ndarray) -> Solution:
    design, count = fit.design, factors.shape[1]
    job = Job(fit.layout, fit.settings, count, design.size, varying=())
    arguments = warm_start(fit, np.arange(design.size), count)

    def refit(chunk: range) -> Solution:
        weights = factors[:, chunk].T.clip(0) * design.frequencies()
        batch = Batch.repeated(design.x, design.y, weights.ravel(), len(chunk))
        return job.solve(batch, **arguments)

    return joined(job.map(refit, range(count)))
