"""What is asked of the engine, and what it answers."""

from typing import Any, NamedTuple

import numpy as np

from ordjax.core.coordinates import Coordinates
from ordjax.core.information import Information
from ordjax.core.likelihood import Likelihood
from ordjax.engine.plan import Plan

CONVERGED, BOUNDARY, SEPARATED, NOT_CONVERGED, ONE_LEVEL = range(5)
STATUS_NAMES = ("converged", "boundary", "separated", "not converged", "one level")


class Quadratic(NamedTuple):
    """The penalty b' matrix b / 2 - tilt'b on the parameters past the band, in the user's units."""

    matrix: Any
    tilt: Any


class Task(NamedTuple):
    """The settings that the lanes of a batch share."""

    likelihood: Likelihood
    plan: Plan
    constrain: bool = True
    preference: Any = None
    """The rows of x in the order in which to keep them when they are aliased."""
    shrunk: bool = False
    """Does the penalty tell aliased columns apart?"""
    firth: bool = False
    penalty: Quadratic | None = None


class Options(NamedTuple):
    """Settings that may differ by lane: an array has an axis for one lane, or for all."""

    guess: Any = None
    """Parameters to try first."""
    held: Any = None
    """Parameters to hold at zero."""
    penalty: Quadratic | None = None
    """In place of the task's."""
    local: bool = False
    """Follow the maximum near the guess, without looking for others."""
    detailed: bool = False
    """Keep `Solution.root` and `Solution.present`."""


class Standard(NamedTuple):
    """A fit in standard coordinates, where it is finite whatever its status."""

    coordinates: Coordinates
    params: Any
    root: Any
    """The covariance is root root', plus the inverse of the information's band."""
    information: Information


class Solution(NamedTuple):
    """The fits of a batch, with the lanes on the first axis."""

    params: Any
    """NaN where dropped or without a finite estimate."""
    se: Any
    loglik: Any
    nobs: Any
    df: Any
    """The effective number of parameters."""
    status: Any
    iterations: Any
    dropped: Any
    """Parameters left out: held, of an absent level, or aliased."""
    confounded: Any
    """Parameters that also carry the effect of an aliased one."""
    constrained: Any
    """Was the ordinary maximum invalid, and replaced?"""
    tight: Any
    """Per margin and association: is some probability there zero, or below if unconstrained?"""
    root: Any = None
    """If asked for, R in the user's units such that R R' is the covariance past any band's own."""
    present: Any = None
    """If asked for, each outcome's levels that the data have, end to end."""
    standard: Standard | None = None


def report(
    likelihood: Likelihood, standard: Standard, band_variance: np.ndarray
) -> dict[str, np.ndarray]:
    """The estimates, their standard errors and their root in the user's units."""
    directions = standard.root
    if likelihood.band:
        band = np.pad(np.sqrt(band_variance), [(0, 0), (0, likelihood.size - likelihood.band)])
        directions = np.concatenate([directions, band[..., None]], axis=-1)
    params, root = standard.coordinates.restore(likelihood, standard.params, directions)
    se = np.sqrt(np.einsum("...ij,...ij->...i", root, root))
    return {"params": params, "se": se, "root": root}
