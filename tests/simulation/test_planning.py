import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ordjax as oj
from tests.support import PAIR, TREND, sample

CONTROL = [0.30, 0.26, 0.24, 0.20]
NOT_WORSE = {"margin": 0.8, "alternative": "greater", "alpha": 0.025}


@pytest.mark.parametrize("test", ["lr", "wald"])
def test_non_inferiority_against_whitehead(test):
    scenario = oj.Scenario.groups(CONTROL, 1.0)
    whitehead = 12 * stats.norm.ppf([0.975, 0.9]).sum() ** 2 / np.log(0.8) ** 2
    size = oj.sample_size(scenario, 0.9, test=test, **NOT_WORSE)
    assert size == pytest.approx(whitehead / (1 - np.sum(np.power(CONTROL, 3))), rel=0.005)
    mirrored = {"margin": 1.25, "alternative": "less", "alpha": 0.025}
    assert oj.sample_size(scenario, 0.9, test=test, **mirrored) == pytest.approx(size, abs=1)
    simulation = {"test": test, "replicates": 6000, "seed": 0} | NOT_WORSE
    assert oj.sample_size(scenario, 0.9, **simulation) == pytest.approx(size, rel=0.05)
    for ratio, expected in [(1.0, 0.9), (0.8, 0.025), (0.5, 0)]:
        truth = oj.Scenario.groups(CONTROL, ratio)
        close = 3 * np.sqrt(expected * (1 - expected) / 6000) + 1e-3
        for arguments in (simulation, NOT_WORSE):
            found = oj.power(truth, size, **arguments)["power"].item()
            assert found == pytest.approx(expected, abs=close)


@pytest.mark.slow
def test_a_margin_with_many_levels_and_with_two_outcomes():
    for scenario, term in [
        (oj.Scenario.groups(np.full(40, 0.025), 1.1, n=300), "x"),
        (oj.Scenario.groups([CONTROL, [0.5, 0.5]], 1.1, global_odds_ratio=3, n=300), "z:x"),
    ]:
        limit, simulated = (
            oj.power(scenario, term=term, replicates=count, seed=0, **NOT_WORSE)["power"].item()
            for count in (None, 600)
        )
        assert simulated == pytest.approx(limit, abs=0.06)


def test_a_margin_does_not_depend_on_the_units():
    model, powers = oj.Cumulative("y ~ x", levels=range(4)), []
    for unit in (1, 1e5):
        params = dict(oj.Scenario.groups(CONTROL, 1.0).params)
        scenario = oj.Scenario(model, params, pd.DataFrame({"x": [0, unit]}), n=900)
        powers.append(oj.power(scenario, margin=0.8 ** (1 / unit))["power"].item())
    assert powers[0] == pytest.approx(powers[1], rel=1e-4)


def test_what_a_margin_cannot_test_is_refused():
    with pytest.raises(oj.ModelError, match="one coefficient"):
        oj.power(oj.Scenario.groups(CONTROL, 1.5, trend=1.1), **NOT_WORSE)
    with pytest.raises(oj.ModelError, match="no sample size"):
        oj.sample_size(oj.Scenario.groups(CONTROL, 0.7), **NOT_WORSE)
    with pytest.raises(oj.ModelError, match="must be an odds ratio"):
        oj.power(oj.Scenario.groups(CONTROL), margin=-0.2)


@pytest.mark.slow
def test_a_pilot_is_randomised_anew_with_the_effect_to_plan_for():
    data = sample(90)
    data["arm"] = np.where(data["a"] + data["b"] > 2.8, "new", "old")
    fit = oj.fit("y ~ arm + a + g", data)
    effect = {"arm[T.old]": np.log(0.6)}
    kept = oj.Scenario.from_fit(fit, params=effect)
    fresh = oj.Scenario.from_fit(fit, params=effect, randomize="arm")
    assert_allclose(fresh.params, pd.Series(dict(fit.params) | effect))
    crossed = pd.concat([data.assign(arm=arm) for arm in ("new", "old")])
    size = oj.sample_size(fresh, term="arm")
    assert size == oj.sample_size(oj.Scenario(fit.model, fresh.params, crossed), term="arm")
    assert oj.sample_size(kept, term="arm") > 1.8 * size
    for model in (None, "y ~ arm"):
        limit, simulated = (
            oj.power(fresh, size, model=model, term="arm", replicates=count, seed=0)["power"].item()
            for count in (None, 800)
        )
        assert simulated == pytest.approx(limit, abs=0.045)
    uneven = oj.Scenario.from_fit(fit, 300, randomize="arm", allocation={"new": 2, "old": 1})
    assert uneven.sample(0)["arm"].value_counts().to_dict() == {"new": 200, "old": 100}
    with pytest.raises(oj.ModelError, match="Did you mean 'arm\\[T.old\\]'"):
        oj.Scenario.from_fit(fit, params={"arm[T.odl]": 1})


@pytest.mark.parametrize("model", ["y ~ scale(a) + g", TREND, PAIR])
def test_a_scenario_from_the_parts_of_a_fit(model):
    data = sample().assign(a=lambda d: d["a"].mask(d.index < 5))
    fit = oj.fit(model, data)
    with pytest.warns(oj.OrdjaxWarning, match="5"):
        scenario = oj.Scenario(fit.model, fit.params, data)
    assert scenario.n == len(scenario.sample(0)) == 295
    assert_allclose(scenario.probabilities(data[5:]), fit.predict(data[5:]))


def test_a_plan_does_not_ignore_a_pilots_clusters():
    data = sample(400).assign(site=np.arange(400) // 10)
    for options in ({"cluster": "site"}, {"survey": oj.Survey(None, cluster="site")}):
        pilot = oj.fit("y ~ t", data, **options)
        for call in (oj.power, oj.sample_size, oj.study):
            with pytest.raises(oj.ModelError, match="draws independent rows"):
                call(pilot)
    assert_allclose(oj.power(oj.Scenario.from_fit(pilot)), oj.power(oj.fit("y ~ t", data)))


@pytest.mark.parametrize("options", [{"global_odds_ratio": 3}, {"trend": [1, 2]}, {"n": [1, 2, 3]}])
def test_two_groups_refuse_what_they_cannot_use(options):
    with pytest.raises(oj.ModelError, match=next(iter(options))):
        oj.Scenario.groups(CONTROL, 2, **options)


SLOPE = oj.Cumulative("y ~ t", levels=[0, 1, 2]), {"Intercept[>=1]": 0.5, "Intercept[>=2]": -1}


@pytest.mark.parametrize(
    ("slope", "design"),
    [(1.2, lambda n: 1.0 * (np.arange(n) >= 80)), (0.02, lambda n: np.arange(n) / 10)],
    ids=["eighty controls", "month of entry"],
)
def test_a_function_whose_design_depends_on_its_size(slope, design):
    model, params = SLOPE[0], SLOPE[1] | {"t": slope}
    drawn = oj.Scenario(model, params, lambda rng, n: {"t": design(n)}, n=240)

    def of_frame(n):
        return oj.power(oj.Scenario(model, params, {"t": design(n)}))["power"].item()

    assert_allclose(oj.power(drawn, [150, 300])["power"], [of_frame(150), of_frame(300)], 1e-6)
    size = oj.sample_size(drawn, 0.8)
    assert of_frame(size - 3) < 0.8 < of_frame(size + 1)


def test_a_function_that_needs_whole_blocks():
    model, params = SLOPE[0], SLOPE[1] | {"t": 0.5}
    blocks = oj.Scenario(model, params, lambda rng, n: {"t": [0, 1, 1, 0] * (n // 4)}, n=200)
    assert oj.sample_size(blocks) == oj.sample_size(oj.Scenario(model, params, {"t": [0, 1]}))
    pairs = oj.Scenario(model, params, lambda rng, n: {"t": np.arange(n // 2).repeat(2) / 30}, n=90)
    assert (np.diff(oj.power(pairs, [100, 101, 102])["power"]) > 0).all()


@pytest.mark.slow
def test_the_size_for_an_analysis_that_omits_a_drawn_covariate():
    model, params = oj.Cumulative("y ~ t + b", levels=[0, 1, 2]), SLOPE[1] | {"t": 0.4, "b": 1.5}

    def covariates(rng, n):
        return {"t": np.arange(n) % 2, "b": rng.normal(size=n)}

    scenario, test = oj.Scenario(model, params, covariates, n=300), {"model": "y ~ t"}
    size = oj.sample_size(scenario, 0.9, **test)
    simulated = oj.power(scenario, size, replicates=4000, seed=0, **test)["power"].item()
    assert simulated == pytest.approx(0.9, abs=0.02)
