"""Directions in the parameters that some rows say nothing about.

The predictors are linear, so these are null vectors of their designs over the rows and cuts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.linalg

from ordjax.core.coordinates import median_scaling
from ordjax.core.likelihood import Likelihood
from ordjax.core.predictors import Predictor, Term
from ordjax.design.design import stacked
from ordjax.fitting.sandwich import sum_by

_NULL = 1e-7
"""A singular value below this share of the largest is zero."""


def triangular(columns: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """A few rows, among whose columns the same linear relations hold as among these."""
    size, step = len(columns[0]), 8192
    blocks = ([column[i : i + step] for column in columns] for i in range(0, size, step))
    uppers = [np.linalg.qr(stacked(block, len(block[0])).T, mode="r") for block in blocks]
    return np.asarray(np.linalg.qr(np.concatenate(uppers), mode="r"))


def independent(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Which columns are not combinations of those before them."""
    upper, kept = triangular(columns), np.zeros(len(columns), bool)
    for i, column in enumerate(upper.T):
        basis = np.linalg.qr(upper[:, kept])[0]
        rest = column - basis @ (basis.T @ column)
        kept[i] = np.linalg.norm(rest) > _NULL * np.linalg.norm(column)
    return kept


def unidentified(
    likelihood: Likelihood,
    params: np.ndarray,
    x: np.ndarray,
    seen: np.ndarray,
    dropped: np.ndarray | None = None,
) -> np.ndarray:
    """The directions (parameters, count) that move no row of x (columns, rows).

    `seen` (outcomes, rows) tells which outcomes a row has. If a fit has `dropped` some
    parameters as aliased, there is a direction for each.
    """
    directions = [np.empty((likelihood.size, 0))]
    for block in _blocks(likelihood, params, x, seen):
        terms = block.predictor.terms
        count = None if dropped is None else sum(dropped[term.params].sum() for term in terms)
        if count != 0 and block.rows.any():
            directions.append(block.null_directions(triangular(block.columns), count=count))
    return np.hstack(directions)


def of_one_unit(
    likelihood: Likelihood,
    params: np.ndarray,
    x: np.ndarray,
    seen: np.ndarray,
    units: np.ndarray,
    kept: np.ndarray,
) -> np.ndarray:
    """The directions among the `kept` parameters that move the rows of only one unit each."""
    directions = [np.empty((likelihood.size, 0))]
    for block in _blocks(likelihood, params, x, seen):
        upper, members = triangular(block.columns), units[block.rows]
        axes, spreads, rotation = np.linalg.svd(upper, full_matrices=False)
        real = spreads > _NULL * spreads[0]
        orthonormal = block.columns.T @ (rotation[real].T / spreads[real])
        # A combination of columns is zero outside a unit if that unit has all of its leverage.
        leverages = sum_by(members, np.ones(len(members)), (orthonormal**2).sum(1))
        confined = [np.empty((real.sum(), 0))]
        for unit in np.flatnonzero(leverages > 1 - _NULL):
            _, shares, within = np.linalg.svd(orthonormal[members == unit], full_matrices=False)
            confined.append(within[shares**2 > 1 - 1e-10].T)
        if (lone := axes[:, real] @ np.hstack(confined)).size:
            elsewhere = upper - lone @ (lone.T @ upper)
            directions.append(block.null_directions(elsewhere, kept, upper))
    return np.hstack(directions)


class _Block(NamedTuple):
    """One predictor, with the rows that say something about it."""

    predictor: Predictor
    rows: np.ndarray
    columns: np.ndarray
    """A constant, and then its terms' columns, in those rows."""
    constant: np.ndarray
    """For a scale, which has no intercept, the direction that stands in for one."""

    def null_directions(
        self,
        upper: np.ndarray,
        kept: np.ndarray | None = None,
        unprojected: np.ndarray | None = None,
        count: int | None = None,
    ) -> np.ndarray:
        """For rows `upper` that stand for `columns`. By default the design's rank sets `count`."""
        design, directions = self._design(upper)
        sizes = np.linalg.norm(
            design if unprojected is None else self._design(unprojected)[0], axis=0
        )
        free = slice(None) if kept is None else ~directions[~kept].any(0)
        sizes = sizes[free].clip(1)  # A working column that is not constant is at least that long.
        _, spreads, axes = np.linalg.svd(triangular((design[:, free] / sizes).T))
        rank = (spreads > _NULL).sum() if count is None else len(axes) - count
        return np.linalg.qr(directions[:, free] / sizes @ axes[rank:].T)[0]

    def _design(self, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The design over rows and cuts, and each of its columns as a direction."""
        predictor, size = self.predictor, len(self.constant)
        # Intercepts can only cancel patterns over the cuts that other terms make.
        others = [term for term in predictor.terms if term.columns or term.variation != "each"]
        profiles = [_profile(term, predictor.cuts) for term in others]
        patterns = scipy.linalg.orth(np.hstack([np.ones((predictor.cuts, 1)), *profiles]))
        first, designs, directions = 1, [], []
        for term in predictor.terms:
            width = len(term.params) if term in others else patterns.shape[1]
            directions.append(np.zeros((size, width)))
            profile = _profile(term, predictor.cuts) if term in others else patterns
            directions[-1][term.params] = np.eye(width) if term in others else patterns
            columns = upper[:, first : first + term.count] if term.columns else upper[:, :1]
            designs.append(np.kron(columns, patterns.T @ profile))
            first += len(term.columns or ())
        if self.constant.any():
            designs.append(np.kron(upper[:, :1], patterns.T))
            directions.append(self.constant[:, None])
        return np.hstack(designs), np.hstack(directions)


def _profile(term: Term, cuts: int) -> np.ndarray:
    """How each of a column's parameters acts at each cut, as (cuts, width)."""
    if term.variation == "uniform":
        return np.ones((cuts, 1))
    return term.scores.T if term.variation == "scored" else np.eye(cuts)


def _blocks(
    likelihood: Likelihood, params: np.ndarray, x: np.ndarray, seen: np.ndarray
) -> Iterator[_Block]:
    def block(predictor: Predictor, rows: np.ndarray, constant: np.ndarray) -> _Block:
        # A random effect's column repeats a fixed one, but is not aliased with it.
        predictor = replace(
            predictor, terms=tuple(t for t in predictor.terms if t.role != "effect")
        )
        columns = [x[row, rows] for term in predictor.terms for row in term.columns or ()]
        return _Block(predictor, rows, np.array([np.ones(rows.sum()), *columns]), constant)

    none = np.zeros(likelihood.size)
    for margin, rows in zip(likelihood.margins, seen, strict=True):
        yield block(margin.location, rows, none)
        if margin.scale is not None:
            # To add a constant to the log scale is to shrink the whole location.
            located = [index for term in margin.location.terms for index in term.params]
            yield block(margin.scale, rows, -params * np.isin(np.arange(len(params)), located))
    if likelihood.association is not None and (both := seen[0] & seen[-1]).any():
        yield block(likelihood.association, both, none)


def common_aliases(likelihood: Likelihood, x: np.ndarray) -> tuple[int, np.ndarray]:
    """How many parameters these rows leave undetermined, and which parameters take part."""
    coordinates = median_scaling(likelihood, x[:, :: x.shape[1] // 1000 + 1])
    seen = np.ones((len(likelihood.levels), x.shape[1]), bool)
    directions = unidentified(likelihood, np.zeros(likelihood.size), coordinates.apply(x), seen)
    return directions.shape[1], abs(directions).sum(1) > _NULL
