"""Surveys, against R's survey package (svyglm, svyolr and regTermTest) and by simulation."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import ordjax as oj
from tests.support import PAIR, quietly, sample


@cache
def survey_data():
    """Eight strata of four clusters, with three households in each."""
    data, rng = sample(960, 3), np.random.default_rng(5)
    row = np.arange(960)
    data = data.assign(stratum=row // 120, psu=row // 30 % 4, house=row // 10 % 3)
    shared = rng.normal(size=32)[row // 30]
    data["a"] += shared / 2 + data["stratum"] / 4
    data["y"] = np.clip(data["y"] + (shared + rng.normal(size=960) > 1), 0, 3)
    return data.assign(
        high=data["y"] > 1,
        w=rng.uniform(5, 50, 960).round(1),
        psus=5 + 2 * data["stratum"],
        houses=4 + data["psu"],
        people=150 + 50 * data["stratum"],
        inside=(data["b"] > 1.5) & (row // 30 % 5 > 0) & (data["stratum"] < 7),
        merged=np.where(data["stratum"] == 2, 0, data["psu"]),
        gappy=data["a"].mask(row // 30 == 9),
        half=data["psu"] % 2,
    )


def jackknife_weights(data):
    """Each cluster is left out in turn, and the others of its stratum make up for it."""
    cluster = (4 * data["stratum"] + data["psu"]).to_numpy()[:, None]
    factors = np.where(cluster // 4 == np.arange(32) // 4, 4 / 3, 1) * (cluster != np.arange(32))
    return factors * data[["w"]].to_numpy()


def half_samples(data, fay):
    signs = scipy.linalg.hadamard(16)[:, 1:9].T[data["stratum"]]
    return (1 + (1 - fay) * signs * (2 * data[["half"]].to_numpy() - 1)) * data[["w"]].to_numpy()


NESTED = {"strata": "stratum", "cluster": "psu"}
LONE = {"strata": "stratum", "cluster": "merged"}
DESIGNS = {
    "weights": {},
    "strata": {"strata": "stratum"},
    "strata, fpc": {"strata": "stratum", "fpc": "people"},
    "nested": NESTED,
    "fpc": NESTED | {"fpc": "psus"},
    "two stages": {"strata": "stratum", "cluster": ["psu", "house"], "fpc": ["psus", "houses"]},
    "domain": NESTED | {"domain": "inside"},
    "domain of rows": {"strata": "stratum", "domain": "inside"},
    "adjust": LONE | {"lone": "adjust"},
    "average": LONE | {"lone": "average"},
    "certainty": LONE | {"lone": "certainty"},
    "jackknife": {"replicates": jackknife_weights(survey_data()), "scale": 3 / 4},
    "fay": {"replicates": half_samples(survey_data(), 0.3), "method": "brr", "fay": 0.3},
    "brr": {"replicates": half_samples(survey_data(), 0), "method": "brr", "mse": False},
}
SVYGLM = {
    "weights": (959, [0.1195437, 0.0714513, 0.1550736]),
    "strata": (952, [0.1192121, 0.07143378, 0.1550835]),
    "strata, fpc": (952, [0.08529289, 0.05190781, 0.1163439]),
    "nested": (24, [0.1389449, 0.06434607, 0.175409]),
    "fpc": (24, [0.1040311, 0.04729414, 0.1425719]),
    "two stages": (24, [0.1200734, 0.06021222, 0.1573129]),
    "domain": (15, [0.1696558, 0.09972097, 0.2253141]),
    "domain of rows": (469, [0.1629942, 0.1016832, 0.2156254]),
    "adjust": (21, [0.1323155, 0.05615107, 0.1815299]),
    "average": (21, [0.1413787, 0.05944421, 0.1685326]),
    "certainty": (21, [0.1322477, 0.05560497, 0.1576478]),
    "jackknife": (24, [0.1395692, 0.06539433, 0.1757991]),
    "fay": (8, [0.1414407, 0.06748544, 0.1077513]),
    "brr": (8, [0.1415731, 0.06755434, 0.1078436]),
}
"""The design's degrees of freedom and the errors of high ~ a + t, from survey 4.5."""


def fitted(model, design="nested", data=None, **options):
    survey = oj.Survey("w", **DESIGNS[design])
    return oj.fit(model, survey_data() if data is None else data, survey=survey, **options)


@pytest.mark.parametrize("design", DESIGNS)
def test_errors_equal_svyglm(design):
    fit, (df, se) = fitted("high ~ a + t", design), SVYGLM[design]
    assert_allclose(fit.se, se, rtol=3e-6)
    assert fit.df_residual == df and np.isnan(fit.aic)


def test_a_cluster_lost_to_missing_values_still_counts():
    fit = fitted("high ~ gappy + t")
    assert_allclose(fit.se, [0.1410618, 0.06027407, 0.1735085], rtol=3e-6)
    assert fit.df_residual == 23 and "31 clusters in 8 strata" in str(fit)


def test_four_levels_equal_svyolr():
    fit = fitted("y ~ a + t + g")
    assert_allclose(fit.params[3:], [0.6241906, 0.5046874, -0.1270243, 0.025452], atol=1e-6)
    se = [0.18237815, 0.16976896, 0.19350459, 0.05969973, 0.1591665, 0.18303291, 0.19383959]
    assert_allclose(fit.se, se, rtol=1e-5)
    assert fit.test_terms().loc["g", "p"] == pytest.approx(0.4861861, rel=1e-4)


def test_without_strata_it_equals_clustered_errors():
    data = survey_data().assign(unit=np.arange(960) // 30)
    fit = oj.fit(PAIR, data, survey=oj.Survey("w", cluster="unit"))
    plain = oj.fit(PAIR, data, sampling_weights="w", cluster="unit")
    assert_allclose(fit.cov, plain.cov, atol=1e-12)
    for call in (
        lambda fit: fit.treatment_effect("t", outcome="y")["se"],
        lambda fit: fit.check_odds()["p"],
        lambda fit: fit.binary_fits(outcome="z")["p"],
    ):
        assert_allclose(call(fit), call(plain), rtol=1e-6)


def test_replicates_of_two_outcomes_are_refits():
    data, fit = survey_data(), fitted(PAIR, "fay")
    each = [oj.fit(PAIR, data, sampling_weights=w).params for w in DESIGNS["fay"]["replicates"].T]
    deviations = np.array(each) - fit.params.to_numpy()
    assert_allclose(fit.cov, deviations.T @ deviations / 16 / 0.7**2, atol=1e-7)


def test_effects_and_checks_agree_between_replicates_and_linearisation():
    fits = [fitted("y ~ a + t", design) for design in ("nested", "jackknife")]
    for call in (
        lambda fit: fit.treatment_effect("t")["se"],
        lambda fit: fit.marginal_effects()["se"],
        lambda fit: fit.check_odds()["statistic"],
    ):
        assert_allclose(*map(call, fits), rtol=0.03)


@pytest.mark.parametrize("design", ["strata", "domain", "two stages", "jackknife"])
def test_many_levels(design):
    data = survey_data().assign(v=lambda d: d["a"] + np.random.default_rng(0).logistic(size=960))
    fit = fitted("v ~ a + t", design, data)
    scores = fit.by_unit(fit.row_scores().toarray())
    direct = np.linalg.norm(
        scores @ fit.bread.times(fit.each_parameter().gradient.T.toarray()), axis=0
    )
    assert_allclose(fit.se, direct, rtol=1e-6)
    assert_allclose(np.sqrt(np.diag(fit.cov)), fit.se, rtol=1e-6)
    for table in (fit.mean(data[:2]), fit.quantiles(data[:2]), fit.exceedance(data[:2], [0.0])):
        assert (table["lower"] < table["upper"]).all()


@pytest.mark.parametrize("design", ["nested", "jackknife"])
def test_what_one_cluster_determines_has_no_error(design):
    data = survey_data().assign(own=np.arange(960) < 20, twice=lambda d: 2 * d["a"])
    with pytest.warns(oj.OrdjaxWarning) as caught:
        fit = fitted("y ~ a + twice + own", design, data)
    assert any("'own'" in str(each.message) for each in caught)
    assert fit.se.isna().to_dict() == {name: name == "own" for name in fit.se.index}


@pytest.mark.parametrize("design", ["nested", "jackknife"])
def test_separation_and_penalties(design):
    data = survey_data().assign(top=lambda d: (d["y"] == 3) & (d["b"] > 2.5))
    fit = quietly(fitted, "y ~ a + top", design, data)
    assert fit.status == "separated" and np.isnan(fit.se["top"]) and 0.04 < fit.se["a"] < 0.1
    assert fitted("y ~ a + top", design, data, penalty=oj.Ridge(1)).se.notna().all()


def test_a_dot_leaves_out_the_design():
    data = survey_data()[["y", "a", "w", "stratum", "psu", "inside"]]
    assert list(fitted("y ~ .", "domain", data).params.index[3:]) == ["a"]


@pytest.mark.parametrize(
    "call",
    [
        oj.jackknife,
        lambda fit: oj.permutation_test(fit, "t"),
        lambda fit: oj.scan(fit, survey_data()[["b"]], "lr"),
        lambda fit: fit.confint(method="profile"),
        lambda fit: fit.test_terms("lr"),
    ],
)
def test_what_would_ignore_the_design_refuses(call):
    with pytest.raises(oj.ModelError, match=r"survey's design|sampling weights"):
        call(fitted("y ~ a + t"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (LONE, "'stratum' is 2.*domain=.*lone="),
        (NESTED | {"fpc": "b"}, "'b' must have one value in each stratum"),
        (NESTED | {"fpc": 3}, "at least the number sampled"),
        (NESTED | {"fpc": ["psus", "houses"]}, "more stages"),
        ({"strata": "gappy"}, "'gappy' is missing in 30 rows"),
        ({"domain": "b"}, "'b' must be true or false"),
        (NESTED | {"domain": np.arange(960) < 30}, "no degrees of freedom"),
        ({"cluster": np.zeros(960)}, "No stratum has two clusters"),
        ({"replicates": ["a", "b"]}, "method="),
        ({"replicates": ["b", "b"], "method": "brr"}, "multiply them by the weights"),
        ({"replicates": ["w", "gappy"], "method": "brr"}, "'gappy' are missing"),
        ({"replicates": ["w", "w"], "scale": [1, 2, 3]}, "each of the 2 replicates"),
        ({"stratum": "stratum"}, "Did you mean 'strata'"),
    ],
)
def test_faulty_designs_are_refused(options, message):
    with pytest.raises(oj.OrdjaxError, match=message):
        oj.fit("y ~ a", survey_data(), survey=oj.Survey("w", **options))


@pytest.mark.slow
def test_intervals_cover_a_finite_population():
    """Half of each stratum's clusters are drawn, and the strata differ in the effect."""
    rng, row = np.random.default_rng(1), np.arange(4800)
    people = pd.DataFrame({"stratum": row // 480, "psu": row // 40, "a": rng.normal(size=4800)})
    slope = people["stratum"] / 4 + rng.normal(size=120)[people["psu"]] / 2
    people["y"] = np.digitize(slope * people["a"] + rng.logistic(size=4800), [-1, 0, 1])
    truth, survey = oj.fit("y ~ a", people).params["a"], oj.Survey(None, **NESTED, fpc=12)
    covered = 0
    for _ in range(400):
        chosen = rng.permuted(np.arange(120).reshape(10, 12), axis=1)[:, :6]
        fit = oj.fit("y ~ a", people[people["psu"].isin(chosen.ravel())], survey=survey)
        lower, upper = fit.confint().loc["a"]
        covered += lower < truth < upper
    assert 368 <= covered <= 392


def test_lone_strata_outside_a_domain_add_nothing():
    data = survey_data().assign(others=lambda d: d["stratum"] != 2)
    average, certainty = (
        oj.Survey("w", strata="stratum", cluster="merged", lone=lone, domain="others")
        for lone in ("average", "certainty")
    )
    expected = oj.fit("y ~ a", data, survey=certainty).se
    assert_allclose(oj.fit("y ~ a", data, survey=average).se, expected)
    whole = oj.Survey("w", strata="stratum", cluster="merged", lone="average")
    data = data.assign(part=data["stratum"].isin([2, 3, 4]))
    alone = oj.fit("y ~ a", data, survey=replace(whole, domain="part"))
    assert_allclose(oj.fit_many("y ~ a", data, "part", survey=whole).se.iloc[1], alone.se, 1e-5)


def test_lists_may_hold_values_in_place_of_names():
    data = survey_data().assign(first=9, second=6)
    named = oj.Survey("w", strata="stratum", cluster=["psu", "house"], fpc=["first", "second"])
    given = replace(named, cluster=[data["psu"], data["house"].to_numpy()], fpc=[9, 6])
    assert_allclose(*(oj.fit("y ~ a", data, survey=survey).se for survey in (named, given)))
    matrix = np.asarray(jackknife_weights(data))
    forms = (oj.Survey("w", replicates=each, scale=0.75) for each in (matrix, list(matrix.T)))
    assert_allclose(*(oj.fit("y ~ a", data, survey=survey).se for survey in forms))
    data = data.join(columns := pd.DataFrame(matrix).add_prefix("r"))
    forms = (oj.Survey("w", replicates=each, scale=0.75) for each in (matrix, columns.columns))
    assert_allclose(*(oj.fit("y ~ a", data, survey=survey).se for survey in forms))
