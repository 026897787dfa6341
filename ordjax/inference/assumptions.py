"""The classical checks of proportional odds: binary fits, Brant's test and the score test."""

from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import pandas as pd
import scipy

from ordjax.backend.batch import Batch
from ordjax.core.families import CumulativeFamily
from ordjax.design.design import stacked
from ordjax.design.names import cut_names
from ordjax.errors import ModelError, checks_keywords
from ordjax.estimation.score_statistic import score_statistics
from ordjax.estimation.solution import CONVERGED, Solution
from ordjax.estimation.solve import solve
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.single import refit
from ordjax.inference.chi_square import chi_square
from ordjax.inference.forms import require_few_levels
from ordjax.inference.odds import by_cut, location_rows
from ordjax.inference.wald import normal_table


def _margin(fit: Fitted, outcome: str | None, purpose: str) -> Fitted:
    """The fit of one outcome by itself, with equal rows merged."""
    part = fit.part(outcome)
    fit = fit if len(fit.layout.outcomes) == 1 else refit(fit, fit.model.margins[part])
    require_few_levels(fit, purpose)
    return fit.compact


def _binary(fit: Fitted) -> Solution:
    """The fit of "at or above" against "below" at each cut."""
    (rows, offset), (margin,), design = location_rows(fit), fit.likelihood.margins, fit.design
    x, cuts = [design.x[row] for row in [*rows.values(), *offset]], margin.location.cuts
    family = CumulativeFamily(2, link=margin.link, offset=len(rows) if offset else None)
    y = (design.y > np.arange(cuts)[:, None]).astype(np.int32).reshape(1, -1)
    batch = Batch(x, y, design.weights, np.full(cuts, design.size))
    return solve(fit.estimator(cuts, family.bind(len(x))[0]), batch)


@checks_keywords
def binary_fits(fit: Fitted, *, outcome: str | None = None, level: float = 0.95) -> pd.DataFrame:
    """Each column's coefficient in a separate binary regression at each cut, with the fit's link.

    The standard errors are those of independent rows, and the coefficients NaN under separation.
    """
    fit = _margin(fit, outcome, "binary_fits")
    found = _binary(fit)
    labels = [["Intercept", *location_rows(fit)[0]], cut_names(fit.layout.outcomes[0].levels)]
    index = pd.MultiIndex.from_product(labels, names=["column", "cut"])
    return normal_table(found.params.T.ravel(), found.se.T.ravel(), index, level)


@checks_keywords
def brant_test(fit: Fitted, *, outcome: str | None = None) -> pd.DataFrame:
    """Brant's (1990) test that the binary logit fits have the same slopes, overall and by term."""
    fit.require_maximum("The Brant test")
    fit = _margin(fit, outcome, "The Brant test")
    (rows, offset), design = location_rows(fit), fit.design
    if fit.likelihood.margins[0].link != "logit" or not rows:
        raise ModelError(
            "The Brant test needs the logit link and a covariate. See check_odds and score_test."
        )
    found = _binary(fit)
    if (found.status != CONVERGED).any() or found.dropped.any():
        raise ModelError(
            "A binary fit at some cut is separated, so the Brant test does not exist. Use "
            "check_odds."
        )
    x = stacked([design.x[row] for row in rows.values()], design.size)
    intercepts, slopes = found.params[:, :1], found.params[:, 1:]
    chances = scipy.special.expit(intercepts + slopes @ x + sum(design.x[row] for row in offset))
    spreads = x.std(1, keepdims=True)
    standard = (x - x.mean(1, keepdims=True)) / spreads
    covariance = _slopes_covariance(standard, chances, design.frequencies())
    terms = np.array([fit.layout.sources[row].term for row in rows.values()])
    groups = {"overall": terms == terms} | {term: terms == term for term in terms.tolist()}
    statistics, df = [], []
    for chosen in groups.values():
        steps = np.kron(np.diff(np.eye(len(chances)), axis=0), np.eye(len(terms))[chosen])
        differences = steps @ (slopes * spreads.T).ravel()
        statistics.append(differences @ np.linalg.solve(steps @ covariance @ steps.T, differences))
        df.append(len(steps))
    return pd.DataFrame(chi_square(statistics, df), pd.Index(list(groups), name="term"))


def _slopes_covariance(x: np.ndarray, chances: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of the slopes of all the binary fits, whose chances (cuts, rows) are nested events."""
    z, cuts = np.vstack([np.ones(len(weights)), x]), range(len(chances))
    meat: list[list[Any]] = [[None for _ in cuts] for _ in cuts]
    for i, j in combinations_with_replacement(cuts, 2):
        meat[i][j] = meat[j][i] = (z * (weights * chances[j] * (1 - chances[i]))) @ z.T
    bread = scipy.linalg.block_diag(*(np.linalg.inv(meat[i][i])[1:] for i in cuts))
    return bread @ np.block(meat) @ bread.T


@checks_keywords
def score_test(fit: Fitted, *, outcome: str | None = None) -> pd.Series:
    """The score test against a model of nominal terms only, as SAS PROC LOGISTIC prints it."""
    fit.require_maximum("A score test")
    fit = _margin(fit, outcome, "The score test")
    (rows, offset), (margin,), design = location_rows(fit), fit.likelihood.margins, fit.design
    if fit.status != "converged" or margin.scale is not None:
        raise ModelError(
            "The score test needs an ordinary maximum of a model without scale terms. Use "
            "check_odds."
        )
    x = [design.x[row] for row in [*rows.values(), *offset]]
    roles: Any = {"nominal": range(len(rows)), "offset": len(rows) if offset else None}
    likelihood, _ = CumulativeFamily(margin.levels, link=margin.link, **roles).bind(len(x))
    effects = (weights @ fit.point[own] for own, weights in map(by_cut(fit, 0).__getitem__, rows))
    point = np.concatenate([fit.point[: margin.location.cuts], *effects])
    batch = Batch.single(x, design.y, design.weights)
    statistic = score_statistics(fit.estimator(1, likelihood), batch, point[None])[0]
    return pd.Series(chi_square(statistic, likelihood.size - fit.df), dtype=float)
