"""The kernel: one compiled program that runs Newton's method on each data set of a batch."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ordjax.backend import resources
from ordjax.backend.compiling import jit
from ordjax.backend.packing import pack, problem_template, unpack
from ordjax.backend.searches import KernelConfig, Task, search_each
from ordjax.core.likelihood import Likelihood
from ordjax.core.rows import Rows, window

Devices = tuple[jax.Device, ...]


def maximise(
    config: KernelConfig, likelihood: Likelihood, rows: Rows, problems: Array, directory: Array
) -> Array:
    """From packed `Problem`s (capacity, numbers) to their packed `SolveResult`s.

    `directory` is (capacity + 1, 4). A row says where a problem's data start in x, y and the
    weights, and how many rows they have. The last holds the number of problems, the iteration
    limit, and whether to measure the slack.
    """
    template = problem_template(likelihood.size, likelihood.band, likelihood.levels)

    def task(index: Array) -> Task:
        problem, (*starts, size) = unpack(problems[index], template), directory[index]
        read = partial(window, likelihood, rows, starts, size, block=config.block)
        return Task(problem, read, size, problem.level_maps)

    def report(_: Array, result: Any) -> Array:
        return pack(result, ())

    return search_each(config, likelihood, task, report, len(problems), *directory[-1, :3])


def compiled(config: KernelConfig, devices: Devices) -> Callable[..., Array]:
    return program(maximise, config, (None, Rows(1, 1, 0), 0, 0), devices)


@cache
def program(
    function: Callable[..., Any], config: Any, axes: tuple[Any, ...], devices: Devices
) -> Callable[..., Any]:
    """`function(config, ...)` under jit. Several devices each take their share of the arguments'
    `axes` (None for the whole), and give their share of the results' first axis.
    """
    if len(devices) == 1:
        return jit(partial(function, config), small=config.small)
    shared_out = partial(_on_devices, function, config, axes, devices)
    return jit(shared_out, small=config.small, devices=devices)


def put(array: np.ndarray, axis: int | None, devices: Devices) -> jax.Array:
    """Send an array to the devices, each its share of an axis, or with None the whole."""
    with resources.on(None):
        if len(devices) == 1:
            return jax.device_put(array, devices[0])
        sharding = NamedSharding(_mesh(devices), _spec(axis))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def fetch(array: jax.Array, devices: Devices) -> np.ndarray:
    """A result as (devices, capacity, ...), with the shares of other hosts too."""
    if not array.is_fully_addressable:
        with resources.on(None):
            array = jax.device_put(array, NamedSharding(_mesh(devices), PartitionSpec()))
    return np.asarray(array).reshape(len(devices), len(array) // len(devices), *array.shape[1:])


def _mesh(devices: Devices) -> Mesh:
    return Mesh(np.array(devices), ("devices",))


def _spec(axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "devices")


def _on_devices(
    function: Callable[..., Any], config: Any, axes: Any, devices: Devices, *arguments: Any
) -> Any:
    specs = jax.tree.map(_spec, axes, is_leaf=lambda axis: axis is None)
    mapped = partial(jax.shard_map, mesh=_mesh(devices), out_specs=_spec(0), check_vma=False)
    return mapped(partial(function, config), in_specs=specs)(*arguments)
