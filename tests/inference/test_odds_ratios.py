"""Odds ratios between settings. R's numbers are from rms, ordinal, emmeans and VGAM."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit

import ordjax as oj
from tests.support import PAIR, SPLINE, quietly, sample

DATA = sample(400)


@pytest.fixture(scope="module")
def fit():
    return oj.fit(SPLINE, DATA)


def test_through_a_spline_and_an_interaction_as_rms_contrast(fit):
    table = fit.odds_ratios("a", between=(-1, 1), by="t")
    assert (table.index.tolist(), table.columns.name) == ([0, 1], "a: 1 vs -1")
    assert_allclose(
        table[["estimate", "lower", "upper", "p"]],
        [
            [2.7802717, 1.3969279, 5.5335073, 0.0035927807],
            [2.5373478, 1.3191118, 4.8806582, 0.0052744891],
        ],
        rtol=1e-5,
    )
    wanted = [[1.4097290, 0.79027254, 2.5147474], [1.7262396, 0.36561749, 8.1503297]]
    assert_allclose(fit.odds_ratios("t", by={"a": [-1, 2]}).iloc[:, :3], wanted, rtol=1e-5)
    assert_allclose(fit.odds_ratios("t", at={"a": 2}).iloc[0, :3], wanted[1], rtol=1e-5)


def test_the_defaults_are_those_of_rms_summary(fit):
    assert_allclose(fit.odds_ratios("a").loc[0][:3], [1.6446896, 0.8069289, 3.352221], rtol=1e-5)
    assert_allclose(fit.odds_ratios("t")["estimate"], 1.56907169, rtol=1e-5)
    assert_allclose(fit.odds_ratios("g")["estimate"], [0.87318639, 0.71719033], rtol=1e-5)
    assert fit.odds_ratios("g").columns.name == f"at b = {DATA['b'].median():.4g}"


def test_a_factor_within_values_of_a_number_as_emmeans():
    table = oj.fit("y ~ g * b + a", DATA).odds_ratios("g", by={"b": [1.5, 2.5]})
    assert table.index[1] == ("q vs p", 2.5)
    wanted = [
        [-0.21467334, 0.36932761],
        [-0.03323184, 0.54749153],
        [-0.42869929, 0.16678634],
        [-0.20381229, 0.37564907],
    ]
    assert_allclose(np.log(table[["estimate", "upper"]]), wanted, atol=1e-6)


def test_at_each_cut_where_they_vary_as_clm():
    fit = oj.fit(oj.Cumulative("y ~ a + a:t", nominal="t"), DATA)
    table = np.log(fit.odds_ratios("t", at={"a": 2}).loc["1 vs 0"])
    assert table.index.tolist() == [">=1", ">=2", ">=3"]
    assert_allclose(table["estimate"], [0.68446155, 0.46555586, 0.56246841], rtol=1e-5)
    se = (table["upper"] - table["estimate"]) / 1.959964
    assert_allclose(se, [0.51331563, 0.46137894, 0.44329687], rtol=1e-5)


@pytest.mark.slow
def test_the_association_as_vglm():
    data = DATA.assign(y=DATA["y"] >= 2, z=DATA["z"] >= 1)
    fit = oj.fit(oj.GlobalOdds("y ~ a * t", "z ~ a * t", "a * t"), data)
    table = np.log(fit.odds_ratios("a", between=(0, 2))["estimate"]).unstack()
    assert_allclose(table.loc["association"], [0.69547998, -0.3825087], rtol=1e-5)
    assert_allclose(table.loc["z"], [0.50389028, 0.80466896], rtol=1e-5)
    alone = fit.odds_ratios("a", between=(0, 2), part="association")
    assert_allclose(np.log(alone["estimate"]), table.loc["association"])


def test_they_are_the_ratios_of_the_predicted_odds():
    model = oj.Cumulative("y ~ log(b) * g + I(b**2) + offset(b)", trend="log(b)")
    fit = oj.fit(model, DATA)
    above = fit.probabilities({"b": [1.5, 2.5], "g": "r"}, "cumulative")["estimate"]
    table = fit.odds_ratios("b", between=(1.5, 2.5)).loc["r"]
    assert_allclose(np.log(table["estimate"]), logit(above[1]) - logit(above[0]))


def test_the_whole_model_shows_no_basis_column_and_no_effect_at_zero(fit):
    table = fit.odds_ratios(between={"a": (-1, 1)}).xs(">=1", level="cut")
    assert not table.index.str.contains(r"cr\(|\[").any()
    assert table.loc["a: 1 vs -1, t = 0", "estimate"] == pytest.approx(2.7802717, rel=1e-5)
    at_median = table.loc[table.index.str.startswith("t:"), "estimate"]
    assert_allclose(at_median, 1.56907169, rtol=1e-5)


def test_counts_choose_the_same_quartiles_as_repeated_rows():
    counts = 1 + DATA.index % 3 * (DATA["a"] > 0)
    counted = oj.fit("y ~ a", DATA, weights=counts).odds_ratios("a")
    repeated = oj.fit("y ~ a", DATA.loc[DATA.index.repeat(counts)]).odds_ratios("a")
    pd.testing.assert_frame_equal(counted, repeated, rtol=1e-5)


def test_a_separated_group_spares_the_others():
    data = DATA.assign(y=DATA["y"].mask((DATA["g"] == "p") & (DATA["t"] == 1), 3))
    fit = quietly(oj.fit, "y ~ t * g", data)
    with pytest.warns(oj.OrdjaxWarning, match="separated"):
        table = fit.odds_ratios("t")
    assert table["estimate"].isna().tolist() == [True, False, False]


def test_a_variables_name_stands_for_its_columns(fit):
    plain = oj.fit("y ~ a + C(t)", DATA)
    column = "C(t)[T.1]"
    assert_allclose(plain.confint(parameters="t"), plain.confint(parameters=column))
    assert_allclose(plain.profile("t"), plain.profile(column))
    assert_allclose(plain.contrast("t - 2 * a"), plain.contrast(f"`{column}` - 2 * a"))
    assert_allclose(plain.contrast({"t": 1, "a": -2}), plain.contrast(f"`{column}` - 2 * a"))
    assert_allclose(plain.delta(lambda p: p["t"]), plain.contrast(column))
    assert fit.wald_test("a")["df"] == 6
    with pytest.raises(oj.ModelError, match="several parameters"):
        fit.profile("g")


def test_a_call_asks_only_for_the_columns_that_it_uses():
    pair = oj.fit(PAIR, DATA)
    assert_allclose(pair.global_odds_ratios({"t": [1]}), pair.global_odds_ratios({"t": 1, "a": 0}))
    assert_allclose(pair.mean({"a": [1]}, outcome="z"), pair.mean({"a": 1, "t": 0}, outcome="z"))
    scaled = oj.fit(oj.Cumulative("y ~ a + offset(b)", scale="t"), DATA)
    assert scaled.predict({"a": [0], "b": 2}, "linear").iloc[0, 0] == pytest.approx(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variable": "aa"}, "Did you mean 'a'"),
        ({"variable": "a", "between": 10}, "between takes"),
        ({"variable": "a", "by": "a"}, "by cannot name"),
        ({"variable": "a", "at": {"t": [0, 1]}}, "give by="),
        ({"variable": "g", "between": ("p", "x")}, "'x'"),
        ({"variable": "a", "between": (0, np.nan)}, "missing"),
        ({"by": "t"}, "Name the variable"),
    ],
)
def test_bad_arguments(fit, arguments, message):
    with pytest.raises(oj.OrdjaxError, match=message):
        fit.odds_ratios(**arguments)
