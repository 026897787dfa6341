import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit

import ordjax as oj
from tests.support import PAIR, TREND, quietly, sample

DATA = sample()


def test_the_linear_predictor():
    fit = oj.fit(oj.Cumulative("y ~ a + offset(b)", scale="t"), DATA)
    new = DATA[:5].assign(a=[0, 1, np.nan, 3, 4])
    assert_allclose(fit.predict(new, "linear")["linear"], fit.params["a"] * new["a"] + new["b"])
    above = fit.probabilities(new, "cumulative")["estimate"].unstack()
    assert_allclose(fit.predict(new, "link"), logit(above))
    assert (oj.fit("y ~ 1", DATA).predict(kind="linear") == 0).all().all()


def test_a_linear_predictor_per_cut_and_per_outcome():
    fit = oj.fit(TREND, DATA)
    assert_allclose(fit.predict(kind="link"), fit.predict(kind="linear") + fit.params[:3].values)
    pair = oj.fit(PAIR, DATA)
    linear = pair.predict(kind="linear", outcome="z")["linear"]
    assert_allclose(linear, pair.params["z:a"] * DATA["a"])
    with pytest.raises(oj.ModelError, match="outcome="):
        pair.predict(kind="linear")
    many = oj.fit("b ~ a", DATA)
    assert_allclose(many.predict(kind="linear")["linear"], many.params["a"] * DATA["a"])


def test_a_linear_predictor_that_is_infinite_is_nan():
    data = DATA.assign(top=(DATA["y"] == 3) & (DATA["t"] == 1))
    fit = quietly(oj.fit, "y ~ a + top", data)
    with pytest.warns(oj.OrdjaxWarning, match="separated"):
        linear = fit.predict(kind="linear")["linear"]
    assert_allclose(linear, (fit.params["a"] * data["a"]).mask(data["top"]))


@pytest.mark.parametrize(
    "term",
    [
        "bs(b, df=4)",
        "bs(b, df=4):t",
        "bs(b, knots=[2], degree=0)",
        "bs(log(b), df=4) + bs(a, df=3)",
        'cr(b, df=3, constraints="center", extrapolation="raise")',
    ],
)
def test_a_row_outside_a_spline_is_nan_and_spares_the_others(term):
    fit = oj.fit(f"y ~ {term}", DATA)
    new = pd.DataFrame({"b": [2, 9, np.nan, 2.5, -1], "a": 0, "t": 1}, list("vwxyz"))
    for call in (fit.predict, fit.mean):
        with pytest.warns(oj.OrdjaxWarning, match="outside its range.*NaN: 'w', 'z'"):
            table = call(new)
        assert table.loc[["w", "x", "z"]].isna().all().all()
        assert_allclose(table.loc[["v", "y"]], call(new.loc[["v", "y"]]))
    assert quietly(fit.predict, new[1:2]).isna().all().all()
    with pytest.raises(oj.DataError, match="outside its range"):
        fit.marginal_effects("b", at={"b": 9})


def test_each_undefined_term_is_named():
    fit = oj.fit(oj.Cumulative("y ~ bs(a, df=3)", scale="log(b)"), DATA)
    with pytest.warns(oj.OrdjaxWarning) as caught:
        table = fit.predict({"a": [0, 50, 0], "b": [0, 2, 2]})
    assert [str(each.message).split("'")[1] for each in caught] == ["bs(a, df=3)", "log(b)"]
    assert table.notna().all(axis=1).tolist() == [False, False, True]


@pytest.mark.parametrize(
    "levels", [np.float32([0.1, 0.3, 0.7, 0.9]), 1 - np.array([0.9, 0.7, 0.3, 0.1])]
)
def test_a_value_is_a_level_but_for_rounding(levels):
    typed = np.array([0.1, 0.3, 0.7, 0.9])
    fit, plain = (oj.fit("y ~ a", DATA.assign(y=each[DATA["y"]])) for each in (levels, typed))
    assert_allclose(fit.exceedance(DATA[:1], typed), plain.exceedance(DATA[:1], typed))
    assert_allclose(plain.metrics(DATA.assign(y=levels[DATA["y"]])), plain.metrics(), rtol=1e-6)
    assert fit.exceedance(DATA[:1], [0.90001])["estimate"].item() == 0


def test_scores_by_level():
    fit, scores = oj.fit("y ~ a", DATA), {3: 9, 2: 5, 1: 1, 0: 0}
    for given in (scores, pd.Series(scores)):
        assert_allclose(fit.mean(DATA[:2], scores=given), fit.mean(DATA[:2], scores=[0, 1, 5, 9]))
    with pytest.raises(oj.ModelError, match="a value for each level"):
        fit.mean(DATA[:2], scores={0: 1})


def test_hosmer_lemeshow_on_a_sparse_table_is_pearsons_test():
    sparse, ample = (oj.fit("y ~ g", DATA[:50], np.full(50, n)).goodness_of_fit() for n in (1, 2))
    assert sparse.loc["Hosmer-Lemeshow", "df"] == ample.loc["Pearson", "df"] == 4
