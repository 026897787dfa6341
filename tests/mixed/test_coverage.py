"""Coverage and size under random effects. `python -m tests.mixed.test_coverage` prints more."""

import numpy as np
import pandas as pd
import pytest
import scipy

import ordjax as oj
from tests.support import quietly

CUTS, X, ARM, SD, SLOPE_SD, COR = np.array([1.2, 0, -1.2]), 0.7, 0.5, 1.2, 0.4, -0.3
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(60)


def averaged(location, variance):
    """P(Y >= 2), over a normal part of the predictor."""
    return (
        scipy.special.expit(CUTS[1] + location + np.sqrt(variance) * NODES)
        @ WEIGHTS
        / WEIGHTS.sum()
    )


def trial(seed, slope_sd, groups=100, visits=5):
    """The data, and each row's true predictor."""
    rng, group = np.random.default_rng(seed), np.arange(groups).repeat(visits)
    x, z, other = rng.normal(size=(3, groups))[:, group]
    time, arm = np.tile(np.arange(visits), groups), group % 2
    effect = SD * z + slope_sd * (COR * z + np.sqrt(1 - COR**2) * other) * time
    fixed, noise = X * x + ARM * arm, rng.logistic(size=len(group))
    data = pd.DataFrame({"id": group, "x": x, "time": time, "arm": arm})
    data["y"], data["unrelated"] = (
        ((fixed + each + noise)[:, None] + CUTS > 0).sum(1) for each in (effect, 0)
    )
    return data, fixed + effect


def sites_of_25(count, intercept, arm, sd):
    """A cluster-randomised trial."""
    model = oj.Cumulative("y ~ arm + (1 | site)", levels=[0, 1, 2])
    params = {"Intercept[>=1]": intercept, "Intercept[>=2]": -1, "arm": arm}
    sites = pd.DataFrame({"site": [1, 2], "arm": [0, 1]})
    params["sd(Intercept|site)"] = sd
    return oj.Scenario(model, params, sites, weights=[25, 25], n=25 * count)


def covers(table, truth):
    """NaN if there is no interval, as on the boundary."""
    inside = (table["lower"] <= truth) & (truth <= table["upper"])
    return inside.where(table["lower"].notna()).to_numpy(float).mean()


def parameters_covered(fit, true):
    found = {}
    for method in ("wald", "profile"):
        table = fit.confint(method=method, parameters=list(true))
        found |= {f"{name}, {method}": covers(table.loc[[name]], true[name]) for name in true}
    return found


def several_factors(seed, kind, outer, inner):
    """Nested or crossed factors, or two outcomes. The arm is the outer groups', x the inner's."""
    rng, rows = (
        np.random.default_rng(seed),
        np.arange(outer * inner * (4 if kind == "nested" else 1)),
    )
    a, b = rows % outer, rows % (outer * inner) if kind == "nested" else rows // outer
    x, of_b = rng.normal(size=(2, b.max() + 1))[:, b]
    of_a, other = rng.normal(size=(2, outer))[:, a]
    data = pd.DataFrame({"a": a, "b": b, "x": x, "arm": a % 2})

    def outcome(effect):
        latent = X * x + ARM * data["arm"].to_numpy() + effect + rng.logistic(size=len(a))
        return (latent[:, None] + CUTS > 0).sum(1)

    if kind == "two outcomes":
        data["y"], data["z"] = outcome(SD * of_a), outcome(COR * of_a + np.sqrt(1 - COR**2) * other)
        model = oj.GlobalOdds("y ~ x + arm + (1 | a)", "z ~ x + arm + (1 | a)")
        true = {
            "y:arm": ARM,
            "y:x": X,
            "sd(y:Intercept|a)": SD,
            "cor(y:Intercept,z:Intercept|a)": COR,
        }
    else:
        data["y"] = outcome(SD * of_a + 0.8 * of_b)
        bars, name = ("(1 | a/b)", "a:b") if kind == "nested" else ("(1 | a) + (1 | b)", "b")
        model = f"y ~ x + arm + {bars}"
        true = {"arm": ARM, "x": X, "sd(Intercept|a)": SD, f"sd(Intercept|{name})": 0.8}
    return parameters_covered(oj.fit(model, data), true)


def replicate(seed, slope_sd, groups=100, visits=5):
    """Whether each interval covers, and whether each test of a true hypothesis rejects at 5%."""
    data, predictor = trial(seed, slope_sd, groups, visits)
    fit = oj.fit(f"y ~ x + arm + time + ({'1 + time' if slope_sd else 1} | id)", data)

    def variance(time):
        return SD**2 + 2 * COR * SD * slope_sd * time + (slope_sd * time) ** 2

    true = {"arm": ARM, "sd(Intercept|id)": SD}
    true |= {"sd(time|id)": slope_sd, "cor(Intercept,time|id)": COR} if slope_sd else {}
    found = parameters_covered(fit, true)
    found["icc"] = covers(
        fit.icc({"time": 0} if slope_sd else None), SD**2 / (SD**2 + np.pi**2 / 3)
    )
    table = fit.exceedance({"x": [0.5], "arm": [1], "time": [4]}, [2])
    found["population probability"] = covers(table, averaged(X / 2 + ARM, variance(4)))
    table = fit.exceedance(data, [2], effects="groups")
    found["known groups' probabilities"] = covers(table, scipy.special.expit(CUTS[1] + predictor))
    treated, control = (
        np.mean([averaged(a, X**2 + variance(t)) for t in range(visits)]) for a in (ARM, 0)
    )
    found["treatment effect"] = covers(
        fit.treatment_effect("arm").loc["cumulative"][1:2], treated - control
    )
    found["check_odds rejects"] = (
        fit.check_odds().loc[("arm", "proportional vs nominal"), "p"] < 0.05
    )
    if not slope_sd:
        found["test of a slope rejects"] = np.nan
        if (
            wider := oj.fit("y ~ x + arm + time + (1 + time | id)", data)
        ).status != "not converged":
            found["test of a slope rejects"] = oj.compare(fit, wider)["p"].iloc[1] < 0.05
        pair = (oj.fit(f"unrelated ~ x + arm{bar}", data) for bar in ("", " + (1 | id)"))
        found["test of an intercept rejects"] = oj.compare(*pair)["p"].iloc[1] < 0.05
    return found


def rates(count, replicate, *design):
    found = pd.DataFrame(quietly(replicate, seed, *design) for seed in range(count))
    return found.astype(float).agg(["mean", "count"]).T


@pytest.mark.slow
def test_intervals_cover_and_tests_hold_their_size():
    found = rates(20, replicate, 0)["mean"]
    is_test = found.index.str.endswith("rejects")
    assert found[is_test].max() <= 0.2 and found[~is_test].min() >= 0.8, found
    assert 0.91 < found["known groups' probabilities"] < 0.965


@pytest.mark.slow
def test_a_trial_of_eight_clusters_holds_its_size():
    """In a normal model, large-sample references would reject in 14% of these."""
    scenario = sites_of_25(8, intercept=0.5, arm=0, sd=1)
    arm = quietly(oj.study, scenario, 300, 0, lr=True).summary().loc[:, "arm", :].iloc[0]
    assert 0.025 < arm["power"] < 0.075 and 0.025 < arm["power_lr"] < 0.075, arm
    simulated = quietly(oj.power, scenario, replicates=300, seed=0)["power"].item()
    assert simulated == pytest.approx(arm["power_lr"], abs=0.004)


if __name__ == "__main__":
    for count, *design in (
        (500, replicate, 0, 100, 5),
        (200, replicate, SLOPE_SD, 100, 5),
        (500, replicate, 0, 12, 20),
        (200, several_factors, "nested", 12, 6),
        (200, several_factors, "crossed", 16, 30),
        (200, several_factors, "two outcomes", 40, 6),
    ):
        print(design[1:], rates(count, *design), sep="\n", flush=True)
