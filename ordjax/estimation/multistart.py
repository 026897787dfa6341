"""Several starts for likelihoods that can have several maxima."""

from typing import NamedTuple

import numpy as np

from ordjax.backend.backends import Backend, prepare
from ordjax.backend.batch import Batch, joined, select, with_replaced
from ordjax.backend.problem import Problem, SolveResult
from ordjax.core.likelihood import Likelihood, Rows
from ordjax.core.newton import Criterion, NewtonResult, Status
from ordjax.estimation.solution import Estimator

_FEW_ROWS = 200
"""Up to so many, chance alone makes rival maxima, and far from each other."""
_SCARCE = 2
"""Up to so many observations per parameter, the boundary too can hold rival maxima."""
_STRONG = 10
"""A log odds ratio that leaves a cell all but empty."""
_LOOSE = 3
"""The standard error of a log odds ratio."""
_HEAT = 20
"""The evaluations that every start gets."""
_HOPELESS = 3
"""A search that then trails the best by this much log-likelihood, at unit weights, is given up."""


class Searches(NamedTuple):
    """Any number of searches for each lane, in the lanes' order."""

    lanes: np.ndarray
    problems: Problem
    found: SolveResult


class Guesses(NamedTuple):
    """Any number of starting points for each lane, in the lanes' order."""

    lanes: np.ndarray
    points: np.ndarray


def multistart(
    estimator: Estimator,
    rows: Rows,
    distance: np.ndarray,
    backend: Backend,
    problems: Problem,
    limit: int,
) -> Searches:
    """The searches that are still in the running.

    Rival maxima come from rows of high leverage or from chance in few rows. So one guess is the
    fit without the outlying rows, and the others point in fixed random directions, both ways. Few
    rows then get guesses beyond the best maximum so far.
    """
    lanes, guesses, few = np.arange(len(distance)), [problems.guess], distance.shape[1] <= _FEW_ROWS
    if distance.max() > 6:
        bulk = rows._replace(weights=rows.weights * np.where(distance > 4, 1e-4 / distance**2, 1))
        trimmed = prepare(Batch.of(bulk), None, estimator.plan).maximise(lanes, problems, 12, False)
        guesses.append(trimmed.endpoint.params)
    for move in _moves(estimator.likelihood, few):
        guesses += [problems.start + sign * move * problems.criterion.free for sign in (1, -1)]
    row_weight = rows.weights.sum(1) / np.maximum((rows.weights > 0).sum(1), 1)
    first = _race(backend, problems, guesses, row_weight, limit)
    if not (few and estimator.likelihood.can_have_several_maxima):
        return first
    best = select(first.found.endpoint, best_of(first))
    guesses = [guess * problems.criterion.free for guess in _beyond(estimator.likelihood, best)]
    second = _race(backend, problems, guesses, row_weight, limit)
    both = joined([first, second])
    return select(both, np.argsort(both.lanes, kind="stable"))


def has_loose_association(
    likelihood: Likelihood, cov_factor: np.ndarray, reach: np.ndarray
) -> np.ndarray:
    """The lanes in which some rows' association is so uncertain that it may have a rival maximum.

    A small group can be matched by an infinite association, and often by one of either sign.
    """
    own = likelihood.on_covariates & ~likelihood.marginal
    return (np.linalg.norm(cov_factor[:, own], axis=2) * reach[:, own] > _LOOSE).any(1)


def _race(
    backend: Backend,
    problems: Problem,
    guesses: list[np.ndarray],
    row_weight: np.ndarray,
    limit: int,
) -> Searches:
    lanes = np.arange(len(row_weight)).repeat(len(guesses))
    problems = select(problems, lanes)._replace(guess=np.stack(guesses, 1).reshape(len(lanes), -1))
    found = backend.maximise(lanes, problems, _HEAT)
    lanes, problems, found = select(
        (lanes, problems, found), _contenders(found.endpoint, row_weight)
    )
    if len(going := np.flatnonzero(found.endpoint.status == Status.UNFINISHED)):
        onward = select(problems._replace(guess=found.endpoint.params), going)
        found = with_replaced(found, going, backend.maximise(lanes[going], onward, limit))
    return Searches(lanes, problems, found)


def _beyond(likelihood: Likelihood, best: NewtonResult) -> list[np.ndarray]:
    """Steeper slopes, which give up on more rows, and other scales.

    Those are tried far along any separation, and with a weak location, under which the rows of
    the smallest scale are not yet deep in a tail.
    """
    slopes, scales = likelihood.having("slope"), likelihood.having("scale")
    guesses = [best.params * np.where(slopes, 2, 1), best.params * np.where(scales, 1, 3)]
    far = best.params + 3000 * best.step * ~scales * (best.status == Status.FLAT)[:, None]
    weak = best.params * ~scales / 8
    return guesses + [
        location + change * scales for location in (far, weak) for change in (2, -2) if scales.any()
    ]


def stronger_association(
    likelihood: Likelihood, params: np.ndarray, criterion: Criterion
) -> Guesses:
    """Where a free baseline is infinite at some cuts, a rival maximum may be so at more."""
    baseline = _baseline(likelihood)
    own = params[:, baseline]
    strongest = np.take_along_axis(own, abs(own).argmax(1, keepdims=True), 1)
    guesses = (
        params * likelihood.marginal + np.sign(strongest) * _STRONG * baseline * criterion.free
    )
    lanes = np.flatnonzero(abs(strongest) > _STRONG)
    return Guesses(lanes, guesses[lanes])


def scattered(likelihood: Likelihood, rows: Rows, problems: Problem, count: int) -> Guesses:
    """Random associations, for the lanes that have only a few observations per parameter."""
    unit = np.where(rows.weights > 0, rows.weights, np.inf).min(1)
    scarce = np.flatnonzero(problems.criterion.weight / unit <= _SCARCE * likelihood.size)
    moves = np.random.default_rng(0).standard_normal((count, likelihood.size))
    moves *= np.where(likelihood.marginal, 0.3, 2)
    guesses = problems.guess[scarce, None] + moves * problems.criterion.free[scarce, None]
    return Guesses(scarce.repeat(count), guesses.reshape(-1, likelihood.size))


def _baseline(likelihood: Likelihood) -> np.ndarray:
    """Which parameters are the association's intercepts."""
    return likelihood.having("intercept") & ~likelihood.marginal


def _moves(likelihood: Likelihood, few: bool) -> np.ndarray:
    slopes, scales = likelihood.having("slope"), likelihood.having("scale")
    spread = slopes * 2 / max(1, slopes.sum()) ** 0.5 + scales * 0.5 / max(1, scales.sum()) ** 0.5
    lengths = np.array([1, 2, 0.5, 3] if few else [1, 2])[:, None]
    moves = np.random.default_rng(0).standard_normal((len(lengths), likelihood.size))
    moves *= lengths * np.where(likelihood.marginal, spread, 4)
    if few and scales.any():  # One more lets a few rows have a scale of their own.
        moves = np.vstack([moves, 4 * scales * moves[0] / np.linalg.norm(moves[0, scales])])
    if likelihood.association is not None:  # And one makes the association strong in every row.
        moves = np.vstack([moves, _STRONG * _baseline(likelihood)])
    return moves


def _contenders(endpoint: NewtonResult, row_weight: np.ndarray) -> np.ndarray:
    """The searches that neither repeat an earlier one's maximum nor trail hopelessly."""
    height = np.nan_to_num(endpoint.objective, nan=-np.inf).reshape(len(row_weight), -1)
    height = height / np.where(row_weight > 0, row_weight, 1)[:, None]
    finished = endpoint.status.reshape(height.shape) != Status.UNFINISHED
    same = np.isclose(height[:, :, None], height[:, None], 1e-11, 1e-9) & finished[:, None]
    repeats = finished & np.tril(same, -1).any(2)
    hopeless = ~finished & (height < height.max(1, keepdims=True) - _HOPELESS)
    return np.flatnonzero(~repeats & ~hopeless)


def best_of(searches: Searches) -> np.ndarray:
    """Per lane, the highest of its searches; among equals, one that ended well."""
    lanes, endpoint = searches.lanes, searches.found.endpoint
    height = np.nan_to_num(endpoint.objective / searches.problems.criterion.weight, nan=-np.inf)
    height += 1e-9 * (endpoint.status != Status.UNFINISHED)
    height += 1e-13 * (endpoint.status == Status.CONVERGED)
    return np.lexsort((-height, lanes))[np.unique(lanes, return_index=True)[1]]
