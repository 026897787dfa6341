"""From a task to the kernel's orders."""

import numpy as np

from ordjax.core.coordinates import Coordinates, reach
from ordjax.core.likelihood import Likelihood
from ordjax.core.newton import Goal
from ordjax.engine.ascent import Ascent
from ordjax.engine.kernel import Order, Report
from ordjax.engine.levels import Census
from ordjax.engine.task import Quadratic


def make_orders(
    likelihood: Likelihood,
    census: Census,
    coordinates: Coordinates | None,
    start: np.ndarray,
    largest: np.ndarray,
    penalty: Quadratic | None,
) -> Order:
    lanes, band, rest = len(start), likelihood.band, likelihood.size - likelihood.band
    matrix, tilt = np.zeros((rest, rest)), np.zeros(rest)
    if penalty is not None and coordinates is not None:
        unit = np.broadcast_to(
            np.eye(likelihood.size, rest, -band),
            (*coordinates.centre.shape[:-1], likelihood.size, rest),
        )
        to_user = coordinates.restore(likelihood, np.zeros(unit.shape[:-1]), unit)[1][..., band:, :]
        matrix = eliminated(penalty.matrix, census.free[:, band:])
        matrix, tilt = to_user.mT @ matrix @ to_user, (penalty.tilt[:, None] @ to_user)[:, 0]
    goal = Goal(
        census.free,
        np.broadcast_to(reach(likelihood, largest), start.shape),
        np.where(census.weight > 0, census.weight, 1),
        np.broadcast_to(matrix, (lanes, rest, rest)),
        np.broadcast_to(tilt, (lanes, rest)),
        np.zeros(lanes),
    )
    return Order(start, start, goal, census.bounds)


def eliminated(matrix: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """A penalty minimised over the parameters not kept, so that it bridges a missing cut."""
    if kept.all():
        return matrix
    towards = matrix * ~kept[..., None, :]
    return (
        matrix - towards @ np.linalg.pinv(towards * ~kept[..., None], hermitian=True) @ towards.mT
    )


def from_margins(
    likelihood: Likelihood, ascent: Ascent, lanes: np.ndarray, orders: Order, limit: int
) -> Order:
    """Guess the marginal fits, which are the maximum when the association is held at zero."""
    if likelihood.association is None:
        return orders
    goal = orders.goal._replace(free=orders.goal.free & likelihood.marginal)
    summit = ascent.climb(lanes, orders._replace(goal=goal), limit, False).summit
    return orders._replace(guess=summit.params + np.nan_to_num(summit.step))


def unpenalised(orders: Order, report: Report) -> np.ndarray:
    """The log-likelihood at the summit."""
    goal, summit = orders.goal, report.summit
    rest = summit.params[:, summit.params.shape[1] - goal.tilt.shape[1] :]
    pull = np.einsum("lij,lj->li", goal.penalty, rest)
    return summit.objective + np.einsum("li,li->l", pull / 2 - goal.tilt, rest)


def effective_parameters(orders: Order, root: np.ndarray) -> np.ndarray:
    """The trace of the information over the penalised information."""
    goal = orders.goal
    rest = root[:, root.shape[1] - goal.tilt.shape[1] :]
    return goal.free.sum(1) - (
        ((goal.penalty @ rest) * rest).sum((1, 2)) if goal.penalty.any() else 0.0
    )
