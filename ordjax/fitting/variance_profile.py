"""The profile likelihood of a random effect's standard deviation, or of a correlation.

Once a and b are made the last two effects, b's standard deviation is L_bb, and their correlation is
r where L_ab sqrt(1 - r^2) = L_aa r. Both are linear in L, so a stiff spring holds them in a refit.
"""

from functools import cached_property
from typing import Any

import numpy as np
import scipy

from ordjax.core.effects import Effects
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import NOT_CONVERGED, Batch, Quadratic

_STIFFNESS = 300
"""Of the spring, as a multiple of about the most information that the rows could hold."""
_LARGEST = 30
"""A standard deviation that moves the predictor by more is as good as infinite."""


def with_covariance(effects: Effects, point: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """The same parameters, but for the L of a covariance of the effects."""
    sd, a, b = np.sqrt(np.diag(covariance)), list(effects.effect), list(effects.normal)
    values = point.copy()
    correlations = covariance[a, b] / (sd[a] * sd[b]).clip(1e-300)
    values[list(effects.params)] = np.where(effects.is_sd, sd[a], correlations)
    return effects.from_reported(values)


class VarianceProfile:
    """Of the parameter at one position. It keeps its refits, each of which starts later ones."""

    def __init__(self, fit: Fitted, position: int) -> None:
        fit.require_maximum("A profile likelihood")
        own = fit.likelihood.effects
        assert own is not None
        entry = own.params.index(position)
        wanted = list(dict.fromkeys([own.effect[entry], own.normal[entry]]))
        pattern: Any = own.root(np.ones(len(fit.kept)))
        block = np.flatnonzero((pattern @ pattern.T)[wanted[0]])
        order = np.arange(own.size)
        order[block] = np.append(np.setdiff1d(block, wanted), wanted)
        self._fit, self._is_sd = fit, len(wanted) == 1
        self._last: list[int] = block[-len(wanted) :].tolist()
        self._reorder(order)
        self.estimate = float(np.nan_to_num(fit.values[position]))
        self._step = fit.errors[position]
        self._points, self._deviances = {self.estimate: self._start}, {self.estimate: 0.0}
        column = fit.design.x[own.columns[entry]]
        self._unit = 1 / np.sqrt(np.average(column**2, weights=fit.design.frequencies()))
        # Where a slope's origin is far away, large correlated effects cancel in the predictor.
        others = (fit.design.x[own.columns[own.effect.index(a)]] for a in block if len(block) > 1)
        self._unit *= max((np.hypot(1, w.mean() / w.std()) for w in others if np.ptp(w)), default=1)

    def limits(self, down: float, up: float) -> tuple[float, float]:
        """Where the signed root deviance has these values, or else the ends of the range."""
        if self._is_sd:
            return self._limit(-down, 0), self._limit(up, _LARGEST * self._unit)
        return (-1, 1) if self._ceiling <= up**2 else (self._limit(-down, -1), self._limit(up, 1))

    def deviance(self, value: float) -> float:
        """NaN if the refit reaches no maximum."""
        if value not in self._deviances:
            at_zero = self._is_sd and value == 0
            self._deviances[value] = self._without(self._last[0]) if at_zero else self._at(value)
        return self._deviances[value]

    def _limit(self, z: float, end: float) -> float:
        """Step towards an end until the limit is passed, and then close in on it."""

        def excess(value: float) -> float:
            return float(np.sqrt(self.deviance(value)) - z)

        step = np.fmin(1.1 * z * self._step, 0.5 * self._unit if self._is_sd else 0.5)
        inside = outside = self.estimate
        if not z:
            return self.estimate
        while excess(outside) < 0:
            if outside == end:
                return np.inf if self._is_sd and end else end
            inside, outside = outside, outside + np.copysign(step, end - outside)
            outside, step = outside if abs(end - inside) > step else end, 2 * step
        try:
            return scipy.optimize.brentq(excess, inside, outside, xtol=1e-3 * abs(outside - inside))
        except ValueError:  # A refit failed.
            return np.nan

    def _reorder(self, order: np.ndarray) -> None:
        """Make the same model with effect order[a] in the place of effect a."""
        fit, (family, width, _, reads, entries) = self._fit, self._fit.layout.structure
        like = {entry.effect: entry for entry in entries}
        moved = (like[order[e.effect]]._replace(effect=e.effect, normal=e.normal) for e in entries)
        likelihood, columns = family.bind(width, sorted(moved, key=lambda entry: entry.part))
        assert likelihood.effects is not None and fit.likelihood.effects is not None
        self._effects, self._job = likelihood.effects, fit.job(1, likelihood)
        design, fixed = fit.distinct, ~likelihood.having("effect")
        x = [design.x[reads.index(column)] for column in columns]
        self._batch = Batch.single(x, design.y, design.weights)
        point, self._dropped = np.zeros(len(fixed)), np.zeros(len(fixed), bool)
        was_fixed = ~fit.likelihood.having("effect")
        point[fixed], self._dropped[fixed] = fit.point[was_fixed], ~fit.kept[was_fixed]
        root = fit.likelihood.effects.root(fit.point)[order]
        self._start = with_covariance(self._effects, point, root @ root.T)

    def _entry(self, effect: int, normal: int) -> int:
        pairs = list(zip(self._effects.effect, self._effects.normal, strict=True))
        return self._effects.params[pairs.index((effect, normal))]

    def _at(self, value: float) -> float:
        start = self._points[min(self._points, key=lambda known: abs(known - value))].copy()
        normal, a, b = np.zeros(len(start)), self._last[0], self._last[-1]
        if self._is_sd:
            own = self._entry(a, a)
            if start[
                own
            ]:  # The whole column of L moves, as its entries may cancel in the predictor.
                column = np.array(self._effects.params)[np.equal(self._effects.normal, a)]
                start[column] *= value / start[own]
            normal[own], start[own], target = 1, value, value
        else:
            pair, target = [self._entry(a, b), self._entry(a, a)], 0
            along = np.array([value, np.sqrt(1 - value**2)])
            normal[pair], start[pair] = [along[1], -along[0]], np.hypot(*start[pair]) * along
        stiffness = _STIFFNESS * self._fit.nobs / self._unit**2
        spring = Quadratic(
            stiffness * np.outer(normal, normal)[None], stiffness * target * normal[None]
        )
        deviance, point = self._refit(self._dropped, start, spring)
        # Twice the spring's pull times its stretch takes the deviance on to the value itself.
        deviance += 2 * stiffness * (normal @ point - target) ** 2
        root = self._effects.root(point)
        if self._is_sd or value * (root @ root.T)[a, b] >= 0:
            if np.isfinite(deviance):
                self._points[value] = with_covariance(self._effects, point, root @ root.T)
            return deviance if self._is_sd else np.fmin(deviance, self._ceiling)
        return self._ceiling  # A standard deviation went through zero, and changed the sign.

    @cached_property
    def _ceiling(self) -> float:
        """Any correlation is possible if either of its effects is absent."""
        return min(map(self._without, self._last))

    def _without(self, effect: int) -> float:
        absent, effects = self._dropped.copy(), self._effects
        absent[list(effects.params)] = np.equal([effects.effect, effects.normal], effect).any(0)
        return self._refit(absent, None, None)[0]

    def _refit(
        self, fixed: np.ndarray, start: np.ndarray | None, spring: Quadratic | None
    ) -> tuple[float, np.ndarray]:
        guess = None if start is None else start[None]
        end = self._job.solve(
            self._batch, start=guess, fixed=fixed[None], penalty=spring, local=start is not None
        )
        deviance = max(2 * (self._fit.loglik - end.loglik[0]), 0)
        return deviance if end.status[0] < NOT_CONVERGED else np.nan, end.point[0]
