"""Replicates that are drawn and fitted on the devices, where their shared rows stay."""

import threading
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ordjax.backend import kernel, resources
from ordjax.backend.batch import joined, select
from ordjax.backend.packing import aligned
from ordjax.backend.plan import ExecutionPlan
from ordjax.backend.problem import Problem
from ordjax.backend.replicates import OUTCOMES, Changes, Replicates, Seeded
from ordjax.backend.searches import KernelConfig, Task, in_groups
from ordjax.core import variates
from ordjax.core.arrays import AnyArray, read_slice, resized
from ordjax.core.coordinates import Coordinates
from ordjax.core.likelihood import Likelihood
from ordjax.core.rows import Rows, SharedX, window


class ResidentConfig(NamedTuple):
    kernel: KernelConfig
    capacity: int
    drawn_together: int
    varying: tuple[int, ...]
    small: bool = False


class SharedRows(NamedTuple):
    """In standard coordinates, and filled up to whole blocks."""

    rows: Rows
    size: Any
    coordinates: Coordinates


class Chunk(NamedTuple):
    """What one device is sent for one call."""

    header: AnyArray
    """(1, 3): how many replicates, and if they are seeded, the root stream and the first number."""
    items: Any
    """If they are not, their values (capacity, ..., rows)."""


def draw(
    config: ResidentConfig,
    shared: SharedRows,
    source: Any,
    chunk: Chunk,
    prepare: Callable[[Changes], Any],
) -> tuple[Changes, Any]:
    """A chunk's changes to the standard rows, and what `prepare` makes of them in user units."""
    (count, root, first_number), width = chunk.header[0], config.drawn_together
    room, (centre, scale, _) = len(shared.rows.weights), shared.coordinates

    def some(first: Array) -> tuple[Changes, Any]:
        if chunk.items is None:
            items = variates.bits(
                root, first_number + (first + jnp.arange(width)).astype(root.dtype)
            )
        else:
            items = jax.tree.map(lambda array: read_slice(array, first, width), chunk.items)
        drawn = source.draw(items)
        changes = jax.tree.map(partial(resized, length=room), drawn._replace(summary=None))
        changes = changes._replace(summary=drawn.summary)
        prepared = prepare(changes)
        if changes.columns is not None:
            rows = np.array(config.varying)
            standard = Coordinates(centre[rows], scale[rows]).apply(changes.columns)
            changes = changes._replace(columns=standard)
        return changes, prepared

    return in_groups(some, width, config.capacity, count)


def task(
    config: ResidentConfig,
    likelihood: Likelihood,
    shared: SharedRows,
    changes: Changes,
    problem: Problem,
) -> Task:
    """Of one replicate. What it shares is read from outside its lane, and so stays unbatched."""
    x, y, weights = shared.rows
    columns = [row for row in config.varying if row != OUTCOMES]
    rows = Rows(
        SharedX(x, {row: changes.columns[i, None] for i, row in enumerate(columns)}),
        y if changes.y is None else changes.y,
        weights if changes.weights is None else changes.weights,
    )
    read = partial(
        window,
        likelihood,
        rows,
        (0, 0, 0),
        shared.size,
        block=config.kernel.block,
        keep_weightless=config.kernel.varying_columns is not None,
    )
    return Task(problem, read, shared.size, None)


class Resident:
    """A job's calls of a program `function(config, shared, source, guess, chunk, starts, ...)`."""

    def __init__(self, plan: ExecutionPlan) -> None:
        self.plan, self._lock = plan, threading.Lock()
        self._held: dict[str, tuple[Any, Any]] = {}

    def hold(self, role: str, original: Any, make: Callable[[], Any]) -> Any:
        """What `make` gives, which is kept for as long as a role has the same original."""
        with self._lock:
            if role not in self._held or self._held[role][0] is not original:
                self._held[role] = original, make()
            return self._held[role][1]

    def call(
        self,
        function: Callable[..., Any],
        replicates: Replicates,
        coordinates: Coordinates,
        guess: Any,
        problems: np.ndarray,
        arguments: Any,
        wanted: int,
    ) -> list[np.ndarray]:
        """The first `wanted` results, with a row per replicate. The others stay on the devices.

        `problems` has a row for each replicate, or one for all.
        """
        plan, devices, room = self.plan, self.plan.devices, self.plan.rows
        config = ResidentConfig(
            plan.config_for(replicates.size), plan.capacity, plan.drawn_together, replicates.varying
        )
        axes = None, None, None, 0, None if len(problems) == 1 else 0, None
        program = kernel.program(function, config, axes, devices)

        def shared_rows() -> SharedRows:
            x, y, weights = select(replicates.base.rectangle(np.arange(1)), 0)
            rows = Rows(*(resized(a, room) for a in (coordinates.apply(x), y, weights)))
            return self._put(SharedRows(rows, np.int32(replicates.size), coordinates), None)

        def padded(tree: Any, pad: Callable[[Any], Any]) -> Any:
            each = partial(jax.tree.map, lambda array: pad(array) if array.ndim else array)
            return tree and self._put(tree.padded(each), None)

        def to_shared_length(array: np.ndarray) -> np.ndarray:
            return resized(array, plan.rounded(array.shape[-1]))

        source = replicates.source
        held = (
            self.hold("rows", replicates.base, shared_rows),
            self.hold("source", source, partial(padded, source, to_shared_length)),
            self.hold("guess", guess, partial(padded, guess, partial(resized, length=room))),
        )
        parts, per_call = [], plan.capacity * len(devices)
        for first in range(0, len(replicates), per_call):
            count = min(per_call, len(replicates) - first)
            edges = first + np.arange(len(devices) + 1) * count // len(devices)
            own = (
                problems if len(problems) == 1 else self._dealt(problems, edges, problems.shape[1])
            )
            inputs = [self._chunk(replicates, edges), own, arguments]
            if len(devices) > 1:
                inputs = list(map(self._put, inputs, axes[3:]))
            with resources.on(devices[0] if len(devices) == 1 else None):
                results = program(*held, *inputs)
            fetched = [kernel.fetch(result, devices) for result in results[:wanted]]
            parts += [[a[i, :size] for a in fetched] for i, size in enumerate(np.diff(edges))]
        return parts[0] if len(parts) == 1 else joined(parts)

    def _chunk(self, replicates: Replicates, edges: np.ndarray) -> Chunk:
        header, items = np.zeros((len(edges) - 1, 3), np.uint64), replicates.items
        header[:, 0] = np.diff(edges)
        if isinstance(items, Seeded):
            header[:, 1], header[:, 2] = variates.root(items.seed), items.numbers.start + edges[:-1]
            return Chunk(header, None)
        length = self.plan.rounded(replicates.size)
        return Chunk(header, jax.tree.map(lambda array: self._dealt(array, edges, length), items))

    def _dealt(self, array: np.ndarray, edges: np.ndarray, length: int) -> np.ndarray:
        """Each device's replicates at the start of its share, with a last axis of that length."""
        capacity, used = self.plan.capacity, array.shape[-1]
        shape = (len(edges) - 1) * capacity, *array.shape[1:-1], length
        buffer = aligned(1, shape, array.dtype)[0]
        for device, (start, stop) in enumerate(pairwise(edges)):
            share = buffer[device * capacity :][: stop - start]
            share[..., used:] = 0
            for first in range(0, used, 512):  # In tiles, which keep a transpose in the cache.
                span = slice(first, min(first + 512, used))
                share[..., span] = array[start:stop, ..., span]
        return buffer

    def _put(self, tree: Any, axis: int | None) -> Any:
        return jax.tree.map(lambda a: kernel.put(np.asarray(a), axis, self.plan.devices), tree)
