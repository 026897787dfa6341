"""The slower estimator, for the data sets that plain Newton's method does not settle."""

import numpy as np

from ordjax.backend.backends import Backend, evaluate_at, prepare, prepare_bias_reducing
from ordjax.backend.batch import Batch, select, with_replaced
from ordjax.backend.problem import Problem, SolveResult
from ordjax.core import coordinates as standardise
from ordjax.core.likelihood import Likelihood
from ordjax.core.links import LINKS
from ordjax.core.newton import Status
from ordjax.core.rows import Rows
from ordjax.estimation import tolerances
from ordjax.estimation.classification import classify, has_extreme_scale, has_kink, total_variance
from ordjax.estimation.continuation import Maximum, constrain, follow_path, with_ridge
from ordjax.estimation.identification import ObservedLevels
from ordjax.estimation.multistart import Starts, best_of, search, starting_points, unit_weight
from ordjax.estimation.objective import first_steps, make_problems
from ordjax.estimation.solution import Estimator, Quadratic, Solution
from ordjax.estimation.whitening import whiten


def solve_carefully(
    estimator: Estimator, rows: Rows, observed: ObservedLevels, penalty: Quadratic | None
) -> Solution:
    """Fit each data set in its own coordinates, from several starts, within the constraint."""
    likelihood = estimator.likelihood
    # A penalty, and the bias that Firth's method removes, belong to the user's own parameters.
    white = whiten(estimator, rows, observed.free, linear=penalty is not None or estimator.firth)
    observed = observed._replace(free=observed.free & ~white.aliased)
    rows = rows._replace(x=white.coordinates.apply(rows.x) * (rows.weights[:, None] > 0))
    means = (rows.x @ rows.weights[..., None])[..., 0] / rows.weights.sum(1)[:, None]
    start = standardise.start(likelihood, observed.counts, np.nan_to_num(means))
    problems = make_problems(
        likelihood, observed, white.coordinates, start, abs(rows.x).max(2), penalty
    )
    backend = prepare(Batch.of(rows), None, estimator.plan)
    problems = first_steps(likelihood, backend, problems)
    if estimator.firth:
        maximum = Maximum.without_path(_reduce_bias(estimator, rows, backend, problems))
    else:
        starts = starting_points(estimator, rows, backend, problems, white.distance)
        maximum = _maximise(estimator, rows, backend, problems, starts)
        maximum = _at_scale_limit(likelihood, backend, problems, maximum)
    return classify(likelihood, white, observed, problems, maximum)


def _maximise(
    estimator: Estimator, rows: Rows, backend: Backend, problems: Problem, starts: Starts
) -> Maximum:
    """Newton's method from the starts. Where its best point will not do, the path from the same.

    A search that is unfinished, or has stalled at a kink or with no flat direction, takes the path
    without a barrier, unless that ends lower. An invalid maximum takes it with one.
    """
    result = _ordinary_maximum(estimator, rows, backend, problems, starts)
    maximum, endpoint = Maximum.without_path(result), result.endpoint
    unguarded = np.zeros(rows.weights.shape, bool)
    estimator = estimator.for_remainder(*unguarded.shape[::-1])

    is_flat = total_variance(problems, result) > 1 / tolerances.FLAT
    stuck = (endpoint.status == Status.FLAT) & (has_kink(problems, result) | ~is_flat)
    # With random effects, such a search has outgrown its integration, which no path mends.
    stuck |= (endpoint.status == Status.UNFINISHED) & (estimator.likelihood.effects is None)
    if len(lost := np.flatnonzero(stuck & ~(result.invalid.any(1) & estimator.constrain))):
        limit = follow_path(
            estimator, select(rows, lost), select(problems, lost), starts.of(lost), unguarded[lost]
        )
        loss = endpoint.objective[lost] - limit.result.endpoint.objective
        lower = loss > tolerances.PATH_TOLERANCE * problems.criterion.weight[lost]
        maximum = with_replaced(maximum, lost[~lower], select(limit, ~lower))

    if len(invalid := np.flatnonzero(maximum.result.invalid.any(1) & estimator.constrain)):
        rows, problems, params = select((rows, problems, maximum.result.endpoint.params), invalid)
        valid = constrain(estimator, rows, problems, starts.of(invalid), params, unguarded[invalid])
        diverges = is_flat | (endpoint.status != Status.CONVERGED)
        maximum = with_replaced(maximum, invalid, valid._replace(diverges=diverges[invalid]))
    return maximum


def _at_scale_limit(
    likelihood: Likelihood, backend: Backend, problems: Problem, maximum: Maximum
) -> Maximum:
    """Judge an extreme scale at twice its logarithm, if the likelihood is as high there.

    Rows of almost no scale bound other parameters from one side, which the information mistakes
    for determining them. Nearer the limit, such rows are certain and carry no information.
    """
    endpoint = maximum.result.endpoint
    arrived = (endpoint.status != Status.UNFINISHED) & ~maximum.constrained
    if not len(extreme := np.flatnonzero(has_extreme_scale(likelihood, endpoint.params) & arrived)):
        return maximum
    points = (endpoint.params * (1 + likelihood.having("scale")))[extreme]
    ridged = with_ridge(select(problems, extreme), tolerances.STRENGTHS[-1])
    limit = evaluate_at(backend, extreme, ridged, points)
    loss = endpoint.objective[extreme] - limit.endpoint.objective
    as_high = loss < tolerances.SAME_MAXIMUM * ridged.criterion.weight
    limit.endpoint.status[:] = Status.FLAT
    limit.endpoint.iterations[:] = endpoint.iterations[extreme]
    limit = limit._replace(slack=maximum.result.slack[extreme])
    return with_replaced(maximum, extreme[as_high], select(Maximum.without_path(limit), as_high))


def _ordinary_maximum(
    estimator: Estimator, rows: Rows, backend: Backend, problems: Problem, starts: Starts
) -> SolveResult:
    unit, criterion = unit_weight(rows), problems.criterion
    # A heavy tail nears its limit so slowly that its information is lost before its gains are.
    if not all(LINKS[link].log_concave for link in estimator.likelihood.row_model.links):
        criterion = criterion._replace(negligible=tolerances.NEGLIGIBLE_GAIN * unit)
    per_start = starts.problems(problems._replace(criterion=criterion))
    kept, result = search(backend, starts.datasets, per_start, unit, tolerances.MAX_STEPS, True)
    result = select(result, best_of(starts.datasets[kept], result.endpoint, criterion.weight))
    # The rounding errors of a vast variance would drown the others, so the weakest ridge caps it.
    endpoint = result.endpoint
    if len(vast := np.flatnonzero(total_variance(problems, result) > 1 / np.finfo(float).eps)):
        ridged = with_ridge(select(problems, vast), tolerances.STRENGTHS[-1])
        capped = evaluate_at(backend, vast, ridged, endpoint.params[vast])
        endpoint.cov_factor[vast] = capped.endpoint.cov_factor
    return result


def _reduce_bias(
    estimator: Estimator, rows: Rows, backend: Backend, problems: Problem
) -> SolveResult:
    """Solve Firth's adjusted score equations, and report the plain likelihood there."""
    datasets = np.arange(len(problems.start))
    adjusted = prepare_bias_reducing(Batch.of(rows), estimator.plan)
    root = adjusted.maximise(datasets, problems, tolerances.BARRIER_STEPS, False).endpoint
    result = evaluate_at(backend, datasets, problems, root.params)
    status = np.where(root.status == Status.CONVERGED, Status.CONVERGED, Status.UNFINISHED)
    return result._replace(
        endpoint=result.endpoint._replace(
            params=root.params, status=status, iterations=root.iterations
        )
    )
