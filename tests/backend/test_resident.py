"""Replicates that are drawn in compiled code are those that NumPy draws, and get the same fits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax.backend import routing
from ordjax.backend.plan import Route
from ordjax.backend.resident import Resident
from tests.support import PAIR, TREND, quietly, sample

DATA = sample(90).assign(site=lambda d: d.index // 6, region=lambda d: d.index // 30, w=500)
DATA.loc[:8, "z"] = np.nan
slow = pytest.mark.slow


def bootstrap(model, fitted=None, **keywords):
    fits = oj.bootstrap(oj.fit(model, DATA, **fitted or {}), range(7, 90), 0, **keywords)
    return np.column_stack([fits.params, fits.se, fits.loglik, fits.table[["nobs", "df"]]])


def scan(test, dtype):
    candidates = np.random.default_rng(0).integers(3, size=(90, 70)).astype(dtype)
    candidates[:, 1], candidates[:, 2], candidates[:, 3] = 2, DATA["t"], DATA["y"] == 3
    if dtype is float:
        candidates[::7, 4] = candidates[:, 5] = np.nan
    table = oj.scan(oj.fit("y ~ a + t", DATA), candidates, test)
    return np.column_stack([table[["statistic", "estimate", "missing"]], table["status"].str.len()])


def study(scenario, **keywords):
    result = oj.study(scenario, 80, 0, lr=True, **keywords)
    return np.hstack([np.ravel(result.summary()), np.ravel(result.counts)])


TWO_TABLES = [[0.6, 0.3, 0.1], [0.5, 0.4, 0.1]]
WORK = {
    "clusters in strata": lambda: bootstrap("y ~ a + t", cluster="site", strata="region"),
    "rows, constrained": lambda: bootstrap(TREND),
    "penalised": lambda: bootstrap("y ~ a + t", {"penalty": oj.Ridge(2)}),
    "counts": lambda: bootstrap("y ~ t", {"weights": "w"}, strata="region"),
    "aliased": lambda: bootstrap("y ~ a + I(2 * a) + t"),
    "outcomes": lambda: bootstrap(PAIR, parametric=True),
    "permutations": lambda: (
        oj.permutation_test(oj.fit("y ~ a + g", DATA), "g", 70, 0, strata="region").null
    ),
    "int8 scan": lambda: scan("wald", np.int8),
    "scan with gaps": lambda: scan("lr", float),
    "jackknife": lambda: oj.jackknife(oj.fit("y ~ a + t", DATA)).params,
    "sparse trials": lambda: study(oj.Scenario.groups([0.7, 0.2, 0.08, 0.02], 2, n=25)),
    "one margin": lambda: study(
        oj.Scenario.groups(TWO_TABLES, 2, global_odds_ratio=2, n=40), models="z ~ x"
    ),
    "fixed design": lambda: study(oj.fit("y ~ a + t", DATA)),
}
QUICK = ("clusters in strata", "int8 scan", "sparse trials")


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=slow) for n in WORK])
@pytest.mark.slow_after(1)
def test_resident_replicates_are_numpys(name, monkeypatch):
    expected, calls, call = quietly(WORK[name]), [], Resident.call
    monkeypatch.setitem(routing._ROUTES, Route.RESIDENT, lambda job: job.can_reside)
    monkeypatch.setattr(Resident, "call", lambda *a: calls.append(1) or call(*a))
    assert_allclose(quietly(WORK[name]), expected, rtol=2e-5, atol=1e-6)
    assert calls
