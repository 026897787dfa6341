"""Effects and predictions where the formula is awkward, or the data say nothing."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from tests.support import quietly, sample

DATA = sample(400).assign(
    age=lambda d: (65 + 6 * d["a"]).round(), dose=lambda d: (d["a"] - 0.3).clip(0)
)


def slope_of_mean(fit, predictor_slope):
    """The mean's derivative in a proportional logit model, from that of the linear predictor."""
    above = fit.probabilities(kind="cumulative")["estimate"].unstack().to_numpy()
    return np.mean((above * (1 - above)).sum(1) * predictor_slope)


@pytest.mark.parametrize(
    ("term", "data", "derivative"),
    [
        ("np.maximum(age - 65, 0)", DATA, lambda age: age >= 65),
        ("abs(age - 65)", DATA, lambda age: np.where(age >= 65, 1, -1)),
        ("I(age * (age > 65))", DATA, lambda age: age >= 65),
        ("center(age)", DATA.assign(age=DATA["dose"].replace(0, 5.4e-79)), np.ones_like),
        ("np.log(age)", DATA.assign(age=np.exp(8 * DATA["a"])), lambda age: 1 / age),
        ("I(age**2)", DATA.assign(age=1e-12 * DATA["dose"]), lambda age: 2 * age),
        ("scale(age)", DATA.assign(age=1.7e9 + DATA["age"]), lambda age: 1 / age.std(ddof=1)),
    ],
)
def test_the_derivative_through_a_transform(term, data, derivative):
    fit = oj.fit(f"y ~ t + {term}", data)
    wanted = slope_of_mean(fit, fit.params.iloc[-1] * derivative(data["age"].to_numpy()))
    assert fit.marginal_effects("age", "mean")["estimate"].item() == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(
    "step", ["I(age >= 65)", "I(age == 65)", "C(age > 65)", "np.floor(age / 10)"]
)
def test_steps(step):
    fit = oj.fit(f"y ~ age + {step}", DATA)
    with pytest.warns(oj.OrdjaxWarning, match="between the steps"):
        effect = fit.marginal_effects("age", "mean")["estimate"].item()
    assert effect == pytest.approx(slope_of_mean(fit, fit.params["age"]), rel=1e-6)
    with pytest.warns(oj.OrdjaxWarning, match="only in steps"):
        assert oj.fit(f"y ~ {step}", DATA).marginal_effects()["estimate"].isna().all()


def test_an_infinite_derivative_is_nan():
    with pytest.warns(oj.OrdjaxWarning, match="no finite derivative"):
        table = oj.fit("y ~ np.sqrt(dose) + b", DATA).marginal_effects(kind="mean")["estimate"]
    assert table.isna().tolist() == [True, False]


@pytest.mark.parametrize("name", ["offset", "Intercept", "a[scale]", "association", "weights", "1"])
def test_no_columns_name_changes_a_result(name):
    def results(name):
        data = DATA.rename(columns={"a": name}).assign(**{name: DATA["a"].mask(DATA.index < 3)})
        fit = oj.fit(f"y ~ `{name}` + t + offset(b)", data, weights=np.ones(400))
        tables = fit.marginal_effects(name), fit.test_terms("lr"), fit.check_odds().iloc[:, :3]
        power = oj.power(fit, term=name)
        return np.concatenate([np.ravel(each) for each in (fit.params, *tables, power)])

    assert_allclose(results(name), results("x"), rtol=1e-6)


def test_names_that_would_clash_are_refused():
    data = DATA.assign(**{"a[scale]": DATA["b"], "association": DATA["z"]})
    for model in (
        oj.Cumulative("y ~ `a[scale]`", scale="a"),
        oj.GlobalOdds("y ~ a", "association ~ a"),
    ):
        with pytest.raises(oj.DataError, match="Rename the column"):
            oj.fit(model, data)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("y ~ a + t * g", {}),
        ("y ~ a + t * g", {"cluster": DATA.index // 4}),
        ("b ~ a + t * g", {}),
        (oj.Cumulative("y ~ a + t + g", trend="t:g"), {}),
        (oj.Cumulative("y ~ a + t", scale="t * g"), {}),
        (oj.GlobalOdds("y ~ a + t * g", "z ~ a"), {}),
    ],
    ids=["plain", "clustered", "continuous", "trend", "scale", "pair"],
)
@pytest.mark.parametrize("empty", ["p", "r"])
def test_an_empty_cell_is_not_estimable(model, options, empty):
    data = DATA.assign(a=DATA["a"].mask((DATA["t"] == 1) & (DATA["g"] == empty)))
    fit, new = (
        quietly(oj.fit, model, data, **options),
        pd.DataFrame({"a": 0.0, "t": [0, 1], "g": empty}),
    )
    part = {"outcome": "y"} if isinstance(model, oj.GlobalOdds) else {}
    for call in (
        lambda: fit.predict(new).iloc[:, 1],
        lambda: fit.mean(new, **part)["estimate"],
        lambda: fit.exceedance(new, 2, **part)["estimate"],
        lambda: fit.quantiles(new, **part)["estimate"],
    ):
        with pytest.warns(oj.OrdjaxWarning, match="cannot estimate"):
            assert call().isna().tolist() == [False, True]
    with pytest.warns(oj.OrdjaxWarning, match="cannot estimate"):
        assert fit.treatment_effect("t", **part)["estimate"].isna().all()
    assert fit.treatment_effect("t", at={"g": "q"}, **part)["se"].notna().all()
    assert fit.marginal_effects("a", **part)["se"].notna().all()
    assert fit.predict(data.dropna()).notna().all(axis=None)


def test_an_aliased_column():
    data = DATA.assign(twice=2 * DATA["a"] + 1)
    fit, plain = quietly(oj.fit, "y ~ a + twice + t", data), oj.fit("y ~ a + t", data)
    assert_allclose(fit.predict(), plain.predict())
    assert_allclose(fit.contrast("t"), plain.contrast("t"), rtol=1e-6)
    assert_allclose(fit.test_terms(), plain.test_terms(), rtol=1e-6)
    for call in (
        lambda: fit.contrast("a")["estimate"],
        lambda: fit.delta(lambda p: p["a"] ** 2)["estimate"],
        lambda: fit.wald_test(["a", "t"])[["p"]],
        lambda: fit.odds_ratios().loc["a", "estimate"],
        lambda: fit.marginal_effects(["a", "twice"])["estimate"],
        lambda: fit.predict({"a": 0, "twice": 0, "t": 0}),
    ):
        with pytest.warns(oj.OrdjaxWarning, match="cannot estimate"):
            assert call().isna().to_numpy().all()


def test_what_a_separation_leaves_undetermined():
    data = {"x": [1, 2, 3, 4, 6, 7, 8, 9], "y": [0, 0, 0, 0, 1, 1, 1, 1]}
    with pytest.warns(oj.OrdjaxWarning, match="separated"):
        table = quietly(oj.fit, "y ~ x", data).predict({"x": [0, 5, 10]})
    assert_allclose(table[1], [0, np.nan, 1], atol=1e-6)
    grouped = DATA.assign(y=DATA["y"].mask(DATA["g"] == "r", 3))
    fit = quietly(oj.fit, "y ~ a + g", grouped)
    assert_allclose(fit.predict()[grouped["g"] == "r"][3], 1)
    assert fit.marginal_effects()["se"].notna().all()


def test_an_effect_outside_the_valid_region():
    counts = np.ravel([[50, 35, 15], [45, 30, 25], [40, 22, 38], [36, 12, 52]])
    data = pd.DataFrame({"dose": np.repeat(range(4), 3), "y": [0, 1, 2] * 4, "n": counts})
    fit = oj.fit(oj.Cumulative("y ~ dose", nominal="dose"), data, weights="n")
    assert fit.treatment_effect("dose", 3, 0)["estimate"].notna().all()
    for call in (
        lambda: fit.treatment_effect("dose", 6, 0),
        lambda: fit.marginal_effects(at={"dose": 6}),
    ):
        with pytest.warns(oj.OrdjaxWarning, match="negative probability"):
            assert call()["estimate"].isna().all()


def test_hypotheses_that_contradict_each_other_are_refused():
    fit = oj.fit("y ~ a + t", sample(200))
    assert fit.wald_test(["a = 1", "2 * a = 2"])["df"] == 1
    with pytest.raises(oj.ModelError, match="cannot all hold"):
        fit.wald_test(["a = 1", "a = 2"])
