"""The kernel: one compiled program that runs Newton's method on each of many data sets.

A few data sets may advance in step, as the lanes of `vmap`.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from ordjax.backend.compiling import jit
from ordjax.backend.packing import pack, packed_length, problem_template, result_template, unpack
from ordjax.backend.problem import SolveResult
from ordjax.core import newton, validity
from ordjax.core.arrays import read_slice, write_slice
from ordjax.core.derivatives import derivatives
from ordjax.core.firth import bias_reducing
from ordjax.core.likelihood import Likelihood
from ordjax.core.rows import Rows, window


class KernelConfig(NamedTuple):
    """What is fixed in a compiled kernel, besides the model and the sizes of its buffers."""

    block: int
    """Rows evaluated at a time."""
    width: int
    """Lanes: how many data sets advance in step."""
    small: bool = False
    """Favour a short compilation over a short run?"""
    varying_columns: tuple[int, ...] | None = None
    """If the data sets share y, their levels and their size: the rows of x that differ."""
    firth: bool = False


def maximise(
    config: KernelConfig, likelihood: Likelihood, rows: Rows, problems: Array, directory: Array
) -> Array:
    """From packed `Problem`s (capacity, numbers) to their packed `SolveResult`s.

    `directory` is (capacity + 1, 4). A row says where a problem's data start in x, y and the
    weights, and how many rows they have. The last holds the number of problems, the iteration
    limit, and whether to measure the slack.
    """
    problem_like = problem_template(likelihood.size, likelihood.band, likelihood.levels)
    result_like = result_template(likelihood.size, likelihood.band, likelihood.parts)
    (count, limit, measure, _), block, width = directory[-1], config.block, config.width

    def solve_lane(packed: Array, entry: Array) -> Array:
        problem, starts = unpack(packed, problem_like), entry[:3]
        # What the lanes share is read from outside them, so that `vmap` leaves it unbatched.
        shared = config.varying_columns is not None
        size, level_maps = (directory[0, 3], None) if shared else (entry[3], problem.level_maps)
        blocks = lax.div(size + (block - 1), np.int32(block))
        read = partial(window, likelihood, rows, starts, size, block=block)
        source = (
            partial(bias_reducing, free=problem.criterion.free)
            if config.firth
            else partial(derivatives, varying_columns=config.varying_columns)
        )
        evaluate = partial(source, likelihood, block=read, blocks=blocks, level_maps=level_maps)
        endpoint, last = newton.maximise(
            evaluate, newton.begin(problem.start, problem.guess), problem.criterion, limit
        )

        def least_slack(index: Array, so_far: Array) -> Array:
            part = read(index)
            by_row = validity.slack(likelihood, endpoint.params, part.x, level_maps)
            return jnp.minimum(so_far, validity.least(likelihood, by_row, part))

        slack = jnp.full(likelihood.parts, jnp.inf)
        if likelihood.can_be_invalid:
            slack = lax.fori_loop(0, blocks * measure, least_slack, slack)
        return pack(SolveResult(endpoint, last, slack), ())

    def solve_group(index: Array, results: Array) -> Array:
        packed, entries = (read_slice(a, index * width, width) for a in (problems, directory))
        if width == 1:  # `vmap` would turn a lone lane's slices into gathers.
            solved = solve_lane(packed[0], entries[0])[None]
        else:
            solved = jax.vmap(solve_lane)(packed, entries)
        return write_slice(results, solved, index * width, 0)

    groups = lax.div(count + (width - 1), np.int32(width))
    empty = jnp.zeros((len(problems), packed_length(result_like)))
    return lax.fori_loop(0, groups, solve_group, empty)


@cache
def compiled(config: KernelConfig, devices: tuple[jax.Device, ...]) -> Callable[..., Array]:
    """`maximise` under jit. Several devices each take their own share of every array."""
    if len(devices) == 1:
        return jit(partial(maximise, config), small=config.small)
    return jit(partial(_on_devices, config, devices), small=config.small, devices=devices)


def mesh_of(devices: tuple[jax.Device, ...]) -> Mesh:
    return Mesh(np.array(devices), ("devices",))


def _on_devices(config: KernelConfig, devices: tuple[jax.Device, ...], *arguments: Any) -> Array:
    mesh = mesh_of(devices)
    shared, first, last = PartitionSpec(), PartitionSpec("devices"), PartitionSpec(None, "devices")
    inputs = shared, Rows(last, last, first), first, first
    kernel = partial(maximise, config)
    return jax.shard_map(kernel, mesh=mesh, in_specs=inputs, out_specs=first, check_vma=False)(
        *arguments
    )
