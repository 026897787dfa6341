"""From a estimator to the kernel's problems."""

import numpy as np

from ordjax.backend.backends import Backend
from ordjax.backend.problem import Problem, SolveResult
from ordjax.core.coordinates import Coordinates, reach
from ordjax.core.likelihood import Likelihood
from ordjax.core.newton import Criterion
from ordjax.estimation.identification import ObservedLevels
from ordjax.estimation.solution import Quadratic


def make_problems(
    likelihood: Likelihood,
    observed: ObservedLevels,
    coordinates: Coordinates | None,
    start: np.ndarray,
    largest: np.ndarray,
    penalty: Quadratic | None,
) -> Problem:
    lanes, band, rest = len(start), likelihood.band, likelihood.size - likelihood.band
    matrix, linear_term = np.zeros((rest, rest)), np.zeros(rest)
    if penalty is not None and coordinates is not None:
        unit = np.broadcast_to(
            np.eye(likelihood.size, rest, -band),
            (*coordinates.centre.shape[:-1], likelihood.size, rest),
        )
        to_user = coordinates.restore(likelihood, np.zeros(unit.shape[:-1]), unit)[1][..., band:, :]
        matrix = eliminated(penalty.matrix, observed.free[:, band:])
        matrix, linear_term = (
            to_user.mT @ matrix @ to_user,
            (penalty.linear_term[:, None] @ to_user)[:, 0],
        )
    criterion = Criterion(
        observed.free,
        np.broadcast_to(reach(likelihood, largest), start.shape),
        np.where(observed.weight > 0, observed.weight, 1),
        np.broadcast_to(matrix, (lanes, rest, rest)),
        np.broadcast_to(linear_term, (lanes, rest)),
        np.zeros(lanes),
    )
    return Problem(start, start, criterion, observed.level_maps)


def eliminated(matrix: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """A penalty minimised over the parameters not kept, so that it bridges a missing cut."""
    if kept.all():
        return matrix
    towards = matrix * ~kept[..., None, :]
    return (
        matrix - towards @ np.linalg.pinv(towards * ~kept[..., None], hermitian=True) @ towards.mT
    )


def from_margins(
    likelihood: Likelihood, backend: Backend, lanes: np.ndarray, problems: Problem, limit: int
) -> Problem:
    """Guess the marginal fits, which are the maximum when the association is fixed at zero."""
    if likelihood.association is None:
        return problems
    criterion = problems.criterion._replace(free=problems.criterion.free & likelihood.marginal)
    endpoint = backend.maximise(
        lanes, problems._replace(criterion=criterion), limit, False
    ).endpoint
    return problems._replace(guess=endpoint.params + np.nan_to_num(endpoint.step))


def unpenalised(problems: Problem, report: SolveResult) -> np.ndarray:
    """The log-likelihood at the endpoint."""
    criterion, endpoint = problems.criterion, report.endpoint
    rest = endpoint.params[:, endpoint.params.shape[1] - criterion.linear_term.shape[1] :]
    pull = np.einsum("lij,lj->li", criterion.penalty, rest)
    return endpoint.objective + np.einsum("li,li->l", pull / 2 - criterion.linear_term, rest)


def effective_parameters(problems: Problem, cov_factor: np.ndarray) -> np.ndarray:
    """The trace of the information over the penalised information."""
    criterion = problems.criterion
    rest = cov_factor[:, cov_factor.shape[1] - criterion.linear_term.shape[1] :]
    return criterion.free.sum(1) - (
        ((criterion.penalty @ rest) * rest).sum((1, 2)) if criterion.penalty.any() else 0.0
    )
