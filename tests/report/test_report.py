import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from tests.support import PAIR, TREND, quietly, sample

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
    assert f"{fit.params['a']:.3f}" in table.to_text()


def test_plots_draw_the_fits_numbers_on_the_axes_given():
    fit, pair, axes = oj.fit(TREND, DATA), oj.fit(PAIR, DATA), plt.subplots(6)[1]
    assert oj.plot.odds_by_cut(fit, "t", ax=axes[0]) is axes[0]
    assert_allclose(
        axes[0].lines[2].get_ydata(), fit.odds_ratios().loc["t", "estimate"][:3], rtol=1e-6
    )
    line = oj.plot.probabilities(fit, "a", {"b": 2, "t": 1}, ax=axes[1]).lines[0]
    assert_allclose(line.get_ydata(), fit.predict({"a": line.get_xdata(), "b": 2, "t": 1})[0])
    assert_allclose(
        oj.plot.joint(pair, {"a": 0, "t": 1}, ax=axes[2]).images[0].get_array().ravel(),
        pair.predict({"a": 0, "t": 1}).iloc[0],
    )
    assert_allclose(
        oj.plot.joint(pair, departure=True, ax=axes[3]).images[0].get_array().sum(0), 0, atol=1e-12
    )
    assert_allclose(
        oj.plot.forest(fit, ax=axes[4]).lines[1].get_xdata().astype(float), np.exp(fit.params[3:])
    )
    assert oj.plot.profile(fit, "a", ax=axes[5]).lines[1].get_ydata().min() == pytest.approx(
        0, abs=1e-6
    )
    plt.close("all")


def test_plots_do_not_typeset_labels():
    for ax in (oj.plot.forest(hostile_fit()), oj.plot.probabilities(hostile_fit(), "g")):
        with plt.rc_context({"svg.fonttype": "none"}):
            ax.figure.savefig(picture := io.StringIO(), format="svg")
        assert r"$\x_1$%" in picture.getvalue()
    plt.close("all")


def test_a_table_of_odds_ratios():
    fit = oj.fit(TREND, DATA)
    table = oj.side_by_side(fit, odds_ratios=True, digits=2)
    estimate, lower, upper, _ = fit.odds_ratios().loc["t", ">=1"]
    cells = table.to_frame().set_index(0)
    assert list(cells.loc["t"])[:2] == [f"{estimate:.2f}", f"{lower:.2f} to {upper:.2f}"]
    assert "Intercept" not in str(table)
    assert "its effect at >=1" in str(table)


def test_plots_say_what_they_hold_fixed():
    fit = oj.fit(TREND, DATA)
    ax = oj.plot.probabilities(fit, "a", {"b": 2}, by="t")
    assert ax.get_title() == "At b = 2"
    line = ax.lines[4]
    assert line.get_label() == "0, t = 1"
    assert_allclose(line.get_ydata(), fit.predict({"a": line.get_xdata(), "b": 2, "t": 1})[0])
    assert "t at >=1" in [label.get_text() for label in oj.plot.forest(fit).get_yticklabels()]
    plt.close("all")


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
