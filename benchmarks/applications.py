"""Scans, batches with robust errors and studies, each beside a loop of R's fastest fit.

`python -m benchmarks.applications [WORD...] [--scale 0.01]` prints a table of the cases whose title
has one of the words. The bounds hold at the full scale, where fixed costs do not count. R fits a
sample of the same data sets, and its loop is credited with every core. It gets no sandwich and no
test, so its time is a lower bound.
"""

import argparse
import shutil
import sys
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

import ordjax as oj
from benchmarks.__main__ import in_r
from benchmarks.data import frame, groups, terms
from benchmarks.measure import resident
from benchmarks.tables import seconds

PEERS = ["orm.fit", "lrm.fit", "clm.fit"]
IN_R = 40
"""The fits that R is timed on."""


class Case(NamedTuple):
    title: str
    prepare: Callable
    """Gives the call to time."""
    fits: int
    """That a loop would need."""
    loop: Callable
    """Gives R's frame, its task in `peers.R` and a column for each fit."""
    bound: tuple[str, float] | None = None
    """Another case, and how many times its time this one may take."""


class Lazy:
    """Int8 candidates that are made as they are read, as the columns of a pool with rolled rows."""

    dtype = np.dtype(np.int8)

    def __init__(self, rows, count):
        self.shape, rng = (rows, count), np.random.default_rng(0)
        shares = np.geomspace(0.0005, 0.5, 200)
        self.pool = np.array([rng.binomial(2, share, rows) for share in shares], np.int8)
        self.pool = np.hstack([self.pool, self.pool])

    def __getitem__(self, key):
        numbers, rows = range(self.shape[1])[key[1]], self.shape[0]
        starts = (number // 200 * 7919 % rows for number in numbers)
        pairs = zip(numbers, starts, strict=True)
        return np.array([self.pool[number % 200, at : at + rows] for number, at in pairs]).T


def formula(data):
    return f"y ~ {terms(data)}"


def with_design(data, rows):
    """Clusters of ten rows, five strata and unequal weights, in each run of that many rows."""
    row = np.arange(len(data))
    return data.assign(site=row // 10, stratum=row // (rows // 5), w=1 + row % 3 / 2)


def scans(scale):
    rows = 10_000
    data = with_design(frame(rows, 5), rows).assign(x0=lambda d: (d["x0"] > 0) * 1.0)

    @cache
    def variants(share, count):
        rng = np.random.default_rng(1)
        return np.array([rng.binomial(2, share, rows) for _ in range(count)], np.int8).T

    def case(title, test, share=0.3, *, errors=None, outcomes=1, store=np.asarray, **options):
        count = max(int((20_000 if test == "score" else 2000) * scale), IN_R)
        bound = options.pop("bound", None)

        def prepare():
            others = [data.assign(y=np.roll(data["y"], i)) for i in range(outcomes)]
            fits = [oj.fit(formula(data), each, **errors or {}) for each in others]
            source = store(variants(share, count))
            fit = fits if outcomes > 1 else fits[0]
            return partial(oj.scan, fit, source, test, progress=False, **options)

        def loop():  # R stops at a constant column.
            some = variants(share, count)[:, : 4 * IN_R]
            return data, "columns", some[:, some.any(0)][:, :IN_R]

        return Case(f"Scan, {test}, {title}", prepare, count * outcomes, loop, bound)

    for test in ("score", "wald", "lr"):
        yield (common := case("common", test))
        for title, share in [("100 carriers", 0.005), ("3 carriers", 1.5 / rows)]:
            yield case(title, test, share, bound=(common.title, 3))
    for test in ("score", "wald"):
        yield case("interaction", test, interaction="x0")
        yield case("clustered", test, errors={"cluster": "site"})
    yield case("penalised null", "score", errors={"penalty": oj.Firth()})
    yield case("4 outcomes", "score", outcomes=4)
    yield case("sparse matrix", "score", 0.005, store=scipy.sparse.csc_array)


ERRORS = {
    "robust": {"robust": True},
    "clustered": {"cluster": "site"},
    "survey": {"survey": oj.Survey("w", strata="stratum", cluster="site")},
}


def batches(scale):
    rows, count = 300, max(int(4000 * scale), IN_R)
    data = cache(lambda: with_design(groups(count, rows, 5), rows))

    def loop():
        return data()[: IN_R * rows], "rows", np.arange(IN_R * rows).reshape(IN_R, rows).T + 1

    def many(**errors):
        return lambda: oj.fit_many(formula(data()), data(), "group", progress=False, **errors).se

    def draw(rng):
        return with_design(frame(rows, 5, seed=rng), rows)

    @cache
    def scenario():
        fit = oj.fit(formula(data()), data()[:rows])
        return oj.Scenario(fit.model, fit.params, data()[:rows])

    def study(source=scenario, **options):
        options |= {"models": formula(data()), "progress": False}
        return partial(lambda given: oj.study(given, count, 0, **options).summary(), source())

    for name, prepare in [
        ("fit_many", many),
        ("Study of a scenario", study),
        ("Study of a user's frames", partial(study, lambda: draw)),
    ]:
        yield (plain := Case(f"{name}, plain", prepare, count, loop))
        for kind, errors in ERRORS.items():
            yield Case(f"{name}, {kind}", partial(prepare, **errors), count, loop, (plain.title, 2))
    yield Case("Study, 3 looks", partial(study, looks=[100, 200, 300]), 2 * count, loop)

    def power():
        pilot = oj.fit(formula(data()), data()[:rows].assign(x0=np.arange(rows) % 2))
        planned = oj.Scenario.from_fit(pilot, randomize="x0", params={"x0": 0})
        test = {"term": "x0", "margin": 0.7, "alternative": "greater", "alpha": 0.025}
        return partial(oj.power, planned, replicates=count, seed=0, **test)

    yield Case("Power with a margin, from a pilot", power, 2 * count, loop)


def r_seconds(loop, rscript):
    """The fastest peer, and its time for one fit."""
    data, task, columns = loop()
    workload = SimpleNamespace(data=lambda: data, r_loop=lambda _: (task, columns), r=PEERS)
    ((peer, result),) = in_r(workload, rscript).items()
    return peer, np.nan if isinstance(result, str) else result["warm"] / columns.shape[1]


def beside_r(loop, fits, own, rscript):
    if not rscript:
        return ""
    peer, each = r_seconds(loop, rscript)
    return f"{peer} {seconds(each * fits)} ({each * fits / own:.3g}x)"


def timed(call):
    """The first call's seconds, and the least of two more."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times[0], min(times[1:])


def biobank(scale, rscript):
    """It runs first, so that the process's peak memory is its own."""
    rows, count = max(int(100_000 * scale**0.5), 2000), max(int(200_000 * scale**0.5), 2000)
    data, source = frame(rows, 10), Lazy(rows, count)
    fit, start, marks = oj.fit(formula(data), data), time.perf_counter(), [(0, 0.0)]
    tables = []
    for table in oj.scan(fit, source, chunked=True, progress=False):
        tables.append(table)
        marks.append((marks[-1][0] + len(table), time.perf_counter() - start))
    assert len(pd.concat(tables)) == count
    own = time.perf_counter() - start
    quarters = np.diff(np.interp(np.linspace(0, count, 5), *np.transpose(marks)))
    rates = ", ".join(f"{count / 4 / each:,.0f}" for each in quarters)
    peak = resident("VmHWM") / 1e9 if Path("/proc/self/status").exists() else np.nan
    peer = beside_r(lambda: (data, "columns", source[:, 190:195]), count, own, rscript)
    verdict = f"peak {peak:.2f} GB of 2: {'met' if peak <= 2 else 'MISSED'}"
    title = f"Scan, score, {rows:,} x {count:,} int8, read lazily"
    return [title, seconds(own), "", peer, f"{verdict}; a second, by quarter: {rates}"]


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help='"lazily" chooses the largest scan')
    parser.add_argument("--scale", type=float, default=1.0)
    options, rscript = parser.parse_args(arguments), shutil.which("Rscript")
    warnings.simplefilter("ignore", oj.OrdjaxWarning)

    def wanted(title):
        return not options.words or any(word in title for word in options.words)

    def show(cells):
        print(f"| {' | '.join(cells)} |", flush=True)

    show(["Case", "ordjax", "First call", "Loop in R", "Bound"])
    show(["---"] * 5)
    if wanted("lazily"):
        show(biobank(options.scale, rscript))
    cases = {case.title: case for case in (*scans(options.scale), *batches(options.scale))}
    times = cache(lambda title: timed(cases[title].prepare()))
    for case in (cases[title] for title in cases if wanted(title)):
        (first, own), verdict = times(case.title), ""
        if case.bound:
            other, most = case.bound
            ratio = own / times(other)[1]
            kind = other.split(", ")[-1]
            verdict = f"{ratio:.2g}x {kind}, of {most}: {'met' if ratio <= most else 'MISSED'}"
        title, peer = f"{case.title} ({case.fits:,})", beside_r(case.loop, case.fits, own, rscript)
        show([title, seconds(own), seconds(first), peer, verdict])


if __name__ == "__main__":
    main(sys.argv[1:])
