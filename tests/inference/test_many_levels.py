"""The linear-time paths of an outcome with many levels, against plain ones."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax.fitting import interpolation
from tests.support import quietly, sample


def continuous(rows):
    data = sample(rows)
    return data.assign(
        y=data["a"] + np.random.default_rng(1).logistic(size=rows) * np.exp(data["t"] / 3)
    )


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("y ~ a + np.log(b) + g + t", {}),
        (oj.Cumulative("y ~ a + np.log(b) + g", link="loglog", scale="t"), {"robust": True}),
        (oj.Cumulative("y ~ a + b + g", trend="t"), {}),
    ],
    ids=["plain", "scale", "trend"],
)
@pytest.mark.slow
def test_nodes_stand_for_the_cuts(model, options, monkeypatch):
    fit = quietly(oj.fit, model, continuous(1500), **options)

    def results():
        tables = fit.marginal_effects(), fit.treatment_effect("t"), fit.mean()
        return np.vstack([table[["estimate", "se"]] for table in tables])

    at_nodes = results()
    monkeypatch.setattr(interpolation, "_FROM_CUTS", 10**9)
    assert_allclose(at_nodes, results(), rtol=1e-6, atol=1e-8)
    assert not np.array_equal(at_nodes, results())


@pytest.mark.parametrize("options", [{}, {"robust": True}, {"cluster": np.arange(300) % 37}])
def test_errors_at_one_cut_are_the_covariances(options):
    data = continuous(300).round(1)
    fit = oj.fit("y ~ a + t", data, **options)
    assert_allclose(fit.se, np.sqrt(np.diag(fit.cov)), rtol=1e-7)
    level = np.sort(data["y"].unique())[20]
    contrast = fit.contrast({f"Intercept[>={level}]": 1, "a": 0.5, "t": 1}).iloc[0]
    table = fit.exceedance({"a": 0.5, "t": 1}, level).iloc[0]
    assert_allclose(
        np.log(table / (1 - table)), contrast[["estimate", "lower", "upper"]], rtol=1e-7
    )


@pytest.mark.slow
def test_memory_grows_with_the_levels_and_no_faster():
    data = continuous(30_000)
    fit = oj.fit("y ~ a + np.log(b) + t", data, cluster=data.index // 2)
    tracemalloc.start()
    try:
        (
            fit.contrast(["a - t", f"`{fit.params.index[7]}` + a"]),
            fit.delta(lambda p: p["a"] / p["t"]),
        )
        fit.marginal_effects(), fit.treatment_effect("t"), fit.mean(), fit.odds_ratios()
        fit.exceedance(data, 0.0), fit.quantiles(interpolate=True), fit.test_terms()
        assert tracemalloc.get_traced_memory()[1] < 300e6  # A square of the levels is 7,200e6.
    finally:
        tracemalloc.stop()


def test_calls_that_widen_a_model_obey_the_limits():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"y": rng.integers(30, size=3000), "g": pd.Categorical(rng.integers(110, size=3000))}
    )
    fit = oj.fit("y ~ g", data)
    for call in (fit.check_odds, fit.score_test, fit.brant_test):
        with pytest.raises(oj.ModelError, match="limits are 3,000"):
            call()
