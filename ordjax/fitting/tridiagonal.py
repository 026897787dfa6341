"""The information of many intercepts, whose every operation takes linear time."""

from typing import Any, Self

import numpy as np
import scipy.linalg


class Tridiagonal:
    """A = U'U for an upper bidiagonal U.

    With the ratios f[i] = -U[i, i + 1] / U[i, i], an entry of the inverse above its diagonal v is
    A^-1[j, k] = f[j] ... f[k - 1] v[k].
    """

    def __init__(self, diagonal: np.ndarray, off_diagonal: np.ndarray) -> None:
        # The nudge lets the intercepts of a separated fit, which have no information, factor.
        banded = np.stack([np.roll(off_diagonal, 1), diagonal * (1 + 1e-15) + 1e-200])
        self.upper = scipy.linalg.cholesky_banded(banded, check_finite=False)

    @classmethod
    def factored(cls, upper: np.ndarray) -> Self:
        """From U's two bands (2, size), since to factor A again would lose digits."""
        band = cls.__new__(cls)
        band.upper = upper
        return band

    def __len__(self) -> int:
        return self.upper.shape[1]

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        """A^-1 times vectors (size, count)."""
        return scipy.linalg.cho_solve_banded((self.upper, False), vectors, check_finite=False)

    def whiten(self, vectors: np.ndarray) -> np.ndarray:
        """U'^-1 times vectors."""
        if not vectors.size:  # Given nothing to solve, LAPACK's wrapper writes out of bounds.
            return vectors
        return scipy.linalg.lapack.dtbtrs(self.upper, vectors, trans="T")[0]

    def scaled(self, vectors: np.ndarray) -> np.ndarray:
        """U times vectors."""
        product = self.upper[1, :, None] * vectors
        product[:-1] += self.upper[0, 1:, None] * vectors[1:]
        return product

    def inverse_diagonal(self) -> np.ndarray:
        """v[k] = 1 / U[k, k]^2 + f[k]^2 v[k + 1]."""
        return _from_last(self.upper[1] ** -2.0, self._ratios() ** 2)

    def sandwich_diagonal(self, scores: Any) -> np.ndarray:
        """The diagonal of A^-1 S'S A^-1, for sparse scores S (units, size).

        For one unit, (A^-1 s)[k] = v[k] L[k] + R[k], where L gathers the entries of s up to k and
        R those after it. Between entries L and R only get multiplied by ratios, and L R is
        constant. So the sums of L^2, L R and R^2 over units follow from their jumps at entries.
        """
        scores.sum_duplicates()
        ratios, variances = self._ratios(), self.inverse_diagonal()
        cuts, entries, units = scores.indices, scores.data, scores.tocoo().row
        log_products = np.append(0, np.log(ratios.clip(np.finfo(float).tiny)).cumsum())
        # From each entry to its unit's next one.
        links = np.exp(np.where(np.diff(units), -np.inf, np.diff(log_products[cuts])))
        left = _from_first(entries, links)
        right = _from_last(variances[cuts] * entries, links)
        after = right - variances[cuts] * entries

        def by_cut(jumps: np.ndarray) -> np.ndarray:
            return np.bincount(cuts, jumps, len(self))

        left_squares = _from_first(by_cut(left**2 - (left - entries) ** 2), ratios**2)
        products = by_cut(left * after - (left - entries) * right).cumsum()
        right_squares = _from_last(by_cut(right**2 - after**2), ratios**2)
        beyond = np.append(ratios**2 * right_squares[1:], 0)
        return variances**2 * left_squares + 2 * variances * products + beyond

    def _ratios(self) -> np.ndarray:
        return -self.upper[0, 1:] / self.upper[1, :-1]


def _from_last(terms: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """x[k] = terms[k] + factors[k] x[k + 1]."""
    banded = np.stack([np.append(0, -factors), np.ones(len(terms))])
    return scipy.linalg.lapack.dtbtrs(banded, terms[:, None])[0][:, 0]


def _from_first(terms: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """x[k] = terms[k] + factors[k - 1] x[k - 1]."""
    return _from_last(terms[::-1], factors[::-1])[::-1]
