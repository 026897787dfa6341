"""Orthonormal coordinates for each data set, which also reveal its aliased columns."""

from typing import Any, NamedTuple

import numpy as np

from ordjax.core import coordinates as standardise
from ordjax.core.coordinates import Coordinates
from ordjax.core.likelihood import Likelihood, Rows
from ordjax.core.predictors import Predictor
from ordjax.estimation.solution import Estimator

EXTREME = 1e5
"""Typical deviations from the bulk."""
_ALIASED = 1e-7
"""A column is aliased if the others leave less than this share of its spread unexplained."""


class Whitened(NamedTuple):
    coordinates: Coordinates
    aliased: np.ndarray
    """Per parameter."""
    confounded: np.ndarray
    distance: np.ndarray
    """How far each row lies from the bulk, in typical deviations."""


def whiten(estimator: Estimator, rows: Rows, free: np.ndarray, linear: bool) -> Whitened:
    """Decorrelate each term's columns. `rows` has the lanes on its first axis."""
    likelihood, (lanes, columns, size) = estimator.likelihood, rows.x.shape
    seen = (rows.y < np.array(likelihood.levels)[:, None]) & (rows.weights[:, None] > 0)
    stride = size // 512 | 1
    sample = np.where(seen.any(1)[:, None, ::stride], rows.x[..., ::stride], np.nan)
    robust = standardise.median_scaling(likelihood, sample, linear=linear)
    centred, scaled = standardise.movable(likelihood, linear=linear)
    z = robust.apply(rows.x)
    distance = abs(z[:, scaled & centred]).max(1, initial=0)
    aliased, confounded = np.zeros((2, lanes, likelihood.size), bool)
    if estimator.shrunk:
        return Whitened(robust, aliased, confounded, distance)

    # No few rows may set the coordinates, or the rest would look constant beside them.
    weights = rows.weights / np.maximum(1, distance / 10) ** 2
    centre, mix = robust.centre.copy(), np.tile(np.eye(columns), (lanes, 1, 1))
    # Mixing would spread an extreme value over the other columns, and drown them.
    tame = distance.max(1) < EXTREME
    order = np.arange(columns) if estimator.preference is None else estimator.preference
    for predictor, informative, mixable in _parts(likelihood, seen):
        own = [column for term in predictor.terms for column in term.columns or ()]
        if not own:
            continue
        span = slice(own[0], own[-1] + 1)
        mean, upper = _triangular(z[:, span], weights * informative)
        level = robust.centre[:, span] * robust.scale[:, span] + mean
        basis = _Basis(upper, level)
        for term in sorted(predictor.terms, key=lambda term: not term.is_nominal):
            for column in (c for c in order if c in (term.columns or ())):
                first = term.params[0] + (column - term.columns[0]) * term.width  # type: ignore[index]
                params = slice(first, first + term.width)
                wanted: Any = free[:, params].any(1)
                recipe, kept = basis.add(column - own[0], wanted)
                aliased[:, params] = (wanted & ~kept)[:, None]
                if mixable and centred[column]:
                    mix[tame, span, column] = (recipe * kept[:, None])[tame]
                    centre[:, column] += mean[:, column - own[0]] / robust.scale[:, column]
                if aliased[:, first].any():
                    confounded |= (
                        _involved(likelihood, predictor, span, basis, recipe) & aliased[:, [first]]
                    )
            basis.close(keep=term.is_nominal)
    return Whitened(Coordinates(centre, robust.scale, mix), aliased, confounded, distance)


def _parts(likelihood: Likelihood, seen: np.ndarray) -> list[tuple[Predictor, np.ndarray, bool]]:
    """Each predictor, with the rows that say something about it, and whether its columns mix."""
    parts: list[Any] = []
    for i, margin in enumerate(likelihood.margins):
        parts.append((margin.location, seen[:, i], True))
        # A dummy of the scale stays a dummy, which keeps a divergence along it straight.
        parts += [] if margin.scale is None else [(margin.scale, seen[:, i], False)]
    if likelihood.association is not None:
        nominal = any(term.is_nominal for term in likelihood.association.terms)
        free_baseline = likelihood.association.terms[0].variation == "each"
        parts.append((likelihood.association, seen.all(1), free_baseline or not nominal))
    return parts


def _triangular(z: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weighted means, and a small matrix whose columns have the columns' covariances."""
    shares = np.nan_to_num(weights / weights.sum(1, keepdims=True))
    mean = (z @ shares[..., None])[..., 0]
    step = max(4096, 8 * z.shape[1])
    blocks = (
        (z[..., i : i + step] - mean[..., None]) * np.sqrt(shares[:, None, i : i + step])
        for i in range(0, z.shape[2], step)
    )
    uppers: list[Any] = [np.linalg.qr(block.mT, mode="r") for block in blocks]
    if len(uppers) > 1:
        uppers = [np.linalg.qr(np.concatenate(uppers, 1), mode="r")]
    return mean, uppers[0]


class _Basis:
    """Gram-Schmidt in every lane at once, with each direction's recipe in the columns."""

    def __init__(self, upper: np.ndarray, level: np.ndarray) -> None:
        self.upper, self.level, self.norms = upper, level, np.linalg.norm(upper, axis=1)
        self._directions = np.zeros_like(upper)
        self._recipes = np.zeros((len(upper), upper.shape[2], upper.shape[2]))
        self._kept = self._count = 0

    def add(self, column: int, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The combination of columns that is new in this one, and the lanes where it is not nil."""
        directions, recipes = (
            self._directions[..., : self._count],
            self._recipes[..., : self._count],
        )
        rest, recipe = self.upper[..., [column]], np.zeros((*self.level.shape, 1))
        recipe[:, column] = 1
        for _ in range(2):  # The second round removes the first's rounding errors.
            overlap = directions.mT @ rest
            rest, recipe = rest - directions @ overlap, recipe - recipes @ overlap
        length = np.linalg.norm(rest[..., 0], axis=1)
        noise = 16 * np.finfo(float).eps * (abs(recipe[..., 0]) * (abs(self.level) + 1)).sum(1)
        kept = wanted & (length > np.maximum(_ALIASED * self.norms[:, column], noise))
        unit = 1 / np.where(kept, length, 1)[:, None]
        self._directions[..., self._count] = rest[..., 0] * unit * kept[:, None]
        self._recipes[..., self._count] = recipe[..., 0] * unit * kept[:, None]
        self._count += 1
        return recipe[..., 0] * unit, kept

    def close(self, keep: bool) -> None:
        """End a term. Later terms are judged against it only if `keep`."""
        self._kept = self._count = self._count if keep else self._kept


def _involved(
    likelihood: Likelihood, predictor: Predictor, span: slice, basis: _Basis, recipe: np.ndarray
) -> np.ndarray:
    """The parameters (lanes, size) of the columns and intercept that make up an aliased column."""
    columns = np.zeros((len(recipe), likelihood.columns))
    columns[:, span] = abs(recipe) * basis.norms > 1e-6
    involved = (standardise.per_parameter(likelihood, columns) > 0) & likelihood.on_covariates
    if predictor.terms[0].columns is None:
        involved[:, predictor.terms[0].params] = (
            abs((recipe * basis.level).sum(1, keepdims=True)) > 1e-6
        )
    return involved
