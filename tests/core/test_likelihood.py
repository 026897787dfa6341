import json
from itertools import combinations

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from ordjax import core
from ordjax.core import cells
from ordjax.core.derivatives import derivatives
from ordjax.core.links import LINKS
from ordjax.core.rows import Rows
from tests import oracle
from tests.support import CASES

C = core.CumulativeFamily
FAMILIES = {
    **{link: C(4, link=link) for link in LINKS},
    "binary": C(2),
    "mixed": C(4, trend=[0, 1], scores=[[0, 1, 3], [1, 0, 1]], nominal=[2], scale=[0], offset=3),
    "many cuts": C(15, trend=[0]),
    "band": C(33, trend=[1], scale=[0]),
    "additive": core.GlobalOddsFamily(
        C(3, trend=[0]),
        C(4, link="probit", scale=[1]),
        columns=[0],
        baseline="additive",
        nominal=[2],
    ),
    "free": core.GlobalOddsFamily(C(3), C(2), columns=[1], baseline="free"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if n == "additive" else n for n in FAMILIES]
)
@pytest.mark.slow_after(2)
def test_the_solvers_hessian_is_that_of_the_plain_loglik(name, x64):
    family, rng = FAMILIES[name], np.random.default_rng(0)
    likelihood, reads = family.bind(4)
    x, weights, params = (
        rng.uniform(-1, 1, (40, 4)),
        rng.random(40),
        rng.normal(0, 0.005, likelihood.size),
    )
    y = np.column_stack([rng.integers(-1, levels, 40) for levels in likelihood.levels])
    for margin in likelihood.margins:
        params[margin.location.terms[0].params] = np.linspace(2, -2, margin.levels - 1)
    rows = Rows(
        jnp.array(x.T[reads]), np.where(y < 0, likelihood.levels, y).T.astype(np.int32), weights
    )

    def plain(params):
        return core.loglik(family, params, x, y.squeeze(), weights)

    sums = jax.jit(lambda params: derivatives(likelihood, params, lambda _: rows, 1))(params)
    value, gradient, hessian = jax.jit(
        lambda p: (*jax.value_and_grad(plain)(p), jax.hessian(plain)(p))
    )(params)
    assert_allclose(sums.loglik, value, rtol=1e-13)
    assert_allclose(sums.gradient, gradient, atol=1e-10)
    assert_allclose(sums.information.dense(), -hessian, atol=1e-9)


@pytest.mark.parametrize("link", LINKS)
def test_loglik_is_the_models_definition(link, x64):
    rng = np.random.default_rng(1)
    x, y, params = (
        rng.uniform(-1, 1, (30, 2)),
        rng.integers(3, size=30),
        np.array([1, -1, 0.5, 0.2, 0.3, -0.1, 0.4]),
    )
    predictor = oracle.cut_design(x, 3, [0], [1]) @ params[:6] / np.exp(0.4 * x[:, :1])
    loglik = core.loglik(C(3, link=link, trend=[0], nominal=[1], scale=[0]), params, x, y)
    assert loglik == pytest.approx(
        oracle.loglik(oracle.level_probabilities(predictor, link), y), rel=1e-12
    )


def pair_log_probability(values, y):
    return core.OrdinalPair(
        core.Ordinal(values[:2]), core.Ordinal(values[2:4]), values[4]
    ).log_prob(y)


def exact_cell(a, next_a, b, next_b, log_odds):
    r = mp.exp(log_odds + mp.mpf(10) ** -100)

    def both(first, second):
        u, v = (1 / (1 + mp.exp(-e)) for e in (first, second))
        s = 1 + (u + v) * (r - 1)
        return (s - mp.sqrt(s * s - 4 * r * (r - 1) * u * v)) / (2 * (r - 1))

    return mp.log(both(a, b) - both(next_a, b) - both(a, next_b) + both(next_a, next_b))


def test_plackett_cells_and_their_derivatives(x64):
    rows = json.loads((CASES / "plackett_cells.json").read_text())
    ends = np.array([[*row["first"], *row["second"], row["log_odds_ratio"]] for row in rows], float)
    values = np.where(np.isnan(ends), [500, -500, 500, -500, 0], ends)
    computed, gradients = jax.jit(jax.vmap(jax.value_and_grad(pair_log_probability), (0, None)))(
        values, np.array([1, 1])
    )
    assert_allclose(computed, [row["log_probability"] for row in rows], rtol=1e-8, atol=1e-8)
    with mp.workdps(400):
        for point, gradient in zip(values[::3], gradients[::3], strict=True):
            exact = [
                mp.diff(exact_cell, list(map(mp.mpf, point)), tuple(counts), h=mp.mpf(10) ** -40)
                for counts in np.eye(5, dtype=int).tolist()
            ]
            assert_allclose(gradient, np.array(exact, float), rtol=1e-6, atol=1e-7)


EXACT = {
    "logit": lambda e: 1 / (1 + mp.exp(-e)),
    "probit": mp.ncdf,
    "cauchit": lambda e: 0.5 + mp.atan(e) / mp.pi,
    "cloglog": lambda e: mp.exp(-mp.exp(-e)),
    "loglog": lambda e: -mp.expm1(-mp.exp(e)),
}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(("dtype", "rtol"), [("float64", 1e-8), ("float32", 2e-4)])
@pytest.mark.slow_after(3)
def test_tails_are_accurate(link, dtype, rtol, x64):
    far = {"logit": 800, "probit": 40, "cauchit": 1e3}.get(link, 30)
    shifts = np.array([-far, -5, 0, 0.5, 5, {"cloglog": 700, "loglog": 6}.get(link, far)], dtype)

    def middle(shift):
        return core.Ordinal(jnp.array([0.5, -0.5], dtype), shift, link).log_prob(1)

    functions = (middle, jax.grad(middle), jax.grad(jax.grad(middle)))[
        : 3 if dtype == "float64" else 2
    ]
    computed = jax.jit(jax.vmap(lambda shift: [f(shift) for f in functions]))(shifts)
    with mp.workdps(600):
        exact = [
            list(
                mp.diffs(
                    lambda s: mp.log(EXACT[link](s + 0.5) - EXACT[link](s - 0.5)),
                    mp.mpf(float(s)),
                    len(functions) - 1,
                )
            )
            for s in shifts
        ]
    assert computed[0].dtype == dtype
    assert_allclose(np.transpose(computed), np.array(exact, float), rtol=rtol, atol=rtol)


def test_extreme_and_masked_rows_have_finite_gradients_in_float32():
    def total(shift, log_odds, y):
        margin = core.Ordinal(jnp.array([1.0, -1.0]), shift)
        return (
            core.OrdinalPair(margin, margin, log_odds).log_prob(y).sum()
            + margin.log_prob(y[:, 0]).sum()
        )

    shift, log_odds = jnp.array([300, -300, 0, 3, jnp.nan]), jnp.array([2, -2, 0, 25, jnp.nan])
    y = jnp.array([[0, 0], [2, 1], [1, -1], [0, 2], [-1, -1]])
    value, (d_shift, d_odds) = jax.jit(jax.value_and_grad(total, (0, 1)))(shift, log_odds, y)
    assert np.isfinite([value, *d_shift, *d_odds]).all()
    assert_allclose(d_shift[np.array([0, 1, 4])], [-3, 3, 0], atol=1e-5)
    assert_allclose(d_odds, [1, 1, 0, -1, 0], atol=1e-3)


def test_samples_follow_the_probabilities():
    first, second = (
        core.Ordinal(jnp.array([1.0, -1.0]), 0.4, "probit"),
        core.Ordinal(jnp.array([0.5, -0.5])),
    )
    log_odds = jnp.array([[1.0, 1.2], [0.8, 1.0]])
    pair = core.OrdinalPair(first, second, log_odds, per_cut=True)
    probabilities, draws, singles = jax.jit(
        lambda key: (pair.probs(), pair.sample(key, (40_000,)), first.sample(key, (40_000,)))
    )(jax.random.key(0))
    margins = oracle.above(np.array([[1.4, -0.6]]), "probit"), oracle.above(np.array([[0.5, -0.5]]))
    assert_allclose(
        probabilities.ravel(),
        oracle.cell_probabilities(*margins, np.array(log_odds)[None])[0],
        atol=1e-6,
    )
    assert_allclose(
        np.bincount(3 * draws[:, 0] + draws[:, 1]) / 40_000, probabilities.ravel(), atol=0.008
    )
    assert_allclose(np.bincount(singles) / 40_000, probabilities.sum(1), atol=0.008)


def test_bad_codes_and_shapes_do_not_pass_silently():
    x, params = np.zeros((2, 1), "float32"), np.array([1, -1, 0], "float32")
    assert np.isnan(core.loglik(C(3), params, x, np.array([1, 3])))
    with pytest.raises(ValueError, match="4 parameters"):
        core.loglik(C(4), params, x, np.array([1, 2]))
    with pytest.raises(ValueError, match="y has shape"):
        core.loglik(C(3), params, x, np.array([1, 2, 0]))


def test_two_crossed_margins_do_not_make_a_possible_cell():
    family = core.GlobalOddsFamily(core.CumulativeFamily(3), core.CumulativeFamily(3))
    assert core.probabilities(family, np.array([-1.0, 1, -1, 1, 0]), np.empty((1, 0)))[0, 4] < 0


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow_after(2)
def test_crossed_cuts_never_give_a_level_or_cell_a_probability(link, dtype, x64):
    sizes = np.array([0.1, 1, 3, 5, 10, 17, 37, 50, 300, 1e4])
    upper, lower = np.array(list(combinations([*-sizes[::-1], *sizes], 2)), dtype).T
    inside = np.zeros(len(upper), bool)
    crossed = cells.Interval(LINKS[link], jnp.array(upper), jnp.array(lower), inside, inside)
    assert not (cells.probability([crossed]).mantissa > 0).any()
    one = jnp.ones(len(upper), dtype)
    other = cells.Interval(LINKS[link], one, -one, inside, inside)
    assert not (cells.probability([crossed, other], [one] * 4).value() > 1e-6).any()
