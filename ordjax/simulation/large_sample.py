"""The large-sample power of a test, in an analysis model that need not be the true one.

The estimate b of the tested parameters is then normal about the value that best fits the truth,
with a sandwich covariance. The test divides it by the model's own covariance V all the same.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from ordjax.design.frames import Frame
from ordjax.design.layout import Layout
from ordjax.errors import ModelError
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.settings import Settings
from ordjax.fitting.single import fit_design
from ordjax.models import Model
from ordjax.simulation.margins import Null
from ordjax.simulation.randomisation import Randomisation
from ordjax.simulation.samplers import as_batch, design_for, expected_table
from ordjax.simulation.scenario import Scenario
from ordjax.simulation.sizes import smallest_size

_TABLE_ROWS, _MOST_SAMPLES = 400_000, 2000
"""Of the expected table of covariates that are drawn, and the samples that it may take."""
_LONGEST_BLOCK = 250
"""How many sizes a function that needs whole blocks is tried at."""
_ERROR, _WORST_ERROR, _MOST_SUBJECTS = 0.02, 0.05, 20_000_000
"""The Monte Carlo error in sqrt(n) V^-1/2 b that is sought, and the one that is refused; and the
most covariates drawn to reach the first. The error in the power is at most 0.4 times as large.
"""


def noncentrality(power: float, alpha: float, df: int, side: int) -> float:
    """The one that gives a test that power."""
    if side:
        return float((scipy.special.ndtri(power) - scipy.special.ndtri(alpha)) ** 2)
    return float(scipy.special.chndtrinc(scipy.special.chdtri(df, alpha), df, 1 - power))


class Limit(NamedTuple):
    """The statistic of n subjects is |sqrt(n) effect + z|^2, for normal z with this variance."""

    effect: np.ndarray
    variance: np.ndarray
    side: int
    """As in `Null`."""
    df_residual: Callable[[float], float] | None = None
    """From n, for a true model's effect between groups, whose test is then in effect t or F."""

    def power(self, n: float, alpha: float) -> float:
        if self.df_residual is not None:
            count, df, shift = len(self.effect), self.df_residual(n), np.sqrt(n) * self.effect
            if self.side:
                limit = scipy.special.stdtrit(df, alpha)
                return float(scipy.special.nctdtr(df, -self.side * shift.item(), limit))
            limit = scipy.special.fdtri(count, df, 1 - alpha)
            return float(1 - scipy.special.ncfdtr(count, df, shift @ shift, limit))
        if self.side:
            excess = self.side * np.sqrt(n) * self.effect.item() + scipy.special.ndtri(alpha)
            return float(scipy.special.ndtr(excess / np.sqrt(self.variance.item())))
        df, (variances, axes) = len(self.effect), np.linalg.eigh(self.variance)
        critical, mean = scipy.special.chdtri(df, alpha), np.sqrt(n) * self.effect @ axes
        if np.ptp(variances) < 1e-3:
            scale = variances.mean()
            return float(1 - scipy.special.chndtr(critical / scale, df, mean @ mean / scale))
        # A weighted sum of noncentral chi-squares has no closed form. This is within 0.002 of it.
        z = np.random.default_rng(0).standard_normal((250_000, df)) * np.sqrt(variances.clip(0))
        return float((((mean + z) ** 2).sum(1) > critical).mean())

    def sample_size(self, power: float, alpha: float) -> float:
        if (noncentrality := self.effect @ self.effect) < 1e-12 or self.side * self.effect[0] < 0:
            raise ModelError(
                "The scenario gives that term no effect in the test's alternative, so no sample "
                "size reaches that power. Check its odds ratio against margin= and alternative=."
            )
        if self.power(0, alpha) >= power:
            return 1.0
        most = (100 + 10 * np.trace(self.variance) + 10 * len(self.effect)) / noncentrality
        while self.power(most, alpha) < power:
            most *= 2
        return float(
            scipy.optimize.brentq(lambda n: self.power(n, alpha) - power, 0, most, xtol=1e-3)
        )


class LargeSample:
    """From the `ExpectedFit` of a scenario at each size that needs its own."""

    def __init__(self, scenario: Scenario, fit_of: Callable[[Scenario], ExpectedFit]) -> None:
        self._scenario = scenario
        self._fit_at = lru_cache(4)(lambda n: fit_of(scenario.resized(n)))

    def powers(self, sizes: Sequence[int], alpha: float) -> list[float]:
        """One fit serves all sizes, if the least, the middle and the greatest agree per subject."""
        *others, large = (self._fit(sorted(sizes)[i]) for i in (0, len(sizes) // 2, -1))
        if not np.allclose([each.noncentrality for each in others], large.noncentrality, 0.02, 0):
            return [self._fit(n).near(n).power(n, alpha) for n in sizes]
        limit = large.near(max(sizes))
        return [limit.power(n, alpha) for n in sizes]

    def sample_size(self, power: float, alpha: float) -> float:
        def needed(n: int) -> float:
            return self._fit(n).given_covariates.sample_size(power, alpha)

        n, exact = needed(self._scenario.n), self._fit(self._scenario.n).is_alike_in_all_samples
        if _is_drawn(self._scenario):  # A wrong model's fit has the chance of one draw of rows.
            n = smallest_size(self._scenario, needed, 0.01 if exact else 0.1, _MOST_SUBJECTS)
        return n if exact else self._fit(math.ceil(n)).near(n).sample_size(power, alpha)

    def _fit(self, n: int) -> ExpectedFit:
        return self._fit_at(n if _is_drawn(self._scenario) else self._scenario.n)


def _is_drawn(scenario: Scenario) -> bool:
    """A randomised pilot's table is its whole population already."""
    return not isinstance(scenario.generator, Randomisation | None)


def _population(scenario: Scenario) -> pd.DataFrame:
    """Many subjects from samples of the scenario's size, on which a function's design may depend.

    A function that needs whole blocks gets the next size at which it works.
    """
    subjects = max(10_000, _TABLE_ROWS // scenario.truth.likelihood.cells)
    rng, n = np.random.default_rng(0), scenario.n
    if n > _MOST_SUBJECTS:
        raise ModelError(f"{n:,} subjects are too many to draw. Give the covariates as a frame.")
    for size in range(n, n + _LONGEST_BLOCK):
        with suppress(ValueError):
            scenario.resized(size).draw_covariates(rng)
            scenario = scenario.resized(size)
            break
    rows = scenario.draw_covariates(*[rng] * int(np.clip(subjects // n, 1, _MOST_SAMPLES)))
    return rows.sample(subjects, random_state=rng) if n > subjects else rows


class ExpectedFit:
    """The fit to a scenario's expected table. `select` gives a layout's tested parameters."""

    def __init__(
        self,
        scenario: Scenario,
        model: Model,
        select: Callable[[Layout], np.ndarray],
        test: str,
        null: Null,
    ) -> None:
        self._scenario, covariates, shares = scenario, scenario.covariates, scenario.shares
        if _is_drawn(scenario):
            covariates = _population(scenario)
            shares = np.full(len(covariates), 1 / len(covariates))
        frame, probabilities = expected_table(scenario, covariates)
        origins = None if _is_drawn(scenario) else np.indices(probabilities.shape)[0].ravel()
        expected = (probabilities * shares[:, None]).ravel()
        design = design_for(scenario, model, frame, expected, origins=origins)
        self._fit = fit = fit_design(Fitted, design, Settings())
        tested = select(design.layout) & fit.kept
        if fit.status not in ("converged", "boundary") or not tested.any():
            raise ModelError(f"The design cannot estimate that term. {' '.join(fit.notes)}")
        weights = np.eye(tested.sum())
        factor = fit.cov_factor(fit.combination(weights, np.flatnonzero(tested)))
        whitening = np.linalg.inv(np.linalg.cholesky(factor @ factor.T))
        self._effect = fit.combination(whitening, np.flatnonzero(tested))
        self._distance = self._effect.value - null.value * whitening.sum(1)
        self._stretch, self._side, wald = 1.0, null.side, self._distance @ self._distance
        if test == "lr" and wald > 1e-9:
            ratio = null.likelihood_ratio(fit.layout, fit.job(), fit.batch(), fit.maximum, tested)
            self._stretch = np.sqrt(ratio.statistic[0] / wald)
        influence = np.nan_to_num(design.among_all(fit.influence_on(self._effect)))
        influence = influence.reshape(*probabilities.shape, -1)
        means = np.einsum("rc,rck->rk", probabilities, influence)
        self._between = means.T * shares @ means
        total = np.einsum("rc,rck,rcl->kl", probabilities * shares[:, None], influence, influence)
        self._within = total - self._between

    @property
    def noncentrality(self) -> float:
        """Per subject."""
        return float(self._distance @ self._distance)

    @property
    def is_alike_in_all_samples(self) -> bool:
        """Is the value that fits best the same, whichever covariates a sample has?"""
        return self._scenario.generator is None or np.linalg.eigvalsh(self._between)[-1] < 1e-8

    @cached_property
    def given_covariates(self) -> Limit:
        """If every sample had the table's covariates."""
        return Limit(self._stretch * self._distance, self._within, self._side)

    def near(self, n: float) -> Limit:
        """For samples of about n subjects.

        If the model is wrong, the value that fits best depends on a sample's covariates, as it does
        on a chance imbalance of an omitted one. Its mean and spread come from many draws of them.
        """
        if self.is_alike_in_all_samples:
            return self.given_covariates
        spread = np.linalg.eigvalsh(self._between)[-1]
        if n * spread / _MOST_SUBJECTS > _WORST_ERROR**2:
            raise ModelError(
                f"With covariates that are drawn and an analysis model that is not the true one, "
                f"the power of {n:,.0f} subjects is out of reach. Give the covariates as a frame."
            )
        size = int(np.clip(n, 1, 2000))
        count = max(500, min(n * spread / _ERROR**2, _MOST_SUBJECTS) / size)
        step = max(1, _TABLE_ROWS // self._scenario.truth.likelihood.cells // size)
        shifts = np.vstack(
            [self._shifts(size, first, step) for first in range(0, int(count), step)]
        )
        effect = self._stretch * (self._distance + shifts.mean(0))
        return Limit(effect, self._within + size * np.atleast_2d(np.cov(shifts.T)), self._side)

    def _shifts(self, size: int, first: int, count: int) -> np.ndarray:
        """How far each of some draws of covariates moves the effect, to first order."""
        scenario, rng = self._scenario.resized(size), np.random.default_rng([1, first])
        frame, probabilities = expected_table(scenario, scenario.draw_covariates(*[rng] * count))
        influence = self._fit.influence_on(self._effect, as_batch(self._fit.layout, Frame(frame)))
        probabilities = probabilities.reshape(-1, 1)
        weighted = np.where(probabilities > 0, influence, 0) * probabilities
        return weighted.reshape(count, -1, influence.shape[1]).sum(1) / size
