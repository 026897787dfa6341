import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax import core
from tests.support import PAIR, quietly, sample

DATA = sample()
APART = oj.GlobalOdds(PAIR.first, PAIR.second, None)


@pytest.mark.parametrize(
    "first", [PAIR.first, oj.Cumulative("y ~ a", trend="t", scale="b", link="probit")]
)
@pytest.mark.slow
def test_independent_outcomes_are_their_two_fits(first):
    data = DATA.assign(z=DATA["z"].mask(DATA.index < 40), w=DATA.index % 3 + 1)
    fit = oj.fit(oj.GlobalOdds(first, "z ~ a", None), data, weights="w")
    each = [oj.fit(model, data, weights="w") for model in (first, "z ~ a")]
    assert fit.loglik == pytest.approx(sum(own.loglik for own in each))
    assert_allclose(fit.params, pd.concat([own.params for own in each]), atol=1e-6)
    assert_allclose(fit.se, pd.concat([own.se for own in each]), rtol=1e-5)
    y, z = (own.predict().to_numpy() for own in each)
    assert_allclose(fit.predict(), (y[:, :, None] * z[:, None]).reshape(len(y), -1), atol=1e-7)
    assert core.loglik(*fit.arrays()[:5]) == pytest.approx(fit.loglik, rel=1e-5)


def test_it_is_the_null_of_the_test_of_independence():
    small, large = oj.fit(APART, DATA), oj.fit(PAIR, DATA)
    wald = oj.compare(small, large, test="wald").iloc[1]
    wanted = large.wald_test(["`association:Intercept`", "`association:t`"])
    assert (wald["statistic"], wald["df"]) == pytest.approx((wanted["statistic"], 2))
    assert "independent" in str(small) and "association" not in str(small)


def test_follow_up_calls_and_refits():
    fit = oj.fit(APART, DATA.assign(site=DATA.index // 5), cluster="site")
    assert fit.cov.loc["y:a", "z:a"] > 0  # The sandwich sees the association that was left out.
    assert_allclose(fit.marginal_effects("a", "joint")["estimate"].sum(), 0, atol=1e-12)
    given = fit.probabilities(DATA[:1], "conditional", outcome="z")["estimate"].to_numpy()
    alone = fit.probabilities(DATA[:1], "marginal", outcome="z")["estimate"]
    assert_allclose(given, np.tile(alone, 4))
    fits = oj.fit_many(APART, DATA.assign(half=DATA.index % 2), by="half")
    assert_allclose(fits.params.loc[0], oj.fit(APART, DATA[::2]).params, atol=1e-5)


def test_two_crossed_margins_are_not_a_probability():
    margins = [oj.Cumulative(f"{name} ~ 1", nominal="a") for name in "yz"]
    fit = quietly(oj.fit, oj.GlobalOdds(*margins, None), DATA)
    with pytest.warns(oj.OrdjaxWarning, match="negative probability"):
        assert fit.predict({"a": [-1e3, 1e3]}).isna().all(axis=1).any()


def test_independent_outcomes_have_no_association():
    with pytest.raises(oj.ModelError, match="no association"):
        oj.fit(oj.GlobalOdds("y ~ a", "z ~ a", oj.Association("t", baseline="independent")), DATA)
    with pytest.raises(oj.ModelError, match="with an association"):
        oj.fit(APART, DATA).global_odds_ratios()
