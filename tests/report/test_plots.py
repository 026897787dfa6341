"""Each plot draws the numbers that it says, and users' text as text."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ordjax as oj
from tests.support import PAIR, SPLINE, TREND, sample

DATA = sample(400)
HOSTILE = r"_z<b>&$\x_1$%"


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


def points(ax, axis="y"):
    """The estimates and limits (count, 3) of the first error bars."""
    (marks, _, (bars,)), i = ax.containers[0].lines, "xy".index(axis)
    return np.column_stack([marks.get_xydata()[:, i], np.array(bars.get_segments())[..., i]])


def rows_of(ax):
    return [label.get_text().strip() for label in ax.get_yticklabels()]


def test_plots_draw_the_fits_numbers_on_the_axes_given():
    fit, pair, axes = oj.fit(TREND, DATA), oj.fit(PAIR, DATA), plt.subplots(5)[1]
    assert oj.plot.odds_by_cut(fit, "t", ax=axes[0]) is axes[0]
    assert_allclose(axes[0].lines[2].get_ydata(), fit.odds_ratios("t")["estimate"], rtol=1e-6)
    line = oj.plot.probabilities(fit, "a", {"b": 2, "t": 1}, ax=axes[1]).lines[0]
    assert_allclose(line.get_ydata(), fit.predict({"a": line.get_xdata(), "b": 2, "t": 1})[0])
    assert axes[1].get_title() == "At b = 2, t = 1"
    table = oj.plot.joint(pair, {"a": 0, "t": 1}, ax=axes[2]).images[0].get_array()
    assert_allclose(table.ravel(), pair.predict({"a": 0, "t": 1}).iloc[0])
    excess = oj.plot.joint(pair, departure=True, ax=axes[3]).images[0].get_array()
    assert_allclose(excess.sum(0), 0, atol=1e-12)
    deviance = oj.plot.profile(fit, "a", ax=axes[4]).lines[1].get_ydata()
    assert deviance.min() == pytest.approx(0, abs=1e-6)


def test_groups_get_a_panel_each_in_the_place_of_the_axes():
    fit, (figure, (other, ax)) = oj.fit(TREND, DATA), plt.subplots(2)
    assert oj.plot.probabilities(fit, "a", {"b": 2}, by="t", ax=ax) is ax
    second = figure.axes[2]
    assert second.get_title("left") == "t = 1"
    assert second.get_position().y1 < other.get_position().y0
    line = second.lines[0]
    assert_allclose(line.get_ydata(), fit.predict({"a": line.get_xdata(), "b": 2, "t": 1})[0])


def test_a_forest_shows_the_odds_ratios_of_rms():
    ax = oj.plot.forest(oj.fit(SPLINE, DATA), between={"a": (-1, 1)}, labels={"a": "Age"})
    assert rows_of(ax)[:3] == ["Age, 1 vs -1", "t = 0", "t = 1"]
    assert_allclose(points(ax, "x")[0], [2.7802717, 1.3969279, 5.5335073], rtol=1e-5)
    pair = oj.fit(PAIR, DATA)
    ax = oj.plot.forest(pair, at={"t": 1})
    assert "Global odds ratio (at t = 1)" in rows_of(ax)
    assert_allclose(points(ax, "x")[3], pair.global_odds_ratios({"t": [1]}).iloc[0, :3])


def test_odds_ratio_curves():
    fit = oj.fit(SPLINE, DATA)
    x, y = oj.plot.odds_ratios(fit, "a", reference=-1).figure.axes[1].lines[0].get_data()
    assert_allclose(y, fit.odds_ratios("a", between=(-1, x), at={"t": 1})["estimate"])
    x, y = oj.plot.odds_ratios(fit, "t", along="a").lines[0].get_data()
    assert_allclose(y, fit.odds_ratios("t", by={"a": x})["estimate"])
    assert (x[0], x[-1]) == pytest.approx((DATA["a"].min(), DATA["a"].max()))


def test_a_subgroup_forest():
    fit = oj.fit("y ~ t * g + a", DATA)
    ax = oj.plot.subgroups(fit, "t", "g")
    ratios, sizes = fit.odds_ratios("t", by="g").iloc[:, :3], DATA["g"].value_counts().sort_index()
    assert_allclose(points(ax, "x")[1:], ratios)
    overall = np.average(np.log(ratios["estimate"]), weights=sizes)
    assert points(ax, "x")[0, 0] == pytest.approx(np.exp(overall))
    assert rows_of(ax)[2] == f"p (n = {sizes['p']})"
    p = fit.anova().loc[("t", "interactions"), "p"]
    assert rows_of(ax.child_axes[0])[1] == f"interaction p = {p:.3f}"
    means = fit.treatment_effect("t", by="g").xs("mean", level="measure")
    ax = oj.plot.subgroups(fit, "t", "g", measure="mean")
    assert_allclose(points(ax, "x")[1:], means[["estimate", "lower", "upper"]])
    with pytest.raises(oj.ModelError, match="one effect in all subgroups"):
        oj.plot.subgroups(oj.fit(TREND, DATA), "t", "g")


def test_stacked_bars():
    def shares(ax):
        return np.array([bars.datavalues for bars in ax.containers]).T

    fit = oj.fit(TREND, DATA, sampling_weights="b")
    wanted = pd.crosstab(DATA["g"], DATA["y"], DATA["b"], aggfunc="sum", normalize="index")
    assert_allclose(shares(ax := oj.plot.bars(fit, "g")), wanted)
    assert rows_of(ax)[0] == f"p\n(n = {(DATA['g'] == 'p').sum()})"
    adjusted = np.diff(shares(oj.plot.bars(fit, "t", adjusted=True)), axis=0)[0]
    assert_allclose(adjusted, fit.treatment_effect("t").loc["level", "estimate"])


def test_marginal_effects():
    fit = oj.fit("y ~ t * g + a", DATA)
    first, second = oj.plot.marginal_effects(fit, "g").figure.axes
    assert first.get_title("left") == "g: q vs p"
    wanted = fit.marginal_effects("g").loc["g[T.r]", ["estimate", "lower", "upper"]]
    assert_allclose(points(second), wanted)
    means = oj.plot.marginal_effects(fit, kind="mean")
    assert_allclose(points(means, "x")[:, 0], fit.marginal_effects(kind="mean")["estimate"])


@pytest.mark.parametrize("own", [True, False], ids=["own rows", "new rows"])
def test_calibration_has_wilsons_intervals(own):
    fit, data = oj.fit("y ~ t * g + a", DATA), DATA if own else sample(200, seed=1)
    ax = oj.plot.calibration(fit, None if own else data, groups=4).figure.axes[1]
    predicted = fit.predict(data)[[2, 3]].sum(axis=1)
    by_group = pd.DataFrame({"p": predicted, "y": data["y"] >= 2}).groupby(pd.qcut(predicted, 4))
    assert_allclose(ax.lines[0].get_xdata().astype(float), by_group["p"].mean())
    tests = [stats.binomtest(y.sum(), len(y)) for _, y in by_group["y"]]
    assert_allclose(points(ax), [(t.statistic, *t.proportion_ci(method="wilson")) for t in tests])


def test_calibration_allows_for_clusters_and_reports_what_it_leaves_out():
    fit = oj.fit("y ~ a", DATA)
    repeated = DATA.loc[DATA.index.repeat(4)].reset_index()
    clustered = oj.fit("y ~ a", repeated, cluster="index")
    assert_allclose(*(points(oj.plot.calibration(f)) for f in (fit, clustered)), atol=2e-3)
    with pytest.warns(oj.OrdjaxWarning, match="10 of 400 rows"):
        oj.plot.calibration(fit, DATA.assign(y=DATA["y"].mask(DATA.index < 10)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plot", "arguments"),
    [
        ("forest", []),
        ("probabilities", ["g"]),
        ("odds_ratios", ["t"]),
        ("odds_by_cut", ["g"]),
        ("subgroups", ["t", "g"]),
        ("bars", ["g"]),
        ("marginal_effects", []),
    ],
)
def test_labels_are_not_typeset(plot, arguments):
    fit = oj.fit("y ~ t * g + a", DATA.assign(g=DATA["g"].replace("q", HOSTILE[1:])))
    ax = getattr(oj.plot, plot)(fit, *arguments, labels=dict.fromkeys("yt", HOSTILE))
    with plt.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(picture := io.StringIO(), format="svg")
    assert r"$\x_1$%" in picture.getvalue()


def test_bars_by_a_column_show_each_groups_own_rows():
    data = DATA.assign(visit=np.arange(400) % 2).query("visit == 0 or t == 1")
    fit = oj.fit("y ~ a + t", data)

    def shares(ax):
        return np.array([[bar.get_width() for bar in level] for level in ax.containers]).T

    ax = oj.plot.bars(fit, "t", by="visit", labels={"visit": HOSTILE})
    assert_allclose(shares(ax), pd.crosstab([data["visit"], data["t"]], data["y"], normalize=0))
    ax.figure.savefig(io.BytesIO())
    expected = [
        fit.predict(rows.assign(t=t)).mean() for _, rows in data.groupby("visit") for t in (0, 1)
    ]
    assert_allclose(shares(oj.plot.bars(fit, "t", by="visit", adjusted=True)), expected)


def test_the_mean_has_a_curve_for_each_group():
    fit = oj.fit("y ~ a + t", DATA)
    for t, line in enumerate(oj.plot.mean(fit, "a", by="t").lines):
        table = fit.predict({"a": line.get_xdata(), "t": t})
        assert_allclose(line.get_ydata(), table @ table.columns)
    assert t == 1


def test_a_forest_lines_up_several_fits():
    fits = {"Crude": oj.fit("y ~ t", DATA), "_Full": oj.fit("y ~ a + t", DATA)}
    ax = oj.plot.forest(fits)
    assert rows_of(ax) == ["t", "", "a"]
    crude, full = (each.lines[0].get_xydata() for each in ax.containers)
    assert_allclose(crude, [[np.exp(fits["Crude"].params["t"]), 0]])
    assert_allclose(full, np.column_stack([np.exp(fits["_Full"].params[["t", "a"]]), [1, 2]]))
    assert [text.get_text().strip() for text in ax.get_legend().get_texts()] == list(fits)
    with pytest.raises(oj.ModelError, match="share an axis"):
        oj.plot.forest(fits | {"Probit": oj.fit(oj.Cumulative("y ~ t", link="probit"), DATA)})


def test_calibration_shows_other_predictions():
    data = DATA.assign(a=DATA["a"].mask(np.arange(400) < 7))
    fit, other = oj.fit("y ~ a + t", data), oj.fit("y ~ b", data).predict()
    for rows, used in ((None, slice(7, None)), (data, slice(None))):
        ax = oj.plot.calibration(fit, rows, predictions=other, groups=1)
        expected = [1 - other[used][0].mean(), (data[used]["y"] > 0).mean()]
        assert_allclose(ax.containers[0].lines[0].get_xydata(), [expected])


@pytest.mark.slow
def test_random_effects_take_the_labels_of_their_variables():
    rng, person = np.random.default_rng(0), np.arange(400) // 8
    latent = rng.normal(size=50)[person] + DATA["a"] * rng.normal(size=50)[person]
    data = DATA.assign(id=person, y=np.digitize(latent + rng.logistic(size=400), [-1, 0, 1]))
    fit, labels = oj.fit("y ~ a + (1 + a | id)", data), {"a": "Age", "id": "Patient"}
    table = oj.side_by_side(fit, labels=labels | {"sd(Intercept|id)": "Spread"}).to_frame()
    shown = table.loc["Random effects"].index.tolist()
    assert shown == ["Spread", "sd(Age|Patient)", "cor(Intercept,Age|Patient)"]


def test_a_forest_on_the_links_scale_names_a_logarithm():
    margins = (oj.Cumulative(f"{name} ~ t", link="probit") for name in "yz")
    ax = oj.plot.forest(oj.fit(oj.GlobalOdds(*margins), sample()))
    assert "Log global odds ratio" in [label.get_text().strip() for label in ax.get_yticklabels()]
