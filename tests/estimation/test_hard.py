"""Kinds of hard data that the reference cases have only one of, or none."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import ordjax as oj
from ordjax.backend.plan import Route
from ordjax.backend.routing import plan_for
from tests import oracle
from tests.support import PAIR, cases, fit_case, quietly, sample

DATA = sample(200)


def test_separation_by_a_combination_spares_the_other_terms():
    extreme = DATA.index < 20
    data = DATA.assign(u=DATA["b"], v=DATA["b"] - extreme, y=DATA["y"].mask(extreme, 3))
    with pytest.warns(oj.OrdjaxWarning, match="no finite estimate for 'u', 'v'.*Firth"):
        fit = oj.fit("y ~ a + u + v", data)
    rest = oj.fit("y ~ a + u", data[20:])
    assert fit.params.isna().tolist() == [False] * 4 + [True] * 2
    assert_allclose(
        [fit.params["a"], fit.se["a"], fit.loglik],
        [rest.params["a"], rest.se["a"], rest.loglik],
        rtol=1e-6,
    )


def test_one_rare_dummy_separates_a_long_data_set():
    data = sample(60_000).assign(rare=lambda d: d.index.isin(d.index[d["y"] == 3][:3]))
    fit = quietly(oj.fit, "y ~ a + rare", data)
    assert (fit.status, list(fit.params.index[fit.params.isna()])) == ("separated", ["rare"])


def test_empty_cells_make_the_association_infinite():
    data = DATA.assign(z=DATA["z"].mask(DATA["t"] == 1, np.minimum(DATA["y"], 2)))
    table = pd.DataFrame({"y": [0, 1, 1], "z": [0, 0, 1], "n": [20, 10, 15]})
    with pytest.warns(oj.OrdjaxWarning, match="Empty cells.*association:Intercept"):
        fit = oj.fit(oj.GlobalOdds("y ~ 1", "z ~ 1"), table, weights="n")
    assert_allclose(fit.params[:2], special.logit([25 / 45, 15 / 45]), rtol=1e-6)
    params = quietly(oj.fit, PAIR, data).params
    assert list(params.index[params.isna()]) == ["association:t"]


@pytest.mark.parametrize("outlier", [1e6, -1e6, 1e12])
def test_an_outlier_that_agrees_changes_nothing(outlier):
    row = DATA.head(1).assign(a=outlier, y=3 * (outlier > 0))
    assert_allclose(
        oj.fit("y ~ a + b", pd.concat([row, DATA])).se, oj.fit("y ~ a + b", DATA).se, rtol=1e-5
    )


@pytest.mark.parametrize("formula", ["y ~ u + I(u ** 2) + I(u ** 3)", "y ~ u * g"])
def test_powers_and_products_of_a_year(formula):
    data = DATA.assign(u=(10 * DATA["a"]).round())
    assert_allclose(
        oj.fit(formula, data.assign(u=data["u"] + 2000)).predict(),
        oj.fit(formula, data).predict(),
        atol=1e-8,
    )


def test_weights_from_1e_minus_9_to_1e9_in_one_data_set():
    fit = oj.fit("y ~ a + t", DATA, fractional_weights=np.where(DATA["t"], 1e-9, 1e9))
    assert fit.status == "converged"
    assert fit.params["a"] == pytest.approx(
        oj.fit("y ~ a", DATA.query("t == 0")).params["a"], rel=1e-7
    )


def test_the_constraint_on_more_rows_than_get_a_barrier():
    case = cases("cumulative")["beps_nominal_crossing"]
    fit = fit_case("beps_nominal_crossing", constrain=True)
    _, params, x, y, *_ = fit.arrays()
    design = oracle.cut_design(x, 5, nominal=[0, 1])
    assert fit.status == "boundary"
    assert fit.predict().min(axis=None, skipna=False) >= 0
    assert fit.loglik < case["expect"]["loglik"]
    assert fit.loglik == pytest.approx(
        oracle.maximise(
            lambda p: oracle.level_probabilities(design @ p),
            y,
            [params],
            lambda p: -np.diff(design @ p),
        ),
        abs=1e-4,
    )


@pytest.mark.slow
def test_many_levels_with_a_trend_and_robust_errors_match_dense_algebra():
    data = sample(400, levels=40).assign(c=lambda d: d.index % 50)
    fit = quietly(oj.fit, oj.Cumulative("y ~ a", trend="t"), data)
    _, params, x, y, *_ = fit.arrays()
    design, unit = oracle.cut_design(x, y.max() + 1, [1]), np.eye(len(params)) * 1e-5

    def scores(params):
        rows = [
            np.log(oracle.level_probabilities(design @ p)[np.arange(400), y])
            for p in (*params + unit / 10, *params - unit / 10)
        ]
        return np.subtract(*np.split(np.array(rows), 2)).T / 2e-6

    bread = np.linalg.inv(
        np.array([scores(params - d).sum(0) - scores(params + d).sum(0) for d in unit]) / 2e-5
    )
    assert_allclose(scores(params).sum(0), 0, atol=1e-3)
    assert_allclose(fit.cov, bread, rtol=2e-2, atol=1e-5)
    assert_allclose(fit.se, np.sqrt(np.diag(fit.cov)), rtol=1e-8)
    for options, meat in (
        ({"robust": True}, scores(params)),
        ({"cluster": "c"}, scores(params).reshape(8, 50, -1).sum(0) * (50 / 49) ** 0.5),
    ):
        robust = quietly(oj.fit, fit.model, data, **options)
        assert_allclose(robust.se, np.linalg.norm(meat @ fit.cov, axis=0), rtol=1e-4)
        assert_allclose(robust.se, np.sqrt(np.diag(robust.cov)), rtol=1e-6)


def test_long_data_in_shards_equal_their_table():
    data = sample(500)
    long = data.loc[data.index.repeat(80)].assign(a=lambda d: d["a"] + 1e-13 * np.arange(len(d)))
    with oj.using(threads=2):
        fit, table = oj.fit("y ~ a + t", long), oj.fit("y ~ a + t", data, weights=np.full(500, 80))
        assert plan_for(fit.likelihood, len(long), 1).route is Route.SHARDED
    assert_allclose([*fit.params, *fit.se], [*table.params, *table.se], rtol=1e-6)
    assert_allclose(
        oj.fit("y ~ t + g", long).se,
        oj.fit("y ~ t + g", data, weights=np.full(500, 80)).se,
        rtol=1e-6,
    )


def test_near_separation_keeps_its_estimate_beside_what_the_barrier_holds():
    data = pd.DataFrame(
        {
            "a": [-1.52, -0.58, -0.57, 0.29, 1.16, 1.26, -1.53, -0.92, 0.32, 1.15],
            "b": [0] * 6 + [1] * 4,
            "y": [3, 2, 3, 1, 1, 0, 3, 1, 0, 0],
        }
    )
    fit, rest = quietly(oj.fit, oj.Cumulative("y ~ a", nominal="b"), data), data[:6]
    alone = quietly(oj.fit, "y ~ a", rest)
    assert_allclose([fit.params["a"], fit.se["a"]], [alone.params["a"], alone.se["a"]], rtol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_an_outlier_beside_a_separation_is_not_taken_for_a_collapsed_scale(seed):
    data = sample(500, seed).assign(s=lambda d: (d["y"] == 3) & (d["t"] == 1))
    data.loc[data["y"].eq(1).idxmax(), "a"] = 1e6
    fit = quietly(oj.fit, oj.Cumulative("y ~ a + s", scale="g"), data)
    assert (fit.status, list(fit.params.index[fit.se.isna()])) == ("separated", ["s"])
