"""Damped Newton's method: the one solver of every model.

It alternates two things: a driver evaluates the derivatives at `state.trial`, and `advance` turns
them into the next state. `maximise` is that loop for `jit`.
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ordjax.core.arrays import ArrayT, matmul
from ordjax.core.derivatives import Derivatives
from ordjax.core.information import Factor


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


class Criterion[ArrayT: Any](NamedTuple):
    """The objective, loglik + linear_term'b - b' penalty b / 2, and the scales of its tolerances.

    Here b holds the parameters past the band.
    """

    free: ArrayT
    """(parameters): which may move."""
    max_abs_x: ArrayT
    """(parameters): the most that a unit change of each moves any row's predictor."""
    weight: ArrayT
    """The sum of the weights, against which the decrement is judged."""
    penalty: ArrayT
    linear_term: ArrayT
    negligible: ArrayT = 0  # type: ignore[assignment]
    """A decrement below this, or near rounding, counts as stalled unless it is shrinking fast."""


class Precision(NamedTuple):
    """Of an objective that is itself an approximation."""

    step: Any = 1e-6
    """The change in a row's predictor that is negligible, in float64."""
    value: Any = 0.0
    """How far the objective may fall in a step that is accepted."""


class NewtonState[ArrayT: Any](NamedTuple):
    params: ArrayT
    """The best point so far."""
    objective: ArrayT
    step: ArrayT
    decrement: ArrayT
    """step'gradient: twice the rise that the last full step promised."""
    damping: ArrayT
    """The multiple of its own diagonal that made the information positive definite."""
    stalled_steps: ArrayT
    """How many steps in a row had a negligible decrement without converging."""
    converged: ArrayT
    iterations: ArrayT

    @property
    def trial(self) -> ArrayT:
        return self.params + self.step

    @property
    def status(self) -> Array:
        unconverged = jnp.where(self.stalled_steps >= _PATIENCE, Status.FLAT, Status.UNFINISHED)
        return jnp.where(self.converged, Status.CONVERGED, unconverged).astype(jnp.int32)

    def running(self, limit: Array | int) -> ArrayT:
        return ~self.converged & (self.stalled_steps < _PATIENCE) & (self.iterations < limit)


class NewtonResult[ArrayT: Any](NamedTuple):
    """Where Newton's method stopped, which is a maximum only if `status` says so."""

    params: ArrayT
    step: ArrayT
    """What it would have tried next."""
    objective: ArrayT
    status: ArrayT
    iterations: ArrayT
    damping: ArrayT
    cov_factor: ArrayT
    """(parameters, those past the band): see `Factor.cov_factor`."""
    band_variance: ArrayT
    """The diagonal of the band's own inverse."""


_PATIENCE = 3
"""So many stalled steps end a search as flat."""


def begin(start: Array, guess: Array) -> NewtonState:
    """Try `guess` first, and fall back towards `start`, where the likelihood must be finite."""
    infinity, zero = jnp.full((), jnp.inf, start.dtype), jnp.zeros((), jnp.int32)
    damping = jnp.zeros_like(infinity)
    return NewtonState(start, -infinity, guess - start, infinity, damping, zero, zero > 0, zero)


@jax.named_scope("newton_step")
def advance(
    state: NewtonState,
    derivatives: Derivatives,
    criterion: Criterion,
    precision: Precision = Precision(),  # noqa: B008
    damped: bool = True,
) -> tuple[NewtonState, Factor]:
    """Accept the trial and take Newton's step from it, or else shorten the step that led there.

    Unless it is `damped`, a search ends as flat where the information is not positive definite.
    """
    eps = float(jnp.finfo(state.params.dtype).eps)
    tolerance = precision.step if eps < 1e-10 else 1e-3
    trial = state.trial
    objective, gradient, information = _penalised(derivatives, trial, criterion)
    finite = jnp.isfinite(objective + information.main_diagonal().sum())
    noise = precision.value + eps**0.75 * abs(state.objective)
    accepted = finite & (objective >= state.objective - noise)

    scale = abs(information.main_diagonal()) + criterion.weight
    if damped:
        damping, factor = _definite(
            lambda d: information.factor(criterion.free, d * scale), accepted, eps
        )
    else:
        factor = information.factor(criterion.free, jnp.zeros_like(scale))
        damping = jnp.where(factor.is_definite(), jnp.zeros_like(objective), jnp.inf)
    gradient = jnp.where(criterion.free, gradient, 0)
    step = factor.solve(gradient)
    decrement = matmul(step, gradient)
    # Small in every row's predictor, so the Hessian in hand is the one at the maximum.
    change, effect = abs(step) * criterion.max_abs_x, abs(trial) * criterion.max_abs_x
    small = (change <= tolerance * jnp.maximum(1, effect)).all()
    converged = accepted & small & (decrement <= tolerance**2 * criterion.weight) & (damping == 0)
    slight = decrement <= jnp.maximum(criterion.negligible, 500 * eps * criterion.weight)
    stalled = slight & ((decrement >= state.decrement / 8) | (damping > 0))
    longest = jnp.maximum(8, abs(trial).max())
    moved = NewtonState(
        trial,
        objective,
        step * jnp.minimum(1, longest / abs(step).max()),
        decrement,
        damping,
        jnp.where(jnp.isinf(damping), _PATIENCE, jnp.where(stalled, state.stalled_steps + 1, 0)),
        converged,
        state.iterations,
    )
    shortened = state._replace(step=state.step / 3)
    state = jax.tree.map(lambda a, b: jnp.where(accepted, a, b), moved, shortened)
    return state._replace(iterations=state.iterations + 1), factor


def finish(state: NewtonState, factor: Factor) -> NewtonResult:
    """Take the last, negligible step. The factor is that of the last trial."""
    return NewtonResult(
        jnp.where(state.converged, state.trial, state.params),
        jnp.where(state.converged, 0, state.step),
        state.objective + jnp.where(state.converged, state.decrement / 2, 0),
        state.status,
        state.iterations,
        state.damping,
        factor.cov_factor(),
        factor.band.inverse_diagonal(),
    )


def maximise(
    evaluate: Callable[[Array], Derivatives],
    state: NewtonState,
    criterion: Criterion,
    limit: Array | int,
    damped: bool = True,
) -> tuple[NewtonResult, Derivatives]:
    """Iterate for at most `limit` evaluations; also return the last of them."""

    @jax.jit(inline=True)
    def iterate(state: NewtonState) -> tuple[NewtonState, Factor, Derivatives]:
        derivatives = evaluate(state.trial)
        return *advance(state, derivatives, criterion, damped=damped), derivatives

    _, factor, derivatives = _zeros_like(iterate.eval_shape(state))
    state, factor, derivatives = lax.while_loop(
        lambda c: c[0].running(limit), lambda c: iterate(c[0]), (state, factor, derivatives)
    )
    return finish(state, factor), derivatives


def _penalised(derivatives: Derivatives, params: Array, criterion: Criterion) -> Derivatives:
    band = len(params) - len(criterion.linear_term)
    dense, (loglik, gradient, information) = params[band:], derivatives
    shrinkage = matmul(criterion.penalty, dense)
    return Derivatives(
        loglik + matmul(criterion.linear_term - shrinkage / 2, dense),
        gradient + jnp.pad(criterion.linear_term - shrinkage, (band, 0)),
        information._replace(dense_block=information.dense_block + criterion.penalty),
    )


def _definite(factor: Callable[[Array], Factor], wanted: Array, eps: float) -> tuple[Array, Factor]:
    """The least damping, in powers of ten from none, under which the information factors.

    None is tried first, as it mostly does. The others are bisected.
    """
    factor, dtype = jax.jit(factor, inline=True), jnp.float64 if eps < 1e-10 else jnp.float32
    powers = np.arange(math.ceil(math.log10(1 / (4 * eps * eps))) + 1)
    dampings = jnp.asarray(np.append(0, 4 * eps * 10.0**powers), dtype)

    def unsettled(carry: tuple[Array, Array, Array, Factor]) -> Array:
        too_little, enough, tried, _ = carry
        return (enough > too_little + 1) | (tried != enough)

    def attempt(carry: tuple[Array, Array, Array, Factor]) -> tuple[Array, Array, Array, Factor]:
        too_little, enough, *_ = carry
        tried = jnp.where(too_little < 0, 0, (too_little + enough + 1) // 2)
        factored = factor(dampings[tried])
        does = factored.is_definite() | ~wanted | (tried == enough)
        return jnp.where(does, too_little, tried), jnp.where(does, tried, enough), tried, factored

    none, most = jnp.int32(-1), jnp.int32(len(powers))
    unset = _zeros_like(jax.eval_shape(factor, dampings[0]))
    *_, tried, factored = lax.while_loop(unsettled, attempt, (none, most, none, unset))
    return dampings[tried], factored


def _zeros_like(shapes: Any) -> Any:
    return jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype), shapes)
