"""The chain rule from the rows' slots to the parameters, for NumPy and JAX arrays alike.

If a row's weighted log-probability has the gradient g and the Hessian H in its slots, the
log-likelihood has the gradient sum(J'g) and the Hessian sum(J'HJ), since the slots are linear in
the parameters. NumPy arrays may have an axis of data sets, which then leads in the sums.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ordjax.core import jets
from ordjax.core.arrays import AnyArray, ArrayT, matmul, namespace, sum_at, take, triangle_positions
from ordjax.core.jacobian import Factors, GroupDesigns, SlotDesign, TermGroup, has_one_dataset
from ordjax.core.jets import Jet, times, total_of

_TILE = 8
"""XLA's product on a CPU is up to twice as quick if its right factor has whole tiles of so many
columns, and its left may have any number of rows. So data sets in step go on the right.
"""
_RUN = 512
"""Rows that are searched together for columns of zeros."""


def slope(jet: Jet, factors: Factors) -> AnyArray:
    """Each row's f'g."""
    return total_of([times(jet.first[slot], factor) for slot, factor in factors.items()])


def curvature(jet: Jet, one: Factors, other: Factors) -> AnyArray:
    """Each row's one' H other."""
    terms = []
    for a, left in one.items():
        for b, right in other.items():
            terms.append(times(times(jet.second[(a, b) if a <= b else (b, a)], left), right))
    return total_of(terms)


def row_terms(jet: Jet, factors: Factors, designs: GroupDesigns) -> list[Any]:
    """Each row's f'g as (1, rows), then its f'HJ as (parameters, rows) for each of some groups."""

    def term(other: SlotDesign) -> AnyArray:
        # Unless it is stored, XLA computes the curvature anew for each parameter.
        return jets.stored(curvature(jet, factors, other.factors))[None] * other.matrix

    return [slope(jet, factors)[None], *(total_of(map(term, group)) for group in designs)]


def cross_product(jet: Jet, designs: GroupDesigns, pairwise: bool) -> Any:
    """The first group's gradient, and beneath it the Hessian of each of the groups with the first.

    That is (1 + all their parameters, its parameters). It takes one matrix product for each design
    of the first group, or `pairwise` one for each pair of designs, which gains from those that data
    sets share.
    """
    method = _pairwise_product if pairwise else _stacked_product
    return total_of([method(jet, design, designs) for design in designs[0]])


def _stacked_product(jet: Jet, design: SlotDesign, designs: GroupDesigns) -> AnyArray:
    terms = row_terms(jet, design.factors, designs)
    return _row_sums(design.matrix, _stack(terms))[..., : sum(map(len, terms))].mT


def _pairwise_product(jet: Jet, design: SlotDesign, designs: GroupDesigns) -> AnyArray:
    gradient = _weighted_sums(slope(jet, design.factors), design.matrix)[..., None, :]
    hessians = (total_of([_pair(jet, other, design) for other in group]) for group in designs)
    return namespace(gradient).concatenate([gradient, *hessians], axis=-2)


def _stack(pieces: list[AnyArray]) -> AnyArray:
    """In JAX, with zeros up to a whole tile."""
    if isinstance(pieces[0], np.ndarray):
        return np.concatenate(pieces)
    filler = jnp.zeros((-sum(map(len, pieces)) % _TILE, pieces[0].shape[1]), pieces[0].dtype)
    # XLA does not vectorise arithmetic that it has fused into a concatenation.
    return jnp.concatenate([*jets.pin(pieces), filler])


def product(a: AnyArray, b: AnyArray) -> Any:
    """a @ b. XLA would swap the factors to spare a transpose of the result: see `_TILE`."""
    if namespace(a, b) is np:
        return a @ b
    return lax.platform_dependent(
        a, b, cpu=lambda a, b: lax.optimization_barrier(matmul(a, b)), default=matmul
    )


def _row_sums(a: AnyArray, b: AnyArray) -> AnyArray:
    """The sums (..., i, j) over the rows of a (i, ..., rows) times b (j, ..., rows)."""
    return product(a.swapaxes(0, -2), b.swapaxes(0, -2).mT)


def _weighted_sums(weights: AnyArray, matrix: AnyArray) -> AnyArray:
    """The sums (..., i) over the rows of weights (..., rows) times a matrix (i, ..., rows)."""
    if not has_one_dataset(matrix):
        return _row_sums(weights[None], matrix)[..., 0, :]
    return product(matrix.reshape(len(matrix), -1), jets.stored(weights).T).T


def _pair(jet: Jet, one: SlotDesign, other: SlotDesign) -> AnyArray:
    """The Hessian (..., one's parameters, other's) that two designs give.

    What data sets share is multiplied first, so that one matrix product serves them all.
    """
    weights, a, b = curvature(jet, other.factors, one.factors), one.matrix, other.matrix
    if _is_wide_nominal(one) and isinstance(weights, np.ndarray) and weights.size == a.shape[-1]:
        return _sums_without_zeros(a, weights, b)
    if not one.shared:
        return _row_sums(b, jets.stored(a * weights[None])).mT
    if not other.shared:
        return _row_sums(a, jets.stored(b * weights[None]))
    if one is not other:
        sums = _weighted_sums(weights, (a[:, None] * b[None]).reshape(-1, *a.shape[1:]))
        return sums.reshape(*sums.shape[:-1], len(a), len(b))
    i, j = np.triu_indices(len(a))
    return _weighted_sums(weights, a[i] * a[j])[..., triangle_positions(len(a))]


def _is_wide_nominal(design: SlotDesign) -> bool:
    """A design for one slot is zero, in each row, at all cuts but that row's own."""
    return len(design.factors) == 1 and len(design.matrix) >= _RUN // 2


def _sums_without_zeros(a: AnyArray, weights: np.ndarray, b: AnyArray) -> np.ndarray:
    """`_pair` for one data set. Rows in the order of their outcomes share their zeros."""
    sums = np.zeros((len(a), len(b)))
    for first in range(0, weights.size, _RUN):
        left, right = (m.reshape(len(m), -1)[:, first : first + _RUN] for m in (a, b))
        i, j = (np.flatnonzero(m.any(1)) for m in (left, right))
        sums[np.ix_(i, j)] += matmul(left[i] * weights.ravel()[first : first + _RUN], right[j].T)
    return sums.reshape(*weights.shape[:-1], *sums.shape)


class Placement(NamedTuple):
    """Where some sums go in a table T, such that T + T' is the Hessian bordered by the gradient.

    The table has a row and a column for each parameter past the band, and one for the gradient.
    The three arrays broadcast to the shape of the sums.
    """

    rows: AnyArray
    columns: AnyArray
    shares: np.ndarray
    """A half for blocks that are symmetric already, and else one."""


def table_indices(groups: Sequence[TermGroup], band: int) -> list[int]:
    return [index - band for group in groups for index in group.params.tolist()]


def place_product(groups: Sequence[TermGroup], band: int, size: int) -> Placement:
    """For the `cross_product` of these groups, in a table for `size` parameters."""
    rows, columns = [size, *table_indices(groups, band)], table_indices(groups[:1], band)
    shares = np.ones((len(rows), 1))
    shares[1 : 1 + len(groups[0].params)] = 0.5
    return Placement(np.array(rows, np.int32)[:, None], np.array(columns, np.int32)[None], shares)


class Table(NamedTuple):
    """Several placements, flattened into one for a single scatter."""

    size: int
    positions: AnyArray
    shares: AnyArray

    @classmethod
    def of(cls, placements: Sequence[Placement], size: int) -> Table:
        xp = namespace(*(array for placement in placements for array in placement))
        positions = [xp.asarray(p.rows) * (size + 1) + p.columns for p in placements]
        each = zip(placements, positions, strict=True)
        shares = [xp.broadcast_to(p.shares, at.shape).ravel() for p, at in each]
        return cls(size, xp.concatenate([at.ravel() for at in positions]), xp.concatenate(shares))

    def assemble(self, sums: Sequence[ArrayT], lead: tuple[int, ...] = ()) -> tuple[ArrayT, ArrayT]:
        """From each placement's sums, the gradient (*lead, size) and the Hessian."""
        size, side = self.size, self.size + 1
        values = namespace(*sums).concatenate([part.reshape(*lead, -1) for part in sums], axis=-1)
        table = sum_at(self.positions, values * self.shares.astype(values.dtype), side * side)
        table = table.reshape(*lead, side, side)
        table = table + table.mT
        return table[..., size, :size], table[..., :size, :size]

    def gather(self, sums: Sequence[ArrayT]) -> tuple[ArrayT, ArrayT]:
        """`assemble` for positions that are known beforehand: each entry reads its own few sums.

        On a GPU that fuses with what follows, as a scatter cannot.
        """
        side, count = self.size + 1, len(self.positions)
        shares: Any = np.zeros((side * side, count))
        shares[self.positions, np.arange(count)] = self.shares
        shares = shares.reshape(side, side, count)
        shares = (shares + shares.swapaxes(0, 1))[:, :-1].transpose(2, 0, 1)
        sources = np.argsort(shares == 0, 0, stable=True)[: (shares != 0).sum(0).max()]
        values = jnp.concatenate([part.ravel() for part in sums])
        shares = np.take_along_axis(shares, sources, 0).astype(values.dtype)
        table = total_of(
            jnp.where(share != 0, share * take(values[None], source)[0], 0)
            for share, source in zip(shares, sources.astype(np.int32), strict=True)
        )
        return table[-1], table[:-1]
