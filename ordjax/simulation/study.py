"""Simulation studies: analysis models fitted to the same replicates of a scenario."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ordjax.backend.batch import joined
from ordjax.backend.plan import plan_for
from ordjax.design.layout import Layout
from ordjax.design.names import parameters
from ordjax.errors import ModelError, checks_keywords
from ordjax.estimation.solution import Overrides, Solution
from ordjax.estimation.solve import solve
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.settings import Settings
from ordjax.inference.chi_square import chi_square, likelihood_ratio
from ordjax.models import Model, as_model
from ordjax.penalties import Penalty
from ordjax.refits import draws
from ordjax.refits.work import Chunk, chunks, run, with_progress
from ordjax.simulation.performance import Study
from ordjax.simulation.quantities import Run
from ordjax.simulation.replicates import Analysis, replicates_of
from ordjax.simulation.scenario import Scenario
from ordjax.simulation.true_values import true_values


def as_scenario(scenario: Scenario | Fitted) -> Scenario:
    if not isinstance(scenario, Scenario | Fitted):
        raise ModelError(
            f"A scenario must be an oj.Scenario or a fit, not a {type(scenario).__name__}."
        )
    return Scenario.from_fit(scenario) if isinstance(scenario, Fitted) else scenario


def _nulls(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """The parameters that each likelihood ratio test holds at zero, and each one's test or -1.

    A trend is tested by itself, and any other coefficient with the rest of its term.
    """
    every = parameters(layout)
    masks, which = {}, []
    for p in every:
        if p.term == "Intercept":
            which.append(-1)
            continue
        role = p.role if p.role in ("trend", "scale") else None
        key = p.part, p.term, role
        if key not in masks:
            in_term = np.array([(q.part, q.term) == (p.part, p.term) for q in every])
            masks[key] = in_term & [q.role == role if role else q.role != "scale" for q in every]
        which.append(list(masks).index(key))
    return np.array(list(masks.values()), bool).reshape(-1, len(every)), np.array(which)


class _Job:
    """One analysis model of one scenario."""

    def __init__(
        self, scenario: Scenario, analysis: Analysis, settings: Settings, lanes: range, lr: bool
    ) -> None:
        self.analysis = analysis
        self.layout = layout = analysis.design.layout
        self.true = true_values(scenario.truth, layout)
        held, self.tests = _nulls(layout)
        self.held = held if lr else held[:0]
        plan = plan_for(layout.likelihood, analysis.size, len(lanes), analysis.own)
        self.estimator = settings.estimator(layout, plan)

    def __call__(self, draw: Any, lanes: int) -> tuple[Solution, np.ndarray | None]:
        """The fits, and the p-values (lanes, tests) of the likelihood ratio tests."""
        batch = self.analysis.batch(draw, lanes)
        guess = self.true[None] if np.isfinite(self.true).all() else None
        found = solve(self.estimator, batch, Overrides(guess, detailed=True))._replace(
            standard=None
        )
        p = np.full((lanes, len(self.held) + 1), np.nan)
        for i, held in enumerate(self.held):
            null = solve(self.estimator, batch, Overrides(fixed=held[None]))
            p[:, i] = chi_square(likelihood_ratio(found, null), found.df - null.df)["p"]
        return found, p[:, self.tests] if len(self.held) else None


def _named(given: Any, name: Callable[[int, Any], Any]) -> dict[Any, Any]:
    """One thing, a list or a mapping, as a mapping. `name` gets an item's position and the item."""
    if isinstance(given, Mapping):
        return dict(given)
    items = given if isinstance(given, list | tuple) else [given]
    names = [name(i, item) for i, item in enumerate(items)]
    if len(set(names)) < len(names):
        names = [f"{repeated} ({i + 1})" for i, repeated in enumerate(names)]
    return dict(zip(names, items, strict=True))


def _model_name(_: int, model: Model | str) -> str:
    return "; ".join(margin.formula for margin in as_model(model).margins)


def _shared_chunks(jobs: Iterable[_Job], lanes: range) -> list[Chunk]:
    """Chunks small enough for the largest of a scenario's jobs."""
    widest = max(jobs, key=lambda job: job.analysis.size * job.estimator.likelihood.size)
    return chunks(widest.estimator.likelihood, lanes, widest.analysis.size, own=widest.analysis.own)


@checks_keywords
def study(
    scenario: Any,
    replicates: int | range = 1000,
    seed: int | None = None,
    *,
    models: Model | str | Sequence[Model | str] | Mapping[str, Model | str] | None = None,
    lr: bool = False,
    constrain: bool = True,
    penalty: Penalty | None = None,
    progress: bool | None = None,
) -> Study:
    """Draw replicates of a scenario, and fit one or more models to each.

    Args:
        scenario: A `Scenario` or a fit; or a grid of them, as a list or a mapping from names.
        replicates: A count, or a range of replicate numbers.
        seed: With a seed, a replicate depends only on its number. A grid's scenarios share it.
        models: The analysis models, as one, a list or a mapping from names; by default the true
            one.
        lr: Also refit without each term, to add the power of likelihood ratio tests
            (`power_lr`) to the summary.
        constrain: As for `fit`.
        penalty: As for `fit`. There are then no likelihood ratio tests.
        progress: Show a progress bar. By default it appears after two seconds.
    """
    lanes, stream = draws.as_range(replicates), draws.as_seed(seed)
    settings = Settings(constrain, penalty)
    numbered = _named(scenario, lambda i, _: i + 1)
    scenarios = {key: as_scenario(own) for key, own in numbered.items()}
    sources, jobs, parts = {}, {}, []
    for key, own in scenarios.items():
        chosen = _named(own.model if models is None else models, _model_name)
        source = sources[key] = replicates_of(own, stream)
        jobs[key] = {
            name: _Job(own, source.analysis(as_model(model)), settings, lanes, lr and not penalty)
            for name, model in chosen.items()
        }
        parts += [chunk._replace(key=key) for chunk in _shared_chunks(jobs[key].values(), lanes)]

    def work(chunk: Chunk) -> tuple[Chunk, dict[Any, Any]]:
        draw = sources[chunk.key].draw(chunk.lanes)
        return chunk, {name: job(draw, len(chunk.lanes)) for name, job in jobs[chunk.key].items()}

    total = len(lanes) * len(scenarios)
    results = run(work, parts)
    done = list(with_progress(results, total, progress, lambda r: len(r[0].lanes), "replicates"))
    runs = {}
    for key, own in scenarios.items():
        for name, job in jobs[key].items():
            solution, p = joined(found[name] for chunk, found in done if chunk.key == key)
            runs[key, name] = Run(own, job.layout, job.true, solution, p)
    is_grid = isinstance(scenario, Mapping | list | tuple)
    return Study(runs, pd.RangeIndex(lanes, name="replicate"), is_grid)
