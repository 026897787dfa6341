"""The references of what is estimated between groups."""

import numpy as np
import pandas as pd
import pytest
import scipy
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax.design.design import build
from ordjax.design.frames import Frame
from ordjax.design.names import names
from ordjax.fitting.between import Between
from tests.mixed.test_coverage import sites_of_25, trial
from tests.support import quietly

DATA = trial(1, 0, 12, 20)[0].assign(
    age=lambda d: 50 + 10 * d["x"] + d["time"] / 12,
    half=lambda d: d["time"] // 10,
    dose=lambda d: (d["id"] + d["time"] // 10) % 3,
)
FORMULA = "y ~ x + arm + time + (1 | id)"


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (FORMULA, {"arm": (12, 9), "time": (np.inf, np.inf), "sd(Intercept|id)": (12, 9)}),
        ("y ~ age + (1 | id)", {"age": (12, 10)}),
        ("y ~ arm * time + (1 + time | id)", {"time": (12, 10), "arm:time": (12, 10)}),
        ("y ~ arm + dose + (1 | id/half)", {"arm": (12, 10), "dose": (12, 11)}),
        ("y ~ arm + half + (1 | id) + (1 | time)", {"arm": (12, 10), "half": (20, 18)}),
    ],
)
def test_the_groups_and_degrees_of_freedom_are_those_of_an_anova(formula, expected):
    design = build(oj.Cumulative(formula), Frame(DATA), {})
    between = Between.of(design.layout.likelihood, design.x, None)
    found = dict(zip(names(design.layout), zip(*between, strict=True), strict=True))
    assert {name: found[name] for name in expected} == expected


def test_every_call_has_the_same_reference(tmp_path):
    fit = oj.fit(FORMULA, DATA)
    arm, time = (fit.tidy().loc[name] for name in ("arm", "time"))
    exact = scipy.stats.t.ppf(0.975, 9) * np.sqrt(12 / 9)
    assert_allclose(arm["upper"] - arm["estimate"], exact * arm["se"])
    assert_allclose(time["p"], 2 * scipy.stats.norm.sf(abs(time["z"])))
    fit.save(tmp_path / "model.json")
    many = oj.fit_many(FORMULA, {"a": DATA, "b": DATA[40:]}).tidy()
    smaller = oj.fit("y ~ x + time + (1 | id)", DATA)
    others = [
        fit.contrast("arm")["p"].item(),
        fit.test_terms().loc["arm", "p"],
        fit.anova().loc[("arm", "any"), "p"],
        fit.odds_ratios("arm")["p"].item(),
        oj.compare(smaller, fit, test="wald")["p"].iloc[1],
        oj.load(tmp_path / "model.json").tidy().loc["arm", "p"],
        many.loc[("a", "arm"), "p"],
    ]
    assert_allclose(others, arm["p"], rtol=1e-5)
    p = fit.test_terms("lr").loc["arm", "p"]
    assert_allclose(oj.compare(smaller, fit)["p"].iloc[1], p, rtol=1e-3)
    assert_allclose(fit.confint(1 - p, "profile", ["arm"])["lower"], 0, atol=2e-3)


@pytest.mark.slow
def test_imputation_and_robust_errors():
    fit = oj.fit(FORMULA, DATA)
    pooled = quietly(oj.fit_imputed, FORMULA, [DATA, DATA, DATA])
    assert_allclose(pooled.tidy().loc["arm", "df"], fit.tidy().loc["arm", "df"], rtol=0.03)
    robust = quietly(oj.fit, FORMULA, DATA, robust=True).tidy().loc["arm"]
    assert_allclose(robust["p"], 2 * scipy.stats.t.sf(abs(robust["z"]), 11))


@pytest.mark.slow
def test_large_sample_power_allows_for_few_clusters():
    scenario = sites_of_25(10, intercept=0, arm=1.5, sd=0.8)
    simulated = quietly(oj.power, scenario, replicates=400, seed=0)["power"]
    assert_allclose(oj.power(scenario)["power"], simulated, atol=0.05)


def test_subgroups_between_groups_are_compared_as_their_coefficient_is():
    data = trial(0, 0, groups=12, visits=20)[0].assign(region=lambda d: d["id"] // 2 % 2)
    fit = oj.fit("y ~ arm * region + (1 | id)", data)
    table = fit.treatment_effect("arm", by="region").xs("mean", level="measure")
    z = np.diff(table["estimate"])[0] / np.hypot(*table["se"])
    p = 2 * scipy.stats.t.sf(abs(z), fit.tidy().loc["arm:region", "df"])
    assert table["p_interaction"].iloc[0] == pytest.approx(p, abs=0.003)
    assert p > 2 * scipy.stats.norm.sf(abs(z)) + 0.01


def test_references_do_not_depend_on_how_an_interaction_is_written():
    rng, site, visit = np.random.default_rng(1), np.arange(480) // 60, np.arange(480) % 3
    latent = rng.normal(size=8)[site] + rng.logistic(size=480)
    data = pd.DataFrame({"site": site, "t": visit, "arm": site % 2})
    data["y"] = np.digitize(latent, [-1, 0, 1])

    def fits(*formulas):
        return [oj.fit(f"y ~ {formula} + (1 | site)", data) for formula in formulas]

    usual, by_visit = fits("C(t) * arm", "C(t) + C(t):arm")
    assert_allclose(by_visit.tidy().p["C(t)[0]:arm"], usual.tidy().p["arm"], rtol=1e-3)
    near, far = fits("t * arm", "I(t + 2015) * arm")
    assert_allclose(far.tidy().p.iloc[5], near.tidy().p["t:arm"], rtol=1e-3)
    assert_allclose(far.treatment_effect("arm"), near.treatment_effect("arm"), rtol=0.02)
