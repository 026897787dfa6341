"""Refits of a fit's own rows under other weights or outcomes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.backend.batch import Batch
from ordjax.core.likelihood import every_cell
from ordjax.design.design import Design
from ordjax.design.grouping import group_codes, patterns
from ordjax.errors import ModelError
from ordjax.estimation.solution import Solution
from ordjax.fitting.fitted import Fitted
from ordjax.refits import draws
from ordjax.refits.fits import Fits
from ordjax.refits.guesses import guesser, near
from ordjax.refits.work import chunks, solve_chunks


class Units(NamedTuple):
    """What is resampled: clusters, or the observations of the rows, with equal rows merged."""

    rows: np.ndarray
    """The fit's rows that are refitted."""
    unit: np.ndarray
    """The unit of each."""
    share: np.ndarray
    """The weight that each gets from one copy of its unit."""
    copies: np.ndarray
    """How many copies of each unit the data have."""
    strata: np.ndarray
    clustered: bool

    def weights(self, copies: np.ndarray) -> np.ndarray:
        """The rows' weights (lanes, rows) for other numbers of copies (lanes, units)."""
        by_row = copies[:, self.unit] if self.clustered else copies
        return np.multiply(by_row, self.share, dtype=float)


def units(
    fit: Fitted, purpose: str, cluster: Any = None, strata: Any = None, merge: bool = True
) -> Units:
    design = fit.design
    every = np.arange(design.size)
    clusters = fit.sampling.clusters if cluster is None else group_codes(design, cluster, "cluster")
    layers = stratum_codes(design, strata)
    if clusters is None:
        repeats = draws.counts(fit, purpose)
        share = design.frequencies() / repeats
        codes = first = every
        if merge:
            codes, first = patterns([*design.x, *design.y, layers, share], design.size)
        copies = np.bincount(codes, repeats).astype(np.int64)
        return Units(first, np.arange(len(first)), share[first], copies, layers[first], False)
    if strata is None:
        unit, first = clusters, np.unique(clusters, return_index=True)[1]
    else:
        # A cluster's label need only be distinct within its stratum.
        unit, first = patterns([layers, clusters], design.size)
        if fit.sampling.clusters is not None and len(first) > clusters.max() + 1:
            raise ModelError(
                "Some of the fit's clusters lie in several strata. Each must lie in one."
            )
    copies = np.ones(len(first), np.int64)
    return Units(every, unit, design.frequencies(), copies, layers[first], True)


def stratum_codes(design: Design, strata: Any) -> np.ndarray:
    return np.zeros(design.size, int) if strata is None else group_codes(design, strata, "strata")


def redraw(units: Units, rng: np.random.Generator, count: int) -> np.ndarray:
    """Copies (count, units), drawn with replacement within each stratum."""
    size, total = len(units.copies), units.copies.sum()
    # With many copies of each unit, drawing their counts is quicker than drawing every copy.
    if total > 8 * size:
        copies = np.empty((count, size))
        for members in pd.Series(units.strata).groupby(units.strata).indices.values():
            own = units.copies[members]
            copies[:, members] = rng.multinomial(own.sum(), own / own.sum(), count)
        return copies
    if not units.strata.any():
        chosen: Any = rng.integers(total, size=(count, total), dtype=np.int32)
        chosen = chosen if total == size else np.repeat(np.arange(size), units.copies)[chosen]
    else:
        order = np.argsort(units.strata, kind="stable")
        pool = np.repeat(order, units.copies[order])
        sizes = np.bincount(units.strata, units.copies).astype(int)
        starts = np.repeat(np.cumsum(sizes) - sizes, sizes)
        chosen = pool[starts + rng.integers(np.repeat(sizes, sizes), size=(count, total))]
    slots = chosen + size * np.arange(count)[:, None]
    return np.bincount(slots.ravel(), minlength=count * size).reshape(count, size)


def reweighted(
    fit: Fitted, units: Units, lanes: range, copies: Callable[[range], np.ndarray]
) -> Iterator[tuple[range, Solution]]:
    """The fit with other numbers of copies of the units."""
    x = [column[units.rows] for column in fit.design.x]
    y = fit.design.y[:, units.rows]

    def batch(own: range) -> Batch:
        return Batch.repeated(x, y, units.weights(copies(own)).ravel(), len(own))

    parts = chunks(fit.likelihood, lanes, len(units.rows), own=())
    options = guesser(fit, units.rows, len(lanes))
    return solve_chunks(fit.layout, fit.settings, parts, batch, options)


def resimulated(fit: Fitted, lanes: range, seed: int) -> Iterator[tuple[range, Solution]]:
    """The fit of outcomes drawn from itself. Outcomes that were missing stay so."""
    if fit.sampling.robust:
        raise ModelError(
            "A parametric bootstrap assumes the model and independent rows, which this fit does "
            "not. Leave out parametric=True, to resample its rows or clusters."
        )
    design = fit.design
    levels = np.array(fit.likelihood.levels, np.int32)[:, None]
    cells = fit.likelihood.cells
    missing = design.y == levels
    codes, first = patterns([*design.x, *missing], design.size)
    totals = np.bincount(codes, draws.counts(fit, "A bootstrap")).astype(np.int64)
    as_table = len(first) * cells < totals.sum()
    rows = first.repeat(cells) if as_table else first[draws.written_out(totals)]
    x = [column[rows] for column in design.x]
    if as_table:
        chances = draws.valid_probabilities(fit, fit.rows().x[:, first])
        y = np.where(
            missing[:, rows], levels, np.tile(every_cell(fit.likelihood.levels), len(first))
        )
    else:
        sample = draws.outcome_sampler(fit, fit.standardised(x, len(rows)))

    def batch(own: range) -> Batch:
        sizes = np.full(len(own), len(rows))
        if as_table:
            return Batch(x, y, draws.tables(seed, own, totals, chances).ravel(), sizes)
        drawn = sample(draws.uniform(seed, own, len(rows)))
        return Batch(x, np.where(np.tile(missing[:, rows], len(own)), levels, drawn), None, sizes)

    parts = chunks(fit.likelihood, lanes, len(rows), own=() if as_table else None)
    return solve_chunks(fit.layout, fit.settings, parts, batch, near(fit))


def as_fits(fit: Fitted, solution: Solution, index: pd.Index) -> Fits:
    """A parameter that stands in for a lost column has another meaning now, and is NaN."""
    params = np.where(solution.confounded, np.nan, solution.params)
    se = np.where(solution.confounded, np.nan, solution.se)
    return Fits.of(fit.layout, solution._replace(params=params, se=se), index, shown=fit.shown)
