import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import ordjax as oj
from tests.support import PAIR, TREND, quietly, sample

DATA = sample(400)


@pytest.mark.parametrize("parametric", [False, True])
@pytest.mark.parametrize("model", [TREND, PAIR, "a ~ b + t"], ids=["trend", "pair", "continuous"])
def test_bootstrap_errors_are_near_the_models(model, parametric):
    fit = oj.fit(model, DATA)
    table = oj.bootstrap(fit, 200, 0, parametric=parametric).summary(method="bca")
    assert_allclose(table["se"][-2:], fit.se[-2:], rtol=0.2)
    assert (abs(table["bias"][-2:]) < fit.se[-2:] / 3).all()


@pytest.mark.parametrize("parametric", [False, True])
def test_a_replicate_depends_only_on_the_seed_and_its_number(parametric):
    fit = oj.fit(TREND, DATA)
    whole = oj.bootstrap(fit, 400, 5, parametric=parametric)
    with oj.using(memory=1e6):
        parts = [
            oj.bootstrap(fit, own, 5, parametric=parametric) for own in (range(7), range(7, 40))
        ]
    pd.testing.assert_frame_equal(oj.Bootstrap.concat(parts).params, whole.params[:40], rtol=1e-7)
    assert not np.allclose(oj.bootstrap(fit, 7, 6).params, parts[0].params)


@pytest.mark.slow
def test_counts_clusters_and_strata():
    table = DATA.groupby(["t", "y"], as_index=False).size()
    counted = oj.fit("y ~ t", table, weights="size")
    for options in ({}, {"parametric": True}):
        found = oj.bootstrap(counted, 1000, 0, **options)
        assert (found.nobs == 400).all()
        assert_allclose(found.params.std(), counted.se, rtol=0.1)
    assert oj.bootstrap(counted, 200, 0, strata=["t", "y"]).params.std().max() < 1e-9
    doubled = oj.fit("y ~ a", pd.concat([DATA] * 4).rename_axis("id").reset_index(), cluster="id")
    assert_allclose(oj.bootstrap(doubled, 60, 0).params.std(), doubled.se, rtol=0.3)


@pytest.mark.slow
def test_bca_is_scipys_for_a_log_odds():
    y = np.arange(200) < 15
    found = oj.bootstrap(oj.fit("y ~ 1", {"y": y}), 20_000, 0)
    wanted = stats.bootstrap(
        (y,), lambda y, axis: special.logit(y.mean(axis)), n_resamples=20_000, random_state=0
    )
    assert_allclose(found.confint(method="bca").iloc[0], wanted.confidence_interval, atol=0.06)


def test_a_function_of_the_fit_and_failed_resamples():
    data = DATA.assign(rare=DATA.index.isin(DATA.groupby("y").head(1).index))
    with pytest.warns(oj.OrdjaxWarning, match="separated"):
        found = oj.bootstrap(oj.fit("y ~ a + rare", data), 200, 0)
    failed = found.summary()["failed"]
    absent = (found.table["dropped"] > 0).sum()
    assert failed["rare"] == (found.status == "separated").sum() + absent > failed["a"] == 0
    for method in ("percentile", "bca"):
        with pytest.warns(oj.OrdjaxWarning, match=f"Up to {absent} of 200 replicates failed"):
            tripled = found.confint(0.9, method, lambda fit: 3 * fit.params["rare"]).iloc[0]
        assert_allclose(tripled, 3 * quietly(found.confint, 0.9, method).loc["rare"], rtol=1e-4)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.slow
def test_separated_replicates_stay_in_an_intervals_tail(sign):
    # The treated group's resampled count of low outcomes is Binomial(20, 0.1), and 0 in 12%.
    data = pd.DataFrame({"t": [0, 0, sign, sign], "y": [0, 1, 0, 1], "n": [5000, 5000, 2, 18]})
    found = quietly(oj.bootstrap, oj.fit("y ~ t", data, weights="n"), 400, 0, strata="t")
    for level in (0.84, 0.5):
        low = stats.binom.ppf([(1 - level) / 2, (1 + level) / 2], 20, 0.1)
        wanted = np.sort(sign * special.logit(1 - low / 20))
        assert_allclose(found.confint(level).loc["t"], wanted, atol=0.06)
        ratio = found.confint(level, function=lambda fit: np.exp(fit.params["t"]))
        assert_allclose(ratio.iloc[0], np.exp(wanted), rtol=0.06)


def test_the_refits_of_a_clustered_fit_have_no_errors_that_ignore_its_clusters():
    fit = oj.fit("y ~ a", pd.concat([DATA] * 4).rename_axis("id").reset_index(), cluster="id")
    found = oj.bootstrap(fit, 5, 0)
    assert_allclose(found.se.mean(), oj.fit("y ~ a", DATA).se, rtol=0.1)
    assert (found.df_residual == 399).all()
    assert oj.jackknife(fit, cluster=np.arange(1600) % 4).se.isna().all(axis=None)


def test_a_permutation_within_strata_keeps_the_relation_within_them():
    # The term is a + 5 * site, so within a site nothing is left of it to exchange.
    site = np.arange(400) % 2
    fit = oj.fit("y ~ a + c", DATA.assign(c=DATA["a"] + 5 * site))
    with pytest.raises(oj.ModelError, match="leave nothing of 'c' to shuffle"):
        oj.permutation_test(fit, "c", 10, 0, strata=site)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: oj.cross_validate(fit, 2.5), "folds must"),
        (lambda fit: oj.penalty_path(fit, 3), "strengths must"),
        (lambda fit: fit.goodness_of_fit(-3), "groups must"),
        (lambda fit: fit.exceedance(DATA, [np.nan]), "values must"),
        (lambda fit: fit.quantiles(DATA, []), "q must"),
    ],
)
def test_arguments_that_mean_nothing_are_refused(call, message):
    with pytest.raises(oj.ModelError, match=message):
        call(oj.fit("y ~ a", DATA))


def test_jackknife_and_cross_validation():
    data = DATA[:60]
    fit, without = oj.fit("y ~ a", data), [oj.fit("y ~ a", data.drop(i)) for i in data.index]
    estimates = np.array([own.params for own in without])
    assert_allclose(oj.jackknife(fit).summary()["se"], estimates.std(0) * np.sqrt(59), rtol=1e-7)
    held_out = sum(np.log(own.predict(data).loc[i, data["y"][i]]) for i, own in enumerate(without))
    assert oj.cross_validate(fit, 60, 0)["loglik"].sum() == pytest.approx(held_out)


def test_a_permutation_test_is_fishers_exact_test():
    table = pd.DataFrame({"t": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [9, 3, 4, 8]})
    found = oj.permutation_test(oj.fit("y ~ t", table, weights="n"), "t", 4000, 0)
    assert found.p == pytest.approx(stats.fisher_exact([[9, 3], [4, 8]]).pvalue, abs=0.015)
    assert "the values of 't', among all observations" in str(found)


def test_permutations_respect_covariates_and_clusters():
    data = DATA.assign(near=DATA["a"] + 0.2 * np.random.default_rng(9).normal(size=400))
    found = oj.permutation_test(oj.fit("y ~ a + near", data), "near", 200, 0)
    assert found.p == pytest.approx(stats.chi2.sf(found.statistic, 1), abs=0.1)
    clustered = oj.permutation_test(
        oj.fit("y ~ t", pd.concat([DATA[:100]] * 4).reset_index(), cluster="index"), "t", 200, 0
    )
    assert "whole clusters" in clustered.exchanged
    assert 3 < clustered.null.mean() < 5.5


@pytest.mark.parametrize(
    ("model", "options", "wider"),
    [
        ("y ~ a", {}, "y ~ a + c"),
        ("y ~ a", {"term": "trend"}, oj.Cumulative("y ~ a", trend="c")),
        (PAIR, {"part": "z"}, oj.GlobalOdds(PAIR.first, "z ~ a + c", "t")),
        (PAIR, {"part": "association"}, oj.GlobalOdds(PAIR.first, PAIR.second, "t + c")),
    ],
    ids=["plain", "trend", "margin", "association"],
)
@pytest.mark.parametrize("test", ["score", "wald", "lr"])
def test_a_scan_is_the_test_of_each_wider_fit(model, options, wider, test):
    rng = np.random.default_rng(1)
    candidates = pd.DataFrame(
        {
            "plain": DATA["b"],
            "stamp": 1.7e9 + rng.normal(size=400),
            "holed": DATA["b"].mask(DATA.index < 40),
            "same": 2.0,
            "none": np.nan,
        }
    )
    table = oj.scan(oj.fit(model, DATA), candidates, test, **options)
    assert table["status"].tolist() == ["converged"] * 3 + ["constant"] * 2
    assert table["missing"].tolist() == [0, 0, 40, 0, 400]
    for name in ("plain", "stamp", "holed"):
        column = candidates[name] - candidates[name].mean()
        data = DATA.assign(c=column).dropna()
        expected = oj.compare(oj.fit(model, data), oj.fit(wider, data), test=test)[
            "statistic"
        ].iloc[1]
        # A score test imputes what is missing at random, which is the same to first order.
        close = {"abs": 0.15} if (name, test) == ("holed", "score") else {"rel": 1e-4}
        assert table.loc[name, "statistic"] == pytest.approx(expected, **close)


@pytest.mark.parametrize("model", ["y ~ a", "b ~ a"])
def test_memory_mapped_int8_candidates(model, tmp_path):
    stored = np.memmap(tmp_path / "variants", np.int8, "w+", shape=(400, 400))
    stored[:] = np.random.default_rng(0).binomial(2, 0.3, stored.shape)
    fit = oj.fit(model, DATA)
    score, wald = (oj.scan(fit, stored, test)["statistic"] for test in ("score", "wald"))
    assert_allclose(score, wald, rtol=0.06)
    assert wald[7] == pytest.approx(
        oj.fit(model + " + c", DATA.assign(c=stored[:, 7])).tidy().loc["c", "z"] ** 2, rel=1e-5
    )
    assert (
        oj.scan(fit, DATA[["a"]] * 2)["status"].item()
        == oj.scan(fit, DATA[["a"]] * 2, "lr")["status"].item()
        == "aliased"
    )


def test_the_score_scan_is_calibrated_for_rare_variants():
    rng, rows = np.random.default_rng(0), 1000
    a = rng.normal(size=rows)
    fit = oj.fit(
        "y ~ a", {"a": a, "y": np.digitize(0.5 * a + rng.logistic(size=rows), [2.5, 3.5, 4.5])}
    )
    variants = (rng.random((rows, 60_000), np.float32) < 0.01).view(np.int8)
    table = quietly(oj.scan, fit, variants, progress=False)
    assert (stats.chi2.sf(table["statistic"], 1) < 1e-4).sum() > 60
    for level in (1e-2, 1e-3, 1e-4):
        assert (table["p"] < level).sum() < stats.poisson.ppf(0.995, 60_000 * level * 1.2)
    assert (table["p"] < 1e-3).sum() > 25


@pytest.mark.parametrize("model", ["y ~ a + t + offset(a)", "y ~ a + t + I(1 - a)"])
def test_a_term_is_shuffled_though_an_unestimated_column_equals_it(model):
    test = oj.permutation_test(quietly(oj.fit, model, DATA), "a", 100, 0)
    assert test.null.mean() == pytest.approx(1, abs=0.5)


def test_clusters_may_not_be_split_among_strata():
    with pytest.raises(oj.ModelError, match="several strata"):
        oj.bootstrap(oj.fit("y ~ a", DATA), 10, 0, cluster=DATA.index // 5, strata="t")


def test_bca_of_equal_replicates():
    boot = oj.bootstrap(oj.fit("y ~ a", DATA[:40]), 10, 0)
    assert_allclose(boot.confint(method="bca", function=lambda fit: fit.nobs), [[40, 40]])


def test_cross_validation_of_counts_is_that_of_their_rows():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"g": rng.choice(list("abcdefghij"), 900), "y": rng.integers(3, size=900)})
    fits = oj.fit("y ~ g", rows), oj.fit("y ~ g", rows.value_counts().reset_index(), "count")
    plain, counted = (
        pd.concat(oj.cross_validate(fit, 5, seed) for seed in range(10)) for fit in fits
    )
    assert (counted["nobs"] == 180).all()
    # Folds that were copies of each other would be about 10 too high.
    assert_allclose(counted["loglik"].sum() / 10, plain["loglik"].sum() / 10, atol=3)


def test_a_bootstrap_within_pairs_has_the_spread_of_one_without():
    data = sample(200).assign(pair=np.arange(200) // 2, row=np.arange(200))
    fit = oj.fit("y ~ a", data)
    plain, paired = (oj.bootstrap(fit, 2000, 0, strata=s).summary() for s in (None, "pair"))
    assert_allclose(paired["se"].mean(), plain["se"].mean(), rtol=0.12)
    assert_allclose(*((t["upper"] - t["lower"]).mean() for t in (paired, plain)), rtol=0.12)
    with pytest.raises(oj.DataError, match="only one row or cluster"):
        oj.bootstrap(fit, 10, strata="row")


def test_only_further_replicates_of_one_bootstrap_are_joined():
    fit, other = oj.fit("y ~ a", sample()), oj.fit("z ~ a", sample())
    first = oj.bootstrap(fit, 10, 0)
    again = oj.bootstrap(oj.fit("y ~ a", sample()), 10, 1)
    assert len(joined := type(first).concat([first, again])) == 20
    assert list(joined.confint(function=lambda fit: {"twice": 2 * fit.params["a"]}).index) == [
        "twice"
    ]
    with pytest.raises(oj.ModelError, match="5 replicates occur twice"):
        first.concat([first, oj.bootstrap(fit, range(5, 15), 0)])
    with pytest.raises(oj.ModelError, match="different fits"):
        first.concat([first, oj.bootstrap(other, range(10, 20), 0)])


def test_a_permutation_test_says_when_it_has_little_or_nothing_to_exchange():
    data = sample(240).assign(site=np.arange(240) // 12)
    fit = oj.fit("y ~ arm", data := data.assign(arm=data["site"] % 2), cluster="site")
    with pytest.raises(oj.DataError, match="strata= divides some clusters"):
        oj.permutation_test(fit, "arm", 10, strata="t")
    with pytest.raises(oj.ModelError, match="nothing to shuffle"):
        oj.permutation_test(oj.fit("y ~ arm", data), "arm", 10, strata="site")
    data.loc[0, "arm"] = 1
    with pytest.warns(oj.OrdjaxWarning, match="little power"):
        oj.permutation_test(oj.fit("y ~ arm", data, cluster="site"), "arm", 10)


@pytest.mark.slow
@pytest.mark.parametrize("clustered", [False, True])
def test_a_robust_fits_permutation_test_keeps_its_size(clustered):
    """The plain likelihood ratio rejects over a fifth of the time in both."""
    rng, row = np.random.default_rng(1), np.arange(240)
    subject, time, arm = row // 6, row % 6 - 2.5, row // 6 % 2 if clustered else row < 40

    def rejects(seed):
        noise = rng.logistic(size=240)
        own = rng.normal(size=(2, 40))[:, subject]
        latent = noise + own[0] + own[1] * time if clustered else noise * np.where(arm, 3, 1)
        y = np.digitize(latent, [-2, -1, 0, 1, 2])
        data = pd.DataFrame({"y": y, "arm": arm, "time": time, "id": subject})
        formula, term = ("y ~ arm * time", "arm:time") if clustered else ("y ~ arm", "arm")
        fit = oj.fit(formula, data, robust=True, cluster="id" if clustered else None)
        return oj.permutation_test(fit, term, 99, seed).p <= 0.05

    assert 0.02 < np.mean([rejects(seed) for seed in range(300)]) < 0.09


def test_a_term_of_one_cluster_is_permuted_without_design_effects():
    rng, site = np.random.default_rng(2), np.arange(400) // 10
    data = pd.DataFrame({"x": rng.normal(size=400), "site": site, "one": site == 3})
    data["y"] = np.digitize(data["x"] + 3 * data["one"] + rng.logistic(size=400), [-1, 1, 3])
    fit = quietly(oj.fit, "y ~ x + one", data, cluster="site")
    assert oj.permutation_test(fit, "one", 199, 1).p < 0.05
