"""The law of a candidate's score, where that is too far from normal for the chi-square."""

from functools import cached_property
from typing import Any

import numpy as np

from ordjax.fitting.added_columns import AddedColumns, Moments, inner
from ordjax.fitting.carriers import Carriers
from ordjax.fitting.fitted import Fitted
from ordjax.refits.saddlepoint import Sums, log_chi_square_tails

_NUMBERS = 1_000_000
"""About the most in one array of carriers by cells by parameters or directions."""


class ScoreTails:
    """For independent rows. A sampling weight multiplies a row, and a count repeats it."""

    def __init__(self, added: AddedColumns, fit: Fitted) -> None:
        self._added, ones = added, np.ones_like(added.weights)
        pair: list[np.ndarray] = [added.weights, ones]
        self._sizes, self._repeats = pair if fit.sampling.weighted else pair[::-1]
        # A candidate may be constant within the groups of random effects, which then count as one.
        groups = [labels.used().sum() for labels in fit.design.groups.values()]
        self._count = max(groups, default=self._repeats.sum())

    def are_far_from_normal(self, centred: np.ndarray, statistic: np.ndarray) -> np.ndarray:
        """By Edgeworth's series, would skewness and kurtosis move the p-value by over 2%?

        The candidates are (count, rows), less their means.
        """
        (second, third, fourth), squares = self._powers, centred * centred
        spread = squares @ second
        skewness = (squares * centred) @ third / spread**1.5
        return self._moves(skewness**2, (squares * squares) @ fourth / spread**2, statistic)

    def may_be_far_from_normal(self, moments: Moments, statistic: np.ndarray) -> np.ndarray:
        """The same at the greatest skewness and kurtosis that a candidate's reach allows."""
        least_spread = moments.variance[:, 0, 0] / self._greatest_curvature
        bound = (moments.reach * self._sizes.max()) ** 2 / least_spread
        return ~(bound > 0) | self._moves(bound, bound, statistic)

    def _moves(self, squared_skewness: Any, kurtosis: Any, statistic: np.ndarray) -> np.ndarray:
        """From a candidate's own moments."""
        (skew, excess), statistic = self._shape, np.minimum(statistic, 30)
        error = kurtosis * (excess + 1) * statistic**2 / 24
        return (error + squared_skewness * skew**2 * statistic**3 / 72) / self._count > 0.02

    def log_p(self, carriers: Carriers, scores: np.ndarray) -> np.ndarray:
        """Rows at a candidate's usual value add little each, and count as normal."""
        _, new, old = self._added.law
        numbers = carriers.sums(np.ones(len(carriers.rows))) * new.shape[2] * max(len(old), 16)
        groups, log_p = numbers.cumsum() // _NUMBERS, np.empty(len(scores))
        for chosen in (groups == group for group in np.unique(groups)):
            log_p[chosen] = log_chi_square_tails(self._sums(carriers.take(chosen)), scores[chosen])
        return log_p

    def _sums(self, carriers: Carriers) -> Sums:
        """A row adds its score in the candidate, less the regression of that on the fit's own."""
        rows, (probabilities, new, old) = carriers.rows, self._added.law
        probabilities, new, old = probabilities[rows], new[:, rows], old[:, rows]
        new = new * carriers.values[:, None]
        mass = probabilities * self._added.weights[rows, None]
        slopes = carriers.sums(np.einsum("aic,pic->api", new * mass, old))
        explained = np.einsum("iap,pic->aic", slopes[carriers.owner], old)
        scores, explained = ((a * self._sizes[rows, None]).mT.copy() for a in (new, explained))
        every_row = slopes @ self._old_variance @ slopes.mT
        sums = Sums(carriers, explained, probabilities.T.copy(), self._repeats[rows], 0 * every_row)
        return sums._replace(scores=scores - explained, rest=every_row - sums.variance())

    @cached_property
    def _old_variance(self) -> np.ndarray:
        probabilities, _, old = self._added.law
        return inner(old * (probabilities * (self._sizes * self._added.weights)[:, None]), old)

    @cached_property
    def _powers(self) -> list[np.ndarray]:
        """The rows' weights in a candidate's second, third and fourth moment."""
        return [self._repeats / self._repeats.sum() * self._sizes**k for k in (2, 3, 4)]

    @cached_property
    def _greatest_curvature(self) -> float:
        """Of a row, per unit of its weight in a candidate's second moment."""
        return float((self._added.row_information[0] / self._powers[0]).max())

    @cached_property
    def _shape(self) -> tuple[float, float]:
        """The size of the residuals' skewness and of their excess kurtosis."""
        residuals, shares = self._added.residuals, self._added.weights / self._added.weights.sum()
        r = residuals / np.sqrt(residuals**2 @ shares)[:, None]
        return abs(r**2 * r @ shares).max(), abs((r**2) ** 2 @ shares - 3).max()
