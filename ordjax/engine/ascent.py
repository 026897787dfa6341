"""Climbing a batch, whatever the length of its data sets."""

from typing import Any

import jax
import numpy as np

from ordjax.core import newton
from ordjax.core.coordinates import Coordinates
from ordjax.engine import resources
from ordjax.engine.batch import Batch
from ordjax.engine.kernel import Order, Report, jit
from ordjax.engine.plan import SHARD_ROWS, Plan
from ordjax.engine.stacks import Stacks


class Ascent:
    """Short data sets are climbed whole inside the kernel. A long one is cut into shards, which
    threads and devices evaluate side by side while the same solver steps between the rounds.
    """

    def __init__(self, batch: Batch, coordinates: Coordinates | None, plan: Plan) -> None:
        workers = len(plan.devices) * (resources.threads() if plan.on_cpu else 1)
        lone = len(batch) == 1 and workers > 1 and plan.splits(batch.sizes[0])
        self._sharded = lone or batch.sizes.max() > plan.rows
        lanes = (
            [_shards(batch.lane(i), plan, workers) for i in range(len(batch))]
            if self._sharded
            else [batch]
        )
        self._stacks = [Stacks(lane, coordinates, plan) for lane in lanes]
        self.largest = np.max([stacks.largest for stacks in self._stacks], axis=0)

    def climb(self, lanes: np.ndarray, orders: Order, limit: int, measure: bool = True) -> Report:
        """Carry out an order for each of the lanes, which must be sorted and may repeat."""
        if not self._sharded:
            return self._stacks[0].climb(lanes, orders, limit, measure)
        reports = [
            _climb_shards(self._stacks[lane], rows_of(orders, i), limit, measure)
            for i, lane in enumerate(lanes)
        ]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *reports)


def rows_of(tree: Any, index: Any) -> Any:
    """Some lanes of a tree of arrays."""
    return jax.tree.map(lambda array: array[index], tree)


def with_rows(tree: Any, index: Any, others: Any) -> Any:
    """A copy of a tree of arrays, with some lanes replaced."""

    def replaced(array: np.ndarray, other: np.ndarray) -> np.ndarray:
        array = array.copy()
        array[index] = other
        return array

    return jax.tree.map(replaced, tree, others)


def _shards(lane: Batch, plan: Plan, workers: int) -> Batch:
    size = int(lane.sizes[0])
    workers = max(1, min(workers, size // SHARD_ROWS))
    count = -(-size // (plan.rows * workers)) * workers
    return Batch(lane.x, lane.y, lane.weights, np.diff(np.arange(count + 1) * size // count))


@jit
def _advance(search: Any, found: Any, goal: Any, limit: Any) -> Any:
    search, factor = newton.advance(search, found, goal)
    return search, search.running(limit), search.trial, newton.finish(search, factor)


_begin = jit(newton.begin)


def _climb_shards(stacks: Stacks, order: Order, limit: int, measure: bool) -> Report:
    every = np.arange(len(stacks.batch))

    def evaluate(point: np.ndarray, measure: bool) -> Report:
        own = order._replace(
            start=point, guess=point, goal=order.goal._replace(free=order.goal.free & False)
        )
        orders = jax.tree.map(lambda a: np.broadcast_to(a, (len(every), *a.shape)), own)
        return stacks.climb(every, orders, 1, measure)

    device = resources.devices(0)[0] if stacks.plan.on_cpu else stacks.plan.devices[0]
    local = device if device.process_index == jax.process_index() else jax.local_devices()[0]
    with jax.enable_x64(True):
        goal = jax.device_put(order.goal, local)
        search, running, trial = (
            _begin(*jax.device_put((order.start, order.guess), local)),
            True,
            order.guess,
        )
        while running:
            found = jax.tree.map(lambda a: a.sum(0), evaluate(np.asarray(trial), False).found)
            search, running, trial, summit = _advance(search, found, goal, limit)
    summit = jax.tree.map(np.asarray, summit)
    slack = np.full(2 * len(order.bounds) - 1, np.inf)
    if measure and stacks.likelihood.can_be_invalid:
        slack = evaluate(summit.params, True).slack.min(0)
    return Report(summit, found, slack)
