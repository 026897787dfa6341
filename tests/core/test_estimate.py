from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax import core
from tests.support import PAIR, quietly, sample

DATA = sample(120)
X, Y = DATA[["a", "b"]].to_numpy(), DATA["y"].to_numpy()


def difference(function, point, direction, step=1e-4):
    up, down = (
        function(jax.tree.map(lambda p, d, s=s: p + s * d, point, direction)) for s in (step, -step)
    )
    return (up - down) / (2 * step)


def dot(a, b):
    return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, a, b)))


@pytest.mark.slow
def test_gradients_through_the_fit(x64):
    """In the covariates, an offset, the weights, the scores and the penalty."""
    rng = np.random.default_rng(0)
    point = (
        np.column_stack([X, rng.normal(0, 0.3, 120)]),
        rng.integers(0, 3, 120) + 0.5,
        np.array([0, 1, 2.5]),
        0.7,
    )
    direction = jax.tree.map(lambda a: rng.normal(size=np.shape(a)), point)

    @jax.jit
    def outputs(point):
        x, weights, scores, ridge = point
        estimate = core.estimate(
            core.CumulativeFamily(4, trend=[0], scores=scores, offset=2), x, Y, weights, ridge=ridge
        )
        return jnp.concatenate([estimate.params, estimate.se, estimate.loglik[None]])

    expected = difference(outputs, point, direction)
    assert_allclose(jax.jvp(outputs, (point,), (direction,))[1], expected, rtol=1e-4, atol=1e-6)
    assert_allclose(
        dot(jax.grad(lambda p: outputs(p).sum())(point), direction), expected.sum(), rtol=1e-5
    )


@pytest.mark.slow
def test_second_order(x64):
    gradient = jax.jit(
        jax.grad(lambda w: core.estimate(core.CumulativeFamily(4), X, Y, w).params[3])
    )
    weights, direction = np.ones(120), np.random.default_rng(1).normal(size=120)
    assert_allclose(
        jax.jvp(gradient, (weights,), (direction,))[1],
        difference(gradient, weights, direction),
        atol=1e-7,
    )


@pytest.mark.slow
def test_a_failed_data_set_is_marked_and_leaves_the_others_alone(x64):
    separated, constant = np.digitize(X[:, 0], [-1, 0, 1]), np.full_like(Y, 2)

    @jax.jit
    @partial(jax.grad, has_aux=True)
    def total(x, y, counted):
        estimate = jax.vmap(lambda y: core.estimate(core.CumulativeFamily(4), x, y))(y)
        return jnp.where(counted, estimate.params[:, 3], 0).sum(), estimate.status

    gradient, status = total(X, np.stack([Y, separated, constant]), np.ones(3, bool))
    expected, _ = total(X, np.stack([Y, Y, Y]), np.arange(3) == 0)
    assert (status == core.Status.CONVERGED).tolist() == [True, False, False]
    assert np.any(expected)
    assert_allclose(gradient, expected, atol=1e-12)


@pytest.mark.slow
def test_float32_converges_to_its_own_accuracy():
    fit = oj.fit("y ~ a + b", DATA.assign(b=DATA["b"] + 2000))
    estimate = core.estimate(*(lambda a: (a.family, a.x, a.y))(fit.arrays()))
    assert (estimate.params.dtype, estimate.status) == (np.float32, core.Status.CONVERGED)
    assert_allclose(estimate.params, fit.params, rtol=2e-3)
    assert_allclose(estimate.se, fit.se, rtol=2e-3)
    assert (
        core.estimate(core.CumulativeFamily(4), X, np.digitize(X[:, 0], [-1, 0, 1])).status
        != core.Status.CONVERGED
    )


@pytest.mark.slow
def test_two_outcomes_equal_the_frame_level_fit(x64):
    fit = oj.fit(PAIR, DATA.assign(z=DATA["z"].mask(DATA.index < 9)))
    family, params, x, y, weights, _ = fit.arrays()
    estimate = core.estimate(family, x, y)
    assert_allclose(estimate.params, params, rtol=1e-8)
    assert_allclose(estimate.cov, fit.cov, rtol=1e-4, atol=1e-8)
    assert core.loglik(family, params, x, y, weights) == pytest.approx(fit.loglik)


@pytest.mark.parametrize(
    ("model", "lacking"),
    [
        *(("y ~ a + b", levels) for levels in ([0], [1], [3], [1, 2], [0, 3])),
        (oj.Cumulative("y ~ a + t", nominal="t"), [2]),
        (oj.Cumulative("y ~ a + t", trend="t"), [0, 1]),
        (PAIR, [1]),
        ("many ~ a + t", [0, 1, 7, 20, 21, 39]),
    ],
    ids=str,
)
@pytest.mark.slow_after(1)
def test_absent_levels_leave_the_other_estimates_as_they_are(x64, model, lacking):
    data = sample(400).assign(many=sample(400, levels=40)["y"].rank(method="first") // 10.01)
    whole = oj.fit(model, data)
    family, _, x, y, *_ = whole.arrays()
    kept = ~np.isin(y.reshape(400, -1)[:, 0], lacking)
    own, estimate = quietly(oj.fit, model, data[kept]), core.estimate(family, x, y, 1.0 * kept)
    shared = whole.params.index.isin(own.params.index)
    assert estimate.status == core.Status.CONVERGED
    assert_allclose(estimate.params[shared], own.params, atol=1e-6)
    assert_allclose(estimate.se[shared], own.se, rtol=1e-4)
    assert estimate.loglik == pytest.approx(own.loglik)
    assert np.isfinite(estimate.cov).all()
    assert np.isfinite(core.loglik(family, estimate.params, x, y))


@pytest.mark.parametrize("levels", [4, 40])
@pytest.mark.slow
def test_gradients_when_a_minibatch_lacks_levels(x64, levels):
    y, rng = sample(120, levels=levels)["y"].to_numpy(), np.random.default_rng(0)
    rows, family = np.flatnonzero((y != 1) & (y != levels - 1))[:40], core.CumulativeFamily(levels)
    point = X, rng.uniform(1, 2, 40)
    direction = jax.tree.map(lambda a: rng.normal(size=a.shape), point)

    @jax.jit
    def held_out(point):
        estimate = core.estimate(family, point[0][rows], y[rows], point[1])
        return core.loglik(family, estimate.params, point[0], y) + estimate.se.sum()

    expected = difference(held_out, point, direction)
    assert abs(expected) > 0.1
    assert_allclose(dot(jax.grad(held_out)(point), direction), expected, rtol=1e-4)


def test_small_float32_minibatches_keep_their_gradient():
    family, rows = core.CumulativeFamily(8), np.random.default_rng(0).integers(120, size=(100, 16))
    x, y = jnp.asarray(X), jnp.asarray(sample(120, levels=8)["y"])

    def held_out(x, rows):
        estimate = core.estimate(family, x[rows], y[rows], ridge=0.1)
        return core.loglik(family, estimate.params, x, y)

    gradients = jax.jit(jax.vmap(jax.grad(held_out), (None, 0)))(x, rows)
    assert np.isfinite(gradients).all()
    assert (gradients[np.arange(100)[:, None], rows] != 0).all()
