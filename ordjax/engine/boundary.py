"""The maximum under the constraint that no row has a negative probability anywhere.

Every cell of the rows at risk is added to the data with a small weight. Its log-probability is
then a barrier that the ordinary solver will not cross, and the weight is driven towards zero.
"""

import numpy as np

from ordjax.core.likelihood import Likelihood, Rows, every_cell
from ordjax.core.newton import Status
from ordjax.engine.ascent import evaluate_at, prepare
from ordjax.engine.batch import Batch, rows_of, with_rows
from ordjax.engine.kernel import Order, Report
from ordjax.engine.restarts import Guesses, Searches, best_of, scattered, stronger_association
from ordjax.engine.rowwise import least_slack
from ordjax.engine.shrinking import with_ridge
from ordjax.engine.task import Task

_WEIGHTS = (1e-4, 3e-6, 1e-7, 3e-9, 1e-10)
"""The weight of an added row, as a share of the data's."""
_SCATTERED = (16, 4, 1)
"""How many random starts scarce data get at each of the first weights."""
_ITERATIONS = 1000
"""Per weight. Along a curved boundary, Newton's method takes short steps."""
_ALL_ROWS_UP_TO = 4096
"""Added rows. Past this, only the rows that are found to need a barrier get one."""


def constrain(task: Task, rows: Rows, orders: Order, ordinary: np.ndarray) -> tuple[Report, Report]:
    """The constrained fits of lanes whose `ordinary` estimates are not valid.

    Also returns the same points as the data alone see them, without the barrier.
    """
    likelihood, (count, size) = task.likelihood, rows.weights.shape
    lanes, used = np.arange(count), rows.used(likelihood)
    guarded, params, more = np.zeros_like(used), ordinary, max(1, 256 // likelihood.cells)
    while True:
        if size * likelihood.cells <= _ALL_ROWS_UP_TO:
            guarded = used
        else:
            slack = _slack(likelihood, rows, params, orders.bounds)
            worst = np.argsort(np.where(used & ~guarded, slack, np.inf), axis=1)[:, :more]
            guarded[lanes[:, None], worst] |= used[lanes[:, None], worst]
        found = _follow_barrier(task, rows, guarded, orders)
        params, more = found.summit.params, 2 * more
        if not found.invalid.any() or (guarded == used).all():
            break
    if likelihood.association is not None and likelihood.association.varies:
        # Its valid region is not convex, and the barrier's first weight favours some maxima.
        for first, starts in enumerate(_SCATTERED):
            guesses = scattered(likelihood, rows, orders, starts)
            found = _or_a_rival(task, rows, guarded, orders, found, guesses, _WEIGHTS[first:])
        # A constant association is always valid, so a weak barrier can start from a strong one.
        guesses = stronger_association(likelihood, found.summit.params, orders.goal)
        found = _or_a_rival(task, rows, guarded, orders, found, guesses, _WEIGHTS[2:])
    plain = evaluate_at(
        prepare(Batch.of(rows), None, task.plan), lanes, orders, found.summit.params
    )
    return found._replace(summit=found.summit._replace(objective=plain.summit.objective)), plain


def _or_a_rival(
    task: Task,
    rows: Rows,
    guarded: np.ndarray,
    orders: Order,
    found: Report,
    guesses: Guesses,
    weights: tuple[float, ...],
) -> Report:
    """The fits in hand, or higher ones that the guesses lead to."""
    if not len(lanes := guesses.lanes):
        return found
    rows, guarded, orders = rows_of((rows, guarded, orders), lanes)
    first = _follow_barrier(task, rows, guarded, orders._replace(guess=guesses.points), weights[:1])
    heights = (first.summit.objective / orders.goal.weight).round(7)
    distinct = np.unique(np.stack([lanes, heights]), axis=1, return_index=True)[1]
    orders = orders._replace(guess=first.summit.params)
    lanes, rows, guarded, orders = rows_of((lanes, rows, guarded, orders), distinct)
    rival = _follow_barrier(task, rows, guarded, orders, weights[1:])
    gain = rival.summit.objective - found.summit.objective[lanes]
    arrived = (rival.summit.status == Status.CONVERGED) & (rival.summit.damping < 1e-6)
    better = arrived & (gain > 1e-6 * orders.goal.weight) & ~rival.invalid.any(1)
    rivals = rows_of(Searches(lanes, orders, rival), better)
    best = rows_of(rivals, best_of(rivals))
    return with_rows(found, best.lanes, best.found)


def _follow_barrier(
    task: Task,
    rows: Rows,
    guarded: np.ndarray,
    orders: Order,
    weights: tuple[float, ...] = _WEIGHTS,
) -> Report:
    cells, lanes = every_cell(task.likelihood.levels), np.arange(len(guarded))
    chosen = np.argsort(~guarded, axis=1, kind="stable")[:, : guarded.sum(1).max()]
    x = np.take_along_axis(rows.x, chosen[:, None], 2).repeat(cells.shape[1], 2)
    y = np.broadcast_to(np.tile(cells, chosen.shape[1]), (len(lanes), len(cells), x.shape[2]))
    share = np.take_along_axis(guarded, chosen, 1) * orders.goal.weight[:, None]
    share = share.repeat(cells.shape[1], 1)
    x, y = np.concatenate([rows.x, x], 2), np.concatenate([rows.y, y], 2)
    path: list[tuple[float, np.ndarray]] = []
    iterations = 0
    for weight in weights:
        if len(path) > 1:  # Near its end, the path is a straight line in the weight.
            (before, earlier), (now, latest) = path[-2:]
            ahead = latest + (latest - earlier) * (weight - now) / (now - before)
            orders = orders._replace(start=latest, guess=ahead)
        batch = Batch.of(Rows(x, y, np.concatenate([rows.weights, weight * share], 1)))
        ascent, last = prepare(batch, None, task.plan), weight == _WEIGHTS[-1]
        found = ascent.climb(lanes, with_ridge(orders, weight / 1000), _ITERATIONS, measure=last)
        orders = orders._replace(guess=found.summit.params)
        path.append((weight, found.summit.params))
        iterations += found.summit.iterations
    # So close to the barrier, a search that can gain nothing more has arrived.
    status = np.where(found.summit.status == Status.FLAT, Status.CONVERGED, found.summit.status)
    return found._replace(summit=found.summit._replace(iterations=iterations, status=status))


def _slack(
    likelihood: Likelihood, rows: Rows, params: np.ndarray, bounds: tuple[np.ndarray, ...]
) -> np.ndarray:
    """Each lane's least slack in each row."""
    each = zip(params, rows.x, zip(*bounds, strict=True), strict=True)
    return np.stack([least_slack(likelihood, *lane) for lane in each])
