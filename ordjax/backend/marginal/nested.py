"""The curvature of one grouping factor, or of two nested ones: a small block for each group.

A *group* is one of the inner factor, and a *unit* one of the outer. A lone factor is an inner one
whose groups are each a unit, which has no effects of its own.
"""

from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from ordjax.backend import resources
from ordjax.backend.marginal.grouped import GroupedRows, summed
from ordjax.backend.marginal.pieces import Piece


class Nested:
    def __init__(self, rows: GroupedRows) -> None:
        self.outer = len(rows.factors) - 1
        """How many effects a unit has. They come first."""
        self.starts = np.flatnonzero(np.diff(rows.index[-1], prepend=-1, append=-1))
        """Each group's first row, and the end."""
        self.members = rows.index[:, self.starts[:-1]].T
        """(groups, effects): where each one's lie in z."""
        self.group = np.arange(len(self.members)).repeat(np.diff(self.starts))
        """Of each row."""
        self.unit = self.members[:, 0] if self.outer else np.arange(len(self.members))
        """Of each group."""
        self.firsts = np.flatnonzero(np.diff(self.unit, prepend=-1, append=-1))
        """Each unit's first group, and the end."""
        self.units = np.empty(rows.size, int)
        self.units[self.members] = self.unit[:, None]
        self._by_group = summed(self.group, np.ones(len(self.group)), len(self.members))
        self._rows, self._pieces = rows, dict[tuple[slice, slice], Piece]()

    def piece(self, span: slice, groups: slice) -> Piece:
        """Some rows of a block of groups. A small data set keeps its pieces between passes."""
        if (piece := self._pieces.get((span, groups))) is None:
            group, count = self.group[span] - groups.start, groups.stop - groups.start
            piece = Piece(self._rows, span, group, count)
            if len(self.group) * len(self._rows.multiplier) <= 1_000_000:
                self._pieces[span, groups] = piece
        return piece

    def threads(self) -> AbstractContextManager[None]:
        return resources.one_blas_thread()

    def by_unit(self, by_group: np.ndarray) -> np.ndarray:
        return np.add.reduceat(by_group, self.firsts[:-1]) if self.outer else by_group

    def factor(self, by_row: np.ndarray) -> NestedCurvature:
        """No variance exceeds the prior's, as it might where the likelihood is not log-concave."""
        size, o = len(by_row), self.outer
        blocks = (self._by_group @ by_row.reshape(size * size, -1).T).reshape(-1, size, size)
        values, axes = blocks[:, o:, o], np.ones((len(blocks), 1, 1))
        if size - o > 1:
            values, axes = np.linalg.eigh(blocks[:, o:, o:])
        precisions = 1 + values.clip(0)
        root = np.zeros_like(blocks)
        root[:, o:, o:] = inner = axes / np.sqrt(precisions)[:, None]
        if o:
            slope = -(inner**2)[:, 0, 0] * blocks[:, 1, 0]
            remaining = self.by_unit(blocks[:, 0, 0] + slope * blocks[:, 1, 0])
            root[:, 0, 0] = (1 + remaining.clip(0))[self.unit] ** -0.5
            root[:, 1, 0] = slope * root[:, 0, 0]
        return NestedCurvature(self, root, -np.log(precisions).sum(1) / 2)


class NestedCurvature(NamedTuple):
    pattern: Nested
    root: np.ndarray
    """(groups, effects, effects): R, with which a group's effects are about mode + R t.

    The t are standard normal, and a unit's groups share the first.
    """
    log_volume: np.ndarray
    """(groups): the log determinant of R's inner block."""

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        pattern, o = self.pattern, self.pattern.outer
        t = np.einsum("gab,gak->gbk", self.root[:, o:], vectors[pattern.members[:, o:]])
        if o:
            own = self.root[:, 0, :1] * vectors[pattern.members[:, 0]]
            t[:, 0] = own + pattern.by_unit(t[:, 0])[pattern.unit]
        solved = np.empty_like(vectors)
        solved[pattern.members] = np.einsum("gab,gbk->gak", self.root, t)
        return solved

    def covariance(self, index: np.ndarray) -> np.ndarray:
        root = self.root[np.searchsorted(self.pattern.members[:, -1], index[-1])]
        return (root @ root.mT).transpose(1, 2, 0)
