"""Damped Newton's method: the one solver of every model.

A search alternates two things: someone evaluates the derivatives at `search.trial`, and `advance`
turns them into the next search. `maximise` is that loop for `jit`.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ordjax.core.derivatives import Derivatives
from ordjax.core.information import Factor
from ordjax.core.predictors import matmul


class Status(enum.IntEnum):
    """How a search ended."""

    CONVERGED = 0
    """The step is negligible and the Hessian negative definite."""
    FLAT = 1
    """The likelihood has stopped rising, but not at a unique finite maximum."""
    UNFINISHED = 2
    """The search ran out of iterations, or found no step that is possible and rises."""
    INVALID = 3
    """It converged, but some row has a negative probability at a level or cell."""


class Criterion(NamedTuple):
    """What is maximised besides the data: loglik + linear_term'b - b' penalty b / 2, b past the band."""

    free: Any
    max_abs_x: Any
    """The most that a unit change of each parameter moves any row's predictor."""
    weight: Any
    """The sum of the weights, against which gains are judged."""
    penalty: Any
    linear_term: Any
    negligible: Any = 0
    """A gain below this, or near rounding, ends the search as flat unless it is shrinking fast."""


class NewtonState(NamedTuple):
    params: Array
    """The best point so far."""
    objective: Array
    step: Array
    decrement: Array
    """Twice the rise that the last full step promised."""
    damping: Array
    stalled_steps: Array
    """How many steps in a row gained next to nothing without closing in."""
    converged: Array
    iterations: Array

    @property
    def trial(self) -> Array:
        return self.params + self.step

    @property
    def status(self) -> Array:
        unconverged = jnp.where(self.stalled_steps >= _PATIENCE, Status.FLAT, Status.UNFINISHED)
        return jnp.where(self.converged, Status.CONVERGED, unconverged).astype(jnp.int32)

    def running(self, limit: Any) -> Array:
        return ~self.converged & (self.stalled_steps < _PATIENCE) & (self.iterations < limit)


class NewtonResult(NamedTuple):
    """The end of a search."""

    params: Any
    step: Any
    """What the search would have tried next."""
    objective: Any
    status: Any
    iterations: Any
    damping: Any
    cov_factor: Any
    """With `band_variance`, the inverse information: see `Factor.cov_factor`."""
    band_variance: Any


_PATIENCE = 3


def begin(start: Array, guess: Array) -> NewtonState:
    """Try `guess` first, and fall back towards `start`, where the likelihood must be finite."""
    infinity, zero = jnp.full((), jnp.inf, start.dtype), jnp.zeros((), jnp.int32)
    damping = jnp.zeros_like(infinity)
    return NewtonState(start, -infinity, guess - start, infinity, damping, zero, zero > 0, zero)


def advance(
    search: NewtonState, found: Derivatives, criterion: Criterion
) -> tuple[NewtonState, Factor]:
    """Accept the trial and take Newton's step from it, or else shorten the step that led there."""
    eps = float(jnp.finfo(search.params.dtype).eps)
    tolerance = 1e-6 if eps < 1e-10 else 1e-3
    trial = search.trial
    objective, gradient, information = _penalised(found, trial, criterion)
    sound = jnp.isfinite(objective + information.main_diagonal().sum())
    accepted = sound & (objective >= search.objective - eps**0.75 * abs(search.objective))

    scale = abs(information.main_diagonal()) + criterion.weight
    damping, factor = _definite(
        lambda d: information.factor(criterion.free, d * scale), accepted, eps
    )
    gradient = jnp.where(criterion.free, gradient, 0)
    step = factor.solve(gradient)
    decrement = matmul(step, gradient)
    # Small in every row's predictor, so the Hessian in hand is the one at the maximum.
    small = abs(step) * criterion.max_abs_x <= tolerance * jnp.maximum(
        1, abs(trial) * criterion.max_abs_x
    )
    converged = (
        accepted & small.all() & (decrement <= tolerance**2 * criterion.weight) & (damping == 0)
    )
    slight = decrement <= jnp.maximum(criterion.negligible, 500 * eps * criterion.weight)
    creeps = slight & ((decrement >= search.decrement / 8) | (damping > 0))
    longest = jnp.maximum(8, abs(trial).max())
    moved = NewtonState(
        trial,
        objective,
        step * jnp.minimum(1, longest / abs(step).max()),
        decrement,
        damping,
        jnp.where(creeps, search.stalled_steps + 1, 0),
        converged,
        search.iterations,
    )
    shortened = search._replace(step=search.step / 3)
    search = jax.tree.map(lambda a, b: jnp.where(accepted, a, b), moved, shortened)
    return search._replace(iterations=search.iterations + 1), factor


def finish(search: NewtonState, factor: Factor) -> NewtonResult:
    """Take the last, negligible step. The factor is that of the last trial."""
    return NewtonResult(
        jnp.where(search.converged, search.trial, search.params),
        jnp.where(search.converged, 0, search.step),
        search.objective + jnp.where(search.converged, search.decrement / 2, 0),
        search.status,
        search.iterations,
        search.damping,
        factor.cov_factor(),
        factor.band.inverse_diagonal(),
    )


def maximise(
    evaluate: Callable[[Array], Derivatives], search: NewtonState, criterion: Criterion, limit: Any
) -> tuple[NewtonResult, Derivatives]:
    """Run a search for at most `limit` evaluations; also return the last of them."""

    @jax.jit(inline=True)
    def iterate(search: NewtonState) -> tuple[NewtonState, Factor, Derivatives]:
        found = evaluate(search.trial)
        return *advance(search, found, criterion), found

    unset = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), iterate.eval_shape(search))
    search, factor, found = lax.while_loop(
        lambda state: state[0].running(limit),
        lambda state: iterate(state[0]),
        (search, unset[1], unset[2]),
    )
    return finish(search, factor), found


def _penalised(found: Derivatives, params: Array, criterion: Criterion) -> Derivatives:
    band = len(params) - len(criterion.linear_term)
    pull = matmul(criterion.penalty, params[band:])
    return Derivatives(
        found.loglik + matmul(criterion.linear_term - pull / 2, params[band:]),
        found.gradient + jnp.pad(criterion.linear_term - pull, (band, 0)),
        found.information._replace(dense_block=found.information.dense_block + criterion.penalty),
    )


def _definite(factor: Callable[[Array], Factor], wanted: Array, eps: float) -> tuple[Array, Factor]:
    """The least damping, in powers of ten from none, under which the information factors."""
    factor = jax.jit(factor, inline=True)

    def failed(state: tuple[Array, Array, Factor]) -> Array:
        damping, following, factored = state
        return (following == 0) | (wanted & ~factored.is_definite() & (damping < 1 / eps))

    def retry(state: tuple[Array, Array, Factor]) -> tuple[Array, Array, Factor]:
        return state[1], jnp.maximum(10 * state[1], 4 * eps), factor(state[1])

    zero = jnp.zeros((), jnp.float64 if eps < 1e-10 else jnp.float32)
    unset = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(factor, zero))
    damping, _, factored = lax.while_loop(failed, retry, (zero, zero, unset))
    return damping, factored
