"""The package leaves its caller's process as it was, and does not depend on the caller's."""

import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

import ordjax as oj
from ordjax.backend import compiling, resources
from tests.support import TREND, sample


def run(script, seconds=200):
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=seconds
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_refits_of_1_to_60_parameters_do_not_hang():
    script = """
import numpy as np, pandas as pd, ordjax as oj
rng = np.random.default_rng(0)
for size in (1, 5, 11, 15, 18, 19, 24, 32, 40, 60):
    data = pd.DataFrame(rng.normal(size=(700, size - 1))).add_prefix("x")
    fit = oj.fit("y ~ ." if size > 1 else "y ~ 1", data.assign(y=rng.integers(2, size=700)))
    for seed in range(3):
        assert oj.bootstrap(fit, 1000, seed, progress=False).params.shape == (1000, size)
"""
    run(script, 400)


@pytest.mark.slow
def test_a_forked_worker_is_told_to_spawn():
    script = """
import multiprocessing, ordjax as oj
from tests.support import sample
oj.fit("y ~ a", data := sample())
with multiprocessing.get_context("fork").Pool(1) as pool:
    try:
        pool.apply_async(oj.fit, ["y ~ a", data]).get(30)
    except oj.OrdjaxError as error:
        print(error)
"""
    assert "spawn" in run(script)


def test_blas_keeps_its_threads():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with oj.using(threads=2):
        list(resources.spread(int, range(50)))
        with threadpool_limits(2):
            inside = list(resources.spread(lambda _: threads(), range(2)))
            assert inside[0] == {1}
            assert [threads() for _ in resources.spread(int, range(5))] == [{2}] * 5
            assert threads() == {2}


def test_an_unknown_compile_option_costs_only_that_option():
    with resources.locally():
        assert compiling.Program(abs, {"xla_no_such_option": 1})(np.float64(-2)) == 2


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.debug_nans(True),
        lambda: jax.debug_infs(True),
        lambda: jax.transfer_guard("disallow"),
        lambda: jax.default_device(jax.devices("cpu")[0]),
        lambda: jax.numpy_dtype_promotion("strict"),
    ],
)
def test_jaxs_settings_change_nothing(setting):
    def results():
        fit = oj.fit(TREND, sample())
        study = oj.study(oj.Scenario.groups([0.4, 0.3, 0.3], 1.5), 20, 0)
        tables = (
            fit.marginal_effects(),
            fit.delta(lambda p: p["a"] * p["t"] ** 2),
            oj.bootstrap(fit, 20, 0).params,
            study.summary("probabilities"),
            study.summary(lambda p: p["x"] ** 2),
            oj.latent.plackett(0.3, 0.4, 2),
        )
        return np.concatenate([np.ravel(table) for table in tables])

    expected = results()
    with setting():
        assert_allclose(results(), expected)


def test_workers_run_on_the_callers_default_device():
    with jax.default_device(device := jax.devices("cpu")[0]), oj.using(threads=2):
        assert set(resources.spread(lambda _: resources._current.get().devices, range(4))) == {
            (device,)
        }


@pytest.mark.parametrize(
    "wrap",
    [lambda columns: pd.DataFrame(columns, copy=False), pl.DataFrame, dict],
    ids=["pandas", "polars", "mapping"],
)
def test_later_edits_do_not_reach_a_fit(wrap):
    columns = {
        name: values.to_numpy(float, copy=True)
        for name, values in sample()[["y", "a", "t"]].items()
    }
    weights = pd.Series(1.0 + np.arange(300) % 3)
    fit = oj.fit("y ~ a + t", wrap(columns), weights)
    scenario = oj.Scenario(oj.Cumulative("y ~ a + t", levels=range(4)), fit.params, wrap(columns))

    def results():
        tables = fit.test_terms("lr"), fit.predict(), fit.marginal_effects(), fit.residuals()
        return np.concatenate(
            [np.ravel(t) for t in (*tables, scenario.truth.predict(), scenario.sample(0))]
        )

    before = results()
    weights[:] = 1
    for values in (*columns.values(), *fit.arrays()[1:5]):
        values[:] = 0
    params, se = fit.params, fit.se
    params.iloc[:] = se.iloc[:] = 0
    assert_allclose(results(), before)
