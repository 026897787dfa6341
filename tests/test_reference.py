"""Fits of real and hard data, against answers computed elsewhere."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from tests.support import case_inputs, cases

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


def check_estimates(fit, frame, expect):
    assert fit.status == "converged"
    assert fit.loglik == pytest.approx(expect["loglik"], rel=1e-8)
    assert fit.nobs == expect.get("nobs", fit.nobs)
    assert expect.get("params_partial") or len(fit.params) == len(expect["params"])
    for wanted in expect["params"]:
        nearest = (abs(fit.params - wanted["estimate"]) + abs(fit.se - wanted["se"])).idxmin()
        assert fit.params[nearest] == pytest.approx(
            wanted["estimate"], rel=1e-5, abs=1e-5 * min(wanted["se"], 1)
        )
        assert fit.se[nearest] == pytest.approx(wanted["se"], rel=1e-4)
    assert all(word in " ".join(fit.notes) for word in expect.get("mentions", []))
    if rows := expect.get("predict", {}).get("rows"):
        wanted = np.reshape(expect["predict"]["probabilities"], (len(rows), -1))
        assert_allclose(fit.predict(frame.iloc[rows]), wanted, atol=1e-5)
