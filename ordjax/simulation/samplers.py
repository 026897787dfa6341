"""A scenario's replicates, as the batches that analysis models fit."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.core import variates
from ordjax.core.likelihood import every_cell
from ordjax.design import formulas
from ordjax.design.design import Design, build
from ordjax.design.frames import Frame, Labels, Numbers
from ordjax.design.grouping import patterns
from ordjax.design.layout import Layout
from ordjax.design.outcomes import read_outcome
from ordjax.design.weights import Weights
from ordjax.errors import DataError, choose
from ordjax.fitting.between import Between
from ordjax.fitting.drawn import Drawn
from ordjax.fitting.group_checks import check_groups, with_groups
from ordjax.fitting.jobs import OUTCOMES, Batch, Job, Replicates, Seeded
from ordjax.fitting.outcome_draws import Cells, Counts
from ordjax.fitting.sandwich import Sampling
from ordjax.fitting.settings import Settings
from ordjax.models import Model
from ordjax.refits import draws, whole_groups
from ordjax.refits.errors_of_many import USUAL, Errors
from ordjax.simulation.grouped_designs import outer_groups
from ordjax.simulation.randomisation import balanced
from ordjax.simulation.scenario import Scenario, take_rows

_ROWS_TO_LEARN = 500_000


class Analysis(NamedTuple):
    design: Design
    """On data that have every level of everything."""
    size: int
    """The rows of one replicate."""
    batch: Callable[[Any, int], Batch | Replicates]
    """From a draw of some replicates, and their number."""
    varying: tuple[int, ...] | None = None
    """As for `Job`."""
    sampling: Callable[[Any], tuple[Sampling, np.ndarray]] | None = None
    """For robust errors: that of a draw, and the place in it of each of the batch's rows."""

    def job(self, settings: Settings, count: int) -> Job:
        return Job(self.design.layout, settings, count, self.size, varying=self.varying)

    def between(self, source: Tables | Subjects) -> Between:
        """That of the first replicate serves all."""
        likelihood = self.design.layout.likelihood
        if not likelihood.effects:
            return Between.none(likelihood.size)
        first = self.batch(source.draw(range(1)), 1).dataset(0)
        return Between.of(likelihood, list(first.x), first.weights, self.sampling is not None)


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
    scenario: Scenario,
    model: Model,
    frame: pd.DataFrame,
    weights: np.ndarray | None = None,
    errors: Errors = USUAL,
    origins: np.ndarray | None = None,
) -> Design:
    """`origins` has the row of the scenario's `covariates` that each of the frame's repeats."""
    parsed = formulas.parse(model, tuple(frame.columns))
    for name in parsed.outcomes:
        choose("outcome", name, [outcome.name for outcome in scenario.truth.layout.outcomes])
    # The columns of clusters and surveys are left out of a formula's dot.
    others = dict.fromkeys(errors.names(), Numbers(np.zeros(len(frame))))
    design = build(model, Frame(frame), {} if weights is None else {"": Numbers(weights)}, others)
    if origins is not None and np.ptp(scenario.shares) and _learns(design):
        # center(), scale() and splines must see each row as often as a sample has it.
        counts = _repeats(scenario, origins)[design.positions]
        subjects = build(
            model, Frame(take_rows(frame, design.positions.repeat(counts))), {}, others
        )
        x = [column[counts.cumsum() - 1] for column in subjects.x]
        design = replace(design, layout=subjects.layout, x=x)
    if design.groups:
        _check_groups(design, Frame(scenario.sample(0)), errors)
    return design


def _learns(design: Design) -> bool:
    return any(coding.is_stateful for coding in design.layout.codings) or bool(design.row_dependent)


def _repeats(scenario: Scenario, origins: np.ndarray) -> np.ndarray:
    """Whole numbers in proportion to the shares: a fixed design's own counts, if those are few."""
    most = max(_ROWS_TO_LEARN * len(scenario.shares) // len(origins), 1)
    total = min(scenario.n, most) if scenario.generator is None else most
    return balanced(scenario.covariates, scenario.shares, total).clip(1)[origins]


def _check_groups(design: Design, sample: Frame, errors: Errors) -> None:
    """Refuse the random effects that no outcomes could identify in such a sample."""
    x, size = _coded(design.layout, sample), len(sample)
    y = np.tile(-1 - np.arange(size), (len(design.y), 1))  # These vary within every group.
    groups = whole_groups.read_factors(design.layout, sample)
    design = replace(design, x=x, y=y, weights=None, groups=groups)
    with_groups(design, _complete(errors.read(sample)).sampling)
    check_groups(design)


def _coded(layout: Layout, frame: Frame) -> list[np.ndarray]:
    codes = whole_groups.read_codes(layout, frame)
    return whole_groups.with_codes(layout, layout.code_frame(frame), codes)


def _complete(drawn: Drawn) -> Drawn:
    for name, column in {**drawn.weights, **drawn.required}.items():
        if (missing := column.missing()) is not None and missing.any():
            raise DataError(f"A scenario's covariates must be complete, and {name!r} is not.")
    return drawn


class Tables:
    """A design with few distinct rows: a replicate is a table of counts, whatever its size."""

    def __init__(self, scenario: Scenario, seed: int, errors: Errors) -> None:
        self._scenario, self._seed, self._errors = scenario, seed, errors
        self._frame, self._probabilities = expected_table(scenario, scenario.covariates)

    def draw(self, numbers: range) -> range:
        """The tables themselves are drawn where they are fitted."""
        return numbers

    def frame(self, number: int, look: int | None = None) -> pd.DataFrame:
        """One replicate, with a row per subject."""
        source = Counts(self._scenario.counts.astype(float), self._probabilities)
        (counts,) = source.draw(Seeded(self._seed, range(number, number + 1)).streams()).weights
        return take_rows(self._frame, draws.written_out(counts.astype(int)))

    def analysis(self, model: Model, look: int | None = None) -> Analysis:
        origins = np.indices(self._probabilities.shape)[0].ravel()
        design = design_for(self._scenario, model, self._frame, None, self._errors, origins)
        sampling = (drawn := _complete(self._errors.read(Frame(self._frame)))).sampling
        units = [self._frame[name].to_numpy() for name in self._errors.names()]
        # A model of one outcome of two sees a smaller table.
        codes, first = patterns([*design.x, *design.y, *units], design.size)
        merges = len(first) < design.size
        first = first if merges else np.arange(design.size)
        base = Batch.single([column[first] for column in design.x], design.y[:, first], None)
        totals = self._scenario.counts.astype(float)
        source = Counts(totals, self._probabilities, codes if merges else None)
        tables = Replicates(base, (), source, Seeded(self._seed, range(0)))

        def batch(numbers: range, count: int) -> Batch | Replicates:
            if sampling.survey is None:
                return tables.numbered(numbers)
            counted, (column,) = tables.numbered(numbers).batch(), drawn.weights.values()
            weights = _scaled(column.values[first], np.asarray(counted.weights).reshape(count, -1))
            return replace(counted, weights=weights)

        def of_draw(numbers: range) -> tuple[Sampling, np.ndarray]:
            return sampling, np.tile(first, len(numbers))

        return Analysis(design, len(first), batch, (), of_draw if sampling.robust else None)


def _scaled(weights: np.ndarray, counts: Any = 1) -> np.ndarray:
    """Sampling weights times counts (replicates, rows), with a mean of one in each replicate."""
    totals, sizes = ((each * counts).sum(1, keepdims=True) for each in (weights, weights > 0))
    return (weights * counts * sizes / totals.clip(1e-300)).ravel()


class Draw(NamedTuple):
    numbers: range
    frame: Callable[[], Frame]
    """Made when an analysis first needs it, as the others are."""
    arrivals: Callable[[], np.ndarray]
    """(replicates, subjects): each one's rows, or its whole groups, in a random order."""
    drawn: Callable[[], Drawn]


class Subjects:
    """Any other design: a replicate has a row per subject."""

    def __init__(self, scenario: Scenario, seed: int, errors: Errors) -> None:
        self._scenario, self._seed, self._errors = scenario, seed, errors
        truth = scenario.truth
        cells = every_cell(truth.likelihood.levels)
        # Cycling through the rows and the cells shows an analysis model every level of everything.
        cycle = np.arange(max(len(scenario.covariates), cells.shape[1]))
        self._origins = cycle % len(scenario.covariates)
        covariates = take_rows(scenario.covariates, self._origins)
        self._frame = scenario.with_outcomes(covariates, cells[:, cycle % cells.shape[1]])
        self._sampler = None
        if scenario.generator is None:
            self._fixed = scenario.draw_covariates()
            self._sampler = scenario.response(self._fixed).sampler()
            self._drawn = _complete(errors.read(Frame(self._fixed)))

    def draw(self, numbers: range) -> Draw:
        frame = cache(partial(self._as_frame, numbers))

        def arrivals() -> np.ndarray:
            n, layout = self._scenario.n, self._scenario.truth.layout
            generators = (np.random.default_rng([self._seed, number, 2]) for number in numbers)
            orders = np.array([rng.permutation(n) for rng in generators])
            for i, order in enumerate(orders if self._scenario.group_count else ()):
                groups = outer_groups(layout, frame().data.iloc[i * n : (i + 1) * n])
                order[:] = np.argsort(order[groups], kind="stable")
            return orders

        def drawn() -> Drawn:
            if self._scenario.generator is None:
                return self._drawn
            codes = np.arange(len(numbers)).repeat(self._scenario.n)
            owner = Labels(codes, pd.Index(numbers), "categorical")
            return _complete(self._errors.read_joined(frame(), Weights(), owner))

        return Draw(numbers, frame, cache(arrivals), cache(drawn))

    def frame(self, number: int, look: int | None = None) -> pd.DataFrame:
        """One replicate, or its first subjects to arrive."""
        draw = self.draw(range(number, number + 1))
        return take_rows(draw.frame().data, self._rows(draw, look))

    def analysis(self, model: Model, look: int | None = None) -> Analysis:
        """Of the first `look` subjects to arrive, or of all."""
        whole, n = self._of_all(model), self._scenario.n
        if look is None and self._errors == USUAL:
            return whole

        def places(rows: np.ndarray) -> np.ndarray:
            """In the draw's sampling, which for a fixed design is that of one replicate."""
            return rows % n if self._scenario.generator is None else rows

        def weights(draw: Draw, rows: np.ndarray) -> np.ndarray | None:
            if self._errors.survey is None:
                return None
            (column,) = draw.drawn().weights.values()
            return _scaled(column.values[places(rows)].reshape(-1, look or n))

        @cache
        def weighted_base() -> Batch:
            """One object for all chunks, so that it stays on the device."""
            draw = self.draw(range(1))
            outcomes = whole.batch(draw, 1)
            assert isinstance(outcomes, Replicates)
            return replace(outcomes.base, weights=weights(draw, np.arange(n)))

        def batch(draw: Draw, count: int) -> Batch | Replicates:
            every = whole.batch(draw, count)
            if isinstance(every, Replicates):
                if look is None:
                    return replace(every, base=weighted_base())
                every = every.batch()
            rows = self._rows(draw, look)
            taken = slice(None) if look is None else rows  # A slice copies nothing.
            x = [(c if len(c) == count * n else np.tile(c, count))[taken] for c in every.x]
            return Batch(x, every.y[:, taken], weights(draw, rows), np.full(count, look or n))

        def sampling(draw: Draw) -> tuple[Sampling, np.ndarray]:
            return draw.drawn().sampling, places(self._rows(draw, look))

        varying = whole.varying if look is None else None
        robust = None if self._errors == USUAL else sampling
        return Analysis(whole.design, look or n, batch, varying, robust)

    def _rows(self, draw: Draw, look: int | None) -> np.ndarray:
        count, n = len(draw.numbers), self._scenario.n
        if look is None:
            return np.arange(count * n)
        return (draw.arrivals()[:, :look] + n * np.arange(count)[:, None]).ravel()

    def _of_all(self, model: Model) -> Analysis:
        scenario = self._scenario
        design = design_for(scenario, model, self._frame, None, self._errors, self._origins)
        layout, truth = design.layout, scenario.truth
        if not isinstance(self._sampler, Cells) or any(
            outcome.name in layout.covariates for outcome in truth.layout.outcomes
        ):
            return Analysis(
                design, scenario.n, lambda draw, count: as_batch(layout, draw.frame(), count)
            )
        # Only the outcomes differ between replicates, so they are drawn where they are fitted.
        x = _coded(layout, Frame(self._fixed))
        y = np.zeros((len(design.y), scenario.n), np.int32)
        source = self._sampler._replace(codes=design.y[:, : truth.likelihood.cells], floor=y)
        outcomes = Replicates(
            Batch.single(x, y, None), (OUTCOMES,), source, Seeded(self._seed, range(0))
        )
        return Analysis(
            design, scenario.n, lambda draw, _: outcomes.numbered(draw.numbers), (OUTCOMES,)
        )

    def _as_frame(self, numbers: range) -> Frame:
        scenario, n, sampler = self._scenario, self._scenario.n, self._sampler
        streams = Seeded(self._seed, numbers).streams()
        if sampler is not None:
            covariates = take_rows(self._fixed, np.tile(np.arange(n), len(numbers)))
            codes = sampler.draw(streams).y
        else:
            generators = [np.random.default_rng([self._seed, number, 1]) for number in numbers]
            covariates = scenario.draw_covariates(*generators)
            if scenario.truth.layout.factors:  # Each replicate has groups of its own.
                each = (covariates.iloc[i * n : (i + 1) * n] for i in range(len(numbers)))
                samplers = (scenario.response(rows).sampler() for rows in each)
                codes = np.vstack([s.draw(streams[[i]]).y for i, s in enumerate(samplers)])
            else:
                uniform = variates.uniform(streams, n).reshape(1, -1)
                codes = scenario.response(covariates).sampler().at(uniform)
        codes = codes.swapaxes(0, 1)
        return Frame(scenario.with_outcomes(covariates, codes.reshape(len(codes), -1)))


def as_batch(layout: Layout, frame: Frame, count: int = 1) -> Batch:
    """A frame of that many replicates of one size."""
    y = [o.codes(read_outcome(frame, o.name, None)) for o in layout.outcomes]
    return Batch(_coded(layout, frame), np.stack(y), None, np.full(count, len(frame) // count))


def replicates_of(
    scenario: Scenario, seed: int, errors: Errors = USUAL, in_order: bool = False
) -> Tables | Subjects:
    """A table has no subjects to put `in_order`, nor to be a survey's units."""
    table_rows = len(scenario.covariates) * scenario.truth.likelihood.cells
    independent = scenario.generator is None and not scenario.truth.layout.factors
    is_table = independent and table_rows <= max(scenario.n, 64)
    stages = np.ravel(getattr(errors.survey, "cluster", "")).tolist()
    kind = Tables if is_table and not in_order and None not in stages else Subjects
    return kind(scenario, seed, errors)
