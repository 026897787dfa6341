"""A batch laid out in the kernel's shapes on its devices."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ordjax.core.coordinates import Coordinates
from ordjax.core.likelihood import Rows
from ordjax.engine import kernel, resources
from ordjax.engine.batch import Batch
from ordjax.engine.kernel import Order, Report
from ordjax.engine.plan import Plan, power_of_two


class _Stack(NamedTuple):
    """The rows of one call, in which each device has a run of consecutive lanes."""

    runs: list[range]
    rows: Rows
    largest: np.ndarray


class Stacks:
    """A batch in standard coordinates, ready to be climbed any number of times.

    No lane may have more rows than the plan.
    """

    def __init__(self, batch: Batch, coordinates: Coordinates | None, plan: Plan) -> None:
        self.likelihood, self.batch, self.plan = plan.padding.likelihood, batch, plan
        self._mesh = Mesh(np.array(plan.devices), ("devices",)) if len(plan.devices) > 1 else None
        runs, devices = list(self._runs()), len(plan.devices)
        calls = [runs[i : i + devices] for i in range(0, len(runs), devices)]
        spans = np.array([self._span(run)[1] for run in runs]).max(0)
        # A CPU is handed a pointer, whatever the size. Anything else is sent the whole buffer.
        room = [plan.rows if plan.on_cpu else power_of_two(span) for span in spans]
        self._room = [size + plan.block for size in room]
        buffers = _aligned((len(calls), self.likelihood.columns, devices * self._room[0]), np.float64)
        filling = resources.spread(lambda i: self._fill(calls[i], buffers[i], coordinates), range(len(calls)), len(calls))
        self._stacks = list(filling)
        self.largest = np.max([stack.largest for stack in self._stacks], axis=0)[plan.padding.columns]
        """The largest absolute value in each standard column."""

    def climb(self, lanes: np.ndarray, orders: Order, limit: int, measure: bool = True) -> Report:
        """Carry out an order for each of the lanes, which must be sorted and may repeat."""
        packed, calls = kernel.pack(self.plan.padding.widen(orders), (len(lanes),)), []
        share = self.plan.lanes
        if self.plan.width == 1 and len(self._stacks) == 1:
            share = min(share, -(-len(lanes) // resources.threads()))
        for stack in self._stacks:
            edges = np.searchsorted(lanes, [(run.start, run.stop) for run in stack.runs])
            for done in range(0, np.diff(edges).max(), share):
                calls.append((stack, [range(a + done, min(a + done + share, b)) for a, b in edges]))
        reports = np.empty((len(lanes), 0))
        work = resources.spread(lambda c: self._call(*c, lanes, packed, limit, measure), calls, len(calls))
        for (_, shares), results in zip(calls, work, strict=True):
            if not reports.size:
                reports = np.empty((len(lanes), results.shape[-1]))
            for own, result in zip(shares, results, strict=False):
                reports[own.start : own.start + len(own)] = result[: len(own)]
        like = self.likelihood
        return self.plan.padding.narrow(kernel.unpack(reports, kernel.templates(like.size, like.band, like.levels)[1]))

    def _runs(self) -> Iterator[range]:
        batch, first = self.batch, 0
        ends, even = batch.starts + batch.sizes, -(-len(batch) // len(self.plan.devices))
        if batch.sizes.min() > 2048:
            even = -(-even // resources.threads())
        while first < len(batch):
            reaches = zip(ends, batch.starts[:, first] + self.plan.rows, strict=True)
            fitting = min(np.searchsorted(end, last, "right") if start[-1] else len(batch) for (end, last), start in zip(reaches, batch.starts, strict=True))
            yield range(first, first := int(min(fitting, first + even, len(batch))))

    def _span(self, run: range) -> tuple[np.ndarray, np.ndarray]:
        """The first row and the number of rows of x, y and the weights that a run reads."""
        starts, own = self.batch.starts[:, run.start : run.stop], slice(run.start, run.stop)
        return starts[:, 0], (starts + self.batch.sizes[own]).max(1) - starts[:, 0]

    def _fill(self, runs: list[range], x: np.ndarray, coordinates: Coordinates | None) -> _Stack:
        batch, devices = self.batch, len(self.plan.devices)
        y = _aligned((1, len(batch.y), devices * self._room[1]), np.int32)[0]
        weights = _aligned((1, devices * self._room[2]), np.float64)[0]
        largest = np.zeros(len(x))
        for device, run in enumerate(runs):
            firsts, counts = self._span(run)
            source = [slice(first, first + count) for first, count in zip(firsts, counts, strict=True)]
            target = [slice(device * room, device * room + count) for room, count in zip(self._room, counts, strict=True)]
            own = x[:, target[0]]
            own[self.plan.padding.blanks] = 0
            for i, (row, column) in enumerate(zip(self.plan.padding.columns, batch.x, strict=True)):
                if coordinates is None:
                    own[row] = column[source[0]]
                else:
                    np.subtract(column[source[0]], coordinates.centre[i], out=own[row])
                    own[row] *= coordinates.scale[i]
            largest = np.max([largest, own.max(1, initial=0), -own.min(1, initial=0)], axis=0)
            y[:, target[1]] = batch.y[:, source[1]]
            weights[target[2]] = 1 if batch.weights is None else batch.weights[source[2]]
        rows = Rows(self._put(x, 1), self._put(y, 1), self._put(weights, 0))
        return _Stack(runs, rows, largest)

    def _call(
        self, stack: _Stack, shares: list[range], lanes: np.ndarray, packed: np.ndarray, limit: int, measure: bool
    ) -> np.ndarray:
        plan, devices = self.plan, len(self.plan.devices)
        orders = _aligned((1, devices, plan.lanes, packed.shape[1]), np.float64)[0]
        numbers = np.zeros((devices, plan.lanes + 1, 4), np.int32)
        for device, (run, share) in enumerate(zip(stack.runs, shares, strict=False)):
            if share:
                # The last group is filled up with copies, which take no longer than their model.
                own = np.minimum(np.arange(len(share) + -len(share) % plan.width) + share.start, share.stop - 1)
                orders[device, : len(own)] = packed[own]
                starts = self.batch.starts[:, lanes[own]] - self.batch.starts[:, run.start, None]
                numbers[device, : len(own)] = np.vstack([starts, self.batch.sizes[lanes[own]]]).T
                numbers[device, -1, :3] = len(own), limit, measure
        inputs = [array.reshape(-1, array.shape[-1]) for array in (orders, numbers)]
        if self._mesh is not None:
            inputs = [self._put(array, 0) for array in inputs]
        with jax.enable_x64(True), jax.default_device(None if self._mesh else plan.devices[0]):
            reports = kernel.compiled(plan.block, plan.width, plan.firth, plan.small, self._mesh)(self.likelihood, stack.rows, *inputs)
            if self._mesh is not None and not reports.is_fully_addressable:
                reports = jax.device_put(reports, NamedSharding(self._mesh, PartitionSpec()))
            return np.asarray(reports).reshape(devices, plan.lanes, -1)

    def _put(self, array: np.ndarray, axis: int) -> Any:
        if self._mesh is None and self.plan.on_cpu:
            return array
        with jax.enable_x64(True):
            if self._mesh is None:
                return jax.device_put(array, self.plan.devices[0])
            sharding = NamedSharding(self._mesh, PartitionSpec(*[None] * axis, "devices"))
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array whose items on the first axis a CPU device can use without a copy."""
    size, per_line = math.prod(shape[1:]), 64 // np.dtype(dtype).itemsize
    stride = size + -size % per_line
    memory = np.empty(shape[0] * stride + per_line, dtype)
    first = -memory.ctypes.data % 64 // memory.itemsize
    return memory[first : first + shape[0] * stride].reshape(shape[0], stride)[:, :size].reshape(shape)
