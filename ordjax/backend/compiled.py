"""A batch laid out in the kernel's shapes on its devices."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ordjax.backend import kernel, resources
from ordjax.backend.batch import Batch
from ordjax.backend.kernel import aligned
from ordjax.backend.plan import ExecutionPlan, power_of_two
from ordjax.backend.problem import Problem, SolveResult
from ordjax.core.coordinates import Coordinates
from ordjax.core.likelihood import Rows, SharedX


class _Stack(NamedTuple):
    """The rows of one call, in which each device has a run of consecutive lanes."""

    runs: list[range]
    rows: Rows
    largest: np.ndarray


class CompiledBackend:
    """A batch in standard coordinates, ready to be climbed any number of times.

    No lane may have more rows than the plan.
    """

    def __init__(self, batch: Batch, coordinates: Coordinates | None, plan: ExecutionPlan) -> None:
        config, devices, columns = plan.config, len(plan.devices), len(batch.x)
        self.likelihood, self.plan = plan.padding.likelihood, plan
        self.batch = batch.tiled() if config.varying_columns is None else batch
        self._coordinates = coordinates or Coordinates(np.zeros(columns), np.ones(columns))
        self._mesh = Mesh(np.array(plan.devices), ("devices",)) if devices > 1 else None
        runs = list(self._runs())
        calls = [runs[i : i + devices] for i in range(0, len(runs), devices)]
        # A CPU is handed a pointer, whatever the size. Anything else is sent the whole buffer.
        spans = np.max([self._span(run)[1] for run in runs], axis=0)
        self._room = [config.block + (plan.rows if plan.on_cpu else power_of_two(n)) for n in spans]
        self._x_room = self._room[0]
        if config.varying_columns is not None:
            self._x_room = self._room[1] = config.block + max(power_of_two(batch.sizes[0]), 8192)
        # One allocation gets huge pages, which are much quicker to touch for the first time.
        x = aligned(len(calls), (self.likelihood.columns, devices * self._x_room))
        self._stacks = list(resources.spread(lambda i: self._fill(calls[i], x[i]), range(len(x))))
        self.largest = np.max([stack.largest for stack in self._stacks], axis=0)
        """The largest absolute value in each standard column."""

    def maximise(
        self, lanes: np.ndarray, problems: Problem, limit: int, measure: bool = True
    ) -> SolveResult:
        """Carry out an order for each of the lanes, which must be sorted and may repeat."""
        packed, calls = kernel.pack(self.plan.padding.widen(problems), (len(lanes),)), []
        most = self.plan.lanes
        if self.plan.config.width == 1 and len(self._stacks) == 1:
            most = min(most, -(-len(lanes) // resources.threads()))
        for stack in self._stacks:
            edges = np.searchsorted(lanes, [(run.start, run.stop) for run in stack.runs])
            for done in range(0, np.diff(edges).max(), most):
                calls.append((stack, [range(a, b)[done : done + most] for a, b in edges]))
        like = kernel.templates(self.likelihood.size, self.likelihood.band, self.likelihood.levels)[
            1
        ]
        reports = np.empty((len(lanes), kernel.length(like)))

        def call(job: tuple[_Stack, list[range]]) -> None:
            results = self._call(*job, lanes, packed, (limit, measure))
            for share, result in zip(job[1], results, strict=False):
                reports[share.start : share.stop] = result[: len(share)]

        list(resources.spread(call, calls))
        return self.plan.padding.narrow(kernel.unpack(reports, like))

    def _runs(self) -> Iterator[range]:
        """Consecutive lanes whose rows fit one device's buffers, in whole groups where possible."""
        batch, width, first = self.batch, self.plan.config.width, 0
        even = min(-(-len(batch) // len(self.plan.devices)), self.plan.lanes)
        if batch.sizes.min() > 2048 and width == 1:
            even = -(-even // resources.threads())
        stacked = batch.starts.any(1)
        starts = batch.starts[stacked.argmax()]
        ends = starts + batch.sizes
        while first < len(batch):
            count = (
                int(np.searchsorted(ends, starts[first] + self.plan.rows, "right")) - first
                if stacked.any()
                else even
            )
            count = min(
                count - count % width if width < count < len(batch) - first else count, even
            )
            yield range(first, first := min(first + count, len(batch)))

    def _span(self, run: range) -> tuple[np.ndarray, np.ndarray]:
        """The first row and the number of rows of x, y and the weights that a run reads."""
        own = slice(run.start, run.stop)
        starts = self.batch.starts[:, own]
        return starts[:, 0], (starts + self.batch.sizes[own]).max(1) - starts[:, 0]

    def _fill(self, runs: list[range], x: np.ndarray) -> _Stack:
        batch, padding, devices = self.batch, self.plan.padding, len(self.plan.devices)
        (centre, scale, _), largest = self._coordinates, np.zeros(len(batch.x))
        own = {
            row: aligned(1, (1, devices * self._room[0]))[0]
            for row in self.plan.config.varying_columns or ()
        }
        y = aligned(1, (len(batch.y), devices * self._room[1]), np.int32)[0]
        weights = aligned(1, (devices * self._room[2],))[0]
        for device, run in enumerate(runs):
            firsts, counts = self._span(run)
            source = [slice(first, first + n) for first, n in zip(firsts, counts, strict=True)]
            shared = x[:, device * self._x_room :]
            shared[padding.blanks, : counts[0]] = 0
            for i, (row, column) in enumerate(zip(padding.columns, batch.x, strict=True)):
                values = column[source[0]] if len(column) == batch.length else column
                target = own[row][0, device * self._room[0] :] if row in own else shared[row]
                filled = np.subtract(values, centre[i], out=target[: len(values)])
                filled *= scale[i]
                largest[i] = max(largest[i], filled.max(initial=0), -filled.min(initial=0))
            y[:, device * self._room[1] :][:, : counts[1]] = batch.y[:, source[1]]
            weights[device * self._room[2] :][: counts[2]] = (
                1 if batch.weights is None else batch.weights[source[2]]
            )
        rows = Rows(x if self.plan.config.varying_columns is None else SharedX(x, own), y, weights)
        if self._mesh is not None or not self.plan.on_cpu:
            rows = jax.tree.map(lambda array: self._put(array, array.ndim - 1), rows)
        return _Stack(runs, rows, largest)

    def _call(
        self,
        stack: _Stack,
        shares: list[range],
        lanes: np.ndarray,
        packed: np.ndarray,
        how: tuple[int, bool],
    ) -> np.ndarray:
        plan, devices, batch = self.plan, len(self.plan.devices), self.batch
        problems = aligned(1, (devices, plan.lanes, packed.shape[1]))[0]
        numbers = np.zeros((devices, plan.lanes + 1, 4), np.int32)
        for device, (run, share) in enumerate(zip(stack.runs, shares, strict=False)):
            if share:
                # The last group is filled up with copies, which take no longer than their model.
                count, own = (
                    len(share) + -len(share) % plan.config.width,
                    lanes[share.start : share.stop],
                )
                problems[device, : len(own)] = packed[share.start : share.stop]
                numbers[device, : len(own), :3] = (
                    batch.starts[:, own] - batch.starts[:, [run.start]]
                ).T
                numbers[device, : len(own), 3] = batch.sizes[own]
                for array in (problems, numbers):
                    array[device, len(own) : count] = array[device, 0]
                numbers[device, -1, :3] = count, *how
        inputs = [array.reshape(-1, array.shape[-1]) for array in (problems, numbers)]
        if self._mesh is not None:
            inputs = [self._put(array, 0) for array in inputs]
        with resources.on(None if self._mesh else plan.devices[0]):
            reports = kernel.compiled(plan.config, self._mesh)(self.likelihood, stack.rows, *inputs)
            if self._mesh is not None and not reports.is_fully_addressable:
                reports = jax.device_put(reports, NamedSharding(self._mesh, PartitionSpec()))
            return np.asarray(reports).reshape(devices, plan.lanes, -1)

    def _put(self, array: np.ndarray, axis: int) -> Any:
        """Send an array to the devices, each its share of one axis."""
        with resources.on(None):
            if self._mesh is None:
                return jax.device_put(array, self.plan.devices[0])
            sharding = NamedSharding(self._mesh, PartitionSpec(*[None] * axis, "devices"))
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
