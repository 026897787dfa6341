"""Output layers for neural networks, whose probabilities are valid for every input."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ordjax.core.distributions import Ordinal, OrdinalPair
from ordjax.core.links import LINKS
from ordjax.errors import ModelError, choose
from ordjax.fitting.fitted import Fitted

Network = TypeVar("Network", bound=Callable[[Array], Any])

_LEAST_GAP = 1e-4
"""Between intercepts, so that float32 can tell them apart."""


class ProportionalOddsHead(eqx.Module):
    """Maps features (..., in_features) to an `Ordinal`. The levels start equally likely."""

    weight: Array
    first: Array
    gaps: Array
    """Before the softplus that keeps the intercepts in order."""
    link: str = eqx.field(static=True)

    def __init__(self, in_features: int, levels: int, link: str = "logit") -> None:
        choose("link", link, LINKS)
        if levels < 2:
            raise ModelError(f"An outcome needs at least two levels, not {levels}.")
        self.weight, self.link = jnp.zeros(in_features), link
        self.first, self.gaps = _unordered(
            LINKS[link].quantile(1 - np.arange(1, levels) / levels, np)
        )

    @property
    def intercepts(self) -> Array:
        return self.first - jnp.cumsum(jnp.pad(jax.nn.softplus(self.gaps) + _LEAST_GAP, (1, 0)))

    def __call__(self, features: Array) -> Ordinal:
        return Ordinal(self.intercepts, features @ self.weight, self.link)


class TrendOddsHead(eqx.Module):
    """Adds a trend: the cut with score t moves by t times a second linear function of the features.

    That function is exact up to 99% of the value at which two cuts would meet, and then levels off.
    """

    base: ProportionalOddsHead
    trend: Array
    scores: tuple[float, ...] = eqx.field(static=True)

    def __init__(
        self,
        in_features: int,
        levels: int,
        link: str = "logit",
        scores: Sequence[float] | None = None,
    ) -> None:
        self.base, self.trend = (
            ProportionalOddsHead(in_features, levels, link),
            jnp.zeros(in_features),
        )
        self.scores = tuple(map(float, range(levels - 1) if scores is None else scores))
        if len(self.scores) != levels - 1:
            raise ModelError(f"Give a score for each of the {levels - 1} cuts.")

    def __call__(self, features: Array) -> Ordinal:
        intercepts, trend = self.base.intercepts, features @ self.trend
        scores = jnp.array(self.scores, intercepts.dtype)
        # The share of its gap that the trend closes, at the pair of cuts where that is largest.
        closed = (trend[..., None] * jnp.diff(scores) / -jnp.diff(intercepts)).max(-1, initial=0)
        excess = jnp.maximum(closed - 0.99, 0)
        trend *= (0.99 + 0.009 * excess / (0.009 + excess)) / (0.99 + excess)
        return Ordinal(
            intercepts + trend[..., None] * scores, features @ self.base.weight, self.base.link
        )


class GlobalOddsHead(eqx.Module):
    """Joins the heads of two outcomes by a log global odds ratio that is linear in the features."""

    first: ProportionalOddsHead | TrendOddsHead
    second: ProportionalOddsHead | TrendOddsHead
    weight: Array
    bias: Array

    def __init__(
        self,
        first: ProportionalOddsHead | TrendOddsHead,
        second: ProportionalOddsHead | TrendOddsHead,
    ) -> None:
        self.first, self.second = first, second
        self.weight, self.bias = jnp.zeros_like(getattr(first, "base", first).weight), jnp.zeros(())  # type: ignore[union-attr]

    def __call__(self, features: Array) -> OrdinalPair:
        return OrdinalPair(
            self.first(features), self.second(features), self.bias + features @ self.weight
        )


def from_fit(fit: Fitted) -> ProportionalOddsHead | TrendOddsHead | GlobalOddsHead:
    """A head with a fit's estimates, whose features are the x of `fit.arrays()`."""
    _, width, likelihood, columns = fit.layout.structure
    roles = {term.role for term in likelihood.terms}
    scores = [
        {tuple(t.scores[0]) for t in m.location.terms if t.role == "trend"}
        for m in likelihood.margins
    ]
    if (
        roles & {"nominal", "scale"}
        or max(map(len, scores)) > 1
        or (likelihood.association and likelihood.association.varies)
    ):
        raise ModelError(
            "A head has proportional terms, trend terms with one list of scores, and a constant "
            "baseline."
        )
    if fit.status not in ("converged", "boundary"):
        raise ModelError(f"A fit whose status is {fit.status!r} has no estimates to start from.")

    def weights(predictor: Any, role: str) -> Array:
        vector = np.zeros(width)
        for term in (term for term in predictor.terms if term.role == role):
            vector[[columns[row] for row in term.columns]] = fit.point[term.params]
        if role == "slope" and predictor.offset is not None:
            vector[columns[predictor.offset]] = 1
        return jnp.array(vector)

    heads: list[Any] = []
    for margin, own in zip(likelihood.margins, scores, strict=True):
        values = (
            weights(margin.location, "slope"),
            *_unordered(fit.point[margin.location.terms[0].params]),
        )
        head = eqx.tree_at(
            lambda h: (h.weight, h.first, h.gaps),
            ProportionalOddsHead(width, margin.levels, margin.link),
            values,
        )
        if own:
            trend = TrendOddsHead(width, margin.levels, margin.link, own.pop())
            head = eqx.tree_at(
                lambda h: (h.base, h.trend), trend, (head, weights(margin.location, "trend"))
            )
        heads.append(head)
    if likelihood.association is None:
        return heads[0]
    values_ = (
        weights(likelihood.association, "slope"),
        jnp.array(float(fit.point[likelihood.association.terms[0].params[0]]), float),
    )
    return eqx.tree_at(lambda h: (h.weight, h.bias), GlobalOddsHead(*heads), values_)


def _unordered(intercepts: np.ndarray) -> tuple[Array, Array]:
    gaps = -np.diff(intercepts) - _LEAST_GAP
    if (gaps < -_LEAST_GAP).any():
        raise ModelError(
            "A head's cuts are in order where all features are zero, and this fit's are not. "
            "Centre its covariates."
        )
    gaps = np.maximum(gaps, 1e-9)
    return jnp.array(intercepts[0], float), jnp.array(gaps + np.log(-np.expm1(-gaps)), float)


def loss(model: Callable[[Array], Any], x: Array, y: Array, weights: Array | None = None) -> Array:
    """The mean negative log-likelihood of a model that maps one row of x to a distribution.

    Rows whose outcomes are all -1, or whose weight is zero, are masked and may hold anything.
    """
    x, y = jnp.asarray(x), jnp.asarray(y)
    weights = (y >= 0).reshape(len(y), -1).any(1) * (
        1.0 if weights is None else jnp.asarray(weights)
    )

    def row(x: Array, y: Array, used: Array) -> Array:
        return model(jnp.where(used, x, 0)).log_prob(jnp.where(used, y, -1))

    total = weights.sum()
    return -(weights * jax.vmap(row)(x, y, weights != 0)).sum() / jnp.where(total > 0, total, 1)


def minibatches(
    *arrays: Any, size: int, epochs: int = 1, seed: int | None = None
) -> Iterator[tuple[Any, ...]]:
    """Shuffled batches of the arrays' rows. All have one size, so a batch may span two epochs."""
    rng, order = np.random.default_rng(seed), np.empty(0, int)
    for _ in range(epochs):
        order = np.append(order, rng.permutation(len(arrays[0])))
        while len(order) >= (count := min(size, len(arrays[0]))):
            yield tuple(array[order[:count]] for array in arrays)
            order = order[count:]


def train(
    model: Network, batches: Iterable[tuple[Any, ...]], optimizer: optax.GradientTransformation
) -> tuple[Network, np.ndarray]:
    """One optax step on the `loss` of each batch (x, y) or (x, y, weights): the model, and the
    losses.
    """
    state, losses = optimizer.init(eqx.filter(model, eqx.is_inexact_array)), []
    for batch in batches:
        model, state, value = _step(model, state, optimizer, batch)
        losses.append(value)
    return model, np.array(losses)


@eqx.filter_jit
def _step(
    model: Any, state: Any, optimizer: optax.GradientTransformation, batch: tuple[Any, ...]
) -> Any:
    value, gradient = eqx.filter_value_and_grad(loss)(model, *batch)
    updates, state = optimizer.update(gradient, state, eqx.filter(model, eqx.is_inexact_array))
    return eqx.apply_updates(model, updates), state, value
