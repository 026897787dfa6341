import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ordjax as oj
from tests.support import quietly

CONTROL = [0.30, 0.26, 0.24, 0.20]
MODEL = oj.Cumulative("y ~ x + a", levels=range(4))
PARAMS = {"Intercept[>=1]": 1, "Intercept[>=2]": 0, "Intercept[>=3]": -1, "x": 0.5, "a": 0.3}


def covariates(rng, n):
    site = np.arange(n) % 20
    columns = {"site": site, "x": site % 2, "region": site % 4, "w": 1 + site % 3}
    return columns | {"a": rng.normal(size=n)}


def cluster_trial(rng, effect=0.0):
    site = np.arange(600) // 15
    latent = effect * (site % 2) + rng.normal(size=40)[site] + rng.logistic(size=600)
    return {"site": site, "x": site % 2, "y": np.digitize(latent, [-1, 0, 1])}


@pytest.mark.slow
def test_a_cluster_randomised_study_holds_its_size_only_with_clusters():
    plain, clustered = (
        oj.study(cluster_trial, 500, 0, models="y ~ x", true={"x": 0}, cluster=cluster)
        .summary()
        .loc[("y ~ x", "x")]
        for cluster in (None, "site")
    )
    assert plain["power"] > 0.2
    assert clustered["power"] == pytest.approx(0.05, abs=0.025)
    assert clustered["coverage"] == pytest.approx(1 - clustered["power"])


@pytest.mark.parametrize(
    "errors",
    [
        {"robust": True},
        {"cluster": "site"},
        {"survey": oj.Survey("w", strata="region", cluster="site")},
    ],
    ids=["robust", "cluster", "survey"],
)
@pytest.mark.parametrize("design", ["table", "fixed", "drawn"])
@pytest.mark.parametrize("looks", [None, pytest.param([120, 200], marks=pytest.mark.slow)])
def test_a_replicate_has_the_errors_of_its_own_fit(design, errors, looks):
    fixed = pd.DataFrame(covariates(np.random.default_rng(0), 20 if design == "table" else 200))
    scenario = oj.Scenario(MODEL, PARAMS, covariates if design == "drawn" else fixed, n=200)
    study = oj.study(scenario, 3, 0, looks=looks, **errors)
    batch, own = study.summary(), study.summary(lambda fit: fit.tidy())
    assert_allclose(batch, own, rtol=1e-4, atol=1e-6)
    for run, fits in zip(study.runs.values(), study.fits.values(), strict=True):
        fit = quietly(run.own_fit, 2)
        assert_allclose(fits.se.loc[2], fit.se, rtol=1e-5)
        assert fits.df_residual[2] == fit.df_residual


def test_a_study_of_non_inferiority_has_the_power_that_power_gives():
    scenario, test = oj.Scenario.groups(CONTROL, 1.0, n=500), {"margin": 0.8, "alpha": 0.025}
    study = oj.study(scenario, 2000, 0, lr=True, alternative="greater", **test)
    for kind, column in [("wald", "power"), ("lr", "power_lr")]:
        power = oj.power(
            scenario, test=kind, replicates=2000, seed=0, alternative="greater", **test
        )
        assert study.summary()[column].iloc[-1] == power["power"].item()
    assert study.summary("odds_ratios")["power"].iloc[0] == study.summary()["power"].iloc[-1]
    assert (
        oj.study(scenario, 2000, 0, alternative="less", **test).summary()["power"].iloc[-1] < 1e-3
    )


@pytest.mark.slow
def test_a_group_sequential_rule_holds_its_size():
    z = oj.study(oj.Scenario.groups(CONTROL, 1.0, n=150), 4000, 0, looks=[100, 200, 300]).z("x")
    assert list(z) == [100, 200, 300]
    assert_allclose(z.corr()[300], np.sqrt([1 / 3, 2 / 3, 1]), atol=0.03)
    assert (z.abs() > 2.289).any(axis=1).mean() == pytest.approx(0.05, abs=0.011)  # Pocock's bound.


def test_a_users_frames_are_fitted_as_they_come():
    def draw(rng):
        n = rng.integers(90, 110)
        x = np.where(rng.random(n) < 0.05, np.nan, rng.normal(size=n))
        return pd.DataFrame({"x": x, "y": np.digitize(x / 2 + rng.logistic(size=n), [-1, 0, 3.5])})

    study = oj.study(
        draw, range(5, 15), 0, models="y ~ x", true={"x": 0.5}, looks=[50, 90], lr=True
    )
    own = [oj.fit("y ~ x", draw(np.random.default_rng([0, i]))[:50]) for i in range(5, 15)]
    assert_allclose(study.z("x")[50], [fit.params["x"] / fit.se["x"] for fit in own], 1e-5)
    table = study.summary().xs("x", level="parameter")
    assert table["power_lr"].iloc[0] == np.mean([f.test_terms("lr")["p"] < 0.05 for f in own])
    assert "were dropped" in repr(study)
    ratios = study.summary("odds_ratios").xs("x[>=1]", level="quantity")
    assert_allclose(ratios[["true", "power"]], table[["true", "power"]].assign(true=np.exp(0.5)))
    both = study.summary(lambda fit: fit.params[["x", "Intercept[>=1]"]])
    assert_allclose(both["true"], [0.5, np.nan] * 2)
    assert study.summary(lambda fit: fit.params["x"] * fit.nobs)["true"].isna().all()
    with pytest.raises(oj.ModelError, match="Did you mean 'x'"):
        oj.study(draw, 2, models="y ~ x", true={"xx": 1})
    with pytest.raises(oj.ModelError, match="one argument"):
        oj.study(covariates, 2, models="y ~ x")
    with pytest.raises(oj.DataError, match="too few for a look"):
        oj.study(draw, 2, models="y ~ x", looks=[200])


def test_a_function_gets_a_fit_or_the_parameters():
    study = oj.study(oj.Scenario.groups(CONTROL, 2.0, n=100), 20, 0)
    by_name = study.summary(lambda p: jnp.exp(p["x"])).iloc[0]
    of_fit = study.summary(lambda fit: np.exp(fit.params["x"])).iloc[0]
    table = study.summary(lambda fit: fit.odds_ratios().iloc[:1]).iloc[0]
    for found in (of_fit, table):
        assert_allclose(found[["true", "mean", "mse"]], by_name[["true", "mean", "mse"]], 1e-5)
    assert np.isnan(of_fit["coverage"])
    assert study.summary(lambda fit: fit.params["x"] > 2 * fit.se["x"])["true"].isna().all()
    assert_allclose(table[["coverage", "power"]], study.summary().iloc[-1][["coverage", "power"]])
    treated = study.summary(lambda fit: fit.predict({"x": [1]}).iloc[0])
    assert treated["true"].iloc[0] == pytest.approx(1 / (1 + 2 * 0.7 / 0.3))
    assert stats.norm.sf(abs(treated["bias"] / treated["bias_mcse"])).min() > 1e-3
