"""Simulation studies: analysis models fitted to the same replicates of a scenario."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.design import stacked
from ordjax.design.layout import Layout
from ordjax.design.names import parameters
from ordjax.design.terms import narrowest_term, term_mask
from ordjax.errors import ModelError, checks_keywords
from ordjax.fitting.estimability import common_aliases
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import Solution, joined, map_chunks
from ordjax.fitting.settings import Settings
from ordjax.inference.hypotheses import restricted_test
from ordjax.models import Model, as_model
from ordjax.penalties import Penalty
from ordjax.refits import draws
from ordjax.refits.progress import with_progress
from ordjax.simulation.quantities import Run
from ordjax.simulation.samplers import Analysis, replicates_of
from ordjax.simulation.scenario import Scenario
from ordjax.simulation.study_results import Study
from ordjax.simulation.true_values import true_values


def as_scenario(scenario: Scenario | Fitted) -> Scenario:
    if not isinstance(scenario, Scenario | Fitted):
        raise ModelError(
            f"A scenario must be an oj.Scenario or a fit, not a {type(scenario).__name__}."
        )
    return Scenario.from_fit(scenario) if isinstance(scenario, Fitted) else scenario


def _tests(layout: Layout) -> tuple[list[np.ndarray], np.ndarray]:
    """The parameters that each likelihood ratio test holds at zero, and each one's test or -1."""
    keys = [None if p.is_intercept else (narrowest_term(p), p.part) for p in parameters(layout)]
    tests = list(dict.fromkeys(filter(None, keys)))
    numbers = [-1 if key is None else tests.index(key) for key in keys]
    return [term_mask(layout, *key) for key in tests], np.array(numbers)


class _Analyser:
    """One analysis model of one scenario."""

    def __init__(
        self, scenario: Scenario, analysis: Analysis, settings: Settings, count: int, lr: bool
    ) -> None:
        self.analysis, self.layout = analysis, analysis.design.layout
        self.true, self.job = (
            true_values(scenario.truth, self.layout),
            analysis.job(settings, count),
        )
        self.tested, self.test_of = _tests(self.layout) if lr else ([], np.empty(0, int))

    def __call__(
        self, draw: Any, count: int, detailed: bool = False
    ) -> tuple[Solution, np.ndarray | None]:
        """The fits, and the p-values (replicates, parameters) of the likelihood ratio tests."""
        batch = self.analysis.batch(draw, count)
        start = self.true[None] if np.isfinite(self.true).all() else None
        fits = self.job.solve(batch, start=start, detailed=detailed or self.job.details_are_cheap)
        p = [restricted_test(self.job, batch, fits, mask)[0].columns()["p"] for mask in self.tested]
        # A parameter that stands in for a column that the replicate lacks estimates something else.
        if fits.confounded.any():
            lost = fits.confounded & (fits.aliased.sum(1, keepdims=True) > self._aliases)
            params, se = (np.where(lost, np.nan, each) for each in (fits.params, fits.se))
            fits = fits._replace(params=params, se=se, confounded=lost)
        by_parameter = np.column_stack([*p, np.full(count, np.nan)])[:, self.test_of] if p else None
        return fits, by_parameter

    @cached_property
    def _aliases(self) -> int:
        """How many parameters no replicate can estimate."""
        design = self.analysis.design
        return common_aliases(self.layout.likelihood, stacked(design.x, design.size))[0]


def _in_detail(
    scenario: Scenario, model: Model, settings: Settings, numbers: range, seed: int
) -> Solution:
    source = replicates_of(scenario, seed)
    analyser = _Analyser(scenario, source.analysis(model), settings, len(numbers), False)
    return joined(analyser.job.map(lambda c: analyser(source.draw(c), len(c), True)[0], numbers))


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
    numbers, stream = draws.as_range(replicates), draws.as_seed(seed)
    settings, with_tests = Settings(constrain, penalty), lr and not penalty
    numbered = _named(scenario, lambda i, _: i + 1)
    scenarios = {key: as_scenario(given) for key, given in numbered.items()}
    sources = {key: replicates_of(each, stream) for key, each in scenarios.items()}
    analysers: dict[Any, dict[Any, _Analyser]] = {}

    def analyse(key: Any, chunk: range) -> tuple[Any, range, dict[Any, Any]]:
        draw = sources[key].draw(chunk)
        return key, chunk, {name: each(draw, len(chunk)) for name, each in analysers[key].items()}

    work = []
    for key, each in scenarios.items():
        analysers[key] = {
            name: _Analyser(
                each, sources[key].analysis(as_model(model)), settings, len(numbers), with_tests
            )
            for name, model in _named(each.model if models is None else models, _model_name).items()
        }
        # The chunks must be small enough for the largest of a scenario's jobs.
        jobs = (analyser.job for analyser in analysers[key].values())
        work.append(
            (
                max(jobs, key=lambda job: job.size * job.likelihood.size),
                partial(analyse, key),
                numbers,
            )
        )
    total = len(numbers) * len(scenarios)
    done = list(with_progress(map_chunks(work), total, progress, lambda r: len(r[1]), "replicates"))
    runs = {}
    for key, each in scenarios.items():
        for name, analyser in analysers[key].items():
            fits, p = joined(results[name] for of, _, results in done if of == key)
            again = partial(_in_detail, each, analyser.layout.model, settings, numbers, stream)
            runs[key, name] = Run(each, analyser.layout, analyser.true, fits, p, again)
    is_grid = isinstance(scenario, Mapping | list | tuple)
    return Study(runs, pd.RangeIndex(numbers, name="replicate"), is_grid)
