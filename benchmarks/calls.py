"""Fits of many shapes and every call on a fit, each beside R's fastest counterpart.

`python -m benchmarks.calls [WORD...]` prints a table of those whose title has one of the words.
All run in one process, so a first call finds compiled whatever the earlier ones needed.
"""

import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl

import ordjax as oj
from benchmarks.data import frame, matrix
from benchmarks.tables import seconds


class Case(NamedTuple):
    title: str
    data: Callable
    prepare: Callable
    """From the data to the call to time."""
    r: tuple[str, ...] = ()
    """Calls on the frame `d` and its formula `f`."""
    r_setup: str = "NULL"


def terms(data):
    return " + ".join(name for name in data.columns if name not in ("y", "z", "id"))


def with_factor(rows, levels):
    labels = np.random.default_rng(1).integers(levels, size=rows)
    return frame(rows, 3).assign(g=pd.Categorical(labels))


def repeated(rows):
    data = frame(rows, 4)
    return (data.drop(columns="y") > 0).astype(float).assign(y=data["y"])


def separated(rows):
    return frame(rows, 3).assign(x3=lambda d: ((d["y"] == 4) & (d.index % 3 == 0)).astype(float))


def fit_call(data, convert=lambda data: data, pair=None, **keywords):
    formula, penalty = f"y ~ {terms(data)}", keywords.pop("penalty", None)
    model, data = oj.Cumulative(formula, **keywords), convert(data)
    if pair is not None:
        model = oj.GlobalOdds(model, formula.replace("y", "z"), pair)
    return lambda: oj.fit(model, data, penalty=penalty).se


def fits():
    fastest = ("clm(f, data = d)", "orm(f, data = d, compstats = FALSE)")
    fastest += ("lrm(f, data = d, compstats = FALSE)",)
    shapes = [(50, 1, 3), (300, 5, 4), (2000, 10, 2), (2000, 10, 50), (30_000, 8, 7)]
    shapes += [(3000, 100, 5), (10_000, 500, 5), (200_000, 5, 25), (5_000_000, 5, 5)]
    for rows, columns, levels in shapes:
        peers = fastest[0 if rows * columns <= 300_000 else 1 if rows < 10**6 else 2 :]
        title = f"Fit {rows:,} x {columns}, {levels} levels"
        yield Case(title, partial(frame, rows, columns, levels), fit_call, peers)
    yield Case("Fit 30,000, a factor of 300", partial(with_factor, 30_000, 300), fit_call, fastest)
    yield Case("Fit 1,000,000 of 80 patterns", partial(repeated, 10**6), fit_call, fastest[1:])
    yield Case("Fit 500 x 4, separated", partial(separated, 500), fit_call, fastest)
    for rows in (300, 10_000):
        data, size = partial(frame, rows, 5, pair=False), f"Fit {rows:,} x 5"
        yield Case(f"{size} from polars", data, partial(fit_call, convert=pl.from_pandas), fastest)
        arrays = partial(fit_call, convert=lambda d: {name: d[name].to_numpy() for name in d})
        yield Case(f"{size} from arrays", data, arrays, fastest)
        for link in ("probit", "cloglog", "loglog", "cauchit"):
            peer = f"clm(f, data = d, link = '{link}')"
            yield Case(f"{size}, {link}", data, partial(fit_call, link=link), (peer,))
        for role in ("nominal", "scale"):
            formula = "update(f, ~ . - x0)" if role == "nominal" else "f"
            peer = f"clm({formula}, {role} = ~x0, data = d)"
            yield Case(f"{size}, {role}", data, partial(fit_call, **{role: "x0"}), (peer,))
        yield Case(f"{size}, trend", data, partial(fit_call, trend="x0"))
        yield Case(f"{size}, Firth", data, partial(fit_call, penalty=oj.Firth()))
        peer = "vglm(update(f, cbind(y == 1, z) + 0 ~ .), binom2.or, d)"
        yield Case(
            f"{size}, 2 x 2", partial(frame, rows, 5, 2, True), partial(fit_call, pair="1"), (peer,)
        )
        free = partial(fit_call, pair=oj.Association(baseline="free"))
        yield Case(f"{size}, 4 x 4 free", partial(frame, rows, 5, 4, True), free)


CLM, ORM = "m <- clm(f, data = d)", "m <- orm(f, data = d, x = TRUE, y = TRUE)"
ON_A_FIT = {
    "summary": (lambda fit, d: str(fit.summary()), "capture.output(summary(m))", CLM),
    "tidy": (lambda fit, d: fit.tidy(),),
    "confint": (lambda fit, d: fit.confint(), "confint(m, type = 'Wald')", CLM),
    "confint, profile": (lambda fit, d: fit.confint(method="profile"), "confint(m)", CLM),
    "test_terms": (lambda fit, d: fit.test_terms(), "anova(m)", ORM),
    "test_terms, lr": (lambda fit, d: fit.test_terms("lr"), "drop1(m)", CLM),
    "test_terms, score": (lambda fit, d: fit.test_terms("score"),),
    "contrast": (lambda fit, d: fit.contrast("x0 - x1"),),
    "delta": (lambda fit, d: fit.delta(lambda p: jnp.exp(p["x0"])),),
    "odds_ratios": (lambda fit, d: fit.odds_ratios(),),
    "predict": (lambda fit, d: fit.predict(d), "predict(m, d, type = 'fitted.ind')", ORM),
    "probabilities": (
        lambda fit, d: fit.probabilities(d),
        "predict(m, d[names(d) != 'y'], interval = TRUE)",
        CLM,
    ),
    "exceedance": (lambda fit, d: fit.exceedance(d, 2),),
    "mean": (lambda fit, d: fit.mean(d), "Mean(m)(predict(m), X = m$x, conf.int = 0.95)", ORM),
    "quantiles": (lambda fit, d: fit.quantiles(d), "Quantile(m)(0.5, predict(m))", ORM),
    "marginal_effects": (lambda fit, d: fit.marginal_effects(),),
    "treatment_effect": (lambda fit, d: fit.treatment_effect("x0", 1, 0),),
    "null_test": (lambda fit, d: fit.null_test(),),
    "check_odds": (lambda fit, d: fit.check_odds(), "nominal_test(m)", CLM),
    "binary_fits": (lambda fit, d: fit.binary_fits(),),
    "brant_test": (lambda fit, d: fit.brant_test(),),
    "score_test": (lambda fit, d: fit.score_test(),),
    "goodness_of_fit": (lambda fit, d: fit.goodness_of_fit(),),
    "residuals": (lambda fit, d: fit.residuals(), "residuals(m, 'li.shepherd')", ORM),
    "influence": (lambda fit, d: fit.influence(),),
    "leave_one_out": (lambda fit, d: fit.leave_one_out(),),
    "fit with cluster=": (
        lambda fit, d: oj.fit(fit.model, d, cluster="id"),
        "robcov(lrm(f, data = d, x = TRUE, y = TRUE, compstats = FALSE), d$id)",
    ),
    "cross_validate": (lambda fit, d: oj.cross_validate(fit, seed=0),),
    "penalty_path": (lambda fit, d: oj.penalty_path(fit),),
}


def calls_on_a_fit():
    def clustered(rows):
        return frame(rows, 10).assign(id=np.arange(rows) // 10)

    def prepare(call, data):
        return partial(call, oj.fit(f"y ~ {terms(data)}", data), data)

    for rows in (2000, 30_000):
        for name, (call, *r) in ON_A_FIT.items():
            title = f"{name}, {rows:,} x 10"
            yield Case(
                title, partial(clustered, rows), partial(prepare, call), tuple(r[:1]), *r[1:]
            )


def other_calls():
    def on(model, call):
        return lambda data: partial(call, oj.fit(model, data), data)

    def estimate(data):
        arrays = jnp.array(matrix(data)), jnp.array(data["y"].to_numpy())
        return lambda: oj.core.estimate(
            oj.core.CumulativeFamily(5), *arrays
        ).cov.block_until_ready()

    def drawn(model, plot, *arguments):
        def call(fit, _):
            figure = plot(fit, *arguments).figure
            figure.draw_without_rendering()
            plt.close(figure)

        return on(model, call)

    one, two = "y ~ x0 + x1 + x2", oj.GlobalOdds("y ~ x0 + x1", "z ~ x0 + x1", "x2")
    trial = oj.Scenario.groups([0.3, 0.26, 0.24, 0.2], 1.5, n=150)
    calls = {
        "compare": on(one, lambda fit, d: oj.compare(oj.fit("y ~ x0", d), fit)),
        "side_by_side": on(one, lambda fit, d: str(oj.side_by_side(fit, fit))),
        "observed_odds": on(one, lambda fit, d: oj.observed_odds(d, "y", "z")),
        "jackknife": on(one, lambda fit, d: oj.jackknife(fit, progress=False)),
        "bootstrap, 1,000": on(one, lambda fit, d: oj.bootstrap(fit, 1000, 0, progress=False)),
        "permutation_test, 1,000": on(
            one, lambda fit, d: oj.permutation_test(fit, "x0", 1000, 0, progress=False)
        ),
        "predict, two outcomes": on(two, lambda fit, d: fit.predict()),
        "global_odds_ratios": on(two, lambda fit, d: fit.global_odds_ratios()),
        "check_association": on(two, lambda fit, d: fit.check_association()),
        "core.estimate, float32": estimate,
        "plot.odds_by_cut": drawn(one, oj.plot.odds_by_cut, "x0"),
        "plot.probabilities": drawn(one, oj.plot.probabilities, "x0"),
        "plot.forest": drawn(one, oj.plot.forest),
        "plot.profile": drawn(one, oj.plot.profile, "x0"),
        "plot.joint": drawn(two, oj.plot.joint),
    }
    for name, prepare in calls.items():
        yield Case(f"{name}, 500 x 3", partial(frame, 500, 3, pair=True), prepare)
    yield Case("power", dict, lambda _: partial(oj.power, trial))
    yield Case("sample_size", dict, lambda _: partial(oj.sample_size, trial))


def in_r(case, data):
    """The fastest call's seconds and name, or None if R did not finish."""
    with tempfile.TemporaryDirectory() as folder:
        for name in data:
            data[name].to_numpy(float).tofile(Path(folder, name))
        command = ["Rscript", Path(__file__).with_suffix(".R"), folder, case.r_setup, *case.r]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
        except subprocess.SubprocessError:
            return None
    names = (call.partition("(")[0] for call in case.r)
    return min(zip(map(float, done.stdout.split()), names, strict=True))


def main(words):
    warnings.simplefilter("ignore", oj.OrdjaxWarning)
    print("| Call | Warm | First | Fastest R (its time / ours) |\n|---|---|---|---|")
    for case in (*fits(), *calls_on_a_fit(), *other_calls()):
        if words and not any(word in case.title for word in words):
            continue
        call, times = case.prepare(data := case.data()), []
        while len(times) < 2 or (len(times) < 30 and sum(times[1:]) < 1):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        warm, peer = median(times[1:]), ""
        if case.r and shutil.which("Rscript"):
            found = in_r(case, data)
            peer = "failed, or stopped after 60 s"
            if found:
                peer = f"{found[1]} {seconds(found[0])} ({found[0] / warm:.3g}x)"
        print(f"| {case.title} | {seconds(warm)} | {seconds(times[0])} | {peer} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
