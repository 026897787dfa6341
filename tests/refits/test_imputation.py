"""Multiple imputation, against mice (pool and D1), against separate fits and by simulation."""

from functools import cache
from operator import methodcaller

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from tests.support import PAIR, TREND, sample

MODEL = "y ~ a + t + g"


@cache
def frames(count=5, rows=300):
    data, rng = sample(rows), np.random.default_rng(2)
    gone = rng.random((2, rows)) < [[0.4], [0.2]]
    noise = np.random.default_rng(3).logistic(size=rows)
    data = data.assign(v=(data["a"] + noise).round(1), site=np.arange(rows) // 6, w=1 + data["z"])
    return [
        data.assign(
            a=np.where(gone[0], rng.normal(size=rows), data["a"]),
            g=np.where(gone[1], rng.choice(["p", "q", "r"], rows), data["g"]),
        )
        for _ in range(count)
    ]


@cache
def pooled():
    return oj.fit_imputed(MODEL, frames())


def rubin(tables):
    estimates, errors = (np.array([table[name] for table in tables]) for name in ("estimate", "se"))
    between = (1 + 1 / len(tables)) * estimates.var(0, ddof=1)
    return estimates.mean(0), np.sqrt((errors**2).mean(0) + between)


def test_it_equals_mice():
    """mice 3.19 on ordinal's clm, with dfcom = 293."""
    fit, table = pooled(), pooled().tidy()
    expected = [
        [0.9225852594, 0.0652825072, 82.4825465, 0.1974654050],
        [-0.2674347083, 0.0603624069, 87.4606271, 0.1890958167],
        [-1.7575380473, 0.0687487077, 129.4360795, 0.1366236221],
        [0.4752892065, 0.0155064048, 57.4067497, 0.2533382202],
        [0.5427177488, 0.0469229724, 263.3711680, 0.0388184677],
        [0.2488553484, 0.0786905797, 91.2043714, 0.1832074773],
        [0.0565610581, 0.0986114418, 32.3113055, 0.3601761064],
    ]
    found = table.assign(t=table["se"] ** 2)[["estimate", "t", "df", "fmi"]]
    assert_allclose(found, expected, rtol=2e-6)
    assert_allclose(fit.test_terms().loc["g"], [2 * 0.418768114, 2, 0.659955231], rtol=1e-5)
    assert_allclose(fit.wald_test(["a", "t", "g"]), [4 * 4.87818265, 4, 9.84326806e-4], rtol=1e-5)
    smaller = oj.fit_imputed("y ~ a + t", frames())
    assert oj.compare(smaller, fit, test="wald")["p"].iloc[1] == pytest.approx(0.659955, rel=1e-5)


def test_every_table_uses_a_parameters_own_df():
    fit = pooled()
    row = fit.tidy().loc["a"]
    for p in (
        fit.contrast("a")["p"].item(),
        fit.wald_test("a")["p"],
        fit.anova().loc[("a", "any"), "p"],
        fit.odds_ratios("a")["p"].item(),
        fit.delta(lambda p: 2 * p["a"])["p"].item(),
    ):
        assert p == pytest.approx(row["p"], rel=1e-6)
    assert_allclose(fit.confint().loc["a"], row[["lower", "upper"]].astype(float))
    assert "5 imputations" in str(fit) and "FMI" in str(fit) and np.isnan(fit.aic)


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (PAIR, {"weights": "w"}),
        (TREND, {"cluster": "site"}),
        (MODEL, {"survey": oj.Survey("w", strata="t", cluster="site", domain=np.arange(300) > 20)}),
        slow(MODEL, {"sampling_weights": "w", "penalty": oj.Ridge(2)}),
        slow(MODEL, {"penalty": oj.Firth()}),
        slow(oj.Cumulative("y ~ a + t", scale="a"), {}),
        slow("v ~ a + t", {}),
        slow("v ~ a + t", {"cluster": "site"}),
    ],
)
def test_it_equals_the_rules_on_separate_fits(model, options):
    fit = oj.fit_imputed(model, frames(), **options)
    each = [oj.fit(model, frame, **options) for frame in frames()]
    assert_allclose([fit.params, fit.se], rubin([one.tidy() for one in each]), rtol=1e-5, atol=1e-6)
    between = np.cov([one.params for one in each], rowvar=False)
    assert_allclose(fit.cov, np.mean([one.cov for one in each], 0) + 1.2 * between, atol=1e-6)
    assert fit.tidy()["df"].max() < each[0].df_residual
    outcome = fit.layout.outcomes[0].name
    for call in (
        lambda fit: fit.treatment_effect("t", outcome=outcome),
        lambda fit: fit.marginal_effects("a", "mean", outcome=outcome),
        lambda fit: fit.mean(frames()[0][:3], outcome=outcome),
    ):
        table, (estimate, se) = call(fit), rubin(list(map(call, each)))
        assert (abs(table["estimate"] - estimate) < 0.05 * se).all()
        assert_allclose(table["se"], se, rtol=0.05)


def test_knots_are_found_once():
    fit = oj.fit_imputed("y ~ bs(a, df=4) + t", frames())
    a = np.concatenate([frame["a"] for frame in frames()])
    spline = f"bs(a, knots=[{np.median(a)}], lower_bound={a.min()}, upper_bound={a.max()})"
    each = [oj.fit(f"y ~ {spline} + t", frame).tidy() for frame in frames()]
    assert_allclose([fit.params, fit.se], rubin(each), rtol=1e-5)


def test_equal_frames_lose_nothing():
    fit, one = oj.fit_imputed(MODEL, [frames()[0]] * 3), oj.fit(MODEL, frames()[0])
    assert_allclose(fit.cov, one.cov, atol=1e-9)
    assert_allclose(fit.test_terms()["statistic"], one.test_terms()["statistic"], rtol=1e-6)
    assert fit.df_residual == pytest.approx(291, abs=0.1)


def test_kinds_of_frames_and_values_still_missing():
    polars = (pl.DataFrame(frame.to_dict("list")) for frame in frames())
    assert_allclose(oj.fit_imputed(MODEL, polars).se, pooled().se)
    gappy = [
        frame.assign(t=frame["t"].mask(frame.index < 7 + i)) for i, frame in enumerate(frames())
    ]
    fit = oj.fit_imputed(MODEL, gappy)
    assert_allclose(
        [fit.params, fit.se], rubin([oj.fit(MODEL, f).tidy() for f in gappy]), rtol=1e-5
    )
    assert fit.nobs == 291 and "45" in fit.notes[0]


def test_separation_in_one_imputation_is_not_pooled_away():
    each = [f.assign(t=(f["b"] > 2.8) & ((f["y"] == 3) | (i > 0))) for i, f in enumerate(frames())]
    with pytest.warns(oj.OrdjaxWarning, match="In 1 of 5 imputations"):
        fit = oj.fit_imputed(MODEL, each)
    assert fit.status == "separated" and fit.tidy().loc["t", ["estimate", "se", "p"]].isna().all()
    assert np.isnan(fit.test_terms().loc["t", "p"]) and 0.1 < fit.se["a"] < 0.15


def test_plots_and_tables():
    from ordjax import plot

    plt.switch_backend("Agg")
    plot.forest(pooled())
    plot.probabilities(pooled(), "a")
    plt.close("all")
    assert "imputations" in str(oj.side_by_side(pooled(), oj.fit(MODEL, frames()[0])))


@pytest.mark.parametrize(
    "call",
    [
        *(oj.Fit.check_odds, oj.Fit.null_test, oj.Fit.goodness_of_fit),
        *(oj.Fit.brant_test, oj.Fit.score_test),
        *map(methodcaller, ["binary_fits", "leave_one_out", "influence"]),
        *(oj.bootstrap, oj.jackknife, oj.cross_validate, oj.penalty_path),
        lambda fit: fit.confint(method="profile"),
        lambda fit: fit.test_terms("lr"),
        lambda fit: oj.compare(oj.fit_imputed("y ~ a + t", frames()), fit),
        lambda fit: oj.permutation_test(fit, "t"),
        lambda fit: oj.scan(fit, fit.design.frame.data[["b"]]),
    ],
)
def test_what_needs_one_likelihood_refuses(call):
    with pytest.raises(oj.ModelError, match="imputations"):
        call(pooled())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda each: each[:1], "two completed frames"),
        (lambda each: pd.concat(each), "groupby"),
        (lambda each: None, "two completed frames"),
        (lambda each: [each[0], each[1][1:]], "frame 1"),
        (lambda each: [each[0], each[1].assign(y=each[1]["y"].clip(0, 2))], "Frame 1 lacks.*'y'"),
        (lambda each: [each[0], each[1].assign(g=each[1]["g"].replace("r", "q"))], r"g\[T.r\]"),
    ],
)
def test_faulty_frames_are_refused(change, message):
    with pytest.raises(oj.DataError, match=message):
        oj.fit_imputed(MODEL, change(frames()))


def test_stacked_frames_may_be_grouped():
    stacked = pd.concat(each.assign(imputation=i) for i, each in enumerate(frames()))
    grouped = oj.fit_imputed(MODEL, stacked.groupby("imputation"))
    assert grouped.se.equals(oj.fit_imputed(MODEL, frames()).se)


@pytest.mark.slow
def test_intervals_cover_and_tests_hold_their_size():
    """Given y, x is normal with a common variance: so the imputations are proper."""
    rng, covered, rejected = np.random.default_rng(0), 0, 0
    for _ in range(300):
        y = rng.integers(2, size=200)
        x, seen = (
            rng.normal(size=(200, 3)) + np.outer(y, [0.8, 0, 0]),
            rng.random(200) < 0.45 + y / 4,
        )
        means, counts = np.array([x[seen & (y == k)].mean(0) for k in (0, 1)]), np.bincount(y[seen])
        squares, each = ((x - means[y])[seen] ** 2).sum(0), []
        for _ in range(5):
            sd = np.sqrt(squares / rng.chisquare(seen.sum() - 2, 3))
            centres = rng.normal(means, sd / np.sqrt(counts)[:, None])
            filled = np.where(seen[:, None], x, rng.normal(centres[y], sd))
            each.append(pd.DataFrame(filled, columns=["a", "b", "c"]).assign(y=y))
        fit = oj.fit_imputed("y ~ a + b + c", each)
        lower, upper = fit.confint().loc["a"]
        covered += lower < 0.8 < upper
        rejected += fit.wald_test(["b", "c"])["p"] < 0.05
    assert 276 <= covered <= 294 and 6 <= rejected <= 24, (covered, rejected)


@pytest.mark.slow
@pytest.mark.parametrize(("bar", "options"), [("1", {}), ("1 + b", {}), ("1", {"robust": True})])
def test_random_effects(bar, options):
    shift = np.random.default_rng(2).integers(-1, 2, (2, 50)).repeat(6, 1)
    each = [
        f.assign(
            b=f["b"] - 2, y=np.clip(f["y"] + shift[0] + shift[1] * (2 * f["b"] - 4).round(), 0, 3)
        )
        for f in frames()
    ]
    model = f"y ~ a + t + ({bar} | site)"
    fit = oj.fit_imputed(model, each, **options)
    expected = rubin([oj.fit(model, frame, **options).tidy() for frame in each])
    assert_allclose([fit.params, fit.se], expected, atol=1e-5 if bar == "1" else 2e-3)
    with pytest.raises(oj.ModelError, match="imputations"):
        fit.random_effects()


def test_a_continuous_outcome_keeps_its_degrees_of_freedom():
    data = sample(300)
    pooled, alone = oj.fit_imputed("a ~ b + t", [data] * 3), oj.fit("a ~ b + t", data)
    assert pooled.tidy().loc["b", "df"] == pytest.approx(297 * 298 / 300)
    assert_allclose(pooled.confint().loc["b"], alone.confint().loc["b"], atol=0.01 * alone.se["b"])


def test_the_data_before_imputation_are_refused():
    before = frames()[0].where(frames()[0] == frames()[1])
    with pytest.raises(oj.DataError, match="Frame 0 has missing values wherever the others"):
        oj.fit_imputed("y ~ a + t", [before, *frames()])
    subgroups = [frame.assign(inside=1 * (frame["a"] > 0)) for frame in frames()]
    assert oj.fit_imputed(MODEL, subgroups, weights="inside").status == "converged"
