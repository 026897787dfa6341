"""A scenario's replicates, as the batches that analysis models fit."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.core.likelihood import every_cell
from ordjax.design import formulas
from ordjax.design.design import Design, build
from ordjax.design.frames import Frame, Numbers
from ordjax.design.grouping import patterns
from ordjax.design.layout import Layout
from ordjax.design.outcomes import read_outcome
from ordjax.errors import DataError, choose
from ordjax.fitting.jobs import Batch, Job
from ordjax.fitting.settings import Settings
from ordjax.models import Model
from ordjax.refits import draws
from ordjax.simulation.scenario import Scenario, take_rows


class Analysis(NamedTuple):
    design: Design
    """On data that have every level of everything."""
    size: int
    """The rows of one replicate."""
    batch: Callable[[Any, int], Batch]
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

    def draw(self, numbers: range) -> np.ndarray:
        return draws.tables(self._seed, numbers, self._scenario.counts, self._probabilities)

    def analysis(self, model: Model) -> Analysis:
        design = design_for(self._scenario, model, self._frame)
        # A model of one outcome of two sees a smaller table.
        codes, first = patterns([*design.x, *design.y], design.size)
        x = [column[first] for column in design.x]
        order = np.argsort(codes, kind="stable")
        starts = np.flatnonzero(np.diff(codes[order], prepend=-1))

        def batch(counts: np.ndarray, count: int) -> Batch:
            if len(first) < design.size:
                counts = np.add.reduceat(counts[:, order], starts, 1)
            return Batch.repeated(x, design.y[:, first], counts.ravel(), count)

        return Analysis(design, len(first), batch, ())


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
        if scenario.generator is None:
            self._fixed = scenario.draw_covariates()
            self._sample = scenario.response(self._fixed).sampler()

    def draw(self, numbers: range) -> Frame:
        scenario, n = self._scenario, self._scenario.n
        uniform = draws.uniform(self._seed, numbers, n)
        if scenario.generator is None:
            covariates = take_rows(self._fixed, np.tile(np.arange(n), len(numbers)))
            return Frame(scenario.with_outcomes(covariates, self._sample(uniform)))
        generators = [np.random.default_rng([self._seed, number, 1]) for number in numbers]
        covariates = scenario.draw_covariates(*generators)
        sample = scenario.response(covariates).sampler()
        return Frame(scenario.with_outcomes(covariates, sample(uniform.reshape(1, -1))))

    def analysis(self, model: Model) -> Analysis:
        design = design_for(self._scenario, model, self._frame)
        return Analysis(design, self._scenario.n, partial(as_batch, design.layout))


def as_batch(layout: Layout, frame: Frame, count: int = 1) -> Batch:
    """A frame of that many replicates of one size."""
    y = [o.codes(read_outcome(frame, o.name, None)) for o in layout.outcomes]
    return Batch(layout.code_frame(frame), np.stack(y), None, np.full(count, len(frame) // count))


def replicates_of(scenario: Scenario, seed: int) -> Tables | Subjects:
    table_rows = len(scenario.covariates) * scenario.truth.likelihood.cells
    if scenario.generator is None and table_rows <= max(scenario.n, 64):
        return Tables(scenario, seed)
    return Subjects(scenario, seed)
