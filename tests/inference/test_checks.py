"""Checks and comparisons of models, where their usual conditions fail."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import ordjax as oj
from tests.support import PAIR, quietly, sample


def test_a_score_test_with_indefinite_information_is_nan():
    rng, t = np.random.default_rng(0), np.arange(300) % 2
    data = {"t": t, "y": np.digitize(4 * t + rng.logistic(size=300), [0, 1.5, 3, 4.5])}
    with pytest.warns(oj.OrdjaxWarning, match="indefinite"):
        table = oj.fit(oj.Cumulative("y ~ t", scale="t"), data).test_terms("score")
    assert table["p"].isna().tolist() == [True, False]


def test_a_score_test_refuses_a_larger_fit_with_clusters():
    data = sample().assign(site=np.arange(300) // 6)
    with pytest.raises(oj.ModelError, match="robust errors"):
        oj.compare(oj.fit("y ~ a", data), oj.fit("y ~ a + t", data, cluster="site"), test="score")


def test_polars_fits_that_dropped_other_rows_are_not_compared():
    data = sample().sort_values("y", ignore_index=True)
    data.loc[3, "a"] = data.loc[5, "b"] = np.nan
    frame = pl.DataFrame(data.to_dict("list"))
    with pytest.raises(oj.ModelError, match="same outcomes, rows"):
        oj.compare(oj.fit("y ~ a", frame), oj.fit("y ~ b", frame), test=None)


def test_scores_that_step_at_other_cuts_are_not_nested():
    data = sample(600, levels=100).assign(y=np.arange(600) // 6)
    small, large = (
        quietly(oj.fit, oj.Cumulative(formula, trend="t", scores=np.arange(99) > step), data)
        for formula, step in (("y ~ t", 47), ("y ~ t + a", 49))
    )
    with pytest.raises(oj.ModelError, match="not a special case"):
        oj.compare(small, large)


def test_a_trend_over_single_rows_warns():
    data = sample().assign(y=np.arange(300))
    with pytest.warns(oj.OrdjaxWarning, match="under 3 rows per level"):
        oj.fit(oj.Cumulative("y ~ t", trend="t"), data)


def test_goodness_of_fit_allows_for_an_outcome_missing_at_random():
    truth = oj.Scenario.from_fit(oj.fit(PAIR, sample()), n=3000)
    data = truth.sample(0)
    data["z"] = data["z"].mask((data["y"] < 2) & (np.arange(3000) % 5 > 0))
    assert (oj.fit(PAIR, data).goodness_of_fit()["p"] > 0.01).all()


def test_one_large_pattern_among_single_rows_is_no_table():
    rng = np.random.default_rng(0)
    dose = rng.random(4000) * (np.arange(4000) < 240)
    table = oj.fit("y ~ dose", {"dose": dose, "y": dose + rng.logistic(size=4000) > 0})
    assert table.goodness_of_fit().index.tolist() == ["Hosmer-Lemeshow"]


def test_held_out_predictions_of_counts_score_as_their_rows():
    def concordance(fit, seed):
        held_out = oj.cross_validate(fit, 5, seed, predictions=True)
        return fit.metrics(predictions=held_out)["concordance"]

    rows = sample(600)[["t", "y"]]
    fits = oj.fit("y ~ t", rows), oj.fit("y ~ t", rows.value_counts().reset_index(), "count")
    scores = pd.DataFrame([[concordance(fit, seed) for fit in fits] for seed in range(30)])
    assert np.ptp(scores.mean()) < 0.04
