"""Data sets that are groups of the rows of one frame, or frames of their own."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design import formulas
from ordjax.design.design import Design, code_rows
from ordjax.design.frames import Frame, Labels
from ordjax.design.outcomes import read_outcome
from ordjax.design.weights import Weights
from ordjax.errors import DataError, ModelError, NothingToFitError, UnusableRowsError, listed
from ordjax.fitting.drawn import Drawn
from ordjax.fitting.jobs import ONE_LEVEL
from ordjax.fitting.sandwich import Sampling
from ordjax.fitting.settings import Settings
from ordjax.models import Model
from ordjax.refits.blocks import REFUSED, Block
from ordjax.refits.datasets import DataSets, read_alone
from ordjax.refits.errors_of_many import Errors
from ordjax.refits.fits import Fits
from ordjax.refits.own_fits import fit_each

_ROWS_PER_BUNDLE = 500_000


def fit_groups(
    model: Model, frame: Frame, groups: Mapping[str, Labels], drawn: Drawn, settings: Settings
) -> Iterator[Fits]:
    (labels,) = groups.values()
    try:
        coded = code_rows(model, frame, drawn.weights, {**drawn.required, **groups})
    except UnusableRowsError as error:
        return _with_refusals(error, model, frame, groups, drawn, settings)
    coded = replace(coded, notes=coded.notes + drawn.notes)
    cases, count = coded.cases, len(labels.levels)
    owner, rows = labels.codes if cases.rows is None else labels.codes[cases.rows], None
    if (owner[1:] >= owner[:-1]).all():
        sizes = np.diff(np.searchsorted(owner, np.arange(count + 1, dtype=owner.dtype)))
    else:
        sizes = np.bincount(owner, minlength=count)
        rows = np.argsort(owner.astype(np.min_scalar_type(count)), kind="stable")
    members = cache(lambda: pd.RangeIndex(len(frame)).groupby(labels.codes))

    left_out = None
    if cases.rows is not None:
        dropped = labels.codes >= 0
        dropped[cases.rows] = False
        margins = zip(coded.outcomes, model.margins, strict=True)
        codes = [read_outcome(frame, name, margin.levels).codes for name, margin in margins]
        left_out = labels.codes[dropped], [each[dropped] for each in codes]

    grouping = formulas.parse(model, frame.names).grouping

    def design_of(number: int) -> tuple[Design, Sampling]:
        positions = members()[number].to_numpy()
        part = frame.take([*cases.covariates, *grouping, *coded.outcomes], positions, {})
        return read_alone(model, part, drawn, positions)

    order = slice(None) if rows is None else rows
    outcomes = [each.take(order) for each in cases.outcomes]
    stacked = None if cases.weights is None else cases.weights[order]
    datasets = DataSets(
        coded, labels.levels, sizes, outcomes, stacked, rows, left_out, design_of, drawn.sampling
    )
    return fit_each(datasets, settings)


def _with_refusals(
    error: UnusableRowsError,
    model: Model,
    frame: Frame,
    groups: Mapping[str, Labels],
    drawn: Drawn,
    settings: Settings,
) -> Iterator[Fits]:
    """Refuse the groups that hold unusable rows, and fit the others."""
    ((name, labels),) = groups.items()
    faulty = np.isin(np.arange(len(labels.levels)), labels.codes[error.positions])
    keys, rest = labels.levels[faulty], np.flatnonzero(~faulty[labels.codes] | (labels.codes < 0))
    block = Block.unfitted(keys, REFUSED)._replace(source=error)
    refused = Fits([block], notes=[f"Data sets {listed(keys)}: {error}"])
    if faulty.all():
        return iter([refused])
    others = {name: labels.take(rest).recoded(labels.levels[~faulty])}
    fits = fit_groups(model, frame.take(frame.names, rest, {}), others, drawn.take(rest), settings)
    return chain([refused], fits)


def fit_frames(
    model: Model, frames: Iterable[Any], weights: Weights, errors: Errors, settings: Settings
) -> Iterator[Fits]:
    """Frames are read some at a time. Those whose columns have the same types are joined."""
    if not (weights.given is None or isinstance(weights.given, str)):
        raise ModelError(f"With several frames, {weights.keyword} must name a column of theirs.")
    errors.require_names()
    bundles: dict[Any, dict[Any, Any]] = {}
    keys: list[Any] = []
    rows = 0

    def fitted() -> Fits:
        parts = (
            part
            for each in bundles.values()
            for part in _fit_bundle(model, each, weights, errors, settings)
        )
        return Fits.concat(parts).in_order_of(pd.Index(keys))

    for key, frame in frames.items() if isinstance(frames, Mapping) else enumerate(frames):
        if not hasattr(frame, "columns"):
            raise DataError(
                f"Data set {key!r} is a {type(frame).__name__}, not a pandas or polars DataFrame."
            )
        if rows >= _ROWS_PER_BUNDLE:
            yield fitted()
            bundles, keys, rows = {}, [], 0
        # An iterator may hand over one frame again and again, with other values each time.
        if not isinstance(frames, Collection):
            frame = deepcopy(frame)
        kind = _types(model, frame, {weights.given, *errors.names()})
        bundles.setdefault(kind if errors.can_be_joined else len(keys), {})[key] = frame
        keys.append(key)
        rows += len(frame)
    if not keys:
        raise DataError("There are no data sets to fit.")
    yield fitted()


def _types(model: Model, frame: Any, others: set[Any]) -> tuple[Any, ...]:
    """All that joining frames could change about the columns that the model reads."""
    names = tuple(map(str, frame.columns))
    parsed = formulas.parse(model, names)
    read = {*parsed.outcomes, *parsed.grouping, *formulas.variables(parsed.sides, names), *others}
    # Unordered categorical types are equal whatever the order of their categories.
    types = (
        (dtype.ordered, *dtype.categories) if isinstance(dtype, pd.CategoricalDtype) else dtype
        for dtype in frame.dtypes
    )
    return type(frame), *(pair for pair in zip(names, types, strict=True) if pair[0] in read)


def _fit_bundle(
    model: Model, bundle: dict[Any, Any], weights: Weights, errors: Errors, settings: Settings
) -> list[Fits]:
    frames, keys = list(bundle.values()), pd.Index(list(bundle))
    if isinstance(frames[0], pd.DataFrame):
        together = pd.concat(frames, ignore_index=True)
    else:
        together = sys.modules["polars"].concat(frames, how="diagonal_relaxed")
    labels = Labels(np.repeat(np.arange(len(frames)), list(map(len, frames))), keys, "categorical")
    try:
        frame = Frame(together)
        drawn = errors.read_joined(frame, weights, labels)
        return list(fit_groups(model, frame, {"data set": labels}, drawn, settings))
    except NothingToFitError as error:
        return [Fits([Block.unfitted(keys, ONE_LEVEL)], notes=[str(error)])]
    except DataError as error:
        raise DataError(f"{error} This concerns the data sets {listed(keys)}.") from None
