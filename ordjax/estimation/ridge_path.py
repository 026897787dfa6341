"""The way out to a maximum at infinity, where plain Newton's method loses its way.

Heavy tails approach their limit too slowly, and an infinite association leaves a crease in the
likelihood. Under a ridge penalty the maximum is finite and smooth, so the penalty is let go by
steps.
"""

import numpy as np

from ordjax.backend.backends import Backend, evaluate_at
from ordjax.backend.batch import select, with_replaced
from ordjax.backend.problem import Problem, SolveResult
from ordjax.core.likelihood import Likelihood
from ordjax.core.newton import Status

_STRENGTHS = (1e-3, 1e-5, 1e-7, 1e-9, 1e-11, 1e-13)
"""Per unit of weight, on the standard parameters."""
_LEVEL = 1e-6
"""Per unit of weight, heights within this are the same."""
_DRIFT = 1e-4
"""Per unit of weight, a path that still rises by this much is far from its limit."""


def with_ridge(problems: Problem, strength: float) -> Problem:
    criterion = problems.criterion
    ridge = strength * criterion.weight[:, None, None] * np.eye(criterion.linear_term.shape[1])
    return problems._replace(criterion=criterion._replace(penalty=criterion.penalty + ridge))


def with_bounded_root(
    backend: Backend, lanes: np.ndarray, problems: Problem, found: SolveResult
) -> SolveResult:
    """Shorten any direction so flat that its rounding errors would drown the other variances."""
    endpoint, criterion = found.endpoint, problems.criterion
    variance = ((endpoint.cov_factor * criterion.free[..., None]) ** 2).sum(
        (1, 2)
    ) * criterion.weight
    if not len(vast := np.flatnonzero(variance > 1e17)):
        return found
    ridged = with_ridge(select(problems, vast), 1e-14)
    cov_factor = evaluate_at(
        backend, lanes[vast], ridged, endpoint.params[vast]
    ).endpoint.cov_factor
    return found._replace(
        endpoint=endpoint._replace(cov_factor=with_replaced(endpoint.cov_factor, vast, cov_factor))
    )


def rescue(
    likelihood: Likelihood,
    backend: Backend,
    lanes: np.ndarray,
    problems: Problem,
    lost: SolveResult,
) -> SolveResult:
    """Finish searches that lost their way, and never end lower than they did."""
    height = (
        np.nan_to_num(lost.endpoint.objective, nan=-np.inf) - _LEVEL * problems.criterion.weight
    )
    found, limit = _follow_ridge(backend, lanes, problems, _STRENGTHS)
    # A strong ridge can lead to another, lower maximum. A weak one stays on the search's own.
    if len(lower := np.flatnonzero(limit < height)):
        onward = select(problems._replace(guess=lost.endpoint.params), lower)
        again = _follow_ridge(backend, lanes[lower], onward, _STRENGTHS[1:])
        found, limit = with_replaced((found, limit), lower, again)
    if any(likelihood.row_model.scaled):
        # A collapsing scale can near its limit so slowly that even the finite estimates drift.
        drifting = limit - found.endpoint.objective > _DRIFT * problems.criterion.weight
        found.endpoint.status[drifting] = Status.UNFINISHED
    lower = np.flatnonzero(limit < height)
    return with_replaced(found, lower, select(lost, lower))


def _follow_ridge(
    backend: Backend, lanes: np.ndarray, problems: Problem, strengths: tuple[float, ...]
) -> tuple[SolveResult, np.ndarray]:
    """The end of the path, and a bound on the height that it approaches."""
    weight, heights, iterations = problems.criterion.weight, [], 0
    for strength in strengths:
        found = backend.maximise(lanes, with_ridge(problems, strength), 100)
        endpoint = found.endpoint
        problems = problems._replace(guess=endpoint.params)
        shrunk = endpoint.params[:, -problems.criterion.linear_term.shape[1] :]
        heights.append(endpoint.objective + strength * weight * (shrunk**2).sum(1) / 2)
        iterations += endpoint.iterations
    rise = abs(heights[-1] - heights[-2])
    # Under the weakest ridge, rounding can keep a search going that has nothing left to gain.
    stalled = (rise < _LEVEL * weight) & (endpoint.status == Status.UNFINISHED)
    status = np.where(stalled, Status.FLAT, endpoint.status)
    endpoint = endpoint._replace(objective=heights[-1], iterations=iterations, status=status)
    return found._replace(endpoint=endpoint), heights[-1] + rise
