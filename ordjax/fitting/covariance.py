"""A covariance matrix in factored form, so that many levels never make it whole."""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from ordjax.estimation.solution import Standardised


class Covariance(NamedTuple):
    """root root', plus in the leading block the inverse of U'U for an upper bidiagonal `band` U."""

    root: np.ndarray
    band: np.ndarray | None = None
    meat: Any = None
    """With many levels, the sparse scores (units, parameters) that make it a sandwich."""

    @classmethod
    def of(cls, standard: Standardised) -> "Covariance":
        information = standard.information
        if not len(information.diagonal):
            return cls(standard.cov_factor)
        # The nudge lets the intercepts of a separated fit, which have no information, factor.
        diagonal = information.diagonal * (1 + 1e-15) + 1e-200
        banded = np.stack([np.roll(information.off_diagonal, 1), diagonal])
        return cls(standard.cov_factor, scipy.linalg.cholesky_banded(banded, check_finite=False))

    def half(self, gradients: np.ndarray) -> np.ndarray:
        """H, such that H H' is the covariance of the linear functions (count, parameters)."""
        if self.meat is not None:
            return (self.meat @ self.times(gradients.T)).T
        if self.band is None:
            return gradients @ self.root
        head = gradients[:, : self.band.shape[1]].T
        if head.size:  # Given nothing to solve, LAPACK's wrapper writes out of bounds.
            head = scipy.linalg.lapack.dtbtrs(self.band, head, trans="T")[0]
        return np.concatenate([gradients @ self.root, head.T], axis=1)

    def errors(self, gradients: np.ndarray) -> np.ndarray:
        """The standard errors of linear functions (..., parameters)."""
        half = self.half(gradients.reshape(-1, len(self.root)))
        return np.linalg.norm(half, axis=1).reshape(gradients.shape[:-1])

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """The product with vectors (parameters, count), leaving out any `meat`."""
        product = self.root @ (self.root.T @ vectors)
        if self.band is not None:
            product[: self.band.shape[1]] += self.solve_band(vectors[: self.band.shape[1]])
        return product

    def solve_band(self, vectors: np.ndarray) -> np.ndarray:
        return scipy.linalg.cho_solve_banded((self.band, False), vectors, check_finite=False)
