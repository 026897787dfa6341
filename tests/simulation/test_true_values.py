import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax.simulation.samplers import replicates_of
from ordjax.simulation.true_values import true_values
from tests.support import quietly, sample

ROWS = pd.DataFrame({"x": [0, 1, 2] * 4, "t": [0, 1] * 6, "w": [0] * 6 + [1] * 6})
CUTS = {"Intercept[>=1]": 1, "Intercept[>=2]": 0, "Intercept[>=3]": -1}
TRUTH = oj.Scenario(
    oj.Cumulative("y ~ x * t", trend="t", levels=range(4)),
    CUTS | {"x": 0.3, "t": 0.5, "x:t": 0.2, "t[trend]": 0.1},
    ROWS,
    n=240,
)


def true(model, scenario=TRUTH):
    return true_values(scenario.truth, replicates_of(scenario, 0).analysis(model).design).values


@pytest.mark.parametrize(
    "model",
    [
        oj.Cumulative("y ~ C(x) * C(t)", nominal="C(t)"),
        oj.Cumulative("y ~ I(2 - x) * t + w", trend="t", scores=[1, 3, 5]),
        oj.Cumulative("y ~ C(t) / x", trend="C(t)"),
    ],
)
def test_a_recoded_truth_has_the_values_of_its_fit_to_the_expected_table(model):
    cells = ROWS.merge(pd.Series(range(4), name="y"), "cross")
    shares = TRUTH.truth.predict(ROWS).to_numpy().ravel()
    assert_allclose(true(model), oj.fit(model, cells, fractional_weights=shares).params, atol=1e-7)


def test_what_may_stand_in_for_a_true_effect_has_no_value():
    assert_allclose(true(oj.Cumulative("y ~ np.exp(x) + w"))[3:], [np.nan, 0])
    assert np.isnan(true(oj.Cumulative("y ~ I(x - 1) * t"))).all()
    assert np.isnan(true(oj.Cumulative("y ~ x * t", trend="t", scores=[0, 1, 5]))[-1])
    assert np.isnan(true(oj.Cumulative("y ~ x * t", trend="t", levels=[3, 2, 1, 0]))).all()


def test_odds_ratios_follow_the_coding():
    model = oj.Cumulative("y ~ I(x - 1) * t", trend="t")
    table = oj.study(TRUTH, 3, 0, models=model, constrain=False).summary("odds_ratios")
    assert_allclose(np.log(table["true"].iloc[3:6]), [0.7, 0.8, 0.9])


def test_another_origin_of_the_scale_stretches_the_location():
    model = oj.Cumulative("y ~ t", scale="t", levels=range(4))
    scenario = oj.Scenario(model, CUTS | {"t": 2, "t[scale]": np.log(2)}, ROWS, n=240)
    found = true(oj.Cumulative("y ~ t", scale="I(1 - t)"), scenario)
    assert_allclose(found, [0.5, 0, -0.5, 1, -np.log(2)])


def test_many_levels_in_another_coding():
    cuts = {f"Intercept[>={k}]": 2 - k / 10 for k in range(1, 40)}
    model = oj.Cumulative("y ~ x * t", levels=range(40))
    scenario = oj.Scenario(model, cuts | {"x": 0.3, "t": 0.5, "x:t": 0.2}, ROWS, n=240)
    found = true(oj.Cumulative("y ~ I(x - 1) * t"), scenario)
    assert_allclose(found[[0, -3, -2, -1]], [2.2, 0.3, 0.7, 0.2])


def test_a_margin_of_an_interaction_is_not_tested_in_silence():
    with pytest.warns(oj.OrdjaxWarning, match="'x' is also in an interaction"):
        oj.power(TRUTH, term="x")


def test_a_column_takes_the_effect_of_the_one_that_it_aliases():
    found = true(oj.Cumulative("y ~ I(x + t) + x * t", trend="t"))
    assert_allclose(found[3:], [0.5, -0.2, np.nan, 0.2, 0.1])


def test_an_analysis_centres_on_the_subjects_and_not_on_the_distinct_rows():
    data = sample(400).assign(prior=np.random.default_rng(0).geometric(0.5, 400))
    null = oj.Scenario.from_fit(oj.fit("y ~ t * center(prior)", data), params={"t": 0})
    assert_allclose(quietly(oj.power, null, term="t")["power"], 0.05, atol=1e-6)
    study = oj.study(null, 3, 0)
    assert_allclose(study.summary()["true"], null.params, atol=1e-8)
    assert_allclose(study.summary()["mean"], study.summary(lambda fit: fit.tidy())["mean"], 1e-5)


def test_each_replicates_own_fit_has_the_coding_of_the_study():
    trial = oj.Scenario.groups([0.02, 0.38, 0.3, 0.3], 1.5, trend=1.6, n=30)
    study = oj.study(trial, 20, 0, models=oj.Cumulative("y ~ I(x - 4)", trend="I(x - 4)"))
    batch, own = (study.summary(of).droplevel(0) for of in ("parameters", lambda fit: fit.tidy()))
    rows, columns = ["Intercept[>=3]", "I(x - 4)"], ["true", "mean"]
    assert_allclose(own.loc[rows, columns], batch.loc[rows, columns], rtol=1e-4)
