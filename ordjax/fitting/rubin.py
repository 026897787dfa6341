"""Rubin's rules: the variance between imputations, and the degrees of freedom that it leaves."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from ordjax.fitting.covariance import Covariance


def between(values: np.ndarray) -> np.ndarray:
    """S such that S'S is (1 + 1/m) times the covariance of values (m, ...)."""
    return (values - values.mean(0)) * np.sqrt((1 + 1 / len(values)) / (len(values) - 1))


class Pooling(NamedTuple):
    """What the rules need beside the covariance between imputations."""

    within: tuple[Covariance, ...]
    """Their mean is the covariance within. With few levels there is just that mean."""
    imputations: int
    complete_df: float

    def factor_of(self, gradients: np.ndarray) -> np.ndarray:
        """`Covariance.factor_of`, within imputations."""
        parts = [part.factor_of(gradients) for part in self.within]
        return np.hstack(parts) / np.sqrt(len(parts))

    def df(self, share: np.ndarray) -> np.ndarray:
        """Barnard and Rubin's (1999), from the share of a variance that lies between."""
        with np.errstate(divide="ignore"):
            return 1 / (share**2 / (self.imputations - 1) + 1 / (self._observed * (1 - share)))

    def joint(self, gradients: np.ndarray, across: np.ndarray) -> tuple[np.ndarray, float]:
        """A factor of the covariance (1 + r) W of the test D1, and its denominator's df.

        Few imputations estimate the covariance B = `across` `across`' between them badly, so Li,
        Raghunathan and Rubin (1991) take it to be r W, with r the mean eigenvalue of B W^-1.
        """
        within = self.factor_of(gradients)
        if not (len(within) and np.isfinite(within).all()):
            return within, self.complete_df
        se = np.linalg.norm(within, axis=1, keepdims=True).clip(1e-150)
        whitened, _, rank, _ = np.linalg.lstsq(within / se, across / se, rcond=1e-10)
        count = max(int(rank), 1)
        r = (whitened**2).sum() / count
        return within * np.sqrt(1 + r), self._joint_df(r, count)

    def _joint_df(self, r: float, count: int) -> float:
        """Reiter's (2007). Where his series fails, (count + 1) / 2 times that of one estimate."""
        t, v = count * (self.imputations - 1), self._observed
        a = r * t / max(t - 2, 1)
        c1, c2 = v - 2 * (1 + a), v - 4 * (1 + a)
        if count == 1 or t <= 4 or c2 <= 0:
            return min(float((count + 1) / 2 * self.df(np.array(r / (1 + r)))), float(v))
        series = c1 / ((1 + a) ** 2 * c2) + (8 * c1 / c2 + 4) / ((1 + a) * c2)
        series += 4 / (c1 * c2) + 16 * c1 / c2**3 + 8 / c2**2
        return 4 + 1 / (1 / c2 + a**2 * series / (t - 4))

    @property
    def _observed(self) -> float:
        return self.complete_df * (self.complete_df + 1) / (self.complete_df + 3)
