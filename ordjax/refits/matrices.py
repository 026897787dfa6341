"""Data sets that share one design, and differ in their weights or outcomes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ordjax.design import formulas
from ordjax.design.design import Design, build, code_rows
from ordjax.design.frames import Frame, Numbers, read_labels
from ordjax.design.matrix import Matrix
from ordjax.design.outcomes import in_order
from ordjax.design.weights import Weights
from ordjax.errors import DataError
from ordjax.fitting.drawn import Drawn
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import Batch, Job
from ordjax.fitting.sandwich import Sampling
from ordjax.fitting.settings import Settings
from ordjax.fitting.single import fit_design
from ordjax.fitting.warm_start import warm_start
from ordjax.models import Model
from ordjax.refits.blocks import Block
from ordjax.refits.datasets import DataSets, read_alone
from ordjax.refits.fits import Fits
from ordjax.refits.own_fits import fit_each


def fit_weight_columns(
    model: Model, frame: Frame, matrix: Matrix, weights: Weights, drawn: Drawn, settings: Settings
) -> Iterator[Fits]:
    coded = code_rows(model, frame, {}, drawn.required)
    whole = build(model, frame, {}, drawn.required)

    def columns(which: range, rows: np.ndarray | None = whole.rows) -> np.ndarray:
        values = np.ascontiguousarray(matrix.numbers(which, rows).T, float)
        try:
            return np.nan_to_num(weights.checked("", values), copy=weights.keyword != "weights")
        except DataError:
            for name, column in zip(matrix.index[which.start :], values, strict=False):
                weights.checked(name, column)
            raise

    shrinks_factor = settings.shrinks and any(coding.categorical for coding in coded.codings)
    differ = coded.learns or whole.layout.many_levels or shrinks_factor or whole.groups
    if not (drawn.sampling.robust or differ):
        # Then the data sets are refits of all the rows, and can start from their fit.
        fit, count = fit_design(Fitted, whole, settings), len(matrix.index)
        job = Job(whole.layout, settings, count, whole.size, varying=())
        arguments = warm_start(fit, np.arange(whole.size), count)

        def refit(which: range) -> Fits:
            values = columns(which)
            batch = Batch.repeated(whole.x, whole.y, values.ravel(), len(which))
            keys = matrix.index[which.start : which.stop]
            block = Block.of(whole.layout, job.solve(batch, **arguments), keys)
            return Fits([block], notes=whole.notes)

        yield from job.map(refit, range(count))
        return

    def design_of(first: int, number: int) -> tuple[Design, Sampling]:
        (values,) = columns(range(first + number, first + number + 1), None)
        return drawn._replace(weights={"": Numbers(values)}).design(model, frame)

    # A value in a row without weight is a level all the same, so all have the whole frame's.
    outcomes = [o.labels(codes) for o, codes in zip(whole.layout.outcomes, whole.y, strict=True)]
    for which in matrix.bundles():
        tiled = [each._replace(codes=np.tile(each.codes, len(which))) for each in outcomes]
        keys, sizes = matrix.index[which.start : which.stop], np.full(len(which), whole.size)
        own_design = partial(design_of, which.start)
        datasets = DataSets(
            coded,
            keys,
            sizes,
            tiled,
            columns(which).ravel(),
            None,
            None,
            own_design,
            drawn.sampling,
        )
        yield from fit_each(datasets, settings)


def fit_outcome_columns(
    model: Model, frame: Frame, matrices: list[Matrix], drawn: Drawn, settings: Settings
) -> Iterator[Fits]:
    parsed = formulas.parse(model, frame.names)
    names, count = parsed.outcomes, len(matrices[0].index)
    if len(matrices) != len(names) or any(len(matrix.index) != count for matrix in matrices):
        raise DataError(
            "outcomes must be a matrix, or for two outcomes a pair of equal width; the model has "
            f"{len(names)}."
        )
    coded = code_rows(model, frame, drawn.weights, drawn.required, with_outcomes=False)
    coded, every_row = replace(coded, notes=coded.notes + drawn.notes), np.arange(len(frame))
    cases = coded.cases
    kept = np.isin(every_row, every_row if coded.cases.rows is None else coded.cases.rows)

    def design_of(first: int, number: int) -> tuple[Design, Sampling]:
        which = range(first + number, first + number + 1)
        outcomes = {name: m.series(which).array for name, m in zip(names, matrices, strict=True)}
        part = frame.take([*cases.covariates, *parsed.grouping], every_row, outcomes)
        return read_alone(model, part, drawn, every_row)

    for which in matrices[0].bundles(*matrices[1:]):
        outcomes = [
            in_order(name, read_labels(name, matrix.series(which)), margin.levels)
            for name, matrix, margin in zip(names, matrices, model.margins, strict=True)
        ]
        owner = np.arange(len(which)).repeat(len(frame) - cases.size)
        complete = np.tile(kept, len(which))
        datasets = DataSets(
            coded,
            matrices[0].index[which.start : which.stop],
            np.full(len(which), cases.size),
            [each.take(complete) for each in outcomes],
            None if cases.weights is None else np.tile(cases.weights, len(which)),
            None,
            (owner, [each.codes[~complete] for each in outcomes]),
            partial(design_of, which.start),
            drawn.sampling,
        )
        yield from fit_each(datasets, settings)
