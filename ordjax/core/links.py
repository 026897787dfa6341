"""Link functions, each described by its two tails."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import scipy
from jax import Array
from jax.scipy import special as jax_special

from ordjax.core import jets


class Scaled(NamedTuple):
    """The number `mantissa * exp(exponent)`, which neither underflows nor needs a logarithm."""

    mantissa: Any
    exponent: Any

    def value(self) -> Array:
        return self.mantissa * jnp.exp(self.exponent)


class Link(NamedTuple):
    """A distribution function G, given for t >= 0 as G(-t) and 1 - G(t)."""

    left: Callable[[Array], Scaled]
    right: Callable[[Array], Scaled]
    quantile: Callable[[Any, Any], Any]
    """G's inverse, from a probability and its array namespace. Starting values use it."""
    log_concave: bool = True

    def tail(self, predictor: Array) -> Scaled:
        """G(predictor) below zero, and 1 - G(predictor) from zero up."""
        below = predictor < 0
        distance = predictor * jnp.where(below, -1, 1).astype(predictor.dtype)  # smooth at zero
        if self.left is self.right:
            return self.left(distance)
        sides = zip(self.left(distance), self.right(distance), strict=True)
        return Scaled(*(jnp.where(below, left, right) for left, right in sides))

    def sides(self, predictor: Array) -> tuple[Array, Array]:
        """G(predictor) and its complement, each to full relative accuracy."""
        small, below = self.tail(predictor).value(), predictor < 0
        return jnp.where(below, small, 1 - small), jnp.where(below, 1 - small, small)


def _at_most(t: Array, limit: float) -> Array:
    return jnp.where(t > limit, limit, t)


def _logistic(t: Array) -> Scaled:
    return Scaled(jets.reciprocal(1 + jnp.exp(-t)), -t)


def _normal(t: Array) -> Scaled:
    return Scaled(jax_special.erfcx(t / math.sqrt(2)) / 2, -t * t / 2)


def _cauchy(t: Array) -> Scaled:
    return Scaled(jnp.arctan2(1.0, t) / math.pi, jnp.zeros_like(t))


def _gumbel_short(t: Array) -> Scaled:
    return Scaled(jnp.ones_like(t), -jnp.exp(_at_most(t, math.log(jnp.finfo(t.dtype).max) - 2)))


def _gumbel_long(t: Array) -> Scaled:
    hazard = jnp.exp(-_at_most(t, -math.log(jnp.finfo(t.dtype).eps)))
    return Scaled(-jnp.expm1(-hazard) * jets.reciprocal(hazard), -t)


def _logit(p: Any, xp: Any) -> Any:
    return xp.log(p / (1 - p))


def _probit(p: Any, xp: Any) -> Any:
    return (jax_special if xp is jnp else scipy.special).ndtri(p)


LINKS = {
    "logit": Link(_logistic, _logistic, _logit),
    "probit": Link(_normal, _normal, _probit),
    "cauchit": Link(_cauchy, _cauchy, lambda p, xp: xp.tan(math.pi * (p - 0.5)), False),
    "cloglog": Link(_gumbel_short, _gumbel_long, lambda p, xp: -xp.log(-xp.log(p))),
    "loglog": Link(_gumbel_long, _gumbel_short, lambda p, xp: xp.log(-xp.log1p(-p))),
}
