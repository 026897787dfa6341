"""The marginal log-likelihood of one grouping factor, as a pure function of arrays."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ordjax.core import cells
from ordjax.core.arrays import matmul
from ordjax.core.differentiable import arranged, checked
from ordjax.core.families import Family
from ordjax.core.hermite import ERROR, RULES, hermite
from ordjax.core.precision import full_precision, widened
from ordjax.errors import ModelError

_MOST_NODES = 8000
Density = Callable[[Array], Array]
"""From standard normal effects (groups, effects) to each group's log-density of its rows and z."""


@partial(jax.jit, static_argnames=("count", "nodes"))
@full_precision
def marginal_loglik(
    family: Family,
    params: ArrayLike,
    root: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    design: ArrayLike | None = None,
    count: int | None = None,
    nodes: int | None = None,
) -> Array:
    """`loglik` with each group's effects b = root z integrated out, for standard normal z.

    `groups` holds codes from 0 to `count` - 1. The effects multiply the columns of `design` (rows,
    effects), and by default are an intercept for each outcome. `root` is (effects, effects), or a
    lone standard deviation.

    The adaptive quadrature refines itself until it is within 0.001, or else the result is NaN.
    `nodes` fixes their number per effect instead, which under `vmap` is much quicker.
    """
    params, root = jnp.asarray(params), jnp.atleast_2d(widened(root))
    likelihood, rows = arranged(family, x, y, weights, params, root)
    dtype, outcomes, size = rows.x.dtype, len(likelihood.margins), len(rows.weights)
    columns = jnp.ones((size, outcomes), dtype) if design is None else jnp.asarray(design, dtype)
    effects, groups, count = len(root), jnp.asarray(groups), count or size
    shapes = root.shape, columns.shape, groups.shape
    if shapes != ((effects,) * 2, (size, effects), (size,)) or outcomes not in (1, effects):
        raise ModelError(
            f"For {size} rows and {outcomes} outcome(s), root, design and groups cannot have the "
            f"shapes {shapes}. Two outcomes have one effect each."
        )
    places = likelihood.places(
        jnp.where(rows.weights != 0, rows.y, np.array(likelihood.levels)[:, None])
    )
    slots = likelihood.slots(checked(likelihood, params).astype(dtype), rows.x, places)

    def density(z: Array) -> Array:
        shifts = (columns * matmul(z, root.T.astype(dtype))[groups]).T
        shifts = shifts.sum(0, keepdims=True) if outcomes == 1 else shifts
        moved = list(slots)
        for margin, slot in zip(*likelihood.shifts.nonzero(), strict=True):
            moved[slot] += shifts[margin]
        cell = likelihood.row_model.cell(moved, [place.ends for place in places])
        by_row = rows.weights * cells.log_probability(*cell)
        return jax.ops.segment_sum(by_row, groups, count) - (z * z).sum(1) / 2

    # Nothing can raise under jit, so a bad code makes the result NaN.
    valid = ((groups >= 0) & (groups < count)).all()
    return jnp.where(
        valid, _integrated(density, jnp.zeros((count, effects), dtype), nodes), jnp.nan
    )


def _integrated(density: Density, zeros: Array, nodes: int | None) -> Array:
    """The nodes and their number are constants, so derivatives are those of the rule's sum."""
    effects = zeros.shape[1]
    held, constants = jax.closure_convert(density, zeros)

    def frozen(z: Array) -> Array:
        return held(z, *lax.stop_gradient(constants))

    mode, top, axes, precisions = _modes(frozen, zeros)
    counts = [nodes] if nodes else [n for n in RULES[:11] if n**effects <= _MOST_NODES]
    rules = [np.array(hermite(n)) for n in counts]
    lengths = jnp.array([rule.shape[1] for rule in rules])
    longest = rules[-1].shape[1]
    table = jnp.array([np.pad(r, [(0, 0), (0, longest - r.shape[1])]) for r in rules], zeros.dtype)

    def term(density: Density, rule: Array, node: Array) -> Array:
        t, logs = table[rule][:, node // lengths[rule] ** jnp.arange(effects) % lengths[rule]]
        z = mode + (axes * (t * lax.rsqrt(precisions))[:, None]).sum(2)
        return jnp.exp(density(z) - top + logs.sum())

    def by_group(rule: Array) -> Array:
        def add(node: Array, total: Array) -> Array:
            return total + term(frozen, rule, node)

        return jnp.log(lax.fori_loop(0, lengths[rule] ** effects, add, 0 * top))

    def refined(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rule, coarse, _ = state
        return rule + 1, (fine := by_group(rule + 1)), abs(fine - coarse).sum()

    rule, error = jnp.zeros((), int), jnp.zeros((), top.dtype)
    allowed = ERROR + 8 * jnp.finfo(top.dtype).eps * (1 + abs(top)).sum()
    if not nodes:
        start = rule, by_group(rule), error + jnp.inf
        rule, _, error = lax.while_loop(
            lambda state: (state[2] > allowed) & (state[0] < len(rules) - 1), refined, start
        )

    @jax.checkpoint
    def if_used(node: Array) -> Array:
        used = node < lengths[rule] ** effects
        return lax.cond(used, lambda: term(density, rule, node), lambda: 0 * top)

    total, _ = lax.scan(
        lambda t, node: (t + if_used(node), None), 0 * top, jnp.arange(longest**effects)
    )
    value = (jnp.log(total) + top).sum() - jnp.log(precisions).sum() / 2
    return value * jnp.where(error <= allowed, 1, jnp.nan)


def _modes(density: Density, zeros: Array) -> tuple[Array, ...]:
    """Each group's mode and its density there, and the axes and values of its curvature."""

    def curvature(z: Array) -> tuple[Array, ...]:
        gradient, along = jax.linearize(jax.grad(lambda z: density(z).sum()), z)
        hessian = jnp.stack([along(zeros.at[:, i].set(1)) for i in range(z.shape[1])], 1)
        values, axes = jnp.linalg.eigh(-hessian)
        return gradient, axes, values.clip(1)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, z, best, step = state
        value, (gradient, axes, values) = density(z + step), curvature(z + step)
        newton = (axes * ((axes * gradient[..., None]).sum(1) / values)[:, None]).sum(2)
        rises = (value >= best)[:, None]
        z, step = jnp.where(rises, z + step, z), jnp.where(rises, newton, step / 3)
        return count + 1, z, jnp.fmax(best, value), step

    def running(state: tuple[Array, ...]) -> Array:
        return (state[0] == 0) | (state[0] < 100) & (abs(state[3]).max() > 1e-4)

    start: tuple[Array, ...] = jnp.zeros((), int), zeros, zeros[:, 0] - jnp.inf, zeros
    _, mode, top, _ = lax.while_loop(running, advance, start)
    return mode, top, *curvature(mode)[1:]
