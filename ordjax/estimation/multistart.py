"""The multistart rule: where searches start, and which of them are carried on."""

import itertools
import math
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from ordjax.backend.backends import Backend, prepare
from ordjax.backend.batch import Batch, select, with_replaced
from ordjax.backend.problem import Problem, SolveResult
from ordjax.core.arrays import ArrayT
from ordjax.core.coordinates import max_abs_x
from ordjax.core.likelihood import Likelihood
from ordjax.core.newton import NewtonResult, Status
from ordjax.core.rows import Rows
from ordjax.estimation import tolerances
from ordjax.estimation.solution import Estimator


class Starts(NamedTuple):
    """One or more starting points for each data set."""

    datasets: np.ndarray
    """(starts,), sorted."""
    points: np.ndarray
    """(starts, parameters)."""

    def problems(self, per_dataset: Problem) -> Problem:
        """One problem per start."""
        return select(per_dataset, self.datasets)._replace(guess=self.points)

    def of(self, chosen: np.ndarray) -> Self:
        """Those of some data sets, which are numbered anew."""
        kept = np.isin(self.datasets, chosen)
        return type(self)(np.searchsorted(chosen, self.datasets[kept]), self.points[kept])


def starting_points(
    estimator: Estimator, rows: Rows, backend: Backend, problems: Problem, distance: np.ndarray
) -> Starts:
    """The plain start, and more for the data sets that can have rival maxima.

    Those are the ones with a scale term or a link that is not log-concave, with an extreme row,
    with a weakly identified association, or with a singular covariance of correlated effects. They
    also start from the fit without their outlying rows, and from quasi-random points, the more the
    fewer observations a parameter has.
    """
    likelihood, criterion, plain = estimator.likelihood, problems.criterion, problems.guess
    datasets, steps = np.arange(len(plain)), tolerances.SCREENING_STEPS
    rivals = likelihood.can_have_several_maxima | (distance.max(1) >= tolerances.EXTREME)
    if likelihood.association is None and not (rivals.any() or _is_correlated(likelihood)):
        return Starts(datasets, plain)
    first = backend.maximise(datasets, problems, steps, False).endpoint
    rivals |= has_singular_effects(likelihood, first.params, criterion.free)
    if likelihood.association is None or likelihood.effects:
        fitted = np.where(rivals[:, None], first.params, plain)
    else:  # The plain start is the margins' fit, which is always valid.
        fitted, ranges = plain, max_abs_x(likelihood, np.ptp(rows.x, axis=2)) * criterion.free
        rivals |= has_weak_association(likelihood, first.cov_factor, ranges)

    trimmed, outlying = plain, (distance > tolerances.OUTLYING) & rivals[:, None]
    if outlying.any():
        bulk = Batch.of(rows._replace(weights=rows.weights * ~outlying))
        result = prepare(bulk, None, estimator.plan).maximise(datasets, problems, steps, False)
        trimmed = result.endpoint.params

    most = tolerances.MOST_STARTS // len(likelihood.margins)
    most = tolerances.MIXED_STARTS if likelihood.effects else most
    per_parameter = criterion.weight / unit_weight(rows) / criterion.free.sum(1)
    # Rivals fade sooner unless a few rows can decide: outlying ones, or those of a sparse cell.
    power = np.where(outlying.any(1) | (likelihood.association is not None), 1, 2)
    count = tolerances.MOST_STARTS * (tolerances.FEW_OBSERVATIONS / per_parameter) ** power
    count = count.clip(tolerances.FEWEST_STARTS, most)
    location = (fitted - plain) * ~likelihood.having("scale")
    stretches = np.resize(np.repeat(tolerances.STRETCHES, 2), (most, 1))
    moves = stretches * location[:, None] + _moves(likelihood, most) * criterion.free[:, None]

    if likelihood.effects:  # Theirs are from zero, and not in opposite pairs, which are alike.
        scattered = _moves(likelihood, 2 * most)[::2] * criterion.free[:, None] - plain[:, None]
        moves = np.where(
            likelihood.having("effect"), scattered, moves * likelihood.can_have_several_maxima
        )
    points = np.concatenate([fitted[:, None], trimmed[:, None], plain[:, None] + moves], 1)
    scattered = rivals[:, None] & (np.arange(most) < count[:, None])
    wanted = np.column_stack([np.ones_like(rivals), outlying.any(1), scattered])
    return Starts(np.nonzero(wanted)[0], points[wanted])


def has_weak_association(likelihood: Likelihood, cov_factor: ArrayT, ranges: ArrayT) -> ArrayT:
    """Per data set: is an association parameter's standard error large, times its column's range?

    A small group can be matched by an infinite association, and often by one of either sign.
    """
    first = likelihood.marginal.sum()
    errors = (cov_factor[..., first:, :] ** 2).sum(-1) ** 0.5 * ranges[..., first:]
    return ~(errors <= tolerances.WEAK_ASSOCIATION).all(-1)


def has_singular_effects(likelihood: Likelihood, params: np.ndarray, free: np.ndarray) -> Any:
    """Per data set: do correlated effects lie on the boundary, which can hold several maxima?"""
    if likelihood.effects is None or not _is_correlated(likelihood):
        return np.False_
    diagonal = np.array(likelihood.effects.params)[likelihood.effects.is_sd]
    return ((abs(params) < tolerances.SINGULAR) & free)[:, diagonal].any(1)


def _is_correlated(likelihood: Likelihood) -> bool:
    return likelihood.effects is not None and not likelihood.effects.is_sd.all()


def unit_weight(rows: Rows) -> np.ndarray:
    """The weight of one observation, which makes absolute tolerances free of the weights' scale."""
    return rows.weights.min(1, where=rows.weights > 0, initial=np.finfo(float).max)


@lru_cache(16)
def _moves(likelihood: Likelihood, count: int) -> np.ndarray:
    """(count, parameters): opposite pairs, with uniform directions and log-uniform lengths."""
    band, joint = likelihood.band, ~likelihood.marginal
    uniform = _richtmyer(count // 2, 3 + likelihood.size - band).repeat(2, 0)
    normal = np.pad(scipy.special.ndtri(uniform[:, 3:]), [(0, 0), (band, 0)])
    normal[1::2] *= -1
    # A baseline that is the same at all cuts is valid however strong it is.
    baseline = joint & ~likelihood.on_covariates
    normal[:, baseline] = normal[:, baseline][:, :1]
    moves = np.zeros_like(normal)
    for group, (shortest, longest), quantile in (
        (likelihood.having("slope") & ~joint, tolerances.SLOPE_MOVES, uniform[:, :1]),
        (likelihood.having("scale"), tolerances.SCALE_MOVES, uniform[:, 1:2]),
        (joint, tolerances.ASSOCIATION_MOVES, uniform[:, 2:3]),
        (likelihood.having("effect"), tolerances.EFFECT_MOVES, uniform[:, 1:2]),
    ):
        directions = normal[:, group] / np.linalg.norm(normal[:, group], axis=1, keepdims=True)
        moves[:, group] = directions * shortest * (longest / shortest) ** quantile
    return moves


def _richtmyer(count: int, dimensions: int) -> np.ndarray:
    """Evenly spread points in the unit cube: the fractional parts of i sqrt(prime j)."""
    primes = (n for n in itertools.count(2) if all(n % k for k in range(2, math.isqrt(n) + 1)))
    return np.outer(np.arange(1, count + 1), np.sqrt(np.fromiter(primes, int, dimensions))) % 1


def search(
    backend: Backend,
    datasets: np.ndarray,
    problems: Problem,
    unit: np.ndarray,
    limit: int,
    measure: bool,
) -> tuple[np.ndarray, SolveResult]:
    """Newton's method on one problem per start: the starts that were carried on, and their results.

    After screening, a start is dropped if it repeats a better one or trails its data set's best.
    `unit` is each data set's `unit_weight`, and `measure` asks for the slack.
    """
    result = backend.maximise(datasets, problems, tolerances.SCREENING_STEPS, measure)
    weight = problems.criterion.weight
    ranked = _ranked(datasets, result.endpoint, weight)
    height = np.nan_to_num(result.endpoint.objective, nan=-np.inf)[ranked]
    leader = np.searchsorted(datasets, datasets)
    repeats = abs(np.diff(height, prepend=np.inf)) < tolerances.SAME_MAXIMUM * weight
    trails = height < height[leader] - tolerances.DISCARD_GAP * unit[datasets]
    kept = np.sort(ranked[(leader == np.arange(len(leader))) | ~(repeats | trails)])

    datasets, problems, result = select((datasets, problems, result), kept)
    if len(unfinished := np.flatnonzero(result.endpoint.status == Status.UNFINISHED)):
        onward = select(problems._replace(guess=result.endpoint.params), unfinished)
        finished = backend.maximise(datasets[unfinished], onward, limit, measure)
        finished.endpoint.iterations[:] += tolerances.SCREENING_STEPS
        result = with_replaced(result, unfinished, finished)
    return kept, result


def best_of(datasets: np.ndarray, endpoint: NewtonResult, weight: np.ndarray) -> np.ndarray:
    """The index of each data set's best search, given each data set's total weight."""
    return _ranked(datasets, endpoint, weight[datasets])[np.unique(datasets, return_index=True)[1]]


def _ranked(datasets: np.ndarray, endpoint: NewtonResult, weight: np.ndarray) -> np.ndarray:
    """The searches by data set, from the highest down.

    Symmetric data have maxima of equal height, which rounding must not choose between. So ties
    go to a search that finished, and then to the earlier start.
    """
    position = np.arange(len(datasets)) - np.searchsorted(datasets, datasets)
    preference = (endpoint.status != Status.UNFINISHED) + 1 / (2 + position)
    height = np.nan_to_num(endpoint.objective / weight, nan=-np.inf)
    return np.lexsort((-height - tolerances.SAME_MAXIMUM * preference, datasets))
