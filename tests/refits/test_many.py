import threading
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax.backend import resources
from ordjax.backend.plan import Route
from ordjax.backend.routing import plan_for
from tests.support import PAIR, TREND, assert_each_equals_its_own, quietly, sample


def troubled():
    """Data sets of uneven sizes, most with a trouble of their own."""
    frames = {
        name: sample(rows, seed)
        for seed, (name, rows) in enumerate(
            {
                "plain": 150,
                "long": 3000,
                "separated": 90,
                "top": 200,
                "middle": 200,
                "bottom": 200,
                "constant": 120,
                "boundary": 100,
                "far": 150,
            }.items()
        )
    }
    frames["separated"].loc[lambda d: d["a"] > -9, "y"] = np.digitize(
        frames["separated"]["a"], [-1, 0, 1]
    )
    for name, level in (("top", 3), ("middle", 1), ("bottom", 0)):
        frames[name] = frames[name][frames[name]["y"] != level]
    frames["constant"]["t"], frames["far"]["a"] = 1, frames["far"]["a"] + 1.7e6
    frames["boundary"] = frames["boundary"].query("not (t == 1 and 0 < y < 3)")
    return {
        name: frame.astype({"y": pd.CategoricalDtype(range(4), ordered=True)})
        for name, frame in frames.items()
    }


@pytest.mark.parametrize(
    "model",
    ["y ~ a + b + t", "y ~ scale(b) + t", TREND, oj.Cumulative("y ~ a + t", link="cauchit"), PAIR],
    ids=["plain", "stateful", "trend", "cauchit", "pair"],
)
def test_each_group_equals_its_own_fit(model):
    frames = troubled()
    data = pd.concat(frames, names=["site"]).reset_index("site").sample(frac=1, random_state=0)
    fits = quietly(oj.fit_many, model, data, by="site")
    assert list(fits.params.index) == sorted(frames)
    # Where t is always 1, the intercepts of its predictors also carry its effect.
    blank = {"constant": "^(?:y:|association:|)Intercept"}
    assert_each_equals_its_own(fits, model, frames, blank)
    assert model is not TREND or set(fits.counts.index) == {"converged", "boundary", "separated"}


def test_hundreds_of_short_groups_in_step():
    data = (
        sample(9000)
        .assign(site=lambda d: d.index // 30)
        .astype({"y": pd.CategoricalDtype(range(4), ordered=True)})
    )
    data.loc[:29, "y"], data.loc[30:59, "t"] = 2, data["y"][30:60].eq(3).astype(int)
    with pytest.warns(oj.OrdjaxWarning, match="separated, 1 one level"):
        fits = oj.fit_many("y ~ a + t", data, by="site")
    assert plan_for(oj.fit("y ~ a + t", data).likelihood, 30, 300).route is Route.IN_STEP
    assert fits.params.loc[0].isna().all()
    assert_each_equals_its_own(
        fits, "y ~ a + t", {site: data.query("site == @site") for site in (1, 2, 150, 299)}
    )


@pytest.mark.parametrize(
    "form",
    [
        list,
        iter,
        lambda frames: map(pl.from_pandas, frames),
        lambda frames: dict(enumerate(frames)),
    ],
)
def test_frames(form):
    frames = [sample(100 + 50 * seed, seed).assign(w=1 + seed) for seed in range(3)]
    assert_each_equals_its_own(
        oj.fit_many("y ~ a", form(frames), weights="w"),
        "y ~ a",
        dict(enumerate(frames)),
        weights="w",
    )


@pytest.mark.parametrize("model", [TREND, PAIR])
def test_a_matrix_of_weights(model):
    data = sample(400).astype({"y": pd.CategoricalDtype(range(4), ordered=True)})
    weights = np.random.default_rng(0).poisson(1, (400, 400))
    weights[data["y"] == 1, 1] = weights[data["t"] == 1, 2] = 0
    fits = quietly(oj.fit_many, model, data, weights=weights)
    assert_each_equals_its_own(
        fits, model, {i: data.assign(w=weights[:, i]) for i in (0, 1, 2, 299)}, weights="w"
    )


def test_a_matrix_of_outcomes():
    data, rng = sample(), np.random.default_rng(0)
    outcomes = pd.DataFrame(
        {
            name: data["y"].mask(rng.random(300) < share)
            for name, share in (("few", 0), ("many", 0.4))
        }
    )
    fits = oj.fit_many("y ~ a + t", data.drop(columns="y"), outcomes=outcomes)
    assert_each_equals_its_own(
        fits, "y ~ a + t", {name: data.assign(y=outcomes[name]) for name in outcomes}
    )
    pairs = oj.fit_many(PAIR, data, outcomes=(outcomes, data[["z", "z"]].to_numpy()))
    assert_each_equals_its_own(pairs, PAIR, {"many": data.assign(y=outcomes["many"])})


@pytest.mark.parametrize("penalty", [oj.Ridge(2), oj.Firth()])
def test_penalties_in_a_batch(penalty):
    frames = {name: frame for name, frame in troubled().items() if name != "long"}
    assert_each_equals_its_own(
        oj.fit_many("y ~ a + b", frames, penalty=penalty), "y ~ a + b", frames, penalty=penalty
    )


def test_results_as_frames_and_in_chunks(capsys):
    data = sample(1200)
    fits = oj.fit_many("y ~ a", data, by=["g", "t"], progress=True)
    assert "fits/s" in capsys.readouterr().err
    assert (
        fits.tidy().loc[("q", 1, "a"), "se"]
        == fits.wide().loc[("q", 1), "se(a)"]
        == fits.se.loc[("q", 1), "a"]
    )
    with oj.using(memory=1e5):
        parts = list(oj.fit_many("y ~ a", data, by=["g", "t"], chunked=True))
    assert len(parts) == 6
    assert_allclose(oj.Fits.concat(parts).params.sort_index(), fits.params)


@pytest.mark.parametrize("link", ["logit", "probit", "cauchit"])
@pytest.mark.parametrize("sizes", [(50, 0, 60), (0, 8, 0, 60)])
def test_a_data_set_without_rows_has_a_status(link, sizes):
    fits = quietly(oj.fit_many, oj.Cumulative("y ~ a", link=link), [sample(n) for n in sizes])
    assert list(fits.status == "one level") == [n == 0 for n in sizes]
    assert list(fits.nobs) == list(sizes)


def test_an_interrupt_stops_the_work_that_is_queued():
    started, release = [], threading.Event()

    def work(item):
        started.append(item)
        if item == 0:
            raise KeyboardInterrupt
        release.wait(20)

    with oj.using(threads=2):
        with pytest.raises(KeyboardInterrupt):
            list(resources.spread(work, range(1000)))
        release.set()
        list(resources.spread(int, range(8)))  # The threads have now taken all that was queued.
    assert set(started) <= {0, 1, 2}


def test_matrices_may_have_tuples_for_labels():
    data = sample(100)
    matrix = data[["y", "z"]].set_axis(pd.MultiIndex.from_tuples([("p", 1), ("p", 2)]), axis=1)
    assert list(oj.fit_many("y ~ a", data, outcomes=matrix).status.index) == [("p", 1), ("p", 2)]
    assert list(oj.scan(oj.fit("t ~ a", data), matrix).index) == [("p", 1), ("p", 2)]


@pytest.mark.slow
def test_two_thousand_continuous_outcomes_fit_in_little_memory():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 1))
    outcomes = x + rng.logistic(size=(300, 2000))
    tracemalloc.start()
    with oj.using(threads=2):
        fits = oj.fit_many("y ~ x", {"x": x[:, 0]}, outcomes=outcomes, progress=False)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert fits.params.shape == (2000, 1)
    assert peak < 500e6


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [None, oj.Firth()])
def test_singular_data_sets_in_step_are_their_own_fits(penalty):
    data = sample(300 * 80).assign(site=lambda d: d.index // 80)
    data.loc[data["site"] == 1, "t"] = 0
    data.loc[data["site"] == 2, "t"] = 1 * (data["y"] == 3)
    data.loc[data["site"] == 3, "b"] = data["a"]
    fits = quietly(oj.fit_many, "y ~ a + b + t", data, by="site", penalty=penalty)
    for site in range(4):
        own = quietly(oj.fit, "y ~ a + b + t", data[data["site"] == site], penalty=penalty)
        assert fits.status[site] == own.status
        assert_allclose(fits.loglik[site], own.loglik, atol=1e-5)
