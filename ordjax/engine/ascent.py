"""Climbing a batch, whatever the length of its data sets."""

from typing import Protocol

import jax
import numpy as np

from ordjax.core.coordinates import Coordinates
from ordjax.core.derivatives import Derivatives
from ordjax.engine import resources
from ordjax.engine.batch import Batch, joined, rows_of
from ordjax.engine.kernel import Order, Report
from ordjax.engine.plan import SHARD_ROWS, Plan
from ordjax.engine.rounds import climb_in_rounds
from ordjax.engine.stacks import Stacks
from ordjax.engine.tiles import Tiles


class Ascent(Protocol):
    """A batch in standard coordinates, ready to be climbed any number of times."""

    largest: np.ndarray
    """The largest absolute value in each standard column."""

    def climb(self, lanes: np.ndarray, orders: Order, limit: int, measure: bool = True) -> Report:
        """Carry out an order for each of the lanes, which must be sorted and may repeat."""


def prepare(batch: Batch, coordinates: Coordinates | None, plan: Plan) -> Ascent:
    if plan.tiled:
        return Tiles(plan.padding.original, batch, coordinates)
    workers = len(plan.devices) * (resources.threads() if plan.on_cpu else 1)
    lone = len(batch) == 1 and workers > 1 and plan.splits(batch.sizes[0])
    if lone or batch.sizes.max() > plan.rows:
        return Shards(batch, coordinates, plan, workers)
    return Stacks(batch, coordinates, plan)


def evaluate_at(ascent: Ascent, lanes: np.ndarray, orders: Order, points: np.ndarray) -> Report:
    """One evaluation of each lane at its point, with no search."""
    return ascent.climb(lanes, orders._replace(start=points, guess=points), 1, measure=False)


class Shards:
    """Long data sets, cut into shards that threads and devices evaluate side by side."""

    def __init__(
        self, batch: Batch, coordinates: Coordinates | None, plan: Plan, workers: int
    ) -> None:
        lanes = (_shards(batch.lane(i), plan, workers) for i in range(len(batch)))
        self._stacks = [Stacks(lane, coordinates, plan) for lane in lanes]
        self.largest = np.max([stacks.largest for stacks in self._stacks], axis=0)

    def climb(self, lanes: np.ndarray, orders: Order, limit: int, measure: bool = True) -> Report:
        reports = [
            _climb_shards(self._stacks[lane], rows_of(orders, [i]), limit, measure)
            for i, lane in enumerate(lanes)
        ]
        return joined(reports)


def _shards(lane: Batch, plan: Plan, workers: int) -> Batch:
    size = int(lane.sizes[0])
    workers = max(1, min(workers, size // SHARD_ROWS))
    count = -(-size // (plan.rows * workers)) * workers
    return Batch(lane.x, lane.y, lane.weights, np.diff(np.arange(count + 1) * size // count))


def _climb_shards(stacks: Stacks, order: Order, limit: int, measure: bool) -> Report:
    every, held = np.arange(len(stacks.batch)), order.goal._replace(free=order.goal.free & False)

    def at(point: np.ndarray, measure: bool) -> Report:
        own = Order(point, point, held, order.bounds)
        orders = jax.tree.map(lambda a: np.broadcast_to(a, (len(every), *a.shape[1:])), own)
        return stacks.climb(every, orders, 1, measure)

    def evaluate(_: np.ndarray, point: np.ndarray) -> Derivatives:
        return jax.tree.map(lambda a: a.sum(0, keepdims=True), at(point, False).found)

    summit, found = climb_in_rounds(evaluate, order, limit)
    slack = np.full((1, 2 * len(order.bounds) - 1), np.inf)
    if measure and stacks.likelihood.can_be_invalid:
        slack = at(summit.params, True).slack.min(0, keepdims=True)
    return Report(summit, found, slack)
