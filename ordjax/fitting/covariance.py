"""The estimates' covariance in factored form, and the delta method.

With many levels no matrix of all parameters by all parameters is ever made.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from ordjax.fitting.quantity import Estimated, Gap, Matrix, Quantity
from ordjax.fitting.rubin import Pooling
from ordjax.fitting.tridiagonal import Tridiagonal

Map = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Covariance:
    """V = F F' + A^-1, where A, the information of many intercepts, fills only the leading block.

    With a `meat` S it is the sandwich V S'S V. Directions are arrays (parameters, count).
    """

    factor: np.ndarray
    band: Tridiagonal | None = None
    meat: Matrix = None
    """The sparse scores (units, parameters). With few levels, a sandwich is just another F."""
    unidentified: np.ndarray | None = None
    """Directions of length one that change no row's predictors."""
    unbounded: np.ndarray | None = None
    """Directions of a separation, on the scale of F's columns."""
    unseen: np.ndarray | None = None
    """Directions that one cluster alone determines, on the scale of a model-based F's columns."""

    lengths: np.ndarray | None = None
    """Of the rows of a basis: see `in_basis`."""
    pooling: Pooling | None = None
    """After imputation, F F' is the part between imputations, and this adds the rest."""

    @property
    def is_deficient(self) -> bool:
        """Are there functions that the data do not determine?"""
        return self.unidentified is not None or self.unbounded is not None

    def times(self, directions: np.ndarray) -> np.ndarray:
        """V times directions, leaving out any `meat`."""
        product = self.factor @ (self.factor.T @ directions)
        if self.band is not None:
            product[: len(self.band)] += self.band.solve(directions[: len(self.band)])
        return product

    def factor_of(self, gradients: np.ndarray) -> np.ndarray:
        """H, such that H H' is the covariance of functions with gradients (count, parameters)."""
        if self.pooling is not None:
            return np.hstack([gradients @ self.factor, self.pooling.factor_of(gradients)])
        if self.meat is not None:
            return (self.meat @ self.times(gradients.T)).T
        if self.band is None:
            return gradients @ self.factor
        intercepts = self.band.whiten(gradients[:, : len(self.band)].T)
        return np.concatenate([gradients @ self.factor, intercepts.T], axis=1)

    def in_basis(self, basis: np.ndarray) -> Covariance:
        """For gradients that are given as weights of the rows of a basis (count, parameters)."""
        directions = (self.unidentified, self.unbounded, self.unseen)
        moved = (None if each is None else basis @ each for each in directions)
        factor, lengths = square_factor(self.factor_of(basis)), np.linalg.norm(basis, axis=1)
        return Covariance(factor, None, None, next(moved), next(moved), next(moved), lengths)

    def assess(self, quantity: Quantity, unit: Any = 1.0) -> Estimated:
        """The delta method. `unit` is the size of a change in the value that would matter."""
        value, gradients = quantity
        gradients = gradients.reshape(-1, len(self.factor))

        def length(matrix: Matrix) -> np.ndarray:
            return np.sqrt((matrix * matrix).sum(1)).reshape(value.shape)

        se = np.sqrt(self.variances(gradients)).reshape(value.shape)
        result = Estimated(value, se, np.zeros(value.shape, np.int8))
        if self.unseen is not None:
            # A tenth of the variance is 5% of the standard error.
            lone = length(gradients @ self.unseen) ** 2 > se**2 / 10
            result = result.without_error(lone, Gap.LONE_CLUSTER)
        if self.unbounded is not None:
            # What a separation drives to a limit, as it does a probability, has stopped moving.
            # Its value stands, but its error tells only where the search ended.
            along = length(gradients @ self.unbounded)
            result = result.without_error(along >= se, Gap.AT_LIMIT)
            result = result.without(~(along <= np.fmax(se, 1e-2 * unit)), Gap.SEPARATED)
        if self.unidentified is not None:
            sizes = length(gradients if self.lengths is None else gradients * self.lengths)
            moving = length(gradients @ self.unidentified) > 1e-6 * sizes
            result = result.without(moving, Gap.NOT_ESTIMABLE)
        return result

    def variances(self, gradients: Matrix) -> np.ndarray:
        """Of functions with gradients (count, parameters)."""
        if self.pooling is not None:
            within = np.mean([part.variances(gradients) for part in self.pooling.within], axis=0)
            return within + ((gradients @ self.factor) ** 2).sum(1)
        if scipy.sparse.issparse(gradients) and self.band is not None:
            return self._variances_at_cuts(gradients)
        factor = self.factor_of(gradients)
        return (factor * factor).sum(1)

    def share_between(self, gradients: Matrix) -> np.ndarray:
        """The share of each variance that lies between imputations."""
        with np.errstate(invalid="ignore"):
            share = ((gradients @ self.factor) ** 2).sum(1) / self.variances(gradients)
        return np.nan_to_num(share)

    def mapped(self, forward: Map, backward: Map) -> Covariance:
        """In other coordinates, given the maps of directions there and back.

        They may only stretch a band's own directions, all alike.
        """
        band, meat, pooling, size = self.band, self.meat, self.pooling, len(self.factor)
        if band is not None:
            head, stretch = len(band), forward(np.eye(size, 1))[0, 0]
            band = Tridiagonal.factored(band.upper / stretch)
            if meat is not None:
                rest = scipy.sparse.csr_array(meat @ backward(np.eye(size, size - head, -head)))
                meat = scipy.sparse.hstack([meat[:, :head] / stretch, rest], "csr")
        if pooling is not None:
            within = tuple(part.mapped(forward, backward) for part in pooling.within)
            pooling = pooling._replace(within=within)
        directions = (self.unidentified, self.unbounded, self.unseen)
        unidentified, unbounded, unseen = (None if d is None else forward(d) for d in directions)
        factor = forward(self.factor)
        return Covariance(factor, band, meat, unidentified, unbounded, unseen, None, pooling)

    def robust(self, scores: Matrix) -> Covariance:
        """The sandwich, from the independent units' scores (units, parameters)."""
        if self.band is not None:
            return replace(self, meat=scipy.sparse.csr_array(scores))
        return replace(self, factor=self.factor @ square_factor((scores @ self.factor).T))

    def at_least(self, model: Covariance) -> Covariance:
        """Raised to the model's own along each direction in which it is less: see `firth_root`."""
        root = np.linalg.lstsq(model.factor, self.factor)[0]
        return replace(self, factor=model.factor @ firth_root(root @ root.T))

    def _variances_at_cuts(self, gradients: Matrix) -> np.ndarray:
        """With a = g F and c the weight of intercept k: a inner a' + 2 c cross[k] a' + c^2 v[k]."""
        assert self.band is not None
        loadings, weights = gradients @ self.factor, gradients[:, : len(self.band)]
        inner, cross, variances = self._blocks
        return (
            ((loadings @ inner + 2 * (weights @ cross)) * loadings).sum(1)
            + (weights * weights) @ variances
        ).clip(0)

    @cached_property
    def _blocks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """F'MF, A^-1 MF and the diagonal of A^-1 M A^-1, for the meat M = S'S."""
        assert self.band is not None
        band, width = self.band, self.factor.shape[1]
        if self.meat is None:
            return np.eye(width), np.zeros((len(band), width)), band.inverse_diagonal()
        whitened, intercepts = self.meat @ self.factor, self.meat[:, : len(band)]
        cross = band.solve(intercepts.T @ whitened)
        return whitened.T @ whitened, cross, band.sandwich_diagonal(intercepts)


def firth_root(meat: np.ndarray) -> np.ndarray:
    """An L with L L' a sandwich's meat (..., d, d), raised to the model's own, the identity.

    Firth's estimate stays finite where all of a group's rows agree. Their scores then hardly vary,
    and the plain sandwich would take that for precision.
    """
    variances, axes = np.linalg.eigh(meat)
    return np.linalg.cholesky(axes * variances.clip(1)[..., None, :] @ axes.mT)


def square_factor(factor: Matrix) -> np.ndarray:
    """A square L with L L' = H H', for a wide H."""
    gram = factor @ factor.T
    if not np.isfinite(gram := gram.toarray() if scipy.sparse.issparse(gram) else gram).all():
        return gram * np.nan
    spreads = np.sqrt(np.diag(gram)).clip(1e-150)[:, None]
    variances, axes = np.linalg.eigh(gram / spreads / spreads.T)
    return spreads * axes * np.sqrt(variances.clip(0))
