from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax.fitting.estimates import Estimates
from tests.support import PAIR, SPLINE, TREND, quietly, sample

DATA = sample(400)
RMS = {
    ("a", "any"): (46.57795193, 6),
    ("a", "nonlinear"): (7.58578712, 4),
    ("a", "interactions"): (1.37406580, 3),
    ("t", "any"): (4.70697379, 4),
    ("t", "interactions"): (1.37406580, 3),
    ("g", "any"): (2.61372994, 4),
    ("g", "interactions"): (0.36640042, 2),
    ("b", "any"): (1.83831321, 3),
    ("b", "interactions"): (0.36640042, 2),
}


def test_it_is_the_anova_of_rms_with_or_without_the_rows():
    fit = oj.fit(SPLINE, DATA)
    bare = Estimates(*(getattr(fit, field.name) for field in fields(Estimates)))
    for table in (fit.anova(), oj.Fit.anova(bare)):
        assert table.index.tolist() == list(RMS)
        assert_allclose(table[["statistic", "df"]], list(RMS.values()), rtol=1e-5)


def test_with_clusters_as_robcov():
    table = oj.fit(SPLINE, DATA, cluster=DATA.index // 10).anova()
    # robcov has no factor G / (G - 1).
    wanted = np.array([57.7117913, 11.8143167, 1.3436143]) * 39 / 40
    assert_allclose(table.loc["a", "statistic"], wanted, rtol=1e-5)


def test_non_proportionality_as_from_clm():
    table = oj.fit(oj.Cumulative("y ~ a + a:t", nominal="t"), DATA).anova().loc["t"]
    assert table.index.tolist() == ["any", "interactions", "non-proportional"]
    wanted = [(4.4139598, 4), (0.32232866, 1), (1.0116149, 2)]
    assert_allclose(table[["statistic", "df"]], wanted, rtol=1e-5)
    trend = oj.fit(TREND, DATA)
    p = trend.anova().loc[("t", "non-proportional"), "p"]
    assert p == pytest.approx(trend.tidy().loc["t[trend]", "p"])


@pytest.mark.parametrize("terms", ["poly(b, 3)", "bs(b, df=3)", "center(b) + I(b**2) + I(b**3)"])
def test_a_cubic_is_tested_alike_however_it_is_written(terms):
    wanted = oj.fit("y ~ b + I(b**2) + I(b**3)", DATA).wald_test(["I(b ** 2)", "I(b ** 3)"])
    found = oj.fit(f"y ~ {terms}", DATA).anova().loc[("b", "nonlinear")]
    assert_allclose(found, wanted, rtol=1e-4)


def test_a_spline_of_a_logarithm_is_tested_against_that_logarithm():
    table = oj.fit("y ~ poly(log(b), 3)", DATA).anova()
    wanted = oj.fit("y ~ poly(c, 3)", DATA.assign(c=np.log(DATA["b"]))).anova()
    assert_allclose(table, wanted, rtol=1e-5)


def test_each_part_and_the_scale():
    pair = oj.fit(PAIR, DATA)
    assert_allclose(pair.anova(), pair.test_terms())
    assert pair.anova().index[-1] == ("association", "t", "any")
    scaled = oj.fit(oj.Cumulative("y ~ a + offset(b)", scale="t"), DATA)
    p = scaled.anova().loc[("t", "scale"), "p"]
    assert p == pytest.approx(scaled.tidy().loc["t[scale]", "p"])
    assert oj.fit("y ~ 1", DATA).anova().empty


@pytest.mark.parametrize(
    ("nested", "crossed", "options"),
    [
        ("g / a", "g * a", {}),
        ("g:t", "g * t", {}),
        ("g / a", "g * a", {"trend": "g / a"}),
        ("t / g / a", "t * g * a", {}),
    ],
)
def test_nested_terms_are_tested_as_their_crossed_form(nested, crossed, options, tmp_path):
    data = DATA.assign(t=DATA["t"].astype("category"))
    fit = oj.fit(oj.Cumulative(f"y ~ {nested}", **options), data, constrain=False)
    other = oj.Cumulative(f"y ~ {crossed}", **dict.fromkeys(options, crossed))
    expected = oj.fit(other, data, constrain=False).anova().sort_index()
    fit.save(tmp_path / "model.json")
    for each in (fit, oj.load(tmp_path / "model.json")):
        pd.testing.assert_frame_equal(each.anova().sort_index(), expected, rtol=1e-5)


def test_nested_terms_with_an_empty_cell():
    data = DATA[(DATA["g"] != DATA["g"].iloc[-1]) | (DATA["t"] == 0)].astype({"t": "category"})
    nested, crossed = (quietly(oj.fit, f"y ~ g {sign} t", data) for sign in "/*")
    nested, crossed = nested.anova().sort_index(), crossed.anova().sort_index()
    pd.testing.assert_frame_equal(nested, crossed, rtol=1e-5)


def test_the_odds_of_an_interaction_are_checked_in_every_group():
    levels = sorted(set(DATA["g"]))
    wide = oj.fit(oj.Cumulative("y ~ g * a", trend="g * a"), DATA)
    for order in (levels, levels[::-1]):
        fit = oj.fit(
            "y ~ g * a",
            DATA.assign(g=pd.Categorical(DATA["g"], order), a=DATA["a"] + ord(order[0])),
        )
        test = fit.check_odds().loc[("g:a", "proportional vs trend")]
        assert test["statistic"] == pytest.approx(2 * (wide.loglik - fit.loglik), rel=1e-5)
    assert not wide.notes
    assert (
        "add 'g', 'a' to trend=" in oj.fit(oj.Cumulative("y ~ g * a", trend="g:a"), DATA).notes[0]
    )
