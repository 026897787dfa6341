"""Small-sample references for what is estimated from the differences between groups.

Take a balanced normal model with G groups, and p coefficients that vary only between them. The
exact test of q of those is F on q and v = G - p degrees of freedom, and the groups' maximum
likelihood variance is the true one times chi-square(v) / G. With w = q F / v, the Wald statistic is
G w, the likelihood ratio G log(1 + w), and the score statistic G w / (1 - w). A model with random
effects takes its references from that one. They tend to the usual ones as G grows.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy

from ordjax.core.likelihood import Likelihood
from ordjax.errors import warn
from ordjax.fitting.estimability import independent, triangular
from ordjax.fitting.hierarchy import lies_within

_STATISTICS: dict[str, Callable[[float], float]] = {
    "wald": lambda w: w,
    "lr": np.log1p,
    "score": lambda w: w / (1 - w) if w < 1 else np.nan,
}
"""Each statistic over G. Past w = 1, the observed information at the null is not positive."""


class Between(NamedTuple):
    """G and v for each parameter. They are infinite for one that is estimated within groups."""

    groups: np.ndarray
    df: np.ndarray

    @classmethod
    def none(cls, size: int) -> Between:
        return cls(*np.full((2, size), np.inf))

    @classmethod
    def of(
        cls, likelihood: Likelihood, x: Sequence[np.ndarray], weights: Any, robust: bool = False
    ) -> Between:
        """A parameter belongs to the factor of fewest groups whose effects could absorb it.

        Robust errors do not use the groups' variance, and have references of their own.
        """
        between, effects = cls.none(likelihood.size), likelihood.effects
        if effects is None or robust:
            return between
        weights = np.ones(len(x[0])) if weights is None else weights
        codes = [np.unique(x[row], return_inverse=True)[1] for row in effects.groups]
        counts: dict[int, np.ndarray] = {}
        for factor in sorted(range(len(codes)), key=lambda factor: codes[factor].max()):
            own = np.equal(effects.factors, factor)[list(effects.effect)]
            mask, coefficients = _absorbed(likelihood, own, x, codes[factor], weights)
            mask[np.array(effects.params)[own]] = True
            # A nested factor has only what the factor around it leaves.
            outer = [each for f, each in counts.items() if lies_within(codes[factor], codes[f])]
            counts[factor] = np.array([codes[factor].max() + 1, coefficients])
            groups, lost = counts[factor] - (outer[-1] if outer else 0)
            mask &= np.isinf(between.groups)
            between.groups[mask], between.df[mask] = groups, max(groups - lost, 1)
        return between

    def df_of(self, shares: np.ndarray, test: str = "wald", count: int = 1) -> Any:
        """The df of the t or F whose 5% point is that of a test of `count` quantities.

        `shares` (..., parameters) are proportional to each parameter's part in their variance.
        """
        total = np.where(shares > 0, shares * self._inverse_df(test, count), 0).sum(-1)
        if test == "score" and np.isnan(total).any():
            warn('With so few groups, a score test between them has no p-value. Use test="lr".')
        with np.errstate(all="ignore"):
            return np.where(total == 0, np.inf, shares.sum(-1) / total)[()]

    def shares(self, gradients: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """For `df_of`: the variance that each parameter alone would give, of covariance F F'.

        Those within groups get no more than a regression on them explains, which unlike their own
        variances does not depend on the origin of a column in an interaction.
        """
        within, factor = np.isinf(self.df), np.nan_to_num(factor)
        shares, loadings = gradients**2 * (factor**2).sum(1), gradients @ factor
        axes = scipy.linalg.orth(factor[within].T)
        with np.errstate(all="ignore"):
            own = shares[:, within].sum(1) / shares.sum(1)
            explained = ((loadings @ axes) ** 2).sum(1) / (loadings**2).sum(1)
            odds_ratio = explained / own * (1 - own) / (1 - explained)
            shares[:, within] *= np.where((explained < own) & (own < 1), odds_ratio, 1)[:, None]
        return np.nan_to_num(shares)

    def df_of_test(self, tested: np.ndarray, test: str = "wald") -> float:
        """Of the test that some parameters are zero."""
        return float(self.df_of(tested * 1.0, test, int(tested.sum())))

    def parameter_df(self, test: str = "wald") -> np.ndarray:
        with np.errstate(divide="ignore"):
            return 1 / self._inverse_df(test, 1)

    def variance_criticals(self, position: int, level: float, test: str = "wald") -> np.ndarray:
        """How far a deviation's interval reaches down and up: in standard errors of its logarithm,
        or in the signed root of the deviance.
        """
        groups, tails = self.groups[position], np.array([1 - level, 1 + level]) / 2
        if np.isinf(groups):
            return scipy.special.ndtri(tails)
        ratio = scipy.special.chdtri(self.df[position], tails) / groups
        if test == "wald":
            distances = -np.sqrt(groups / 2) * np.log(ratio)
        else:
            distances = np.sign(1 - ratio) * np.sqrt(groups * (ratio - 1 - np.log(ratio)))
        return distances.clip([-np.inf, 0], [0, np.inf])

    def _inverse_df(self, test: str, count: int) -> np.ndarray:
        inverse = np.zeros(len(self.df))
        for i in np.flatnonzero(np.isfinite(self.df)) if count else ():
            inverse[i] = _matched(self.groups[i], self.df[i], test, count)
        return inverse


@lru_cache(1024)
def _matched(groups: float, df: float, test: str, count: int) -> float:
    """The reciprocal of the df, which is zero if chi-square's own 5% point is high enough."""
    point = groups * _STATISTICS[test](count * scipy.special.fdtri(count, df, 0.95) / df)

    def excess(inverse: float) -> float:
        return float(scipy.special.fdtrc(count, 1 / inverse, point / count) - 0.05)

    if np.isnan(point):
        return np.nan
    return 0.0 if excess(1e-8) >= 0 else scipy.optimize.brentq(excess, 1e-8, 100)


def _absorbed(
    likelihood: Likelihood,
    entries: np.ndarray,
    x: Sequence[np.ndarray],
    codes: np.ndarray,
    weights: np.ndarray,
) -> tuple[np.ndarray, float]:
    """The parameters that one factor's `entries` of L could absorb, and their columns per effect.

    Each column has a part within groups, about each group's own regression, and a part between
    them, in which each group counts as one row.
    """
    effects, mask, count = likelihood.effects, np.zeros(likelihood.size, bool), 0
    assert effects is not None
    sizes, variances = np.bincount(codes, weights).clip(1e-300), entries & effects.is_sd

    def residual(column: np.ndarray, basis: list[np.ndarray]) -> np.ndarray:
        for unit in basis:
            column = column - unit * np.bincount(codes, weights * unit * column)[codes]
        return column

    for part, margin in enumerate(likelihood.margins):
        basis: list[np.ndarray] = []
        for row in np.array(effects.columns)[variances & np.equal(effects.parts, part)]:
            rest = residual(column := np.asarray(x[row], float), basis)
            squares, whole = (np.bincount(codes, weights * each**2) for each in (rest, column))
            basis.append(rest / np.sqrt(np.where(squares > 1e-20 * whole, squares, np.inf))[codes])
        members: list[np.ndarray] = []
        columns: list[Any] = []
        for term in margin.location.terms:
            if term.role != "effect" and term.variation != "scored":
                members += list(np.reshape(term.params, (term.count, -1)))
                columns += [np.ones(len(codes))] if term.columns is None else term.covariates(x)
        rests = [residual(column, basis) for column in columns]
        within = triangular([np.sqrt(weights) * rest for rest in rests])
        roots = np.sqrt(weights / sizes[codes])
        between = triangular([roots * (a - rest) for a, rest in zip(columns, rests, strict=True)])
        in_turn, given_all = _mostly_between(within, between)
        for params, is_between in zip(members, in_turn | given_all, strict=True):
            mask[params] = is_between
        count += in_turn.sum()
    return mask, count / variances.sum()


def _mostly_between(within: np.ndarray, between: np.ndarray) -> np.ndarray:
    """Which columns have most of their squares between groups, after a regression on those before
    them, and after one on all others. The second finds a sum of columns that is constant in groups.
    """
    both = np.vstack([within, between])
    kept, found = independent(list(both.T)), np.zeros((2, both.shape[1]), bool)
    axes, upper = np.linalg.qr(both[:, kept])
    given_all = scipy.linalg.solve_triangular(upper, axes.T).T
    for row, rests in zip(found, (axes, given_all), strict=True):
        row[kept] = 2 * (rests[len(within) :] ** 2).sum(0) > (rests**2).sum(0)
    return found


def combined(one: Any, other: Any) -> Any:
    """The degrees of freedom of a variance that is uncertain for two reasons."""
    with np.errstate(divide="ignore"):
        return np.where(np.isinf(other), one, 1 / (np.divide(1, one) + np.divide(1, other)))[()]
