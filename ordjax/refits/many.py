"""`fit_many`: one model, many data sets."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.frames import Frame, Labels
from ordjax.design.grouping import read_groups
from ordjax.errors import DataError, ModelError, checks_keywords
from ordjax.fitting.settings import Settings
from ordjax.models import Model, as_model
from ordjax.penalties import Penalty
from ordjax.refits.fits import Fits
from ordjax.refits.groups import fit_groups
from ordjax.refits.matrices import Matrix, fit_outcome_columns, fit_weight_columns
from ordjax.refits.work import with_progress

_ROWS_PER_BUNDLE = 500_000


@checks_keywords
def fit_many(
    model: Model | str,
    data: Any,
    by: Any = None,
    *,
    weights: Any = None,
    outcomes: Any = None,
    constrain: bool = True,
    penalty: Penalty | None = None,
    chunked: bool = False,
    progress: bool | None = None,
) -> Any:
    """Fit a model to each of many data sets, with the estimator of `fit`.

    Args:
        model: A formula, a `Cumulative` or a `GlobalOdds`.
        data: A frame; or the data sets themselves, as a list, a mapping or an iterator of frames.
        by: The column or columns whose values tell the frame's data sets apart.
        weights: Frequency weights. A matrix, with a row per data row, makes a data set of each
            column.
        outcomes: A matrix whose columns stand in turn for the outcome; a pair for two outcomes.
        constrain: As for `fit`.
        penalty: As for `fit`.
        chunked: Return an iterator of `Fits`, a chunk of data sets at a time.
        progress: Show a progress bar. By default it appears after two seconds.

    Returns:
        `Fits`. A data set that fails has its own status, and does not affect the others.
    """
    model = as_model(model)
    settings = Settings(constrain, penalty)
    several = _is_several_frames(data)
    ways = [several, by is not None, np.ndim(weights) == 2, outcomes is not None]
    if sum(ways) != 1:
        raise ModelError(
            "Give the data sets in exactly one way: by=, several frames, a matrix of weights=, "
            "or outcomes=."
        )
    if several:
        index, parts = None, _fit_frames(model, data, weights, settings)
        total = len(data) if hasattr(data, "__len__") else None
    else:
        index, parts = _fit_one_frame(model, Frame(data), by, weights, outcomes, settings)
        total = len(index)
    parts = with_progress(parts, total, progress)
    if chunked:
        return parts
    fits = _in_order(Fits.concat(parts), index)
    fits.warn_of_failures()
    return fits


def _is_several_frames(data: Any) -> bool:
    if hasattr(data, "columns"):
        return False
    # A mapping may instead hold the columns of one frame.
    return not isinstance(data, Mapping) or all(hasattr(own, "columns") for own in data.values())


def _fit_one_frame(
    model: Model, frame: Frame, by: Any, weights: Any, outcomes: Any, settings: Settings
) -> tuple[pd.Index, Iterator[Fits]]:
    """The labels of the data sets that a frame holds, and their fits."""
    if by is not None:
        groups = read_groups(frame, by)
        (labels,) = groups.values()
        return labels.levels, fit_groups(model, frame, groups, weights, settings)
    if outcomes is None:
        matrix = Matrix(frame, weights, "weights")
        return matrix.index, fit_weight_columns(model, frame, matrix, settings)
    is_pair = isinstance(outcomes, tuple | list) and len(model.margins) == 2
    matrices = [Matrix(frame, own, "outcomes") for own in (outcomes if is_pair else [outcomes])]
    return matrices[0].index, fit_outcome_columns(model, frame, matrices, weights, settings)


def _in_order(fits: Fits, index: pd.Index | None) -> Fits:
    if index is None or fits.table.index.equals(index):
        return fits
    order = fits.table.index.get_indexer(index)
    return replace(
        fits, params=fits.params.iloc[order], se=fits.se.iloc[order], table=fits.table.iloc[order]
    )


def _fit_frames(
    model: Model, frames: Iterable[Any], weights: Any, settings: Settings
) -> Iterator[Fits]:
    """Frames are read a bundle at a time, and each bundle is fitted as the groups of one frame."""
    if not (weights is None or isinstance(weights, str)):
        raise ModelError("With several frames, weights must name a column of theirs.")
    bundle: dict[Any, Any] = {}
    rows = 0
    for key, frame in frames.items() if isinstance(frames, Mapping) else enumerate(frames):
        if not hasattr(frame, "columns"):
            raise DataError(
                f"Data set {key!r} is a {type(frame).__name__}, not a pandas or polars DataFrame."
            )
        if rows >= _ROWS_PER_BUNDLE:
            yield _fit_bundle(model, bundle, weights, settings)
            bundle, rows = {}, 0
        bundle[key] = frame
        rows += len(frame)
    if not bundle:
        raise DataError("There are no data sets to fit.")
    yield _fit_bundle(model, bundle, weights, settings)


def _fit_bundle(model: Model, bundle: dict[Any, Any], weights: Any, settings: Settings) -> Fits:
    frames, index = list(bundle.values()), pd.Index(list(bundle))
    if isinstance(frames[0], pd.DataFrame):
        together = pd.concat(frames, ignore_index=True)
    else:
        together = sys.modules["polars"].concat(frames, how="diagonal_relaxed")
    labels = Labels(np.repeat(np.arange(len(frames)), list(map(len, frames))), index, "categorical")
    parts = fit_groups(model, Frame(together), {"data set": labels}, weights, settings)
    return _in_order(Fits.concat(parts), index)
