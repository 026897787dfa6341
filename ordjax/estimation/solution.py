"""What `solve` is asked, and what it answers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ordjax.backend.plan import ExecutionPlan
from ordjax.backend.resident import Resident
from ordjax.backend.routing import for_remainder
from ordjax.core.arrays import ArrayT
from ordjax.core.coordinates import Coordinates
from ordjax.core.information import Information
from ordjax.core.likelihood import Likelihood

CONVERGED, BOUNDARY, SEPARATED, NOT_CONVERGED, ONE_LEVEL = range(5)
STATUS_NAMES = ("converged", "boundary", "separated", "not converged", "one level")

Numbers = np.ndarray | Any
"""One per data set: an array, or a scalar once a data set is selected."""
IfDetailed = np.ndarray | Any
"""An array if `Overrides.detailed`, and else None."""


class Quadratic(NamedTuple):
    """The penalty b' matrix b / 2 - linear_term' b, for b past the band in the user's units."""

    matrix: np.ndarray
    linear_term: np.ndarray


class Estimator(NamedTuple):
    """The settings that the data sets of a batch share."""

    likelihood: Likelihood
    plan: ExecutionPlan
    constrain: bool = True
    preference: Sequence[int] | None = None
    """The rows of x in the order in which to keep them when they are aliased."""
    shrunk: bool = False
    """Does the penalty tell aliased columns apart?"""
    firth: bool = False
    penalty: Quadratic | None = None
    resident: Resident | None = None
    """What stays on the devices, if the plan is for replicates that are drawn there."""

    def for_remainder(self, size: int, count: int) -> Estimator:
        """For that many data sets of that size, which a first pass has left over."""
        return self._replace(plan=for_remainder(self.plan, size, count), resident=None)


class Overrides(NamedTuple):
    """Settings that may differ by data set. An array's first axis has one entry, or one each."""

    guess: Any = None
    """Parameters to try first, or for replicates a `Guess`."""
    fixed: np.ndarray | None = None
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
    params: np.ndarray
    cov_factor: np.ndarray
    """The covariance is cov_factor cov_factor', plus the inverse of the information's band."""
    information: Information
    flat: np.ndarray | None = None
    """Under separation, the columns left out of `cov_factor` because their variance is infinite.

    They span the directions without a finite estimate. The other columns are zero.
    """


class Solution(NamedTuple):
    """The fits of a batch, with the data sets on the first axis."""

    params: np.ndarray
    """NaN where dropped or without a finite estimate."""
    se: np.ndarray
    point: np.ndarray
    """Where the search ended: `params`, but finite throughout, and zero where dropped."""
    loglik: Numbers
    nobs: Numbers
    df: Numbers
    """The effective number of parameters."""
    status: Numbers
    iterations: Numbers
    dropped: np.ndarray
    """Parameters left out: fixed, of an absent level, or aliased."""
    aliased: np.ndarray
    """Those of the dropped ones whose column is constant, or a combination of other columns."""
    confounded: np.ndarray
    """Parameters that also carry the effect of an aliased one."""
    constrained: Numbers
    """Was the ordinary maximum invalid, and replaced?"""
    active: np.ndarray
    """Per margin and association: is some probability there zero, or below if unconstrained?"""
    cov_factor: IfDetailed = None
    """R in the user's units such that R R' is the covariance, but for a band's."""
    present: IfDetailed = None
    """Each outcome's levels that the data have, end to end."""
    standard: Standardised | None = None
    summary: np.ndarray | Any = None
    """Of replicates, their `Changes.summary`."""


def in_user_units(
    likelihood: Likelihood, standard: Standardised, band_variance: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The estimates, their standard errors and their covariance factor."""
    directions = standard.cov_factor
    if likelihood.band:
        band = np.pad(np.sqrt(band_variance), [(0, 0), (0, likelihood.size - likelihood.band)])
        directions = np.concatenate([directions, band[..., None]], axis=-1)
    params, cov_factor = standard.coordinates.restore(likelihood, standard.params, directions)
    return params, row_squares(cov_factor) ** 0.5, cov_factor


def row_squares(matrix: ArrayT) -> ArrayT:
    if isinstance(matrix, np.ndarray):  # This needs no array of the squares.
        return np.einsum("...ij,...ij->...i", matrix, matrix)
    return (matrix * matrix).sum(-1)
