"""The estimator of every frame-level call: a quick pass over all lanes, then care where needed."""

from typing import Any

import numpy as np

from ordjax.backend.backends import Backend, prepare
from ordjax.backend.batch import Batch, select, select_shared, with_replaced
from ordjax.backend.problem import Problem
from ordjax.core import coordinates as standardise
from ordjax.core.coordinates import Coordinates
from ordjax.core.newton import Status
from ordjax.estimation.fallback import solve_carefully
from ordjax.estimation.identification import ObservedLevels, observed_levels
from ordjax.estimation.multistart import has_loose_association
from ordjax.estimation.objective import (
    effective_parameters,
    from_margins,
    make_problems,
    unpenalised,
)
from ordjax.estimation.solution import (
    CONVERGED,
    ONE_LEVEL,
    Estimator,
    Overrides,
    Solution,
    Standardised,
    report,
)

_QUICK_ITERATIONS = 11
_WORST_INFLATION = 1e7
"""Past this variance inflation, centring alone leaves too few digits for the standard errors."""
_PILOT_FROM = 16_000


def solve(estimator: Estimator, batch: Batch, overrides: Overrides = Overrides()) -> Solution:  # noqa: B008
    """Fit every lane. Nothing is raised or warned: each lane has its status."""
    overrides = overrides._replace(penalty=overrides.penalty or estimator.penalty)
    with np.errstate(all="ignore"):  # Failed lanes hold NaN and inf until their status is set.
        observed = observed_levels(estimator.likelihood, batch, overrides.fixed)
        solution = _cascade(estimator, batch, observed, overrides)
    blank = solution.dropped | ~observed.usable[:, None]
    return solution._replace(
        params=np.where(blank, np.nan, solution.params),
        se=np.where(blank, np.nan, solution.se),
        loglik=np.where(observed.usable, solution.loglik, np.nan),
        status=np.where(observed.usable, solution.status, ONE_LEVEL),
        cov_factor=solution.cov_factor if overrides.detailed else None,
        present=np.concatenate(observed.counts, axis=1) > 0 if overrides.detailed else None,
    )


def _cascade(
    estimator: Estimator, batch: Batch, observed: ObservedLevels, overrides: Overrides
) -> Solution:
    """Each way of fitting hands the lanes that it cannot settle to a slower and surer one."""
    if estimator.firth or (estimator.likelihood.can_have_several_maxima and not overrides.local):
        rows = batch.rectangle(np.arange(len(batch)))
        return solve_carefully(
            _for_few(estimator, batch, len(batch)), rows, observed, overrides.penalty
        )
    solution, settled = _solve_quickly(estimator, batch, observed, overrides)
    rest = np.flatnonzero(~settled & observed.usable)
    if not len(rest):
        return solution
    guess, penalty = select_shared((overrides.guess, overrides.penalty), rest)
    observed, few = select(observed, rest), _for_few(estimator, batch, len(rest))
    if not estimator.plan.needs_every_level:
        better = solve_carefully(few, batch.rectangle(rest), observed, penalty)
    else:  # These may only lack a level, which lanes that share y cannot.
        overrides = overrides._replace(guess=guess, penalty=penalty)
        better = _cascade(few, batch.take(rest), observed, overrides)
    if len(rest) == len(batch):
        return better
    return with_replaced(solution._replace(standard=None), rest, better._replace(standard=None))


def _for_few(estimator: Estimator, batch: Batch, lanes: int) -> Estimator:
    return estimator._replace(plan=estimator.plan.for_remainder(int(batch.sizes[0]), lanes))


def _solve_quickly(
    estimator: Estimator, batch: Batch, observed: ObservedLevels, overrides: Overrides
) -> tuple[Solution, np.ndarray]:
    """Newton's method in coordinates that the lanes share, and the lanes for which that will do."""
    likelihood, lanes = estimator.likelihood, np.arange(len(batch))
    sample = batch.sample(128)
    coordinates = standardise.median_scaling(
        likelihood, sample, linear=overrides.penalty is not None
    )
    backend = prepare(batch, coordinates, estimator.plan)
    start = standardise.start(likelihood, observed.counts, sample.mean(1))
    problems = make_problems(
        likelihood, observed, coordinates, start, backend.largest, overrides.penalty
    )
    if overrides.guess is not None:
        guess, _ = coordinates.inverse().restore(
            likelihood, np.where(observed.free, overrides.guess, 0)
        )
        problems = problems._replace(
            guess=np.where(np.isfinite(guess).all(1)[:, None], guess, start)
        )
    else:
        problems = _first_guess(estimator, batch, backend, coordinates, problems)
    complete: Any = np.ones(len(batch), bool)
    if estimator.plan.needs_every_level:
        complete = np.concatenate(observed.counts, axis=1).all(1)
    # Lanes in step wait for the slowest, so one that is not closing in leaves early.
    hurried = np.full(len(batch), np.inf if estimator.plan.in_step else 0)
    criterion = problems.criterion._replace(
        free=observed.free & complete[:, None], negligible=hurried
    )
    found = backend.maximise(lanes, problems._replace(criterion=criterion), _QUICK_ITERATIONS)

    endpoint, information = found.endpoint, found.derivatives.information
    cov_factor = endpoint.cov_factor * observed.free[..., None]
    variance = np.einsum("lij,lij->li", cov_factor, cov_factor)[:, likelihood.band :]
    inflation = (variance * np.einsum("lii->li", information.dense_block)).max(1, initial=0)
    settled = (endpoint.status == Status.CONVERGED) & (inflation < _WORST_INFLATION) & complete
    if not overrides.local:
        settled &= ~has_loose_association(likelihood, cov_factor, problems.criterion.max_abs_x)
    standard = Standardised(
        Coordinates(coordinates.centre[None], coordinates.scale[None]),
        endpoint.params,
        cov_factor,
        information,
    )
    solution = Solution(
        **report(likelihood, standard, endpoint.band_variance),
        loglik=unpenalised(problems, found),
        nobs=observed.weight,
        df=effective_parameters(problems, cov_factor),
        status=np.full(len(batch), CONVERGED),
        iterations=endpoint.iterations,
        dropped=~observed.free,
        aliased=np.zeros_like(observed.free),
        confounded=np.zeros_like(observed.free),
        constrained=np.zeros(len(batch), bool),
        active=found.invalid,
        standard=standard,
    )
    return solution, settled & ~(found.invalid.any(1) & estimator.constrain)


def _first_guess(
    estimator: Estimator,
    batch: Batch,
    backend: Backend,
    coordinates: Coordinates,
    problems: Problem,
) -> Problem:
    """Start a long data set from the fit of a part of it, and two outcomes from their margins."""
    likelihood, lanes = estimator.likelihood, np.arange(len(batch))
    if len(batch) == 1 and batch.sizes[0] >= max(_PILOT_FROM, 200 * likelihood.size):
        stride = int(np.clip(batch.sizes[0] // max(3000, 40 * likelihood.size), 5, 23)) | 1
        part = batch.thinned(stride)
        observed = observed_levels(likelihood, part, ~problems.criterion.free)
        if (observed.free == problems.criterion.free).all():
            criterion = problems.criterion._replace(
                weight=observed.weight,
                penalty=problems.criterion.penalty / stride,
                linear_term=problems.criterion.linear_term / stride,
            )
            pilot = prepare(part, coordinates, estimator.plan)
            first = _first_guess(
                estimator, part, pilot, coordinates, problems._replace(criterion=criterion)
            )
            endpoint = pilot.maximise(lanes, first, _QUICK_ITERATIONS, False).endpoint
            if endpoint.status[0] == Status.CONVERGED:
                return problems._replace(guess=endpoint.params)
    return from_margins(likelihood, backend, lanes, problems, 2)
