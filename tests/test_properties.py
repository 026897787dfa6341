"""What must hold for any data."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from tests.support import PAIR, TREND, sample

MIXED = oj.Cumulative("y ~ a + b", link="probit", trend="a", nominal="t", scale="b")
every_family = pytest.mark.parametrize(
    "model", ["y ~ a + b + g", TREND, MIXED, PAIR], ids=["plain", "trend", "mixed", "pair"]
)
seeds = pytest.mark.parametrize("seed", [1, 2])


def assert_same(fit, other):
    assert fit.loglik == pytest.approx(other.loglik, rel=1e-10)
    assert_allclose(fit.params, other.params, rtol=1e-7, atol=1e-9)
    assert_allclose(fit.se, other.se, rtol=1e-5)


@every_family
@seeds
def test_weights_equal_repeated_rows(model, seed):
    data = sample(500, seed).assign(w=np.random.default_rng(seed).integers(0, 4, 500))
    assert_same(
        oj.fit(model, data, weights="w"), oj.fit(model, data.loc[data.index.repeat(data["w"])])
    )


@every_family
@seeds
def test_row_order_does_not_matter(model, seed):
    data = sample(500, seed)
    assert_same(oj.fit(model, data), oj.fit(model, data.sample(frac=1, random_state=seed)))


@every_family
@pytest.mark.parametrize(("factor", "shift"), [(1e-9, 0), (1e12, 0), (3600, 1.7e9)])
def test_units_do_not_matter(model, factor, shift):
    data = sample(500, 1)
    moved = data.assign(a=data["a"] * factor + shift, b=data["b"] / factor)
    fit, other = oj.fit(model, data), oj.fit(model, moved)
    slope = "y:a" if model is PAIR else "a"
    assert other.status == "converged"
    assert other.params[slope] * factor == pytest.approx(fit.params[slope], rel=1e-7)
    assert other.se[slope] * factor == pytest.approx(fit.se[slope], rel=1e-5)
    assert_allclose(other.predict(moved), fit.predict(data), atol=1e-8)


@every_family
def test_probabilities_are_a_distribution(model):
    chances = oj.fit(model, sample(500, 1)).predict().to_numpy()
    assert chances.min() >= 0
    assert_allclose(chances.sum(1), 1, atol=1e-13)


@pytest.mark.parametrize(("link", "mirror"), [("logit", "logit"), ("cloglog", "loglog")])
@seeds
def test_reversing_the_levels_mirrors_the_fit(link, mirror, seed):
    data = sample(seed=seed)
    fit = oj.fit(oj.Cumulative("y ~ a + b", link=link), data)
    reverse = oj.fit(oj.Cumulative("y ~ a + b", link=mirror, levels=[3, 2, 1, 0]), data)
    assert_allclose(reverse.params, -fit.params.iloc[[2, 1, 0, 3, 4]], rtol=1e-8)


def test_swapping_the_outcomes_transposes_the_fit():
    data = sample()
    fit, swapped = oj.fit(PAIR, data), oj.fit(oj.GlobalOdds(PAIR.second, PAIR.first, "t"), data)
    assert_allclose(swapped.params[fit.params.index], fit.params, rtol=1e-8)
    assert_allclose(
        swapped.predict().swaplevel(axis=1).sort_index(axis=1), fit.predict(), atol=1e-10
    )


def test_a_term_may_be_repeated_in_the_formula_or_not():
    data = sample()
    assert_same(oj.fit(oj.Cumulative("y ~ a + b", trend="t"), data), oj.fit(TREND, data))


def test_scores_per_term():
    data, scores = sample(800), [[0, 1, 4], [1, 0, 1]]
    listed = oj.fit(oj.Cumulative("y ~ 1", trend="t + a", scores=scores), data)
    assert_same(
        listed,
        oj.fit(
            oj.Cumulative("y ~ 1", trend="t + a", scores={"a": scores[1], "t": scores[0]}), data
        ),
    )
    ratios = np.log(listed.odds_ratios()["estimate"])
    for term, own in zip("ta", scores, strict=True):
        assert_allclose(
            ratios[term][:3], listed.params[term] + listed.params[f"{term}[trend]"] * np.array(own)
        )


def test_nothing_of_the_callers_changes():
    data = sample()
    before = data.copy()
    fit = oj.fit("y ~ a + b", data)
    pd.testing.assert_frame_equal(data, before)
    assert not jax.config.jax_enable_x64
    assert fit.params.dtype == fit.cov.to_numpy().dtype == np.float64
    data.loc[:, "a"] *= 2
    assert_allclose(fit.predict(), fit.predict(before))


def test_a_fit_can_be_pickled():
    fit = oj.fit("y ~ bs(a, df=4) + C(t) + g", sample())
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(fit)).predict(), fit.predict())
