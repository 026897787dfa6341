"""What jobs ask of an accelerator. With a GPU, its tests and times; without, counts for an H100."""

import argparse
import os
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from statistics import median

import jax
import numpy as np

import ordjax as oj
from benchmarks import data, h100, recording
from benchmarks.tables import seconds
from benchmarks.workloads import TRIAL, global_odds, proportional, trend, workloads

MOST_WASTE, MOST_TRIPS = 1.3, 100
HEADLINES = ("large", "trend", "global", "binary", "many", "trends", "pairs", "uneven", "failing")
TWO_JOBS = ("permutations", "Firth")
"""The first also fits the null model, and the second the likelihood without its adjustment."""
QUIET = {"progress": False}


@cache
def fitted(rows, columns, model=proportional, **keywords):
    frame = data.frame(rows, columns, **keywords)
    return oj.fit(model(frame), frame)


def bootstrap(count, model=proportional, pair=False, **keywords):
    fit = fitted(2000, 10, model) if not pair else fitted(2000, 3, model, levels=3, pair=True)
    return lambda: oj.bootstrap(fit, count, 0, **keywords, **QUIET)


def permutations(count):
    return partial(oj.permutation_test, fitted(2000, 10), "x0", count, 0, **QUIET)


def trials(count):
    return partial(oj.study, TRIAL(), count, 0, **QUIET)


def power(count):
    return partial(oj.power, TRIAL(), replicates=count, seed=0)


def scan(test, rows, count):
    bits = np.random.default_rng(0).bit_generator.random_raw(rows * count // 8).view(np.int8)
    np.bitwise_and(bits, 1, out=bits)
    return partial(oj.scan, fitted(rows, 5), bits.reshape(rows, count), test, **QUIET)


def headline(name):
    workload = workloads()[name]
    return workload.ordjax(workload.data())


def variant(rows=50_000, levels=5, penalty=None, **keywords):
    frame = data.frame(rows, 5, levels)
    return partial(oj.fit, oj.Cumulative(proportional(frame), **keywords), frame, penalty=penalty)


def resident_jobs(count):
    """Jobs that live on the device, as functions that prepare the call."""
    return {
        f"{count:,} bootstrap refits of 2,000 x 10": partial(bootstrap, count),
        f"{count // 2:,} parametric ones": partial(bootstrap, count // 2, parametric=True),
        f"{count // 2:,} permutations": partial(permutations, count // 2),
        f"Wald scan, {count // 2:,} candidates, 5,000 x 5": partial(scan, "wald", 5000, count // 2),
        f"{count * 50:,} two-arm trials": partial(trials, count * 50),
        f"Power from {count * 50:,} trials": partial(power, count * 50),
    }


def other_jobs():
    titles = {name: workload.title for name, workload in workloads().items()}
    return {titles[name]: partial(headline, name) for name in HEADLINES} | {
        "Score scan, 20,000 candidates, 5,000 x 5": partial(scan, "score", 5000, 20_000),
        "1,000 trend odds refits": partial(bootstrap, 1000, partial(trend, which="x0")),
        "1,000 global odds refits": partial(bootstrap, 1000, global_odds, pair=True),
        "Probit with nominal terms, 50,000 x 5": partial(variant, link="probit", nominal="x0"),
        "Cloglog with a scale term, 50,000 x 5": partial(variant, link="cloglog", scale="x0"),
        "Firth, 50,000 x 5": partial(variant, penalty=oj.Firth()),
        "2,000 levels, 50,000 x 5": partial(variant, levels=2000),
    }


GOALS = {
    "100,000 bootstrap refits of 2,000 x 10": (partial(bootstrap, 100_000), 1),
    "10,000,000 two-arm trials": (partial(trials, 10_000_000), 1),
    "Wald scan, 100,000 candidates, 50,000 x 5": (partial(scan, "wald", 50_000, 100_000), 20),
}


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def megabytes(count):
    return f"{count / 1e6:,.1f}"


def count_for_an_h100(wanted):
    """Print the counts, and return the bounds that they break."""
    _, card, *others = jax.devices()
    row("Work", "Programs", "Launches per step", "Bytes per row", "Trips", "Rows per real row",
        "With 2 cards", "Scratch MB", "MB sent", "MB back", "Host's share")  # fmt: skip
    row(*["---"] * 11)
    resident, broken = resident_jobs(10_000), []
    for title, prepare in (resident | other_jobs()).items():
        if not wanted(title):
            continue
        call = prepare()
        share = recording.host_share(call) if title in resident else None
        with recording.as_on_an_accelerator(h100.MEMORY, [card]) as record:
            call()
        with recording.as_on_an_accelerator(h100.MEMORY, [card, *others]) as shared_out:
            call()
        counts = [h100.counts(h100.compiled(*program)) for program in record.programs.values()]
        launches, trips, scratch, written = np.max([*counts, (0, record.blocks, 0, 0)], axis=0)
        wastes = [each.evaluated_rows / max(each.real_rows, 1) for each in (record, shared_out)]
        row(title, len(counts), launches, written // max(record.step_rows, 1), trips,
            *(f"{waste:.2f}" for waste in wastes),
            *map(megabytes, (scratch, record.sent, record.returned)),
            "" if share is None else f"{share:.1%}")  # fmt: skip
        bounds = {
            "programs": len(counts) <= 1 + any(word in title for word in TWO_JOBS),
            "trips": trips <= MOST_TRIPS,
            "rows per real row": max(wastes) <= MOST_WASTE,
        }
        broken += [f"{title}: too many {name}" for name, holds in bounds.items() if not holds]
    return broken


def timed(call, devices, budget=2.0):
    """The median of some warm calls."""
    times = []
    with oj.using(devices):
        while not times or (len(times) < 9 and sum(times) < budget):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return median(times)


def time_on_the_gpu(wanted):
    gpu, cpu = jax.devices("gpu")[:1], jax.devices("cpu")[:1]
    jobs = {title: prepare for title, (prepare, _) in GOALS.items()}
    jobs |= resident_jobs(10_000) | other_jobs()
    calls = {title: prepare() for title, prepare in jobs.items() if wanted(title)}
    with ThreadPoolExecutor(8) as pool:  # Compile side by side.
        list(pool.map(lambda call: timed(call, gpu, 0), calls.values()))
        small = [call for title, call in calls.items() if title not in GOALS]
        list(pool.map(lambda call: timed(call, cpu, 0), small))
    print(f"JAX {jax.__version__}, {gpu[0].device_kind}, {os.cpu_count()} CPU cores\n")
    row("Work", "GPU", "CPU", "Ratio", "Goal")
    row(*["---"] * 5)
    for title, call in calls.items():
        on_gpu, on_cpu = timed(call, gpu), timed(call, cpu, 1)
        goal = seconds(GOALS[title][1]) if title in GOALS else ""
        row(title, seconds(on_gpu), seconds(on_cpu), f"{on_cpu / on_gpu:.2g}x", goal)
        if title.startswith("1,000,000 x 20"):
            with oj.using(gpu):
                search = median(recording.searching_seconds(call) for _ in range(5))
            row("The same, once the data are there", seconds(search), "", "", seconds(0.03))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the work whose title has one of these")
    words = parser.parse_args().words
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The tests need the card too.
    jax.config.update("jax_num_cpu_devices", 3)
    warnings.simplefilter("ignore", oj.OrdjaxWarning)

    def wanted(title):
        return not words or any(word in title for word in words)

    if jax.default_backend() != "gpu":
        sys.exit("\n".join(count_for_an_h100(wanted)) or 0)
    tests = [sys.executable, "-m", "pytest", "-n", "8", "-k", "a_gpu", "tests/backend"]
    failed = not words and subprocess.run(tests).returncode
    time_on_the_gpu(wanted)
    sys.exit(failed)


if __name__ == "__main__":
    main()
