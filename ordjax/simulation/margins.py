"""The null hypothesis of a planned test: its margin, and the side on which it is rejected."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import scipy

from ordjax.core.coordinates import max_abs_x
from ordjax.design.layout import Layout
from ordjax.errors import ModelError, choose
from ordjax.fitting.fitted import Maximum
from ordjax.fitting.jobs import Batch, Job, Quadratic, Replicates, Solution
from ordjax.inference.hypotheses import ChiSquare, likelihood_ratio, restricted_test, wald_of_each

_SIDES = {"two-sided": 0, "greater": 1, "less": -1}
_STRENGTH = 1e6
"""The penalty that holds a coefficient at the margin, over a bound on its information."""


class Intervals(NamedTuple):
    """Each is (replicates, quantities), and NaN where there is none."""

    lower: np.ndarray
    upper: np.ndarray
    rejected: np.ndarray
    """One if the test rejects, and else zero."""


def checked_alpha(alpha: float) -> float:
    if not (isinstance(alpha, Real) and 0 < alpha < 1):
        raise ModelError(f"alpha must lie between 0 and 1, as 0.05 does, and not be {alpha!r}.")
    return alpha


class Null(NamedTuple):
    value: float = 0.0
    """Of the tested coefficient."""
    side: int = 0
    """The sign of the departures that count against it, or zero for both."""

    @classmethod
    def of(cls, margin: float, alternative: str) -> Null:
        choose("alternative", alternative, _SIDES)
        if not (isinstance(margin, Real) and 0 < float(margin) < np.inf):
            raise ModelError(f"margin must be an odds ratio, such as 0.8, and not {margin!r}.")
        return cls(float(np.log(margin)), _SIDES[alternative])

    def check(self, tested: np.ndarray) -> None:
        if self != Null() and tested.sum() != 1:
            raise ModelError(
                f"A margin or a one-sided test is for one coefficient, and that term has "
                f'{tested.sum()}. Name one, as in term="y:x" or term="x[trend]", or analyse with a '
                "proportional odds model=."
            )

    def p(self, two_sided: np.ndarray, estimate: np.ndarray) -> np.ndarray:
        """From the two-sided p-value."""
        if not self.side:
            return two_sided
        return np.where(self.side * (estimate - self.value) > 0, two_sided / 2, 1 - two_sided / 2)

    def rejects(self, statistics: np.ndarray, df: Any, alpha: float) -> np.ndarray:
        """For estimates less their null values, over their errors."""
        limit = -scipy.special.stdtrit(df, alpha if self.side else alpha / 2)
        beyond = (self.side * statistics if self.side else abs(statistics)) > limit
        return np.where(np.isnan(statistics), np.nan, beyond)

    def wald(self, fits: Solution, tested: np.ndarray) -> ChiSquare:
        return wald_of_each(fits._replace(params=fits.params - self.value), tested)

    def likelihood_ratio(
        self,
        layout: Layout,
        job: Job,
        batch: Batch | Replicates,
        full: Maximum | Solution,
        tested: np.ndarray,
    ) -> ChiSquare:
        # Random effects are slow to find from nothing.
        start = full.point if job.likelihood.effects and isinstance(full, Solution) else None
        if not self.value:
            return restricted_test(job, batch, full, tested, start=start)[0]
        dropped = np.atleast_2d(full.dropped)
        first = batch.dataset(0)
        weight = first.weight(job.likelihood.levels)[0]
        largest = max_abs_x(job.likelihood, np.array([abs(column).max() for column in first.x]))
        strength = (_STRENGTH * weight * largest**2 * tested)[layout.folded :]
        penalty = Quadratic(np.diag(strength)[None], self.value * strength[None])
        held = job.solve(batch, start=start, fixed=dropped, penalty=penalty)
        return ChiSquare(likelihood_ratio(full, held), (tested & ~dropped).sum(1))
