"""Confidence intervals for the parameters."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.estimation.solution import NOT_CONVERGED, Overrides, Quadratic
from ordjax.estimation.solve import solve
from ordjax.fitting.fitted import Fitted
from ordjax.inference.wald import critical

_STIFFNESS = 30
"""Of the spring that holds a parameter away from its estimate, in units of 1 / se^2."""


@checks_keywords
def confint(
    fit: Fitted, level: float = 0.95, method: str = "wald", parameters: Sequence[str] | None = None
) -> pd.DataFrame:
    """Wald or profile-likelihood intervals, for all parameters or those named.

    A profile limit is infinite if the likelihood never falls far enough on that side. The
    intercepts of an outcome with 32 levels or more are not profiled, and are NaN.
    """
    choose("method", method, ["wald", "profile"])
    z, positions = critical(level), _positions(fit, parameters)
    limits = fit.solution.params[positions, None] + fit.solution.se[positions, None] * [-z, z]
    if method == "profile":
        able = np.isfinite(limits).all(1) & (positions >= fit.likelihood.band)
        limits[~able] = np.nan
        if able.any():
            targets = np.tile([-z, z], able.sum())
            limits[able] = _reach(fit, positions[able].repeat(2), targets).reshape(-1, 2)
    index = fit.index if parameters is None else fit.index[np.cumsum(fit.shown)[positions] - 1]
    return pd.DataFrame(limits, index, ["lower", "upper"])


@checks_keywords
def profile(fit: Fitted, parameter: str, level: float = 0.99, points: int = 21) -> pd.DataFrame:
    """The profile of one parameter out to about the limits of `level`: its values and deviances."""
    (position,) = _positions(fit, [parameter])
    if position < fit.likelihood.band or np.isnan(fit.solution.se[position]):
        raise ModelError(
            f"{parameter!r} cannot be profiled: it has no finite estimate, or is one of many "
            "intercepts."
        )
    path = _Path(fit, np.full(points, position))
    wanted = np.linspace(-1.1, 1.1, points) * critical(level)
    distance, root, _ = path.visit(np.arange(points), wanted, wanted)
    return pd.DataFrame({"value": path.estimate + distance * path.se, "deviance": root**2})


def _positions(fit: Fitted, parameters: Sequence[str] | None) -> np.ndarray:
    if parameters is None:
        return np.flatnonzero(fit.shown)
    names = [parameters] if isinstance(parameters, str) else parameters
    return np.array([fit.position(name) for name in names], int)


class _Path:
    """Points on profiles, as one batch.

    The maximum under a spring on one parameter lies on that parameter's profile, and the spring's
    pull is the profile's slope. Distances are in standard errors from the estimate.
    """

    def __init__(self, fit: Fitted, positions: np.ndarray) -> None:
        fit.require_maximum("A profile likelihood")
        self.fit, self.positions, self.estimator = fit, positions, fit.estimator(len(positions))
        self.estimate, self.se = fit.solution.params[positions], fit.solution.se[positions]
        along = fit.covariance.times(fit.jacobian(positions).T)
        self.direction = (fit.in_user_units(along) / self.se).T
        self.guess, self.at = np.tile(fit.point, (len(positions), 1)), np.zeros(len(positions))

    def visit(
        self, lanes: np.ndarray, distance: np.ndarray, slope: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Aim at a distance where about that slope is expected.

        Returns the distance, the signed root deviance and the slope found.
        """
        fit, count, band = self.fit, np.arange(len(lanes)), self.fit.likelihood.band
        own, estimate, se = self.positions[lanes], self.estimate[lanes], self.se[lanes]
        anchor, rest = distance + slope / _STIFFNESS, fit.likelihood.size - band
        spring = Quadratic(np.zeros((len(lanes), rest, rest)), np.zeros((len(lanes), rest)))
        spring.matrix[count, own - band, own - band] = _STIFFNESS / se**2
        spring.linear_term[count, own - band] = _STIFFNESS / se**2 * (estimate + anchor * se)
        guess = self.guess[lanes] + self.direction[lanes] * (distance - self.at[lanes])[:, None]
        options = Overrides(guess, ~fit.shown[None], spring, local=True)
        found = solve(self.estimator, fit.batch(len(lanes)), options)
        reached = (found.params[count, own] - estimate) / se
        reached[found.status == NOT_CONVERGED] = np.nan
        self.guess[lanes], self.at[lanes] = found.params, reached
        root = np.sign(reached) * np.sqrt(np.maximum(2 * (fit.loglik - found.loglik), 0))
        return reached, root, _STIFFNESS * (anchor - reached)


def _reach(fit: Fitted, positions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The values at which the signed root deviances equal the targets, by Newton's method."""
    path, lanes = _Path(fit, positions), np.arange(len(positions))
    distance, slope = targets.copy(), targets.copy()
    for _ in range(40):
        reached, root, pull = path.visit(lanes, distance[lanes], slope[lanes])
        with np.errstate(all="ignore"):
            ratio = 1 + (targets[lanes] - root) * root / pull / reached
            distance[lanes] = reached * np.clip(np.where(pull * reached > 0, ratio, 3), 0.3, 3)
            slope[lanes] = np.where(abs(root) > 0.5, pull * targets[lanes] / root, 0)
        endless = abs(distance[lanes]) > 1e4
        distance[lanes[endless]] *= np.inf
        lanes = lanes[(abs(targets[lanes] - root) > 2e-3) & ~endless]
        if not len(lanes):
            break
    distance[lanes] = np.nan
    return path.estimate + distance * path.se
