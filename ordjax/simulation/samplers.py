"""A scenario's replicates, as the batches that analysis models fit."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.core import variates
from ordjax.core.likelihood import every_cell
from ordjax.design import formulas
from ordjax.design.design import Design, build
from ordjax.design.frames import Frame, Numbers
from ordjax.design.grouping import patterns
from ordjax.design.layout import Layout
from ordjax.design.outcomes import read_outcome
from ordjax.errors import DataError, choose
from ordjax.fitting.jobs import OUTCOMES, Batch, Job, Replicates, Seeded
from ordjax.fitting.outcome_draws import Cells, Counts
from ordjax.fitting.settings import Settings
from ordjax.models import Model
from ordjax.refits import draws
from ordjax.simulation.scenario import Scenario, take_rows


class Analysis(NamedTuple):
    design: Design
    """On data that have every level of everything."""
    size: int
    """The rows of one replicate."""
    batch: Callable[[Any, int], Batch | Replicates]
    """From a draw of some replicates, and their number."""
    varying: tuple[int, ...] | None = None
    """As for `Job`."""

    def job(self, settings: Settings, count: int) -> Job:
        return Job(self.design.layout, settings, count, self.size, varying=self.varying)


def expected_table(scenario: Scenario, covariates: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    """Every cell at every row of covariates, and its probability (rows, cells)."""
    cells = every_cell(scenario.truth.likelihood.levels)
    width = cells.shape[1]
    if (size := len(covariates) * width) > draws.MOST_ROWS:
        raise DataError(f"The expected table would have {size:,} rows. Simulate instead.")
    rows = take_rows(covariates, np.arange(len(covariates)).repeat(width))
    frame = scenario.with_outcomes(rows, np.tile(cells, len(covariates)))
    return frame, scenario.response(covariates).valid_probabilities()


def design_for(
    scenario: Scenario, model: Model, frame: pd.DataFrame, weights: np.ndarray | None = None
) -> Design:
    for name in formulas.parse(model, tuple(frame.columns)).outcomes:
        choose("outcome", name, [outcome.name for outcome in scenario.truth.layout.outcomes])
    return build(model, Frame(frame), {} if weights is None else {"": Numbers(weights)})


class Tables:
    """A design with few distinct rows: a replicate is a table of counts, whatever its size."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self._scenario, self._seed = scenario, seed
        self._frame, self._probabilities = expected_table(scenario, scenario.covariates)

    def draw(self, numbers: range) -> range:
        """The tables themselves are drawn where they are fitted."""
        return numbers

    def analysis(self, model: Model) -> Analysis:
        design = design_for(self._scenario, model, self._frame)
        # A model of one outcome of two sees a smaller table.
        codes, first = patterns([*design.x, *design.y], design.size)
        merges = len(first) < design.size
        first = first if merges else np.arange(design.size)
        base = Batch.single([column[first] for column in design.x], design.y[:, first], None)
        totals = self._scenario.counts.astype(float)
        source = Counts(totals, self._probabilities, codes if merges else None)
        tables = Replicates(base, (), source, Seeded(self._seed, range(0)))
        return Analysis(design, len(first), lambda numbers, _: tables.numbered(numbers), ())


class Draw(NamedTuple):
    numbers: range
    frame: Callable[[], Frame]
    """Made when an analysis first needs it."""


class Subjects:
    """Any other design: a replicate has a row per subject."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self._scenario, self._seed = scenario, seed
        truth = scenario.truth
        cells = every_cell(truth.likelihood.levels)
        # Cycling through the rows and the cells shows an analysis model every level of everything.
        cycle = np.arange(max(len(scenario.covariates), cells.shape[1]))
        covariates = take_rows(scenario.covariates, cycle % len(scenario.covariates))
        self._frame = scenario.with_outcomes(covariates, cells[:, cycle % cells.shape[1]])
        self._sampler = None
        if scenario.generator is None:
            self._fixed = scenario.draw_covariates()
            self._sampler = scenario.response(self._fixed).sampler()

    def draw(self, numbers: range) -> Draw:
        return Draw(numbers, cache(partial(self._as_frame, numbers)))

    def analysis(self, model: Model) -> Analysis:
        design, scenario = design_for(self._scenario, model, self._frame), self._scenario
        layout, truth = design.layout, scenario.truth
        if not isinstance(self._sampler, Cells) or any(
            outcome.name in layout.covariates for outcome in truth.layout.outcomes
        ):
            return Analysis(
                design, scenario.n, lambda draw, count: as_batch(layout, draw.frame(), count)
            )
        # Only the outcomes differ between replicates, so they are drawn where they are fitted.
        x, y = (
            layout.code_frame(Frame(self._fixed)),
            np.zeros((len(design.y), scenario.n), np.int32),
        )
        source = self._sampler._replace(codes=design.y[:, : truth.likelihood.cells], floor=y)
        outcomes = Replicates(
            Batch.single(x, y, None), (OUTCOMES,), source, Seeded(self._seed, range(0))
        )
        return Analysis(
            design, scenario.n, lambda draw, _: outcomes.numbered(draw.numbers), (OUTCOMES,)
        )

    def _as_frame(self, numbers: range) -> Frame:
        scenario, n, sampler = self._scenario, self._scenario.n, self._sampler
        uniform = variates.uniform(Seeded(self._seed, numbers).streams(), n)
        if sampler is not None:
            covariates = take_rows(self._fixed, np.tile(np.arange(n), len(numbers)))
        else:
            generators = [np.random.default_rng([self._seed, number, 1]) for number in numbers]
            covariates, uniform = scenario.draw_covariates(*generators), uniform.reshape(1, -1)
            sampler = scenario.response(covariates).sampler()
        codes = sampler.at(uniform).swapaxes(0, 1)
        return Frame(scenario.with_outcomes(covariates, codes.reshape(len(codes), -1)))


def as_batch(layout: Layout, frame: Frame, count: int = 1) -> Batch:
    """A frame of that many replicates of one size."""
    y = [o.codes(read_outcome(frame, o.name, None)) for o in layout.outcomes]
    return Batch(layout.code_frame(frame), np.stack(y), None, np.full(count, len(frame) // count))


def replicates_of(scenario: Scenario, seed: int) -> Tables | Subjects:
    table_rows = len(scenario.covariates) * scenario.truth.likelihood.cells
    if scenario.generator is None and table_rows <= max(scenario.n, 64):
        return Tables(scenario, seed)
    return Subjects(scenario, seed)
