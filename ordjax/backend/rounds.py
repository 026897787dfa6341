"""Newton's method a round at a time, for derivatives that are summed outside a compiled kernel."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ordjax.backend import kernel, resources
from ordjax.backend.compiling import jit
from ordjax.backend.kernel import length, pack, unpack
from ordjax.backend.problem import Problem
from ordjax.core import newton
from ordjax.core.derivatives import Derivatives
from ordjax.core.newton import NewtonResult, NewtonState


def maximise_in_rounds(
    evaluate: Callable[[np.ndarray, np.ndarray], Derivatives], problems: Problem, limit: int
) -> tuple[NewtonResult, Derivatives]:
    """`newton.maximise` for each order. `evaluate` takes the lanes still running, and a point each.

    The parameters are padded to a few sizes, so that most models share the compiled step.
    """
    (count, size), rest = problems.start.shape, problems.criterion.linear_term.shape[1]
    band, wide = size - rest, 24 if rest <= 24 else -(-rest // 64) * 64
    step, width, given, returned = _step(band + wide, band)
    searching = length(given[0])
    state, results = np.zeros((count, length(given))), np.empty((count, length(returned)))
    _, padded, found = unpack(state, _as_floats(band + wide, band))
    _fill(padded, slice(None), problems._replace(level_maps=()))
    lanes, trials = np.arange(count), problems.guess
    buffer = kernel.aligned(1, (width, state.shape[1]))[0]
    with resources.locally():
        while len(lanes):
            _fill(found, lanes, evaluate(lanes, trials))
            for own in (lanes[i : i + width] for i in range(0, len(lanes), width)):
                buffer[: len(own)] = state[own]
                results[own] = np.asarray(step(buffer, len(own), limit))[: len(own)]
            state[lanes, :searching] = results[lanes, :searching]
            lanes = lanes[results[lanes, searching] > 0]
            trials = results[lanes, searching + 1 : searching + 1 + size]
    exact = kernel.templates(size, band, ())[1]
    return jax.tree.map(
        lambda array, like: array[:, *map(slice, like.shape)],
        (unpack(results, returned)[-1], found),
        (exact.endpoint, exact.derivatives),
    )


def _fill(padded: Any, lanes: Any, values: Any) -> None:
    for wide, own in zip(jax.tree.leaves(padded), jax.tree.leaves(values), strict=True):
        wide[lanes, *map(slice, own.shape[1:])] = own


@cache
def _templates(size: int, band: int) -> tuple[Any, Any]:
    """What a step is given, and what it returns."""
    order, report = kernel.templates(size, band, ())
    point, real, whole, flag = order.start, np.float64(0), np.int32(0), np.False_
    search: Any = NewtonState(*(point, real, point, real, real, whole, flag, whole))  # type: ignore[arg-type]
    return (search, order, report.derivatives), (search, flag, point, report.endpoint)


@cache
def _as_floats(size: int, band: int) -> Any:
    """Templates under which `unpack` gives views, which can be written to."""
    return jax.tree.map(lambda like: np.broadcast_to(0.0, like.shape), _templates(size, band)[0])


@cache
def _step(size: int, band: int) -> tuple[Any, int, Any, Any]:
    given, returned = _templates(size, band)
    width = max(1, 20_000 // length(given))
    return jit(partial(_advance, given, returned)), width, given, returned


def _advance(given: Any, returned: Any, packed: Array, count: Array, limit: Array) -> Array:
    def one(lane: Array, results: Array) -> Array:
        search, order, found = unpack(packed[lane], given)
        fresh = newton.begin(order.start, order.guess)
        search = jax.tree.map(partial(jnp.where, search.iterations == 0), fresh, search)
        search, factor = newton.advance(search, found, order.criterion)
        answer = search, search.running(limit), search.trial, newton.finish(search, factor)
        return results.at[lane].set(pack(answer, (), jnp))

    return lax.fori_loop(0, count, one, jnp.zeros((len(packed), length(returned))))
