"""Tests, intervals, robust errors, effects and penalties, against the reference cases' further
answers.
"""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from tests.support import case_inputs, cases, extras, fit_case, quietly


def each(key):
    found = extras(key)
    return pytest.mark.parametrize(("name", "answer"), found.items(), ids=list(found))


def ours(name):
    """The reference's name of a parameter, as ordjax spells it."""
    role, _, rest = name.partition(":")
    if role in ("trend", "scale"):
        return f"{rest}[{role}]"
    column, _, cut = (rest if role == "nominal" else name).partition("Y>=")
    return f"{column.rstrip(':') or 'Intercept'}[>={cut}]" if cut else name


def assert_named(found, wanted, rtol=1e-5):
    assert_allclose(found.loc[list(map(ours, wanted))], list(wanted.values()), rtol=rtol, atol=1e-8)


def assert_test(row, wanted):
    assert_allclose([row["statistic"], row["df"]], [wanted["statistic"], wanted["df"]], rtol=2e-5)
    assert row["p"] == pytest.approx(wanted["p"], rel=1e-2)


def refit(name, **changes):
    model, frame, options = case_inputs(cases("cumulative")[name])
    used = frame[quietly(oj.fit, model, frame, **options).residuals().notna()]
    return quietly(oj.fit, replace(model, **changes), used, **options)


@each("profile_95")
def test_profile_intervals(name, answer):
    assert_named(fit_case(name).confint(method="profile"), answer["limits"])


@each("sandwich_hc0")
def test_sandwich(name, answer):
    assert_named(fit_case(name, robust=True).se, answer["se"])


@each("cluster_robust")
def test_clusters(name, answer):
    assert_named(fit_case(name, cluster=answer["cluster"]).se, answer["se"])


@pytest.mark.parametrize(("key", "test"), [("wald_terms", "wald"), ("lr_drop1", "lr")])
def test_terms(key, test):
    for name, answer in extras(key).items():
        table = fit_case(name).test_terms(test)
        assert set(table.index) == set(answer)
        for term, wanted in answer.items():
            assert_test(table.loc[term], wanted)


@each("lr_against_proportional")
def test_between_fits(name, answer):
    fit, extra = fit_case(name), cases("cumulative")[name]["extra"]
    table = oj.compare(fit, refit(name, trend=None, scores=None, nominal=None, scale=None))
    assert_test(table.iloc[1], answer)
    assert_allclose([fit.aic, fit.bic], [extra["aic"], extra["bic"]], rtol=1e-8)


@each("lr_nominal_test")
def test_check_odds(name, answer):
    table = fit_case(name).check_odds()
    for term, wanted in answer.items():
        assert_test(table.loc[term, "proportional vs nominal"], wanted)


@each("brant")
def test_brant(name, answer):
    table = fit_case(name).brant_test()
    for term, wanted in {"overall": answer["omnibus"], **answer["terms"]}.items():
        assert_test(table.loc[term], wanted)


@each("score_test_proportional_odds")
def test_sas_score_test(name, answer):
    assert_test(fit_case(name).score_test(), answer)


@each("average_marginal_effects")
def test_average_marginal_effects(name, answer):
    table = fit_case(name).marginal_effects()
    for variable, wanted in answer["effects"].items():
        assert_allclose(
            table.loc[variable, ["estimate", "se"]].T,
            [wanted["effect"], wanted["se"]],
            rtol=1e-4,
            atol=1e-9,
        )


@each("mean_and_quantiles")
def test_means_and_quantiles(name, answer):
    fit, rows = fit_case(name), case_inputs(cases("cumulative")[name])[1].iloc[answer["rows"]]
    assert_allclose(
        fit.mean(rows)[["estimate", "se"]].T, [answer["mean"], answer["mean_se"]], rtol=1e-5
    )
    for interpolate, key in ((False, "quantiles_discrete"), (True, "quantiles_interpolated")):
        table = fit.quantiles(rows, answer["q"], interpolate=interpolate)
        assert_allclose(table["estimate"], np.ravel(answer[key]), rtol=1e-5)
        assert table.eval("lower <= estimate <= upper").all()


@each("ridge")
def test_ridge(name, answer):
    fit = fit_case(name, penalty=oj.Ridge(answer["lambda"]))
    assert_named(fit.params, answer["estimate"])
    assert_named(fit.se, answer["se"])
    assert fit.loglik == pytest.approx(answer["loglik_unpenalised"], rel=1e-8)


@each("bias_reduced")
def test_firth(name, answer):
    fit = fit_case(name, penalty=oj.Firth())
    assert_named(fit.params, answer["mean"]["estimate"])
    assert_named(fit.se, answer["mean"]["se"])
