"""What the end of a careful search means: each lane's status, and which estimates are finite."""

from typing import NamedTuple

import numpy as np

from ordjax.backend.problem import Problem, SolveResult
from ordjax.core.information import Information
from ordjax.core.likelihood import Likelihood
from ordjax.core.newton import Status
from ordjax.estimation.identification import ObservedLevels
from ordjax.estimation.objective import effective_parameters, unpenalised
from ordjax.estimation.solution import (
    BOUNDARY,
    CONVERGED,
    NOT_CONVERGED,
    SEPARATED,
    Solution,
    Standardised,
    report,
)
from ordjax.estimation.whitening import Whitened

_WIDE, _FLAT, _FLAT_AT_A_MAXIMUM = 1e3, 1e6, 1e10
"""Variances in orthonormal coordinates at a total weight of one, where a few is ordinary."""
_BLURRED = 0.02
"""The share of rounding in the information that moves a standard error by 1%."""


class Endpoints(NamedTuple):
    """Where searches ended."""

    problems: Problem
    found: SolveResult
    constrained: np.ndarray
    active: np.ndarray
    ordinary: SolveResult
    """The same points without the barrier."""


class _Directions(NamedTuple):
    """The covariance's cov_factor, split into the columns that the data determine and the others."""

    steep: np.ndarray
    flat: np.ndarray
    blurred: np.ndarray
    """Per lane: has rounding spoilt the steep ones?"""


def classify(
    likelihood: Likelihood, white: Whitened, observed: ObservedLevels, ends: Endpoints, size: int
) -> Solution:
    """The solution of lanes of `size` rows."""
    problems, found, constrained, active, ordinary = ends
    endpoint = found.endpoint
    steep, flat, blurred = _directions(likelihood, ends, size)
    separated = flat.any((1, 2))
    # On the boundary, errors come from the ordinary information, unless that is singular.
    cov_factor = ordinary.endpoint.cov_factor * observed.free[..., None]
    variance = (cov_factor[:, likelihood.band :] ** 2).sum((1, 2)) * problems.criterion.weight
    usable = constrained & ~separated & (ordinary.endpoint.damping == 0) & (variance < 1e8)
    cov_factor = np.where(usable[:, None, None], cov_factor, steep)
    standard = Standardised(
        white.coordinates, endpoint.params, cov_factor, found.derivatives.information, flat
    )
    user = report(likelihood, standard, endpoint.band_variance)

    unbounded = np.zeros_like(observed.free)
    if separated.any():
        unbounded = _unbounded(likelihood, standard, steep, flat)
    at_top = (
        (endpoint.status != Status.UNFINISHED) & (endpoint.damping < 1e-6) & (usable | ~blurred)
    )
    if any(likelihood.row_model.scaled):
        # Far out, it is rounding that ends a scale's collapse. And rows of no scale bound other
        # parameters from one side, which the information mistakes for fixing them.
        scales = likelihood.having("scale")
        collapsed = (flat[:, scales] ** 2).sum((1, 2)) > (steep[:, scales] ** 2).sum((1, 2))
        pinned = collapsed & (_diagonal(found).max(1) > 1e8 * problems.criterion.weight)
        at_top &= (abs(endpoint.params).max(1) < 1e9) & ~pinned
    status = np.select(
        [~at_top, separated, constrained, endpoint.status == Status.CONVERGED],
        [NOT_CONVERGED, SEPARATED, BOUNDARY, CONVERGED],
        NOT_CONVERGED,
    )
    failed = (status == NOT_CONVERGED)[:, None]
    return Solution(
        params=np.where(unbounded & ~failed, np.nan, user["params"]),
        se=np.where(unbounded | failed, np.nan, user["se"]),
        cov_factor=user["cov_factor"],
        loglik=unpenalised(problems, found),
        nobs=observed.weight,
        df=effective_parameters(problems, steep),
        status=status,
        iterations=endpoint.iterations,
        dropped=~observed.free,
        point=user["point"],
        aliased=white.aliased,
        confounded=white.confounded & observed.free,
        constrained=constrained,
        active=active,
        standard=standard,
    )


def _directions(likelihood: Likelihood, ends: Endpoints, size: int) -> _Directions:
    """Along a separation the information dies away while the search runs on.

    A search that did converge has a finite maximum, unless rounding, a ridge or a barrier is all
    that stopped it.
    """
    (_, _, criterion, _), found, constrained, _, ordinary = ends
    cov_factor = np.nan_to_num(
        found.endpoint.cov_factor * criterion.free[..., None], posinf=0, neginf=0
    )
    dense = cov_factor[:, likelihood.band :] * criterion.weight[:, None, None] ** 0.5
    if (dense**2).sum((1, 2)).max() <= _WIDE:
        blurred = _rounding_along(found, criterion.weight, cov_factor).sum(1) > _BLURRED
        return _Directions(cov_factor, np.zeros_like(cov_factor), blurred)
    # The covariance itself would lose its second flattest direction in the rounding of the first.
    _, spreads, axes = np.linalg.svd(dense)
    cov_factor, variances = cov_factor @ axes.mT, spreads**2

    trusted = (found.endpoint.status == Status.CONVERGED) & ~constrained
    trusted &= variances[:, 0] < _FLAT_AT_A_MAXIMUM
    # A scale approaches its limit so fast that the steps become negligible on the way.
    trusted &= (cov_factor[:, likelihood.having("scale")] ** 2).sum(
        (1, 2)
    ) * criterion.weight < _FLAT
    is_flat = (variances > _FLAT) & ~trusted[:, None]
    # An infinite association or scale makes a crease, whose rounding hides a flat direction.
    rounding, wide = _rounding_along(found, criterion.weight, cov_factor), variances > _WIDE
    is_flat |= wide & (rounding > 0.25)
    # Beside a separation, a barrier holds an undetermined estimate, the more firmly in few rows.
    fixed = variances > _WIDE * np.maximum(size, criterion.weight)[:, None]
    fixed &= _information_along(ordinary.derivatives.information, cov_factor) < 0.5
    is_flat |= fixed & (constrained & is_flat.any(1))[:, None]
    blurred = (rounding * ~wide).sum(1) > _BLURRED
    return _Directions(cov_factor * ~is_flat[:, None], cov_factor * is_flat[:, None], blurred)


def _diagonal(found: SolveResult) -> np.ndarray:
    return abs(np.einsum("lii->li", found.derivatives.information.dense_block))


def _rounding_along(found: SolveResult, weight: np.ndarray, cov_factor: np.ndarray) -> np.ndarray:
    """The share of each column's information that is only rounding, or the solver's damping."""
    diagonal = _diagonal(found) + weight[:, None]
    noise = (found.endpoint.damping + np.finfo(float).eps)[:, None] * diagonal
    return np.einsum(
        "li,lik->lk", noise, cov_factor[:, cov_factor.shape[1] - noise.shape[1] :] ** 2
    )


def _information_along(information: Information, cov_factor: np.ndarray) -> np.ndarray:
    """For each column of a cov_factor, in which a band already takes its best values."""
    head, rest = np.split(cov_factor, [information.diagonal.shape[1]], axis=1)
    return (rest * (information.dense_block @ rest + information.border.mT @ head)).sum(1)


def _unbounded(
    likelihood: Likelihood, standard: Standardised, steep: np.ndarray, flat: np.ndarray
) -> np.ndarray:
    """The parameters that, in the user's units, move more along the flat directions."""
    scales = likelihood.having("scale")

    def spread(directions: np.ndarray, params: np.ndarray = standard.params) -> np.ndarray:
        restored = standard.coordinates.restore(likelihood, params, directions)[1]
        return np.linalg.norm(restored, axis=-1)

    determined = spread(steep)
    unbounded = spread(flat) > determined
    # An infinite scale at the origin takes the whole location with it.
    magnified = determined > 1e4 * spread(steep, standard.params * ~scales)
    infinite = scales & (unbounded | (abs(standard.params) > 10))
    return unbounded | (magnified & infinite.any(1, keepdims=True))
