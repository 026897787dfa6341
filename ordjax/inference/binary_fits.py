"""The classical checks of proportional odds: binary fits, Brant's test and the score test."""

from collections import Counter
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from ordjax.core.families import CumulativeFamily
from ordjax.core.likelihood import Likelihood
from ordjax.design import limits
from ordjax.design.design import Design, stacked
from ordjax.design.names import cut_names
from ordjax.errors import ModelError, checks_keywords
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import CONVERGED, Batch, Solution, select
from ordjax.fitting.single import refit
from ordjax.inference.differences import CutEffects
from ordjax.inference.hypotheses import ChiSquare, wald
from ordjax.inference.odds import cut_effects
from ordjax.inference.proportional_odds import require_few_levels
from ordjax.inference.tables import wald_table


class LoneOutcome(NamedTuple):
    """The fit of one outcome by itself, and the columns of its location."""

    fit: Fitted
    effects: dict[str, CutEffects]

    @classmethod
    def of(cls, fit: Fitted, outcome: str | None, purpose: str) -> LoneOutcome:
        fit.require_no_effects(purpose, "Use check_odds, or add a nominal term to the model.")
        part = fit.layout.part(outcome)
        fit = fit if len(fit.layout.outcomes) == 1 else refit(fit, fit.model.margins[part])
        require_few_levels(fit, purpose)
        return cls(fit, cut_effects(fit.layout, 0, fit.kept))

    def x(self, design: Design) -> list[np.ndarray]:
        """Those columns, and then any offset."""
        offset = self.fit.likelihood.margins[0].location.offset
        rows = [effect.row for effect in self.effects.values()]
        return [design.x[row] for row in [*rows, offset] if row is not None]

    def variant(self, levels: int, **roles: Any) -> Likelihood:
        """Another model of `x`."""
        (margin,), count = self.fit.likelihood.margins, len(self.effects)
        offset = None if margin.location.offset is None else count
        family = CumulativeFamily(levels, link=margin.link, offset=offset, **roles)
        return family.bind(count + (offset is not None))[0]

    def binary(self) -> Solution:
        """The fit of "at or above" against "below" at each cut."""
        design, cuts = self.fit.compact.design, self.fit.likelihood.levels[0] - 1
        y = (design.y > np.arange(cuts)[:, None]).astype(np.int32).reshape(1, -1)
        batch = Batch(self.x(design), y, design.weights, np.full(cuts, design.size))
        return self.fit.job(cuts, self.variant(2)).solve(batch, detailed=True)

    def errors(self, fits: Solution) -> np.ndarray:
        """The binary fits' standard errors (cuts, parameters), of the same kind as the fit's."""
        fit, design = self.fit, self.fit.design
        if not fit.sampling.robust:
            return fits.se
        factors = [
            fit.sandwich_of(
                self.variant(2), self.x(design), 1 * (design.y > cut), select(fits, cut)
            )
            for cut in range(len(fits.se))
        ]
        # What a single cluster determines in the fit, it also does here.
        positions = [0, *(effect.positions[0] for effect in self.effects.values())]
        unknown = np.isnan(fits.se) | (np.isnan(fit.errors) & ~fit.infinite)[positions]
        return np.where(unknown, np.nan, np.linalg.norm(factors, axis=2))


@checks_keywords
def binary_fits(fit: Fitted, *, outcome: str | None = None, level: float = 0.95) -> pd.DataFrame:
    """Each column's coefficient in a separate binary regression at each cut, with the fit's link.

    The standard errors are robust if the fit's are. Under separation a coefficient is NaN.
    """
    margin = LoneOutcome.of(fit, outcome, "binary_fits")
    fits = margin.binary()
    labels = [["Intercept", *margin.effects], cut_names(margin.fit.layout.outcomes[0].levels)]
    index = pd.MultiIndex.from_product(labels, names=["column", "cut"])
    estimates, errors = fits.params.T.ravel(), margin.errors(fits).T.ravel()
    return wald_table(estimates, errors, index, level, margin.fit.df_residual)


@checks_keywords
def brant_test(fit: Fitted, *, outcome: str | None = None) -> pd.DataFrame:
    """Brant's (1990) test that the binary logit fits have the same slopes, overall and by term."""
    fit.require_maximum("The Brant test")
    margin = LoneOutcome.of(fit, outcome, "The Brant test")
    fit, design, count = margin.fit, margin.fit.compact.design, len(margin.effects)
    if fit.likelihood.margins[0].link != "logit" or not count:
        raise ModelError(
            "The Brant test needs the logit link and a covariate. See check_odds and score_test."
        )
    _check_size(margin)
    fits = margin.binary()
    if (fits.status != CONVERGED).any() or fits.dropped.any():
        raise ModelError(
            "A binary fit at some cut is separated, so the Brant test does not exist. Use "
            "check_odds."
        )
    x, offset = np.split(stacked(margin.x(design), design.size), [count])
    intercepts, slopes = fits.params[:, :1], fits.params[:, 1:]
    probabilities = scipy.special.expit(intercepts + slopes @ x + offset.sum(0))
    spreads = x.std(1, keepdims=True)
    standard = (x - x.mean(1, keepdims=True)) / spreads
    covariance = _slopes_covariance(standard, probabilities, design.frequencies())
    terms = np.array([fit.layout.sources[effect.row].term for effect in margin.effects.values()])
    names = list(dict.fromkeys(terms.tolist()))
    tests = []
    for chosen in [terms == terms, *(terms == name for name in names)]:
        steps = np.kron(np.diff(np.eye(len(slopes)), axis=0), np.eye(len(terms))[chosen])
        factor = np.linalg.cholesky(steps @ covariance @ steps.T)
        tests.append(wald(steps @ (slopes * spreads.T).ravel(), factor).columns())
    return pd.DataFrame(tests, pd.Index(["overall", *names], name="term"))


def _check_size(margin: LoneOutcome) -> None:
    """These tests are against a model with every column at every cut."""
    fit, cuts = margin.fit, margin.fit.likelihood.levels[0] - 1
    sizes = Counter(fit.layout.sources[effect.row].term for effect in margin.effects.values())
    limits.check_parameters(
        {term: n * cuts for term, n in sizes.items()} or {"": 0}, fit.compact.design.size
    )


def _slopes_covariance(x: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of the slopes of all the binary fits, whose probabilities (cuts, rows) are nested events."""
    z, cuts = np.vstack([np.ones(len(weights)), x]), range(len(probabilities))
    meat: list[list[Any]] = [[None for _ in cuts] for _ in cuts]
    for i, j in combinations_with_replacement(cuts, 2):
        meat[i][j] = meat[j][i] = (z * (weights * probabilities[j] * (1 - probabilities[i]))) @ z.T
    bread = scipy.linalg.block_diag(*(np.linalg.inv(meat[i][i])[1:] for i in cuts))
    return bread @ np.block(meat) @ bread.T


@checks_keywords
def score_test(fit: Fitted, *, outcome: str | None = None) -> pd.Series:
    """The score test against a model of nominal terms only, as SAS PROC LOGISTIC prints it.

    Like SAS's, it rejects too often if a level has few rows for each term. Prefer `check_odds`.
    """
    fit.require_maximum("A score test")
    margin = LoneOutcome.of(fit, outcome, "The score test")
    fit, design, (levels,) = margin.fit, margin.fit.compact.design, margin.fit.likelihood.levels
    if fit.status != "converged" or fit.likelihood.margins[0].scale is not None:
        raise ModelError(
            "The score test needs an ordinary maximum of a model without scale terms. Use "
            "check_odds."
        )
    _check_size(margin)
    nominal = margin.variant(levels, nominal=range(len(margin.effects)))
    effects = (effect.at(fit.point) for effect in margin.effects.values())
    point = np.concatenate([fit.point[: levels - 1], *effects])
    batch = Batch.single(margin.x(design), design.y, design.weights)
    (statistic,) = fit.job(1, nominal).score_statistics(batch, point[None])
    return pd.Series(ChiSquare(statistic, nominal.size - fit.df).columns(), dtype=float)
