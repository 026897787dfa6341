"""The backend that copies a batch into the kernel's buffers, and calls the kernel."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ordjax.backend import kernel, resources
from ordjax.backend.batch import Batch
from ordjax.backend.packing import aligned, pack, packed_length, result_template, unpack
from ordjax.backend.plan import ExecutionPlan, power_of_two
from ordjax.backend.problem import Problem, SolveResult
from ordjax.core.coordinates import Coordinates
from ordjax.core.rows import Rows, SharedX


class _Buffers(NamedTuple):
    """The rows for one call of the kernel."""

    runs: list[range]
    """Each device's consecutive data sets."""
    rows: Rows
    largest: np.ndarray


class _Room(NamedTuple):
    """The rows that each device has in each buffer."""

    x: int
    varying_x: int
    y: int
    weights: int


class CompiledBackend:
    """A `Backend` for data sets of at most `plan.rows` rows."""

    def __init__(self, batch: Batch, coordinates: Coordinates | None, plan: ExecutionPlan) -> None:
        config, devices, columns = plan.config, len(plan.devices), len(batch.x)
        self.likelihood, self._plan = plan.padding.likelihood, plan
        self.batch = batch.with_even_columns() if config.varying_columns is None else batch
        self._coordinates = coordinates or Coordinates(np.zeros(columns), np.ones(columns))
        self._mesh = kernel.mesh_of(plan.devices) if devices > 1 else None
        runs = list(self._runs())
        calls = [runs[i : i + devices] for i in range(0, len(runs), devices)]
        # A CPU is handed a pointer, whatever the size. Anything else is sent the whole buffer.
        needed = np.max([self._extent(run)[1] for run in runs], axis=0)
        rooms = [plan.rows] * 3 if plan.on_cpu else map(power_of_two, needed)
        x, y, weights = (config.block + room for room in rooms)
        self._room = _Room(x, x, y, weights)
        if config.varying_columns is not None:
            shared = config.block + max(power_of_two(batch.sizes[0]), 8192)
            self._room = self._room._replace(x=shared, y=shared)
        # One allocation gets huge pages, which are much quicker to touch for the first time.
        memory = aligned(len(calls), (self.likelihood.columns, devices * self._room.x))
        filled = resources.spread(lambda i: self._fill(calls[i], memory[i]), range(len(calls)))
        self._buffers = list(filled)
        self.largest = np.max([buffers.largest for buffers in self._buffers], axis=0)

    def maximise(
        self, datasets: np.ndarray, problems: Problem, limit: int, measure: bool = True
    ) -> SolveResult:
        plan, likelihood = self._plan, self.likelihood
        packed, per_call = pack(plan.padding.widen(problems), (len(datasets),)), plan.lanes
        if not plan.in_step and len(self._buffers) == 1:
            per_call = min(per_call, -(-len(datasets) // resources.threads()))
        calls = []
        for buffers in self._buffers:
            edges = np.searchsorted(datasets, [(run.start, run.stop) for run in buffers.runs])
            for done in range(0, np.diff(edges).max(), per_call):
                calls.append((buffers, [range(a, b)[done : done + per_call] for a, b in edges]))
        template = result_template(likelihood.size, likelihood.band, likelihood.parts)
        results = np.empty((len(datasets), packed_length(template)))

        def call(job: tuple[_Buffers, list[range]]) -> None:
            buffers, shares = job
            inputs = self._inputs(buffers.runs, shares, datasets, packed, limit, measure)
            for share, solved in zip(shares, self._call(buffers.rows, inputs), strict=False):
                results[share.start : share.stop] = solved[: len(share)]

        list(resources.spread(call, calls))
        return plan.padding.narrow(unpack(results, template))

    def _runs(self) -> Iterator[range]:
        """Consecutive data sets that fit one device's buffers, in whole groups if possible."""
        batch, plan, width, first = self.batch, self._plan, self._plan.config.width, 0
        most = min(-(-len(batch) // len(plan.devices)), plan.lanes)
        if batch.sizes.min() > 2048 and width == 1:
            most = -(-most // resources.threads())
        unshared = batch.starts.any(1)
        starts = batch.starts[unshared.argmax()]
        ends = starts + batch.sizes
        while first < len(batch):
            count = most
            if unshared.any():
                count = int(np.searchsorted(ends, starts[first] + plan.rows, "right")) - first
            if width < count < len(batch) - first:
                count -= count % width
            yield range(first, first := min(first + min(count, most), len(batch)))

    def _extent(self, run: range) -> tuple[np.ndarray, np.ndarray]:
        """The first row and the number of rows of x, y and the weights that a run reads."""
        starts = self.batch.starts[:, run.start : run.stop]
        return starts[:, 0], (starts + self.batch.sizes[run.start : run.stop]).max(1) - starts[:, 0]

    def _fill(self, runs: list[range], x: np.ndarray) -> _Buffers:
        """Copy each device's run into its share of the buffers, and standardise x on the way."""
        batch, plan, room, devices = self.batch, self._plan, self._room, len(self._plan.devices)
        centre, scale = self._coordinates.centre, self._coordinates.scale
        varying_columns, largest = plan.config.varying_columns, np.zeros(len(batch.x))
        varying = {i: aligned(1, (1, devices * room.varying_x))[0] for i in varying_columns or ()}
        y = aligned(1, (len(batch.y), devices * room.y), np.int32)[0]
        weights = aligned(1, (devices * room.weights,))[0]
        for device, run in enumerate(runs):
            firsts, counts = self._extent(run)
            in_x, in_y, in_weights = map(slice, firsts, firsts + counts)
            x_count, y_count, weight_count = counts
            x_share, varying_from = x[:, device * room.x :], device * room.varying_x
            x_share[plan.padding.blanks, :x_count] = 0
            for i, (row, column) in enumerate(zip(plan.padding.columns, batch.x, strict=True)):
                values = column[in_x] if len(column) == batch.length else column
                target = varying[row][0, varying_from:] if row in varying else x_share[row]
                filled = np.subtract(values, centre[i], out=target[: len(values)])
                filled *= scale[i]
                largest[i] = max(largest[i], filled.max(initial=0), -filled.min(initial=0))
            y[:, device * room.y :][:, :y_count] = batch.y[:, in_y]
            given = 1 if batch.weights is None else batch.weights[in_weights]
            weights[device * room.weights :][:weight_count] = given
        rows = Rows(x if varying_columns is None else SharedX(x, varying), y, weights)
        if self._mesh is not None or not plan.on_cpu:
            rows = jax.tree.map(lambda array: self._put(array, array.ndim - 1), rows)
        return _Buffers(runs, rows, largest)

    def _inputs(
        self,
        runs: list[range],
        shares: list[range],
        datasets: np.ndarray,
        packed: np.ndarray,
        limit: int,
        measure: bool,
    ) -> list[np.ndarray]:
        """The `problems` and `directory` of `kernel.maximise`, for each device's share."""
        plan, batch = self._plan, self.batch
        problems = aligned(1, (len(plan.devices), plan.lanes, packed.shape[1]))[0]
        directory = np.zeros((len(plan.devices), plan.lanes + 1, 4), np.int32)
        for device, (run, share) in enumerate(zip(runs, shares, strict=False)):
            if count := len(share):
                chosen = datasets[share.start : share.stop]
                problems[device, :count] = packed[share.start : share.stop]
                starts = batch.starts[:, chosen] - batch.starts[:, [run.start]]
                directory[device, :count] = np.vstack([starts, batch.sizes[chosen]]).T
                # The last group is filled up with copies, which take no longer than their original.
                filled = count + -count % plan.config.width
                for array in (problems, directory):
                    array[device, count:filled] = array[device, 0]
                directory[device, -1] = filled, limit, measure, 0
        return [array.reshape(-1, array.shape[-1]) for array in (problems, directory)]

    def _call(self, rows: Rows, arrays: list[np.ndarray]) -> np.ndarray:
        """The packed results, as (devices, capacity, numbers)."""
        plan = self._plan
        inputs = arrays if self._mesh is None else [self._put(array, 0) for array in arrays]
        with resources.on(None if self._mesh else plan.devices[0]):
            results = kernel.compiled(plan.config, plan.devices)(self.likelihood, rows, *inputs)
            if self._mesh is not None and not results.is_fully_addressable:
                results = jax.device_put(results, NamedSharding(self._mesh, PartitionSpec()))
            return np.asarray(results).reshape(len(plan.devices), plan.lanes, -1)

    def _put(self, array: np.ndarray, axis: int) -> jax.Array:
        """Send an array to the devices, each its share of one axis."""
        with resources.on(None):
            if self._mesh is None:
                return jax.device_put(array, self._plan.devices[0])
            sharding = NamedSharding(self._mesh, PartitionSpec(*[None] * axis, "devices"))
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
