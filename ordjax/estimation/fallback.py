"""The slower estimator, for data sets that plain Newton's method does not settle."""

import numpy as np

from ordjax.backend.backends import Backend, evaluate_at, prepare, prepare_bias_reducing
from ordjax.backend.batch import Batch, select, select_shared, with_replaced
from ordjax.backend.problem import Problem, SolveResult
from ordjax.core import coordinates as standardise
from ordjax.core.likelihood import Rows
from ordjax.core.newton import Status
from ordjax.estimation.boundary import constrain
from ordjax.estimation.classification import Endpoints, classify
from ordjax.estimation.identification import ObservedLevels
from ordjax.estimation.multistart import Searches, best_of, has_loose_association, multistart
from ordjax.estimation.objective import from_margins, make_problems
from ordjax.estimation.ridge_path import rescue, with_bounded_root
from ordjax.estimation.solution import Estimator, Quadratic, Solution
from ordjax.estimation.whitening import EXTREME, whiten

ITERATIONS = 150
_SMALL_DATA = 1000
"""Up to so many rows, a loose association is searched from several starts."""


def solve_carefully(
    estimator: Estimator, rows: Rows, observed: ObservedLevels, penalty: Quadratic | None
) -> Solution:
    """Fit each lane in its own coordinates, from several starts, within the constraint."""
    likelihood = estimator.likelihood
    solution, loose = _solve(estimator, rows, observed, penalty, likelihood.can_have_several_maxima)
    again = np.flatnonzero(loose & ((rows.weights > 0).sum(1) <= _SMALL_DATA))
    if not len(again) or likelihood.can_have_several_maxima:
        return solution
    penalty = select_shared(penalty, again)
    better, _ = _solve(
        estimator, select(rows, again), select(observed, again), penalty, restart=True
    )
    return with_replaced(solution, again, better)


def _solve(
    estimator: Estimator,
    rows: Rows,
    observed: ObservedLevels,
    penalty: Quadratic | None,
    restart: bool,
) -> tuple[Solution, np.ndarray]:
    """The solution, and the lanes whose association is loose."""
    likelihood = estimator.likelihood
    white = whiten(estimator, rows, observed.free, linear=penalty is not None)
    observed = observed._replace(free=observed.free & ~white.aliased)
    rows = rows._replace(x=white.coordinates.apply(rows.x) * (rows.weights[:, None] > 0))
    means = (rows.x @ rows.weights[..., None])[..., 0] / rows.weights.sum(1)[:, None]
    start = standardise.start(likelihood, observed.counts, np.nan_to_num(means))
    problems = make_problems(
        likelihood, observed, white.coordinates, start, abs(rows.x).max(2), penalty
    )
    # An extreme value makes a plateau, which a start from the other rows' fit is past.
    restart |= white.distance.max() >= EXTREME
    lanes, problems, found = _search(estimator, rows, problems, white.distance if restart else None)
    ends = _within_constraint(estimator, rows, lanes, problems, found)
    best = best_of(Searches(lanes, problems, ends.found))
    ends = select(ends, best)
    cov_factor = np.nan_to_num(ends.found.endpoint.cov_factor, nan=1e10) * observed.free[..., None]
    # These columns are centred on their means, so two rows can be twice the reach apart.
    loose = has_loose_association(likelihood, cov_factor, 2 * ends.problems.criterion.max_abs_x)
    return classify(likelihood, white, observed, ends, rows.x.shape[2]), loose


def _search(
    estimator: Estimator, rows: Rows, problems: Problem, distance: np.ndarray | None
) -> Searches:
    """The ordinary searches, each with its lane. With the rows' `distance`, a lane has several."""
    backend, lanes = prepare(Batch.of(rows), None, estimator.plan), np.arange(len(problems.start))
    problems = from_margins(estimator.likelihood, backend, lanes, problems, 3)
    if estimator.firth:
        return Searches(lanes, problems, _reduce_bias(estimator, rows, backend, problems))
    if distance is None:
        found = backend.maximise(lanes, problems, ITERATIONS)
    else:
        lanes, problems, found = multistart(
            estimator, rows, distance, backend, problems, ITERATIONS
        )
    invalid = found.invalid.any(1) & estimator.constrain
    if len(lost := np.flatnonzero((found.endpoint.status == Status.UNFINISHED) & ~invalid)):
        rescued = rescue(
            estimator.likelihood, backend, lanes[lost], select(problems, lost), select(found, lost)
        )
        found = with_replaced(found, lost, rescued)
    return Searches(lanes, problems, with_bounded_root(backend, lanes, problems, found))


def _within_constraint(
    estimator: Estimator, rows: Rows, lanes: np.ndarray, problems: Problem, found: SolveResult
) -> Endpoints:
    active, ordinary = found.invalid, found
    constrained = active.any(1) & estimator.constrain
    if len(bound := np.flatnonzero(constrained)):
        own = select(rows, lanes[bound])
        inside, plain = constrain(
            estimator, own, select(problems, bound), found.endpoint.params[bound]
        )
        found, ordinary = with_replaced((found, found), bound, (inside, plain))
        active[bound] = inside.slack < 1e-6
    return Endpoints(problems, found, constrained, active, ordinary)


def _reduce_bias(
    estimator: Estimator, rows: Rows, plain: Backend, problems: Problem
) -> SolveResult:
    """Solve the adjusted score equations, and report the plain likelihood there."""
    lanes = np.arange(len(problems.start))
    adjusted = prepare_bias_reducing(Batch.of(rows), estimator.plan)
    endpoint = adjusted.maximise(lanes, problems, ITERATIONS, False).endpoint
    found = evaluate_at(plain, lanes, problems, endpoint.params)
    status = np.where(endpoint.status == Status.CONVERGED, Status.CONVERGED, Status.UNFINISHED)
    ended = found.endpoint._replace(
        params=endpoint.params, status=status, iterations=endpoint.iterations
    )
    return found._replace(endpoint=ended)
