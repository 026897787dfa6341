"""The slower estimator, for data sets that plain Newton's method does not settle."""

import numpy as np

from ordjax.core import coordinates as standardise
from ordjax.core.likelihood import Likelihood, Rows
from ordjax.core.newton import Status
from ordjax.core.validity import rounding
from ordjax.engine.ascent import Ascent, prepare
from ordjax.engine.batch import Batch, rows_of, with_rows
from ordjax.engine.boundary import constrain
from ordjax.engine.kernel import Order, Report
from ordjax.engine.levels import Census
from ordjax.engine.orders import effective_parameters, from_margins, make_orders, unpenalised
from ordjax.engine.plan import power_of_two
from ordjax.engine.restarts import FEW_ROWS, best_of, climb_from_several
from ordjax.engine.shrinking import rescue
from ordjax.engine.stacks import Stacks
from ordjax.engine.task import (
    BOUNDARY,
    CONVERGED,
    NOT_CONVERGED,
    SEPARATED,
    Quadratic,
    Solution,
    Standard,
    Task,
    report,
)
from ordjax.engine.whitening import EXTREME, whiten

ITERATIONS = 150


def solve_carefully(task: Task, rows: Rows, census: Census, penalty: Quadratic | None) -> Solution:
    """Fit each lane in its own coordinates, from several starts, within the constraint."""
    likelihood = task.likelihood
    solution = _solve(task, rows, census, penalty, likelihood.can_have_several_maxima)
    # A small group can be matched by an infinite association of either sign, each a maximum.
    of_association = likelihood.on_covariates & ~likelihood.marginal
    unsure = np.isnan(solution.se) & ~solution.dropped & of_association
    again = np.flatnonzero(unsure.any(1) & ((rows.weights > 0).sum(1) <= FEW_ROWS))
    if not len(again) or likelihood.can_have_several_maxima:
        return solution
    if penalty is not None:
        penalty = Quadratic(*(part[again % len(part)] for part in penalty))
    better = _solve(task, rows_of(rows, again), rows_of(census, again), penalty, restart=True)
    return with_rows(solution, again, better)


def _solve(
    task: Task, rows: Rows, census: Census, penalty: Quadratic | None, restart: bool
) -> Solution:
    likelihood = task.likelihood
    white = whiten(task, rows, census.free, linear=penalty is not None)
    census = census._replace(free=census.free & ~white.aliased)
    rows = rows._replace(x=white.coordinates.apply(rows.x) * (rows.weights[:, None] > 0))
    typical = np.nan_to_num(
        (rows.x @ rows.weights[..., None])[..., 0] / rows.weights.sum(1)[:, None]
    )
    start = standardise.start(likelihood, census.counts, typical)
    orders = make_orders(likelihood, census, white.coordinates, start, abs(rows.x).max(2), penalty)

    ascent, lanes = prepare(Batch.of(rows), None, task.plan), np.arange(len(start))
    orders = from_margins(likelihood, ascent, lanes, orders, 3)
    if task.firth:
        found = _reduce_bias(task, rows, ascent, orders)
    else:
        # An extreme value makes a plateau, which a start from the other rows' fit is past.
        if restart or white.distance.max() >= EXTREME:
            lanes, orders, found = climb_from_several(
                task, rows, white.distance, ascent, orders, ITERATIONS
            )
        else:
            found = ascent.climb(lanes, orders, ITERATIONS)
        invalid = (found.slack < -rounding(float)).any(1) & task.constrain
        lost = np.flatnonzero((found.summit.status == Status.UNFINISHED) & ~invalid)
        if len(lost):
            rescued = rescue(ascent, lanes[lost], *rows_of((orders, found), lost))
            found = with_rows(found, lost, rescued)
    tight = found.slack < -rounding(float)
    bound = np.flatnonzero(tight.any(1) & task.constrain)
    ordinary_root = found.summit.root.copy()
    if len(bound):
        inside, ordinary = constrain(
            task, rows_of(rows, lanes[bound]), rows_of(orders, bound), found.summit.params[bound]
        )
        found = with_rows(found, bound, inside)
        ordinary_root[bound] = ordinary
        tight[bound] = inside.slack < 1e-6
    constrained = np.isin(np.arange(len(lanes)), bound)

    best = best_of(lanes, found.summit, orders.goal.weight)
    orders, found, tight, constrained, ordinary_root = rows_of(
        (orders, found, tight, constrained, ordinary_root), best
    )
    summit, free = found.summit, census.free[..., None]
    steep, flat = _split(likelihood, orders, found, constrained)
    unbounded = _length(white.coordinates.restore(likelihood, summit.params, flat)[1]) > _length(
        white.coordinates.restore(likelihood, summit.params, steep)[1]
    )
    separated = flat.any((1, 2))
    usable = (constrained & ~separated & np.isfinite(ordinary_root).all((1, 2)))[:, None, None]
    standard = Standard(
        white.coordinates,
        summit.params,
        np.where(usable, ordinary_root * free, steep),
        found.found.information,
    )
    user = report(likelihood, standard, summit.band_variance)

    at_top = (summit.status != Status.UNFINISHED) & (summit.damping < 1e-6)
    status = np.select(
        [~at_top, separated, constrained, summit.status == Status.CONVERGED],
        [NOT_CONVERGED, SEPARATED, BOUNDARY, CONVERGED],
        NOT_CONVERGED,
    )
    failed = (status == NOT_CONVERGED)[:, None]
    return Solution(
        params=np.where(unbounded & ~failed, np.nan, user["params"]),
        se=np.where(unbounded | failed, np.nan, user["se"]),
        root=user["root"],
        loglik=unpenalised(orders, found),
        nobs=census.weight,
        df=effective_parameters(orders, steep),
        status=status,
        iterations=summit.iterations,
        dropped=~census.free,
        confounded=white.confounded & census.free,
        constrained=constrained,
        tight=tight,
        standard=standard,
    )


def _reduce_bias(task: Task, rows: Rows, plain: Ascent, orders: Order) -> Report:
    """Solve the adjusted score equations, and report the plain likelihood there."""
    lanes, plan = np.arange(len(orders.start)), task.plan
    # The adjustment needs the whole information, so a long data set cannot go in shards.
    plan = plan._replace(
        rows=max(plan.rows, power_of_two(rows.x.shape[2])), style=plan.style._replace(firth=True)
    )
    summit = Stacks(Batch.of(rows), None, plan).climb(lanes, orders, ITERATIONS, False).summit
    found = plain.climb(lanes, orders._replace(start=summit.params, guess=summit.params), 1, False)
    status = np.where(summit.status == Status.CONVERGED, Status.CONVERGED, Status.UNFINISHED)
    return found._replace(
        summit=found.summit._replace(
            params=summit.params, status=status, iterations=summit.iterations
        )
    )


def _split(
    likelihood: Likelihood, orders: Order, found: Report, constrained: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Split the covariance's root into the directions that the data determine and the flat ones.

    In orthonormal coordinates, an ordinary direction has a variance of a few times 1 / weight.
    Along a separation the information dies away while the search runs on. A search that did
    converge has a finite maximum, unless rounding, a ridge or a barrier is all that stopped it.
    """
    root = np.nan_to_num(found.summit.root * orders.goal.free[..., None], posinf=0, neginf=0)
    dense = root[:, likelihood.band :]
    variances, axes = np.linalg.eigh(dense.mT @ dense * orders.goal.weight[:, None, None])
    trusted = (found.summit.status == Status.CONVERGED) & ~constrained
    is_flat = (variances > np.where(trusted, 1e10, 1e6)[:, None])[:, None]
    root = root @ axes
    return root * ~is_flat, root * is_flat


def _length(root: np.ndarray) -> np.ndarray:
    return np.linalg.norm(root, axis=-1)
