"""Path following, for a maximum that lies at infinity or on the boundary of the valid region.

At strength t and total weight W, the parameters b maximise

    loglik(b) + t W sum(log p(cell | guarded row)) - RIDGE t W |b|^2 / 2.

The ridge keeps the maximum finite and smooth. The sum, over every cell of the guarded rows, is a
barrier that keeps their probabilities positive. It joins the data as rows of weight t W, so the
ordinary solver serves. Each stage lowers t, and starts where the path is heading.
"""

from typing import NamedTuple

import numpy as np

from ordjax.backend.backends import evaluate_at, prepare
from ordjax.backend.batch import Batch, select, with_replaced
from ordjax.backend.problem import Problem, SolveResult
from ordjax.backend.rowwise import row_slack
from ordjax.core.likelihood import Likelihood, every_cell
from ordjax.core.newton import Status
from ordjax.core.rows import Rows
from ordjax.estimation import tolerances
from ordjax.estimation.multistart import Starts, best_of, search, unit_weight
from ordjax.estimation.solution import Estimator


class Maximum(NamedTuple):
    """The best point of each data set."""

    result: SolveResult
    """Its objective is free of any ridge and barrier, but its covariance is not."""
    plain: SolveResult
    """The same point as the data alone see it."""
    earlier_cov_factor: np.ndarray
    """That of the path's last stage but one."""
    constrained: np.ndarray
    diverges: np.ndarray
    """Is there no finite maximum beyond the constraint, as when a group lacks a middle level?"""

    @classmethod
    def without_path(cls, result: SolveResult) -> Maximum:
        never = np.zeros((2, len(result.slack)), bool)
        return cls(result, result, result.endpoint.cov_factor, *never)


def with_ridge(problems: Problem, strength: float) -> Problem:
    criterion = problems.criterion
    ridge = tolerances.RIDGE * strength * np.eye(criterion.linear_term.shape[1])
    penalty = criterion.penalty + criterion.weight[:, None, None] * ridge
    return problems._replace(criterion=criterion._replace(penalty=penalty))


def follow_path(
    estimator: Estimator, rows: Rows, problems: Problem, starts: Starts, guarded: np.ndarray
) -> Maximum:
    """The end of each data set's best path. `guarded` (data sets, rows) may mark no row at all."""
    weight, unit, strengths = problems.criterion.weight, unit_weight(rows), tolerances.STRENGTHS
    limit = tolerances.BARRIER_STEPS if guarded.any() else tolerances.MAX_STEPS
    if guarded.any() and estimator.likelihood.association is not None:
        strengths = strengths[1:]  # This region is not convex, and a strong barrier hides maxima.
    barrier = _every_cell(estimator.likelihood, rows, guarded)
    x, y = np.concatenate([rows.x, barrier.x], 2), np.concatenate([rows.y, barrier.y], 2)
    datasets, per_start = starts.datasets, starts.problems(problems)
    path: list[SolveResult] = []
    for stage, strength in enumerate(strengths):
        if stage:
            guess = latest = path[-1].endpoint.params
            if stage > 1:  # Near a boundary, the path is a straight line in the strength.
                before, last = strengths[stage - 2 : stage]
                slope = (latest - path[-2].endpoint.params) / (last - before)
                guess = latest + slope * (strength - last)
            per_start = per_start._replace(start=latest, guess=guess)
        weights = np.concatenate([rows.weights, strength * weight[:, None] * barrier.weights], 1)
        backend = prepare(Batch.of(Rows(x, y, weights)), None, estimator.plan)
        ridged, is_last = with_ridge(per_start, strength), strength == strengths[-1]
        kept, result = search(backend, datasets, ridged, unit, limit, measure=is_last)
        datasets, per_start, path = select((datasets, per_start, path), kept)
        path.append(result)
    path = select(path, best_of(datasets, result.endpoint, weight))

    backend, datasets = prepare(Batch.of(rows), None, estimator.plan), np.arange(len(weight))
    earlier, plain = (
        evaluate_at(backend, datasets, problems, end.endpoint.params) for end in path[-2:]
    )
    change = abs(plain.endpoint.objective - earlier.endpoint.objective) / weight
    stalled = guarded.any() & (path[-1].endpoint.status == Status.UNFINISHED)
    arrived = np.where(stalled, Status.FLAT, Status.CONVERGED)
    endpoint = path[-1].endpoint._replace(
        objective=plain.endpoint.objective,
        status=np.where(change < tolerances.PATH_TOLERANCE, arrived, Status.UNFINISHED),
        iterations=sum(end.endpoint.iterations for end in path),
    )
    result = path[-1]._replace(endpoint=endpoint)
    return Maximum.without_path(result)._replace(
        plain=plain, earlier_cov_factor=path[-2].endpoint.cov_factor, constrained=guarded.any(1)
    )


def constrain(
    estimator: Estimator,
    rows: Rows,
    problems: Problem,
    starts: Starts,
    invalid_params: np.ndarray,
    guarded: np.ndarray,
) -> Maximum:
    """The maximum at which no row has a negative probability.

    Besides those already `guarded`, the rows of least slack at the invalid parameters get a
    barrier. Their number doubles until the maximum is valid in all rows.
    """
    likelihood, used = estimator.likelihood, rows.used(estimator.likelihood)
    added = np.maximum(guarded.sum(1), max(1, tolerances.BARRIER_ROWS // likelihood.cells))
    slack = np.where(used & ~guarded, 0, np.inf)
    for i in np.flatnonzero(used.sum(1) > added).tolist():
        level_maps = select(problems.level_maps, i)
        slack[i] += np.nan_to_num(row_slack(likelihood, invalid_params[i], rows.x[i], level_maps))
    guarded = guarded | used & (slack.argsort(1, kind="stable").argsort(1) < added[:, None])
    maximum = follow_path(estimator, rows, problems, starts, guarded)
    again = np.flatnonzero(maximum.result.invalid.any(1) & (guarded != used).any(1))
    if not len(again):
        return maximum
    rows, problems, result = select((rows, problems, maximum.result), again)
    params, starts = result.endpoint.params, starts.of(again)
    valid = constrain(estimator, rows, problems, starts, params, guarded[again])
    return with_replaced(maximum, again, valid)


def _every_cell(likelihood: Likelihood, rows: Rows, guarded: np.ndarray) -> Rows:
    """A row of unit weight for each cell of each guarded row."""
    # Where both outcomes' cuts cross, every cell can pass for positive. So the first outcome's
    # levels are added too, as rows whose second outcome is missing.
    first, *others = likelihood.levels
    cells = every_cell((first, *(levels + 1 for levels in others)))
    chosen = np.argsort(~guarded, axis=1, kind="stable")[:, : guarded.sum(1).max()]
    x = np.take_along_axis(rows.x, chosen[:, None], 2)
    if likelihood.effects:  # They move all of a row's cuts alike, so the barrier needs none.
        x[:, likelihood.effects.columns] = 0
    return Rows(
        x.repeat(cells.shape[1], 2),
        np.tile(cells, (len(guarded), 1, chosen.shape[1])),
        np.take_along_axis(guarded, chosen, 1).repeat(cells.shape[1], 1),
    )
