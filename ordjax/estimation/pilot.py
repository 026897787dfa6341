"""The start of a long data set's search, from a fit to some of its rows."""

import numpy as np

from ordjax.backend.backends import Backend, evaluate_at, prepare
from ordjax.backend.batch import Batch
from ordjax.backend.problem import Problem, SolveResult
from ordjax.core.coordinates import Coordinates
from ordjax.core.newton import Status
from ordjax.estimation.identification import observed_levels
from ordjax.estimation.objective import first_steps
from ordjax.estimation.ordinary import QUICK_STEPS
from ordjax.estimation.solution import Estimator

_PILOT_FROM = 16_000
"""From so many rows, a fit to some of them is a start that saves time."""
_ONE = np.arange(1)


def first_guess(
    estimator: Estimator,
    batch: Batch,
    backend: Backend,
    coordinates: Coordinates,
    problems: Problem,
) -> Problem:
    """Start a long data set from the fit of a part of it, and two outcomes from their margins."""
    likelihood, size = estimator.likelihood, batch.sizes[0]
    is_long = len(batch) == 1 and size >= max(_PILOT_FROM, 200 * likelihood.size)
    wanted = is_long and estimator.plan.pilots_pay
    guess = _from_pilot(estimator, batch, backend, coordinates, problems) if wanted else None
    return (
        first_steps(likelihood, backend, problems)
        if guess is None
        else problems._replace(guess=guess)
    )


def _from_pilot(
    estimator: Estimator, batch: Batch, backend: Backend, coordinates: Coordinates, problem: Problem
) -> np.ndarray | None:
    """None if the pilot lacks a level, or has no maximum."""
    likelihood, criterion = estimator.likelihood, problem.criterion
    stride = int(np.clip(batch.sizes[0] // max(3000, 40 * likelihood.size), 5, 23)) | 1
    part = batch.thinned(stride)
    observed = observed_levels(likelihood, part, ~criterion.free)
    if (observed.free != criterion.free).any():
        return None
    criterion = criterion._replace(
        weight=observed.weight,
        penalty=criterion.penalty / stride,
        linear_term=criterion.linear_term / stride,
    )
    pilot = prepare(part, coordinates, estimator.plan)
    own = first_guess(estimator, part, pilot, coordinates, problem._replace(criterion=criterion))
    if (fitted := _rough_fit(pilot, own)) is None:
        return None
    if likelihood.band:
        return fitted.endpoint.params + fitted.endpoint.step
    whole = evaluate_at(backend, _ONE, problem, fitted.endpoint.params)
    return _past_newtons_step(whole, pilot, own, fitted, stride)


def _rough_fit(pilot: Backend, problem: Problem) -> SolveResult | None:
    """Three evaluations do, if the next step would be lost in the pilot's own sampling error."""
    fitted = pilot.maximise(_ONE, problem, 3, False)
    end = fitted.endpoint
    if end.damping[0] == 0 and 0 <= end.step[0] @ fitted.derivatives.gradient[0] < 1:
        return fitted
    onward = problem._replace(guess=end.params + np.nan_to_num(end.step))
    fitted = pilot.maximise(_ONE, onward, QUICK_STEPS, False)
    return fitted if fitted.endpoint.status[0] == Status.CONVERGED else None


def _past_newtons_step(
    whole: SolveResult, pilot: Backend, problem: Problem, fitted: SolveResult, stride: int
) -> np.ndarray:
    """The maximum of a function with all the rows' gradient and Hessian at the pilot's estimate,
    and with the pilot's higher derivatives. It errs far less than Newton's step, and saves a pass.
    """
    point, criterion = fitted.endpoint.params, problem.criterion
    every, own = whole.derivatives, fitted.derivatives
    curvature = every.information.dense_block / stride - own.information.dense_block
    slope = every.gradient / stride - own.gradient + np.matvec(curvature, point)
    criterion = criterion._replace(
        penalty=criterion.penalty + curvature, linear_term=criterion.linear_term + slope
    )
    stepped = problem._replace(start=point, guess=point + whole.endpoint.step, criterion=criterion)
    end = pilot.maximise(_ONE, stepped, 1, False).endpoint
    guess = end.params + end.step
    return guess if np.isfinite(guess).all() else point
