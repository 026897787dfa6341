"""The curvature of crossed intercepts, C = [[D, B], [B', E]].

The largest factor's block D is diagonal, so it is eliminated. With U = D^-1 B, that leaves the
dense S = E - B'U of the other factors. B has an entry for each pair of groups that share a row.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy

from ordjax.backend import resources
from ordjax.backend.marginal.grouped import GroupedRows


class Blocks(NamedTuple):
    diagonal: np.ndarray
    entries: np.ndarray
    """Of B."""
    rest: np.ndarray


class Crossed:
    def __init__(self, rows: GroupedRows) -> None:
        self.units, self.head = np.zeros(rows.size, int), rows.index[0].max() + 1
        self.tail = rows.size - self.head
        self._first, others = rows.index[0], rows.index[1:] - self.head
        pairs, self._entry = np.unique((self._first * self.tail + others).ravel(), False, True)
        self.levels, self.columns = np.divmod(pairs, max(self.tail, 1))
        """Of each entry of B."""
        self._pointers = np.searchsorted(self.levels, np.arange(self.head + 1))
        self._in_rest = (others[:, None] * self.tail + others).ravel()

    def threads(self) -> AbstractContextManager[None]:
        """BLAS's own pay only for a large S. Between short calls they spin, and hold up ours."""
        return resources.one_blas_thread() if self.tail < 800 else nullcontext()

    def blocks(self, by_row: np.ndarray) -> Blocks:
        """The sum of the rows' matrices (effects, effects, rows)."""
        rest = np.bincount(self._in_rest, by_row[1:, 1:].ravel(), self.tail**2)
        return Blocks(
            np.bincount(self._first, by_row[0, 0]),
            np.bincount(self._entry, by_row[0, 1:].ravel()).astype(float),
            rest.reshape(self.tail, self.tail).astype(float),
        )

    def factor(self, by_row: np.ndarray) -> CrossedCurvature:
        try:
            return CrossedCurvature(self, self.blocks(by_row))
        except np.linalg.LinAlgError:  # Away from the mode, a heavy tail can curve upward.
            return CrossedCurvature(self, self.blocks(by_row * (np.trace(by_row) > 0)))

    def matrix(self, entries: np.ndarray) -> Any:
        return scipy.sparse.csr_array(
            (entries, self.columns, self._pointers), (self.head, self.tail)
        )

    def gram(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """L'R, for matrices with the pattern of B."""
        each = zip(self._strips(left), self._strips(right), strict=True)
        return sum((one.T @ other.toarray() for (_, one), (_, other) in each), np.zeros(()))

    def product_at(
        self, entries: np.ndarray, dense: np.ndarray, levels: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        """Some entries of M times a dense matrix, for an M with the pattern of B."""
        values = np.empty(levels.shape)
        for first, strip in self._strips(entries):
            inside = (levels >= first) & (levels < first + strip.shape[0])
            values[inside] = (strip @ dense)[levels[inside] - first, columns[inside]]
        return values

    def _strips(self, entries: np.ndarray) -> Iterator[tuple[int, Any]]:
        """Few enough rows at a time for their dense form to be no larger than S, or small."""
        matrix, step = self.matrix(entries), max(self.tail, 1_000_000 // max(self.tail, 1))
        for first in range(0, self.head, step):
            yield first, matrix if step >= self.head else matrix[first : first + step]


class CrossedCurvature:
    def __init__(self, pattern: Crossed, blocks: Blocks) -> None:
        self.pattern, self.diagonal = pattern, 1 + blocks.diagonal
        if not (self.diagonal > 0).all():
            raise np.linalg.LinAlgError
        self.ratios = blocks.entries / self.diagonal[pattern.levels]
        """The entries of U."""
        schur = np.eye(pattern.tail) + blocks.rest - pattern.gram(blocks.entries, self.ratios)
        self.lower = np.linalg.cholesky(schur)

    @property
    def log_determinant(self) -> float:
        return np.log(self.diagonal).sum() + 2 * np.log(self.lower.diagonal()).sum()

    @cached_property
    def inverse(self) -> np.ndarray:
        """Of S."""
        return self._divided(np.eye(len(self.lower)))

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        ratios, (head, tail) = (
            self.pattern.matrix(self.ratios),
            np.split(vectors, [len(self.diagonal)]),
        )
        tail = self._divided(tail - ratios.T @ head)
        return np.vstack([head / self.diagonal[:, None] - ratios @ tail, tail])

    def covariance(self, index: np.ndarray) -> np.ndarray:
        pattern, first, others = self.pattern, index[0], index[1:] - self.pattern.head
        levels = np.append(pattern.levels, np.broadcast_to(first, others.shape))
        products = pattern.product_at(
            self.ratios, self.inverse, levels, np.append(pattern.columns, others)
        )
        at_entries, crossed = np.split(products, [len(self.ratios)])
        gained = np.bincount(pattern.levels, self.ratios * at_entries, pattern.head)
        covariance = np.empty((len(index), *index.shape))
        covariance[0, 0] = (1 / self.diagonal + gained)[first]
        covariance[0, 1:] = covariance[1:, 0] = -crossed.reshape(others.shape)
        covariance[1:, 1:] = self.inverse[others[:, None], others]
        return covariance

    def traces(self, changes: Iterator[np.ndarray]) -> np.ndarray:
        """trace(C^-1 P C^-1 Q) for each pair of changes in C, which are given by row."""
        pattern, in_head, in_border, weighted, in_tail = self.pattern, [], [], [], []
        for diagonal, entries, rest in map(pattern.blocks, changes):
            stretch = diagonal[pattern.levels] * self.ratios
            half = pattern.gram(entries - stretch / 2, self.ratios)
            in_head.append(diagonal / self.diagonal)
            in_border.append(border := entries - stretch)
            product = pattern.product_at(border, self.inverse, pattern.levels, pattern.columns)
            weighted.append(product / self.diagonal[pattern.levels])
            in_tail.append(self.inverse @ (rest - half - half.T))
        traces = np.inner(in_head, in_head) + 2 * np.inner(in_border, weighted)
        for i, one in enumerate(in_tail):
            transposed = one.T.copy()
            traces[i] += [np.vdot(transposed, other) for other in in_tail]
        return traces

    def _divided(self, matrix: np.ndarray) -> np.ndarray:
        return scipy.linalg.cho_solve((self.lower, True), matrix, check_finite=False)
