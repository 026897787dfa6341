"""`AddedColumns` for the marginal likelihood of a fit with random effects."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ordjax.backend.marginal.crossed import Crossed
from ordjax.backend.marginal.grouped import GroupedRows
from ordjax.backend.marginal.laplace import Laplace
from ordjax.backend.marginal.quadrature import ROUGH
from ordjax.backend.marginal.row_moments import row_moments
from ordjax.core.rows import Rows
from ordjax.fitting.added_columns import AddedColumns, Moments
from ordjax.fitting.extension import Extension, extend
from ordjax.fitting.fitted import Fitted


def _factor(fit: Fitted, information: np.ndarray) -> np.ndarray:
    """F, with F F' the inverse of an information that is nearly the fit's own.

    The fit's is from a step before its maximum, and would leave an aliased candidate a variance.
    """
    ratios, axes = np.linalg.eigh(fit.bread.factor.T @ information @ fit.bread.factor)
    return fit.bread.factor @ axes[:, ratios > 0.01] / np.sqrt(ratios[ratios > 0.01])


class InNestedGroups(AddedColumns):
    """For one factor or two nested ones, exactly.

    The rows' derivatives are posterior means, and the information also loses |K g|^2, the posterior
    variance of the score: see `row_moments`.
    """

    def _differentiate(self) -> None:
        fit, wider, weights = self._fit, self._wider, self.weights
        rows = GroupedRows(wider.likelihood, Rows(self._x, fit.design.y, weights), None)
        moments = row_moments(rows, self._params, wider.added)
        self._factor = _factor(fit, -moments.hessian[np.ix_(wider.old, wider.old)])
        self._crossed = list((moments.slopes + moments.covariances)[..., wider.old])
        self._roots, step = moments.roots, self._factor.T @ moments.gradient[wider.old]
        self.residuals = (moments.scores + self._crossed @ (self._factor @ step)) / weights
        self.curvature = -moments.slopes[..., wider.added].swapaxes(1, 2)

    @property
    def row_information(self) -> np.ndarray:
        lost = np.array([(root * root).sum(0) for root in self._roots]) / self.weights
        return super().row_information - lost

    def moments(self, candidates: np.ndarray, device: Any = None) -> Moments:
        moments, values = super().moments(candidates, device), candidates.astype(float, order="C")
        spreads = np.array([root @ values for root in self._roots])
        lost = np.einsum("akc,bkc->cab", spreads, spreads)
        return moments._replace(
            variance=moments.variance - lost, raw_variance=moments.raw_variance - lost
        )


class InCrossedGroups(AddedColumns):
    """From one evaluation of Laplace's approximation for many candidates, each at zero.

    The score is the approximation's own. The information leaves out the third derivatives' products
    that a rough evaluation does, which are small. The rows' derivatives are those at the modes.
    """

    _AT_ONCE = 32

    def __init__(self, fit: Fitted, wider: Extension, modifiers: Sequence[np.ndarray] = ()) -> None:
        super().__init__(fit, wider, modifiers)
        self._factors = np.array([np.ones(fit.design.size), *modifiers])
        self._many = extend(
            fit, 0, "the candidates", self._AT_ONCE * len(self._factors), tuple(wider.new)
        )

    def _differentiate(self) -> None:
        effects = self._wider.likelihood.effects
        assert effects is not None
        self._x = effects.given(self._x, self._fit.posterior.normals(self._fit.working_x()).mode)
        super()._differentiate()

    def moments(self, candidates: np.ndarray, device: Any = None) -> Moments:
        count = candidates.shape[1]
        parts = (candidates[:, i : i + self._AT_ONCE] for i in range(0, count, self._AT_ONCE))
        return Moments(*map(np.concatenate, zip(*map(self._moments, parts), strict=True)))

    def _moments(self, candidates: np.ndarray) -> Moments:
        fit, many, count = self._fit, self._many, candidates.shape[1]
        values, known = np.zeros((self._AT_ONCE, len(candidates))), np.isfinite(candidates).all(0)
        values[:count][known] = candidates.T[known]
        x = many.x(fit.working_x(), (values[:, None] * self._factors).reshape(-1, len(candidates)))
        rows = GroupedRows(many.likelihood, Rows(np.array(x), fit.design.y, self.weights), None)
        with (pattern := Crossed(rows)).threads():
            _, gradient, hessian = Laplace(rows, pattern).derivatives(
                many.placed(fit.working.params), (ROUGH,)
            )
        new = np.hstack([each.reshape(self._AT_ONCE, -1) for each in many.new.values()])[:count]
        factor = _factor(fit, -hessian[np.ix_(many.old, many.old)])
        crossed = hessian[new][..., many.old] @ factor
        raw = np.where(known[:, None, None], -hessian[new[..., None], new[:, None]], np.nan)
        score = gradient[new] + crossed @ (factor.T @ gradient[many.old])
        mean = self.weights @ candidates / fit.nobs
        return Moments(
            score, raw - crossed @ crossed.mT, raw, mean, crossed, np.full(count, np.inf)
        )
