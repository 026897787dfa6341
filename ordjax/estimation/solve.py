"""The estimator of every frame-level call: Newton's method on all data sets, then a fallback."""

import numpy as np

from ordjax.backend.backends import prepare
from ordjax.backend.batch import Batch, select, select_shared, with_replaced
from ordjax.backend.replicates import Guess, Replicates
from ordjax.core import coordinates as standardise
from ordjax.core.coordinates import Coordinates
from ordjax.estimation.fallback import solve_carefully
from ordjax.estimation.identification import ObservedLevels, observed_levels
from ordjax.estimation.objective import (
    make_problems,
)
from ordjax.estimation.ordinary import QUICK_STEPS, judge
from ordjax.estimation.pilot import first_guess
from ordjax.estimation.replicate_fits import fit_replicates
from ordjax.estimation.solution import (
    ONE_LEVEL,
    Estimator,
    Overrides,
    Solution,
)
from ordjax.estimation.variances import as_reported, off_zero


def solve(
    estimator: Estimator,
    data: Batch | Replicates,
    overrides: Overrides = Overrides(),  # noqa: B008
) -> Solution:
    """Fit every data set. Nothing is raised or warned: each has its status."""
    overrides = overrides._replace(penalty=overrides.penalty or estimator.penalty)
    if isinstance(data, Batch):
        return _solve_batch(estimator, data, overrides)
    if estimator.resident is None:
        return _solve_written_out(estimator, data, slice(None), overrides)
    solution, settled = fit_replicates(estimator, data, overrides)
    if not len(rest := np.flatnonzero(~settled)):
        return solution
    guess = overrides.guess
    overrides = overrides._replace(
        guess=guess if isinstance(guess, Guess) else select_shared(guess, rest),
        fixed=select_shared(overrides.fixed, rest),
    )
    better = _solve_written_out(
        estimator.for_remainder(data.size, len(rest)), data, rest, overrides
    )
    return with_replaced(solution, rest, better._replace(standard=None))


def _solve_written_out(
    estimator: Estimator, replicates: Replicates, which: np.ndarray | slice, overrides: Overrides
) -> Solution:
    changes = replicates.changes(which)
    if isinstance(overrides.guess, Guess):
        with np.errstate(all="ignore"):
            overrides = overrides._replace(guess=overrides.guess.at(changes))
    solution = _solve_batch(estimator, replicates.batch(changes), overrides)
    return solution._replace(summary=changes.summary)


def _solve_batch(estimator: Estimator, batch: Batch, overrides: Overrides) -> Solution:
    with np.errstate(all="ignore"):  # Failed fits hold NaN and inf until their status is set.
        observed = observed_levels(estimator.likelihood, batch, overrides.fixed)
        solution = _cascade(estimator, batch, observed, overrides)
        if effects := estimator.likelihood.effects:
            largest = np.array([abs(column).max() for column in batch.x], float)
            solution = as_reported(effects, solution, largest)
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
        return solve_carefully(estimator, rows, observed, overrides.penalty)
    solution, settled = _solve_quickly(estimator, batch, observed, overrides)
    rest = np.flatnonzero(~settled & observed.usable)
    if not len(rest):
        return solution
    rows, penalty = batch.rectangle(rest), select_shared(overrides.penalty, rest)
    remainder = estimator.for_remainder(rows.y.shape[-1], len(rest))
    better = solve_carefully(remainder, rows, select(observed, rest), penalty)
    if len(rest) == len(batch):
        return better
    return with_replaced(solution._replace(standard=None), rest, better._replace(standard=None))


def _solve_quickly(
    estimator: Estimator, batch: Batch, observed: ObservedLevels, overrides: Overrides
) -> tuple[Solution, np.ndarray]:
    """Newton's method in coordinates that the data sets share, and those that it settles."""
    likelihood, datasets = estimator.likelihood, np.arange(len(batch))
    sample = batch.sample(128)
    coordinates = standardise.median_scaling(
        likelihood, sample, linear=overrides.penalty is not None, free=observed.free
    )
    backend = prepare(batch, coordinates, estimator.plan)
    start = standardise.start(likelihood, observed.counts, sample.mean(1))
    problems = make_problems(
        likelihood, observed, coordinates, start, backend.max_abs_columns, overrides.penalty
    )
    if overrides.guess is not None:
        guess, _ = coordinates.inverse().restore(
            likelihood, np.where(observed.free, overrides.guess, 0)
        )
        problems = problems._replace(
            guess=off_zero(likelihood, np.where(np.isfinite(guess).all(1)[:, None], guess, start))
        )
    else:
        problems = first_guess(estimator, batch, backend, coordinates, problems)
    result = backend.maximise(datasets, problems, QUICK_STEPS)
    shared = Coordinates(coordinates.centre[None], coordinates.scale[None])
    verdict, standard = judge(
        likelihood, shared, problems.criterion, result, overrides.local, estimator.constrain
    )
    solution = verdict.as_solution(~observed.free)
    return solution._replace(nobs=observed.weight, standard=standard), verdict.settled
