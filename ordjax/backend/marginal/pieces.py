"""Consecutive rows, and the sums that carry their derivatives at the nodes to the parameters."""

from functools import cached_property, partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import scipy.sparse

from ordjax.backend.marginal.grouped import GroupedRows, summed
from ordjax.core.jets import total_of


class Piece:
    """`group` numbers each row's among the `count` groups of its block."""

    def __init__(self, rows: GroupedRows, span: slice, group: np.ndarray, count: int) -> None:
        self._rows, self.span, self.group, self._count = rows, span, group, count
        self.by_group = summed(group, rows.weights[span], count)
        self._params = [np.flatnonzero(rows.multiplier == a) for a in range(1 + len(rows.index))]

    def gradients(self, first: np.ndarray) -> np.ndarray:
        """(parameters * groups, nodes): each group's sum of J'g, where all effects are one."""
        each = zip(self._to_groups, first, strict=True)
        return total_of(matrix @ slopes for matrix, slopes in each)

    def hessian(self, moments: np.ndarray) -> np.ndarray:
        """The sum of J' E(H f f') J, for the factors f = (1, z) of the parameters' columns.

        `moments` is (slots, slots, factors, factors, rows), with the rows' weights.
        """
        params, designs = self._params, self._designs
        hessian = np.empty((len(self._rows.multiplier),) * 2)
        for a, b in combinations_with_replacement(range(len(params)), 2):
            weighted = np.einsum("stn,tpn->spn", moments[:, :, a, b], designs[b])
            block = (designs[a] @ weighted.mT).sum(0)
            hessian[params[a][:, None], params[b]] = block
            hessian[params[b][:, None], params[a]] = block.T
        return hessian

    @cached_property
    def _jacobians(self) -> list[Any]:
        return [jacobian[self.span] for jacobian in self._rows.jacobians]

    @cached_property
    def _designs(self) -> list[np.ndarray]:
        """J (slots, parameters, rows), for the parameters of each factor."""
        dense = np.array([jacobian.toarray(order="F").T for jacobian in self._jacobians])
        return [dense.take(each, 1) for each in self._params]

    @cached_property
    def _to_groups(self) -> list[Any]:
        matrices = []
        for jacobian in self._jacobians:
            spread = partial(np.repeat, repeats=np.diff(jacobian.indptr))
            data = jacobian.data * spread(self._rows.weights[self.span])
            targets = jacobian.indices * self._count + spread(self.group)
            shape = jacobian.shape[1] * self._count, len(self.group)
            matrices.append(scipy.sparse.csc_array((data, targets, jacobian.indptr), shape))
        return matrices
