"""Tail probabilities of sums of independent discrete scores, where the normal one is not enough."""

import numpy as np
import scipy


def chi_square_tail(
    scores: np.ndarray,
    chances: np.ndarray,
    weights: np.ndarray,
    rest: np.ndarray,
    observed: np.ndarray,
) -> float:
    """The p-value of a sum of one or two dimensions, by its length in standard deviations.

    Row i, `weights[i]` times over, adds `scores[:, i, c]` with probability `chances[i, c]` and mean
    zero. A normal part with the covariance `rest` stands for all other rows. The chi-square tail is
    corrected by the ratio of the saddlepoint tail to the normal one, averaged over directions;
    in one dimension that is the sum of the two saddlepoint tails.
    """
    variances, axes = np.linalg.eigh(
        np.einsum("aic,bic,ic,i->ab", scores, scores, chances, weights) + rest
    )
    real = variances > 1e-10 * variances.max()
    whiten = axes[:, real].T / np.sqrt(variances[real])[:, None]
    radius, angles = np.linalg.norm(whiten @ observed), np.arange(16) * np.pi / 8
    normal = scipy.special.chdtrc(real.sum(), radius**2)
    if radius < 1.5:
        return float(normal)
    first = np.arctan2(*(whiten @ observed)[::-1]) if real.sum() == 2 else 0
    directions = (
        np.array([[1.0], [-1.0]])
        if real.sum() == 1
        else np.stack([np.cos(angles + first), np.sin(angles + first)], 1)
    )
    directions = directions @ whiten
    tails = _upper_tails(
        np.tensordot(directions, scores, 1),
        chances,
        weights,
        ((directions @ rest) * directions).sum(1),
        float(radius),
    )
    # The ratio of the chi-square tail to the normal tail, in a form that does not underflow.
    factor = 2 if real.sum() == 1 else 2 / scipy.special.erfcx(radius / np.sqrt(2))
    return float(min(1, factor * tails.mean()))


def _upper_tails(
    values: np.ndarray, chances: np.ndarray, weights: np.ndarray, rest: np.ndarray, target: float
) -> np.ndarray:
    """Barndorff-Nielsen's approximation of P(sum >= target), for sums (directions, rows, cells)."""
    tilt, low, high = (
        np.full(len(values), target),
        np.zeros(len(values)),
        np.full(len(values), np.inf),
    )
    top = np.where(chances > 0, values, -np.inf).max(2)
    for _ in range(60):
        tilted = chances * np.exp(tilt[:, None, None] * np.minimum(values - top[..., None], 0))
        total = tilted.sum(2)
        mean = (tilted * values).sum(2) / total
        miss = mean @ weights + rest * tilt - target
        variance = (
            ((tilted * (values - mean[..., None]) ** 2).sum(2) / total) @ weights + rest + 1e-300
        )
        exponent = (
            tilt * target - (np.log(total) + tilt[:, None] * top) @ weights - rest * tilt**2 / 2
        )
        if ((abs(miss) < 1e-6) | (exponent > 800)).all():
            break
        low, high = np.where(miss < 0, tilt, low), np.where(miss < 0, high, tilt)
        step = np.minimum(tilt - miss / variance, 4 * tilt)
        tilt = np.where(
            (low <= step) & (step <= high), step, (low + np.minimum(high, 4 * tilt)) / 2
        )
    root = np.sqrt(2 * exponent)
    # Near the largest possible sum, the approximation breaks down and Chernoff's bound takes over.
    return np.minimum(
        scipy.special.ndtr(-root - np.log(tilt * np.sqrt(variance) / root) / root),
        np.exp(-exponent),
    )
