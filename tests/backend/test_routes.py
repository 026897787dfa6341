"""Which route a job takes, and that the answer does not depend on it."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax import core
from ordjax.backend import resources
from ordjax.backend.backends import evaluate_at, prepare
from ordjax.backend.batch import Batch
from ordjax.backend.plan import Route, row_order
from ordjax.backend.problem import Problem
from ordjax.backend.routing import plan_for
from ordjax.backend.rowwise import RowJets
from ordjax.backend.sharded import ShardedBackend
from ordjax.core.effects import Entry
from ordjax.core.likelihood import level_map
from ordjax.core.newton import Criterion

C = core.CumulativeFamily
MODELS = {
    "proportional": C(4).bind(5)[0],
    "wide": C(4).bind(50)[0],
    "trend": C(4, trend=[0]).bind(5)[0],
    "scale": C(4, scale=[0]).bind(5)[0],
    "band": C(200).bind(5)[0],
    "long band": C(50_000).bind(5)[0],
    "mixed": C(4, columns=[0]).bind(3, [Entry(0, 1, 2, 0, 0, True)])[0],
    "pair": core.GlobalOddsFamily(C(3), C(3)).bind(5)[0],
}
REFITS, ONE_OFF = {"varying": ()}, {"one_off": True}
JOBS = [
    ("proportional", 2000, 1, {}, Route.PADDED),
    ("proportional", 2000, 200, REFITS, Route.PADDED),
    ("scale", 2000, 1, {}, Route.PADDED),
    ("band", 2000, 1, {}, Route.PADDED),
    ("trend", 2000, 16, ONE_OFF, Route.PADDED),
    ("wide", 2000, 1, {}, Route.NUMPY),
    ("trend", 15_000, 1, {}, Route.NUMPY),
    ("pair", 1500, 200, REFITS, Route.NUMPY),
    ("trend", 500_000, 1, ONE_OFF, Route.NUMPY),
    ("trend", 15_001, 1, {}, Route.IN_TURN),
    ("proportional", 1000, 2000, {}, Route.IN_TURN),
    ("proportional", 500, 2000, {}, Route.IN_STEP),
    ("wide", 100, 2000, {}, Route.IN_TURN),
    ("scale", 2000, 2000, REFITS, Route.IN_TURN),
    ("proportional", 20_000, 63, REFITS, Route.IN_TURN),
    ("long band", 200_000, 1, {}, Route.IN_TURN),
    ("proportional", 320, 256, {}, Route.IN_STEP),
    ("pair", 50, 10_000, {}, Route.IN_STEP),
    ("proportional", 2000, 2000, REFITS, Route.RESIDENT),
    ("trend", 100, 256, {"varying": (1,)}, Route.RESIDENT),
    ("mixed", 100, 1000, REFITS, Route.MARGINAL),
    ("proportional", 16_000, 1, {}, Route.SHARDED),
    ("pair", 1_000_000, 3, {}, Route.SHARDED),
    ("trend", 2_000_000, 1, ONE_OFF, Route.SHARDED),
]


@pytest.fixture(autouse=True)
def two_threads_of_a_cpu():
    with oj.using(jax.devices("cpu")[:1], threads=2):
        yield


@pytest.mark.parametrize(("model", "size", "count", "options", "route"), JOBS)
def test_each_job_takes_its_route(model, size, count, options, route, monkeypatch):
    assert plan_for(MODELS[model], size, count, **options).route is route
    monkeypatch.setattr(resources, "are_cpus", lambda _: False)
    resides = "varying" in options and count >= 64 and model != "scale"
    expected = Route.RESIDENT if resides else Route.ACCELERATOR
    expected = route if model == "mixed" else expected
    assert plan_for(MODELS[model], size, count, **options).route is expected


def test_the_jobs_cover_every_route():
    assert {route for *_, route in JOBS} | {Route.ACCELERATOR} == set(Route)


def test_one_thread_shards_only_what_the_kernel_cannot_hold():
    with oj.using(threads=1):
        routes = [plan_for(MODELS["trend"], size, 1).route for size in (50_000, 100_000)]
    assert routes == [Route.IN_TURN, Route.SHARDED]


def test_chunks_hold_whole_groups_and_shrink_with_the_memory():
    in_step = plan_for(MODELS["proportional"], 100, 5000)
    roomy = in_step.chunk_size(5000, 100)
    with oj.using(memory=1e7):
        frugal = in_step.chunk_size(5000, 100)
    assert 0 < frugal < roomy <= 2500
    assert frugal % in_step.config.width == roomy % in_step.config.width == 0
    assert in_step.chunk_size(0, 0) == 1


def test_only_rows_of_very_many_levels_are_sorted():
    y = np.random.default_rng(0).permutation(50_000)[None]
    assert (np.diff(y[0, row_order(MODELS["long band"], y)]) > 0).all()
    assert row_order(MODELS["band"], y % 200) is None


FAMILIES = {
    "one outcome": C(4, trend=[0, 1], scores=[[0, 1, 3], [1, 0, 1]], nominal=[2], offset=3),
    "two": core.GlobalOddsFamily(
        C(3, trend=[0]), C(2, columns=[1], scale=[2]), columns=[0], baseline="trend"
    ),
}


def evaluations(likelihood, points):
    """Problems without a penalty, on data that have every level."""
    (count, size), zeros = points.shape, np.zeros_like(points)
    penalty = np.zeros((count, size, size))
    criterion = Criterion(zeros == 0, zeros + 1, np.ones(count), penalty, zeros, zeros[:, 0])
    level_maps = tuple(level_map(np.ones((count, levels), bool)) for levels in likelihood.levels)
    return Problem(points, points, criterion, level_maps)


@pytest.mark.parametrize(
    ("columns", "size", "count"),
    [(3, 100, 2), (3, 100, 30), (50, 4000, 2)],
    ids=["stacked", "shared", "wide"],
)
def test_each_of_numpys_products_is_the_sum_over_the_rows(columns, size, count):
    likelihood, rng = C(4, trend=[0]).bind(columns)[0], np.random.default_rng(0)
    x, y = rng.normal(size=(likelihood.columns, size)), rng.integers(4, size=(1, size))
    weights, points = rng.random((count, size)), rng.normal(0, 0.02, (count, likelihood.size))
    points[:, :3] += [2, 0, -2]
    chosen = plan_for(likelihood, size, count, route=Route.NUMPY)
    backend = prepare(Batch.repeated(x, y, weights.ravel(), count), None, chosen)
    sums = evaluate_at(
        backend, np.arange(count), evaluations(likelihood, points), points
    ).derivatives
    rows = RowJets(likelihood, points[-1], x, likelihood.places(y))
    assert_allclose(sums.gradient[-1], rows.scores().dense @ weights[-1], atol=1e-9)
    hessian = rows.along(np.eye(likelihood.size)).dense @ weights[-1]
    assert_allclose(sums.information.dense_block[-1], -hessian, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "routes"),
    [("one outcome", list(Route)[2:]), ("two", [Route.NUMPY, Route.SHARDED, Route.ACCELERATOR])],
)
def test_every_backend_gives_the_derivatives_of_the_plain_loglik(name, routes, x64):
    family, rng, count, size = FAMILIES[name], np.random.default_rng(0), 3, 600
    likelihood, reads = family.bind(4)
    x, weights = rng.uniform(-1, 1, (size, 4)), rng.integers(3, size=(count, size)).astype(float)
    y = np.column_stack([rng.integers(-1, levels, size) for levels in likelihood.levels])
    weights *= (y >= 0).any(1)
    points = rng.normal(0, 0.02, (count, likelihood.size))
    for margin in likelihood.margins:
        points[:, margin.location.terms[0].params] = np.linspace(2, -2, margin.levels - 1)

    def loglik(params, weights):
        return core.loglik(family, params, x, y.squeeze(), weights)

    plain = jax.jit(jax.vmap(lambda *a: (*jax.value_and_grad(loglik)(*a), jax.hessian(loglik)(*a))))
    value, gradient, hessian = plain(points, weights)

    codes = np.where(y < 0, likelihood.levels, y).T.astype(np.int32)
    batch = Batch.repeated(x.T[reads], codes, weights.ravel(), count)
    problems, slacks = evaluations(likelihood, points), []
    for route in routes:
        chosen = plan_for(likelihood, size, count, (1,), route=route)
        if route is Route.SHARDED:
            chosen = chosen._replace(rows=250)
        backend = prepare(batch, None, chosen)
        assert isinstance(backend, ShardedBackend) == (route is Route.SHARDED)
        derivatives = evaluate_at(backend, np.arange(count), problems, points).derivatives
        assert_allclose(derivatives.loglik, value, rtol=1e-12, err_msg=route.name)
        assert_allclose(derivatives.gradient, gradient, atol=1e-9, err_msg=route.name)
        assert_allclose(
            derivatives.information.dense_block, -hessian, atol=1e-8, err_msg=route.name
        )
        slacks.append(backend.maximise(np.arange(count), problems, 1).slack)
    assert np.isfinite(slacks[0][:, 0]).all()
    assert_allclose(slacks, [slacks[0]] * len(slacks), atol=1e-12)

    rows = RowJets(likelihood, points[0], x.T[reads], likelihood.places(codes))
    assert_allclose(rows.scores().dense @ weights[0], gradient[0], atol=1e-9)
    assert_allclose(rows.along(np.eye(likelihood.size)).dense @ weights[0], hessian[0], atol=1e-8)
