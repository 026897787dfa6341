"""Weights, clusters and their reference distributions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ordjax as oj
from tests.support import quietly, sample

DATA = sample(400).assign(site=lambda d: d.index // 10)


def test_weights_are_whole_counts():
    for call in (
        lambda **given: oj.fit("y ~ a", DATA, **given),
        lambda **given: oj.observed_odds(DATA, "y", **given),
        lambda **given: oj.Scenario(
            oj.Cumulative("y ~ 1", levels=[0, 1]), {"Intercept[>=1]": 0}, DATA, n=9, **given
        ),
    ):
        with pytest.raises(oj.DataError, match="sampling_weights=.*fractional_weights="):
            call(weights="b")
        with pytest.raises(oj.ModelError, match="one kind"):
            call(weights="t", sampling_weights="b")
        call(fractional_weights="b"), call(sampling_weights="b")
    assert oj.fit("y ~ a", DATA, weights=np.full(400, 0.1 * 3 * 10)).nobs == 1200


def test_observed_odds_of_a_survey_are_a_saturated_fits():
    data = DATA.assign(y=DATA["y"] > 1)
    table = oj.observed_odds(data, "y", by="t", sampling_weights="b").loc[1].iloc[1]
    assert_allclose(
        table, oj.fit("y ~ t", data, sampling_weights="b").odds_ratios().iloc[0], rtol=1e-6
    )


def test_clustered_fits_use_t_and_f():
    fit = oj.fit("y ~ a + g", DATA, cluster=DATA.index % 8)
    assert (fit.df_residual, oj.fit("y ~ a", DATA, robust=True).df_residual) == (7, np.inf)
    new = DATA[:1]
    for table in (
        fit.tidy(),
        fit.contrast("a"),
        fit.marginal_effects(),
        fit.treatment_effect("a", 1, 0),
        fit.binary_fits(),
    ):
        assert_allclose(table["upper"] - table["estimate"], stats.t.ppf(0.975, 7) * table["se"])
        assert_allclose(table["p"], 2 * stats.t.sf(abs(table["z"]), 7))
    mean = fit.mean(new).iloc[0]
    assert mean["upper"] - mean["estimate"] == pytest.approx(stats.t.ppf(0.975, 7) * mean["se"])
    assert_allclose(fit.confint(), fit.tidy()[["lower", "upper"]])
    assert_allclose(np.log(fit.odds_ratios().loc["a", "upper"]), fit.confint().loc["a", "upper"])
    small = oj.fit("y ~ a", DATA, cluster=DATA.index % 8)
    for test in (
        fit.test_terms().loc["g"],
        fit.wald_test(["a", "`g[T.q]`"]),
        fit.null_test(),
        fit.check_odds().iloc[2],
        oj.compare(small, fit, test="wald").iloc[1],
    ):
        assert test["p"] == pytest.approx(stats.f.sf(test["statistic"] / test["df"], test["df"], 7))
    assert "t with 7 degrees of freedom" in str(fit.summary())


@pytest.mark.parametrize("options", [{"cluster": "site"}, {"sampling_weights": "b"}])
def test_no_aic_without_a_likelihood(options):
    fit = oj.fit("y ~ a", DATA, **options)
    assert np.isnan([fit.aic, fit.bic]).all()
    assert "AIC" not in f"{fit.summary()}{oj.side_by_side(fit)}"
    with pytest.raises(oj.ModelError, match="no AIC"):
        oj.penalty_path(fit)


def test_binary_fits_of_a_clustered_fit_are_clustered():
    table = oj.fit("y ~ a", DATA, cluster="site").binary_fits()
    binary = oj.fit("y ~ a", DATA.assign(y=DATA["y"] >= 2), cluster="site")
    assert_allclose(table.loc[("a", ">=2")], binary.tidy().loc["a"][:6].astype(float), rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "lone"),
    [
        ("y ~ a + one", ["one"]),
        ("b ~ a + one", ["one"]),
        (oj.Cumulative("y ~ a", trend="one"), ["one", "one[trend]"]),
        (oj.Cumulative("y ~ a", scale="one"), ["one[scale]"]),
        (oj.GlobalOdds("y ~ a + one", "z ~ a"), ["y:one"]),
    ],
)
def test_an_error_that_one_cluster_determines_is_nan(model, lone):
    data = DATA.assign(site=DATA["site"].clip(2), one=lambda d: 1 * (d["site"] == 2))
    with pytest.warns(oj.OrdjaxWarning, match="A single cluster of 'site' determines"):
        fit = oj.fit(model, data, cluster="site")
    assert list(fit.se.index[fit.se.isna()]) == lone
    assert fit.params.notna().all()
    assert fit.test_terms()["p"].isna().sum() == 1
    with pytest.warns(oj.OrdjaxWarning, match="single cluster"):
        assert fit.contrast({lone[0]: 1})["se"].isna().all()


def test_a_dummy_for_each_cluster_leaves_the_other_errors():
    fit = quietly(oj.fit, "y ~ a + C(site)", DATA.assign(site=DATA["site"] // 4), cluster="site")
    assert fit.se.notna().tolist() == [False] * 3 + [True] + [False] * 9
    assert fit.marginal_effects("a", "mean")["se"].notna().all()


@pytest.mark.slow
def test_the_jackknife_covers_with_few_clusters_of_unequal_size():
    def rejects(seed):
        rng = np.random.default_rng(seed)
        site = np.arange(20).repeat(np.maximum(3, 20 * np.exp(rng.normal(size=20))).astype(int))
        latent = 0.7 * rng.normal(size=20)[site] + rng.logistic(size=len(site))
        data = {"y": np.digitize(latent, [-1, 1]), "arm": site % 2, "site": site}
        return oj.jackknife(oj.fit("y ~ arm", data, cluster="site")).summary()["p"]["arm"] < 0.05

    assert 0.025 < np.mean([rejects(seed) for seed in range(400)]) < 0.085


@pytest.mark.parametrize("as_counts", [False, True])
def test_a_note_counts_unequal_clusters_by_their_effective_number(as_counts):
    rng, sizes = np.random.default_rng(0), np.append(np.full(99, 4), 204)
    data = pd.DataFrame({"site": np.arange(100).repeat(4), "n": sizes.repeat(4) // 4})
    data = data.assign(x=rng.normal(size=400), y=rng.integers(3, size=400))
    assert not oj.fit("y ~ x", data, cluster="site").notes
    rows, weights = (data, "n") if as_counts else (data.loc[data.index.repeat(data["n"])], None)
    (note,) = oj.fit("y ~ x", rows, weights, cluster="site").notes
    assert "count as 8," in note  # 600^2 / (99 * 4^2 + 204^2)
    many = oj.fit_many("y ~ x", rows.assign(k=0), by="k", weights=weights, cluster="site")
    assert "so unequal that they count as fewer" in many.notes[0]
    assert not oj.fit_many("y ~ x", data.assign(k=0), by="k", cluster="site").notes
