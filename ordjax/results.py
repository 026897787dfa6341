"""One fit: `fit`, and the result whose methods are the package's functions of a fit."""

from typing import Any

import pandas as pd

from ordjax.design.complete_cases import read_weights
from ordjax.design.design import build
from ordjax.design.frames import Frame
from ordjax.design.grouping import read_groups
from ordjax.errors import DataError, ModelError, checks_keywords, warn
from ordjax.fitting import arrays
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.settings import Sampling, Settings
from ordjax.fitting.single import fit_design
from ordjax.inference import (
    assumptions,
    averages,
    effects,
    forms,
    goodness,
    influence,
    intervals,
    odds,
    prediction,
    residuals,
    terms,
    wald,
)
from ordjax.models import Model, as_model
from ordjax.penalties import Penalty
from ordjax.report import summary


class Fit(Fitted):
    """A fitted model."""

    tidy = summary.tidy
    summary = summary.summary
    predict = prediction.predict
    arrays = arrays.arrays

    confint = intervals.confint
    profile = intervals.profile
    test_terms = terms.test_terms
    null_test = terms.null_test
    contrast = wald.contrast
    wald_test = wald.wald_test
    delta = wald.delta

    odds_ratios = odds.odds_ratios
    global_odds_ratios = odds.global_odds_ratios
    probabilities = effects.probabilities
    exceedance = effects.exceedance
    mean = effects.mean
    quantiles = effects.quantiles
    marginal_effects = averages.marginal_effects
    treatment_effect = averages.treatment_effect

    check_odds = forms.check_odds
    check_association = forms.check_association
    binary_fits = assumptions.binary_fits
    brant_test = assumptions.brant_test
    score_test = assumptions.score_test
    goodness_of_fit = goodness.goodness_of_fit
    residuals = residuals.residuals
    leave_one_out = influence.leave_one_out
    influence = influence.influence

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().to_html()


@checks_keywords
def fit(
    model: Model | str,
    data: Any,
    weights: Any = None,
    robust: bool = False,
    cluster: Any = None,
    constrain: bool = True,
    penalty: Penalty | None = None,
    *,
    sampling_weights: Any = None,
) -> Fit:
    """Fit a model by maximum likelihood.

    Args:
        model: A formula, a `Cumulative` or a `GlobalOdds`.
        data: A pandas or polars frame, or a mapping of columns. Rows with missing values are
            dropped and counted in the notes.
        weights: Frequencies: a column's name, or a value per row.
        robust: Give sandwich standard errors.
        cluster: The column that identifies clusters of dependent rows, for robust errors.
        constrain: Keep every probability of every row from being negative. R, SAS and Stata do not.
        penalty: `Firth()`, `Ridge(strength)` or `Smooth(strength)`.
        sampling_weights: A survey's weights. They are scaled to a mean of one, and imply `robust`.
    """
    frame, weighted = Frame(data), sampling_weights is not None
    if weighted and weights is not None:
        raise ModelError("Give weights (frequencies) or sampling_weights, not both.")
    given = read_weights(frame, weights) | read_weights(frame, sampling_weights, "sampling_weights")
    groups = {} if cluster is None else read_groups(frame, cluster, "cluster")
    design = build(as_model(model), frame, given, groups)
    if weighted:
        design = design._replace(weights=design.frequencies() / design.frequencies().mean())
    elif design.weights is not None and (design.weights % 1).any():
        design.notes.append(
            "The weights are not whole numbers, but are taken as frequencies. If they come from a "
            "survey, pass them as sampling_weights= to get valid standard errors."
        )
    sampling = Sampling(robust or weighted, weighted=weighted)
    for name, labels in groups.items():
        codes, found = pd.factorize(design.kept(labels.codes), sort=True)
        if len(found) < 2:
            raise DataError(f"The rows form a single cluster of {name!r}. Robust errors need many.")
        if len(found) < 30 or len(found) <= design.layout.likelihood.on_covariates.sum():
            design.notes.append(
                f"With only {len(found)} clusters, robust standard errors tend to be too small, "
                f"and a joint test of {len(found)} coefficients or more is NaN."
            )
        sampling = Sampling(True, codes, name, weighted)
    result = fit_design(Fit, design, Settings(constrain, penalty), sampling)
    for message in result.notes[len(design.notes) :]:
        warn(message)
    return result
