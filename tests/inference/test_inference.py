import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import ordjax as oj
from ordjax.__main__ import infarcts
from tests.support import PAIR, TREND, fit_case, quietly, sample

DATA = sample(400)
NEW = DATA.head(2)


def by_differences(fit, function):
    """A function of a fit, with its delta-method errors by central differences."""
    steps = np.diag(fit.se / 1000)
    gradients = np.array([function(fit.moved(s)) - function(fit.moved(-s)) for s in steps]) / (
        2 * steps.sum(1, keepdims=True)
    )
    return [function(fit), np.sqrt(np.einsum("ij,ik,kj->j", gradients, fit.cov, gradients))]


def test_contrasts_delta_and_odds_ratios_agree():
    fit = oj.fit(TREND, DATA)
    weights = pd.Series({"t": 1, "t[trend]": 2}).reindex(fit.params.index, fill_value=0)
    estimate, se = weights @ fit.params, np.sqrt(weights @ fit.cov @ weights)
    for table in (
        fit.contrast("t + 2 * `t[trend]`"),
        fit.contrast({"t": 1, "t[trend]": 2}),
        fit.delta(lambda p: jnp.log(jnp.exp(p["t"]) * jnp.exp(p["t[trend]"]) ** 2)),
    ):
        assert_allclose(table.iloc[0, :2], [estimate, se])
    assert_allclose(
        np.log(fit.odds_ratios().loc[("t", ">=3")][:3]),
        estimate + se * stats.norm.ppf([0.5, 0.025, 0.975]),
    )
    assert fit.odds_ratios().loc[("t", "trend"), "estimate"] == pytest.approx(
        np.exp(fit.params["t[trend]"])
    )
    assert fit.wald_test(["t", "t[trend]"])["statistic"] == pytest.approx(
        fit.test_terms().loc["t", "statistic"]
    )
    with pytest.raises(oj.ModelError, match="Did you mean"):
        fit.contrast("aa - b")


@pytest.mark.parametrize("test", ["wald", "score", "lr"])
def test_a_term_is_tested_alike_within_and_between_fits(test):
    large = oj.fit("y ~ a + g", DATA)
    between = oj.compare(oj.fit("y ~ I(2 * a + 1)", DATA), large, test=test)
    assert between["statistic"].iloc[1] == pytest.approx(
        large.test_terms(test).loc["g", "statistic"], rel=1e-5
    )


def test_the_score_test_of_a_binary_table_is_pearsons():
    data = DATA.assign(y=DATA["y"] > 1)
    expected = stats.chi2_contingency(pd.crosstab(data["y"], data["g"])).statistic
    assert oj.fit("y ~ g", data).test_terms("score").loc["g", "statistic"] == pytest.approx(
        expected
    )


def test_comparisons_that_would_mislead_are_refused():
    fit, robust = oj.fit("y ~ a", DATA), oj.fit("y ~ a + b", DATA, robust=True)
    for other, words in (
        (oj.fit("y ~ a + b", DATA[1:]), "same outcomes, rows"),
        (oj.fit("y ~ b + t", DATA), "not a special case"),
        (robust, "robust"),
    ):
        with pytest.raises(oj.ModelError, match=words):
            oj.compare(fit, other)
    assert oj.compare(fit, robust, test="wald")["statistic"].iloc[1] == pytest.approx(
        robust.tidy().loc["b", "z"] ** 2
    )
    with pytest.raises(oj.ModelError, match="robust"):
        robust.confint(method="profile")


def test_sampling_weights():
    weights = DATA["b"]
    fit = oj.fit("y ~ a", DATA, sampling_weights=weights * 1000)
    fractional = oj.fit("y ~ a", DATA, fractional_weights=weights, cluster=DATA.index)
    assert fit.nobs == pytest.approx(400)
    assert_allclose(fit.se, fractional.se * np.sqrt(399 / 400), rtol=1e-6)


def test_the_global_odds_papers_table_1():
    table = infarcts()
    ratios = oj.observed_odds(table, "gross", "micro", weights="n")["estimate"]
    assert_allclose(ratios["global odds ratio"], [2.9656, 4.1848, 2.9478, 4.4098], atol=5e-5)
    assert_allclose(ratios["odds"], [399 / 736, 202 / 933, 324 / 811, 120 / 1015])
    fit = fit_case("infarcts_constant", "global_odds")
    for row in (
        fit.check_association().loc["constant vs free"],
        fit.goodness_of_fit().loc["deviance"],
    ):
        assert_allclose(row[["statistic", "df", "p"]].astype(float), [5.63, 3, 0.13], atol=0.005)
    assert_allclose(
        fit_case("infarcts_free", "global_odds").global_odds_ratios(table[:1])["estimate"],
        ratios["global odds ratio"],
    )


def test_binary_fits_are_the_observed_odds_ratios():
    observed = oj.observed_odds(DATA, "y", by="t").loc[1].loc["odds ratio against 0"]
    assert_allclose(
        np.exp(oj.fit("y ~ t", DATA).binary_fits().loc["t", ["estimate", "lower", "upper"]]),
        observed.iloc[:, :3],
        rtol=1e-6,
    )


def test_check_odds_is_the_refits_one_would_make():
    fit = oj.fit(TREND, DATA)
    for test, other in (
        ("proportional vs trend", "y ~ a + b + t"),
        ("trend vs nominal", oj.Cumulative("y ~ a + b", nominal="t")),
    ):
        assert fit.check_odds().loc[("t", test), "statistic"] == pytest.approx(
            2 * abs(fit.loglik - oj.fit(other, DATA).loglik), rel=1e-6
        )


@pytest.mark.parametrize(
    ("kind", "outcome", "from_table"),
    [
        ("joint", None, lambda t: t),
        ("marginal", "z", lambda t: t.sum(1)),
        ("cumulative", "y", lambda t: 1 - t.sum(2).cumsum(1)[:, :-1]),
        ("conditional", "y", lambda t: t / t.sum(1, keepdims=True)),
    ],
)
def test_probabilities_of_two_outcomes(kind, outcome, from_table):
    fit = oj.fit(PAIR, DATA)
    expected = by_differences(
        fit, lambda fit: from_table(fit.predict(NEW).to_numpy().reshape(2, 4, 3)).ravel()
    )
    assert_allclose(
        fit.probabilities(NEW, kind, outcome=outcome)[["estimate", "se"]].T, expected, rtol=1e-5
    )


def test_exceedance():
    fit = oj.fit("y ~ a", DATA)
    table = fit.exceedance(NEW, [0, 1.5, 9]).loc[0]
    assert_allclose(
        table.iloc[1],
        fit.probabilities(NEW, "cumulative").loc[(0, ">=2"), ["estimate", "lower", "upper"]],
    )
    assert table["estimate"].iloc[[0, 2]].tolist() == [1, 0]


@pytest.mark.parametrize(
    "model",
    [
        "y ~ bs(a, df=4) + log(b) * t",
        oj.Cumulative("y ~ a + b", link="probit", trend="a", nominal="t", scale="b"),
    ],
)
def test_marginal_effects_go_through_the_formula(model):
    fit = oj.fit(model, DATA)
    expected = by_differences(
        fit,
        lambda fit: (
            (
                fit.predict(DATA.assign(b=DATA["b"] + 1e-4))
                - fit.predict(DATA.assign(b=DATA["b"] - 1e-4))
            )
            .mean()
            .to_numpy()
            / 2e-4
        ),
    )
    assert_allclose(
        fit.marginal_effects().loc["b", ["estimate", "se"]].T, expected, rtol=1e-3, atol=1e-7
    )


def test_treatment_effect():
    def effects(fit, weights=None):
        treated, control = (np.average(fit.predict(DATA.assign(t=t)), 0, weights) for t in (1, 0))
        return np.append(treated - control, treated @ (np.tri(4) - np.eye(4) / 2) @ control)

    fit = oj.fit(TREND, DATA)
    estimate, given_covariates = by_differences(fit, effects)
    # The sampling of the covariates, by the infinitesimal jackknife.
    influence = [(effects(fit, 1 + 1e-4 * row) - estimate) / 1e-4 for row in np.eye(len(DATA))]
    se = np.hypot(given_covariates, np.linalg.norm(influence, axis=0))
    table = fit.treatment_effect("t").loc[["level", "superiority"], ["estimate", "se"]]
    assert_allclose(table.T, [estimate, se], rtol=1e-5)


def test_residuals_and_goodness_of_fit():
    data = sample(4000)
    fit = oj.fit("y ~ a + b + t", data)
    below = fit.predict().to_numpy() @ np.sign(np.arange(4) - np.arange(4)[:, None])
    assert_allclose(fit.residuals(), below[np.arange(4000), data["y"]], atol=1e-12)
    assert stats.kstest(fit.residuals("surrogate", seed=0), "logistic").pvalue > 0.05
    assert (
        fit.goodness_of_fit()["p"].item()
        > 0.01
        > oj.fit("y ~ exp(2 * a)", data).goodness_of_fit()["p"].item()
    )


@pytest.mark.parametrize("model", [TREND, PAIR])
def test_influence_and_leave_one_out_against_refits(model):
    fit = oj.fit(model, DATA)
    approximate, nudged = (
        fit.leave_one_out(),
        oj.fit(model, DATA, fractional_weights=1 + 1e-4 * (DATA.index == 0)),
    )
    assert_allclose(fit.influence().iloc[0], (nudged.params - fit.params) / 1e-4, atol=1e-5)
    for row in range(3):
        without = oj.fit(model, DATA.drop(row))
        cell = tuple(DATA.loc[row, ["y", "z"]]) if model is PAIR else DATA.loc[row, "y"]
        assert_allclose(
            approximate.params.loc[row],
            without.params,
            atol=0.02 * abs(without.params - fit.params).max(),
        )
        assert approximate.loglik[row] == pytest.approx(
            np.log(without.predict(DATA).loc[row, cell]), abs=2e-3
        )


def test_firth_adds_a_half_to_a_separated_table():
    table = pd.DataFrame({"t": [0, 0, 1], "y": [0, 1, 1], "n": [7, 3, 6]})
    fit = oj.fit("y ~ t", table, weights="n", penalty=oj.Firth())
    assert fit.params["t"] == pytest.approx(
        special.logit(6.5 / 7) - special.logit(3.5 / 11), rel=1e-5
    )
    assert fit_case("complete-separation", "hard", penalty=oj.Firth()).status == "converged"


@pytest.mark.slow
def test_firth_removes_most_of_the_bias():
    covariates = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=[*"abc"])
    truth = {"Intercept[>=1]": 0.8, "Intercept[>=2]": -0.8, "a": 1, "b": 0, "c": -0.5}
    scenario = oj.Scenario(oj.Cumulative("y ~ a + b + c", levels=range(3)), truth, covariates)
    plain, reduced = (
        oj.study(scenario, 1000, 0, penalty=p).summary()["bias"].iloc[2] for p in (None, oj.Firth())
    )
    assert abs(reduced) < plain / 4


def test_smoothing_runs_from_nominal_to_trend_or_proportional_odds():
    nominal = oj.Cumulative("y ~ a + b", nominal="t")
    for towards, limit in (("proportional", "y ~ a + b + t"), ("trend", TREND)):
        fit, target = oj.fit(nominal, DATA, penalty=oj.Smooth(1e7, towards)), oj.fit(limit, DATA)
        assert_allclose([fit.loglik, fit.df], [target.loglik, target.df], atol=1e-3)
    free, constant = (
        fit_case(f"infarcts_{name}", "global_odds", penalty=p)
        for name, p in (("free", oj.Smooth(1e7)), ("constant", None))
    )
    assert free.aic == pytest.approx(constant.aic, abs=1e-3)


@pytest.mark.parametrize("criterion", ["aic", "cv"])
def test_a_path_of_strengths(criterion):
    path = quietly(
        oj.penalty_path, oj.fit("y ~ a + b + g", DATA), [0.01, 3, 1e4], criterion, seed=0
    )
    assert path.best.settings.penalty == oj.Ridge(3)
    assert_allclose(path.params.loc[3], path.best.params, rtol=1e-7)
    assert_allclose(path.table["df"].iloc[[0, 2]], [7, 3], atol=0.1)


def test_effects_compare_with_the_formulas_reference_level():
    data = DATA.assign(arm=DATA["t"].map({0: "control", 1: "active"}))
    fit = oj.fit('y ~ a + C(arm, contr.treatment("control"))', data)
    effect, coded = fit.treatment_effect("arm"), oj.fit("y ~ a + t", DATA).treatment_effect("t")
    assert effect.columns.name == "active vs control"
    assert_allclose(effect, coded, rtol=1e-6)
    assert_allclose(fit.treatment_effect("arm", "control")["se"], coded["se"], rtol=1e-6)
    differences = fit.marginal_effects("arm").loc["arm[T.active]", "estimate"]
    assert_allclose(differences, coded.loc["level", "estimate"], rtol=1e-6)


@pytest.mark.parametrize("formula", ["y ~ a * t + g", "y ~ a + t * g"])
def test_effects_at_given_values(formula):
    def mean_probabilities(fit, **values):
        return fit.predict(DATA.assign(**values)).mean().to_numpy()

    fit = oj.fit(formula, DATA)
    for table, function in [
        (
            fit.treatment_effect("t", at=(at := {"a": 1, "g": "q"})).loc["level"],
            lambda f: mean_probabilities(f, **at, t=1) - mean_probabilities(f, **at, t=0),
        ),
        (
            fit.marginal_effects("g", at={"t": 1}).loc["g[T.r]"],
            lambda f: mean_probabilities(f, t=1, g="r") - mean_probabilities(f, t=1, g="p"),
        ),
        (
            fit.marginal_effects("a", at={"a": 1}),
            lambda f: (mean_probabilities(f, a=1.001) - mean_probabilities(f, a=0.999)) / 0.002,
        ),
    ]:
        assert_allclose(table[["estimate", "se"]].T, by_differences(fit, function), rtol=1e-4)


def test_calls_on_merged_rows_equal_those_on_their_table():
    table = DATA.assign(a=DATA["a"].round()).groupby(["a", "t", "g", "y"], as_index=False).size()
    rows = table.loc[table.index.repeat(15 * table["size"])]
    long, short = oj.fit("y ~ a:t + g", rows), oj.fit("y ~ a:t + g", table, 15 * table["size"])
    assert long.compact.design.size == len(table)
    for call in (
        lambda fit: fit.test_terms("lr"),
        lambda fit: fit.check_odds()["statistic"],
        lambda fit: fit.confint(method="profile"),
        oj.Fit.marginal_effects,
        oj.Fit.brant_test,
        oj.Fit.goodness_of_fit,
    ):
        assert_allclose(call(long), call(short), rtol=1e-5, atol=1e-9)
    assert len(long.residuals()) == len(rows)


def test_an_offset_is_counted_once_and_left_unchanged():
    fit = oj.fit("y ~ a + offset(b)", DATA)
    assert_allclose(fit.exceedance(NEW, 3)["estimate"], fit.predict(NEW)[3])
    below = fit.predict().cumsum(axis=1).to_numpy()[np.arange(400), DATA["y"]]
    own = fit.predict().to_numpy()[np.arange(400), DATA["y"]]
    assert_allclose(fit.residuals(), 2 * below - own - 1, atol=1e-12)


@pytest.mark.parametrize("formula", ["y ~ a", "b ~ a"])
def test_no_rows_give_empty_tables(formula):
    fit = oj.fit(formula, DATA)
    assert [len(call(DATA[:0])) for call in (fit.predict, fit.mean, fit.quantiles)] == [0, 0, 0]


def test_delta_tests_the_null_given_and_asks_for_jax():
    fit = oj.fit("y ~ a", DATA)
    assert_allclose(fit.delta(lambda p: p["a"] + 1, null=1)["p"], fit.tidy().loc["a", "p"])
    with pytest.raises(oj.ModelError, match="jnp.exp for np.exp"):
        fit.delta(lambda p: np.exp(p["a"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cluster": ["g", "t"]}, "no two-way errors"), ({"link": "probit"}, "oj.Cumulative")],
)
def test_natural_mistakes_name_the_remedy(options, message):
    with pytest.raises(oj.OrdjaxError, match=message):
        oj.fit("y ~ a", DATA, **options)


@pytest.mark.parametrize("term", ["I(b - b.mean())", "I(b / b.std())", "I(b > np.median(b))"])
def test_a_term_that_reads_other_rows_is_never_recomputed_for_others(term):
    data = sample(6000).assign(b=lambda d: d["b"].round())
    fit = oj.fit(f"y ~ t + g + {term}", data)
    plain = oj.fit("y ~ t + g + c", data.assign(c=fit.arrays().x[:, -1]))
    for call in (lambda f: f.treatment_effect("t"), lambda f: f.marginal_effects("g")):
        assert_allclose(call(fit), call(plain), rtol=1e-6, atol=1e-12)
    assert_allclose(fit.predict(data), plain.predict())
    for call in (lambda: fit.predict(data[:5]), lambda: fit.marginal_effects("b")):
        with pytest.raises(oj.DataError, match="depends on all of the fit's rows.*center"):
            call()


def test_hosmer_lemeshow_keeps_a_margins_ties_together():
    fit = oj.fit(oj.GlobalOdds("y ~ a + t", "z ~ g"), DATA)
    assert fit.goodness_of_fit().loc["Hosmer-Lemeshow: z", "df"] == 3 * 2 - 4


def test_nothing_relies_on_rank_promotion():
    with jax.numpy_rank_promotion("raise"):
        for model in ("y ~ a", oj.GlobalOdds(TREND, "z ~ a", oj.Association(baseline="trend"))):
            assert len(oj.fit(model, DATA).probabilities(NEW))


ROBUST = [{"cluster": DATA.index % 40}, {"sampling_weights": "b"}, {"robust": True}]


@pytest.mark.parametrize("errors", ROBUST, ids=["clusters", "survey", "sandwich"])
def test_check_odds_of_a_robust_fit_is_the_wald_tests_one_would_make(errors):
    data = DATA.assign(a=DATA["a"] + 2000)
    table = oj.fit("y ~ a + g", data, **errors).check_odds()
    for term in "ag":
        fits = {
            form: oj.fit(oj.Cumulative("y ~ a + g", **options), data, **errors)
            for form, options in [
                ("proportional", {}),
                ("trend", {"trend": term}),
                ("nominal", {"nominal": term}),
            ]
        }
        for test, row in table.loc[term].iterrows():
            expected = oj.compare(*map(fits.get, test.split(" vs ")), test="wald").iloc[1]
            assert_allclose([row["statistic"], row["df"]], expected[["statistic", "df"]], rtol=1e-4)


def test_check_association_of_a_clustered_fit_uses_its_errors():
    def fitted(baseline):
        model = oj.GlobalOdds("y ~ t", "z ~ t", oj.Association(baseline=baseline))
        return oj.fit(model, DATA, cluster=DATA.index % 40)

    table, trend = fitted("constant").check_association(), fitted("trend")
    assert table.loc["constant vs trend", "statistic"] == pytest.approx(
        trend.tidy()["z"].iloc[-1] ** 2
    )


def test_the_null_test_against_the_outcomes_frequencies():
    fit, counts = oj.fit("y ~ a + g", DATA), DATA["y"].value_counts()
    null = counts @ np.log(counts / 400)
    cox_snell, most = 1 - np.exp((null - fit.loglik) / 200), 1 - np.exp(null / 200)
    assert_allclose(
        fit.null_test().drop("p"),
        [2 * (fit.loglik - null), 3, null, 1 - fit.loglik / null, cox_snell / most],
    )
    robust = oj.fit("y ~ a", DATA, robust=True)
    assert robust.null_test()["p"] == pytest.approx(robust.tidy().loc["a", "p"])
    assert oj.fit("y ~ 1", DATA).null_test()["mcfadden"] == pytest.approx(0)


@pytest.mark.parametrize("weights", ["fractional_weights", "sampling_weights"])
def test_refits_keep_fractional_weights_when_rows_are_dropped(weights):
    gappy = DATA.assign(a=DATA["a"].mask(DATA.index == 0))
    fit, clean = (oj.fit(PAIR, data, **{weights: "b"}) for data in (gappy, DATA[1:]))
    pd.testing.assert_frame_equal(fit.check_association(), clean.check_association())
    pd.testing.assert_frame_equal(fit.binary_fits(outcome="y"), clean.binary_fits(outcome="y"))


def test_three_clusters_can_test_two_coefficients_but_not_three():
    fit = oj.fit("y ~ a + g", DATA, cluster=DATA.index % 3)
    assert "3 coefficients or more is NaN" in fit.notes[0]
    assert fit.test_terms()["p"].notna().all()
    assert np.isnan(fit.null_test()["p"])
    assert fit.check_odds().loc["g", "p"].isna().tolist() == [False, False, True]
