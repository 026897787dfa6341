"""Climbing a batch, whatever the length of its data sets."""

from typing import Protocol

import jax
import numpy as np

from ordjax.backend import resources
from ordjax.backend.batch import Batch, joined, select
from ordjax.backend.compiled import CompiledBackend
from ordjax.backend.plan import SHARD_ROWS, ExecutionPlan, power_of_two
from ordjax.backend.problem import Problem, SolveResult
from ordjax.backend.rounds import maximise_in_rounds
from ordjax.backend.tiles import NumpyBackend
from ordjax.core.coordinates import Coordinates
from ordjax.core.derivatives import Derivatives


class Backend(Protocol):
    """A batch in standard coordinates, ready to be climbed any number of times."""

    largest: np.ndarray
    """The largest absolute value in each standard column."""

    def maximise(
        self, lanes: np.ndarray, problems: Problem, limit: int, measure: bool = True
    ) -> SolveResult:
        """Carry out an order for each of the lanes, which must be sorted and may repeat."""


def prepare(batch: Batch, coordinates: Coordinates | None, plan: ExecutionPlan) -> Backend:
    if plan.tiled:
        return NumpyBackend(plan.padding.original, batch, coordinates)
    workers = len(plan.devices) * (resources.threads() if plan.on_cpu else 1)
    lone = len(batch) == 1 and workers > 1 and plan.splits(batch.sizes[0])
    if lone or batch.sizes.max() > plan.rows:
        return ShardedBackend(batch, coordinates, plan, workers)
    return CompiledBackend(batch, coordinates, plan)


def prepare_bias_reducing(batch: Batch, plan: ExecutionPlan) -> Backend:
    """A backend that solves the adjusted score equations of `core.firth`."""
    # The adjustment needs the whole information, so a long data set cannot go in shards.
    rows = max(plan.rows, power_of_two(batch.sizes.max()))
    return CompiledBackend(
        batch, None, plan._replace(rows=rows, config=plan.config._replace(firth=True))
    )


def evaluate_at(
    backend: Backend, lanes: np.ndarray, problems: Problem, points: np.ndarray
) -> SolveResult:
    """One evaluation of each lane at its point, with no search."""
    return backend.maximise(lanes, problems._replace(start=points, guess=points), 1, measure=False)


class ShardedBackend:
    """Long data sets, cut into shards that threads and devices evaluate side by side."""

    def __init__(
        self, batch: Batch, coordinates: Coordinates | None, plan: ExecutionPlan, workers: int
    ) -> None:
        lanes = (_shards(batch.lane(i), plan, workers) for i in range(len(batch)))
        self._stacks = [CompiledBackend(lane, coordinates, plan) for lane in lanes]
        self.largest = np.max([stacks.largest for stacks in self._stacks], axis=0)

    def maximise(
        self, lanes: np.ndarray, problems: Problem, limit: int, measure: bool = True
    ) -> SolveResult:
        reports = [
            _climb_shards(self._stacks[lane], select(problems, [i]), limit, measure)
            for i, lane in enumerate(lanes)
        ]
        return joined(reports)


def _shards(lane: Batch, plan: ExecutionPlan, workers: int) -> Batch:
    size = int(lane.sizes[0])
    workers = max(1, min(workers, size // SHARD_ROWS))
    count = -(-size // (plan.rows * workers)) * workers
    return Batch(lane.x, lane.y, lane.weights, np.diff(np.arange(count + 1) * size // count))


def _climb_shards(
    stacks: CompiledBackend, order: Problem, limit: int, measure: bool
) -> SolveResult:
    every, fixed = (
        np.arange(len(stacks.batch)),
        order.criterion._replace(free=order.criterion.free & False),
    )

    def at(point: np.ndarray, measure: bool) -> SolveResult:
        own = Problem(point, point, fixed, order.level_maps)
        problems = jax.tree.map(lambda a: np.broadcast_to(a, (len(every), *a.shape[1:])), own)
        return stacks.maximise(every, problems, 1, measure)

    def evaluate(_: np.ndarray, point: np.ndarray) -> Derivatives:
        return jax.tree.map(lambda a: a.sum(0, keepdims=True), at(point, False).derivatives)

    endpoint, found = maximise_in_rounds(evaluate, order, limit)
    slack = np.full((1, 2 * len(order.level_maps) - 1), np.inf)
    if measure and stacks.likelihood.can_be_invalid:
        slack = at(endpoint.params, True).slack.min(0, keepdims=True)
    return SolveResult(endpoint, found, slack)
