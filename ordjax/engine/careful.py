"""The slower estimator, for data sets that plain Newton's method does not settle."""

from typing import NamedTuple

import numpy as np

from ordjax.core import coordinates as standardise
from ordjax.core.likelihood import Likelihood, Rows
from ordjax.core.newton import Status
from ordjax.engine.ascent import Ascent, prepare
from ordjax.engine.batch import Batch, rows_of, rows_of_shared, with_rows
from ordjax.engine.boundary import constrain
from ordjax.engine.kernel import Order, Report
from ordjax.engine.levels import Census
from ordjax.engine.orders import effective_parameters, from_margins, make_orders, unpenalised
from ordjax.engine.plan import power_of_two
from ordjax.engine.restarts import Searches, best_of, climb_from_several, has_loose_association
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
from ordjax.engine.whitening import EXTREME, Whitened, whiten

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


class _Ends(NamedTuple):
    """Where searches ended."""

    orders: Order
    found: Report
    constrained: np.ndarray
    tight: np.ndarray
    ordinary_root: np.ndarray
    """That of the information without the barrier."""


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
    loose = has_loose_association(likelihood, root, ends.orders.goal.reach)
    return _verdict(likelihood, white, census, ends, rows.x.shape[2]), loose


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
    return Searches(lanes, orders, found)


def _within_constraint(
    task: Task, rows: Rows, lanes: np.ndarray, orders: Order, found: Report
) -> _Ends:
    tight, root = found.invalid, found.summit.root.copy()
    constrained = tight.any(1) & task.constrain
    if len(bound := np.flatnonzero(constrained)):
        own = rows_of(rows, lanes[bound])
        inside, root[bound] = constrain(
            task, own, rows_of(orders, bound), found.summit.params[bound]
        )
        found, tight[bound] = with_rows(found, bound, inside), inside.slack < 1e-6
    return _Ends(orders, found, constrained, tight, root)


def _verdict(
    likelihood: Likelihood, white: Whitened, census: Census, ends: _Ends, size: int
) -> Solution:
    """Each lane's status, and its estimates as far as they are finite."""
    orders, found, constrained, tight, ordinary_root = ends
    summit = found.summit
    steep, flat = _split(likelihood, orders, found, constrained, size)
    separated = flat.any((1, 2))
    usable = constrained & ~separated & np.isfinite(ordinary_root).all((1, 2))
    root = np.where(usable[:, None, None], ordinary_root * census.free[..., None], steep)
    standard = Standard(white.coordinates, summit.params, root, found.found.information)
    user = report(likelihood, standard, summit.band_variance)

    unbounded = np.zeros_like(census.free)
    if separated.any():
        unbounded = _unbounded(likelihood, standard, steep, flat)
    at_top = (summit.status != Status.UNFINISHED) & (summit.damping < 1e-6)
    if any(likelihood.form.scaled):  # This far out, it is rounding that ends a scale's collapse.
        at_top &= abs(summit.params).max(1) < 1e9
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


def _unbounded(
    likelihood: Likelihood, standard: Standard, steep: np.ndarray, flat: np.ndarray
) -> np.ndarray:
    """The parameters that, in the user's units, move more along the flat directions."""
    scales = likelihood.having("scale")

    def spread(directions: np.ndarray, params: np.ndarray = standard.params) -> np.ndarray:
        restored = standard.coordinates.restore(likelihood, params, directions)[1]
        return np.linalg.norm(restored, axis=-1)

    determined = spread(steep)
    unbounded = spread(flat) > determined
    # An infinite scale at the origin takes the whole location with it.
    magnified = determined > 1e4 * spread(steep, standard.params * ~scales)
    infinite = scales & (unbounded | (abs(standard.params) > 10))
    return unbounded | (magnified & infinite.any(1, keepdims=True))


def _reduce_bias(task: Task, rows: Rows, plain: Ascent, orders: Order) -> Report:
    """Solve the adjusted score equations, and report the plain likelihood there."""
    lanes, plan = np.arange(len(orders.start)), task.plan
    # The adjustment needs the whole information, so a long data set cannot go in shards.
    room = max(plan.rows, power_of_two(rows.x.shape[2]))
    plan = plan._replace(rows=room, style=plan.style._replace(firth=True))
    summit = Stacks(Batch.of(rows), None, plan).climb(lanes, orders, ITERATIONS, False).summit
    found = plain.climb(lanes, orders._replace(start=summit.params, guess=summit.params), 1, False)
    status = np.where(summit.status == Status.CONVERGED, Status.CONVERGED, Status.UNFINISHED)
    ended = found.summit._replace(params=summit.params, status=status, iterations=summit.iterations)
    return found._replace(summit=ended)


def _split(
    likelihood: Likelihood, orders: Order, found: Report, constrained: np.ndarray, size: int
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
    # A scale approaches its limit so fast that the steps become negligible on the way.
    of_scales = (root[:, likelihood.having("scale")] ** 2).sum((1, 2))
    trusted &= of_scales * orders.goal.weight < 1e6
    limit = np.where(trusted, 1e10, 1e6)
    # Beside a separation, a barrier holds an undetermined estimate, the more firmly in few rows.
    held = constrained & (variances > limit[:, None]).any(1)
    limit[held] = np.minimum(limit, 1e3 * np.maximum(size, orders.goal.weight))[held]
    is_flat = (variances > limit[:, None])[:, None]
    root = root @ axes
    return root * ~is_flat, root * is_flat
