"""The latent distributions behind the trend odds and global odds models."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ordjax.errors import ModelError
from ordjax.fitting.response import joint_probability


def log_odds_ratio(cuts: ArrayLike, exposed: Any, unexposed: Any) -> np.ndarray:
    """The log odds ratio of exceeding each cut, between two scipy.stats distributions.

    It is constant for logistic latents of one scale, linear for logistic latents of two scales,
    and curved for normal and exponential ones.
    """

    def log_odds(latent: Any) -> Any:
        log_above = latent.logsf if hasattr(latent, "logsf") else latent.logccdf
        return log_above(cuts) - latent.logcdf(cuts)

    return np.asarray(log_odds(exposed) - log_odds(unexposed))


class Trend(NamedTuple):
    """A log odds ratio per unit of x of beta + gamma * c, at the latent cut c."""

    beta: Any
    gamma: Any


class Logistic(NamedTuple):
    location: Any
    scale: Any


def trend_from_latent(exposed: tuple[Any, Any], unexposed: tuple[Any, Any], x: Any = 1.0) -> Trend:
    """The trend odds parameters of logistic latents, each (location, scale), at x and at 0."""
    location, scale, base_location, base_scale = map(np.asarray, (*exposed, *unexposed))
    if np.any(scale <= 0) or np.any(base_scale <= 0) or np.any(np.equal(x, 0)):
        raise ModelError("The scales must be positive, and x must not be zero.")
    beta = (location / scale - base_location / base_scale) / x
    gamma = (1 / base_scale - 1 / scale) / x
    return Trend(beta, gamma)


def latent_from_trend(
    trend: tuple[float, float], unexposed: tuple[float, float], x: ArrayLike = 1.0
) -> Logistic:
    """The logistic latent at x, from (beta, gamma) and the latent (location, scale) at 0."""
    beta, gamma = trend
    location, scale = unexposed
    x = np.asarray(x, float)
    low, high = valid_range(gamma, scale)
    if not ((low < x) & (x < high)).all():
        raise ModelError(
            f"With gamma = {gamma:g}, a latent scale exists only for {low:g} < x < {high:g}."
        )
    shrink = 1 - gamma * x * scale
    return Logistic((location + beta * x * scale) / shrink, scale / shrink)


def valid_range(gamma: float, scale: float) -> tuple[float, float]:
    """The open range of x in which a trend has a latent logistic, whose scale is `scale` at 0."""
    if not scale > 0:
        raise ModelError(f"The scale must be positive, not {scale!r}.")
    low = 1 / (gamma * scale) if gamma < 0 else -np.inf
    high = 1 / (gamma * scale) if gamma > 0 else np.inf
    return low, high


def plackett(first: ArrayLike, second: ArrayLike, odds_ratio: ArrayLike) -> np.ndarray:
    """The probability of both of two events under a global odds ratio, from each one's own.

    The events are both upper tails, or both lower tails. Arrays broadcast.
    """
    u, v, ratio = np.broadcast_arrays(*(np.asarray(a, float) for a in (first, second, odds_ratio)))
    if not ((abs(u - 0.5) <= 0.5) & (abs(v - 0.5) <= 0.5) & (ratio > 0)).all():
        raise ModelError(
            "The probabilities must lie between 0 and 1, and the odds ratio must be positive."
        )
    return joint_probability(u, v, np.log(ratio))


def departure(first: ArrayLike, second: ArrayLike, odds_ratio: ArrayLike) -> np.ndarray:
    """How much `plackett` exceeds the product that independence would give."""
    return plackett(first, second, odds_ratio) - np.asarray(first) * np.asarray(second)


def plackett_table(first: ArrayLike, second: ArrayLike, odds_ratio: float) -> np.ndarray:
    """Two outcomes' joint probabilities, from their levels' own and one global odds ratio."""
    both_below = plackett(_cumulative(first)[:, None], _cumulative(second), odds_ratio)
    return np.maximum(np.diff(np.diff(both_below, axis=0), axis=1), 0)


def _cumulative(margin: ArrayLike) -> np.ndarray:
    probabilities = np.asarray(margin, float)
    if probabilities.ndim != 1 or probabilities.min() < 0 or abs(probabilities.sum() - 1) > 1e-6:
        raise ModelError("Each margin must be a list of probabilities that sum to 1.")
    return np.append(0, np.minimum(probabilities.cumsum(), 1))
