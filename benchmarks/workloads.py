"""What is timed, against what, and the least ratio that is wanted.

A timed call returns its log-likelihoods, so that the peers can be checked against them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import jax
import numpy as np

import ordjax as oj
from benchmarks import data, peers
from benchmarks.data import frame, groups, matrix, terms
from ordjax import core
from ordjax.refits import resampling
from ordjax.simulation.samplers import replicates_of

R_FITTERS = ("orm.fit", "lrm.fit", "clm.fit")


@dataclass(frozen=True)
class Workload:
    title: str
    data: Callable
    ordjax: Callable
    """From the data to the call to time."""
    r: tuple[str, ...] = ()
    r_loop: Callable | None = None
    """From the data to R's kind of loop, and a matrix with a column for each of its fits."""
    python: dict[str, Callable] = field(default_factory=dict)
    target: tuple[str, float] | None = None
    """The peer ("R" for the fastest there) and the least ratio."""
    tolerance: float = 0
    """Absolute, on top of a relative 1e-7; infinite where the peer does other work."""


def proportional(d):
    return f"y ~ {terms(d)}"


def trend(d, which=None):
    return oj.Cumulative(proportional(d), trend=which or terms(d))


def global_odds(d):
    return oj.GlobalOdds(proportional(d), f"z ~ {terms(d)}", terms(d))


def single(model, d):
    def call():
        fit = oj.fit(model(d), d)
        return fit.loglik + 0 * fit.se.iloc[-1]

    return call


def many(model, d):
    return lambda: oj.fit_many(model(d), d, by="group", progress=False).loglik


def on_a_fit(work):
    return lambda d: partial(work, oj.fit(proportional(d), d))


def resamples(d, count):
    units = resampling.units(fit := oj.fit(proportional(d), d), "")
    copies = resampling.Resamples(fit, units, 0).copies(range(count))
    return "rows", np.array([np.repeat(units.rows, own) for own in copies]).T + 1


def candidates(d, count):
    return np.random.default_rng(1).standard_normal((len(d), count))


def scan(test, count, d):
    fit, columns = oj.fit(proportional(d), d), candidates(d, count)
    return lambda: fit.loglik + oj.scan(fit, columns, test, progress=False)["statistic"] / 2


TRIAL = partial(oj.Scenario.groups, [0.3, 0.26, 0.24, 0.2], 1.5, n=150)


def study(scenario, count, **keywords):
    def call():
        found = oj.study(scenario, count, 0, progress=False, **keywords)
        found.summary()
        return next(iter(found.runs.values())).solution.loglik

    return call


def tables(scenario, count):
    analysis = replicates_of(scenario, 0).analysis(scenario.model)
    return analysis.batch(range(count), count).changes().weights


def paper_study(count):
    """The global odds paper's eight scenarios and five models."""
    above = 1 / (1 + np.exp([[1.8121, 2.7629], [1.4820, 2.6990]]))
    controls = -np.diff(above, prepend=1, append=0)
    settings = [(0, 0), (1, 0), (2, 0), (0, 1), (1, 1), (2, 1), (0, 2), (1, 2)]
    grid = [
        oj.Scenario.groups(controls, np.exp(2), global_odds_ratio=np.exp([a, a + b]), n=300)
        for a, b in settings
    ]
    return study(
        grid,
        count,
        models=[oj.GlobalOdds("y ~ x", "z ~ x", "x"), "y ~ x", "z ~ x", "y ~ x + z", "z ~ x + y"],
    )


def continuous_study(count):
    params = {"Intercept[>=1]": 1, "Intercept[>=2]": 0, "Intercept[>=3]": -1, "a": 0.3, "b": 0}
    model = oj.Cumulative("y ~ a + b", levels=range(4))
    return study(
        oj.Scenario(
            model,
            params,
            lambda rng, n: dict(zip("ab", rng.normal(size=(2, n)), strict=True)),
            n=300,
        ),
        count,
    )


def through_the_fit(gradient, d):
    jax.config.update("jax_enable_x64", True)
    x, y = jax.device_put((matrix(d), d["y"].to_numpy()))

    def slope(x):
        return core.estimate(core.CumulativeFamily(5), x, y).params[-1]

    call = jax.jit((lambda x: jax.value_and_grad(slope)(x)) if gradient else lambda x: (slope(x),))
    return lambda: jax.block_until_ready(call(x))[0]


def workloads(scale=1.0):
    """`scale` multiplies the rows of a single fit, or the number of fits."""

    def n(count):
        return max(int(count * scale), 20)

    one, batch, plain = (
        partial(single, proportional),
        partial(many, proportional),
        {"plain JAX": peers.plain_jax},
    )
    both = {"statsmodels": peers.statsmodels, **plain}
    scans = {
        "data": partial(frame, 5000, 5),
        "r": R_FITTERS,
        "r_loop": lambda d: ("columns", candidates(d, n(2000))),
        "tolerance": 0.1,
    }
    return {
        "large": Workload(
            "1,000,000 x 20, 5 levels",
            partial(frame, n(1_000_000), 20),
            one,
            R_FITTERS,
            python=both,
            target=("R", 25),
        ),
        "tenth": Workload(
            "100,000 x 20, 5 levels",
            partial(frame, n(100_000), 20),
            one,
            R_FITTERS[:2],
            python=plain,
        ),
        "small": Workload(
            "2,000 x 10",
            partial(frame, 2000, 10),
            one,
            ("clm", "orm"),
            python=both,
            target=("R", 5),
        ),
        "trend": Workload(
            "Trend odds, 20,000 x 10",
            partial(frame, n(20_000), 10),
            partial(single, trend),
            ("vglm",),
            target=("R", 50),
        ),
        "global": Workload(
            "Global odds, 4 x 4, 100,000 x 5",
            partial(frame, n(100_000), 5, 4, True),
            partial(single, global_odds),
            python=plain,
            target=("plain JAX", 12),
        ),
        "binary": Workload(
            "Global odds, 2 x 2, 20,000 x 5",
            partial(frame, n(20_000), 5, 2, True),
            partial(single, global_odds),
            ("binom2.or",),
            python=plain,
            target=("R", 25),
        ),
        "many": Workload(
            "2,000 data sets of 500 x 5",
            partial(groups, n(2000), 500, 5),
            batch,
            R_FITTERS,
            lambda d: ("rows", np.arange(len(d)).reshape(-1, 500).T + 1),
            {**plain, "one core": batch},
            ("R", 35),
        ),
        "bootstrap": Workload(
            "2,000 bootstrap refits of 2,000 x 10",
            partial(frame, 2000, 10),
            on_a_fit(lambda fit: oj.bootstrap(fit, n(2000), 0, progress=False).loglik),
            R_FITTERS,
            partial(resamples, count=n(2000)),
            target=("R", 50),
        ),
        "wald": Workload(
            "Wald scan, 2,000 candidates, 5,000 x 5",
            ordjax=partial(scan, "wald", n(2000)),
            target=("R", 55),
            **scans,
        ),
        "score": Workload(
            "Score scan of the same",
            ordjax=partial(scan, "score", n(2000)),
            target=("R", 800),
            **scans,
        ),
        "trends": Workload(
            "2,000 trend odds fits of 500 x 5",
            partial(groups, n(2000), 500, 5),
            partial(many, partial(trend, which="x0")),
        ),
        "pairs": Workload(
            "500 global odds fits of 500 x 5, 3 x 3",
            partial(groups, n(500), 500, 5, levels=3, pair=True),
            partial(many, global_odds),
        ),
        "uneven": Workload(
            "250 data sets of 30 to 30,000 rows", partial(data.uneven, n(250), 5), batch
        ),
        "failing": Workload(
            "2,000 data sets, of which 5% fail",
            partial(data.failing, n(2000), 500, 5, 0.05),
            batch,
            python={"none failing": lambda _: batch(data.failing(n(2000), 500, 5, 0))},
            target=("none failing", 0.5),
            tolerance=np.inf,
        ),
        "profile": Workload(
            "Profile intervals, 2,000 x 10",
            partial(frame, 2000, 10),
            on_a_fit(lambda fit: fit.loglik + 0 * fit.confint(method="profile").iloc[0, 0]),
            ("confint",),
            target=("R", 10),
        ),
        "effects": Workload(
            "Average marginal effects, 1,000,000 x 20",
            partial(frame, n(1_000_000), 20),
            on_a_fit(lambda fit: fit.marginal_effects()["se"]),
        ),
        "trials": Workload(
            "100,000 two-arm trials, 4 levels",
            partial(data.two_arms, 4),
            lambda _: study(TRIAL(), n(100_000)),
            ("clm.fit",),
            lambda _: ("weights", tables(TRIAL(), n(100_000)).T),
            target=("R", 250),
        ),
        "paper": Workload(
            "The global odds paper's study, 8 x 500 x 5 models", dict, lambda _: paper_study(n(500))
        ),
        "continuous": Workload(
            "5,000 trials of 300 with normal covariates", dict, lambda _: continuous_study(n(5000))
        ),
        "loss": Workload(
            "Loss and gradient, 1,000,000 rows, 10 levels, float32",
            partial(frame, n(1_000_000), 1, 10),
            partial(
                peers.loss_and_gradient,
                lambda shift, cuts, y: core.Ordinal(-cuts, shift).log_prob(y),
            ),
            python={"NumPyro": peers.numpyro},
            target=("NumPyro", 2),
            tolerance=50,
        ),
        "gradient": Workload(
            "Fit and its gradient in x, 100,000 x 10",
            partial(frame, n(100_000), 10),
            partial(through_the_fit, True),
            python={"the fit alone": partial(through_the_fit, False)},
            target=("the fit alone", 0.5),
        ),
        **{
            f"levels{levels}": Workload(
                f"100,000 x 20, {levels:,} levels",
                partial(frame, n(100_000), 20, min(levels, n(100_000))),
                one,
                ("orm.fit",),
                target=("R", 8) if levels > 2000 else None,
                tolerance=0.03,
            )
            for levels in (20, 200, 2000, 100_000)
        },
    }
