"""Fits of real and hard data, against answers computed elsewhere."""

import re
import warnings
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from tests.support import case_inputs, cases, extras, fit_case, quietly

EVERY = [(kind, name) for kind in ("cumulative", "global_odds", "hard") for name in cases(kind)]


@pytest.mark.parametrize(("kind", "name"), EVERY)
def test_case(kind, name):
    case = cases(kind)[name]
    (model, frame, options), expect = case_inputs(case), case["expect"]
    if "refused" in expect:
        with pytest.raises(oj.DataError) as error:
            oj.fit(model, frame, **options)
        assert all(word in str(error.value) for word in expect["refused"])
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = oj.fit(model, frame, **options)
    warned = " ".join(str(warning.message) for warning in caught)
    if "no_finite_estimate" in expect:
        assert fit.status == "separated"
        for term in expect["no_finite_estimate"]:
            assert term in warned
            assert fit.tidy().query("term == @term")["p"].isna().any()
    elif "valid_probabilities" in expect:
        assert fit.status == "boundary"
        assert model.nominal in warned
        assert fit.predict(frame).min(axis=None, skipna=False) >= 0
        assert fit.loglik == pytest.approx(expect["loglik_constrained"], abs=1e-6)
    else:
        check_estimates(fit, frame, expect)


def ours(name, outcomes):
    """The reference's name of a parameter, as ordjax spells it."""
    for pattern, spelling in [
        (r"^Y>=(.*)", r"Intercept[>=\1]"),
        (r"^nominal:(.*):Y>=(.*)", r"\1[>=\2]"),
        (r"(^|:)(trend|scale):(.*)", r"\1\3[\2]"),
        (r"^association:trend$", "association:Intercept[trend]"),
        (r"^association:row\[", f"association:Intercept[{outcomes[0]}"),
        (r"^association:col\[", f"association:Intercept[{outcomes[-1]}"),
    ]:
        name = re.sub(pattern, spelling, name)
    return name


def check_estimates(fit, frame, expect):
    assert fit.status == "converged"
    assert fit.loglik == pytest.approx(expect["loglik"], rel=1e-8)
    assert fit.nobs == pytest.approx(expect["nobs"], rel=1e-12, abs=0)
    outcomes = [margin.formula.split("~")[0].strip(" `") for margin in fit.model.margins]
    by_name = {ours(wanted["name"], outcomes): wanted for wanted in expect["params"]}
    assert expect.get("params_partial") or set(fit.params.index) == set(by_name)
    for name, wanted in by_name.items():
        assert fit.params[name] == pytest.approx(
            wanted["estimate"], rel=1e-5, abs=1e-5 * min(wanted["se"], 1)
        )
        assert fit.se[name] == pytest.approx(wanted["se"], rel=1e-4)
    assert all(word in " ".join(fit.notes) for word in expect.get("mentions", []))
    if rows := expect.get("predict", {}).get("rows"):
        wanted = np.reshape(expect["predict"]["probabilities"], (len(rows), -1))
        assert_allclose(fit.predict(frame.iloc[rows]), wanted, atol=1e-5)


def check_test(test, wanted):
    assert_allclose([test["statistic"], test["df"]], [wanted["statistic"], wanted["df"]], rtol=1e-6)
    assert test["p"] == pytest.approx(wanted["p"], rel=1e-3, abs=0)


@pytest.mark.parametrize("name", extras("lr_against_intercepts_only"))
def test_against_the_intercepts_alone(name):
    check_test(fit_case(name).null_test(), extras("lr_against_intercepts_only")[name])


@pytest.mark.parametrize("name", extras("lr_scale_test"))
def test_adding_a_scale_term(name):
    model, frame, options = case_inputs(cases("cumulative")[name])
    for term, wanted in extras("lr_scale_test")[name].items():
        scaled = quietly(oj.fit, replace(model, scale=term), frame, **options)
        check_test(oj.compare(fit_case(name), scaled).iloc[1], wanted)
