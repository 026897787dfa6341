"""The size of each test and the coverage of each interval, by seeded simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ordjax as oj
from tests.support import quietly

pytestmark = pytest.mark.slow
CUTS, REPLICATES = np.array([-1.0, 0.0, 1.2]), 600


def trial(rng, rows=400, cluster_sd=0.0):
    """x and b act. The column `null` does not, and z is associated with y through a constant."""
    site = np.arange(rows) // 10
    data = pd.DataFrame(
        {"x": site % 2, "b": rng.normal(size=rows), "null": rng.normal(size=rows), "site": site}
    )
    # A normal copula within sites keeps each row's own distribution logistic.
    noise = cluster_sd * rng.normal(size=rows)[site] + np.sqrt(1 - cluster_sd**2) * rng.normal(
        size=rows
    )
    latent = 1.2 * data["x"] + 1.5 * data["b"] + stats.logistic.ppf(stats.norm.cdf(noise))
    return data.assign(
        y=np.digitize(latent, CUTS), z=rng.integers(3, size=rows), w=rng.uniform(1, 9, rows)
    )


def above(x, b):
    return stats.logistic.cdf(1.2 * x + 1.5 * np.asarray(b)[..., None] - CUTS)


def assert_rates(events, rate):
    """Each column's share is within 3.3 binomial standard errors of the rate."""
    table = pd.DataFrame(events)
    shares = table.mean()
    assert table.notna().all(axis=None)
    assert dict(shares[abs(shares - rate) > 3.3 * np.sqrt(rate * (1 - rate) / len(table))]) == {}


def covers(table, truth):
    row = table.iloc[0]
    return row["lower"] <= truth <= row["upper"]


@pytest.mark.parametrize(
    ("options", "cluster_sd"),
    [({}, 0), ({"robust": True}, 0), ({"cluster": "site"}, 0.5), ({"sampling_weights": "w"}, 0)],
    ids=["plain", "robust", "clustered", "survey"],
)
def test_intervals_cover(options, cluster_sd):
    rng, new, events = np.random.default_rng(0), {"x": 1, "b": 0.3}, []
    b = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    treated, control = (-np.diff([1, *above(x, b).mean(0), 0]) for x in (1, 0))
    for _ in range(REPLICATES):
        data = trial(rng, cluster_sd=cluster_sd)
        fit = oj.fit("y ~ x + b", data, **options)
        effect, p = fit.treatment_effect("x"), above(data["x"].to_numpy()[:, None], data["b"])
        weights = data["w"] if "sampling_weights" in options else None
        row = {
            "wald": covers(fit.confint(parameters="x"), 1.2),
            "contrast": covers(fit.contrast("x - b"), -0.3),
            "delta": covers(fit.delta(lambda p: p["x"] / p["b"]), 0.8),
            "odds ratio": covers(fit.odds_ratios(), np.exp(1.2)),
            "probability": covers(fit.probabilities(new), 1 - above(1, 0.3)[0]),
            "exceedance": covers(fit.exceedance(new, 2), above(1, 0.3)[1]),
            "mean": covers(fit.mean(new), above(1, 0.3).sum()),
            "binary fit": covers(fit.binary_fits().loc["x"][1:], 1.2),
            "marginal effect": covers(
                fit.marginal_effects("b", "mean"),
                np.average(1.5 * (p * (1 - p)).sum(1), None, weights),
            ),
            "risk difference": covers(effect.loc["level"], (treated - control)[0]),
            "mean difference": covers(effect.loc["mean"], (treated - control) @ range(4)),
            "superiority": covers(
                effect.loc["superiority"], treated @ (np.tri(4) - np.eye(4) / 2) @ control
            ),
        }
        if not options:
            row["profile"] = covers(fit.confint(method="profile", parameters="x"), 1.2)
        events.append(row)
    assert_rates(events, 0.95)


def test_intervals_of_resamples_and_of_other_models_cover():
    rng, events = np.random.default_rng(1), []
    for seed in range(300):
        data = trial(rng, 200)
        fit = oj.fit("y ~ x + b", data)
        boot, se = oj.bootstrap(fit, 399, seed, progress=False), oj.jackknife(fit).summary()["se"]
        continuous = oj.fit("y ~ b", data.assign(y=data["b"] + rng.logistic(size=200)))
        pair = oj.fit(oj.GlobalOdds("y ~ x + b", "z ~ 1"), data)
        observed = oj.observed_odds(data, "y", "z", sampling_weights="w")
        events.append(
            {
                "percentile": covers(boot.confint().loc[["x"]], 1.2),
                "bca": covers(boot.confint(method="bca").loc[["x"]], 1.2),
                "jackknife": abs(fit.params["x"] - 1.2) < 1.96 * se["x"],
                "quantile": covers(continuous.quantiles({"b": 0.5}), 0.5),
                "global odds ratio": covers(pair.global_odds_ratios(data[:1]), 1),
                "observed odds ratio": covers(observed.loc["global odds ratio"], 1),
            }
        )
    assert_rates(events, 0.95)


def test_tests_hold_their_size():
    rng, events = np.random.default_rng(2), []
    for seed in range(REPLICATES):
        data, dependent = trial(rng), trial(rng, 1000, 0.5)
        fit, small = oj.fit("y ~ x + b + null", data), oj.fit("y ~ x + b", data)
        clustered = quietly(oj.fit, "y ~ x + b + null", dependent, cluster="site")
        pair = quietly(oj.fit, oj.GlobalOdds("y ~ x + b", "z ~ 1"), data)
        p = {
            **{test: fit.test_terms(test).loc["null", "p"] for test in ("wald", "score", "lr")},
            "compare": oj.compare(small, fit)["p"].iloc[1],
            "null": oj.fit("z ~ x + b", data).null_test()["p"],
            "check_odds": small.check_odds().loc["b", "p"].iloc[0],
            "brant": small.brant_test()["p"].iloc[0],
            "score test": small.score_test()["p"],
            "goodness": small.goodness_of_fit()["p"].item(),
            "association": pair.check_association()["p"].iloc[0],
            "permutation": oj.permutation_test(fit, "null", 39, seed).p - 1e-9,
            "clustered": clustered.wald_test(["null", "x = 1.2"])["p"],
            "clustered check_odds": clustered.check_odds().loc["x", "p"].iloc[0],
        }
        events.append({name: value < 0.05 for name, value in p.items()})
    assert_rates(events, 0.05)


@pytest.mark.parametrize("term", ["proportional", "trend"])
@pytest.mark.parametrize(
    "gaps",
    [
        lambda d: 0.3,
        lambda d: np.where(d["b"] > 0, 0.5, 0.05),
        lambda d: np.where(d["y"] == 3, 0.3, 0.05),
        lambda d: np.where(d["y"].isin([1, 2]), 0.6, 0),
    ],
    ids=["at random", "by a covariate", "by the outcome", "in the middle"],
)
def test_the_score_scan_holds_its_size_with_missing_values(gaps, term):
    rng = np.random.default_rng(3)
    data = trial(rng, 3000)
    nulls = 0.8 * data[["b"]].to_numpy() * (term == "proportional") + 0.6 * rng.normal(
        size=(3000, 1500)
    )
    nulls[rng.random(nulls.shape) < np.reshape(gaps(data), (-1, 1))] = np.nan
    table = oj.scan(oj.fit("y ~ x + b", data), nulls, term=term, progress=False)
    assert_rates({"p": table["p"] < 0.05}, 0.05)


@pytest.mark.parametrize("test", ["lr", "wald"])
def test_power_when_the_analysis_model_is_not_the_true_one(test):
    params = {"Intercept[>=1]": 1, "Intercept[>=2]": 0, "Intercept[>=3]": -1, "x": 0.5, "b": 1.5}
    model, sizes = oj.Cumulative("y ~ x + b", levels=range(4)), []
    arms = (
        lambda rng, n: np.arange(n) < n / 2,
        lambda rng, n: np.arange(n) % 2,
        lambda rng, n: rng.integers(2, size=n),
    )
    scenarios = [
        oj.Scenario(
            model,
            params,
            lambda rng, n, arm=arm: {"x": 1 * arm(rng, n), "b": rng.normal(size=n)},
            n=300,
        )
        for arm in arms
    ]
    # With b balanced between the arms, the estimate varies less than the analysis supposes.
    fixed = oj.Scenario(
        model, params, pd.DataFrame({"x": [0, 0, 1, 1], "b": [-2, 2, -2, 2]}), n=300
    )
    for scenario in [*scenarios, fixed]:
        arguments = {"term": "x", "model": "y ~ x", "test": test}
        sizes.append(oj.sample_size(scenario, 0.85, **arguments) // 4 * 4)
        simulated = oj.power(scenario, sizes[-1], replicates=6000, seed=1, **arguments)[
            "power"
        ].item()
        assert simulated == pytest.approx(0.85, abs=0.02)
    assert np.ptp(sizes[:3]) < 0.05 * sizes[0]
