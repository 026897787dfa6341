"""One fit: `fit`, and the result whose methods are the package's functions of a fit."""

import os
from typing import Any

import pandas as pd

from ordjax.design.frames import Frame
from ordjax.design.weights import Weights
from ordjax.errors import checks_keywords, warn
from ordjax.fitting import as_arrays
from ordjax.fitting.drawn import Drawn
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.settings import Settings
from ordjax.fitting.single import fit_design
from ordjax.inference import (
    anova,
    binary_fits,
    contrasts,
    goodness,
    influence,
    intervals,
    marginal_effects,
    odds,
    predictions,
    proportional_odds,
    random_effects,
    residuals,
    term_tests,
    treatment_effect,
    typical,
)
from ordjax.models import Model, as_model
from ordjax.penalties import Penalty
from ordjax.report import summary
lazy from ordjax.fitting import model_file
lazy from ordjax.fitting.survey import Survey
lazy from ordjax.inference import metrics


class Fit(Fitted):
    """A fitted model."""

    tidy = summary.tidy
    summary = summary.summary
    predict = predictions.predict
    arrays = as_arrays.arrays

    confint = intervals.confint
    profile = intervals.profile
    anova = anova.anova
    test_terms = term_tests.test_terms
    null_test = term_tests.null_test
    contrast = contrasts.contrast
    wald_test = contrasts.wald_test
    delta = contrasts.delta

    odds_ratios = odds.odds_ratios
    global_odds_ratios = odds.global_odds_ratios
    probabilities = predictions.probabilities
    exceedance = predictions.exceedance
    mean = predictions.mean
    quantiles = predictions.quantiles
    marginal_effects = marginal_effects.marginal_effects
    treatment_effect = treatment_effect.treatment_effect

    check_odds = proportional_odds.check_odds
    check_association = proportional_odds.check_association
    brant_test = binary_fits.brant_test
    score_test = binary_fits.score_test
    binary_fits = binary_fits.binary_fits
    goodness_of_fit = goodness.goodness_of_fit
    residuals = residuals.residuals
    icc = random_effects.icc
    random_effects = random_effects.random_effects
    leave_one_out = influence.leave_one_out
    influence = influence.influence

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a JSON file for `oj.load`: its coding and estimates, and no rows."""
        model_file.write(model_file.content_of(self, typical.summaries(self)), path)

    @checks_keywords
    def metrics(
        self,
        data: Any = None,
        *,
        outcome: str | None = None,
        weights: Any = None,
        predictions: Any = None,
        effects: str = "average",
    ) -> pd.Series:
        """How well the model predicts the outcome in `data`, by default in the fit's own rows.

        Args:
            data: Rows with the covariates and the outcome.
            outcome: For two outcomes, the one to score.
            weights: For `data`, a column's name or a weight per row.
            predictions: Other probabilities to score, laid out as `predict`'s.
            effects: For random effects, as in `predict`. "groups" flatters the fit's own rows.

        Returns:
            "concordance", the share of pairs with different outcomes that the mean orders rightly;
            "somers_d", twice that less one; "rps", the mean squared error of P(Y >= level) over
            rows and cuts; "log_score", the mean of -log P(y); and "calibration_slope", the factor
            on the linear predictor that fits these outcomes best.
        """
        return metrics.metrics(self, data, outcome, weights, predictions, effects)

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
    fractional_weights: Any = None,
    sampling_weights: Any = None,
    survey: Survey | None = None,
) -> Fit:
    """Fit a model by maximum likelihood.

    Args:
        model: A formula, a `Cumulative` or a `GlobalOdds`.
        data: A pandas or polars frame, or a mapping of columns. Rows with missing values are
            dropped and counted in the notes.
        weights: Counts, which are whole numbers: a column's name, or a value per row.
        robust: Give sandwich standard errors.
        cluster: The column that identifies clusters of dependent rows, for robust errors.
        constrain: Keep every probability of every row from being negative. R, SAS and Stata do not.
        penalty: `Firth()`, `Ridge(strength)` or `Smooth(strength)`.
        fractional_weights: Frequencies that need not be whole, such as expected counts.
        sampling_weights: Survey or inverse-probability weights. They are scaled to a mean of one,
            and imply `robust`.
        survey: A `Survey`, with its weights, strata and clusters, or its replicate weights.
    """
    frame, given = Frame(data, keep=True), Weights.of(weights, fractional_weights, sampling_weights)
    design, sampling = Drawn.read(frame, given, robust, cluster, survey).design(
        as_model(model), frame
    )
    result = fit_design(Fit, design, Settings(constrain, penalty), sampling)
    for message in result.notes[len(result.design.notes) :]:
        warn(message)
    return result
