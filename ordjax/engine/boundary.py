"""The maximum under the constraint that no row has a negative probability anywhere.

Every cell of the rows at risk is added to the data with a small weight. Its log-probability is
then a barrier that the ordinary solver will not cross, and the weight is driven towards zero.
"""

import numpy as np

from ordjax.core.likelihood import Likelihood, Rows, every_cell
from ordjax.core.newton import Status
from ordjax.engine.ascent import prepare
from ordjax.engine.batch import Batch, rows_of, with_rows
from ordjax.engine.kernel import Order, Report
from ordjax.engine.rowwise import least_slack
from ordjax.engine.shrinking import with_ridge
from ordjax.engine.task import Task

_WEIGHTS = (1e-4, 3e-6, 1e-7, 3e-9, 1e-10)
"""The weight of an added row, as a share of the data's."""
_ITERATIONS = 1000
"""Per weight. Along a curved boundary, Newton's method takes short steps."""
_STRONG = 10
"""A log odds ratio that leaves a cell all but empty."""
_ALL_ROWS_UP_TO = 4096
"""Added rows. Past this, only the rows that are found to need a barrier get one."""


def constrain(
    task: Task, rows: Rows, orders: Order, ordinary: np.ndarray
) -> tuple[Report, np.ndarray]:
    """The constrained fits of lanes whose `ordinary` estimates are not valid.

    Also returns the root of the inverse observed information there, which ignores the barrier;
    it is NaN where that information is singular.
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
    found = _or_a_stronger_association(task, rows, guarded, orders, found)
    params = found.summit.params
    at_summit = orders._replace(start=params, guess=params)
    plain = prepare(Batch.of(rows), None, task.plan).climb(lanes, at_summit, 1, False).summit
    variance = ((plain.root * orders.goal.free[..., None])[:, likelihood.band :] ** 2).sum((1, 2))
    definite = (plain.damping == 0) & (variance * orders.goal.weight < 1e8)
    root = np.where(definite[:, None, None], plain.root, np.nan)
    return found._replace(summit=found.summit._replace(objective=plain.objective)), root


def _or_a_stronger_association(
    task: Task, rows: Rows, guarded: np.ndarray, orders: Order, found: Report
) -> Report:
    """Where a free baseline is infinite at some cuts, a rival maximum may be so at more.

    A constant association is always valid, so a weak barrier can start from a very strong one.
    """
    association = task.likelihood.association
    if association is None or association.terms[0].variation != "each":
        return found
    own, guess = association.terms[0].params, found.summit.params * task.likelihood.marginal
    baseline = found.summit.params[:, own]
    strongest = np.take_along_axis(baseline, abs(baseline).argmax(1, keepdims=True), 1)
    guess[:, own] = np.sign(strongest) * _STRONG * orders.goal.free[:, own]
    if not len(lanes := np.flatnonzero(abs(strongest) > _STRONG)):
        return found
    rows, guarded, orders = rows_of((rows, guarded, orders._replace(guess=guess)), lanes)
    rival = _follow_barrier(task, rows, guarded, orders, _WEIGHTS[2:])
    gain = rival.summit.objective - found.summit.objective[lanes]
    arrived = (rival.summit.status == Status.CONVERGED) & (rival.summit.damping < 1e-6)
    better = arrived & (gain > 1e-6 * orders.goal.weight) & ~rival.invalid.any(1)
    return with_rows(found, lanes[better], rows_of(rival, better))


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
    iterations = 0
    for weight in weights:
        batch = Batch.of(Rows(x, y, np.concatenate([rows.weights, weight * share], 1)))
        ascent, last = prepare(batch, None, task.plan), weight == _WEIGHTS[-1]
        found = ascent.climb(lanes, with_ridge(orders, weight / 1000), _ITERATIONS, measure=last)
        orders = orders._replace(guess=found.summit.params)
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
