"""A bootstrap's replicate is a whole fit, with its own rows, covariance and null."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from tests.support import PAIR, TREND, quietly, sample

DATA = sample(240).assign(site=lambda d: d.index // 6, n=lambda d: 1 + d.index % 3)


def rows_of(replicate):
    """A replicate's own data, through the public arrays."""
    _, _, x, y, weights, columns = replicate.arrays()
    return pd.DataFrame(x, columns=columns).assign(y=y, w=weights)


@pytest.mark.parametrize(
    ("options", "drawn"),
    [
        ({}, {}),
        ({}, {"parametric": True}),
        ({}, {"cluster": "site"}),
        ({"weights": "n"}, {"strata": "t"}),
        ({"weights": "n"}, {"parametric": True}),
        ({"sampling_weights": "b"}, {}),
    ],
)
def test_a_replicate_is_the_fit_of_its_own_rows(options, drawn):
    keyword = "sampling_weights" if "sampling_weights" in options else "weights"

    def results(fit):
        effect = fit.treatment_effect("t")["se"]
        return [
            *fit.params,
            *fit.se,
            fit.null_test()["statistic"],
            *effect,
            fit.mean({"a": 0, "t": 1})["se"][0],
        ]

    def difference(replicate):
        refit = oj.fit("y ~ a + t", rows_of(replicate), **{keyword: "w"})
        return np.divide(results(replicate), results(refit))

    boot = oj.bootstrap(oj.fit("y ~ a + t", DATA, **options), 3, 0, **drawn)
    assert_allclose(boot.apply(difference), 1, rtol=1e-5)
    assert boot.params.std().min() > 0


def test_each_copy_of_a_cluster_is_a_cluster():
    boot = oj.bootstrap(oj.fit(PAIR, DATA, cluster="site"), 4, 0)
    assert (boot.apply(lambda fit: fit.df_residual) == 39).all(axis=None)
    assert_allclose(boot.apply(lambda fit: fit.tidy()["estimate"]), boot.params, atol=1e-5)
    assert_allclose(
        boot.apply(lambda fit: fit.se), boot.apply(lambda fit: np.sqrt(np.diag(fit.cov)))
    )


def test_a_function_fails_only_where_its_own_value_does():
    boot = quietly(oj.bootstrap, oj.fit("y ~ a + C(site)", DATA[:72]), 20, 0, cluster="site")
    assert boot.params.isna().any(axis=1).all()
    for function in (
        lambda fit: fit.params["a"],
        lambda fit: fit.contrast("a")["estimate"],
        lambda fit: np.log(fit.odds_ratios().loc["a", "estimate"].iloc[0]),
    ):
        assert_allclose(boot.apply(function).iloc[:, 0], boot.params["a"], rtol=1e-4)
    name = "C(site)[T.3]"
    assert 0 < boot.params[name].count() < 20
    for function in (
        lambda fit: fit.contrast({name: 1})["estimate"],
        lambda fit: fit.tidy().loc[name, "estimate"],
    ):
        assert_allclose(boot.apply(function).iloc[:, 0], boot.params[name], rtol=1e-4)


@pytest.mark.parametrize("rare", [0, 2, 4])
def test_a_level_that_a_replicate_lacks_has_no_probability(rare):
    data = DATA.assign(y=DATA["y"] + (DATA["y"] >= rare))
    data.loc[0, "y"] = rare
    new, boot = DATA[:1], oj.bootstrap(oj.fit("y ~ a + t", data), 12, 0)
    levels = boot.apply(lambda fit: fit.predict(new).to_numpy()).to_numpy()
    lacks = (boot.table["dropped"] > 0).to_numpy()
    assert 0 < lacks.sum() < 12
    assert list(levels[:, rare] == 0) == list(lacks)
    assert_allclose(levels.sum(1), 1)
    above = levels[:, :0:-1].cumsum(1)[:, ::-1]
    for function, wanted in [
        (lambda fit: fit.probabilities(new)["estimate"], levels),
        (lambda fit: fit.probabilities(new, "cumulative")["estimate"], above),
        (lambda fit: fit.exceedance(new, [1, 2, 3, 4])["estimate"], above),
        (
            lambda fit: fit.mean(new, scores=[0, 1, 2, 3, 9])["estimate"],
            levels @ [[0], [1], [2], [3], [9]],
        ),
    ]:
        assert_allclose(boot.apply(function), wanted, atol=1e-9)
    effects = boot.apply(lambda fit: fit.treatment_effect("t").loc["level", "estimate"])
    assert list(effects[rare] == 0) == list(lacks)
    assert_allclose(effects.sum(axis=1), 0, atol=1e-12)


@pytest.mark.slow
def test_replicates_of_a_continuous_outcome_and_of_joined_ranges():
    fit = oj.fit("b ~ a", DATA)
    parts = [oj.bootstrap(fit, numbers, 0) for numbers in (range(3), range(3, 6))]
    boot = pickle.loads(pickle.dumps(oj.Bootstrap.concat(parts)))
    assert boot.apply(lambda fit: fit.quantiles(DATA[:1])["estimate"]).notna().all(axis=None)
    assert_allclose(
        boot.apply(lambda fit: fit.contrast("a")["se"]).iloc[:, 0], boot.se["a"], rtol=1e-5
    )


def test_cross_validation_of_a_continuous_outcome():
    data = DATA[:40].assign(y=lambda d: d["a"] + d["b"])
    fits = [oj.fit("y ~ a", data.drop(i)) for i in data.index]
    held_out = 0
    for (i, y), fit in zip(data["y"].items(), fits, strict=True):
        probabilities = fit.predict(data).loc[i]
        held_out += np.log(probabilities.iloc[max(probabilities.index.searchsorted(y) - 1, 0)])
    assert oj.cross_validate(oj.fit("y ~ a", data), 40, 0)["loglik"].sum() == pytest.approx(
        held_out
    )


def test_a_fold_that_the_others_cannot_estimate_is_nan():
    with pytest.warns(oj.OrdjaxWarning, match="folds? (is|are) NaN"):
        folds = oj.cross_validate(oj.fit("y ~ a + g", DATA), 3, 0, cluster="g")
    assert folds["loglik"].isna().all()


@pytest.mark.slow
def test_a_term_means_the_same_in_every_call():
    model = oj.Cumulative("y ~ t", scale="t", levels=range(4))
    fit = oj.fit(model, DATA)
    tests = fit.test_terms("lr")["statistic"]
    assert list(tests.index) == ["t", "t[scale]"]
    study = oj.study(fit, 200, 0, lr=True).summary()["power_lr"].droplevel("model")
    for term, statistic in tests.items():
        assert quietly(oj.permutation_test, fit, term, 5, 0).statistic == pytest.approx(statistic)
        assert oj.power(fit, term=term, replicates=200, seed=0)["power"].item() == study[term]
    with pytest.raises(oj.ModelError, match="apart from its slope"):
        oj.permutation_test(oj.fit(TREND, DATA), "t[trend]")
