"""A scenario's replicates, as the batches that analysis models fit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.core.likelihood import every_cell
from ordjax.design import formulas
from ordjax.design.design import Design, build
from ordjax.design.frames import Frame, Numbers, read_labels
from ordjax.design.groups import patterns
from ordjax.design.outcomes import in_order
from ordjax.engine.batch import Batch
from ordjax.errors import DataError, choose
from ordjax.inference.prediction import points
from ordjax.models import Model
from ordjax.refits import draws
from ordjax.simulation.scenario import Scenario


class Analysis(NamedTuple):
    design: Design
    """On data that have every level of everything."""
    size: int
    """The rows of one replicate."""
    batch: Callable[[Any, int], Batch]
    """From a draw of some replicates, and their number."""
    own: tuple[int, ...] | None = None
    """As for `plan_for`."""


def expected_table(scenario: Scenario) -> tuple[pd.DataFrame, np.ndarray]:
    """Every cell at every row of the design, and its probability (rows, cells)."""
    truth, covariates = scenario.truth, scenario.covariates
    cells = every_cell(truth.likelihood.levels)
    if len(covariates) * cells.shape[1] > draws.MOST_ROWS:
        raise DataError(
            f"The expected table would have {len(covariates) * cells.shape[1]:,} rows. Simulate "
            "instead."
        )
    rows = covariates.iloc[np.arange(len(covariates)).repeat(cells.shape[1])].reset_index(drop=True)
    return scenario.with_outcomes(rows, np.tile(cells, len(covariates))), draws.valid_probabilities(
        truth, points(truth, covariates).x
    )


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
        self._frame, self._chances = expected_table(scenario)

    def draw(self, lanes: range) -> np.ndarray:
        totals = self._scenario.counts
        return draws.drawn(
            self._seed,
            lanes,
            len(self._frame),
            lambda rng, n: draws.multinomial(rng, n, totals, self._chances),
        )

    def analysis(self, model: Model) -> Analysis:
        design = design_for(self._scenario, model, self._frame)
        # A model of one outcome of two sees a smaller table.
        codes, first = patterns([*design.x, *design.y], design.size)
        order, x = np.argsort(codes, kind="stable"), [column[first] for column in design.x]
        starts = np.flatnonzero(np.diff(codes[order], prepend=-1))

        def batch(counts: np.ndarray, lanes: int) -> Batch:
            merged = (
                counts
                if len(first) == design.size
                else np.add.reduceat(counts[:, order], starts, 1)
            )
            return Batch.repeated(x, design.y[:, first], merged.ravel(), lanes)

        return Analysis(design, len(first), batch, ())


class Subjects:
    """Any other design: a replicate has a row per subject."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self._scenario, self._seed, truth = scenario, seed, scenario.truth
        cells, covariates = every_cell(truth.likelihood.levels), scenario.covariates
        rows = np.arange(max(len(covariates), cells.shape[1]))
        self._frame = scenario.with_outcomes(
            covariates.iloc[rows % len(covariates)].reset_index(drop=True),
            cells[:, rows % cells.shape[1]],
        )
        if scenario.generator is None:
            self._fixed = scenario.draw_covariates(np.random.default_rng(seed))
            self._sample = draws.outcome_sampler(truth, points(truth, self._fixed).x)

    def draw(self, lanes: range) -> Frame:
        scenario, n = self._scenario, self._scenario.n
        uniform = draws.drawn(self._seed, lanes, n, lambda rng, count: rng.random((count, n)))
        if scenario.generator is None:
            covariates = self._fixed.iloc[np.tile(np.arange(n), len(lanes))].reset_index(drop=True)
            return Frame(scenario.with_outcomes(covariates, self._sample(uniform)))
        covariates = scenario.draw_covariates(
            *(np.random.default_rng([self._seed, lane, 1]) for lane in lanes)
        )
        sample = draws.outcome_sampler(scenario.truth, scenario.check(covariates))
        return Frame(scenario.with_outcomes(covariates, sample(uniform.reshape(1, -1))))

    def analysis(self, model: Model) -> Analysis:
        design, n = design_for(self._scenario, model, self._frame), self._scenario.n

        def batch(frame: Frame, lanes: int) -> Batch:
            layout = design.layout
            labels = (
                in_order(o.name, read_labels(o.name, frame.series(o.name)), None)
                for o in layout.outcomes
            )
            y = np.stack(
                [outcome.codes(own) for outcome, own in zip(layout.outcomes, labels, strict=True)]
            )
            return Batch(layout.code(layout.read(frame)[0], len(frame)), y, None, np.full(lanes, n))

        return Analysis(design, n, batch)


def replicates_of(scenario: Scenario, seed: int) -> Tables | Subjects:
    table_rows = len(scenario.covariates) * int(np.prod(scenario.truth.likelihood.levels))
    return (
        Tables if scenario.generator is None and table_rows <= max(scenario.n, 64) else Subjects
    )(scenario, seed)
