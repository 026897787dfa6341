"""Compilations, threads, several devices, several processes, and GPUs."""

import os
import socket
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ordjax as oj
from ordjax import core
from ordjax.backend import kernel, resources, routing
from ordjax.backend.packing import packed_length, problem_template
from ordjax.backend.plan import Route
from ordjax.backend.resident import Resident
from ordjax.core.rows import Rows
from tests.support import PAIR, TREND, quietly, sample


def test_other_rows_levels_and_columns_do_not_compile_again(caplog):
    oj.fit("y ~ a", sample(100)), oj.fit("a ~ b", sample(300))
    with jax.log_compiles():
        for rows, levels, formula in [
            (503, 4, "y ~ a"),
            (513, 5, "y ~ a + g"),
            (2049, 3, "y ~ a * t"),
            (303, 4, "a ~ b"),
        ]:
            oj.fit(formula, sample(rows, levels=levels))
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0)
    assert "Compiling" in caplog.text


def test_small_models_and_their_follow_up_calls_share_compilations(caplog):
    def analyse(model, data):
        fit = oj.fit(model, data, robust=True)
        fit.predict(), fit.probabilities(), fit.marginal_effects(), fit.residuals()
        quietly(oj.bootstrap, fit, 20, seed=0)

    analyse(oj.Cumulative("y ~ a", link="probit", trend="a"), sample(100))
    with jax.log_compiles():
        analyse(oj.Cumulative("y ~ a * t + g", link="probit", trend="t"), sample(700, levels=5))
        analyse(oj.Cumulative("z ~ b + offset(a)", link="probit", nominal="t"), sample(2100))
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    "model",
    [
        oj.Cumulative(
            "y ~ b + offset(a)", trend="b + t", scores=[[0, 1, 2], [1, 0, 3]], nominal="g"
        ),
        pytest.param(
            oj.GlobalOdds(
                oj.Cumulative("y ~ a", scale="t"), "z ~ a", oj.Association("t", baseline="trend")
            ),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["one outcome", "two"],
)
def test_numpy_and_the_kernel_give_the_same_fits(model, monkeypatch):
    data = sample(1500).assign(w=lambda d: d.index % 3, set=lambda d: d.index % 4 > 0)
    data = data[(data["z"] != 1) | data["set"]].assign(z=lambda d: d["z"].mask(d.index < 40))
    results = []
    for route in (Route.NUMPY, Route.PADDED):
        monkeypatch.setattr(routing, "_ROUTES", {route: lambda job: True})
        results.append(quietly(oj.fit_many, model, data, "set", weights="w"))
    assert set(results[0].status) <= {"converged", "boundary"}
    assert list(results[0].status) == list(results[1].status)
    assert_allclose(*(np.hstack([r.params, r.se]) for r in results), rtol=1e-5, atol=1e-7)


def work():
    """A long fit, a batch with failures, and a bootstrap."""
    data = sample(20_000).assign(
        site=lambda d: d.index // 600, y=lambda d: d["y"].mask((d.index < 600) & (d["t"] == 1), 3)
    )
    fits = quietly(oj.fit_many, "y ~ a + t", data, by="site")
    replicates = oj.bootstrap(oj.fit("y ~ a + t", data[-300:]), 9, 0)
    return np.concatenate(
        [
            oj.fit("y ~ a + t", data).params,
            fits.params.to_numpy().ravel(),
            replicates.params.to_numpy().ravel(),
        ]
    )


def elsewhere(tmp_path, setup, arguments=((),)):
    """`work` in other processes, each with two CPU devices."""
    script = f"""
import sys, jax, numpy
jax.config.update("jax_num_cpu_devices", 2)
{setup}
import ordjax
from tests.backend.test_devices import work
with ordjax.using(jax.devices()):
    numpy.save(sys.argv[1], work())
"""
    paths, environment = (
        [tmp_path / f"{i}.npy" for i in range(len(arguments))],
        os.environ | {"JAX_PLATFORMS": "cpu"},
    )
    processes = [
        subprocess.Popen([sys.executable, "-c", script, path, *extra], env=environment)
        for path, extra in zip(paths, arguments, strict=True)
    ]
    try:
        assert [process.wait(240) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    return [np.load(path) for path in paths]


@pytest.mark.slow
def test_several_devices(tmp_path):
    assert_allclose(*elsewhere(tmp_path, ""), work(), rtol=1e-7)


@pytest.mark.slow
def test_two_processes_on_loopback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    setup = (
        f"jax.distributed.initialize({address!r}, 2, int(sys.argv[2]), "
        f"coordinator_bind_address={address!r}, cluster_detection_method='deactivate')"
    )
    for result in elsewhere(tmp_path, setup, [["0"], ["1"]]):
        assert_allclose(result, work(), rtol=1e-7)


@pytest.mark.slow
def test_a_gpus_shapes_give_the_same_results(monkeypatch):
    def more():
        fit = oj.fit("y ~ a + t", sample(600))
        return np.append(work(), oj.bootstrap(fit, 300, 0, progress=False).params)

    expected = more()
    monkeypatch.setattr(resources, "are_cpus", lambda _: False)
    assert_allclose(more(), expected, rtol=1e-7)


def test_threads_and_memory_do_not_change_the_results():
    with oj.using(threads=1, memory=1e5):
        frugal = work()
    assert_allclose(frugal, work(), rtol=1e-7)


@pytest.mark.parametrize(("model", "firth"), [(TREND, False), (PAIR, False), ("y ~ a", True)])
@pytest.mark.slow_after(1)
def test_the_kernel_lowers_for_cuda(model, firth, x64, monkeypatch):
    likelihood = oj.fit(model, sample()).likelihood
    monkeypatch.setattr(resources, "are_cpus", lambda _: False)
    chosen = routing.plan_for(likelihood, 500, 4096)
    padded, x = chosen.padding.likelihood, np.zeros((chosen.padding.likelihood.columns, 1024))
    rows = Rows(x, np.zeros((len(padded.levels), 1024), np.int32), x[0])
    template = problem_template(padded.size, padded.band, padded.levels)
    problems = np.zeros((chosen.capacity, packed_length(template)))
    maximise = jax.jit(partial(kernel.maximise, chosen.config._replace(firth=firth)))
    lowered = maximise.trace(
        padded, rows, problems, np.zeros((chosen.capacity + 1, 4), np.int32)
    ).lower(lowering_platforms=("cuda",))
    assert chosen.config.width > 16
    assert "stablehlo.while" in lowered.as_text()
    assert "lapack" not in lowered.as_text()


@pytest.mark.slow
def test_float32_products_ask_for_full_precision():
    family = core.GlobalOddsFamily(
        core.CumulativeFamily(3, trend=[0], scale=[1]), core.CumulativeFamily(3, nominal=[1])
    )
    x, y = np.zeros((50, 2), np.float32), np.zeros((50, 2), np.int32)

    def slope(x):
        fit = core.estimate(family, x, y)
        return fit.params[-1] + fit.se[-1]

    lowered = jax.jit(jax.grad(slope)).trace(x).lower(lowering_platforms=("cuda",))
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert len(products) > 20
    assert [line for line in products if "HIGHEST" not in line] == []


@pytest.mark.slow
def test_running_out_of_memory_halves_the_calls(monkeypatch):
    fit, widths, call = oj.fit("y ~ a", sample(60)), [], Resident.call
    expected = oj.bootstrap(fit, 100, 0).params

    def short_of_memory(self, *arguments):
        widths.append(self.plan.config.width)
        if widths[-1] > 2:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return call(self, *arguments)

    monkeypatch.setattr(resources, "are_cpus", lambda _: False)
    monkeypatch.setattr(Resident, "call", short_of_memory)
    assert_allclose(oj.bootstrap(fit, 100, 0).params, expected, atol=1e-8)
    assert widths[0] > 2 >= widths[-1]


needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def refits(model, work):
    data, rng = sample(3000).assign(site=lambda d: d.index // 30), np.random.default_rng(0)
    fit, part = oj.fit(model, data), "y" if model is PAIR else None
    if work == "fit":
        return np.concatenate([fit.params, fit.se, np.ravel(fit.predict(data[:5]))])
    if work == "groups":
        fits = quietly(oj.fit_many, model, data, by="site")
        return np.column_stack([fits.loglik, fits.status == "converged"])
    if work in ("score", "wald"):
        return oj.scan(fit, rng.normal(size=(3000, 70)), work, part=part)["statistic"]
    if work == "permutations":
        return oj.permutation_test(fit, "t", 70, 0).null
    return quietly(oj.bootstrap, fit, 70, 0, parametric=work == "parametric").se


@needs_gpu
@pytest.mark.parametrize(
    "work", ["fit", "groups", "score", "wald", "permutations", "bootstrap", "parametric"]
)
@pytest.mark.parametrize("model", ["y ~ a + t", TREND, PAIR, "a ~ b + t"])
def test_a_gpu_repeats_itself_and_gives_the_cpus_results(model, work):
    with oj.using(jax.devices("gpu")):
        on_gpu = refits(model, work)
        assert_array_equal(refits(model, work), on_gpu)
    with oj.using(jax.devices("cpu")):
        assert_allclose(on_gpu, refits(model, work), rtol=1e-5, atol=1e-7)


@needs_gpu
def test_a_gpu_draws_the_cpus_trials():
    def study():
        scenario = oj.Scenario.groups([0.7, 0.2, 0.08, 0.02], 1.5, n=60)
        result = quietly(oj.study, scenario, 3000, 0, lr=True)
        return result.summary().join(result.summary("odds_ratios"), how="outer", rsuffix="*")

    with oj.using(jax.devices("gpu")):
        on_gpu = study()
    with oj.using(jax.devices("cpu")):
        assert_allclose(on_gpu, study(), rtol=1e-5, atol=1e-7)


@needs_gpu
def test_a_gpu_fits_float32_as_closely_as_a_cpu():
    data = sample(5000)
    x, y = data[["a", "b", "t"]].to_numpy(np.float32), data["y"].to_numpy()
    fit, exact = core.estimate(core.CumulativeFamily(4), x, y), oj.fit("y ~ a + b + t", data)
    assert_allclose(fit.params, exact.params, atol=2e-5)
    assert_allclose(fit.se, exact.se, rtol=2e-5)
