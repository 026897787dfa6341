"""The backend that copies a batch into the kernel's buffers, and calls the kernel."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from ordjax.backend import kernel, resources
from ordjax.backend.batch import Batch
from ordjax.backend.packing import aligned, pack, packed_length, result_template, unpack
from ordjax.backend.plan import ExecutionPlan
from ordjax.backend.problem import Problem, SolveResult
from ordjax.core.coordinates import Coordinates
from ordjax.core.rows import Rows


class _Buffers(NamedTuple):
    """The rows for one call of the kernel."""

    runs: list[range]
    """Each device's consecutive data sets."""
    rows: Rows
    max_abs_columns: np.ndarray


class CompiledBackend:
    """A `Backend` for data sets of at most `plan.rows` rows."""

    def __init__(self, batch: Batch, coordinates: Coordinates | None, plan: ExecutionPlan) -> None:
        devices, columns = len(plan.devices), len(batch.x)
        self.likelihood, self._plan = plan.padding.likelihood, plan
        self.batch = batch.with_even_columns()
        self._coordinates = coordinates or Coordinates(np.zeros(columns), np.ones(columns))
        runs = list(self._runs())
        calls = [runs[i : i + devices] for i in range(0, len(runs), devices)]
        self._room = Rows(*(plan.room(each.any(), batch.sizes.max()) for each in self.batch.starts))
        """The rows that each device has in each buffer."""
        # One allocation gets huge pages, which are much quicker to touch for the first time.
        memory = aligned(len(calls), (self.likelihood.columns, devices * self._room.x))
        filled = resources.spread(lambda i: self._fill(calls[i], memory[i]), range(len(calls)))
        self._buffers = list(filled)
        self.max_abs_columns = np.max([each.max_abs_columns for each in self._buffers], axis=0)

    def maximise(
        self, datasets: np.ndarray, problems: Problem, limit: int, measure: bool = True
    ) -> SolveResult:
        plan, likelihood = self._plan, self.likelihood
        packed, per_call = pack(plan.padding.widen(problems), (len(datasets),)), plan.capacity
        if plan.config.width == 1 and plan.on_cpu and len(self._buffers) == 1:
            per_call = min(per_call, -(-len(datasets) // resources.threads()))
        calls = []
        for buffers in self._buffers:
            edges = np.searchsorted(datasets, [(run.start, run.stop) for run in buffers.runs])
            for done in range(0, np.diff(edges).max(), per_call):
                calls.append((buffers, [np.arange(a, b)[done : done + per_call] for a, b in edges]))
        template = result_template(likelihood.size, likelihood.band, likelihood.parts)
        results = np.empty((len(datasets), packed_length(template)))

        def call(job: tuple[_Buffers, list[np.ndarray]]) -> None:
            buffers, shares = job
            if plan.config.width > 1:  # A group takes as long as its longest data set.
                shares = [s[self.batch.sizes[datasets[s]].argsort(kind="stable")] for s in shares]
            inputs = self._inputs(buffers.runs, shares, datasets, packed, limit, measure)
            for share, solved in zip(shares, self._call(buffers.rows, inputs), strict=False):
                results[share] = solved[: len(share)]

        list(resources.spread(call, calls, plan.feeding_threads))
        return plan.padding.narrow(unpack(results, template))

    def _runs(self) -> Iterator[range]:
        """Consecutive data sets that fit one device's buffers."""
        batch, plan, first = self.batch, self._plan, 0
        most = min(-(-len(batch) // len(plan.devices)), plan.capacity)
        if batch.sizes.min() > 2048 and plan.on_cpu:
            most = -(-most // resources.threads())
        unshared = batch.starts.any(1)
        starts = batch.starts[unshared.argmax()]
        ends = starts + batch.sizes
        while first < len(batch):
            count = most
            if unshared.any():
                count = int(np.searchsorted(ends, starts[first] + plan.rows, "right")) - first
            yield range(first, first := min(first + min(count, most), len(batch)))

    def _fill(self, runs: list[range], x: np.ndarray) -> _Buffers:
        """Copy each device's run into its share of the buffers, and standardise x on the way."""
        batch, plan, room, devices = self.batch, self._plan, self._room, len(self._plan.devices)
        (centre, scale, _), largest = self._coordinates, np.zeros(len(batch.x))
        y = aligned(1, (len(batch.y), devices * room.y), np.int32)[0]
        weights = aligned(1, (devices * room.weights,))[0]
        for device, run in enumerate(runs):
            starts = batch.starts[:, run.start : run.stop]
            firsts, ends = starts[:, 0], (starts + batch.sizes[run.start : run.stop]).max(1)
            in_x, in_y, in_weights = map(slice, firsts, ends)
            x_count, y_count, weight_count = ends - firsts
            x_share = x[:, device * room.x :][:, :x_count]
            x_share[plan.padding.blanks] = 0
            for i, (row, column) in enumerate(zip(plan.padding.columns, batch.x, strict=True)):
                filled = np.subtract(column[in_x], centre[i], out=x_share[row])
                filled *= scale[i]
                largest[i] = max(largest[i], filled.max(initial=0), -filled.min(initial=0))
            y[:, device * room.y :][:, :y_count] = batch.y[:, in_y]
            given = 1 if batch.weights is None else batch.weights[in_weights]
            weights[device * room.weights :][:weight_count] = given
        rows = Rows(x, y, weights)
        if devices > 1 or not plan.on_cpu:
            rows = jax.tree.map(lambda array: kernel.put(array, array.ndim - 1, plan.devices), rows)
        return _Buffers(runs, rows, largest)

    def _inputs(
        self,
        runs: list[range],
        shares: list[np.ndarray],
        datasets: np.ndarray,
        packed: np.ndarray,
        limit: int,
        measure: bool,
    ) -> list[np.ndarray]:
        """The `problems` and `directory` of `kernel.maximise`, for each device's share."""
        plan, batch = self._plan, self.batch
        problems = aligned(1, (len(plan.devices), plan.capacity, packed.shape[1]))[0]
        directory = np.zeros((len(plan.devices), plan.capacity + 1, 4), np.int32)
        for device, (run, share) in enumerate(zip(runs, shares, strict=False)):
            count, chosen = len(share), datasets[share]
            problems[device, :count] = packed[share]
            starts = batch.starts[:, chosen] - batch.starts[:, [run.start]]
            directory[device, :count] = np.vstack([starts, batch.sizes[chosen]]).T
            directory[device, -1] = count, limit, measure, 0
        return [array.reshape(-1, array.shape[-1]) for array in (problems, directory)]

    def _call(self, rows: Rows, arrays: list[np.ndarray]) -> np.ndarray:
        """The packed results, as (devices, capacity, numbers)."""
        config, devices = self._plan.config_for(int(self.batch.sizes.max())), self._plan.devices
        inputs = arrays if len(devices) == 1 else [kernel.put(a, 0, devices) for a in arrays]
        with resources.on(devices[0] if len(devices) == 1 else None):
            results = kernel.compiled(config, devices)(self.likelihood, rows, *inputs)
        return kernel.fetch(results, devices)
