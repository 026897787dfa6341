"""The slower estimator, for data sets that plain Newton's method does not settle."""

import numpy as np

from ordjax.core import coordinates as standardise
from ordjax.core.likelihood import Rows
from ordjax.core.newton import Status
from ordjax.engine.ascent import Ascent, evaluate_at, prepare
from ordjax.engine.batch import Batch, rows_of, rows_of_shared, with_rows
from ordjax.engine.boundary import constrain
from ordjax.engine.kernel import Order, Report
from ordjax.engine.levels import Census
from ordjax.engine.orders import from_margins, make_orders
from ordjax.engine.plan import power_of_two
from ordjax.engine.restarts import Searches, best_of, climb_from_several, has_loose_association
from ordjax.engine.shrinking import rescue, with_bounded_root
from ordjax.engine.stacks import Stacks
from ordjax.engine.task import Quadratic, Solution, Task
from ordjax.engine.verdict import Ends, verdict
from ordjax.engine.whitening import EXTREME, whiten

ITERATIONS = 150
_SMALL_DATA = 1000
"""Up to so many rows, a loose association is searched from several starts."""


def solve_carefully(task: Task, rows: Rows, census: Census, penalty: Quadratic | None) -> Solution:
    """Fit each lane in its own coordinates, from several starts, within the constraint."""
    likelihood = task.likelihood
    solution, loose = _solve(task, rows, census, penalty, likelihood.can_have_several_maxima)
    again = np.flatnonzero(loose & ((rows.weights > 0).sum(1) <= _SMALL_DATA))
    if not len(again) or likelihood.can_have_several_maxima:
        return solution
    penalty = rows_of_shared(penalty, again)
    better, _ = _solve(task, rows_of(rows, again), rows_of(census, again), penalty, restart=True)
    return with_rows(solution, again, better)


def _solve(
    task: Task, rows: Rows, census: Census, penalty: Quadratic | None, restart: bool
) -> tuple[Solution, np.ndarray]:
    """The solution, and the lanes whose association is loose."""
    likelihood = task.likelihood
    white = whiten(task, rows, census.free, linear=penalty is not None)
    census = census._replace(free=census.free & ~white.aliased)
    rows = rows._replace(x=white.coordinates.apply(rows.x) * (rows.weights[:, None] > 0))
    means = (rows.x @ rows.weights[..., None])[..., 0] / rows.weights.sum(1)[:, None]
    start = standardise.start(likelihood, census.counts, np.nan_to_num(means))
    orders = make_orders(likelihood, census, white.coordinates, start, abs(rows.x).max(2), penalty)
    # An extreme value makes a plateau, which a start from the other rows' fit is past.
    restart |= white.distance.max() >= EXTREME
    lanes, orders, found = _search(task, rows, orders, white.distance if restart else None)
    ends = _within_constraint(task, rows, lanes, orders, found)
    best = best_of(Searches(lanes, orders, ends.found))
    ends = rows_of(ends, best)
    root = np.nan_to_num(ends.found.summit.root, nan=1e10) * census.free[..., None]
    # These columns are centred on their means, so two rows can be twice the reach apart.
    loose = has_loose_association(likelihood, root, 2 * ends.orders.goal.reach)
    return verdict(likelihood, white, census, ends, rows.x.shape[2]), loose


def _search(task: Task, rows: Rows, orders: Order, distance: np.ndarray | None) -> Searches:
    """The ordinary searches, each with its lane. With the rows' `distance`, a lane has several."""
    ascent, lanes = prepare(Batch.of(rows), None, task.plan), np.arange(len(orders.start))
    orders = from_margins(task.likelihood, ascent, lanes, orders, 3)
    if task.firth:
        return Searches(lanes, orders, _reduce_bias(task, rows, ascent, orders))
    if distance is None:
        found = ascent.climb(lanes, orders, ITERATIONS)
    else:
        lanes, orders, found = climb_from_several(task, rows, distance, ascent, orders, ITERATIONS)
    invalid = found.invalid.any(1) & task.constrain
    if len(lost := np.flatnonzero((found.summit.status == Status.UNFINISHED) & ~invalid)):
        rescued = rescue(
            task.likelihood, ascent, lanes[lost], rows_of(orders, lost), rows_of(found, lost)
        )
        found = with_rows(found, lost, rescued)
    return Searches(lanes, orders, with_bounded_root(ascent, lanes, orders, found))


def _within_constraint(
    task: Task, rows: Rows, lanes: np.ndarray, orders: Order, found: Report
) -> Ends:
    tight, ordinary = found.invalid, found
    constrained = tight.any(1) & task.constrain
    if len(bound := np.flatnonzero(constrained)):
        own = rows_of(rows, lanes[bound])
        inside, plain = constrain(task, own, rows_of(orders, bound), found.summit.params[bound])
        found, ordinary = with_rows((found, found), bound, (inside, plain))
        tight[bound] = inside.slack < 1e-6
    return Ends(orders, found, constrained, tight, ordinary)


def _reduce_bias(task: Task, rows: Rows, plain: Ascent, orders: Order) -> Report:
    """Solve the adjusted score equations, and report the plain likelihood there."""
    lanes, plan = np.arange(len(orders.start)), task.plan
    # The adjustment needs the whole information, so a long data set cannot go in shards.
    room = max(plan.rows, power_of_two(rows.x.shape[2]))
    plan = plan._replace(rows=room, style=plan.style._replace(firth=True))
    summit = Stacks(Batch.of(rows), None, plan).climb(lanes, orders, ITERATIONS, False).summit
    found = evaluate_at(plain, lanes, orders, summit.params)
    status = np.where(summit.status == Status.CONVERGED, Status.CONVERGED, Status.UNFINISHED)
    ended = found.summit._replace(params=summit.params, status=status, iterations=summit.iterations)
    return found._replace(summit=ended)
