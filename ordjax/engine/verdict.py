"""What the end of a careful search means: each lane's status, and which estimates are finite."""

from typing import NamedTuple

import numpy as np

from ordjax.core.information import Information
from ordjax.core.likelihood import Likelihood
from ordjax.core.newton import Status
from ordjax.engine.kernel import Order, Report
from ordjax.engine.levels import Census
from ordjax.engine.orders import effective_parameters, unpenalised
from ordjax.engine.task import (
    BOUNDARY,
    CONVERGED,
    NOT_CONVERGED,
    SEPARATED,
    Solution,
    Standard,
    report,
)
from ordjax.engine.whitening import Whitened

_WIDE, _FLAT, _FLAT_AT_A_MAXIMUM = 1e3, 1e6, 1e10
"""Variances in orthonormal coordinates at a total weight of one, where a few is ordinary."""
_BLURRED = 0.02
"""The share of rounding in the information that moves a standard error by 1%."""


class Ends(NamedTuple):
    """Where searches ended."""

    orders: Order
    found: Report
    constrained: np.ndarray
    tight: np.ndarray
    ordinary: Report
    """The same points without the barrier."""


class _Directions(NamedTuple):
    """The covariance's root, split into the columns that the data determine and the others."""

    steep: np.ndarray
    flat: np.ndarray
    blurred: np.ndarray
    """Per lane: has rounding spoilt the steep ones?"""


def verdict(
    likelihood: Likelihood, white: Whitened, census: Census, ends: Ends, size: int
) -> Solution:
    """The solution of lanes of `size` rows."""
    orders, found, constrained, tight, ordinary = ends
    summit = found.summit
    steep, flat, blurred = _directions(likelihood, ends, size)
    separated = flat.any((1, 2))
    # On the boundary, errors come from the ordinary information, unless that is singular.
    root = ordinary.summit.root * census.free[..., None]
    variance = (root[:, likelihood.band :] ** 2).sum((1, 2)) * orders.goal.weight
    usable = constrained & ~separated & (ordinary.summit.damping == 0) & (variance < 1e8)
    root = np.where(usable[:, None, None], root, steep)
    standard = Standard(white.coordinates, summit.params, root, found.found.information)
    user = report(likelihood, standard, summit.band_variance)

    unbounded = np.zeros_like(census.free)
    if separated.any():
        unbounded = _unbounded(likelihood, standard, steep, flat)
    at_top = (summit.status != Status.UNFINISHED) & (summit.damping < 1e-6) & (usable | ~blurred)
    if any(likelihood.form.scaled):
        # Far out, it is rounding that ends a scale's collapse. And rows of no scale bound other
        # parameters from one side, which the information mistakes for fixing them.
        scales = likelihood.having("scale")
        collapsed = (flat[:, scales] ** 2).sum((1, 2)) > (steep[:, scales] ** 2).sum((1, 2))
        pinned = collapsed & (_diagonal(found).max(1) > 1e8 * orders.goal.weight)
        at_top &= (abs(summit.params).max(1) < 1e9) & ~pinned
    status = np.select(
        [~at_top, separated, constrained, summit.status == Status.CONVERGED],
        [NOT_CONVERGED, SEPARATED, BOUNDARY, CONVERGED],
        NOT_CONVERGED,
    )
    failed = (status == NOT_CONVERGED)[:, None]
    return Solution(
        params=np.where(unbounded & ~failed, np.nan, user["params"]),
        se=np.where(unbounded | failed, np.nan, user["se"]),
        root=user["root"],
        loglik=unpenalised(orders, found),
        nobs=census.weight,
        df=effective_parameters(orders, steep),
        status=status,
        iterations=summit.iterations,
        dropped=~census.free,
        confounded=white.confounded & census.free,
        constrained=constrained,
        tight=tight,
        standard=standard,
    )


def _directions(likelihood: Likelihood, ends: Ends, size: int) -> _Directions:
    """Along a separation the information dies away while the search runs on.

    A search that did converge has a finite maximum, unless rounding, a ridge or a barrier is all
    that stopped it.
    """
    (_, _, goal, _), found, constrained, _, ordinary = ends
    root = np.nan_to_num(found.summit.root * goal.free[..., None], posinf=0, neginf=0)
    dense = root[:, likelihood.band :] * goal.weight[:, None, None] ** 0.5
    if (dense**2).sum((1, 2)).max() <= _WIDE:
        blurred = _rounding_along(found, goal.weight, root).sum(1) > _BLURRED
        return _Directions(root, np.zeros_like(root), blurred)
    # The covariance itself would lose its second flattest direction in the rounding of the first.
    _, spreads, axes = np.linalg.svd(dense)
    root, variances = root @ axes.mT, spreads**2

    trusted = (found.summit.status == Status.CONVERGED) & ~constrained
    trusted &= variances[:, 0] < _FLAT_AT_A_MAXIMUM
    # A scale approaches its limit so fast that the steps become negligible on the way.
    trusted &= (root[:, likelihood.having("scale")] ** 2).sum((1, 2)) * goal.weight < _FLAT
    is_flat = (variances > _FLAT) & ~trusted[:, None]
    # An infinite association or scale makes a crease, whose rounding hides a flat direction.
    rounding, wide = _rounding_along(found, goal.weight, root), variances > _WIDE
    is_flat |= wide & (rounding > 0.25)
    # Beside a separation, a barrier holds an undetermined estimate, the more firmly in few rows.
    held = variances > _WIDE * np.maximum(size, goal.weight)[:, None]
    held &= _information_along(ordinary.found.information, root) < 0.5
    is_flat |= held & (constrained & is_flat.any(1))[:, None]
    blurred = (rounding * ~wide).sum(1) > _BLURRED
    return _Directions(root * ~is_flat[:, None], root * is_flat[:, None], blurred)


def _diagonal(found: Report) -> np.ndarray:
    return abs(np.einsum("lii->li", found.found.information.corner))


def _rounding_along(found: Report, weight: np.ndarray, root: np.ndarray) -> np.ndarray:
    """The share of each column's information that is only rounding, or the solver's damping."""
    diagonal = _diagonal(found) + weight[:, None]
    noise = (found.summit.damping + np.finfo(float).eps)[:, None] * diagonal
    return np.einsum("li,lik->lk", noise, root[:, root.shape[1] - noise.shape[1] :] ** 2)


def _information_along(information: Information, root: np.ndarray) -> np.ndarray:
    """For each column of a root, in which a band already takes its best values."""
    head, rest = np.split(root, [information.diagonal.shape[1]], axis=1)
    return (rest * (information.corner @ rest + information.border.mT @ head)).sum(1)


def _unbounded(
    likelihood: Likelihood, standard: Standard, steep: np.ndarray, flat: np.ndarray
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
