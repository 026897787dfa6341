"""Hypotheses as people write them."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from tests.support import sample


@pytest.fixture(scope="module")
def fit():
    return oj.fit("y ~ a + t + g + I(b >= 2)", sample())


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("a = -0.5", lambda a, t, q: a + 0.5),
        ("a + -1*t", lambda a, t, q: a - t),
        ("a = 1e-3", lambda a, t, q: a - 0.001),
        ("2.5E1 * (a - t) / 2 == t * 3", lambda a, t, q: 12.5 * (a - t) - 3 * t),
        ("g[T.q] - `g[T.q]` * 3 = -a", lambda a, t, q: a - 2 * q),
    ],
)
def test_text_is_read_as_arithmetic(fit, text, function):
    assert_allclose(fit.contrast(text)["estimate"], function(*fit.params[["a", "t", "g[T.q]"]]))


@pytest.mark.parametrize(
    "text", ["a * t", "1 / a", "a / 0", "a ** 2", "a t", "2(a)", "=", "a=", "a, t"]
)
def test_text_that_is_not_linear_is_refused(fit, text):
    with pytest.raises(oj.ModelError, match=r"Cannot read|Unknown parameter"):
        fit.contrast(text)


def test_a_chain_of_equations_is_tested_whole(fit):
    assert_allclose(fit.wald_test("a = t = 0"), fit.wald_test(["a", "t"]))
    table = fit.contrast("I(b >= 2) = `Intercept[>=1]` = 1")
    assert_allclose(table["estimate"], fit.params[["I(b >= 2)", "Intercept[>=1]"]] - 1)


def test_a_series_is_read_by_its_labels(fit):
    weights = pd.Series({"a": 1, "t": -1})
    for given in (weights, [weights], weights.reindex(fit.params.index[::-1], fill_value=0)):
        assert_allclose(fit.contrast(given), fit.contrast("a - t"))

    rows = np.triu(np.ones((len(fit.params),) * 2))
    frame = pl.DataFrame(rows, list(fit.params.index), orient="row")
    assert_allclose(fit.contrast(frame)["estimate"], rows @ fit.params)

    def both(p):
        return {"ratio": jnp.exp(p["a"]), "slope": p["t"]}

    for null in ({"ratio": 1}, pd.Series({"slope": 0, "ratio": 1})):
        assert_allclose(fit.delta(both, null=null), fit.delta(both, null=np.array([1, 0])))


@pytest.mark.parametrize("seed", range(8))
def test_an_effect_that_the_model_rules_out_has_no_p_value(seed):
    effect = oj.fit("y ~ a + I(b >= 2)", sample(seed=seed)).treatment_effect("b", 1.5, 1.2)
    assert effect["p"].isna().all()
