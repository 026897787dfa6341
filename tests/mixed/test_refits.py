"""Refits and scans under random effects, against plain fits of the data written out."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ordjax as oj
from tests.mixed.test_fitting import by_row, grid, integrated, visits
from tests.support import assert_each_equals_its_own, quietly

slow = pytest.mark.slow
INTERCEPT, SLOPE = "y ~ x + arm + (1 | id)", "y ~ x + arm + time + (1 + time | id)"
NESTED, CROSSED = "nested ~ x + arm + (1 | site/id)", "crossed ~ x + arm + (1 | id) + (1 | item)"
PAIR = oj.GlobalOdds("y ~ x + arm + (1 | id)", "z ~ x + (1 | id)")
DATA = visits(slope=0.5)


def test_fit_many_refuses_the_data_sets_that_cannot_identify_the_effects():
    weights = pd.DataFrame({"w": DATA["w"], "one": DATA["id"] == 1, "once": DATA["time"] == 0})
    fits = quietly(oj.fit_many, INTERCEPT, DATA, weights=weights.astype(int))
    assert fits.status.tolist() == ["converged", "refused", "refused"]
    assert "single group" in fits.notes[0] and "single row" in fits.notes[1]
    assert_allclose(fits.params.loc["w"], oj.fit(INTERCEPT, DATA, weights="w").params)
    assert fits.tidy().loc["w", "p"].isna().tolist() == [False] * 5 + [True]
    fits = oj.fit_many(INTERCEPT, DATA, outcomes=DATA[["y", "z"]])
    assert_each_equals_its_own(fits, INTERCEPT, {k: DATA.assign(y=DATA[k]) for k in "yz"})


@slow
def test_fit_many_passes_on_laplaces_warning_and_limit():
    data = visits(150, 2, sd=3, cuts=[0])
    with pytest.warns(oj.OrdjaxWarning, match="would warn of 1"):
        assert "Laplace" in oj.fit_many(CROSSED, [data]).notes[0]
    rows = np.arange(20_000)
    with pytest.raises(oj.ModelError, match="4,000 groups"):
        oj.fit_many(
            "y ~ (1|a) + (1|b)", [pd.DataFrame({"y": rows % 3, "a": rows % 5000, "b": rows // 4})]
        )


@pytest.mark.parametrize("model", [NESTED, pytest.param(SLOPE, marks=slow)])
def test_each_copy_of_a_group_is_a_group(model):
    fit = quietly(oj.fit, model, DATA, weights="w")
    boot, outer = quietly(oj.bootstrap, fit, 3, 0), "site" if model is NESTED else "id"
    copies = boot.blocks[0].source.copies(range(1))[0]
    drawn = [DATA[DATA[outer] == group] for group in np.arange(len(copies)).repeat(copies)]
    frame = pd.concat(each.assign(**{outer: i}) for i, each in enumerate(drawn))
    own = quietly(oj.fit, model, frame, weights="w")
    assert copies.max() > 1
    assert_allclose(boot.params.loc[0], own.params, atol=2e-3)

    def function(fit):
        return [len(fit.random_effects()), fit.predict(DATA[:1]).iloc[0, 0]]

    assert_allclose(boot.apply(function).loc[0], function(own), atol=1e-4)


@pytest.mark.parametrize("model", [CROSSED, pytest.param(PAIR, marks=slow)])
def test_a_parametric_replicate_depends_only_on_its_number(model):
    fit = quietly(oj.fit, model, DATA.assign(z=DATA["z"].mask(DATA.index < 7)))
    every, last = (quietly(oj.bootstrap, fit, n, 0, parametric=True) for n in (2, range(1, 2)))
    assert_allclose(every.params[1:], last.params, atol=1e-6)
    missing = last.apply(lambda fit: fit.design.missing.sum())
    assert missing.to_numpy().item() == 7 * (model is PAIR)


@slow
@pytest.mark.parametrize("parametric", [False, True])
def test_a_bootstrap_has_the_spread_of_the_estimates(parametric):
    fit = oj.fit(INTERCEPT, visits(120))
    table = oj.bootstrap(fit, 80, 0, parametric=parametric).summary(method="bca")
    assert_allclose(table["se"], fit.se, rtol=0.3)
    assert (abs(table["bias"]) < 0.5 * fit.se).all()


def test_whole_groups_are_left_out():
    fit = oj.fit(INTERCEPT, DATA)
    first = oj.jackknife(fit, cluster="site").params.loc[0]
    assert_allclose(first, oj.fit(INTERCEPT, DATA[DATA["site"] > 0]).params, atol=1e-3)
    folds = oj.cross_validate(fit, 2, 0, cluster=DATA["site"] % 2)
    table = oj.cross_validate(fit, 2, 0, cluster=DATA["site"] % 2, predictions=True)
    (z,), logs = grid(1, 0.1)
    expected = []
    for _, held in DATA.groupby(DATA["site"] % 2):
        own = oj.fit(INTERCEPT, DATA.drop(held.index))
        p = own.params.to_numpy()
        locations = p[:3] + (held[["x", "arm"]].to_numpy() @ p[3:5])[:, None]
        values = by_row(locations, held["y"].to_numpy(), p[5] * z)
        expected.append(integrated(values, held["id"], logs))
        assert_allclose(table.loc[held.index], own.predict(held), atol=1e-4)
    assert_allclose(sorted(folds["loglik"]), sorted(expected), atol=0.02)


@slow
def test_validate_scores_each_replicates_own_fit():
    fit = oj.fit(INTERCEPT, DATA)
    optimism = oj.bootstrap(fit, 3, 0).apply(lambda fit: fit.metrics() - fit.metrics(DATA))
    assert_allclose(oj.validate(fit, 3, 0)["optimism"], optimism.mean(), atol=1e-3)


def test_a_permutation_keeps_the_groups():
    fit = oj.fit(NESTED, DATA)
    between, within = (oj.permutation_test(fit, term, 2, 0) for term in ("arm", "x"))
    assert "whole groups of 'site:id' of each group of 'site'" in between.exchanged
    assert "observations of each group of 'site:id'" in within.exchanged
    assert between.statistic == pytest.approx(fit.test_terms("lr")["statistic"].iloc[1], abs=2e-3)


def test_what_cannot_be_resampled_is_refused():
    crossed = quietly(oj.fit, CROSSED, DATA)
    for call in (oj.bootstrap, oj.jackknife, oj.cross_validate, oj.validate):
        with pytest.raises(oj.ModelError, match="parametric=True"):
            call(crossed)
    with pytest.raises(oj.ModelError, match="crossed"):
        oj.permutation_test(crossed, "x")
    with pytest.raises(oj.ModelError, match="has a random effect"):
        oj.permutation_test(oj.fit(SLOPE, DATA), "time")
    for keyword in ("cluster", "strata"):
        with pytest.raises(oj.DataError, match=f"{keyword}= divides some groups of 'id'"):
            oj.bootstrap(oj.fit(INTERCEPT, DATA), **{keyword: "time"})


def candidates():
    rng = np.random.default_rng(1)
    columns = {"row": rng.normal(size=300) + 50, "subject": rng.binomial(2, 0.3, 60)[DATA["id"]]}
    return pd.DataFrame(columns | {"aliased": 3 * DATA["x"] + DATA["arm"], "constant": 2})


@pytest.mark.parametrize("model", [INTERCEPT, NESTED, CROSSED, pytest.param(SLOPE, marks=slow)])
def test_a_score_scan_has_the_slope_and_curvature_of_the_profile(model):
    """The profile likelihood comes from plain fits with the candidate as an offset."""
    columns = candidates()
    fit = quietly(oj.fit, model, DATA, weights="w")
    table = oj.scan(fit, columns)
    assert table["status"].tolist() == ["converged"] * 2 + ["aliased", "constant"]
    for name in ("row", "subject"):
        step = table["se"][name] / 2
        frames = (DATA.assign(o=sign * step * columns[name]) for sign in (1, -1))
        up, down = (quietly(oj.fit, model + " + offset(o)", f, weights="w").loglik for f in frames)
        information = (2 * fit.loglik - up - down) / step**2
        assert table["se"][name] == pytest.approx(information**-0.5, rel=0.01)
        z = np.sign(table["estimate"][name]) * np.sqrt(table["statistic"][name])
        assert z == pytest.approx((up - down) / (2 * step) / np.sqrt(information), abs=0.012)


@slow
@pytest.mark.parametrize(("test", "robust"), [("wald", False), ("wald", True), ("lr", False)])
def test_a_refitting_scan_equals_the_wider_fit(test, robust):
    column = candidates()["subject"].mask(DATA["id"] == 4)
    row = oj.scan(oj.fit(NESTED, DATA, robust=robust), column.to_frame(), test).iloc[0]
    wider = oj.fit(NESTED + " + g", DATA.assign(g=column), robust=robust)
    assert_allclose([row["estimate"], row["se"]], [wider.params["g"], wider.se["g"]], rtol=2e-3)
    assert row["p"] == pytest.approx(wider.test_terms(test)["p"].iloc[2], rel=0.01)


@slow
@pytest.mark.parametrize("model", [INTERCEPT, CROSSED])
def test_a_score_scan_holds_its_size_for_subjects_genotypes(model):
    data, rng = visits(500, 4, seed=2), np.random.default_rng(0)
    genotypes = rng.binomial(2, 0.2, (500, 2000)).astype(np.int8)[data["id"]]
    p = oj.scan(quietly(oj.fit, model, data), genotypes)["p"]
    assert stats.kstest(p, "uniform").pvalue > 0.001
    assert (p < 0.05).mean() == pytest.approx(0.05, abs=0.016)
