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


class Goal(NamedTuple):
    """What is maximised besides the data: loglik + tilt'b - b' penalty b / 2, b past the band."""

    free: Any
    reach: Any
    """The most that a unit change of each parameter moves any row's predictor."""
    weight: Any
    """The sum of the weights, against which gains are judged."""
    penalty: Any
    tilt: Any
    negligible: Any = 0
    """A gain below this, or near rounding, ends the search as flat unless it is shrinking fast."""


class Search(NamedTuple):
    params: Array
    """The best point so far."""
    objective: Array
    step: Array
    gain: Array
    """Twice the rise that the last full step promised."""
    damping: Array
    creeping: Array
    """How many steps in a row gained next to nothing without closing in."""
    converged: Array
    iterations: Array

    @property
    def trial(self) -> Array:
        return self.params + self.step

    @property
    def status(self) -> Array:
        unconverged = jnp.where(self.creeping >= _PATIENCE, Status.FLAT, Status.UNFINISHED)
        return jnp.where(self.converged, Status.CONVERGED, unconverged).astype(jnp.int32)

    def running(self, limit: Any) -> Array:
        return ~self.converged & (self.creeping < _PATIENCE) & (self.iterations < limit)


class Summit(NamedTuple):
    """The end of a search."""

    params: Any
    step: Any
    """What the search would have tried next."""
    objective: Any
    status: Any
    iterations: Any
    damping: Any
    root: Any
    """With `band_variance`, the inverse information: see `Factor.root`."""
    band_variance: Any


_PATIENCE = 3


def begin(start: Array, guess: Array) -> Search:
    """Try `guess` first, and fall back towards `start`, where the likelihood must be finite."""
    infinity, zero = jnp.full((), jnp.inf, start.dtype), jnp.zeros((), jnp.int32)
    damping = jnp.zeros_like(infinity)
    return Search(start, -infinity, guess - start, infinity, damping, zero, zero > 0, zero)


def advance(search: Search, found: Derivatives, goal: Goal) -> tuple[Search, Factor]:
    """Accept the trial and take Newton's step from it, or else shorten the step that led there."""
    eps = float(jnp.finfo(search.params.dtype).eps)
    tolerance = 1e-6 if eps < 1e-10 else 1e-3
    trial = search.trial
    objective, gradient, information = _penalised(found, trial, goal)
    sound = jnp.isfinite(objective + information.main_diagonal().sum())
    accepted = sound & (objective >= search.objective - eps**0.75 * abs(search.objective))

    scale = abs(information.main_diagonal()) + goal.weight
    damping, factor = _definite(lambda d: information.factor(goal.free, d * scale), accepted, eps)
    gradient = jnp.where(goal.free, gradient, 0)
    step = factor.solve(gradient)
    gain = matmul(step, gradient)
    # Small in every row's predictor, so the Hessian in hand is the one at the maximum.
    small = abs(step) * goal.reach <= tolerance * jnp.maximum(1, abs(trial) * goal.reach)
    converged = accepted & small.all() & (gain <= tolerance**2 * goal.weight) & (damping == 0)
    slight = gain <= jnp.maximum(goal.negligible, 500 * eps * goal.weight)
    creeps = slight & ((gain >= search.gain / 8) | (damping > 0))
    longest = jnp.maximum(8, abs(trial).max())
    moved = Search(
        trial,
        objective,
        step * jnp.minimum(1, longest / abs(step).max()),
        gain,
        damping,
        jnp.where(creeps, search.creeping + 1, 0),
        converged,
        search.iterations,
    )
    shortened = search._replace(step=search.step / 3)
    search = jax.tree.map(lambda a, b: jnp.where(accepted, a, b), moved, shortened)
    return search._replace(iterations=search.iterations + 1), factor


def finish(search: Search, factor: Factor) -> Summit:
    """Take the last, negligible step. The factor is that of the last trial."""
    return Summit(
        jnp.where(search.converged, search.trial, search.params),
        jnp.where(search.converged, 0, search.step),
        search.objective + jnp.where(search.converged, search.gain / 2, 0),
        search.status,
        search.iterations,
        search.damping,
        factor.root(),
        factor.band.inverse_diagonal(),
    )


def maximise(
    evaluate: Callable[[Array], Derivatives], search: Search, goal: Goal, limit: Any
) -> tuple[Summit, Derivatives]:
    """Run a search for at most `limit` evaluations; also return the last of them."""

    @jax.jit(inline=True)
    def iterate(search: Search) -> tuple[Search, Factor, Derivatives]:
        found = evaluate(search.trial)
        return *advance(search, found, goal), found

    unset = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), iterate.eval_shape(search))
    search, factor, found = lax.while_loop(
        lambda state: state[0].running(limit),
        lambda state: iterate(state[0]),
        (search, unset[1], unset[2]),
    )
    return finish(search, factor), found


def _penalised(found: Derivatives, params: Array, goal: Goal) -> Derivatives:
    band = len(params) - len(goal.tilt)
    pull = matmul(goal.penalty, params[band:])
    return Derivatives(
        found.loglik + matmul(goal.tilt - pull / 2, params[band:]),
        found.gradient + jnp.pad(goal.tilt - pull, (band, 0)),
        found.information._replace(corner=found.information.corner + goal.penalty),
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
