"""The estimator of every frame-level call: a quick pass over all lanes, then care where needed."""

from typing import Any

import numpy as np

from ordjax.core import coordinates as standardise
from ordjax.core.coordinates import Coordinates
from ordjax.core.newton import Status
from ordjax.engine.ascent import Ascent, prepare
from ordjax.engine.batch import Batch, rows_of, rows_of_shared, with_rows
from ordjax.engine.careful import solve_carefully
from ordjax.engine.kernel import Order
from ordjax.engine.levels import Census, take_census
from ordjax.engine.orders import effective_parameters, from_margins, make_orders, unpenalised
from ordjax.engine.plan import plan_for
from ordjax.engine.restarts import has_loose_association
from ordjax.engine.task import CONVERGED, ONE_LEVEL, Options, Solution, Standard, Task, report

_QUICK_ITERATIONS = 11
_WORST_INFLATION = 1e7
"""Past this variance inflation, centring alone leaves too few digits for the standard errors."""
_PILOT_FROM = 16_000


def solve(task: Task, batch: Batch, options: Options = Options()) -> Solution:  # noqa: B008
    """Fit every lane. Nothing is raised or warned: each lane has its status."""
    options = options._replace(penalty=options.penalty or task.penalty)
    with np.errstate(all="ignore"):  # Failed lanes hold NaN and inf until their status is set.
        census = take_census(task.likelihood, batch, options.held)
        solution = _cascade(task, batch, census, options)
    blank = solution.dropped | ~census.usable[:, None]
    return solution._replace(
        params=np.where(blank, np.nan, solution.params),
        se=np.where(blank, np.nan, solution.se),
        loglik=np.where(census.usable, solution.loglik, np.nan),
        status=np.where(census.usable, solution.status, ONE_LEVEL),
        root=solution.root if options.detailed else None,
        present=np.concatenate(census.counts, axis=1) > 0 if options.detailed else None,
    )


def _cascade(task: Task, batch: Batch, census: Census, options: Options) -> Solution:
    """Each way of fitting hands the lanes that it cannot settle to a slower and surer one."""
    if task.firth or (task.likelihood.can_have_several_maxima and not options.local):
        rows = batch.rectangle(np.arange(len(batch)))
        return solve_carefully(_for_few(task, batch, len(batch)), rows, census, options.penalty)
    solution, settled = _solve_quickly(task, batch, census, options)
    rest = np.flatnonzero(~settled & census.usable)
    if not len(rest):
        return solution
    guess, penalty = rows_of_shared((options.guess, options.penalty), rest)
    census, few = rows_of(census, rest), _for_few(task, batch, len(rest))
    if task.plan.style.own is None:
        better = solve_carefully(few, batch.rectangle(rest), census, penalty)
    else:  # These may only lack a level, which lanes that share y cannot.
        options = options._replace(guess=guess, penalty=penalty)
        better = _cascade(few, batch.take(rest), census, options)
    if len(rest) == len(batch):
        return better
    return with_rows(solution._replace(standard=None), rest, better._replace(standard=None))


def _for_few(task: Task, batch: Batch, lanes: int) -> Task:
    """The task for lanes that are not worth the compilation of a style for many."""
    if task.plan.style.own is None:
        return task
    return task._replace(plan=plan_for(task.likelihood, int(batch.sizes[0]), min(lanes, 255)))


def _solve_quickly(
    task: Task, batch: Batch, census: Census, options: Options
) -> tuple[Solution, np.ndarray]:
    """Newton's method in coordinates that the lanes share, and the lanes for which that will do."""
    likelihood, lanes = task.likelihood, np.arange(len(batch))
    sample = batch.sample(128)
    coordinates = standardise.robust(likelihood, sample, linear=options.penalty is not None)
    ascent = prepare(batch, coordinates, task.plan)
    start = standardise.start(likelihood, census.counts, sample.mean(1))
    orders = make_orders(likelihood, census, coordinates, start, ascent.largest, options.penalty)
    if options.guess is not None:
        guess, _ = coordinates.inverse().restore(
            likelihood, np.where(census.free, options.guess, 0)
        )
        orders = orders._replace(guess=np.where(np.isfinite(guess).all(1)[:, None], guess, start))
    else:
        orders = _first_guess(task, batch, ascent, coordinates, orders)
    complete: Any = np.ones(len(batch), bool)
    if task.plan.style.own is not None:
        complete = np.concatenate(census.counts, axis=1).all(1)
    # Lanes in step wait for the slowest, so one that is not closing in leaves early.
    hurried = np.full(len(batch), np.inf if task.plan.style.width > 1 else 0)
    goal = orders.goal._replace(free=census.free & complete[:, None], negligible=hurried)
    found = ascent.climb(lanes, orders._replace(goal=goal), _QUICK_ITERATIONS)

    summit, information = found.summit, found.found.information
    root = summit.root * census.free[..., None]
    variance = np.einsum("lij,lij->li", root, root)[:, likelihood.band :]
    inflation = (variance * np.einsum("lii->li", information.corner)).max(1, initial=0)
    settled = (summit.status == Status.CONVERGED) & (inflation < _WORST_INFLATION) & complete
    if not options.local:
        settled &= ~has_loose_association(likelihood, root, orders.goal.reach)
    standard = Standard(
        Coordinates(coordinates.centre[None], coordinates.scale[None]),
        summit.params,
        root,
        information,
    )
    solution = Solution(
        **report(likelihood, standard, summit.band_variance),
        loglik=unpenalised(orders, found),
        nobs=census.weight,
        df=effective_parameters(orders, root),
        status=np.full(len(batch), CONVERGED),
        iterations=summit.iterations,
        dropped=~census.free,
        confounded=np.zeros_like(census.free),
        constrained=np.zeros(len(batch), bool),
        tight=found.invalid,
        standard=standard,
    )
    return solution, settled & ~(found.invalid.any(1) & task.constrain)


def _first_guess(
    task: Task, batch: Batch, ascent: Ascent, coordinates: Coordinates, orders: Order
) -> Order:
    """Start a long data set from the fit of a part of it, and two outcomes from their margins."""
    likelihood, lanes = task.likelihood, np.arange(len(batch))
    if len(batch) == 1 and batch.sizes[0] >= max(_PILOT_FROM, 200 * likelihood.size):
        stride = int(np.clip(batch.sizes[0] // max(3000, 40 * likelihood.size), 5, 23)) | 1
        part = batch.thinned(stride)
        census = take_census(likelihood, part, ~orders.goal.free)
        if (census.free == orders.goal.free).all():
            goal = orders.goal._replace(
                weight=census.weight,
                penalty=orders.goal.penalty / stride,
                tilt=orders.goal.tilt / stride,
            )
            pilot = prepare(part, coordinates, task.plan)
            first = _first_guess(task, part, pilot, coordinates, orders._replace(goal=goal))
            summit = pilot.climb(lanes, first, _QUICK_ITERATIONS, False).summit
            if summit.status[0] == Status.CONVERGED:
                return orders._replace(guess=summit.params)
    return from_margins(likelihood, ascent, lanes, orders, 2)
