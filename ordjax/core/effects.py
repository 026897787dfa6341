"""Random effects b = L z, for standard normal z and an upper triangular L.

Effect a multiplies a column w_a of the design, so an entry L_ab is an ordinary slope on w_a z_b.
The likelihood's x holds w_a once for each entry, and its term "effect" has those slopes. Given z,
the model is therefore a fixed one, and a variance of zero is no edge of the parameters.
An intercept comes first, so it has an entry for every z and can absorb a slope's origin.
"""

from typing import Any, NamedTuple

import numpy as np

from ordjax.core.arrays import AnyArray, ArrayT, namespace


class Entry(NamedTuple):
    """One entry of L, as a family is told of it."""

    part: int
    column: int
    groups: int
    """The column that holds each row's group."""
    effect: int
    normal: int
    is_intercept: bool


class Effects(NamedTuple):
    """The entries of L. The first five fields have a value for each."""

    params: tuple[int, ...]
    columns: tuple[int, ...]
    parts: tuple[int, ...]
    effect: tuple[int, ...]
    normal: tuple[int, ...]
    factors: tuple[int, ...]
    """Each effect's grouping factor, in order."""
    groups: range
    """The rows of x that hold each factor's groups, as codes."""

    @property
    def size(self) -> int:
        """The number of effects."""
        return len(self.factors)

    @property
    def is_sd(self) -> np.ndarray:
        """Which entries are reported as standard deviations. The others are correlations."""
        return np.equal(self.effect, self.normal)

    def root(self, params: ArrayT) -> ArrayT:
        """L, as (..., effects, effects)."""
        cells = np.eye(self.size**2)[np.array(self.effect) * self.size + self.normal]
        entries = params[..., np.array(self.params), None] * cells.astype(params.dtype)
        return entries.sum(-2).reshape(*params.shape[:-1], self.size, self.size)

    def loadings(self, params: AnyArray, x: AnyArray, margins: int) -> Any:
        """A (margins, effects, rows), such that a row's locations move by A z."""
        xp = namespace(params, x)
        table = [[xp.zeros_like(x[0]) for _ in self.factors] for _ in range(margins)]
        for param, column, part, _, normal in zip(*self[:5], strict=True):
            table[part][normal] = table[part][normal] + params[param] * x[column]
        return xp.stack([xp.stack(row) for row in table])

    def given(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        """The x of the fixed model at z (effects, rows). Any step in x changes alike."""
        x = x.copy()
        x[list(self.columns)] *= z[list(self.normal)]
        return x

    def reported(self, params: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With standard deviations and correlations for L, and directions (..., size, count) too.

        A standard deviation of zero has no derivative, and its correlations no value.
        """
        a, b, root = list(self.effect), list(self.normal), self.root(params)
        change = self.root(directions.mT) @ root.mT[..., None, :, :]
        covariance, change = root @ root.mT, change + change.mT
        with np.errstate(all="ignore"):
            sd = np.sqrt(covariance.diagonal(0, -2, -1))
            growth = change.diagonal(0, -2, -1) / (2 * sd[..., None, :] ** 2)
            unit = np.where(self.is_sd, sd[..., a], sd[..., a] * sd[..., b])
            values = np.where(self.is_sd, sd[..., a], covariance[..., a, b] / unit)
            shrinking = growth[..., a] + np.where(self.is_sd, 0, growth[..., b])
            slopes = change[..., a, b] / unit[..., None, :] - values[..., None, :] * shrinking
        params, directions = params.copy(), directions.copy()
        params[..., self.params], directions[..., self.params, :] = values, slopes.mT
        return params, directions

    def from_reported(self, values: np.ndarray) -> np.ndarray:
        """The parameters with L, or NaN if the correlations are impossible together."""
        entries, is_sd = values[list(self.params)], self.is_sd
        a, b = np.array(self.effect), np.array(self.normal)
        sd, rest = np.zeros(self.size), np.eye(self.size)
        sd[a[is_sd]] = entries[is_sd]
        rest[a[~is_sd], b[~is_sd]] = rest[b[~is_sd], a[~is_sd]] = entries[~is_sd]
        root = np.zeros_like(rest)
        for j in reversed(range(self.size)):  # Cholesky's method, allowing a singular matrix.
            if rest[j, j] > 1e-14:
                root[:, j] = rest[:, j] / np.sqrt(rest[j, j])
                rest = rest - np.outer(root[:, j], root[:, j])
        params = values.copy()
        params[list(self.params)] = sd[a] * root[a, b] if abs(rest).max() < 1e-6 else np.nan
        return params
