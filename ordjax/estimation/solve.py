"""The estimator of every frame-level call: Newton's method on all data sets, then a fallback."""

import numpy as np

from ordjax.backend.backends import Backend, prepare
from ordjax.backend.batch import Batch, select, select_shared, with_replaced
from ordjax.backend.problem import Problem
from ordjax.core import coordinates as standardise
from ordjax.core.coordinates import Coordinates
from ordjax.core.newton import Status
from ordjax.estimation.fallback import solve_carefully
from ordjax.estimation.identification import ObservedLevels, observed_levels
from ordjax.estimation.multistart import has_weak_association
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
    in_user_units,
)

_QUICK_STEPS = 11
_WORST_INFLATION = 1e7
"""Past this variance inflation, centring alone leaves too few digits for the standard errors."""
_PILOT_FROM = 16_000
"""From so many rows, a fit to some of them is a start that saves time."""


def solve(estimator: Estimator, batch: Batch, overrides: Overrides = Overrides()) -> Solution:  # noqa: B008
    """Fit every data set. Nothing is raised or warned: each has its status."""
    overrides = overrides._replace(penalty=overrides.penalty or estimator.penalty)
    with np.errstate(all="ignore"):  # Failed fits hold NaN and inf until their status is set.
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
    """Each method hands the data sets that it cannot settle to a slower and surer one."""
    if estimator.firth or (estimator.likelihood.can_have_several_maxima and not overrides.local):
        rows = batch.rectangle(np.arange(len(batch)))
        estimator = _replanned(estimator, batch, len(batch))
        return solve_carefully(estimator, rows, observed, overrides.penalty)
    solution, settled = _solve_quickly(estimator, batch, observed, overrides)
    rest = np.flatnonzero(~settled & observed.usable)
    if not len(rest):
        return solution
    guess, penalty = select_shared((overrides.guess, overrides.penalty), rest)
    observed, remainder = select(observed, rest), _replanned(estimator, batch, len(rest))
    if not estimator.plan.needs_every_level:
        better = solve_carefully(remainder, batch.rectangle(rest), observed, penalty)
    else:  # These may merely lack a level, which the new plan allows.
        overrides = overrides._replace(guess=guess, penalty=penalty)
        better = _cascade(remainder, batch.take(rest), observed, overrides)
    if len(rest) == len(batch):
        return better
    return with_replaced(solution._replace(standard=None), rest, better._replace(standard=None))


def _replanned(estimator: Estimator, batch: Batch, count: int) -> Estimator:
    return estimator._replace(plan=estimator.plan.for_remainder(int(batch.sizes[0]), count))


def _solve_quickly(
    estimator: Estimator, batch: Batch, observed: ObservedLevels, overrides: Overrides
) -> tuple[Solution, np.ndarray]:
    """Newton's method in coordinates that the data sets share, and those that it settles.

    They have converged to a valid, well-conditioned maximum that has no likely rival.
    """
    likelihood, datasets = estimator.likelihood, np.arange(len(batch))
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
    complete = np.ones(len(batch), bool)
    if estimator.plan.needs_every_level:
        complete = np.concatenate(observed.counts, axis=1).min(1) > 0
    # Data sets in step wait for the slowest, so one that is not closing in stops early.
    negligible = np.full(len(batch), np.inf if estimator.plan.in_step else 0)
    criterion = problems.criterion._replace(
        free=observed.free & complete[:, None], negligible=negligible
    )
    result = backend.maximise(datasets, problems._replace(criterion=criterion), _QUICK_STEPS)

    endpoint, information = result.endpoint, result.derivatives.information
    cov_factor = endpoint.cov_factor * observed.free[..., None]
    variance = np.einsum("dij,dij->di", cov_factor, cov_factor)[:, likelihood.band :]
    inflation = (variance * np.einsum("dii->di", information.dense_block)).max(1, initial=0)
    settled = (endpoint.status == Status.CONVERGED) & (inflation < _WORST_INFLATION) & complete
    if not overrides.local:
        # No data set's range exceeds this, and the fallback judges each by its own.
        ranges = 2 * problems.criterion.max_abs_x
        settled &= ~has_weak_association(likelihood, cov_factor, ranges)
    standard = Standardised(
        Coordinates(coordinates.centre[None], coordinates.scale[None]),
        endpoint.params,
        cov_factor,
        information,
    )
    params, se, user_cov_factor = in_user_units(likelihood, standard, endpoint.band_variance)
    solution = Solution(
        params=params,
        se=se,
        point=params,
        loglik=unpenalised(problems, result),
        nobs=observed.weight,
        df=effective_parameters(problems, cov_factor),
        status=np.full(len(batch), CONVERGED),
        iterations=endpoint.iterations,
        dropped=~observed.free,
        aliased=np.zeros_like(observed.free),
        confounded=np.zeros_like(observed.free),
        constrained=np.zeros(len(batch), bool),
        active=result.invalid,
        cov_factor=user_cov_factor,
        standard=standard,
    )
    return solution, settled & ~(result.invalid.any(1) & estimator.constrain)


def _first_guess(
    estimator: Estimator,
    batch: Batch,
    backend: Backend,
    coordinates: Coordinates,
    problems: Problem,
) -> Problem:
    """Start a long data set from the fit of a part of it, and two outcomes from their margins."""
    likelihood, datasets = estimator.likelihood, np.arange(len(batch))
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
            endpoint = pilot.maximise(datasets, first, _QUICK_STEPS, False).endpoint
            if endpoint.status[0] == Status.CONVERGED:
                return problems._replace(guess=endpoint.params)
    return from_margins(likelihood, backend, problems)
