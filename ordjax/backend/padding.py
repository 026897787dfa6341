"""Rounding a model up to a few standard shapes, so that different models share a compilation.

The extra columns are zero and the extra levels absent, and their parameters are not free.
"""

from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ordjax.backend.problem import Problem, SolveResult
from ordjax.core.derivatives import Derivatives
from ordjax.core.information import Information
from ordjax.core.likelihood import BANDED_FROM, Likelihood
from ordjax.core.predictors import Predictor


class Padding(NamedTuple):
    likelihood: Likelihood
    """The padded one."""
    original: Likelihood
    params: np.ndarray
    """Where the original parameters lie in the padded ones."""
    columns: np.ndarray
    blanks: np.ndarray

    def widen(self, problems: Problem) -> Problem:
        if len(self.params) == self.likelihood.size:
            return problems
        size, band, criterion = self.likelihood.size, self.likelihood.band, problems.criterion
        rest = self.params[self.original.band :] - band

        def placed(values: np.ndarray, size: int, *where: Any) -> np.ndarray:
            wide: Any = np.zeros((len(values), *[size] * len(where)), values.dtype)
            wide[:, *where] = values
            return wide

        start, guess, free, reach = (
            placed(a, size, self.params) for a in (*problems[:2], *criterion[:2])
        )
        penalty, linear_term = (
            placed(criterion.penalty, size - band, rest[:, None], rest),
            placed(criterion.linear_term, size - band, rest),
        )
        level_maps = tuple(map(_wider_bounds, problems.level_maps, self.likelihood.levels))
        return Problem(
            start,
            guess,
            criterion._replace(
                free=free, max_abs_x=reach, penalty=penalty, linear_term=linear_term
            ),
            level_maps,
        )

    def narrow(self, report: SolveResult) -> SolveResult:
        if len(self.params) == self.likelihood.size:
            return report
        (endpoint, (loglik, gradient, information), slack), own = report, self.params
        head, rest = slice(self.original.band), own[self.original.band :] - self.likelihood.band
        # Many levels are padded in the band alone, and their long arrays need no reordering.
        wide = slice(None) if len(rest) == self.likelihood.size - self.likelihood.band else rest
        information = Information(
            information.diagonal[:, head],
            information.off_diagonal[:, head],
            information.border[:, head][..., wide],
            information.dense_block[:, rest[:, None], rest],
        )
        endpoint = endpoint._replace(
            params=endpoint.params[:, own],
            step=endpoint.step[:, own],
            cov_factor=endpoint.cov_factor.take(own, 1)[..., wide],
            band_variance=endpoint.band_variance[:, head],
        )
        return SolveResult(endpoint, Derivatives(loglik, gradient[:, own], information), slack)


@lru_cache(64)
def pad(likelihood: Likelihood, generously: bool) -> Padding:
    """Many levels are always rounded up, since they change with every row. The rest on request."""
    params: list[np.ndarray] = []
    columns: list[int] = []
    size = rows = 0

    def wider(predictor: Any, cuts: int) -> Any:
        nonlocal size, rows
        terms = []
        for term in predictor.terms:
            width, count = cuts if term.variation == "each" else term.width, term.count
            if term.columns and generously and count < 32:
                steps = (7, 11, 15, 23, 31) if term.role == "slope" else (2, 4, 8, 16, 32)
                count = next(step for step in steps if step >= count)
            params.append(
                (size + width * np.arange(term.count)[:, None] + np.arange(term.width)).ravel()
            )
            own = term.columns and range(rows, rows + count)
            scores = (
                None
                if term.scores is None
                else np.pad(term.scores, [(0, 0), (0, cuts - predictor.cuts)], "edge")
            )
            terms.append(
                replace(term, columns=own, params=range(size, size + count * width), scores=scores)
            )
            columns.extend((own or ())[: term.count])
            size, rows = size + count * width, rows + len(own or ())
        if predictor.offset is None:
            return Predictor(cuts, tuple(terms))
        columns.append(rows)
        rows += 1
        return Predictor(cuts, tuple(terms), rows - 1)

    margins = []
    for margin in likelihood.margins:
        levels = margin.levels
        if likelihood.band:
            step = max(BANDED_FROM, 2 ** (levels.bit_length() - 3))
            levels = (levels // step + 1) * step
        elif generously and likelihood.association is None:
            levels = next(step for step in (7, 15, BANDED_FROM - 1) if step >= levels)
        location = wider(margin.location, levels - 1)
        margins.append(
            replace(margin, location=location, scale=margin.scale and wider(margin.scale, 1))
        )
    association = likelihood.association and wider(
        likelihood.association, likelihood.association.cuts
    )
    blank = np.ones(rows, bool)
    blank[columns] = False
    padded = Likelihood(tuple(margins), association)
    return Padding(
        padded,
        likelihood,
        np.concatenate(params),
        np.array(columns, int),
        np.flatnonzero(blank),
    )


@lru_cache(64)
def split(likelihood: Likelihood, rows: tuple[int, ...]) -> Padding:
    """No padding, but these rows of x become terms by themselves, as `SharedX` needs."""

    def apart(predictor: Any) -> Any:
        terms = []
        for term in predictor.terms:
            if term.columns is None:
                terms.append(term)
            for _, run in groupby(
                enumerate(term.columns or ()), lambda item: item[1] in rows and item
            ):
                positions = [position for position, _ in run]
                own = slice(positions[0], positions[-1] + 1)
                terms.append(
                    replace(
                        term,
                        columns=term.columns[own],
                        params=term.params[own.start * term.width : own.stop * term.width],
                    )
                )
        return replace(predictor, terms=tuple(terms))

    margins = (
        replace(m, location=apart(m.location), scale=m.scale and apart(m.scale))
        for m in likelihood.margins
    )
    parted = Likelihood(tuple(margins), likelihood.association and apart(likelihood.association))
    return pad(likelihood, generously=False)._replace(likelihood=parted)


def _wider_bounds(level_maps: np.ndarray, levels: int) -> np.ndarray:
    """The old code for a missing outcome becomes an absent level, which means the same."""
    old = level_maps.shape[-1] - 1
    return np.where(level_maps == old, levels, level_maps)[
        ..., np.minimum(np.arange(levels + 1), old)
    ]
