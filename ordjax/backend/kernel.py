"""The compiled program: Newton's method on each of a stack of data sets."""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from ordjax.backend.compiling import jit
from ordjax.backend.problem import Problem, SolveResult
from ordjax.core import newton, validity
from ordjax.core.derivatives import Derivatives, derivatives
from ordjax.core.firth import bias_reducing
from ordjax.core.information import Information
from ordjax.core.likelihood import Likelihood, Rows, window
from ordjax.core.newton import Criterion, NewtonResult


class KernelConfig(NamedTuple):
    """What is fixed in a compiled kernel, besides the model and the sizes of its buffers."""

    block: int
    """Rows evaluated at a time."""
    width: int
    """Lanes that advance in step."""
    small: bool = False
    varying_columns: tuple[int, ...] | None = None
    """If the lanes share y, their levels and their size, the rows of x that they do not share."""
    firth: bool = False


def pack(tree: Any, lead: tuple[int, ...], xp: Any = np) -> Any:
    """A tree's arrays side by side. One array in and one out saves transfers and compilation."""
    leaves = [leaf.reshape(*lead, leaf.size // math.prod(lead)) for leaf in jax.tree.leaves(tree)]
    return xp.concatenate(leaves, axis=-1, dtype=np.float64)


def aligned(count: int, shape: tuple[int, ...], dtype: Any = np.float64) -> np.ndarray:
    """Empty arrays that a CPU device can use without a copy, which needs them on a cache line."""
    size, per_line = math.prod(shape), 64 // np.dtype(dtype).itemsize
    stride = size + -size % per_line
    memory = np.empty(count * stride + per_line, dtype)
    first = -memory.ctypes.data % 64 // memory.itemsize
    return (
        memory[first : first + count * stride]
        .reshape(count, stride)[:, :size]
        .reshape(count, *shape)
    )


def length(like: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(like))


def unpack(packed: Any, like: Any) -> Any:
    leaves, structure = jax.tree.flatten(like)
    ends = np.cumsum([leaf.size for leaf in leaves]).tolist()
    parts = (
        packed[..., end - leaf.size : end]
        .reshape(packed.shape[:-1] + leaf.shape)
        .astype(leaf.dtype, copy=False)
        for leaf, end in zip(leaves, ends, strict=True)
    )
    return jax.tree.unflatten(structure, parts)


@cache
def templates(size: int, band: int, levels: tuple[int, ...]) -> tuple[Problem, SolveResult]:
    """The shapes and types of one lane's order and report."""

    def real(*shape: int, dtype: Any = np.float64) -> np.ndarray:
        return np.broadcast_to(dtype(0), shape)

    rest, whole = size - band, partial(real, dtype=np.int32)
    criterion = Criterion(
        real(size, dtype=np.bool_), real(size), real(), real(rest, rest), real(rest), real()
    )
    endpoint = NewtonResult(
        real(size), real(size), real(), whole(), whole(), real(), real(size, rest), real(band)
    )
    information = Information(real(band), real(band), real(band, rest), real(rest, rest))
    return (
        Problem(real(size), real(size), criterion, tuple(whole(3, count + 1) for count in levels)),
        SolveResult(
            endpoint,
            Derivatives(real(), real(size), information),
            real(max(2 * len(levels) - 1, 0)),
        ),
    )


def maximise(
    config: KernelConfig, likelihood: Likelihood, rows: Rows, problems: Array, numbers: Array
) -> Array:
    """Carry out packed problems, and return the packed reports.

    `numbers` is (lanes + 1, 4): where each lane starts in x, y and the weights, and its size; then
    the number of lanes in use, the iteration limit, and whether to measure the slack.
    """
    order_like, report_like = templates(likelihood.size, likelihood.band, likelihood.levels)
    (count, limit, measure, _), block, width = numbers[-1], config.block, config.width

    def one(packed: Array, place: Array) -> Array:
        order, starts = unpack(packed, order_like), place[:3]
        size, level_maps = (
            (place[3], order.level_maps)
            if config.varying_columns is None
            else (numbers[0, 3], None)
        )
        blocks = lax.div(size + (block - 1), np.int32(block))
        read = partial(window, likelihood, rows, starts, size, block=block)
        source = (
            partial(bias_reducing, free=order.criterion.free)
            if config.firth
            else partial(derivatives, own=config.varying_columns)
        )
        evaluate = partial(source, likelihood, block=read, blocks=blocks, level_maps=level_maps)
        endpoint, found = newton.maximise(
            evaluate, newton.begin(order.start, order.guess), order.criterion, limit
        )

        def least(index: Array, so_far: Array) -> Array:
            own = read(index)
            slack = validity.slack(likelihood, endpoint.params, own.x, level_maps)
            return jnp.minimum(so_far, jnp.where(own.used(likelihood)[None], slack, jnp.inf).min(1))

        slack = jnp.full(report_like.slack.shape, jnp.inf)
        if likelihood.can_be_invalid:
            slack = lax.fori_loop(0, blocks * measure, least, slack)
        return pack(SolveResult(endpoint, found, slack), (), jnp)

    def group(index: Array, reports: Array) -> Array:
        own = [
            lax.dynamic_slice_in_dim(a, index * width, width, allow_negative_indices=False)
            for a in (problems, numbers)
        ]
        # A lone lane skips vmap, which would turn its slices into gathers.
        done = one(own[0][0], own[1][0])[None] if width == 1 else jax.vmap(one)(*own)
        return lax.dynamic_update_slice_in_dim(
            reports, done, index * width, 0, allow_negative_indices=False
        )

    groups = lax.div(count + (width - 1), np.int32(width))
    return lax.fori_loop(0, groups, group, jnp.zeros((len(problems), length(report_like))))


@cache
def compiled(config: KernelConfig, mesh: Mesh | None) -> Any:
    """`maximise` under jit. With a mesh, each device takes its own share of every array."""
    kernel = partial(maximise, config)
    if mesh is None:
        return jit(kernel, small=config.small)
    shared, first, last = PartitionSpec(), PartitionSpec("devices"), PartitionSpec(None, "devices")
    inputs = shared, Rows(last, last, first), first, first
    return jit(
        jax.shard_map(kernel, mesh=mesh, in_specs=inputs, out_specs=first, check_vma=False),
        small=config.small,
    )
