import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import ordjax as oj
from tests.support import PAIR, sample

CONTROL = [0.30, 0.26, 0.24, 0.20]
ASSOCIATIONS = [(0, 0), (1, 0), (2, 0), (0, 1), (1, 1), (2, 1), (0, 2), (1, 2)]


def paper_scenarios():
    """Tables 4 and 5 of the global odds paper, with the intercepts inferred from Table 5."""
    controls = -np.diff(
        special.expit([[-1.8121, -2.7629], [-1.4820, -2.6990]]), prepend=1, append=0
    )
    return [
        oj.Scenario.groups(controls, np.exp(2), global_odds_ratio=np.exp([a, a + b]), n=300)
        for a, b in ASSOCIATIONS
    ]


def test_table_5_true_probabilities():
    # Its columns depend on the treated group's log odds ratio alone. It numbers levels from the
    # top.
    printed = {
        0: [10.56, 9.37, 11.87, 7.60, 6.74, 8.54, 15.05, 13.35, 16.92],
        1: [15.51, 9.11, 7.18, 7.90, 7.47, 7.51, 9.79, 12.89, 22.64],
        2: [20.20, 7.90, 3.70, 7.48, 9.49, 5.91, 5.52, 12.07, 27.72],
        3: [24.06, 6.09, 1.65, 6.46, 12.41, 4.02, 2.68, 10.97, 31.67],
    }
    for scenario, setting in zip(paper_scenarios(), ASSOCIATIONS, strict=True):
        assert (100 * scenario.probabilities().loc[1][::-1]).round(2).tolist() == printed[
            sum(setting)
        ]


@pytest.mark.slow
def test_table_4_within_monte_carlo_error():
    models = {"GOM": oj.GlobalOdds("y ~ x", "z ~ x", "x"), "POM": "y ~ x", "POMc": "y ~ x + z"}
    found = oj.study(paper_scenarios(), 2000, 0, models=models)
    table = (
        found.summary()
        .query("parameter in ['x', 'y:x']")
        .droplevel("parameter")
        .swaplevel()
        .sort_index()
    )
    printed = {
        "GOM": (
            [0.012, 0.012, 0.012, 0.011, 0.012, 0.012, 0.011, 0.012],
            [0.041] + [0.040] * 7,
            [95.4, 94.6, 94.4, 95.8, 95.0, 95.6, 95.4, 95.6],
        ),
        "POM": ([0.012] * 8, [0.041] * 8, [95.2] * 8),
        "POMc": (
            [0.012, -0.396, -0.702, -0.325, -0.62, -0.857, -0.559, -0.775],
            [0.048, 0.202, 0.542, 0.149, 0.433, 0.797, 0.360, 0.662],
            [95.0, 53.0, 13.2, 64.8, 22.2, 6.2, 28.0, 10.4],
        ),
    }
    for model, (bias, mse, coverage) in printed.items():
        for name, values in {
            "bias": bias,
            "mse": mse,
            "coverage": np.divide(coverage, 100),
        }.items():
            # The paper's 500 data sets have twice our error.
            assert (
                abs(table.loc[model, name] - values)
                < 3 * np.sqrt(5) * table.loc[model, f"{name}_mcse"]
            ).all()
    assert (found.counts.sum(axis=1) == 2000).all()


@pytest.mark.slow
def test_the_power_crossover():
    for factor, proportional, trend in [
        (1, 0.499, 0.400),
        (1.2, 0.812, 0.796),
        (1.25, 0.863, 0.870),
        (1.4, 0.955, 0.979),
    ]:
        scenario = oj.Scenario.groups(CONTROL, 1.5, trend=factor, n=150)
        for model, expected in (("y ~ x", proportional), (None, trend)):
            # The figures leave out the sandwich's share under the proportional model.
            close = 2e-3 if model else 6e-4
            assert oj.power(scenario, model=model)["power"].item() == pytest.approx(
                expected, abs=close
            )
            simulated = oj.power(scenario, model=model, replicates=4000, seed=0).iloc[0]
            assert simulated["power"] == pytest.approx(expected, abs=0.008 + 3 * simulated["mcse"])


@pytest.mark.parametrize("test", ["lr", "wald"])
def test_sample_size_against_whitehead(test):
    scenario = oj.Scenario.groups(CONTROL, 1.5)
    whitehead = (
        12
        * stats.norm.ppf([0.975, 0.9]).sum() ** 2
        / np.log(1.5) ** 2
        / (1 - (scenario.probabilities().mean() ** 3).sum())
    )
    size = oj.sample_size(scenario, 0.9, test=test)
    assert size == pytest.approx(whitehead, rel=0.015)
    assert (oj.power(scenario, [size - 1, size], test=test)["power"] >= 0.9).tolist() == [
        False,
        True,
    ]
    assert oj.sample_size(scenario, 0.9, test=test, replicates=4000, seed=0) == pytest.approx(
        size, rel=0.05
    )


def test_derived_quantities_and_both_tests():
    found = oj.study(oj.Scenario.groups(CONTROL, 1.5, trend=1.2, n=400), 2000, 0, lr=True)
    ratios, chances, table = (
        found.summary("odds_ratios"),
        found.summary("probabilities"),
        found.summary(),
    )
    assert_allclose(ratios["true"], [1.5, 1.8, 2.16])
    assert_allclose(chances["true"][:4], CONTROL)
    assert_allclose([*ratios["coverage"], *chances["coverage"]], 0.95, atol=0.02)
    assert found.summary(lambda p: jnp.exp(p["x"] + p["x[trend]"]))["mean"].item() == pytest.approx(
        ratios["mean"].iloc[1]
    )
    assert table["power_lr"].iloc[-1] == pytest.approx(table["power"].iloc[-1], abs=0.02)


def test_failed_replicates_are_counted():
    scenario = oj.Scenario.groups([0.50, 0.40, 0.092, 0.008], 1.5, trend=2, n=50)
    found = oj.study(scenario, 4000, 0, constrain=False)
    assert found.summary()["failed"].iloc[2] / 4000 == pytest.approx(0.063, abs=0.02)
    assert 0 < found.counts["separated"].item() == found.summary()["failed"].iloc[-1] < 60


def test_a_fit_and_random_covariates_as_scenarios():
    fit = oj.fit("y ~ a + g", sample())
    table = oj.study(fit, 200, 0).summary().droplevel(0)
    assert_allclose(table["true"], fit.params)
    assert_allclose(np.sqrt(table["mse"]), fit.se, rtol=0.2)
    drawn = oj.Scenario(
        oj.Cumulative("y ~ a", levels=["lo", "hi"]),
        {"Intercept[>=hi]": 0, "a": 0},
        lambda rng, n: {"a": rng.normal(size=n)},
        n=200,
    )
    pd.testing.assert_frame_equal(drawn.sample(1), drawn.sample(1))
    assert oj.study(drawn, 250, 0).summary()["mse"].iloc[1] == pytest.approx(4 / 200, rel=0.25)


def test_impossible_scenarios_are_refused():
    with pytest.raises(oj.ModelError, match="at x = 1, level 1 has the probability -"):
        oj.Scenario.groups(CONTROL, 1.5, trend=3)
    with pytest.raises(oj.ModelError, match="needs finite values for 'x'"):
        oj.Scenario(oj.Cumulative("y ~ x", levels=[0, 1]), {"Intercept[>=1]": 0}, {"x": [0, 1]})


def test_latent_distributions():
    latent, cuts = oj.latent, np.array([5.0, 10, 15])
    assert_allclose(
        np.exp(latent.log_odds_ratio(cuts, stats.logistic(10, 2), stats.logistic(10, 1))),
        [0.08, 1, 12.18],
        atol=0.005,
    )
    assert_allclose(
        latent.log_odds_ratio(cuts, stats.expon(0, 2), stats.expon()),
        np.log(np.expm1(cuts) / np.expm1(cuts / 2)),
    )
    exposed = latent.latent_from_trend((6.25, -0.25), (10, 1), 2)
    assert_allclose(exposed, [10 * (1 + 0.625 * 2) / 1.5, 1 / 1.5])
    assert_allclose(latent.trend_from_latent(exposed, (10, 1), 2), [6.25, -0.25])
    assert_allclose(latent.trend_from_latent(([2, 4], 2), (0, 1)).beta, [1, 2])
    assert_allclose(
        latent.log_odds_ratio([0, 1], stats.Normal(mu=1), stats.Normal()),
        latent.log_odds_ratio([0, 1], stats.norm(1), stats.norm()),
    )
    with pytest.raises(oj.ModelError, match="-4 < x"):
        latent.latent_from_trend((6.25, -0.25), (10, 1), -4)
    (a, b), (c, d) = table = latent.plackett_table([0.3, 0.7], [0.6, 0.4], 10)
    assert_allclose(
        [a * d / b / c, *table.sum(1), latent.departure(0.3, 0.6, 10)], [10, 0.3, 0.7, a - 0.18]
    )


@pytest.mark.parametrize(("outcomes", "odds_ratio"), [(3, 2), (2, [2, 3, 4]), (2, [2])])
def test_two_groups_refuse_lists_of_other_lengths(outcomes, odds_ratio):
    with pytest.raises(oj.ModelError, match="each of two outcomes"):
        oj.Scenario.groups([[0.5, 0.5]] * outcomes, odds_ratio)


def test_labelled_arguments_are_read_by_their_labels():
    control = pd.Series({2: 0.5, 3: 0.4, 1: 0.1})
    given = oj.Scenario.groups(control, 2, n=pd.Series({1: 60, 0: 30}))
    plain = oj.Scenario.groups([0.1, 0.5, 0.4], 2, n=[30, 60])
    assert given.sample(0).equals(plain.sample(0))
    pair = oj.Scenario.groups({"z": [0.5, 0.5], "y": control}, {"z": 2, "y": 1})
    assert_allclose(pair.params[["y:x", "z:x"]], np.log([1, 2]))
    study = oj.study(plain, 5, 0)
    assert_allclose(study.summary(true=plain.params[::-1])["true"], plain.params)
    with pytest.raises(oj.ModelError, match="order of their frequency"):
        oj.Scenario.groups(pd.Series(["bad", "good", "good"]).value_counts(normalize=True))


def test_a_scenario_and_a_summary_say_what_they_leave_out():
    data = sample()
    with pytest.warns(oj.OrdjaxWarning, match="lack an outcome"):
        oj.Scenario.from_fit(oj.fit(PAIR, data.assign(z=data["z"][:100])))
    study = oj.study(oj.Scenario.groups([0.5, 0.5]), 5, 0, margin=0.8)
    with pytest.warns(oj.OrdjaxWarning, match="margin does not apply"):
        study.summary(lambda p: p["x"])
