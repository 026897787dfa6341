"""Newton's method on many data sets within one compiled program, in turn or in step."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ordjax.backend.packing import pack, packed_length, unpack
from ordjax.backend.problem import Problem, SolveResult
from ordjax.core import newton, validity
from ordjax.core.arrays import read_slice, write_slice
from ordjax.core.derivatives import Derivatives, derivatives
from ordjax.core.firth import bias_reducing
from ordjax.core.likelihood import LevelMaps, Likelihood
from ordjax.core.newton import NewtonResult
from ordjax.core.rows import Rows


class KernelConfig(NamedTuple):
    """What is fixed in a compiled kernel, besides the model and the sizes of its buffers."""

    block: int
    """Rows evaluated at a time."""
    width: int
    """Lanes: how many data sets advance in step."""
    small: bool = False
    """Favour a short compilation over a short run?"""
    varying_columns: tuple[int, ...] | None = None
    """If one matrix product gives the Hessians of all lanes: the rows of x that differ."""
    firth: bool = False
    one_block: bool = False
    """Does every data set fit in a block, which spares the loop over them?"""
    damped: bool = True
    """As in `newton.advance`."""


class Task(NamedTuple):
    """One data set's problem, and its rows."""

    problem: Problem
    read: Callable[[Array], Rows]
    """From the number of a block to its rows."""
    size: Array
    level_maps: LevelMaps | None


def search_each(
    config: KernelConfig,
    likelihood: Likelihood,
    task: Callable[[Array], Task],
    report: Callable[[Array, SolveResult], Any],
    capacity: int,
    count: Array,
    limit: Array | int,
    measure: Array | int,
) -> Any:
    """Solve the tasks 0 to `count` - 1, and stack what is reported of each, up to `capacity`.

    `limit` bounds each one's evaluations, and `measure` is 1 to measure its slack.
    """

    def blocks(own: Task) -> Array | int:
        return 1 if config.one_block else _groups(own.size, config.block)

    def evaluate(own: Task, params: Array) -> Derivatives:
        source = (
            partial(bias_reducing, free=own.problem.criterion.free)
            if config.firth
            else partial(derivatives, varying_columns=config.varying_columns)
        )
        return source(likelihood, params, own.read, blocks(own), own.level_maps)

    def conclude(index: Array, endpoint: NewtonResult, last: Derivatives) -> Any:
        own, slack = task(index), jnp.full(likelihood.parts, jnp.inf)

        def least_slack(block: Array, so_far: Array) -> Array:
            rows = own.read(block)
            by_row = validity.slack(likelihood, endpoint.params, rows.x, own.level_maps)
            return jnp.minimum(so_far, validity.least(likelihood, by_row, rows))

        if likelihood.can_be_invalid:
            slack = lax.fori_loop(0, blocks(own) * measure, least_slack, slack)
        return report(index, SolveResult(endpoint, last, slack))

    def begin(index: Array) -> newton.NewtonState:
        return newton.begin(*task(index).problem[:2])

    if config.width == 1:  # `vmap` would turn a lone lane's slices into gathers.

        def in_turn(index: Array) -> Any:
            own = task(index)
            ended = newton.maximise(
                partial(evaluate, own), begin(index), own.problem.criterion, limit, config.damped
            )
            return jax.tree.map(lambda array: array[None], conclude(index, *ended))

        return in_groups(in_turn, 1, capacity, count)

    def step(index: Array, state: newton.NewtonState) -> tuple[Any, ...]:
        last = evaluate(own := task(index), state.trial)
        return *newton.advance(state, last, own.problem.criterion, damped=config.damped), last

    states = jax.vmap(begin)(jnp.arange(capacity, dtype=jnp.int32))
    ends, like = _in_rounds(step, states, config.width, count, limit)

    def finish(first: Array) -> Any:
        state, factor, last = unpack(read_slice(ends, first, config.width), like)
        index = jnp.minimum(first + jnp.arange(config.width, dtype=jnp.int32), count - 1)
        return jax.vmap(conclude)(index, jax.vmap(newton.finish)(state, factor), last)

    return in_groups(finish, config.width, capacity, count)


def _in_rounds(
    step: Callable[..., Any], states: Any, width: int, count: Array, limit: Array | int
) -> tuple[Array, Any]:
    """Each data set's last result of `step`, packed, and its template.

    A round gives one step to each search that is running, in groups made up anew. So a slow
    search holds up no other, and only a round's last group has idle lanes.
    """
    capacity, step = len(states.params), jax.jit(jax.vmap(step), inline=True)
    lanes = jnp.arange(width, dtype=jnp.int32)
    shapes = step.eval_shape(lanes, jax.tree.map(lambda array: array[:width], states))
    like = jax.tree.map(lambda shape: np.zeros(shape.shape[1:], shape.dtype), shapes)
    head = packed_length(like[0])

    def running(ends: Array) -> Array:
        return unpack(ends[:, :head], like[0]).running(limit) & (jnp.arange(capacity) < count)

    def one_round(ends: Array) -> Array:
        wanted = running(ends)
        order, total = jnp.nonzero(wanted, size=capacity)[0].astype(jnp.int32), wanted.sum()

        def one_group(group: Array, ends: Array) -> Array:
            index = read_slice(order, group * width, width)
            state = unpack(ends.at[index, :head].get(mode="promise_in_bounds"), like[0])
            target = jnp.where(group * width + lanes < total, index, capacity + lanes)
            stepped = pack(step(index, state), (width,))
            return ends.at[target].set(stepped, mode="drop", unique_indices=True)

        return lax.fori_loop(0, _groups(total, width), one_group, ends)

    ends = jnp.pad(pack(states, (capacity,)), [(0, 0), (0, packed_length(like) - head)])
    return lax.while_loop(lambda ends: running(ends).any(), one_round, ends), like


def in_groups(function: Callable[[Array], Any], width: int, capacity: int, count: Array) -> Any:
    """Arrays (capacity, ...), whose first `count` entries the function gives `width` at a time.

    It takes the number of the first. The capacity is a multiple of the width.
    """
    function = jax.jit(function, inline=True)  # So that it is traced once.
    shapes = function.eval_shape(jnp.int32(0))
    empty = jax.tree.map(lambda a: jnp.zeros((capacity, *a.shape[1:]), a.dtype), shapes)

    def add(group: Array, arrays: Any) -> Any:
        first = group * width
        return jax.tree.map(lambda a, new: write_slice(a, new, first, 0), arrays, function(first))

    return lax.fori_loop(jnp.int32(0), _groups(count, width), add, empty)


def _groups(count: Array, width: int) -> Array:
    return lax.div(count.astype(jnp.int32) + (width - 1), np.int32(width))
