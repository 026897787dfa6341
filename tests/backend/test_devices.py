"""Compilations, threads, several devices, several processes, and GPUs."""

import os
import socket
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax.backend import kernel, plan
from ordjax.backend.packing import packed_length, problem_template
from ordjax.backend.plan import Route
from ordjax.core.rows import Rows, SharedX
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
        monkeypatch.setattr(plan, "_ROUTES", {route: lambda job: True})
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
    monkeypatch.setattr(plan, "are_cpus", lambda _: False)
    assert_allclose(more(), expected, rtol=1e-7)


def test_threads_and_memory_do_not_change_the_results():
    with oj.using(threads=1, memory=1e5):
        frugal = work()
    assert_allclose(frugal, work(), rtol=1e-7)


@pytest.mark.parametrize(
    ("model", "varying", "firth"),
    [
        ("y ~ a", None, False),
        (TREND, (0,), False),
        (PAIR, None, False),
        (PAIR, (), False),
        ("a ~ b", None, False),
        ("y ~ a", None, True),
    ],
)
def test_every_kernel_lowers_for_cuda(model, varying, firth, x64, monkeypatch):
    likelihood = oj.fit(model, sample()).likelihood
    monkeypatch.setattr(plan, "are_cpus", lambda _: False)
    chosen = plan.plan_for(likelihood, 500, 4096, varying)
    padded, x = chosen.padding.likelihood, np.zeros((chosen.padding.likelihood.columns, 1024))
    rows = Rows(
        x if varying is None else SharedX(x, dict.fromkeys(varying, x[:1])),
        np.zeros((len(padded.levels), 1024), np.int32),
        x[0],
    )
    template = problem_template(padded.size, padded.band, padded.levels)
    problems = np.zeros((chosen.lanes, packed_length(template)))
    maximise = jax.jit(partial(kernel.maximise, chosen.config._replace(firth=firth)))
    lowered = maximise.trace(
        padded, rows, problems, np.zeros((chosen.lanes + 1, 4), np.int32)
    ).lower(lowering_platforms=("cuda",))
    assert chosen.config.width >= 256
    assert "stablehlo.while" in lowered.as_text()
    assert "lapack" not in lowered.as_text()


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
@pytest.mark.parametrize("model", ["y ~ a + t", TREND, PAIR, "a ~ b + t"])
def test_a_gpu_gives_the_cpus_results(model):
    def results():
        data, rng = sample(3000).assign(site=lambda d: d.index // 300), np.random.default_rng(0)
        fit, part = oj.fit(model, data), "y" if model is PAIR else None
        scans = [
            oj.scan(fit, rng.normal(size=(3000, 70)), test, part=part)["statistic"]
            for test in ("score", "wald")
        ]
        many = [
            quietly(oj.fit_many, model, data, by="site").se,
            quietly(oj.bootstrap, fit, 70, 0).params,
        ]
        return np.concatenate(
            [np.ravel(a) for a in (fit.params, fit.se, fit.predict(data[:5]), *scans, *many)]
        )

    with oj.using(jax.devices("gpu")):
        on_gpu = results()
    with oj.using(jax.devices("cpu")):
        assert_allclose(on_gpu, results(), rtol=1e-5, atol=1e-7)
