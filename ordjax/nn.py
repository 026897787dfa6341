"""Output layers for neural networks, whose probabilities are valid for every input."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from ordjax.core.distributions import Ordinal, OrdinalPair
from ordjax.core.likelihood import Margin
from ordjax.core.links import LINKS
from ordjax.core.precision import widened
from ordjax.core.predictors import Predictor, matmul
from ordjax.errors import ModelError, as_seed, choose
from ordjax.fitting.fitted import Fitted

Batch = tuple[Array | np.ndarray, ...]

_LEAST_GAP = 1e-4
"""Between intercepts, so that float32 can tell them apart."""


def _linear(features: Array, weight: Array) -> Array:
    """features (..., in_features) @ weight (in_features,), in float32 at least."""
    return matmul(widened(features), widened(weight))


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
        self.weight = jnp.zeros(in_features)
        self.link = link
        intercepts = LINKS[link].quantile(1 - np.arange(1, levels) / levels, np)
        self.first, self.gaps = _unordered(intercepts)

    @property
    def intercepts(self) -> Array:
        """(levels - 1,): each is the one before, less the softplus of its gap."""
        gaps = jax.nn.softplus(widened(self.gaps)) + _LEAST_GAP
        return widened(self.first) - jnp.cumsum(jnp.pad(gaps, (1, 0)))

    def __call__(self, features: Array) -> Ordinal:
        return Ordinal(self.intercepts, _linear(features, self.weight), self.link)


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
        self.base = ProportionalOddsHead(in_features, levels, link)
        self.trend = jnp.zeros(in_features)
        self.scores = tuple(map(float, range(levels - 1) if scores is None else scores))
        if len(self.scores) != levels - 1:
            raise ModelError(f"Give a score for each of the {levels - 1} cuts.")

    def __call__(self, features: Array) -> Ordinal:
        intercepts = self.base.intercepts
        trend = _linear(features, self.trend)
        scores = jnp.array(self.scores, intercepts.dtype)
        # The share of its gap that the trend closes, at the pair of cuts where that is largest.
        rates = jnp.pad(jnp.diff(scores) / -jnp.diff(intercepts), (1, 0))
        closed = (trend[..., None] * rates).max(-1)
        excess = jnp.maximum(closed - 0.99, 0)
        trend *= (0.99 + 0.009 * excess / (0.009 + excess)) / (0.99 + excess)
        cuts = intercepts + trend[..., None] * scores
        return Ordinal(cuts, _linear(features, self.base.weight), self.base.link)


_MarginHead = ProportionalOddsHead | TrendOddsHead


class GlobalOddsHead(eqx.Module):
    """Joins the heads of two outcomes by a log global odds ratio that is linear in the features."""

    first: _MarginHead
    second: _MarginHead
    weight: Array
    bias: Array

    def __init__(self, first: _MarginHead, second: _MarginHead) -> None:
        self.first, self.second = first, second
        base = first.base if isinstance(first, TrendOddsHead) else first
        self.weight = jnp.zeros_like(base.weight)
        self.bias = jnp.zeros(())

    def __call__(self, features: Array) -> OrdinalPair:
        log_odds_ratio = widened(self.bias) + _linear(features, self.weight)
        return OrdinalPair(self.first(features), self.second(features), log_odds_ratio)


def from_fit(fit: Fitted) -> _MarginHead | GlobalOddsHead:
    """A head with a fit's estimates, whose features are the x of `fit.arrays()`."""
    margins, association = fit.likelihood.margins, fit.likelihood.association
    if (
        any(
            term.role not in ("intercept", "slope", "trend", "baseline")
            for term in fit.likelihood.terms
        )
        or any(len(_trend_scores(margin)) > 1 for margin in margins)
        or (association and association.varies)
    ):
        raise ModelError(
            "A head has proportional terms, trend terms with one list of scores, and a constant "
            "baseline."
        )
    if fit.status not in ("converged", "boundary"):
        raise ModelError(f"A fit whose status is {fit.status!r} has no estimates to start from.")
    heads = [_margin_head(fit, margin) for margin in margins]
    if association is None:  # A new head's outcomes are independent.
        return heads[0] if len(heads) == 1 else GlobalOddsHead(*heads)
    weight = _feature_weights(fit, association, "slope")
    bias = jnp.array(float(fit.point[association.terms[0].params[0]]), float)
    return eqx.tree_at(lambda h: (h.weight, h.bias), GlobalOddsHead(*heads), (weight, bias))


def _trend_scores(margin: Margin) -> set[tuple[float, ...]]:
    return {tuple(term.scores[0]) for term in margin.location.terms if term.role == "trend"}


def _margin_head(fit: Fitted, margin: Margin) -> _MarginHead:
    width = fit.layout.structure.width
    weight = _feature_weights(fit, margin.location, "slope")
    first, gaps = _unordered(fit.point[margin.location.terms[0].params])
    base = ProportionalOddsHead(width, margin.levels, margin.link)
    base = eqx.tree_at(lambda h: (h.weight, h.first, h.gaps), base, (weight, first, gaps))
    if not (scores := _trend_scores(margin)):
        return base
    trend = _feature_weights(fit, margin.location, "trend")
    head = TrendOddsHead(width, margin.levels, margin.link, scores.pop())
    return eqx.tree_at(lambda h: (h.base, h.trend), head, (base, trend))


def _feature_weights(fit: Fitted, predictor: Predictor, role: str) -> Array:
    """A predictor's coefficients of one role, by feature. An offset is a slope of one."""
    columns = fit.layout.structure.columns
    weights = np.zeros(fit.layout.structure.width)
    for term in predictor.terms:
        if term.role == role:
            weights[[columns[row] for row in term.columns or ()]] = fit.point[term.params]
    if role == "slope" and predictor.offset is not None:
        weights[columns[predictor.offset]] = 1
    return jnp.array(weights)


def _unordered(intercepts: np.ndarray) -> tuple[Array, Array]:
    """The `first` and `gaps` of a head with these intercepts."""
    gaps = -np.diff(intercepts) - _LEAST_GAP
    if (gaps < -_LEAST_GAP).any():
        raise ModelError(
            "A head's cuts are in order where all features are zero, and this fit's are not. "
            "Centre its covariates."
        )
    gaps = np.maximum(gaps, 1e-9)
    return jnp.array(intercepts[0], float), jnp.array(gaps + np.log(-np.expm1(-gaps)), float)


def loss(
    model: Callable[[Array], Ordinal | OrdinalPair],
    x: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
) -> Array:
    """The mean negative log-likelihood of a model that maps one row of x to a distribution.

    Rows whose outcomes are all -1, or whose weight is zero, are masked and may hold anything.
    """
    x, y = jnp.asarray(x), jnp.asarray(y)
    observed = (y != -1).reshape(len(y), -1).any(1)
    weights = observed * (1.0 if weights is None else widened(weights).ravel())

    def row(x: Array, y: Array, used: Array) -> Array:
        return model(jnp.where(used, x, 0)).log_prob(jnp.where(used, y, -1)).reshape(())

    total = weights.sum()
    return -(weights * jax.vmap(row)(x, y, weights != 0)).sum() / jnp.where(total > 0, total, 1)


def minibatches(
    *arrays: Array | np.ndarray, size: int, epochs: int = 1, seed: int | None = None
) -> Iterator[Batch]:
    """Shuffled batches of the arrays' rows. All have one size, so a batch may span two epochs."""
    if len(lengths := {len(array) for array in arrays}) > 1:
        raise ModelError(f"The arrays must have the same rows, but have {sorted(lengths)}.")
    # A series would be indexed by its labels.
    arrays = tuple(each if isinstance(each, Array) else np.asarray(each) for each in arrays)
    if min(size, len(arrays[0])) < 1:
        raise ModelError(f"Batches of size {size} cannot be made of {len(arrays[0])} rows.")
    rng = np.random.default_rng(as_seed(seed))
    order = np.empty(0, int)
    for _ in range(epochs):
        order = np.append(order, rng.permutation(len(arrays[0])))
        while len(order) >= (count := min(size, len(arrays[0]))):
            yield tuple(array[order[:count]] for array in arrays)
            order = order[count:]


def train[Network: Callable[[Array], Any]](
    model: Network, batches: Iterable[Batch], optimizer: optax.GradientTransformation
) -> tuple[Network, np.ndarray]:
    """The model after an optax step on each batch (x, y) or (x, y, weights), and each `loss`."""
    state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))
    losses = []
    for batch in batches:
        model, state, value = _step(model, state, optimizer, batch)
        losses.append(value)
    return model, np.array(losses)


@eqx.filter_jit
def _step[Network: Callable[[Array], Any]](
    model: Network, state: optax.OptState, optimizer: optax.GradientTransformation, batch: Batch
) -> tuple[Network, optax.OptState, Array]:
    value, gradient = eqx.filter_value_and_grad(loss)(model, *batch)
    updates, state = optimizer.update(gradient, state, eqx.filter(model, eqx.is_inexact_array))
    return eqx.apply_updates(model, updates), state, value
