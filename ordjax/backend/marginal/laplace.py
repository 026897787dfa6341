"""The Laplace approximation for crossed intercepts, with its exact gradient and Hessian.

It is h - log det(C) / 2 at the mode z of h, the log-density of the rows and of z. Let l be a row's
log-probability, l' and l" its derivatives in a shift, and s the standard deviations. To first
order, log det C moves as trace(V C), for V = C^-1. With multipliers m for the mode's equations,

    sum over the rows of (l + s'm l' + s'V s l" / 2) - z'z / 2 - m'z

is stationary in z, so its derivatives along the mode's path are the approximation's own, but for
half of trace(V dC V dC) in the Hessian. Autodiff gives the derivatives of l, l' and l".
"""

import numpy as np

from ordjax.backend import elementwise
from ordjax.backend.elementwise import StackedJet
from ordjax.backend.marginal.crossed import Crossed
from ordjax.backend.marginal.grouped import GroupedRows
from ordjax.backend.marginal.modes import find_mode, mode_slopes
from ordjax.backend.marginal.quadrature import ROUGH, Counts
from ordjax.core.hermite import RULES
from ordjax.core.jets import total_of


class Laplace:
    """It remembers the last mode and its slopes, from which it finds the next."""

    def __init__(self, rows: GroupedRows, pattern: Crossed) -> None:
        self.rows, self.pattern = rows, pattern
        size = rows.likelihood.size
        self._last = np.zeros(size), np.zeros(rows.size), np.zeros((rows.size, size))

    def sufficient(self, params: np.ndarray, least: int = 0) -> Counts:
        return RULES[:1]

    def derivatives(self, params: np.ndarray, rule: Counts) -> tuple[float, np.ndarray, np.ndarray]:
        """The log-likelihood, its gradient and its Hessian.

        Under a rough `rule`, the costly traces are taken for the standard deviations alone.
        """
        rows, at, (point, z, slopes) = self.rows, self.rows.predictors(params), self._last
        rough, weights = max(rule) <= ROUGH, rows.weights
        mode = find_mode(
            rows, self.pattern, at, z + slopes @ (params - point), 1e-4 if rough else 1e-8
        )
        if mode is None:
            return np.nan, params * np.nan, np.outer(params, params) * np.nan
        held, curvature = rows.jacobian_at(mode.z), mode.curvature
        slopes = mode_slopes(rows, at, mode, held)
        self._last = params, mode.z, slopes
        value = weights @ mode.jet.value - mode.z @ mode.z / 2 - curvature.log_determinant / 2

        own = [np.flatnonzero(rows.multiplier == 1 + a)[0] for a in range(len(rows.index))]
        sd, ones = at.loadings[0], rows.x[np.array(rows.effects.columns)[rows.order]]
        jets = [
            StackedJet(jet.stacked[..., 0] * weights, len(held))
            for jet in elementwise.along_location(*rows.given(at, mode.z))
        ]
        shift, covariance = rows.shifts[0], curvature.covariance(rows.index)
        spread = (covariance * sd).sum(1)
        variance = (spread * sd).sum(0) / 2
        pull = rows.total(sd * (variance * (shift @ jets[2].first) / weights))
        multipliers = curvature.solve(pull[:, None])[rows.index, 0]
        mix = np.array([np.ones_like(weights), (sd * multipliers).sum(0), variance])
        total = StackedJet(
            total_of(m * jet.stacked for m, jet in zip(mix, jets, strict=True)), len(held)
        )

        gradient = np.tensordot(total.first, held, 2)
        gradient[own] += (ones * (multipliers * jets[1].value + spread * jets[2].value)).sum(1)

        by_row = slopes[rows.index]
        moves = held + shift[:, None, None] * np.einsum("an,anp->np", sd, by_row)
        bent = np.einsum("stn,tnp->snp", total.second, moves)
        hessian = np.tensordot(moves, bent, ((0, 1), (0, 1))) - slopes.T @ slopes
        first, second = (np.einsum("sn,snp->np", jet.first, moves) for jet in jets[1:])
        mixed = (ones * multipliers) @ first + (ones * spread) @ second
        mixed += np.einsum("an,anp->ap", ones * (shift @ total.first), by_row)
        hessian[own] += mixed
        hessian[:, own] += mixed.T
        hessian[np.ix_(own, own)] += (covariance * ones * ones[:, None]) @ jets[2].value

        def change(param: int) -> np.ndarray:
            """Each row's share of dC."""
            own_factor = ones * (np.array(own) == param)[:, None]
            half = (sd * second[:, param] / 2 + own_factor * jets[2].value)[:, None] * sd
            return -(half + half.swapaxes(0, 1))

        traced = np.array(own) if rough else np.arange(len(params))
        hessian[np.ix_(traced, traced)] += curvature.traces(map(change, traced)) / 2
        return value, gradient, hessian
