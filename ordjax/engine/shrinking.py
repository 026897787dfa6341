"""The way out to a maximum at infinity, where plain Newton's method loses its way.

Heavy tails approach their limit too slowly, and an infinite association leaves a crease in the
likelihood. Under a ridge penalty the maximum is finite and smooth, so the penalty is let go by
steps.
"""

import numpy as np

from ordjax.core.likelihood import Likelihood
from ordjax.core.newton import Status
from ordjax.engine.ascent import Ascent, evaluate_at
from ordjax.engine.batch import rows_of, with_rows
from ordjax.engine.kernel import Order, Report

_STRENGTHS = (1e-3, 1e-5, 1e-7, 1e-9, 1e-11, 1e-13)
"""Per unit of weight, on the standard parameters."""
_LEVEL = 1e-6
"""Per unit of weight, heights within this are the same."""
_DRIFT = 1e-4
"""Per unit of weight, a path that still rises by this much is far from its limit."""


def with_ridge(orders: Order, strength: float) -> Order:
    goal = orders.goal
    ridge = strength * goal.weight[:, None, None] * np.eye(goal.tilt.shape[1])
    return orders._replace(goal=goal._replace(penalty=goal.penalty + ridge))


def with_bounded_root(ascent: Ascent, lanes: np.ndarray, orders: Order, found: Report) -> Report:
    """Shorten any direction so flat that its rounding errors would drown the other variances."""
    summit, goal = found.summit, orders.goal
    variance = ((summit.root * goal.free[..., None]) ** 2).sum((1, 2)) * goal.weight
    if not len(vast := np.flatnonzero(variance > 1e17)):
        return found
    ridged = with_ridge(rows_of(orders, vast), 1e-14)
    root = evaluate_at(ascent, lanes[vast], ridged, summit.params[vast]).summit.root
    return found._replace(summit=summit._replace(root=with_rows(summit.root, vast, root)))


def rescue(
    likelihood: Likelihood, ascent: Ascent, lanes: np.ndarray, orders: Order, lost: Report
) -> Report:
    """Finish searches that lost their way, and never end lower than they did."""
    height = np.nan_to_num(lost.summit.objective, nan=-np.inf) - _LEVEL * orders.goal.weight
    found, limit = _follow_ridge(ascent, lanes, orders, _STRENGTHS)
    # A strong ridge can lead to another, lower maximum. A weak one stays on the search's own.
    if len(lower := np.flatnonzero(limit < height)):
        onward = rows_of(orders._replace(guess=lost.summit.params), lower)
        again = _follow_ridge(ascent, lanes[lower], onward, _STRENGTHS[1:])
        found, limit = with_rows((found, limit), lower, again)
    if any(likelihood.form.scaled):
        # A collapsing scale can near its limit so slowly that even the finite estimates drift.
        drifting = limit - found.summit.objective > _DRIFT * orders.goal.weight
        found.summit.status[drifting] = Status.UNFINISHED
    lower = np.flatnonzero(limit < height)
    return with_rows(found, lower, rows_of(lost, lower))


def _follow_ridge(
    ascent: Ascent, lanes: np.ndarray, orders: Order, strengths: tuple[float, ...]
) -> tuple[Report, np.ndarray]:
    """The end of the path, and a bound on the height that it approaches."""
    weight, heights, iterations = orders.goal.weight, [], 0
    for strength in strengths:
        found = ascent.climb(lanes, with_ridge(orders, strength), 100)
        summit = found.summit
        orders = orders._replace(guess=summit.params)
        shrunk = summit.params[:, -orders.goal.tilt.shape[1] :]
        heights.append(summit.objective + strength * weight * (shrunk**2).sum(1) / 2)
        iterations += summit.iterations
    rise = abs(heights[-1] - heights[-2])
    # Under the weakest ridge, rounding can keep a search going that has nothing left to gain.
    stalled = (rise < _LEVEL * weight) & (summit.status == Status.UNFINISHED)
    status = np.where(stalled, Status.FLAT, summit.status)
    summit = summit._replace(objective=heights[-1], iterations=iterations, status=status)
    return found._replace(summit=summit), heights[-1] + rise
