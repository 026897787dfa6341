"""What it takes to add a link, or a kind of term."""

from dataclasses import dataclass, field

import jax.numpy as jnp
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax.core.kinds import KINDS, Kind
from ordjax.core.links import LINKS, Link, Tail
from ordjax.design import structure
from tests.support import sample

DATA = sample(400, levels=5)


def test_a_new_link_is_one_entry(monkeypatch):
    def tail(t, unit):
        return Tail(jnp.exp(-2 * t - unit) / (1 + jnp.exp(-2 * t)), -2 * t)

    monkeypatch.setitem(LINKS, "steep", Link(tail, tail, lambda p, xp: xp.log(p / (1 - p)) / 2))
    steep, logit = (oj.fit(oj.Cumulative("y ~ a", link=link), DATA) for link in ("steep", "logit"))
    assert_allclose(2 * steep.params, logit.params, rtol=1e-6)
    assert_allclose(steep.marginal_effects()["se"], logit.marginal_effects()["se"], rtol=1e-5)
    assert "steep P(y" in str(steep.summary())


def test_a_new_kind_of_term_is_one_entry_and_its_keyword(monkeypatch):
    @dataclass(frozen=True)
    class Model(oj.Cumulative):
        curve: str | None = field(default=None, kw_only=True)

    @dataclass(frozen=True, eq=False)
    class Family(oj.core.CumulativeFamily):
        curve: tuple = field(default=(), kw_only=True)

    squares = oj.fit(oj.Cumulative("y ~ a", trend="t", scores=[0, 1, 4, 9]), DATA)
    with monkeypatch.context() as patch:
        patch.setitem(
            KINDS, "curve", Kind("scored", "Curves", "i^2 x'c", "[curve]", lambda i: i**2)
        )
        patch.setattr(structure, "CumulativeFamily", Family)
        fit = oj.fit(Model("y ~ a", curve="t"), DATA)
        assert "Curves" in str(fit.summary())
        assert_allclose(fit.params["t[curve]"], squares.params["t[trend]"])
        assert_allclose(fit.odds_ratios().loc["t"], squares.odds_ratios().loc["t"])
        assert fit.odds_ratios().index[-1] == ("t", "curve")
