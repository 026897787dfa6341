"""`fit_many`: one model, many data sets."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.frames import Frame
from ordjax.design.grouping import names_columns, read_groups
from ordjax.design.matrix import Matrix
from ordjax.design.references import Reference
from ordjax.design.weights import Weights
from ordjax.errors import ModelError, checks_keywords
from ordjax.fitting.settings import Settings
from ordjax.models import Model, as_model
from ordjax.penalties import Penalty
from ordjax.refits.by_group import fit_frames, fit_groups
from ordjax.refits.errors_of_many import Errors
from ordjax.refits.fits import Fits
from ordjax.refits.matrices import fit_outcome_columns, fit_weight_columns
from ordjax.refits.progress import with_progress
lazy from ordjax.fitting.survey import Survey


@checks_keywords
def fit_many(
    model: Model | str,
    data: Any,
    by: Any = None,
    *,
    weights: Any = None,
    fractional_weights: Any = None,
    sampling_weights: Any = None,
    outcomes: Any = None,
    robust: bool = False,
    cluster: Any = None,
    survey: Survey | None = None,
    constrain: bool = True,
    penalty: Penalty | None = None,
    chunked: bool = False,
    progress: bool | None = None,
) -> Any:
    """Fit a model to each of many data sets, as `fit` would fit each by itself.

    Args:
        model: A formula, a `Cumulative` or a `GlobalOdds`.
        data: A frame; or the data sets themselves, as a list, a mapping or an iterator of frames.
        by: The column or columns whose values tell the frame's data sets apart.
        weights: Counts. A matrix, with a row per data row, makes a data set of each column.
        fractional_weights: As for `fit`, or a matrix.
        sampling_weights: As for `fit`, or a matrix.
        outcomes: A matrix whose columns stand in turn for the outcome; a pair for two outcomes.
        robust: As for `fit`.
        cluster: As for `fit`. Data sets may share their clusters' labels.
        survey: The design of the frame, of which each group of `by` is a domain; or that of each
            of several frames.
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
    given = Weights.of(weights, fractional_weights, sampling_weights)
    ways = [several, by is not None, np.ndim(given.given) == 2, outcomes is not None]
    if sum(ways) != 1:
        raise ModelError(
            "Give the data sets in exactly one way: by=, several frames, a matrix of weights=, "
            "or outcomes=."
        )
    errors = Errors(robust, cluster, survey)
    if several:
        keys, parts = None, fit_frames(model, data, given, errors, settings)
        total = len(data) if hasattr(data, "__len__") else None
    else:
        keys, parts = _fit_one_frame(
            model, Frame(data, keep=chunked), by, given, errors, outcomes, settings
        )
        total = len(keys)
    parts = with_progress(_unless_all_refused(parts), total, progress)
    if chunked:
        return _with_first_references(parts)
    fits = Fits.concat(parts)
    fits = fits if keys is None else fits.in_order_of(keys)
    fits.warn_of_failures()
    return fits


def _unless_all_refused(parts: Iterator[Fits]) -> Iterator[Fits]:
    """Raise the first refusal if no data set could be fitted."""
    error, fitted = None, False
    for part in parts:
        fitted = fitted or any(block.layout for block in part.blocks)
        error = error or next((block.source for block in part.blocks if block.source), None)
        yield part
    if error and not fitted:
        raise error


def _with_first_references(parts: Iterator[Fits]) -> Iterator[Fits]:
    """Chunks whose columns mean what they meant in the chunks before."""
    settled: dict[str, Reference] = {}
    for part in parts:
        settled = part.references | settled
        yield replace(part, settled=settled)


def _is_several_frames(data: Any) -> bool:
    if hasattr(data, "columns"):
        return False
    # A mapping may instead hold the columns of one frame.
    return not isinstance(data, Mapping) or all(hasattr(each, "columns") for each in data.values())


def _fit_one_frame(
    model: Model,
    frame: Frame,
    by: Any,
    weights: Weights,
    errors: Errors,
    outcomes: Any,
    settings: Settings,
) -> tuple[pd.Index, Iterator[Fits]]:
    """The labels of the data sets that a frame holds, and their fits."""
    if by is None and outcomes is None:
        if errors.survey is not None:
            raise ModelError(
                "A survey has its own weights. Give replicate weights inside oj.Survey."
            )
        matrix = Matrix(frame, weights.given, weights.keyword)
        drawn = errors.read(frame, weights._replace(given=None))
        return matrix.index, fit_weight_columns(model, frame, matrix, weights, drawn, settings)
    drawn = errors.read(frame, weights)
    if by is not None:
        groups = read_groups(frame, by)
        (labels,) = groups.values()
        if names_columns(frame, by):  # A formula's dot leaves out each of them.
            drawn = drawn._replace(required=drawn.required | dict.fromkeys(by, labels))
            groups = {by[0]: labels}
        return labels.levels, fit_groups(model, frame, groups, drawn, settings)
    is_pair = isinstance(outcomes, tuple | list) and len(model.margins) == 2
    matrices = [Matrix(frame, each, "outcomes") for each in (outcomes if is_pair else [outcomes])]
    return matrices[0].index, fit_outcome_columns(model, frame, matrices, drawn, settings)
