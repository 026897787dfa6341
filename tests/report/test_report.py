import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax.report.grid import interval
from tests.support import SPLINE, TREND, quietly, sample

DATA = sample(400)
HOSTILE = r"z<b>&$\x_1$%"


def hostile_fit():
    return oj.fit("y ~ a + g", DATA.assign(g=DATA["g"].replace("q", HOSTILE)))


def test_the_summary_states_the_model():
    fit = oj.fit(TREND, DATA.assign(a=DATA["a"].mask(DATA.index == 0)))
    text = str(fit.summary())
    for part in [
        "logit P(y >= level i+1) = alpha_i + x'beta + t_i x'gamma",
        "0 < 1 < 2 < 3",
        "higher outcomes",
        f"{fit.params['t[trend]']:.4f}",
        f"{fit.aic:,.2f}",
        "1 of 400 rows",
    ]:
        assert part in text


def test_the_summary_folds_many_intercepts_and_marks_infinite_estimates():
    assert len(str(oj.fit("a ~ b", DATA).summary()).splitlines()) < 20
    assert "not finite" in str(quietly(oj.fit, "y ~ top", DATA.assign(top=DATA["y"] == 3)))


def test_users_text_stays_text():
    fit = hostile_fit()
    table = oj.side_by_side({HOSTILE: fit, "plain": oj.fit("y ~ a", DATA)})
    for html in (fit._repr_html_(), table.to_html()):
        assert "<b>" not in html
        assert "&lt;b&gt;&amp;<span>$</span>" in html
    assert r"\textless{}b\textgreater{}\&\$\textbackslash{}x\_1\$\%" in table.to_latex()
    assert f"{fit.params['a']:#.3g}" in table.to_text()


@pytest.mark.parametrize(
    ("terms", "line"),
    [
        ("a + g + C(t)", "Reference levels: g = p, t = 0"),
        ("a * C(g, contr.treatment('q'))", "Reference levels: g = q"),
        ("a + g:a", "Reference levels: g = p"),
        ("C(1 - t) + C(t / 2):a + a", "Reference levels: C(1 - t) = 0, C(t / 2) = 0.0"),
        ("C(g, contr.sum)", None),
        ("a + t", None),
    ],
)
def test_the_summary_names_the_reference_levels(terms, line):
    lines = str(oj.fit(f"y ~ {terms}", DATA).summary()).splitlines()
    assert next((own for own in lines if own.startswith("Reference")), None) == line


def test_a_table_of_odds_ratios():
    fit, labels = oj.fit(SPLINE, DATA), {"g": "Group", "q": "Quiet", ("t", 1): "drug"}
    table = oj.side_by_side(fit, odds_ratios=True, labels=labels, between={"a": (-1, 1)})
    cells = table.to_frame().loc[""]
    assert list(cells) == ["Odds ratio", "95% interval", "p"]
    # The numbers are those of rms.
    assert list(cells.loc["a, 1 vs -1: t = drug"]) == ["2.54", "1.32 to 4.88", "0.005"]
    group = f"Group (at b = {DATA['b'].median():.4g})"
    assert list(cells.loc[f"{group}: p"]) == ["1", "reference", ""]
    assert cells.loc[f"{group}: Quiet", "Odds ratio"] == "0.873"
    assert "cr(" not in str(table) and "Intercept" not in str(table)


def test_a_trend_has_a_row_at_each_cut_and_fits_share_their_rows():
    fits = {"Trend": oj.fit(TREND, DATA), "Crude": oj.fit("y ~ a", DATA)}
    cells = oj.side_by_side(fits, odds_ratios=True, between={"b": (1, 2)}).to_frame().loc[""]
    assert list(cells.index) == ["a", "b, 2 vs 1", "t: ≥ 1", "t: ≥ 2", "t: ≥ 3"]
    wanted = fits["Trend"].odds_ratios("t")["estimate"]
    assert_allclose(cells["Trend", "Odds ratio"][2:].astype(float), wanted, rtol=5e-3)
    assert (cells["Crude", "Odds ratio"] != "").tolist() == [True, False, False, False, False]
    assert "its effect at y >= 1" in str(oj.side_by_side(fits))


def test_headers_span_their_columns():
    table = oj.side_by_side({"One": oj.fit("y ~ a", DATA), "Two": oj.fit(TREND, DATA)})
    assert r"\multicolumn{3}{c}{Two} \\ \cmidrule(lr){2-4} \cmidrule(lr){5-7}" in table.to_latex()
    assert 'colspan="3" style="text-align: center">Two' in table.to_html()
    assert table.to_frame().columns[4] == ("Two", "SE")
    assert list(oj.fit("y ~ a", DATA).summary().to_frame())[:2] == ["Estimate", "SE"]


def test_coefficients_have_readable_labels_and_none_is_lost():
    fit = oj.fit("y ~ np.log(b) + I(a**2) + poly(b, 2) + a * C(g, contr.treatment('q'))", DATA)
    terms = oj.side_by_side(fit, labels={"a": "Age"}).to_frame().loc["Slopes"].index
    assert list(terms) == [
        *[
            "log(b)",
            "Age²",
            "b (polynomial): 1",
            "b (polynomial): 2",
            "Age",
            "g: q",
            "g: p",
            "g: r",
        ],
        *(f"Age \N{MULTIPLICATION SIGN} g: {level}" for level in "pr"),
    ]
    alike = oj.side_by_side(oj.fit(TREND, DATA), labels=dict.fromkeys("abt", "x")).to_frame()
    assert alike.loc["Slopes", "Estimate"].nunique() == 3


@pytest.mark.parametrize(
    ("limits", "digits", "text"),
    [
        ((0.00213, 0.0612), 2, "0.0021 to 0.061"),
        ((0.9996, 12.34), 3, "1.00 to 12.3"),
        ((1.000012, 1.000051), 3, "1.000012 to 1.000051"),
        ((1.021, 1.484), 2, "1.02 to 1.48"),
        ((2e-9, 1234.5), 3, "2.00e-09 to 1,234"),
        ((0, np.inf), 3, "0 to inf"),
        ((np.nan, np.nan), 3, "-"),
    ],
)
def test_significant_digits(limits, digits, text):
    assert interval(*limits, digits) == text


def test_fits_of_other_rows_share_their_comparisons():
    data = sample(300)
    fits = [oj.fit("y ~ a * b", rows) for rows in (data, data[:200], data[data["a"] > 0])]
    cells = oj.side_by_side(*fits[:2], odds_ratios=True).to_frame()
    assert (cells.xs("Odds ratio", axis=1, level=1).iloc[:2] != "").all(axis=None)
    pair, b = data["a"].quantile([0.25, 0.75]).tolist(), data["b"].median()
    expected = fits[1].odds_ratios("a", between=pair, at={"b": b})["estimate"].item()
    assert float(cells.iloc[0, 3]) == pytest.approx(expected, rel=5e-3)
    # The third fit has no rows near the first one's lower quartile.
    assert oj.side_by_side(fits[0], fits[2], odds_ratios=True).to_frame().iloc[0, 3] == ""


def test_a_table_states_links_orders_and_each_trends_place():
    data = sample()
    scores = {"a": [0, 1, 2], "t": [2, 1, 0]}
    trends = oj.fit(oj.Cumulative("y ~ a + t", trend="a + t", scores=scores), data)
    reverse = oj.fit(oj.Cumulative("y ~ a", link="probit", levels=[3, 2, 1, 0]), data)
    text = str(oj.side_by_side(trends, reverse))
    assert re.search(r"Link +logit +probit", text)
    assert "model 2: The levels of y rise as 3 < 2 < 1 < 0." in text
    assert "The slope of t is its effect at y >= 3." in text
