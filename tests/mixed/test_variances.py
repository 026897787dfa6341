"""Tests, intervals, reports and refusals after a fit with random effects."""

from dataclasses import replace
from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax import plot
from ordjax.fitting.between import Between
from tests.mixed.test_coverage import trial
from tests.mixed.test_fitting import by_row, grid, integrated
from tests.mixed.test_predictions import DATA, fitted, linear, shifts
from tests.support import quietly

slow, chi2 = pytest.mark.slow, scipy.stats.chi2
SD, SLOPE_SD, COR = "sd(Intercept|name)", "sd(time|name)", "cor(Intercept,time|name)"
FIXED = "y ~ x + arm + time"


@cache
def intercept(group="name"):
    return quietly(oj.fit, f"{FIXED} + (1 | {group})", DATA)


def of_coefficient(groups, df):
    """The deviance at a 95% limit in a balanced normal model."""
    return groups * np.log1p(scipy.stats.t.ppf(0.975, df) ** 2 / df)


def of_deviation(groups, df):
    ratio = chi2.ppf([0.975, 0.025], df) / groups
    return groups * (ratio - 1 - np.log(ratio))


def highest(fit, held, step):
    """The largest log-likelihood with one parameter held, by a general optimiser."""
    (z, logs), ((name, value),) = grid(2, step), held.items()
    free, start = fit.index != name, fit.params.to_numpy()

    def loss(others):
        p = np.insert(others, free.argmin(), value)
        locations = linear(p, DATA)[..., 0] + p[5] * DATA[["time"]].to_numpy()
        moves = shifts(p, DATA, z)[:, 0] if len(p) == 9 else p[6] * z[0]
        return -integrated(by_row(locations, DATA["y"], moves), DATA["id"], logs)

    bounds = [(-0.999, 0.999) if each == COR else (None, None) for each in fit.index[free]]
    return -scipy.optimize.minimize(loss, start[free], bounds=bounds, method="SLSQP", tol=1e-5).fun


@slow
@pytest.mark.parametrize(("name", "side"), [("arm", 1), (SD, 0), (SLOPE_SD, 1), (COR, 0)])
def test_profile_limits(name, side):
    fit = fitted("slope")
    limit = fit.confint(method="profile", parameters=[name]).iloc[0, side]
    wanted = of_deviation(48, 46.5)[side] if "sd" in name else of_coefficient(48, 46.5)
    assert_allclose(2 * (fit.loglik - highest(fit, {name: limit}, 0.55)), wanted, atol=0.03)


@slow
@pytest.mark.parametrize(
    "bars",
    ["(1 + I(time + 50) | id)", "(1 + time || id)", "(1 | site/id)", "(1 | id) + (1 | item)"],
)
def test_profiles_have_the_curvature_of_the_errors(bars):
    outcome = "nested" if "site" in bars else "crossed" if "item" in bars else "y"
    fit = oj.fit(f"{outcome} ~ x + {bars}", DATA)
    # Nearer than this, the deviance would be as small as the integration's own error.
    limits = replace(fit, between=Between.none(len(fit.kept))).confint(
        0.25, "profile", fit.index[4:]
    )
    assert_allclose(limits["upper"] - limits["lower"], 2 * 0.31864 * fit.se[4:], rtol=0.03)


@slow
@pytest.mark.parametrize("seed", [36, 53])
def test_a_slope_of_almost_no_variance_ends_on_the_boundary(seed):
    fit = quietly(oj.fit, "y ~ x + arm + time + (1 + time | id)", trial(seed, 0)[0])
    assert fit.status == "boundary" and abs(fit.params.iloc[-1]) == 1


def test_a_profile_from_the_boundary():
    fit, name = intercept("item"), "sd(Intercept|item)"
    assert fit.status == "boundary" and fit.confint().loc[name].isna().all()
    lower, upper = fit.confint(method="profile").loc[name]
    (z, logs), items = grid(1, 0.1), DATA["item"].nunique()

    def loss(p):
        locations = linear(p, DATA)[..., 0] + p[5] * DATA[["time"]].to_numpy()
        return -integrated(by_row(locations, DATA["y"], upper * z), DATA["item"], logs)

    deviance = 2 * (fit.loglik + scipy.optimize.minimize(loss, fit.params[:6], tol=1e-3).fun)
    assert_allclose([lower, deviance], [0, of_deviation(items, items - 1)[1]], atol=0.01)
    icc = fit.icc(method="profile")[["lower", "upper"]]
    assert_allclose(icc, [[0, upper**2 / (upper**2 + np.pi**2 / 3)]])
    assert fit.test_terms("lr").loc[name, "p"] == 1


def test_wald_intervals_keep_their_range():
    fit = fitted("slope")
    table, (sd, _, cor), (se, _, se_cor) = fit.tidy(), fit.params[-3:], fit.se[-3:]
    z = -np.sqrt(48 / 2) * np.log(chi2.ppf([0.975, 0.025], 46.5) / 48)
    assert_allclose(fit.confint().loc[SD], sd * np.exp(z * se / sd))
    z = scipy.stats.t.ppf([0.025, 0.975], 46.5) * np.sqrt(48 / 46.5)
    assert_allclose(fit.confint().loc[COR], np.tanh(np.arctanh(cor) + z * se_cor / (1 - cor**2)))
    assert_allclose(table[["lower", "upper"]], fit.confint())
    assert table["p"].isna().tolist() == [False] * 6 + [True] * 3


def test_variances_are_tested_against_a_mixture():
    fits = [oj.fit(FIXED, DATA), intercept(), fitted("slope")]
    first, second = 2 * np.diff([fit.loglik for fit in fits])
    expected = [chi2.sf(first, 1) / 2, chi2.sf(second, [1, 2]).mean()]
    assert_allclose(oj.compare(*fits)["p"][1:], expected)
    terms = [fits[1].test_terms("lr").loc[SD, "p"], fits[2].test_terms("lr").loc[SLOPE_SD, "p"]]
    assert_allclose(terms, expected, rtol=2e-3)


@slow
def test_a_correlation_is_no_boundary():
    apart = oj.fit(f"{FIXED} + (1 + time || name)", DATA)
    statistic = 2 * (fitted("slope").loglik - apart.loglik)
    assert_allclose(oj.compare(apart, fitted("slope"))["p"].iloc[1], chi2.sf(statistic, 1))
    with pytest.raises(oj.ModelError, match="not a special case"):
        oj.compare(intercept("site"), fitted("slope"))


@slow
def test_a_crossed_factor_is_tested_under_one_approximation():
    crossed, alone = fitted("crossed"), oj.fit("crossed ~ x + arm + (1 | id)", DATA)
    statistic = oj.compare(alone, crossed)["statistic"].iloc[1]
    assert_allclose(statistic, crossed.test_terms("lr").loc["sd(Intercept|item)", "statistic"])
    assert statistic > 2 * (crossed.loglik - alone.loglik) + 0.1


@slow
@pytest.mark.parametrize("robust", [False, True])
def test_check_odds_agrees_with_the_wider_fits(robust):
    formula, test = "y ~ x + arm + (1 + time | id)", "wald" if robust else "lr"
    forms = [formula, oj.Cumulative(formula, trend="arm"), oj.Cumulative(formula, nominal="arm")]
    fits = [oj.fit(form, DATA, robust=robust) for form in forms]
    expected = oj.compare(*fits, test=test)["statistic"][1:]
    assert_allclose(fits[0].check_odds().loc["arm", "statistic"][:2], expected, atol=3e-3)


@slow
def test_fixed_terms_keep_the_effects():
    fit, less = intercept(), oj.fit("y ~ x + arm + (1 | name)", DATA)
    tests = [fit.test_terms(test).loc["time", "statistic"] for test in ("lr", "wald", "score")]
    assert_allclose(
        tests,
        [oj.compare(less, fit, test=t)["statistic"].iloc[1] for t in ("lr", "wald", "score")],
        atol=2e-3,
    )
    assert_allclose(tests, tests[0], rtol=0.03)
    null = oj.fit("y ~ 1 + (1 | name)", DATA)
    assert_allclose(fit.null_test()["statistic"], 2 * (fit.loglik - null.loglik), atol=2e-3)


@pytest.mark.parametrize(
    "call",
    [
        *(oj.Fit.brant_test, oj.Fit.score_test, oj.Fit.binary_fits, oj.Fit.goodness_of_fit),
        *(oj.Fit.influence, oj.Fit.leave_one_out, oj.Fit.arrays),
        lambda fit: fit.wald_test(SD),
        lambda fit: fit.contrast(f"{COR} = 1"),
        lambda fit: fit.icc(),
        lambda fit: oj.compare(intercept(), fit, test="wald"),
        lambda fit: oj.compare(intercept(), fit, test="score"),
    ],
)
def test_refusals(call):
    with pytest.raises(oj.ModelError, match=r"random (effects|slopes)|standard deviation is 0"):
        call(fitted("slope"))


def test_reports_say_what_is_conditional():
    fit = fitted("slope")
    assert "Groups: 48 of name   Integration: exact" in str(fit)
    table = str(oj.side_by_side(oj.fit(FIXED, DATA), fit))
    for text in (str(fit), table, fit.odds_ratios().columns.name, plot.forest(fit).get_xlabel()):
        assert "conditional on the random effects" in text
    assert f"{fit.params[SD]:.2f}" in next(line for line in table.splitlines() if SD in line)
    plt.close("all")


def test_the_caterpillar_plot():
    fit = intercept("site")
    table, ax = fit.random_effects().sort_values("mode"), plot.random_effects(fit)
    assert [tick.get_text() for tick in ax.get_yticklabels()] == list(map(str, table["level"]))
    assert_allclose(ax.lines[-1].get_xdata(), table["mode"])
    plt.close("all")


def test_a_saved_model_holds_nothing_of_its_groups(tmp_path):
    fitted("slope").save(path := tmp_path / "model.json")
    assert "p17" not in path.read_text() and path.stat().st_size < 6000
    saved = oj.load(path)
    assert str(saved) == str(fitted("slope"))
    pd.testing.assert_frame_equal(saved.icc({"time": 1}), fitted("slope").icc({"time": 1}))
    with pytest.raises(oj.ModelError, match="known groups"):
        saved.predict(DATA, effects="groups")


@slow
@pytest.mark.parametrize("robust", [False, True])
def test_identical_imputations_are_the_fit(robust):
    model = f"{FIXED} + (1 + time | name)"
    pooled, fit = (
        oj.fit_imputed(model, [DATA] * 2, robust=robust),
        oj.fit(model, DATA, robust=robust),
    )
    for call in (
        lambda f: f.mean(DATA[:3]),
        lambda f: f.treatment_effect("arm"),
        lambda f: f.icc({"time": 1}),
    ):
        assert_allclose(*(call(f)[["estimate", "se"]] for f in (pooled, fit)), rtol=1e-3)


@pytest.mark.slow
def test_the_profile_of_a_slopes_deviation_does_not_depend_on_its_origin():
    data = trial(0, 0.4)[0]
    near, far = (
        oj.fit("y ~ time + (1 + time | id)", data.assign(time=data["time"] + origin)).confint(
            method="profile", parameters=["sd(time|id)"]
        )
        for origin in (0, 2000)
    )
    np.testing.assert_allclose(far, near, rtol=1e-3)
