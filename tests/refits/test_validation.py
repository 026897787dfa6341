"""Metrics and their validation, against rms, against their definitions and by simulation."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ordjax as oj
from ordjax.inference.concordance import concordance
from ordjax.sklearn import OrdinalClassifier, scorer
from tests.support import PAIR, TREND, quietly, sample

MODEL, SCORES = "y ~ a + b + t + g", ["concordance", "rps", "log_score"]


@cache
def data(rows=300, seed=0):
    frame, rng = sample(rows, seed), np.random.default_rng(seed + 9)
    frame = frame.assign(v=frame["a"] + rng.logistic(size=rows), w=rng.integers(1, 4, rows))
    rare = np.select([frame.index == i for i in (0, 1, 2)], [-1, 1.5, 4], frame["y"])
    return frame.assign(site=np.arange(rows) // 6, rare=rare)


@cache
def plain():
    return oj.fit(MODEL, data())


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


def by_pairs(prediction, y, weights):
    higher = np.outer(weights, weights) * (y[:, None] > y)
    right = (1 + np.sign((prediction[:, None] - prediction).round(10))) / 2
    return (higher * right).sum() / higher.sum()


def by_definition(fit, rows, weights=None, outcome=None):
    """`SCORES`, from the table of probabilities and all pairs of rows."""
    table, outcome = fit.predict(rows), outcome or fit.layout.outcomes[0].name
    table = table.T.groupby(outcome).sum().T
    levels, y, table = table.columns.to_numpy(), rows[outcome].to_numpy(), table.to_numpy()
    weights = np.ones(len(y)) if weights is None else np.asarray(weights)
    errors = 1 - table.cumsum(1)[:, :-1] - (y[:, None] >= levels[1:])
    had = np.flatnonzero(table.any(0))
    own = table[np.arange(len(y)), had[(levels[had].searchsorted(y, "right") - 1).clip(0)]]
    means = np.average([(errors**2).mean(1), -np.log(own)], 1, weights)
    return np.array([by_pairs(table @ levels, y, weights), *means])


@pytest.mark.parametrize("levels", [2, 5, 9, 70, 600])
@pytest.mark.parametrize("distinct", [1, 7, None])
def test_concordance_counts_every_pair(levels, distinct):
    rng = np.random.default_rng(levels)
    y, weights = rng.integers(levels, size=400), rng.integers(3, size=(2, 3, 400)) * 0.7
    values = y / levels + rng.normal(size=(3, 400))
    values = values if distinct is None else (values * 2).round() % distinct
    expected = [[by_pairs(v, y, w) for v, w in zip(values, own, strict=True)] for own in weights]
    assert_allclose(concordance(values, y, weights), expected)


def test_they_equal_rms():
    """rms 8.1: rcorr.cens, lrm on the linear predictor, and validate with B = 2000."""
    names = ["concordance", "somers_d", "calibration_slope"]
    assert_allclose(plain().metrics()[names], [0.705502971, 0.411005942, 1], rtol=1e-6)
    new = plain().metrics(sample(500, 1))
    assert_allclose(new[names], [0.657567159, 0.315134318, 0.837142044], rtol=1e-6)
    table = oj.validate(plain(), 200, seed=0)
    assert_allclose(table["apparent"], plain().metrics(), rtol=1e-6)
    assert table.loc["somers_d", "corrected"] == pytest.approx(0.3886, abs=0.008)
    assert table.loc["calibration_slope", "corrected"] == pytest.approx(0.9408, abs=0.025)


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        ("y ~ t + g", 300),
        ("y ~ 1", 300),
        (TREND, 300),
        slow(PAIR, 300),
        slow("v ~ a + t", 600),
        slow(oj.Cumulative("y ~ a + offset(t)", scale="b", link="cloglog"), 300),
        slow(oj.Cumulative("v ~ a + t", scale="b"), 600),
    ],
)
def test_they_equal_their_definitions(model, rows):
    own, new = data(rows), data(500, 1)
    fit = oj.fit(model, own, weights="w")
    outcome = fit.layout.outcomes[-1].name
    expected = by_definition(fit, own, own["w"], outcome)
    assert_allclose(fit.metrics(outcome=outcome)[SCORES], expected, rtol=1e-6)
    found = fit.metrics(new, outcome=outcome, weights="b")
    assert_allclose(found[SCORES], by_definition(fit, new, new["b"], outcome), rtol=1e-6)
    assert np.isnan(found["calibration_slope"]) == (model == "y ~ 1")


@pytest.mark.parametrize(
    ("model", "rows", "options"),
    [
        (MODEL, 300, {}),
        ("rare ~ a + b + t", 300, {"weights": "w"}),
        (MODEL, 300, {"cluster": "site", "sampling_weights": "b"}),
        slow(MODEL, 300, {"penalty": oj.Ridge(20)}),
        slow(PAIR, 300, {}),
        slow(oj.Cumulative("rare ~ a + b", scale="t"), 300, {}),
        slow(TREND, 300, {}),
        slow("v ~ a + t", 600, {}),
    ],
)
def test_optimism_is_that_of_the_bootstraps_own_fits(model, rows, options):
    fit, own = oj.fit(model, data(rows), **options), data(rows)
    outcome, weights = fit.layout.outcomes[0].name, fit.design.frequencies()

    def optimism(refit):
        design = refit.design
        drawn = design.frame.data.astype({outcome: float})
        scores = by_definition(refit, drawn, design.weights) - by_definition(refit, own, weights)
        slopes = [
            refit.metrics(*new, outcome=outcome, weights=w) for *new, w in ([None], [own, weights])
        ]
        return [*scores, (slopes[0] - slopes[1])["calibration_slope"]]

    expected = oj.bootstrap(fit, 6, seed=3).apply(optimism).mean(skipna=False).to_numpy()
    table = oj.validate(fit, 6, seed=3, outcome=outcome)
    expected = np.where(fit.layout.many_levels & (np.arange(4) == 2), np.nan, expected)
    assert_allclose(table["optimism"][SCORES], expected[:3], atol=2e-6)
    # Without some level, a refit's slope by cut is taken over other cuts.
    tolerance = 0.02 if "rare" in str(model) and not isinstance(model, str) else 1e-5
    assert table["optimism"]["calibration_slope"] == pytest.approx(expected[3], abs=tolerance)


@pytest.mark.slow
def test_a_true_model_that_is_not_proportional_is_calibrated():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 40_000)
    y = (rng.logistic(size=40_000)[:, None] < [2.5, 0, -2.5] + x[:, None] * [0, 2, 0.5]).sum(1)
    rows = pd.DataFrame({"x": x, "y": y})
    fit = oj.fit(oj.Cumulative("y ~ 1", nominal="x"), rows[:20_000])
    new = rows[20_000:]
    assert fit.metrics(new)["calibration_slope"] == pytest.approx(1, abs=0.04)
    assert fit.metrics(new.assign(x=new["x"] * 0.8))["calibration_slope"] == pytest.approx(
        1.25, abs=0.05
    )


@pytest.mark.slow
def test_corrected_metrics_are_those_of_new_rows():
    population, errors = sample(20_000, 99), []
    for seed in range(60):
        fit = oj.fit(MODEL, sample(120, seed))
        table = quietly(oj.validate, fit, 60, seed)[["apparent", "corrected"]]
        errors.append(table.sub(fit.metrics(population), axis=0))
    mean, se = np.mean(errors, 0), np.std(errors, 0) / np.sqrt(60)
    assert (abs(mean[:, 0]) > 3 * se[:, 0]).all() and (abs(mean[:, 1]) < 2.5 * se[:, 1]).all()


def test_rows_that_cannot_be_scored_are_reported():
    new = data(500, 1)
    gappy = new.assign(a=new["a"].mask(new.index < 3), y=new["y"].mask(new.index == 7))
    with pytest.warns(oj.OrdjaxWarning, match="4 of 500 rows.*0, 1, 2, 7"):
        assert_allclose(plain().metrics(gappy), plain().metrics(gappy.dropna()))
    with pytest.warns(oj.OrdjaxWarning, match="has not seen 9"):
        plain().metrics(new.assign(y=new["y"].mask(new.index == 0, 9)))
    with pytest.raises(oj.DataError, match="two different outcomes"):
        plain().metrics(new[new["y"] == 1])
    with pytest.raises(oj.DataError, match="no column 'y'"):
        plain().metrics(new.drop(columns="y"))
    far = new.assign(a=new["a"].mask(new.index == 0, 200), y=new["y"].mask(new.index == 0, 0))
    assert 1.5 < plain().metrics(far)["log_score"] < 1.8


def test_a_far_origin_makes_no_ties():
    far = oj.fit(MODEL, data().assign(a=data()["a"] + 1e10))
    assert far.metrics()["concordance"] == pytest.approx(0.705502971, abs=1e-8)


def test_text_outcomes_and_saved_models(tmp_path):
    names = ["none", "mild", "bad", "awful"]
    own, new = (d.assign(y=np.take(names, d["y"])) for d in (data(), data(500, 1)))
    oj.fit(oj.Cumulative(MODEL, levels=names), own).save(tmp_path / "model.json")
    loaded = oj.load(tmp_path / "model.json")
    assert_allclose(loaded.metrics(new), plain().metrics(data(500, 1)))
    with pytest.raises(oj.DataError, match="'worse'"):
        loaded.metrics(new.replace("bad", "worse"))
    for call in (oj.validate, oj.Fit.metrics):
        with pytest.raises(oj.ModelError, match="saved model"):
            call(loaded)


def test_failed_replicates_are_counted_and_surveys_refused():
    rows = data().assign(t=data().index.isin(data().groupby("y").head(1).index))
    with pytest.warns(oj.OrdjaxWarning, match="replicates gave no"):
        counts = oj.validate(oj.fit(MODEL, rows), 60, seed=0)["replicates"]
    assert 40 < counts["log_score"] < counts["concordance"]
    with pytest.raises(oj.ModelError, match="survey"):
        oj.validate(oj.fit(MODEL, data(), survey=oj.Survey("b")))


@pytest.mark.parametrize("model", ["rare ~ a + b + t", slow(PAIR)])
def test_held_out_predictions_are_those_of_fits_to_the_other_rows(model):
    rows = data().assign(third=np.arange(300) % 3, a=data()["a"].mask(data().index == 5))
    fit = oj.fit(model, rows)
    held = oj.cross_validate(fit, 3, seed=0, cluster="third", predictions=True)
    for _, fold in rows.groupby("third"):
        expected = oj.fit(model, rows.drop(fold.index)).predict(fold)
        expected = expected.reindex(columns=held.columns, fill_value=0).mask(
            fold["a"].isna(), axis=0
        )
        assert_allclose(held.loc[fold.index], expected, atol=1e-6)
    outcome = fit.layout.outcomes[-1].name
    own = fit.metrics(outcome=outcome)
    assert_allclose(fit.metrics(outcome=outcome, predictions=fit.predict()), own, rtol=1e-5)
    assert quietly(fit.metrics, outcome=outcome, predictions=held)["rps"] > own["rps"]


def test_scorers():
    names, rows = ["none", "mild", "bad", "awful"], data()
    X, y, split = (
        rows[["a", "b", "t"]],
        np.take(names, rows["y"]),
        [np.split(np.arange(300), [200])],
    )
    scoring = ["concordance", "somers_d", "neg_rps", "neg_log_score", "calibration_slope"]
    model = make_pipeline(StandardScaler(), OrdinalClassifier(levels=names))
    found = cross_validate(model, X, y, cv=split, scoring={name: scorer(name) for name in scoring})
    expected = oj.fit("y ~ a + b + t", rows[:200]).metrics(rows[200:]) * [1, 1, -1, -1, 1]
    assert_allclose([found[f"test_{name}"][0] for name in scoring], expected, rtol=1e-4)
    other = LogisticRegression().fit(X, y)
    loss = log_loss(y, other.predict_proba(X))
    assert scorer("neg_log_score", names)(other, X, y) == pytest.approx(-loss)
    with pytest.raises(oj.DataError, match="no order"):
        scorer("concordance")(other, X, y)


@pytest.mark.slow
def test_random_effects_are_averaged_over():
    own, new = data().assign(y=lambda d: np.clip(d["y"] + d["site"] % 3 - 1, 0, 3)), data(500, 1)
    fit = oj.fit("y ~ a + t + (1 | site)", own)
    assert_allclose(fit.metrics()[SCORES], by_definition(fit, own), rtol=1e-6)
    assert_allclose(
        fit.metrics(new.drop(columns="site"))[SCORES], by_definition(fit, new), rtol=1e-6
    )


def test_the_slope_at_deciles_takes_weights_as_repeats():
    data = sample(300, levels=20).assign(w=lambda d: np.where(d["y"] > 14, 6, 1))
    fit = oj.fit(oj.Cumulative("y ~ a", scale="t"), data)
    repeated = data.loc[data.index.repeat(data["w"])]
    assert_allclose(fit.metrics(data, weights="w"), fit.metrics(repeated), rtol=1e-6)


def test_an_infinite_log_score_has_its_reason():
    fit = oj.fit("a ~ b", sample(60))
    with pytest.warns(oj.OrdjaxWarning, match="other folds lack"):
        fit.metrics(predictions=oj.cross_validate(fit, 3, seed=0, predictions=True))
