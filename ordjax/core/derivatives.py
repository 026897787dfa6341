"""The log-likelihood with its exact gradient and Hessian in compiled code, by blocks of rows.

Autodiff gives each row's derivatives in its slots, and `assembly` carries them to the parameters.
The intercepts' part is summed per cell or cut, so that its cost does not grow with the levels.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ordjax.core import assembly, jets
from ordjax.core.arrays import ArrayT, add_at, matmul, triangle_positions
from ordjax.core.assembly import Placement, table_indices
from ordjax.core.information import Information
from ordjax.core.jacobian import Factors, GroupDesigns, Jacobian, TermGroup, fine_groups
from ordjax.core.jets import Jet
from ordjax.core.likelihood import LevelMaps, Likelihood, Place, every_cell
from ordjax.core.rows import Rows

CPU_BLOCK = 504
"""Rows per block that stay in a core's cache. At 512, a block's columns would collide in it."""
_FEW_INTERCEPTS = 12
"""Up to so many, their Hessian with the other terms is cheaper by matrix products than per cell."""
_FEW_GATHERED = 40
"""The most parameters whose Hessian a GPU gathers, by indices that are written into the program."""


class Derivatives[ArrayT: Any](NamedTuple):
    loglik: ArrayT
    gradient: ArrayT
    information: Information
    """Minus the Hessian."""


class _Sums(NamedTuple):
    loglik: Array
    products: list[Array]
    """Each group's `assembly.cross_product`."""
    per_cell: Array
    """Each intercept slot's gradient and Hessian with any groups, then the slots' own triangle."""
    band: Array
    """In its place, per intercept of a band: the gradient, and the information's two diagonals."""
    border: Array


@jax.named_scope("newton_step")
def derivatives(
    likelihood: Likelihood,
    params: Array,
    block: Callable[[Array], Rows],
    blocks: Array | int,
    level_maps: LevelMaps | None = None,
    varying_columns: tuple[int, ...] | None = None,
) -> Derivatives:
    """Summed over `block(0)` to `block(blocks - 1)`. With `varying_columns`, x is a `SharedX`."""
    band, size = likelihood.band, likelihood.size - likelihood.band
    groups, intercepts = fine_groups(likelihood, varying_columns)
    few = sum(len(group.params) for group in intercepts) <= _FEW_INTERCEPTS
    in_products, in_cells = (groups + intercepts, []) if few else (groups, groups)
    shared = varying_columns is not None

    def add_block(index: Array, sums: _Sums) -> _Sums:
        rows = jets.pin(block(index))
        places = likelihood.places(rows.y, level_maps)
        jet = _weighted(likelihood, row_jet(likelihood, params, rows.x, places), rows, shared)
        designs = Jacobian.at(likelihood, in_products, rows.x, places).designs
        products = [
            product + assembly.cross_product(jet, designs[i:], pairwise=shared)
            for i, product in enumerate(sums.products)
        ]
        sums = sums._replace(
            loglik=sums.loglik + matmul(rows.weights, jet.value), products=products
        )
        if band:
            return _add_to_band(sums, jet, designs, places[0], others[1:])
        slots: list[Factors] = [{slot: 1} for group in intercepts for slot in group.slots]
        pieces = []
        for slot in slots:
            pieces += assembly.row_terms(jet, slot, designs[: len(in_cells)])
        pairs = combinations_with_replacement(slots, 2)
        pieces += [assembly.curvature(jet, *pair)[None] for pair in pairs]
        cell = reduce(lambda y, z: y * (likelihood.levels[1] + 1) + z, rows.y)
        return sums._replace(per_cell=_add_per_cell(sums.per_cell, cell, pieces, shared))

    placements = [assembly.place_product(in_products[i:], band, size) for i in range(len(groups))]
    targets = _intercepts_of_cells(likelihood, intercepts, level_maps)
    (cell_count, slot_count), others = targets.shape, [size, *table_indices(in_cells, band)]
    zeros = partial(jnp.zeros, dtype=params.dtype)
    empty = _Sums(
        zeros(()),
        [zeros((placement.rows.size, placement.columns.size)) for placement in placements],
        zeros((0 if band else cell_count, slot_count * len(others) + math.comb(slot_count + 1, 2))),
        zeros((band, 3)),
        zeros((band, size)),
    )
    loglik, parts, per_cell, head, border = lax.fori_loop(0, blocks, add_block, empty)
    own = np.arange(slot_count * len(others)).reshape(slot_count, -1)
    per_cell = per_cell[:, np.hstack([own, own.size + triangle_positions(slot_count)])]

    def assembled(place: Callable[..., tuple[Placement, Array]]) -> tuple[Array, Array]:
        sums = [*zip(placements, parts, strict=True)]
        sums += [] if band else [place(per_cell, targets, others, intercepts)]
        table = assembly.Table.of([placement for placement, _ in sums], size)
        method = (
            table.gather if place is _by_intercept and size <= _FEW_GATHERED else table.assemble
        )
        return method([values for _, values in sums])

    gradient, hessian = zeros(0), zeros((0, 0))
    if size:
        # A GPU would add the cells that share an intercept in any order, and so round at random.
        gradient, hessian = lax.platform_dependent(
            cpu=partial(assembled, _by_cell), default=partial(assembled, _by_intercept)
        )
    return Derivatives(
        loglik,
        jnp.concatenate([head[:, 0], gradient]),
        Information(head[:, 1], head[:, 2], border, -hessian),
    )


def row_jet(likelihood: Likelihood, params: Array, x: Array, places: list[Place]) -> Jet:
    """Each row's log-probability, with its derivatives in the slots."""
    slots = jets.pin(likelihood.slots(params, x, places))
    return likelihood.row_model.jet(slots, [place.ends for place in places])


def _weighted(likelihood: Likelihood, jet: Jet, rows: Rows, shared: bool) -> Jet:
    """The jet with its derivatives, but not its value, times the rows' weights."""
    if shared and likelihood.can_be_invalid:
        # Data sets that share y cannot blank their weightless rows, which may be impossible.
        jet = jax.tree.map(lambda d: jnp.where(rows.weights != 0, d, 0), jet)
    first, second = jax.tree.map(lambda d: d * rows.weights, (jet.first, jet.second))
    if likelihood.association is not None:  # These are then long sums, and are used many times.
        first, second = jets.pin((first, second))
    return Jet(jet.value, first, second)


def _intercepts_of_cells(
    likelihood: Likelihood, intercepts: list[TermGroup], level_maps: LevelMaps | None
) -> Array:
    """The parameter (cells, intercept slots) that each slot reads. Missing is a level here."""
    codes = jnp.asarray(every_cell(tuple(levels + 1 for levels in likelihood.levels)))
    cuts = likelihood.slot_cuts(likelihood.places(codes, level_maps))
    return jnp.stack([g.params[0] + cuts[slot] for g in intercepts for slot in g.slots], 1)


def _add_per_cell(totals: Array, cell: Array, pieces: list[Array], shared: bool) -> Array:
    """Add each row's values, which the pieces (values, rows) hold, to the totals of its cell."""

    def scatter() -> Array:
        return add_at(totals, cell, jnp.concatenate(jets.pin(pieces)).T)

    def product() -> Array:
        members = jax.nn.one_hot(cell, len(totals), dtype=totals.dtype, axis=0)
        if not shared:
            return totals + matmul(members, jnp.concatenate(pieces).T)
        values = jets.pin([value for piece in pieces for value in piece])
        return totals + jets.stack([assembly.product(members, value) for value in values]).T

    if shared and len(totals) <= 8:
        return product()
    # On a GPU, rows that scatter to the same few cells would queue for them, in any order.
    return lax.platform_dependent(cpu=scatter, default=product)


def _by_cell(
    per_cell: Array, targets: Array, others: list[int], _: list[TermGroup]
) -> tuple[Placement, Array]:
    """The sums per cell as they are: a slot's row has the columns `others`, then the slots."""
    columns = jnp.broadcast_to(jnp.array(others, jnp.int32), (len(targets), len(others)))
    shares = np.repeat([1, 0.5], [len(others), targets.shape[1]])[None, None]
    columns = jnp.concatenate([columns, targets], 1)[:, None]
    return Placement(targets[..., None], columns, shares), per_cell


def _by_intercept(
    per_cell: Array, targets: Array, others: list[int], intercepts: list[TermGroup]
) -> tuple[Placement, Array]:
    """The same, added up by products: an intercept's row has `others`, then the intercepts."""
    params = np.concatenate([group.params for group in intercepts])
    reads = (targets[..., None] == params).astype(per_cell.dtype)
    crossed = (per_cell[..., len(others) :, None] * reads[:, None]).sum(2)
    values = jnp.concatenate([per_cell[..., : len(others)], crossed], 2)
    shares = np.repeat([1, 0.5], [len(others), len(params)])[None]
    placement = Placement(params[:, None], np.append(others, params).astype(np.int32)[None], shares)
    return placement, matmul(reads.reshape(-1, len(params)).T, values.reshape(targets.size, -1))


def _add_to_band(
    sums: _Sums, jet: Jet, designs: GroupDesigns, place: Place, params: list[int]
) -> _Sums:
    """Add each row to the intercepts at its two cuts. `params` are those of the designs."""
    band, border = sums.band, sums.border
    for slot, cut in enumerate(place.cuts):
        gradient, *crossed = assembly.row_terms(jet, {slot: 1}, designs)
        # A level's upper cut is beside its lower one, and holds the entry that joins them.
        joining = jnp.zeros_like(jet.value) if slot else jet.second[0, 1]
        band = add_at(band, cut, jets.stack([gradient[0], -jet.second[slot, slot], -joining]).T)
        if crossed:
            border = add_at(border, cut, -jnp.concatenate(jets.pin(crossed))[np.argsort(params)].T)
    return sums._replace(band=band, border=border)
