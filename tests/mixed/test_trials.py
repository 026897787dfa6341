"""Scenarios, studies and power under random effects."""

import numpy as np
import pandas as pd
import pytest
import scipy
from numpy.testing import assert_allclose

import ordjax as oj
from tests.mixed.test_fitting import visits
from tests.support import quietly

slow = pytest.mark.slow
MODEL = oj.Cumulative("y ~ arm + (1 | site)", levels=range(3))
PARAMS = {"Intercept[>=1]": 0.5, "Intercept[>=2]": -1, "arm": 0.6, "sd(Intercept|site)": 0.6}
SITES = pd.DataFrame({"site": [1, 2], "arm": [0, 1]})


def by_site(n=600, **params):
    return oj.Scenario(MODEL, PARAMS | params, SITES, weights=[10, 10], n=n)


def drawn_sites(rng, n):
    site = np.arange(n) // 10
    return {"site": site, "arm": site % 2, "region": site // 2}


def test_a_design_grows_by_whole_groups():
    sample = by_site().resized(404).sample(0)
    assert sample.groupby("site").size().tolist() == [10] * 40
    assert sample.groupby("site")["arm"].mean().value_counts().to_dict() == {0: 20, 1: 20}


@slow
def test_a_smaller_design_keeps_arms_that_alternate():
    data = visits()
    for model in ("y ~ x + arm + (1 | id)", "y ~ x + arm"):
        scenario = oj.Scenario.from_fit(oj.fit(model, data.sort_values("time", kind="stable")), 150)
        assert scenario.sample(0)["arm"].mean() == pytest.approx(0.5, abs=0.01)


@slow
@pytest.mark.parametrize(
    "model",
    [
        "y ~ x + time + (1 + time | id)",
        "nested ~ x + (1 | site/id)",
    ],
)
def test_a_large_sample_gives_the_parameters_back(model):
    pilot = quietly(oj.fit, model, data := visits(slope=0.5))
    scenario = oj.Scenario(pilot.model, pilot.params, data, n=2000)
    fit = quietly(oj.fit, model, scenario.sample(0))
    assert (abs(fit.params - pilot.params) / fit.se).max() < 3.5


def test_a_pilots_groups_are_randomised_as_they_were():
    data = visits().assign(period=lambda d: d["time"] % 2)
    pilot = oj.fit("nested ~ arm + period + (1 | site/id)", data)
    scenario = oj.Scenario.from_fit(pilot, 600, randomize="arm", allocation={0: 1, 1: 2})
    one, other = scenario.sample(0), scenario.sample(1)
    assert (one["arm"] != other["arm"]).any() and one["id"].nunique() == 120
    assert (one.groupby("id")["arm"].nunique() == 1).all()
    assert_allclose(one.groupby("site")["arm"].mean(), 2 / 3)
    within = oj.Scenario.from_fit(pilot, randomize="period", params={"sd(Intercept|site)": 0})
    assert set(within.sample(0).groupby("id")["period"].sum()) == {2, 3}
    assert within.params["sd(Intercept|site:id)"] == pilot.params["sd(Intercept|site:id)"]


@pytest.mark.parametrize(
    "options", [{}, {"robust": True}, {"cluster": "region", "looks": [200, 400]}]
)
def test_a_replicate_is_its_own_fit(options):
    study = oj.study(oj.Scenario(MODEL, PARAMS, drawn_sites, n=400), 2, 0, **options)
    for run, fits in zip(study.runs.values(), study.fits.values(), strict=True):
        own = quietly(run.own_fit, 1)
        assert_allclose([fits.params.loc[1], fits.se.loc[1]], [own.params, own.se], rtol=2e-3)
        assert fits.df_residual[1] == own.df_residual
        assert own.nobs == 10 * len(own.random_effects())


def test_what_an_analysis_without_the_effects_estimates_is_not_the_truth():
    study = oj.study(by_site(), 3, 0, models={"mixed": MODEL, "plain": "y ~ arm"}, lr=True)
    table = study.summary()
    assert_allclose(table["true"], [*PARAMS.values(), np.nan, np.nan, np.nan])
    assert (
        table.loc[("mixed", "sd(Intercept|site)"), ["coverage", "power", "power_lr"]].isna().all()
    )
    assert_allclose(study.summary("odds_ratios")["true"], [np.exp(0.6)] * 2 + [np.nan] * 2)
    averaged = study.summary("probabilities")
    assert_allclose(averaged["mean"], averaged["true"], atol=0.06)


def test_a_deviation_of_zero_counts_as_an_estimate():
    table = oj.study(by_site(200, **{"sd(Intercept|site)": 0}), 8, 0).summary().iloc[-1]
    assert table["failed"] == 0 and table["median"] < 0.2


@slow
def test_power_agrees_with_a_plain_loop_of_fits():
    """In 1,200 trials drawn in NumPy and fitted by oj.fit, Wald's test rejected in 79.25%."""
    large_sample = oj.power(by_site(), test="wald", model="y~arm+(1|site)")
    assert large_sample["groups"].item() == 60
    assert large_sample["power"].item() == pytest.approx(0.7925, abs=0.03)
    simulated = oj.power(by_site(), test="wald", replicates=200, seed=0)
    assert simulated["power"].item() == pytest.approx(0.7925, abs=0.075)


@slow
def test_large_sample_power_without_a_variance_is_the_fixed_models():
    mixed = by_site(arm=0.35, **{"sd(Intercept|site)": 0})
    fixed = oj.Scenario(oj.Cumulative("y ~ arm", levels=range(3)), mixed.params[:3], SITES, n=600)
    shift = scipy.special.ndtri(oj.power(fixed, test="wald")["power"].item()) + 1.95996
    df = mixed.group_count - 2
    expected = scipy.stats.nct.sf(scipy.stats.t.ppf(0.975, df), df, shift)
    assert_allclose(oj.power(mixed, test="wald")["power"], expected, atol=0.006)
    size = oj.sample_size(by_site())
    assert size % 10 == 0
    assert size == pytest.approx(
        oj.sample_size(oj.Scenario(MODEL, PARAMS, drawn_sites, n=200)), abs=20
    )


def test_refusals():
    slopes = oj.Cumulative("y ~ (1 + time + x | id)", levels=[0, 1])
    params = {"Intercept[>=1]": 0} | {f"sd({name}|id)": 1 for name in ("Intercept", "time", "x")}
    params |= {f"cor({pair}|id)": -0.9 for pair in ("Intercept,time", "Intercept,x", "time,x")}
    crossed = quietly(oj.fit, "crossed ~ x + (1 | id) + (1 | item)", visits())
    for call, message in [
        (lambda: by_site(**{"sd(Intercept|site)": -1}), "cannot be negative"),
        (lambda: oj.Scenario(slopes, params, visits()), "all those correlations"),
        (lambda: oj.Scenario(MODEL, PARAMS, SITES.assign(site=[1, None])), "must be complete"),
        (lambda: oj.study(oj.Scenario(MODEL, PARAMS, SITES, n=50), 2), "single row"),
        (lambda: oj.study(by_site(), 2, survey=oj.Survey(None, cluster="site")), "not supported"),
        (lambda: oj.power(by_site(), model="y ~ arm"), "replicates="),
        (lambda: oj.power(crossed), "replicates="),
        (lambda: oj.power(crossed, 600, replicates=2), "either factor"),
    ]:
        with pytest.raises(oj.OrdjaxError, match=message):
            call()


BY_SITE = oj.Cumulative("y ~ arm + (1 | site)", levels=[0, 1, 2])
CUTS = {"Intercept[>=1]": 0.5, "Intercept[>=2]": -1}


def unequal_sites(seed):
    sizes = np.ceil(np.random.default_rng(seed).lognormal(3, 0.7, 30))
    sites = pd.DataFrame({"site": range(30), "arm": [0, 1] * 15})
    params = CUTS | {"arm": 0.8, "sd(Intercept|site)": 0.3}
    return oj.Scenario(BY_SITE, params, sites, weights=sizes)


@pytest.mark.parametrize("seed", range(3))
def test_unequal_groups_grow_to_the_nearest_size_with_balanced_arms(seed):
    scenario, wanted = unequal_sites(seed), np.arange(150, 2000, 130)
    resized = [scenario.resized(n) for n in wanted]
    sizes = np.array([each.n for each in resized])
    assert (np.diff(sizes) >= 0).all()
    assert (abs(sizes - wanted) <= scenario.group_sizes().max() / 2).all()
    assert [scenario.resized(n).n for n in sizes] == sizes.tolist()
    for each in resized:
        assert np.ptp(each.covariates["arm"].value_counts()) <= 1


@pytest.mark.slow
def test_the_sample_size_of_unequal_groups_has_its_power():
    scenario = unequal_sites(1)
    simulated = oj.power(scenario, oj.sample_size(scenario, 0.8), replicates=500, seed=0)
    assert simulated["power"].item() == pytest.approx(0.81, abs=0.05)


@pytest.mark.slow
def test_groups_that_grow_can_reach_a_power_slowly():
    def sites(rng, n):
        return {"site": np.arange(n) % 40, "arm": np.arange(n) % 2}

    scenario = oj.Scenario(BY_SITE, CUTS | {"arm": 0.5, "sd(Intercept|site)": 0.5}, sites, n=600)
    size = oj.sample_size(scenario, 0.8)
    assert oj.power(scenario, size)["power"].item() == pytest.approx(0.8, abs=0.015)
