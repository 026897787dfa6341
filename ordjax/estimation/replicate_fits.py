"""The quick fit of replicates as one program: draws, starts, Newton's method and the verdict."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ordjax.backend import resident
from ordjax.backend.batch import select
from ordjax.backend.problem import Problem, SolveResult
from ordjax.backend.replicates import Changes, Guess, Replicates
from ordjax.backend.resident import Chunk, ResidentConfig, SharedRows
from ordjax.backend.searches import Task, search_each
from ordjax.core import coordinates as standardise
from ordjax.core import jets
from ordjax.core.arrays import matmul
from ordjax.core.coordinates import Coordinates
from ordjax.core.likelihood import Likelihood
from ordjax.core.newton import Criterion
from ordjax.estimation.identification import every_level
from ordjax.estimation.objective import make_problems
from ordjax.estimation.ordinary import QUICK_STEPS, Verdict, judge
from ordjax.estimation.solution import Estimator, Overrides, Solution


class _Common(NamedTuple):
    """What the replicates' problems have in common."""

    likelihood: Likelihood
    criterion: Criterion
    typical: Any
    """A typical value of each column."""
    local: Any
    constrain: Any


def fit_replicates(
    estimator: Estimator, replicates: Replicates, overrides: Overrides
) -> tuple[Solution, np.ndarray]:
    """The solution, and where it holds: for the ordinary replicates that have every level."""
    likelihood, on_devices, count = estimator.likelihood, estimator.resident, len(replicates)
    assert on_devices is not None
    coordinates, typical, max_abs_columns = on_devices.hold(
        "coordinates", replicates.base, partial(_standardised, likelihood, replicates)
    )
    fixed = np.zeros((1, likelihood.size), bool) if overrides.fixed is None else overrides.fixed
    observed = every_level(likelihood, fixed.min(0, keepdims=True))
    nowhere = np.full((1, likelihood.size), np.nan)
    problem = make_problems(
        likelihood, observed, coordinates, nowhere, max_abs_columns, overrides.penalty
    )
    # A search that is not closing in stops early, as it will be run again with care.
    criterion = select(problem.criterion._replace(negligible=np.full(1, np.inf)), 0)
    flags = map(np.bool_, (overrides.local, estimator.constrain))
    common = _Common(estimator.plan.padding.likelihood, criterion, typical, *flags)
    guess = overrides.guess if isinstance(overrides.guess, Guess) else None
    starts = overrides.guess if isinstance(overrides.guess, np.ndarray) else nowhere
    wanted = len(Verdict._fields) + overrides.detailed
    summary, *fields = on_devices.call(
        _fit_chunk, replicates, coordinates, guess, starts, common, wanted
    )
    verdict, dropped = Verdict(*fields), ~observed.free.repeat(count, 0)
    solution = verdict.as_solution(dropped)._replace(summary=summary if summary.size else None)
    if dropped[0].any():
        params, se = (np.where(dropped, np.nan, each) for each in (solution.params, solution.se))
        solution = solution._replace(params=params, se=se)
    if overrides.detailed:
        solution = solution._replace(present=np.ones((count, sum(likelihood.levels)), bool))
    return solution, verdict.settled & ~(fixed & observed.free).any(1)


def _standardised(
    likelihood: Likelihood, replicates: Replicates
) -> tuple[Coordinates, np.ndarray, np.ndarray]:
    """The coordinates, each column's typical value, and its largest standard one."""
    sample = replicates.base.sample(128)
    coordinates = standardise.median_scaling(likelihood, sample)
    ends = np.array([[column.min(), column.max()] for column in replicates.base.x]).reshape(-1, 2)
    return coordinates, sample.mean(1), abs(coordinates.apply(ends.astype(float))).max(1)


def _fit_chunk(
    config: ResidentConfig,
    shared: SharedRows,
    source: Any,
    guess: Guess | None,
    chunk: Chunk,
    starts: Array,
    common: _Common,
) -> tuple[Array, ...]:
    """The source's summary, then the fields of the `Verdict`. `starts` are in the user's units."""
    likelihood, coordinates = common.likelihood, shared.coordinates

    def prepare(changes: Changes) -> tuple[Any, ...]:
        counts, weight = _totals(likelihood, shared, changes, config.drawn_together)
        complete = jnp.concatenate(counts, axis=1).min(1) > 0
        start = standardise.start(likelihood, counts, common.typical)
        return start, weight, complete, guess and guess.at(changes)

    changes, (start, weight, complete, given) = resident.draw(
        config, shared, source, chunk, prepare
    )
    given = jnp.where(common.criterion.free, starts if given is None else given, 0)
    first, _ = coordinates.inverse().restore(likelihood, given)
    first = jnp.where(jnp.isfinite(first).all(1, keepdims=True), first, start)

    def criterion(index: Array) -> Criterion:
        free = common.criterion.free & complete[index]
        return common.criterion._replace(free=free, weight=weight[index])

    def task(index: Array) -> Task:
        problem = Problem(start[index], first[index], criterion(index), ())
        return resident.task(config, likelihood, shared, select(changes, index), problem)

    def report(index: Array, result: SolveResult) -> Verdict:
        verdict, _ = judge(
            likelihood, coordinates, criterion(index), result, common.local, common.constrain
        )
        return verdict._replace(settled=verdict.settled & complete[index])

    count = chunk.header[0, 0].astype(jnp.int32)
    verdicts = search_each(
        config.kernel, likelihood, task, report, config.capacity, count, QUICK_STEPS, 1
    )
    nothing = jnp.zeros((config.capacity, 0))
    return nothing if changes.summary is None else changes.summary, *verdicts


def _totals(
    likelihood: Likelihood, shared: SharedRows, changes: Changes, count: int
) -> tuple[list[Array], Array]:
    """Each replicate's weight at each level of each outcome, and on the rows that have any."""

    def totals(y: Array, weights: Array) -> list[Array]:
        levels = np.array(likelihood.levels)[:, None]
        members = [
            codes == np.arange(k)[:, None] for codes, k in zip(y, likelihood.levels, strict=True)
        ]
        table = jnp.vstack([*members, (y < levels).any(0)]).astype(weights.dtype)
        sums = matmul(jets.pin(weights), jets.pin(table).T)
        return jnp.split(sums, np.cumsum(likelihood.levels))

    y = shared.rows.y if changes.y is None else changes.y
    weights = shared.rows.weights if changes.weights is None else changes.weights
    axes = [None if own is None else 0 for own in (changes.y, changes.weights)]
    *counts, weight = jax.vmap(totals, tuple(axes), axis_size=count)(y, weights)
    return counts, weight[:, 0]
