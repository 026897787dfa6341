"""What is asked of the engine, and what it answers."""

from typing import Any, NamedTuple

import numpy as np

from ordjax.backend.plan import ExecutionPlan
from ordjax.core.coordinates import Coordinates
from ordjax.core.information import Information
from ordjax.core.likelihood import Likelihood

CONVERGED, BOUNDARY, SEPARATED, NOT_CONVERGED, ONE_LEVEL = range(5)
STATUS_NAMES = ("converged", "boundary", "separated", "not converged", "one level")


class Quadratic(NamedTuple):
    """The penalty b' matrix b / 2 - linear_term'b on the parameters past the band, in the user's units."""

    matrix: Any
    linear_term: Any


class Estimator(NamedTuple):
    """The settings that the lanes of a batch share."""

    likelihood: Likelihood
    plan: ExecutionPlan
    constrain: bool = True
    preference: Any = None
    """The rows of x in the order in which to keep them when they are aliased."""
    shrunk: bool = False
    """Does the penalty tell aliased columns apart?"""
    firth: bool = False
    penalty: Quadratic | None = None


class Overrides(NamedTuple):
    """Settings that may differ by lane: an array has an axis for one lane, or for all."""

    guess: Any = None
    """Parameters to try first."""
    fixed: Any = None
    """Parameters to hold at zero."""
    penalty: Quadratic | None = None
    """In place of the estimator's."""
    local: bool = False
    """Follow the maximum near the guess, without looking for others."""
    detailed: bool = False
    """Keep `Solution.cov_factor` and `Solution.present`."""


class Standardised(NamedTuple):
    """A fit in standard coordinates, where it is finite whatever its status."""

    coordinates: Coordinates
    params: Any
    cov_factor: Any
    """The covariance is cov_factor cov_factor', plus the inverse of the information's band."""
    information: Information
    flat: Any = None
    """Under separation, the columns left out of `cov_factor` because their variance is infinite."""


class Solution(NamedTuple):
    """The fits of a batch, with the lanes on the first axis."""

    params: Any
    """NaN where dropped or without a finite estimate."""
    se: Any
    point: Any
    """Where the search ended: `params`, but finite throughout, and zero where dropped."""
    loglik: Any
    nobs: Any
    df: Any
    """The effective number of parameters."""
    status: Any
    iterations: Any
    dropped: Any
    """Parameters left out: fixed, of an absent level, or aliased."""
    aliased: Any
    """Those of the dropped ones whose column is constant, or a combination of other columns."""
    confounded: Any
    """Parameters that also carry the effect of an aliased one."""
    constrained: Any
    """Was the ordinary maximum invalid, and replaced?"""
    active: Any
    """Per margin and association: is some probability there zero, or below if unconstrained?"""
    cov_factor: Any = None
    """If asked for, R in the user's units such that R R' is the covariance past any band's own."""
    present: Any = None
    """If asked for, each outcome's levels that the data have, end to end."""
    standard: Standardised | None = None


def report(
    likelihood: Likelihood, standard: Standardised, band_variance: np.ndarray
) -> dict[str, np.ndarray]:
    """The estimates, their standard errors and their cov_factor in the user's units."""
    directions = standard.cov_factor
    if likelihood.band:
        band = np.pad(np.sqrt(band_variance), [(0, 0), (0, likelihood.size - likelihood.band)])
        directions = np.concatenate([directions, band[..., None]], axis=-1)
    params, cov_factor = standard.coordinates.restore(likelihood, standard.params, directions)
    se = np.sqrt(np.einsum("...ij,...ij->...i", cov_factor, cov_factor))
    return {"params": params, "point": params, "se": se, "cov_factor": cov_factor}
