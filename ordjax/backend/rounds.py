"""Newton's loop in Python around a compiled step, for derivatives summed outside a kernel."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ordjax.backend import packing, resources
from ordjax.backend.compiling import jit
from ordjax.backend.packing import aligned, pack, packed_length, unpack
from ordjax.backend.problem import Problem
from ordjax.core import newton
from ordjax.core.derivatives import Derivatives
from ordjax.core.newton import NewtonResult, NewtonState, Precision


class _StepInput(NamedTuple):
    state: NewtonState
    problem: Problem
    derivatives: Derivatives


class _StepOutput(NamedTuple):
    state: NewtonState
    running: np.ndarray
    trial: np.ndarray
    endpoint: NewtonResult


def maximise_in_rounds(
    evaluate: Callable[[np.ndarray, np.ndarray], Derivatives],
    problems: Problem,
    limit: int,
    precision: Precision = Precision(),  # noqa: B008
) -> tuple[NewtonResult, Derivatives]:
    """`newton.maximise` for each problem.

    `evaluate` takes the indices of the problems still running, and a point for each. The
    parameters are padded to a few sizes, so that most models share the compiled step.
    """
    (count, size), dense = problems.start.shape, problems.criterion.linear_term.shape[1]
    band = size - dense
    padded = band + (24 if dense <= 24 else -(-dense // 64) * 64)
    input_like, output_like = _templates(padded, band)
    inputs = np.zeros((count, packed_length(input_like)))
    outputs = np.empty((count, packed_length(output_like)))
    given, returned = unpack(inputs, input_like, False), unpack(outputs, output_like, False)
    unpadded, problems = packing.result_template(size, band), problems._replace(level_maps=())
    _fill(_corners(given.problem, packing.problem_template(size, band)), slice(None), problems)
    derivatives = _corners(given.derivatives, unpadded.derivatives)
    state = slice(packed_length(input_like.state))  # Both records begin with it.
    buffer = aligned(1, (capacity := max(1, 20_000 // inputs.shape[1]), inputs.shape[1]))[0]
    step, running, trials = _step(padded, band, buffer.shape), np.arange(count), problems.guess
    settings = np.array([limit, *precision], float)
    with resources.locally():
        while len(running):
            _fill(derivatives, running, evaluate(running, trials))
            for part in (running[i : i + capacity] for i in range(0, len(running), capacity)):
                buffer[: len(part)] = inputs[part]
                outputs[part] = np.asarray(step(buffer, len(part), settings))[: len(part)]
            inputs[running, state] = outputs[running, state]
            running = running[returned.running[running] > 0]
            trials = returned.trial[running, :size]
    endpoint = _corners(returned.endpoint, unpadded.endpoint)
    status, iterations = endpoint.status.astype(np.int32), endpoint.iterations.astype(np.int32)
    return endpoint._replace(status=status, iterations=iterations), derivatives


def _corners[Record](padded: Record, template: Record) -> Record:
    """Views of each array's leading corner, of the shape that the template has for one problem."""
    return jax.tree.map(lambda array, like: array[:, *map(slice, like.shape)], padded, template)


def _fill[Record](views: Record, index: np.ndarray | slice, record: Record) -> None:
    for view, values in zip(jax.tree.leaves(views), jax.tree.leaves(record), strict=True):
        view[index] = values


@cache
def _templates(size: int, band: int) -> tuple[_StepInput, _StepOutput]:
    problem, result = packing.problem_template(size, band), packing.result_template(size, band)
    vector, scalar, count = problem.start, result.endpoint.objective, result.endpoint.iterations
    flag = np.zeros((), bool)
    state = NewtonState(vector, scalar, vector, scalar, scalar, count, flag, count)
    given = _StepInput(state, problem, result.derivatives)
    return given, _StepOutput(state, flag, vector, result.endpoint)


@cache
def _step(size: int, band: int, buffer: tuple[int, ...]) -> Callable[..., Array]:
    """It is compiled while the first evaluation compiles its own functions."""
    step = jit(partial(_advance, size, band))

    def prepare() -> None:
        with resources.locally():
            step(np.zeros(buffer), 0, np.zeros(3))

    resources.in_background(prepare)
    return step


def _advance(size: int, band: int, packed: Array, count: Array, settings: Array) -> Array:
    """From the first `count` packed `_StepInput`s to their packed `_StepOutput`s.

    The settings are the limit of evaluations, and the `Precision`.
    """
    limit, precision = settings[0], Precision(*settings[1:])
    input_like, output_like = _templates(size, band)

    def advance_one(index: Array, outputs: Array) -> Array:
        state, problem, derivatives = unpack(packed[index], input_like)
        initial = newton.begin(problem.start, problem.guess)
        state = jax.tree.map(partial(jnp.where, state.iterations == 0), initial, state)
        state, factor = newton.advance(state, derivatives, problem.criterion, precision)
        output = _StepOutput(state, state.running(limit), state.trial, newton.finish(state, factor))
        return outputs.at[index].set(pack(output, ()))

    empty = jnp.zeros((len(packed), packed_length(output_like)))
    return lax.fori_loop(0, count, advance_one, empty)
