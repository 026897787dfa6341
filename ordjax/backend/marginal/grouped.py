"""One data set's rows in their groups, and the rows' probabilities when their effects are given."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from ordjax.backend import elementwise
from ordjax.backend.elementwise import StackedJet
from ordjax.backend.rowwise import in_blocks
from ordjax.core.jacobian import Jacobian, few_groups
from ordjax.core.likelihood import LevelMaps, Likelihood, Place
from ordjax.core.rows import Rows


class Predictors(NamedTuple):
    """At some parameters."""

    slots: np.ndarray
    """(slots, rows), with the effects at zero."""
    loadings: np.ndarray
    """(margins, effects, rows): see `Effects.loadings`."""


def nesting(codes: Sequence[np.ndarray]) -> list[int] | None:
    """The factors from the outer to the inner if there is one, or two that are nested."""
    if len(codes) == 1:
        return [0]
    for outer, inner in [(0, 1), (1, 0)] if len(codes) == 2 else []:
        parent = np.zeros(codes[inner].max() + 1, int)
        parent[codes[inner]] = codes[outer]
        if (parent[codes[inner]] == codes[outer]).all():
            return [outer, inner]
    return None


class GroupedRows:
    """The rows that have weight, sorted by group.

    All groups' standard normal effects form one vector z. The factors lie in it from the outer to
    the inner, or if they are crossed from the largest down, and a group's effects lie together.
    Arrays with an axis of effects have them in that order.
    """

    def __init__(self, likelihood: Likelihood, rows: Rows, level_maps: LevelMaps | None) -> None:
        effects = likelihood.effects
        assert effects is not None
        self.likelihood, self.effects = likelihood, effects
        used = np.flatnonzero(rows.weights > 0)
        codes = [_renumbered(rows.x[row, used].astype(int)) for row in effects.groups]
        nested = nesting(codes)
        self.is_nested = nested is not None
        self.factors = nested or sorted(range(len(codes)), key=lambda f: -codes[f].max())
        order = np.lexsort([codes[f] for f in reversed(self.factors)])
        self.positions = used[order]
        """Of these rows among the given ones."""
        self.x, y, self.weights = (array[..., self.positions] for array in rows)
        self.places = likelihood.places(y, level_maps)
        self.order = np.argsort([self.factors.index(f) for f in effects.factors], kind="stable")
        """The model's effect in each place."""
        index, self.size = [], 0
        for factor in self.factors:
            group, width = codes[factor][order], effects.factors.count(factor)
            if nested:  # Inner groups are numbered as they now lie.
                group = np.cumsum(np.diff(group, prepend=group[0]) != 0)
            index += [self.size + width * group + i for i in range(width)]
            self.size += width * (group.max() + 1)
        self.index = np.array(index)
        """(effects, rows): where each row's lie in z."""
        self.multiplier = np.zeros(likelihood.size, int)
        """For each parameter, what multiplies its column: its place in (1, effects)."""
        self.multiplier[list(effects.params)] = 1 + np.argsort(self.order)[list(effects.normal)]
        self.shifts = likelihood.shifts
        self.jacobians = self._jacobians(y, level_maps)
        """For each slot, its sparse derivatives (rows, parameters) where all effects are one."""

    def predictors(self, params: np.ndarray) -> Predictors:
        slots = self.likelihood.slots(params * (self.multiplier == 0), self.x, self.places)
        loadings = self.effects.loadings(params, self.x, len(self.shifts))
        return Predictors(np.array(slots), loadings[:, self.order])

    def moved(self, at: Predictors, by: np.ndarray, span: slice = slice(None)) -> tuple[Any, ...]:
        """The row function's arguments for some rows, shifted by (margins, rows, nodes)."""
        slots = list(at.slots[:, span, None])
        for margin, slot in zip(*self.shifts.nonzero(), strict=True):
            slots[slot] = slots[slot] + by[margin]
        places = [Place(*(field[span, None] for field in place)) for place in self.places]
        return self.likelihood.row_model, slots, places

    def given(self, at: Predictors, z: np.ndarray) -> tuple[Any, ...]:
        """The same for all rows, at one z."""
        return self.moved(at, (at.loadings * z[self.index]).sum(1)[..., None])

    def jet(self, at: Predictors, z: np.ndarray) -> StackedJet:
        jet = elementwise.log_probability(*self.given(at, z))
        return StackedJet(jet.stacked[..., 0], len(at.slots))

    def total(self, by_row: np.ndarray) -> np.ndarray:
        """From values (effects, rows, ...) to their weighted sums (z, ...)."""
        flat = by_row.reshape(self.index.size, -1)
        weights = np.tile(self.weights, len(self.index))
        sums = summed(self.index.ravel(), weights, self.size) @ flat
        return sums.reshape(self.size, *by_row.shape[2:])

    def jacobian_at(self, z: np.ndarray) -> np.ndarray:
        """(slots, rows, parameters): the derivatives of the slots, with z held."""
        factors = np.vstack([np.ones(len(self.weights)), z[self.index]])[self.multiplier].T
        return np.array([jacobian.toarray() * factors for jacobian in self.jacobians])

    def _jacobians(self, y: np.ndarray, level_maps: LevelMaps | None) -> list[Any]:
        likelihood, slots = self.likelihood, self.shifts.shape[1]

        def block(x: np.ndarray, y: np.ndarray) -> list[Any]:
            places = likelihood.places(y, level_maps)
            jacobian = Jacobian.at(likelihood, few_groups(likelihood), x, places)
            unit = np.broadcast_to(np.eye(slots)[..., None], (slots, slots, y.shape[1]))
            dense = jacobian.transposed_times(unit, range(likelihood.size))
            return [_sparse(each.T.copy()) for each in dense]

        blocks = in_blocks(block, self.x, y, per_row=slots * likelihood.size)
        each = zip(*blocks, strict=True)
        return [scipy.sparse.vstack(parts, "csr") if parts[1:] else parts[0] for parts in each]


def _renumbered(codes: np.ndarray) -> np.ndarray:
    """From zero without gaps, in the same order."""
    return (np.cumsum(np.bincount(codes) > 0) - 1)[codes]


def _sparse(dense: np.ndarray) -> Any:
    """SciPy's own conversion takes three times as long."""
    entries = np.flatnonzero(dense != 0)
    pointers = np.searchsorted(entries, np.arange(0, dense.size + 1, dense.shape[1])).astype(
        np.int32
    )
    columns = entries.astype(np.int32) % np.int32(dense.shape[1])
    return scipy.sparse.csr_array((dense.ravel()[entries], columns, pointers), dense.shape)


def summed(codes: np.ndarray, weights: np.ndarray, count: int) -> Any:
    """The matrix (count, rows) that takes the weighted sum of each code's rows."""
    return scipy.sparse.csc_array((weights, codes, np.arange(len(codes) + 1)), (count, len(codes)))
