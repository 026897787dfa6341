"""Data sets that are groups of the rows of one frame."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ordjax.backend.batch import Batch
from ordjax.design.complete_cases import read_weights
from ordjax.design.design import Design, build
from ordjax.design.frames import Frame, Labels
from ordjax.design.row_dependent import row_dependent_terms
from ordjax.estimation.solution import CONVERGED, Overrides
from ordjax.fitting.settings import Settings
from ordjax.models import Model
from ordjax.refits.fits import Fits
from ordjax.refits.work import Chunk, chunks, solve_chunks

_PILOT = 12


def fit_groups(
    model: Model, frame: Frame, groups: Mapping[str, Labels], weights: Any, settings: Settings
) -> Iterator[Fits]:
    """The fits, chunk by chunk. Data sets of like size go together."""
    (labels,) = groups.values()
    design = build(model, frame, read_weights(frame, weights), groups)
    sizes, classes, order, rows = _by_size(design.kept(labels.codes), len(labels.levels))
    ends = np.concatenate([[0], np.cumsum(sizes)])

    def batch(lanes: range) -> Batch:
        span = slice(ends[lanes.start], ends[lanes.stop])
        return _batch(design, span if rows is None else rows[span], sizes[lanes.start : lanes.stop])

    edges = np.flatnonzero(np.diff(classes, prepend=-1, append=np.inf))
    parts = []
    for first, end in pairwise(edges):
        own = sizes[first:end]
        parts += chunks(
            design.layout.likelihood, range(first, end), int(own.mean()), int(own.max())
        )
    options = Overrides(guess=_typical(design, settings, parts, batch))
    for lanes, solution in solve_chunks(design.layout, settings, parts, batch, options):
        yield Fits.of(design.layout, solution, labels.levels[order[lanes]], design.notes)


def _by_size(codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
    """The groups in classes of like size: their sizes, classes and numbers, and their rows.

    The rows are None if they are in that order already.
    """
    grouped = (codes[1:] >= codes[:-1]).all()
    if grouped:
        sizes = np.diff(np.searchsorted(codes, np.arange(count + 1, dtype=codes.dtype)))
    else:
        sizes = np.bincount(codes, minlength=count)
    classes = np.ceil(np.log2(np.maximum(sizes, 8)) / 2) * (sizes.max() > 2 * sizes.min())
    order, rows = np.argsort(classes, kind="stable"), None
    if classes.any() or not grouped:
        rows = np.argsort(np.argsort(order).astype(np.min_scalar_type(count))[codes], kind="stable")
    return sizes[order], classes[order], order, rows


def _batch(design: Design, rows: Any, sizes: np.ndarray) -> Batch:
    if not sizes.any():  # A batch needs rows, so each of these gets one of no weight.
        return Batch.repeated([x[:1] for x in design.x], design.y[:, :1], np.zeros(1), len(sizes))
    y, weights = design.y[:, rows], None if design.weights is None else design.weights[rows]
    if not (
        any(coding.is_stateful for coding in design.layout.codings) or row_dependent_terms(design)
    ):
        return Batch([column[rows] for column in design.x], y, weights, sizes)
    # As in a fit of its own, each data set gets its own centres, scales and knots.
    x, positions = np.zeros((len(design.x), y.shape[1])), np.arange(design.size)[rows]
    for end, size in zip(np.cumsum(sizes), sizes, strict=True):
        own = {
            name: column.take(positions[end - size : end])
            for name, column in design.covariates.items()
        }
        try:
            x[:, end - size : end] = design.layout.code(own, size, relearn=True)
        except ValueError:
            # Too few distinct values to learn from: the basis of all the data sets will do.
            x[:, end - size : end] = [column[positions[end - size : end]] for column in design.x]
    return Batch(x, y, weights, sizes)


def _typical(
    design: Design, settings: Settings, parts: Sequence[Chunk], batch: Any
) -> np.ndarray | None:
    """The mean estimate of a few data sets, if they agree well enough for it to save a step."""
    lanes, plan, _ = max(parts, key=lambda chunk: len(chunk.lanes))
    if (
        sum(len(chunk.lanes) for chunk in parts) < 20 * _PILOT
        or not plan.on_cpu
        or design.layout.likelihood.can_have_several_maxima
    ):
        return None
    ((_, pilot),) = solve_chunks(design.layout, settings, [Chunk(lanes[:_PILOT], plan)], batch)
    good = (pilot.status == CONVERGED) & ~pilot.dropped.any(1)
    if good.sum() < _PILOT / 2:
        return None
    median = np.median(pilot.params[good], axis=0)
    close = np.median(abs(pilot.params[good] - median) / pilot.se[good], axis=0).max() < 3
    return pilot.params[good].mean(0)[None] if close else None
