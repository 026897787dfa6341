"""The penalised log-likelihood that a backend maximises, and what follows from its maximum."""

from typing import Any

import numpy as np

from ordjax.backend.backends import Backend
from ordjax.backend.problem import Problem
from ordjax.core.arrays import AnyArray
from ordjax.core.coordinates import Coordinates, max_abs_x
from ordjax.core.likelihood import Likelihood
from ordjax.core.newton import Criterion, NewtonResult
from ordjax.estimation.identification import ObservedLevels
from ordjax.estimation.solution import Quadratic
from ordjax.estimation.variances import from_fixed_fit


def make_problems(
    likelihood: Likelihood,
    observed: ObservedLevels,
    coordinates: Coordinates | None,
    start: np.ndarray,
    largest: np.ndarray,
    penalty: Quadratic | None,
) -> Problem:
    """One problem per data set, with the penalty carried to standard coordinates.

    `start` is (data sets, parameters), and `largest` each standard column's largest absolute value.
    """
    count, band, rest = len(start), likelihood.band, likelihood.size - likelihood.band
    matrix, linear_term = np.zeros((rest, rest)), np.zeros(rest)
    if penalty is not None and coordinates is not None:
        unit = np.broadcast_to(
            np.eye(likelihood.size, rest, -band),
            (*coordinates.centre.shape[:-1], likelihood.size, rest),
        )
        to_user = coordinates.restore(likelihood, np.zeros(unit.shape[:-1]), unit)[1][..., band:, :]
        matrix = eliminated(penalty.matrix, observed.free[:, band:])
        matrix = to_user.mT @ matrix @ to_user
        linear_term = (penalty.linear_term[:, None] @ to_user)[:, 0]
    criterion = Criterion(
        observed.free,
        np.broadcast_to(max_abs_x(likelihood, largest), start.shape),
        np.where(observed.weight > 0, observed.weight, 1),
        np.broadcast_to(matrix, (count, rest, rest)),
        np.broadcast_to(linear_term, (count, rest)),
        np.zeros(count),
    )
    return Problem(start, start, criterion, observed.level_maps)


def eliminated(matrix: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """A penalty minimised over the parameters not kept: its Schur complement.

    So a penalty on neighbouring cuts bridges a cut that is absent.
    """
    if kept.all():
        return matrix
    cross = matrix * ~kept[..., None, :]
    return matrix - cross @ np.linalg.pinv(cross * ~kept[..., None], hermitian=True) @ cross.mT


def first_steps(likelihood: Likelihood, backend: Backend, problems: Problem) -> Problem:
    """Guess from a simpler model: one without random effects, or without the association."""
    if likelihood.effects:
        return from_fixed_fit(likelihood, backend, problems)
    if likelihood.association is None:
        return problems
    criterion = problems.criterion._replace(free=problems.criterion.free & likelihood.marginal)
    datasets, margins = np.arange(len(problems.start)), problems._replace(criterion=criterion)
    endpoint = backend.maximise(datasets, margins, 2, False).endpoint
    return problems._replace(guess=endpoint.params + np.nan_to_num(endpoint.step))


def unpenalised(criterion: Criterion, endpoint: NewtonResult) -> Any:
    """The log-likelihood at the endpoint: the objective with its penalty added back."""
    rest = endpoint.params[..., endpoint.params.shape[-1] - criterion.linear_term.shape[-1] :]
    gradient = (criterion.penalty * rest[..., None, :]).sum(-1)
    return endpoint.objective + ((gradient / 2 - criterion.linear_term) * rest).sum(-1)


def effective_parameters(criterion: Criterion, cov_factor: AnyArray) -> Any:
    """trace(H (H + P)^-1), for the information H and the penalty matrix P."""
    rest = cov_factor[..., cov_factor.shape[-2] - criterion.linear_term.shape[-1] :, :]
    if isinstance(criterion.penalty, np.ndarray) and not criterion.penalty.any():
        return criterion.free.sum(-1) - 0.0
    return criterion.free.sum(-1) - ((criterion.penalty @ rest) * rest).sum((-2, -1))
