"""Tail probabilities of sums of independent discrete scores, where the normal one is not enough."""

import numpy as np
import scipy


def chi_square_tail(
    scores: np.ndarray,
    probabilities: np.ndarray,
    weights: np.ndarray,
    rest: np.ndarray,
    observed: np.ndarray,
) -> float:
    """The p-value of a sum of one or two dimensions, by its length in standard deviations.

    Row i, `weights[i]` times over, adds `scores[:, i, c]` with `probabilities[i, c]` and mean
    zero. A normal part with the covariance `rest` stands for all other rows. The chi-square tail is
    corrected by the ratio of the saddlepoint tail to the normal one, averaged over directions;
    in one dimension that is the sum of the two saddlepoint tails.
    """
    covariance = np.einsum("aic,bic,ic,i->ab", scores, scores, probabilities, weights) + rest
    variances, axes = np.linalg.eigh(covariance)
    real = variances > 1e-10 * variances.max()
    rank = real.sum()
    whiten = axes[:, real].T / np.sqrt(variances[real])[:, None]
    point = whiten @ observed
    radius = float(np.linalg.norm(point))
    if radius < 1.5:
        return float(scipy.special.chdtrc(rank, radius**2))
    directions = _directions(point) @ whiten
    rest_variances = ((directions @ rest) * directions).sum(1)
    tails = _upper_tails(
        np.tensordot(directions, scores, 1), probabilities, weights, rest_variances, radius
    )
    # The ratio of the chi-square tail to the normal tail, in a form that does not underflow.
    factor = 2 if rank == 1 else 2 / scipy.special.erfcx(radius / np.sqrt(2))
    return float(min(1, factor * tails.mean()))


def _directions(point: np.ndarray) -> np.ndarray:
    """Unit vectors spread evenly around the origin, one of them towards the point."""
    if len(point) == 1:
        return np.array([[1.0], [-1.0]])
    angles = np.arange(16) * np.pi / 8
    if len(point) == 2:
        angles += np.arctan2(point[1], point[0])
    return np.stack([np.cos(angles), np.sin(angles)], 1)


def _upper_tails(
    values: np.ndarray,
    probabilities: np.ndarray,
    weights: np.ndarray,
    rest: np.ndarray,
    target: float,
) -> np.ndarray:
    """Barndorff-Nielsen's approximation of P(sum >= target), for sums (directions, rows, cells)."""
    tilt = np.full(len(values), target)
    low, high = np.zeros(len(values)), np.full(len(values), np.inf)
    top = np.where(probabilities > 0, values, -np.inf).max(2)
    for _ in range(60):
        tilted = probabilities * np.exp(
            tilt[:, None, None] * np.minimum(values - top[..., None], 0)
        )
        total = tilted.sum(2)
        mean = (tilted * values).sum(2) / total
        miss = mean @ weights + rest * tilt - target
        row_variances = (tilted * (values - mean[..., None]) ** 2).sum(2) / total
        variance = row_variances @ weights + rest + 1e-300
        row_cumulants = np.log(total) + tilt[:, None] * top
        exponent = tilt * target - row_cumulants @ weights - rest * tilt**2 / 2
        if ((abs(miss) < 1e-6) | (exponent > 800)).all():
            break
        low, high = np.where(miss < 0, tilt, low), np.where(miss < 0, high, tilt)
        newton = np.minimum(tilt - miss / variance, 4 * tilt)
        midpoint = (low + np.minimum(high, 4 * tilt)) / 2
        tilt = np.where((low <= newton) & (newton <= high), newton, midpoint)
    root = np.sqrt(2 * exponent)
    tails = scipy.special.ndtr(-root - np.log(tilt * np.sqrt(variance) / root) / root)
    # Near the largest possible sum, the approximation breaks down and Chernoff's bound takes over.
    return np.minimum(tails, np.exp(-exponent))
