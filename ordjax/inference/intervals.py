"""Confidence intervals for the parameters."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import NOT_CONVERGED, Quadratic
from ordjax.fitting.variance_profile import VarianceProfile
from ordjax.inference.contrasts import one_parameter, spelt_out
from ordjax.inference.ranges import criticals, wald_limits

_STIFFNESS = 30
"""Of the spring that holds a parameter away from its estimate, in units of 1 / se^2."""


@checks_keywords
def confint(
    fit: Fitted, level: float = 0.95, method: str = "wald", parameters: Sequence[str] | None = None
) -> pd.DataFrame:
    """Wald or profile-likelihood intervals, for all parameters or those named.

    A profile limit is infinite if the likelihood never falls far enough on that side. An infinite
    estimate and the intercepts of an outcome with 32 levels or more are not profiled, and are NaN.

    Wald intervals of standard deviations and correlations are taken on the log and the atanh
    scale, and are NaN on the boundary. Profile intervals may end on it.
    """
    choose("method", method, ["wald", "profile"])
    positions = _positions(fit, parameters)
    limits = wald_limits(fit, level)[positions]
    if method == "profile":
        random, ends = fit.likelihood.having("effect")[positions], criticals(fit, level, "lr")
        able = np.isfinite(limits).all(1) & (positions >= fit.layout.intercepts_hidden) & ~random
        limits[~able] = np.nan
        for i in np.flatnonzero(random & ~fit.infinite[positions]):
            limits[i] = VarianceProfile(fit, positions[i]).limits(*ends[positions[i]])
        if able.any():
            targets = ends[positions[able]].ravel()
            limits[able] = _reach(fit, positions[able].repeat(2), targets).reshape(-1, 2)
    index = fit.index if parameters is None else fit.index[np.cumsum(fit.kept)[positions] - 1]
    return pd.DataFrame(limits, index, ["lower", "upper"])


@checks_keywords
def profile(fit: Fitted, parameter: str, level: float = 0.99, points: int = 21) -> pd.DataFrame:
    """The profile of one parameter out to about the limits of `level`: its values and deviances."""
    position = fit.position(one_parameter(fit, parameter))
    ends = 1.1 * criticals(fit, level, "lr")[position]
    if fit.likelihood.having("effect")[position] and not fit.infinite[position]:
        curve = VarianceProfile(fit, position)
        values = np.linspace(*curve.limits(*ends), points)
        if np.isfinite(values).all():
            return pd.DataFrame({"value": values, "deviance": list(map(curve.deviance, values))})
        raise ModelError(f"The profile of {parameter!r} has no end. Try a lower level.")
    if position < fit.layout.intercepts_hidden or np.isnan(fit.errors[position]):
        raise ModelError(
            f"{parameter!r} cannot be profiled: it has no finite estimate, or is one of many "
            "intercepts."
        )
    path = _Path(fit, np.full(points, position))
    wanted = np.linspace(ends[0], ends[1], points)
    distance, signed_root, _ = path.visit(np.arange(points), wanted, wanted)
    return pd.DataFrame({"value": path.estimate + distance * path.se, "deviance": signed_root**2})


def _positions(fit: Fitted, parameters: Sequence[str] | None) -> np.ndarray:
    if parameters is None:
        return np.flatnonzero(fit.kept)
    names = [parameters] if isinstance(parameters, str) else parameters
    return np.array([fit.position(each) for name in names for each in spelt_out(fit, name)], int)


class _Path:
    """Points on profiles, as one batch.

    The maximum under a spring on one parameter lies on that parameter's profile, and the spring's
    pull is the profile's slope. Distances are in standard errors from the estimate.
    """

    def __init__(self, fit: Fitted, positions: np.ndarray) -> None:
        fit.require_maximum("A profile likelihood")
        self.fit, self.positions, self.job = fit, positions, fit.job(len(positions))
        self.estimate, self.se = fit.values[positions], fit.errors[positions]
        self.direction = fit.regression_on(positions) / self.se[:, None]
        self.start, self.at = np.tile(fit.point, (len(positions), 1)), np.zeros(len(positions))

    def visit(
        self, points: np.ndarray, distance: np.ndarray, slope: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Aim at a distance where about that slope is expected.

        Returns the distance, the signed root deviance and the slope found.
        """
        fit, count, folded = self.fit, np.arange(len(points)), self.fit.layout.folded
        held, estimate, se = self.positions[points], self.estimate[points], self.se[points]
        anchor, rest = distance + slope / _STIFFNESS, fit.likelihood.size - folded
        spring = Quadratic(np.zeros((len(points), rest, rest)), np.zeros((len(points), rest)))
        spring.matrix[count, held - folded, held - folded] = _STIFFNESS / se**2
        spring.linear_term[count, held - folded] = _STIFFNESS / se**2 * (estimate + anchor * se)
        guess = self.start[points] + self.direction[points] * (distance - self.at[points])[:, None]
        refits = self.job.solve(
            fit.batch(len(points)), start=guess, fixed=~fit.kept[None], penalty=spring, local=True
        )
        reached = (refits.params[count, held] - estimate) / se
        reached[refits.status == NOT_CONVERGED] = np.nan
        self.start[points], self.at[points] = refits.point, reached
        signed_root = np.sign(reached) * np.sqrt(np.maximum(2 * (fit.loglik - refits.loglik), 0))
        return reached, signed_root, _STIFFNESS * (anchor - reached)


def _reach(fit: Fitted, positions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The values at which the signed root deviances equal the targets, by Newton's method."""
    path, points = _Path(fit, positions), np.arange(len(positions))
    distance, slope = targets.copy(), targets.copy()
    for _ in range(40):
        reached, signed_root, pull = path.visit(points, distance[points], slope[points])
        with np.errstate(all="ignore"):
            ratio = 1 + (targets[points] - signed_root) * signed_root / pull / reached
            distance[points] = reached * np.clip(np.where(pull * reached > 0, ratio, 3), 0.3, 3)
            # The deviance grows as a power of the distance: the second, or from a kink the first.
            power = np.clip(2 * pull * reached / signed_root**2, 1, 2)
            growth = abs(targets[points] / signed_root) ** (2 - 2 / power)
            slope[points] = np.where(abs(signed_root) > 0.5, pull * growth, 0)
        endless = abs(distance[points]) > 1e4
        distance[points[endless]] *= np.inf
        points = points[(abs(targets[points] - signed_root) > 2e-3) & ~endless]
        if not len(points):
            break
    distance[points] = np.nan
    return path.estimate + distance * path.se
