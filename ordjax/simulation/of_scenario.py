"""The study of a scenario, whose replicates all have one coding."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.design.design import stacked
from ordjax.design.names import names
from ordjax.errors import ModelError
from ordjax.fitting.estimability import common_aliases
from ordjax.fitting.jobs import Job, Replicates, Solution, joined
from ordjax.fitting.many_sandwiches import with_sandwiches
from ordjax.models import Model
from ordjax.results import Fit
from ordjax.simulation.quantities import Run
from ordjax.simulation.samplers import Subjects, Tables, replicates_of
from ordjax.simulation.scenario import Scenario, with_levels
from ordjax.simulation.study_plan import Chunk, Plan, RatioTests
from ordjax.simulation.true_values import as_start, true_values


class Analysed(NamedTuple):
    fits: Solution
    lr: np.ndarray | None
    df_residual: np.ndarray | None


class OfScenario:
    def __init__(self, scenario: Scenario, models: dict[Any, Model], plan: Plan) -> None:
        if (last := plan.looks[-1]) is not None and last > scenario.n:
            raise ModelError(
                f"The scenario has {scenario.n:,} subjects, too few for a look at {last:,}. Use "
                f"scenario.resized({last})."
            )
        if not plan.errors.can_be_joined:
            raise ModelError(
                'A scenario takes neither replicate weights nor lone="average". Give its strata '
                "and clusters, or draw the frames with a function."
            )
        self._scenario, self._plan, self._source = scenario, plan, _source(scenario, plan)
        self._analysers = {
            key: _Analyser(scenario, self._source, model, look, plan)
            for key, (model, look) in plan.analyses(models).items()
        }
        self._models = models

    def work(self) -> tuple[Job, Callable[[range], Chunk], range]:
        """For `map_chunks`. The chunks must be small enough for the largest of the jobs."""

        def analyse(chunk: range) -> Chunk:
            draw = self._source.draw(chunk)
            results = {key: each(draw, len(chunk)) for key, each in self._analysers.items()}
            return Chunk(self, len(chunk), results)

        jobs = (analyser.job for analyser in self._analysers.values())
        return (
            max(jobs, key=lambda job: job.size * job.likelihood.size),
            analyse,
            self._plan.numbers,
        )

    def runs(self, chunks: list[dict[Any, Analysed]]) -> dict[tuple[Any, ...], Run]:
        scenario, plan, runs = self._scenario, self._plan, {}
        for key, (model, look) in plan.analyses(self._models).items():
            analyser = self._analysers[key]
            parts = [results[key] for results in chunks]
            factors = [part.fits.cov_factor for part in parts]
            fits, p, df_residual = joined(
                part._replace(fits=part.fits._replace(cov_factor=None)) for part in parts
            )
            # The covariances are most of the results, and most summaries do without them.
            in_detail = partial(_with_factors, fits, factors)
            if factors[0] is None:
                in_detail = partial(_in_detail, scenario, model, look, plan)
            pairs = zip(names(analyser.layout), analyser.true, strict=True)
            runs[key] = Run(
                scenario,
                analyser.layout,
                np.array([plan.true.get(name, value) for name, value in pairs], float),
                analyser.named_parts,
                fits,
                p,
                in_detail,
                df_residual,
                analyser.between,
                _OwnFit(scenario, with_levels(analyser.layout), look, plan),
                pd.RangeIndex(plan.numbers, name="replicate"),
            )
        return runs


class _Analyser:
    """One analysis model at one look."""

    def __init__(
        self,
        scenario: Scenario,
        source: Tables | Subjects,
        model: Model,
        look: int | None,
        plan: Plan,
    ) -> None:
        self._analysis = analysis = source.analysis(model, look)
        self.layout, self.between = analysis.design.layout, analysis.between(source)
        self._penalty = plan.settings.penalty
        self.true, self.named_parts = true_values(scenario.truth, analysis.design)
        self._start = as_start(self.layout, self.true)
        self.job = analysis.job(plan.settings, len(plan.numbers))
        self._tests = RatioTests(self.layout, self.between, plan.null) if plan.lr else None

    def __call__(self, draw: Any, count: int, detailed: bool = False) -> Analysed:
        batch, sampling = self._analysis.batch(draw, count), self._analysis.sampling
        detailed = detailed or self.job.details_are_cheap or sampling is not None
        fits, df_residual = self.job.solve(batch, start=self._start, detailed=detailed), None
        p = self._tests.p(self.job, batch, fits, fits.point) if self._tests else None
        if sampling is not None:
            batch = batch.batch() if isinstance(batch, Replicates) else batch
            fits, df_residual = with_sandwiches(
                self.layout.likelihood, batch, fits, *sampling(draw), self._penalty
            )
        # A parameter that stands in for a column that the replicate lacks estimates something else.
        if fits.confounded.any():
            lost = fits.confounded & (fits.aliased.sum(1, keepdims=True) > self._aliases)
            params, se = (np.where(lost, np.nan, each) for each in (fits.params, fits.se))
            fits = fits._replace(params=params, se=se, confounded=lost)
        return Analysed(fits, p, df_residual)

    @cached_property
    def _aliases(self) -> int:
        """How many parameters no replicate can estimate."""
        design = self._analysis.design
        return common_aliases(self.layout.likelihood, stacked(design.x, design.size))[0]


def _source(scenario: Scenario, plan: Plan) -> Tables | Subjects:
    return replicates_of(scenario, plan.seed, plan.errors, plan.looks != [None])


def _with_factors(fits: Solution, factors: list[Any]) -> Solution:
    return fits._replace(cov_factor=np.concatenate(factors))


def _in_detail(scenario: Scenario, model: Model, look: int | None, plan: Plan) -> Solution:
    source = _source(scenario, plan)
    analyser = _Analyser(scenario, source, model, look, plan._replace(lr=False))
    chunks = analyser.job.map(lambda c: analyser(source.draw(c), len(c), True).fits, plan.numbers)
    return joined(chunks)


class _OwnFit:
    """From a replicate's number to its fit. A pickle leaves the source out."""

    def __init__(self, scenario: Scenario, model: Model, look: int | None, plan: Plan) -> None:
        self._given = scenario, model, look, plan

    def __call__(self, number: int) -> Fit:
        _, model, look, plan = self._given
        return plan.fit(model, self._replicates.frame(number, look))

    @cached_property
    def _replicates(self) -> Tables | Subjects:
        return _source(self._given[0], self._given[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._given
