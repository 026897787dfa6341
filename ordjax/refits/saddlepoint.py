"""Tail probabilities of sums of independent discrete scores, where the normal one is not enough."""

from typing import NamedTuple

import numpy as np
import scipy

from ordjax.fitting.carriers import Carriers


class Sums(NamedTuple):
    """Each candidate's carrier i, `repeats[i]` times over, adds `scores[:, c, i]` with
    `probabilities[c, i]` and mean zero. A normal part stands for all other rows.
    """

    carriers: Carriers
    scores: np.ndarray
    probabilities: np.ndarray
    repeats: np.ndarray
    rest: np.ndarray
    """The normal part's covariance (count, d, d)."""

    def variance(self) -> np.ndarray:
        weighted = self.scores * (self.probabilities * self.repeats)
        return self.carriers.sums(np.einsum("aci,bci->abi", weighted, self.scores)) + self.rest

    def take(self, chosen: np.ndarray) -> Sums:
        kept = chosen[self.carriers.owner]
        arrays = (a.compress(kept, -1) for a in (self.scores, self.probabilities, self.repeats))
        return Sums(self.carriers.take(chosen), *arrays, self.rest[chosen])  # type: ignore[call-arg]

    def along(self, directions: np.ndarray) -> Sums:
        """The sums of one dimension in the directions (count, k, d), a direction after another."""
        (owner, rows, values, count), k = self.carriers, directions.shape[1]
        owners = (owner + count * np.arange(k)[:, None]).ravel()
        scores = np.einsum("ikd,dci->cki", directions[owner], self.scores)
        return Sums(
            Carriers(owners, np.tile(rows, k), np.tile(values, k), k * count),
            scores.reshape(1, len(scores), -1),
            np.tile(self.probabilities, k),
            np.tile(self.repeats, k),
            ((directions @ self.rest) * directions).sum(2).T.reshape(-1, 1, 1).clip(0),
        )


def log_chi_square_tails(sums: Sums, observed: np.ndarray) -> np.ndarray:
    """The log p-values of sums (count, 1 or 2), by their lengths in standard deviations.

    The chi-square tail is corrected by the ratio of the saddlepoint tail to the normal one,
    averaged over directions; in one dimension that is the sum of the two saddlepoint tails.
    """
    variances, axes = np.linalg.eigh(sums.variance())
    real = variances > 1e-10 * variances[:, -1:]
    whiten = axes.mT / np.sqrt(np.where(real, variances, np.inf))[..., None]
    points, flat = (whiten @ observed[..., None])[..., 0], real.sum(1) == 1
    radius = np.linalg.norm(points, axis=1)
    directions = _directions(points, flat) @ whiten
    # Near its centre the approximation is singular, and is not needed.
    targets = np.tile(radius.clip(1.5), directions.shape[1])
    tails = _log_upper_tails(sums.along(directions), targets).reshape(-1, len(radius))
    tails = np.logaddexp.reduce(tails) - np.log(len(tails))
    normal = scipy.special.log_ndtr(-radius)
    chi_square = np.where(flat, np.log(2) + normal, -(radius**2) / 2)
    return np.minimum(chi_square + np.where(radius < 1.5, 0, tails - normal), 0)


def _directions(points: np.ndarray, flat: np.ndarray) -> np.ndarray:
    """Unit vectors (count, k, d) spread evenly around the origin, one of them towards the point."""
    if points.shape[1] == 1:
        return np.broadcast_to([[1.0], [-1.0]], (len(points), 2, 1))
    steps = np.where(flat, np.pi, np.pi / 8)[:, None] * np.arange(16)
    angles = np.arctan2(points[:, 1:], points[:, :1]) + steps
    return np.stack([np.cos(angles), np.sin(angles)], 2)


def _log_upper_tails(sums: Sums, targets: np.ndarray) -> np.ndarray:
    """Barndorff-Nielsen's approximation of log P(sum >= target), for sums of one dimension."""
    top = np.where(sums.probabilities > 0, sums.scores[0], -np.inf).max(0)
    # Measured from each row's largest value, the exponentials cannot overflow.
    shortfall = targets - sums.carriers.sums(top * sums.repeats)
    sums = sums._replace(scores=np.minimum(sums.scores - top, 0))
    tilts, low, high = targets.copy(), np.zeros(len(targets)), np.full(len(targets), np.inf)
    exponents, spreads, active = np.empty_like(low), np.empty_like(low), np.arange(len(low))
    for _ in range(60):
        (values,), tilt, rest = sums.scores, tilts[active], sums.rest[:, 0, 0]
        tilted = sums.probabilities * np.exp(tilt[sums.carriers.owner] * values)
        total = tilted.sum(0)
        tilted *= values
        mean, square = tilted.sum(0) / total, (tilted * values).sum(0) / total
        terms = np.array([np.log(total), mean, square - mean**2]) * sums.repeats
        cumulant, first, second = sums.carriers.sums(terms).T
        miss, variance = first + rest * tilt - shortfall[active], abs(second) + rest + 1e-300
        exponents[active] = tilt * shortfall[active] - cumulant - rest * tilt**2 / 2
        # The exponent is stationary, so the last Newton step gives it twice the digits.
        close = (abs(miss) < 1e-3 * tilt * variance) & (miss**2 < 1e-4 * variance)
        exponents[active] += np.where(close, miss**2 / variance / 2, 0)
        spreads[active] = tilt * np.sqrt(variance)
        # A tail far below the normal one adds nothing to the others.
        going = ~close & (exponents[active] < targets[active] ** 2 + 50)
        if not going.any():
            break
        low, high = np.where(miss < 0, tilt, low), np.where(miss < 0, high, tilt)
        newton = np.minimum(tilt - miss / variance, 4 * tilt)
        midpoint = (low + np.minimum(high, 4 * tilt)) / 2
        tilts[active] = np.where((low <= newton) & (newton <= high), newton, midpoint)
        if not going.all():
            sums, active, low, high = sums.take(going), active[going], low[going], high[going]
    root = np.sqrt(2 * exponents)
    tails = scipy.special.log_ndtr(-root - np.log(spreads / root) / root)
    # Near the largest possible sum, the approximation breaks down and Chernoff's bound takes over.
    return np.fmin(tails, -exponents)
