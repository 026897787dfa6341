"""Orthonormal coordinates for each data set, which also reveal its aliased columns."""

from typing import NamedTuple

import numpy as np

from ordjax.core import coordinates as standardise
from ordjax.core.coordinates import Coordinates
from ordjax.core.likelihood import Likelihood
from ordjax.core.predictors import Predictor
from ordjax.core.rows import Rows
from ordjax.estimation import tolerances
from ordjax.estimation.solution import Estimator

_ALIASED = 1e-7
"""A column is aliased if the others leave less than this share of its spread unexplained."""
_SAMPLE = 512
"""About how many rows give the medians."""


class Whitened(NamedTuple):
    """Arrays lead with a data set axis."""

    coordinates: Coordinates
    aliased: np.ndarray
    """Per parameter: is its column a combination of the ones before it?"""
    confounded: np.ndarray
    """Per parameter: is its column part of such a combination?"""
    distance: np.ndarray
    """Per row: how far it lies from the medians, in typical deviations. Zero if it is unused."""


def whiten(estimator: Estimator, rows: Rows, free: np.ndarray, linear: bool) -> Whitened:
    """Centre each term's columns and make them orthonormal, under the rows' weights.

    With `linear`, the way back to the user's parameters stays linear, as a penalty needs.
    """
    likelihood, (count, columns, _) = estimator.likelihood, rows.x.shape
    seen = (rows.y < np.array(likelihood.levels)[:, None]) & (rows.weights[:, None] > 0)
    used = rows.used(likelihood)
    medians = standardise.median_scaling(
        likelihood, _sample(rows.x, used), linear=linear, free=free
    )
    centred, scaled = standardise.movable(likelihood, linear=linear, free=free)
    z = medians.apply(rows.x)
    distance = abs(z[:, scaled & centred]).max(1, initial=0) * used
    aliased, confounded = np.zeros((2, count, likelihood.size), bool)
    if estimator.shrunk:
        return Whitened(medians, aliased, confounded, distance)

    # No few rows may set the coordinates, or the rest would look constant beside them.
    weights = rows.weights / np.maximum(1, distance / 10) ** 2
    centre, mix = medians.centre.copy(), np.tile(np.eye(columns), (count, 1, 1))
    # Mixing would spread an extreme value over the other columns, and drown them.
    moderate = distance.max(1) < tolerances.EXTREME
    preference = np.arange(columns) if estimator.preference is None else estimator.preference
    for predictor, informative, mixable in _parts(likelihood, seen):
        terms = [term for term in predictor.terms if term.role != "effect"]
        positions = [column for term in terms for column in term.columns or ()]
        if not positions:
            continue
        span = slice(positions[0], positions[-1] + 1)
        mean, upper = _triangular(z[:, span], weights * informative)
        level = medians.centre[:, span] * medians.scale[:, span] + mean
        basis = _Basis(upper, level)
        for term in sorted(terms, key=lambda term: not term.is_nominal):
            for column in (c for c in preference if c in (term.columns or ())):
                first = term.params[0] + (column - term.columns[0]) * term.width  # type: ignore[index]
                params = slice(first, first + term.width)
                wanted = np.asarray(free[:, params].any(1))
                coefficients, kept = basis.add(column - span.start, wanted)
                aliased[:, params] = (wanted & ~kept)[:, None]
                if mixable and centred[column]:
                    mix[moderate, span, column] = (coefficients * kept[:, None])[moderate]
                    centre[:, column] += mean[:, column - span.start] / medians.scale[:, column]
                if aliased[:, first].any():
                    involved = _involved(likelihood, predictor, span, basis, coefficients)
                    confounded |= involved & aliased[:, [first]]
            basis.close(keep=term.is_nominal)
    return Whitened(Coordinates(centre, medians.scale, mix), aliased, confounded, distance)


def _sample(x: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Evenly spaced used rows of each data set, filled up with NaN."""
    counts = used.sum(1, keepdims=True)
    ranks = np.arange(min(counts.max() + 1, 2 * _SAMPLE)) * (counts // _SAMPLE | 1)
    positions = np.argsort(~used, axis=1, kind="stable")
    positions = np.take_along_axis(positions, np.where(ranks < counts, ranks, 0), 1)
    return np.where((ranks < counts)[:, None], np.take_along_axis(x, positions[:, None], 2), np.nan)


def _parts(likelihood: Likelihood, seen: np.ndarray) -> list[tuple[Predictor, np.ndarray, bool]]:
    """Each predictor, with the rows that say something about it, and whether its columns mix."""
    parts: list[tuple[Predictor, np.ndarray, bool]] = []
    for i, margin in enumerate(likelihood.margins):
        parts.append((margin.location, seen[:, i], True))
        # A dummy of the scale stays a dummy, which keeps a divergence along it straight.
        parts += [] if margin.scale is None else [(margin.scale, seen[:, i], False)]
    if likelihood.association is not None:
        nominal = any(term.is_nominal for term in likelihood.association.terms)
        free_baseline = likelihood.association.terms[0].variation == "each"
        parts.append(
            (likelihood.association, seen[:, 0] & seen[:, 1], free_baseline or not nominal)
        )
    return parts


def _triangular(z: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns' weighted means, and a triangular R such that R'R is their covariance."""
    shares = np.nan_to_num(weights / weights.sum(1, keepdims=True))
    mean = (z @ shares[..., None])[..., 0]
    step = max(4096, 8 * z.shape[1])
    blocks = (
        (z[..., i : i + step] - mean[..., None]) * np.sqrt(shares[:, None, i : i + step])
        for i in range(0, z.shape[2], step)
    )
    uppers = [np.asarray(np.linalg.qr(block.mT, mode="r")) for block in blocks]
    if len(uppers) > 1:
        uppers = [np.asarray(np.linalg.qr(np.concatenate(uppers, 1), mode="r"))]
    return mean, uppers[0]


class _Basis:
    """Gram-Schmidt in all data sets at once, with each direction's coefficients on the columns.

    `upper` is the columns' R of `_triangular`. `level` holds their means before centring, on
    which the rounding errors in them depend.
    """

    def __init__(self, upper: np.ndarray, level: np.ndarray) -> None:
        self.upper, self.level, self.norms = upper, level, np.linalg.norm(upper, axis=1)
        self._directions = np.zeros_like(upper)
        self._coefficients = np.zeros((len(upper), upper.shape[2], upper.shape[2]))
        self._kept = self._count = 0

    def add(self, column: int, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients of this column's residual, and the data sets in which it is not zero."""
        directions = self._directions[..., : self._count]
        combinations = self._coefficients[..., : self._count]
        rest, coefficients = self.upper[..., [column]], np.zeros((*self.level.shape, 1))
        coefficients[:, column] = 1
        for _ in range(2):  # The second round removes the first's rounding errors.
            overlap = directions.mT @ rest
            rest, coefficients = rest - directions @ overlap, coefficients - combinations @ overlap
        length = np.linalg.norm(rest[..., 0], axis=1)
        magnitude = (abs(coefficients[..., 0]) * (abs(self.level) + 1)).sum(1)
        noise = 16 * np.finfo(float).eps * magnitude
        kept = wanted & (length > np.maximum(_ALIASED * self.norms[:, column], noise))
        unit = 1 / np.where(kept, length, 1)[:, None]
        self._directions[..., self._count] = rest[..., 0] * unit * kept[:, None]
        self._coefficients[..., self._count] = coefficients[..., 0] * unit * kept[:, None]
        self._count += 1
        return coefficients[..., 0] * unit, kept

    def close(self, keep: bool) -> None:
        """End a term. Later terms are judged against it only if `keep`."""
        self._kept = self._count = self._count if keep else self._kept


def _involved(
    likelihood: Likelihood,
    predictor: Predictor,
    span: slice,
    basis: _Basis,
    coefficients: np.ndarray,
) -> np.ndarray:
    """Per data set and parameter: is its column, or intercept, part of an aliased column?"""
    columns = np.zeros((len(coefficients), likelihood.columns))
    columns[:, span] = abs(coefficients) * basis.norms > 1e-6
    involved = (standardise.per_parameter(likelihood, columns) > 0) & likelihood.on_covariates
    if predictor.terms[0].columns is None:
        involved[:, predictor.terms[0].params] = (
            abs((coefficients * basis.level).sum(1, keepdims=True)) > 1e-6
        )
    return involved
