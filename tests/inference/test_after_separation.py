"""What follows a fit that is separated, or on the boundary."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from tests.support import quietly, sample

DATA = sample(300).assign(site=lambda d: d.index % 40)
LOW_REFERENCE = DATA.assign(y=DATA["y"].where(DATA["g"] != "p", 0))
HIGH_GROUP = DATA.assign(y=DATA["y"].where(DATA["g"] != "r", 3))


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_a_value_at_its_limit_has_no_error(link):
    fit = quietly(oj.fit, oj.Cumulative("y ~ a + g * t", link=link), HIGH_GROUP)
    with pytest.warns(oj.OrdjaxWarning, match="drive the value to its limit"):
        means = fit.treatment_effect("t", by="g").xs("mean", level="measure").droplevel("on")
    assert abs(means.loc["r", "estimate"]) < 1e-6
    assert means["p"].isna().tolist() == [False, False, True]
    row = {"a": [0], "g": ["r"], "t": [0]}
    with pytest.warns(oj.OrdjaxWarning, match="drive the value to its limit"):
        table = fit.probabilities(row)
    assert_allclose(table["estimate"], [0, 0, 0, 1], atol=1e-6)
    assert table[["se", "lower", "upper"]].isna().all(axis=None)
    assert_allclose(fit.predict(row).iloc[0], table["estimate"], atol=1e-12)


def test_levels_keep_their_difference_when_the_reference_is_separated():
    fit = quietly(oj.fit, "y ~ a + g", LOW_REFERENCE)
    rest = oj.fit("y ~ a + g", DATA.query("g != 'p'")).tidy().loc["g[T.r]", ["estimate", "se"]]
    for table in (
        fit.contrast("`g[T.r]` - `g[T.q]`"),
        fit.delta(lambda p: p["g[T.r]"] - p["g[T.q]"]),
    ):
        assert_allclose(table.iloc[0, :2], rest.astype(float), rtol=1e-5)
    with pytest.warns(oj.OrdjaxWarning, match="leave the value undetermined"):
        assert fit.contrast("`g[T.q]`")["estimate"].isna().all()
    with pytest.warns(oj.OrdjaxWarning, match="leave the value undetermined"):
        linear = fit.predict({"a": 1, "g": ["p", "q", "r"]}, "linear")["linear"]
    assert_allclose(linear, [fit.params["a"], np.nan, np.nan])


def test_checks_of_the_other_terms_stand():
    fit = quietly(oj.fit, "y ~ a + g", HIGH_GROUP, cluster="site")
    rest = oj.fit("y ~ a + g", DATA.query("g != 'r'"), cluster="site")
    assert_allclose(*(each.check_odds().loc["a", "p"] for each in (fit, rest)), rtol=1e-4)
    with pytest.warns(oj.OrdjaxWarning, match="A score test is NaN"):
        quietly(oj.fit, "y ~ a + g", HIGH_GROUP).test_terms("score")


def test_an_empty_middle_cell_gives_the_binomial_errors():
    counts = np.array([[27, 0, 50, 17], [24, 15, 25, 42]])
    table = pd.DataFrame({"t": np.repeat([0, 1], 4), "y": [0, 1, 2, 3] * 2, "n": counts.ravel()})
    fit = quietly(oj.fit, oj.Cumulative("y ~ t", nominal="t"), table, weights="n")
    shares = counts / counts.sum(1, keepdims=True)
    binomial = np.sqrt((shares * (1 - shares) / counts.sum(1, keepdims=True)).sum(0))
    assert fit.status == "boundary"
    assert_allclose(fit.treatment_effect("t").loc["level", "se"], binomial, rtol=1e-3)


def test_the_delta_method_gives_no_error_where_a_function_is_flat():
    pairs = pd.DataFrame({"id": np.arange(120) // 2, "y": np.tile([0, 1, 2, 0, 1, 2], 20)})
    fit = quietly(oj.fit, "y ~ 1 + (1 | id)", pairs)
    table = fit.delta(lambda p: p["sd(Intercept|id)"] ** 2)
    assert table["estimate"].item() == 0
    assert table[["se", "upper"]].isna().all(axis=None)


def test_constraints_that_would_fix_an_estimate_are_not_held():
    data = DATA.assign(y=DATA["y"].mask((DATA["t"] == 1) & (DATA["y"] == 1), 0))
    fit = quietly(oj.fit, oj.Cumulative("y ~ t + a", trend="t + a"), data)
    assert fit.status == "boundary"
    assert abs(fit.params["a[trend]"]) < 1e-4 < 0.01 < fit.se["a[trend]"]


def test_a_profile_that_starts_at_a_kink_has_both_limits():
    rng, t = np.random.default_rng(18), np.arange(100) % 2
    a, latent = rng.uniform(-2, 2, 100), rng.logistic(size=100)
    y = (latent < 0.08 + 0.5 * a).astype(int) + (latent < 0.56 * a - 0.08)
    fit = quietly(oj.fit, oj.Cumulative("y ~ t + a", trend="t + a"), {"y": y, "t": t, "a": a})
    assert np.isfinite(fit.confint(method="profile")).all(axis=None)


@pytest.mark.parametrize("errors", [{"robust": True}, {"cluster": "site"}])
def test_firths_robust_errors_find_no_harm_in_an_arm_without_events(errors):
    rows = pd.RangeIndex(1005)
    data = pd.DataFrame({"t": rows >= 1000, "y": rows % 50 == 49, "site": rows // 2, "k": 0})
    plain, robust = (oj.fit("y ~ t", data, penalty=oj.Firth(), **e) for e in ({}, errors))
    assert (robust.se >= plain.se * (1 - 1e-9)).all()
    assert (robust.treatment_effect("t")["p"] > 0.3).all()
    many = oj.fit_many("y ~ t", data, by="k", penalty=oj.Firth(), **errors)
    assert_allclose(many.se.iloc[0], robust.se, rtol=1e-6)


def test_firths_scale_model_is_the_same_with_an_offset_of_zero():
    fits = (
        oj.fit(oj.Cumulative(formula, scale="t"), DATA[:60].assign(o=0), penalty=oj.Firth())
        for formula in ("y ~ a + t", "y ~ a + t + offset(o)")
    )
    assert_allclose(*(fit.params for fit in fits), atol=1e-5)


def test_a_penalty_path_drops_aliased_columns_at_no_strength():
    fit = oj.fit("y ~ a + twice", DATA.assign(twice=2 * DATA["a"]), penalty=oj.Ridge(1))
    table = oj.penalty_path(fit, [0, 1]).table
    assert table.loc[0, "aic"] == pytest.approx(oj.fit("y ~ a", DATA).aic)


def test_firths_errors_from_replicate_weights_are_at_least_the_models():
    rows = pd.RangeIndex(1005)
    data = pd.DataFrame({"t": rows >= 1000, "y": rows % 50 == 49, "w": 1.0})
    data = data.assign(**{f"r{i}": (rows % 20 != i) * 20 / 19 for i in range(20)})
    survey = oj.Survey("w", replicates=[f"r{i}" for i in range(20)], method="jackknife")
    plain, robust = (oj.fit("y ~ t", data, penalty=oj.Firth(), survey=s) for s in (None, survey))
    assert (robust.se >= plain.se * (1 - 1e-9)).all()
