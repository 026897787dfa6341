"""The joint mode of all groups' effects, given the parameters."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from ordjax.backend.elementwise import StackedJet
from ordjax.backend.marginal.grouped import GroupedRows, Predictors


class Curvature(Protocol):
    """C = I + sum(A' W A), factored: minus the Hessian in z of the rows' and z's log-density."""

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        """C^-1 times vectors (z, count)."""

    def covariance(self, index: np.ndarray) -> np.ndarray:
        """The entries (effects, effects, count) of C^-1 at an index (effects, count)."""


class Pattern(Protocol):
    """Which groups share rows."""

    units: np.ndarray
    """For each entry of z, a number from zero. Different units are independent."""

    def factor(self, by_row: np.ndarray) -> Any:
        """The `Curvature`, from each row's weighted A' W A (effects, effects, rows)."""


class Mode(NamedTuple):
    z: np.ndarray
    step: np.ndarray
    """Newton's next."""
    jet: StackedJet
    curvature: Any


def find_mode(
    rows: GroupedRows, pattern: Pattern, at: Predictors, z: np.ndarray, tolerance: float
) -> Mode | None:
    """Newton's method from z, until no step is longer than `tolerance` posterior deviations.

    Each unit shortens its own steps. There is no mode where some probability is negative.
    """
    best, step, of_row = None, np.zeros_like(z), pattern.units[rows.index[0]]
    for _ in range(200):
        jet = rows.jet(at, trial := z + step)
        value = np.bincount(of_row, rows.weights * jet.value)
        value -= np.bincount(pattern.units, trial**2) / 2
        if best is None and not np.isfinite(value).all():
            return None
        if best is not None and (worse := ~(value >= best - 1e-11 * (1 + abs(best)))).any():
            step = np.where(worse[pattern.units], step / 3, step)
            continue
        z, best = trial, value
        first = np.einsum("man,mn->an", at.loadings, rows.shifts @ jet.first)
        second = np.tensordot(rows.shifts, np.tensordot(rows.shifts, jet.second, 1), (1, 1))
        loaded = np.einsum("jan,jkn->akn", at.loadings, second * -rows.weights)
        by_row = np.einsum("akn,kbn->abn", loaded, at.loadings)
        if not np.isfinite(by_row).all():
            return None
        gradient, curvature = rows.total(first) - z, pattern.factor(by_row)
        step = curvature.solve(gradient[:, None])[:, 0]
        if abs(step * gradient).max() < tolerance**2:
            return Mode(z, step, jet, curvature)
    return None


def mode_slopes(rows: GroupedRows, at: Predictors, mode: Mode, jacobian: np.ndarray) -> np.ndarray:
    """The mode's derivatives (z, parameters), by the implicit function theorem.

    `jacobian` is `GroupedRows.jacobian_at` the mode.
    """
    crossed = np.einsum("msn,snp->mnp", np.tensordot(rows.shifts, mode.jet.second, 1), jacobian)
    by_row = np.einsum("man,mnp->anp", at.loadings, crossed)
    first, effects = rows.shifts @ mode.jet.first, rows.effects
    for param, column, part in zip(*effects[:3], strict=True):
        by_row[rows.multiplier[param] - 1, :, param] += first[part] * rows.x[column]
    return mode.curvature.solve(rows.total(by_row))
