"""Narrow floats, the precision of matrix products, and JAX's checks for NaN and infinity."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from ordjax import core, nn
from tests.support import sample

DATA = sample(300)
X, Y = DATA[["a", "b"]].to_numpy(), DATA["y"].to_numpy()
BOTH = DATA[["y", "z"]].to_numpy()
TREND = core.CumulativeFamily(4, trend=[0], scores=[0, 1.003, 2.007])
PARAMS = np.array([1.5, 0.1, -1.4, 0.8, -0.4, 0.05])
NARROW = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def cast(tree, dtype):
    return jax.tree.map(lambda a: jnp.asarray(a, dtype), tree)


def exact(tree):
    return jax.tree.map(lambda a: np.asarray(a, float), tree)


def logistic_probabilities(predictors):
    """From the predictors (rows, cuts)."""
    return -np.diff(expit(predictors), prepend=1, append=0)


def random_head():
    rng = np.random.default_rng(0)
    head = nn.GlobalOddsHead(nn.TrendOddsHead(2, 4), nn.ProportionalOddsHead(2, 3))
    return jax.tree.map(lambda a: a + rng.normal(0, 0.1, a.shape), head)


@NARROW
@pytest.mark.slow
def test_distributions_compute_in_float32(dtype):
    ordinal = cast(core.Ordinal(np.array([0.1, 0, -0.1]), 3 * X[:, 0]), dtype)
    wanted = logistic_probabilities(exact(ordinal.cuts) + exact(ordinal.shift)[:, None])
    assert_allclose(ordinal.probs(), wanted, rtol=1e-4)
    assert_allclose(ordinal.log_prob(Y), np.log(wanted[np.arange(300), Y]), atol=1e-4)
    pair, key = core.OrdinalPair(ordinal, ordinal, cast(X[:, 1], dtype)), jax.random.key(0)
    assert_allclose(pair.probs().sum(-1), wanted, atol=1e-6)
    for narrow in (ordinal, pair):
        assert (narrow.sample(key, (9,)) == cast(narrow, "float32").sample(key, (9,))).all()


@NARROW
@pytest.mark.slow
def test_likelihoods_and_fits_compute_in_float32(dtype):
    params, x, weights = narrow = cast((PARAMS, X, DATA["b"].to_numpy()), dtype)
    b, rows, w = exact(narrow)
    wanted = logistic_probabilities(
        b[:3] + (rows @ b[3:5])[:, None] + b[5] * rows[:, :1] * TREND.scores
    )
    assert_allclose(core.probabilities(TREND, params, x), wanted, rtol=1e-5)
    loglik = w @ np.log(wanted[np.arange(300), Y])
    assert core.loglik(TREND, params, x, Y, weights) == pytest.approx(loglik, rel=1e-6)
    fits = [core.estimate(TREND, columns, Y) for columns in (x, cast(x, "float32"))]
    assert_allclose(fits[0].params, fits[1].params, rtol=1e-5)


@NARROW
def test_products_of_scores_are_taken_in_float32(dtype):
    margin, scores = core.CumulativeFamily(3), cast((np.array([1.1, 2.3]),) * 2, dtype)
    params = np.array([1, -1, 1, -1, 0.2, 0.3])
    narrow, wide = (
        core.probabilities(
            core.GlobalOddsFamily(margin, margin, baseline="trend", scores=pair), params, X[:1, :0]
        )
        for pair in (scores, exact(scores))
    )
    assert_allclose(narrow, wide, rtol=1e-6)


@NARROW
def test_heads_compute_in_float32(dtype):
    head, x, weights = cast((random_head(), X, DATA["b"].to_numpy()), dtype)
    wide_head, wide_x, wide_weights = cast((head, x, weights), "float32")
    assert_allclose(head(x).probs(), wide_head(wide_x).probs(), rtol=1e-5)
    wanted = nn.loss(wide_head, wide_x, BOTH, wide_weights)
    assert_allclose(nn.loss(head, x, BOTH, weights), wanted, rtol=1e-6)


SCALED = core.CumulativeFamily(4, trend=[0], scale=[1])
FUNCTIONS = {
    "loglik": lambda x: core.loglik(TREND, PARAMS, x, Y),
    "probabilities": lambda x: core.probabilities(TREND, PARAMS, x)[:, 0].sum(),
    "estimate": lambda x: sum(part.sum() for part in core.estimate(SCALED, x, Y)[:3]),
    "new head": lambda x: nn.loss(nn.TrendOddsHead(2, 2), x, Y % 2),
    "heads": lambda x: nn.loss(random_head(), x, BOTH),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_matrix_product_asks_for_full_precision(name):
    program = str(jax.make_jaxpr(jax.value_and_grad(FUNCTIONS[name]))(X))
    products = re.findall(r"dot_general\[.*?\n\s*\]|dot_general\[[^\n]*\] ", program, re.DOTALL)
    assert len(products) == program.count("dot_general") > 0
    assert all("HIGHEST" in product for product in products)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.slow
def test_ordinary_data_pass_the_checks_for_nan_and_infinity(name):
    with jax.debug_nans(True), jax.debug_infs(True):
        value = FUNCTIONS[name](X)
        assert_allclose(jax.value_and_grad(FUNCTIONS[name])(X)[0], value, rtol=1e-4)
