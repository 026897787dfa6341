"""Link functions, each described by its two tails."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import scipy
from jax import Array
from jax.scipy import special as jax_special

from ordjax.core import jets
from ordjax.core.arrays import ArrayT


class Tail(NamedTuple):
    value: Array
    """The probability divided by exp(unit), which keeps it from underflowing."""
    rough_log: Array
    """A cheap approximation of the probability's logarithm."""


class Link(NamedTuple):
    """A distribution function G, given for t >= 0 as G(-t) and 1 - G(t).

    Both take t and a `unit`: zero, unless the probability is below the precision of its type.
    """

    left: Callable[[Array, Array | float], Tail]
    right: Callable[[Array, Array | float], Tail]
    quantile: Callable[[Any, Any], Any]
    """G's inverse, from a probability and its array namespace."""
    log_concave: bool = True

    def tail(self, predictor: Array, unit: Array | float = 0) -> Tail:
        """G(predictor) below zero, and 1 - G(predictor) from zero up."""
        below = predictor < 0
        distance = predictor * jnp.where(below, -1.0, 1.0)  # smooth at zero
        if self.left is self.right:
            return self.left(distance, unit)
        # The side that is not taken must stay finite, or its zero weight would make a NaN.
        left = self.left(distance, jnp.where(below, unit, 0))
        right = self.right(distance, jnp.where(below, 0, unit))
        return Tail(*(jnp.where(below, *sides) for sides in zip(left, right, strict=True)))

    def sides(self, predictor: Array) -> tuple[Array, Array]:
        """G(predictor) and its complement, each to full relative accuracy."""
        small, below = self.tail(predictor).value, predictor < 0
        return jnp.where(below, small, 1 - small), jnp.where(below, 1 - small, small)


def _at_most(t: Array, limit: float) -> Array:
    return jnp.where(t > limit, limit, t)


def _logistic(t: Array, unit: Array | float) -> Tail:
    odds = jnp.exp(-t - unit)
    return Tail(odds * jets.reciprocal(1 + odds * jnp.where(unit == 0, 1.0, 0.0)), -t)


def _normal(t: Array, unit: Array | float) -> Tail:
    rough_log = -t * t / 2
    return Tail(jax_special.erfcx(t / math.sqrt(2)) / 2 * jnp.exp(rough_log - unit), rough_log)


def _cauchy(t: Array, unit: Array | float) -> Tail:
    """arctan(1 / t) / pi. XLA does not vectorise `arctan2`, which takes eight times as long."""
    near = t < 1
    angle = jnp.arctan(jnp.where(near, t, jets.reciprocal(jnp.where(near, 1, t)))) / math.pi
    return Tail(jnp.where(near, 0.5 - angle, angle), jnp.zeros_like(t))


def _gumbel_short(t: Array, unit: Array | float) -> Tail:
    rough_log = -jnp.exp(_at_most(t, math.log(jnp.finfo(t.dtype).max) - 2))
    return Tail(jnp.exp(rough_log - unit), rough_log)


def _gumbel_long(t: Array, unit: Array | float) -> Tail:
    hazard = jnp.exp(-t - unit)
    return Tail(jnp.where(unit == 0, -jnp.expm1(-hazard), hazard), -t)


def _logit(p: ArrayT, xp: ModuleType) -> ArrayT:
    return xp.log(p / (1 - p))


def _probit(p: ArrayT, xp: ModuleType) -> ArrayT:
    return (jax_special if xp is jnp else scipy.special).ndtri(p)


LINKS = {
    "logit": Link(_logistic, _logistic, _logit),
    "probit": Link(_normal, _normal, _probit),
    "cauchit": Link(_cauchy, _cauchy, lambda p, xp: xp.tan(math.pi * (p - 0.5)), False),
    "cloglog": Link(_gumbel_short, _gumbel_long, lambda p, xp: -xp.log(-xp.log(p))),
    "loglog": Link(_gumbel_long, _gumbel_short, lambda p, xp: xp.log(-xp.log1p(-p))),
}
