"""The way out to a maximum at infinity, where plain Newton's method loses its way.

Heavy tails approach their limit too slowly, and an infinite association leaves a crease in the
likelihood. Under a ridge penalty the maximum is finite and smooth, so the penalty is let go by
steps.
"""

import numpy as np

from ordjax.engine.ascent import Ascent
from ordjax.engine.kernel import Order, Report

_STRENGTHS = (1e-3, 1e-5, 1e-7, 1e-9, 1e-11, 1e-13)
"""Per unit of weight, on the standard parameters."""


def with_ridge(orders: Order, strength: float) -> Order:
    goal = orders.goal
    ridge = strength * goal.weight[:, None, None] * np.eye(goal.tilt.shape[1])
    return orders._replace(goal=goal._replace(penalty=goal.penalty + ridge))


def follow_ridge(ascent: Ascent, lanes: np.ndarray, orders: Order) -> Report:
    goal, iterations = orders.goal, 0
    for strength in _STRENGTHS:
        found = ascent.climb(lanes, with_ridge(orders, strength), 100)
        orders = orders._replace(guess=found.summit.params)
        iterations += found.summit.iterations
    dense = found.summit.params[:, -goal.tilt.shape[1] :]
    objective = found.summit.objective + strength * goal.weight * (dense**2).sum(1) / 2
    return found._replace(summit=found.summit._replace(objective=objective, iterations=iterations))
