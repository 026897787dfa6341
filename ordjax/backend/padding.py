"""Rounding a model up to a few standard shapes, so that different models share a compilation.

The extra columns are zero and the extra levels absent, and their parameters are not free.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ordjax.backend.problem import Problem, SolveResult
from ordjax.core.derivatives import Derivatives
from ordjax.core.information import Information
from ordjax.core.likelihood import BANDED_FROM, Likelihood
from ordjax.core.predictors import Predictor, Term


class Padding(NamedTuple):
    likelihood: Likelihood
    """The padded one."""
    original: Likelihood
    params: np.ndarray
    """Where the original parameters lie in the padded ones."""
    columns: np.ndarray
    """Where the original rows of x lie in the padded x."""
    blanks: np.ndarray
    """The other rows of the padded x."""

    def widen(self, problems: Problem) -> Problem:
        """The same problems for the padded likelihood."""
        if len(self.params) == self.likelihood.size:
            return problems
        size, band, criterion = self.likelihood.size, self.likelihood.band, problems.criterion
        dense = self.params[self.original.band :] - band

        def placed(values: np.ndarray, size: int, *index: np.ndarray) -> np.ndarray:
            wide: Any = np.zeros((len(values), *[size] * len(index)), values.dtype)
            wide[:, *index] = values
            return wide

        return Problem(
            placed(problems.start, size, self.params),
            placed(problems.guess, size, self.params),
            criterion._replace(
                free=placed(criterion.free, size, self.params),
                max_abs_x=placed(criterion.max_abs_x, size, self.params),
                penalty=placed(criterion.penalty, size - band, dense[:, None], dense),
                linear_term=placed(criterion.linear_term, size - band, dense),
            ),
            tuple(map(_wider_level_maps, problems.level_maps, self.likelihood.levels)),
        )

    def narrow(self, result: SolveResult) -> SolveResult:
        """The same result for the original likelihood."""
        if len(self.params) == self.likelihood.size:
            return result
        endpoint, (loglik, gradient, information), slack = result
        kept, band = self.params, slice(self.original.band)
        dense = kept[self.original.band :] - self.likelihood.band
        # Many levels are padded in the band alone, and their long arrays need no reordering.
        columns = slice(None) if len(dense) == information.dense_block.shape[1] else dense
        information = Information(
            information.diagonal[:, band],
            information.off_diagonal[:, band],
            information.border[:, band][..., columns],
            information.dense_block[:, dense[:, None], dense],
        )
        endpoint = endpoint._replace(
            params=endpoint.params[:, kept],
            step=endpoint.step[:, kept],
            cov_factor=endpoint.cov_factor.take(kept, 1)[..., columns],
            band_variance=endpoint.band_variance[:, band],
        )
        return SolveResult(endpoint, Derivatives(loglik, gradient[:, kept], information), slack)


def _wider_level_maps(level_maps: np.ndarray, levels: int) -> np.ndarray:
    """The old code for a missing outcome becomes an absent level, which means the same."""
    old = level_maps.shape[-1] - 1
    return np.where(level_maps == old, levels, level_maps)[..., np.arange(levels + 1).clip(max=old)]


@lru_cache(64)
def pad(likelihood: Likelihood, generously: bool) -> Padding:
    """A band is always rounded up, since its levels change with the rows. The rest on request."""
    locations = [margin.location for margin in likelihood.margins]
    params: list[np.ndarray] = []
    columns: list[int] = []
    size = rows = 0

    def next_rows(used: int, count: int) -> range:
        nonlocal rows
        columns.extend(range(rows, rows + used))
        return range(rows, rows := rows + count)

    def wider_term(term: Term, added_cuts: int) -> Term:
        nonlocal size
        width = term.width + (added_cuts if term.variation == "each" else 0)
        count = _column_count(term) if generously else term.count
        params.append(size + width * np.arange(term.count)[:, None] + np.arange(term.width))
        scores = term.scores
        return replace(
            term,
            columns=term.columns and next_rows(term.count, count),
            params=range(size, size := size + count * width),
            scores=None if scores is None else np.pad(scores, [(0, 0), (0, added_cuts)], "edge"),
        )

    def wider(predictor: Predictor) -> Predictor:
        cuts = predictor.cuts
        if predictor in locations:
            cuts = _levels(likelihood, cuts + 1, generously) - 1
        terms = tuple(wider_term(term, cuts - predictor.cuts) for term in predictor.terms)
        return Predictor(cuts, terms, None if predictor.offset is None else next_rows(1, 1)[0])

    padded = _with_predictors(likelihood, wider)
    blanks = np.delete(np.arange(rows), columns)
    return Padding(padded, likelihood, np.concatenate(params, None), np.array(columns, int), blanks)


def _levels(likelihood: Likelihood, levels: int, generously: bool) -> int:
    if likelihood.band:
        step = max(BANDED_FROM, 2 ** (levels.bit_length() - 3))
        return (levels // step + 1) * step
    if generously and likelihood.association is None:
        return next(step for step in (7, 15, BANDED_FROM - 1) if step >= levels)
    return levels


def _column_count(term: Term) -> int:
    steps = (7, 11, 15, 23, 31) if term.role == "slope" else (2, 4, 8, 16, 32)
    return next((step for step in steps if term.columns and step >= term.count), term.count)


@lru_cache(64)
def split(likelihood: Likelihood, varying_columns: tuple[int, ...]) -> Padding:
    """No padding, but these rows of x become terms by themselves, as `SharedX` needs."""

    def pieces(term: Term) -> list[Term]:
        if term.columns is None:
            return [term]
        terms, first = [], term.params.start
        for _, members in groupby(term.columns, lambda c: c if c in varying_columns else None):
            run = list(members)
            params = range(first, first := first + len(run) * term.width)
            terms.append(replace(term, columns=range(run[0], run[-1] + 1), params=params))
        return terms

    def apart(predictor: Predictor) -> Predictor:
        return replace(predictor, terms=tuple(p for term in predictor.terms for p in pieces(term)))

    return pad(likelihood, False)._replace(likelihood=_with_predictors(likelihood, apart))


def _with_predictors(
    likelihood: Likelihood, change: Callable[[Predictor], Predictor]
) -> Likelihood:
    """Change each predictor, in the order of their parameters."""
    margins = tuple(
        replace(m, location=change(m.location), scale=m.scale and change(m.scale))
        for m in likelihood.margins
    )
    return Likelihood(margins, likelihood.association and change(likelihood.association))
