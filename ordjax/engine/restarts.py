"""Several starts for likelihoods that can have several maxima."""

import numpy as np

from ordjax.core.likelihood import Rows
from ordjax.core.newton import Status, Summit
from ordjax.engine.ascent import Ascent, rows_of
from ordjax.engine.batch import Batch
from ordjax.engine.kernel import Order
from ordjax.engine.task import Task

FEW_ROWS = 1000
"""Up to so many, chance alone can make rival maxima."""


def other_starts(
    task: Task, rows: Rows, distance: np.ndarray, orders: Order
) -> tuple[np.ndarray, Order]:
    """Each lane's orders with further guesses, and the lane of each.

    Rival maxima come from rows of high leverage or from chance in few rows. So one guess is the
    fit without the outlying rows, and the others point in fixed random directions, both ways.
    """
    likelihood, count = task.likelihood, len(distance)
    bulk = rows._replace(weights=rows.weights * np.where(distance > 4, 1e-4 / distance**2, 1))
    trimmed = Ascent(Batch.of(bulk), None, task.plan).climb(np.arange(count), orders, 12, False)
    roles = np.concatenate([np.full(len(term.params), term.role) for term in likelihood.terms])
    slopes, scales = roles == "slope", roles == "scale"
    spread = slopes * 2 / max(1, slopes.sum()) ** 0.5 + scales * 0.5 / max(1, scales.sum()) ** 0.5
    spread = np.where(likelihood.marginal, spread, 4)
    pairs = 4 if distance.shape[1] <= FEW_ROWS else 1
    moves = np.random.default_rng(0).standard_normal((pairs, len(roles))) * spread
    moves *= np.array([1, 2, 0.5, 3])[:pairs, None]
    if pairs > 1 and scales.any():  # One more lets a few rows have a scale of their own.
        moves = np.vstack([moves, 4 * scales * moves[0] / np.linalg.norm(moves[0, scales])])
    guesses = [orders.guess, trimmed.summit.params]
    guesses += [orders.start + sign * move * orders.goal.free for move in moves for sign in (1, -1)]
    lanes = np.repeat(np.arange(count), len(guesses))
    return lanes, rows_of(orders, lanes)._replace(
        guess=np.stack(guesses, 1).reshape(len(lanes), -1)
    )


def best_of(lanes: np.ndarray, summit: Summit, weight: np.ndarray) -> np.ndarray:
    """Per lane, the highest of its searches; among equals, one that ended well."""
    height = np.nan_to_num(summit.objective / weight, nan=-np.inf)
    height += 1e-9 * (summit.status != Status.UNFINISHED) + 1e-13 * (
        summit.status == Status.CONVERGED
    )
    height = height.reshape(lanes[-1] + 1, -1)
    return height.argmax(1) + height.shape[1] * np.arange(len(height))
