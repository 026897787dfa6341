"""The log-likelihood with its exact gradient and Hessian, a block of rows at a time.

Autodiff gives each row's derivatives in its few predictors, called slots here. The predictors are
linear in the parameters, so sums carry those derivatives over: matrix products for the terms on
covariates, and sums per cell for the intercepts, whose cost thus does not grow with the levels.
"""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ordjax.core import jets
from ordjax.core.information import Information
from ordjax.core.jets import times
from ordjax.core.likelihood import Likelihood, Rows, every_cell
from ordjax.core.predictors import matmul
from ordjax.core.scheme import Group, Scheme, Slots, params_of, scheme_for, slots_of

CPU_BLOCK = 504
"""Rows per block that stay in a core's cache. At 512, a block's columns would collide in it."""


class Derivatives(NamedTuple):
    loglik: Any
    gradient: Any
    information: Information


class _Sums(NamedTuple):
    loglik: Array
    products: list[Array]
    per_cell: Array
    """Per cell and intercept slot: the gradient, then the Hessian with any groups and the slots."""


def derivatives(
    likelihood: Likelihood,
    params: Array,
    block: Callable[[Array], Rows],
    blocks: Array | int,
    level_maps: tuple[Array, ...] | None = None,
    own: tuple[int, ...] | None = None,
) -> Derivatives:
    """The sums over `block(0)` to `block(blocks - 1)`. With `own`, their x is a `SharedX`."""
    scheme, zeros = scheme_for(likelihood, own), partial(jnp.zeros, dtype=params.dtype)
    codes = every_cell(tuple(levels + 1 for levels in likelihood.levels))
    cuts = likelihood.cuts(likelihood.places(jnp.asarray(codes), level_maps))
    targets = jnp.stack(
        [g.params[0] + cut for g in scheme.intercepts for cut in cuts[g.predictor]], 1
    )
    cell_count, slots = targets.shape
    sums = _Sums(
        zeros(()),
        [
            zeros((_padded(1 + len(params_of(scheme.below(i)))), _padded(len(group.params))))
            for i, group in enumerate(scheme.groups)
        ],
        zeros((cell_count, slots * (1 + len(params_of(scheme.per_cell)) + slots))),
    )
    sums = lax.fori_loop(
        0,
        blocks,
        lambda i, sums: _add_block(sums, likelihood, scheme, params, block(i), level_maps),
        sums,
    )
    return _assemble(likelihood, scheme, sums, targets)


def row_derivatives(
    likelihood: Likelihood, params: Array, rows: Rows, level_maps: tuple[Array, ...] | None = None
) -> tuple[Any, list[list[Array]]]:
    """Each row's log-probability as a jet in its slots, and the cut of each slot."""
    places = likelihood.places(rows.y, level_maps)
    slots = jets.pin(likelihood.slots(params, rows.x, places))
    return likelihood.row_model.jet(slots, [place[2:] for place in places]), likelihood.cuts(places)


def _padded(size: int) -> int:
    """XLA's matrix products are much faster in multiples of four."""
    return -(-size // 4) * 4


def _stack(pieces: list[Array]) -> Array:
    rows = sum(map(len, pieces))
    filler = jnp.zeros((_padded(rows) - rows, pieces[0].shape[1]), pieces[0].dtype)
    # XLA does not vectorise arithmetic that it has fused into a concatenation.
    return jnp.concatenate([*jets.pin(pieces), filler])


def _sum(arrays: Iterable[Array]) -> Array:
    return reduce(add, arrays)


def _add_block(
    sums: _Sums, likelihood: Likelihood, scheme: Scheme, params: Array, rows: Rows, level_maps: Any
) -> _Sums:
    rows = jets.pin(rows)
    row, cuts = row_derivatives(likelihood, params, rows, level_maps)
    if scheme.intercepts[0].shared and likelihood.can_be_invalid:
        # Lanes that share y cannot blank their weightless rows, which may be impossible.
        row = jax.tree.map(lambda d: jnp.where(rows.weights != 0, d, 0), row)
    first, second = jax.tree.map(lambda d: d * rows.weights, (row.first, row.second))
    if likelihood.association is not None:  # These are then long sums, and are used many times.
        first, second = jets.pin((first, second))

    def curvature(one: Slots, other: Slots) -> Array:
        pairs = ((a, b) for a in one for b in other)
        return _sum(times(times(second[min(a, b), max(a, b)], one[a]), other[b]) for a, b in pairs)[
            None
        ]

    def slope(slots: Slots) -> Array:
        return _sum(times(first[slot], factor) for slot, factor in slots.items())

    def against(slots: Slots, groups: list[Group]) -> list[Array]:
        """Per row, the gradient in these slots and their Hessian with the groups' parameters."""
        crossed = (
            _sum(curvature(slots, other) * design for other, design in group.channels(rows.x, cuts))
            for group in groups
        )
        return [slope(slots)[None], *crossed]

    def across_lanes(slots: Slots, design: Array, group: Group, groups: list[Group]) -> Array:
        """The product of `against` with a design, in the order that suits shared designs."""
        crossed = (
            _sum(
                _contract(
                    curvature(slots, other)[0],
                    (left, below.shared),
                    (design, group.shared),
                    below is group and other.keys() == slots.keys(),
                )
                for other, left in below.channels(rows.x, cuts)
            )
            for below in groups
        )
        return jnp.concatenate([matmul(jets.pin(slope(slots)), design.T)[None], *crossed])

    products = list(sums.products)
    for i, group in enumerate(scheme.groups):
        for own, design in group.channels(rows.x, cuts):
            if scheme.intercepts[0].shared:
                products[i] += _filled(
                    across_lanes(own, design, group, scheme.below(i)), products[i].shape
                )
            else:
                products[i] += matmul(_stack(against(own, scheme.below(i))), _stack([design]).T)
    slots = [{slot: 1} for group in scheme.intercepts for slot in slots_of(cuts, group.predictor)]
    pieces = [
        piece
        for slot in slots
        for piece in (*against(slot, scheme.per_cell), *(curvature(slot, other) for other in slots))
    ]
    cell = reduce(lambda y, z: y * (likelihood.levels[1] + 1) + z, rows.y)
    per_cell = _add_per_cell(sums.per_cell, cell, pieces, scheme.intercepts[0].shared)
    return _Sums(sums.loglik + matmul(rows.weights, row.value), products, per_cell)


def _contract(
    weights: Array, one: tuple[Array, bool], other: tuple[Array, bool], same: bool
) -> Array:
    """The weighted sum of the products of two designs' rows; each comes with whether it is shared.

    What the lanes share is multiplied first, so that `vmap` makes one matrix product of the rest.
    """
    (a, a_shared), (b, b_shared) = one, other
    if not a_shared:
        return matmul(jets.pin(a * weights[None]), b.T)
    if not b_shared:
        return matmul(jets.pin(b * weights[None]), a.T).T
    if not same:
        return matmul(
            jets.pin(weights), (a[:, None] * b[None]).reshape(-1, len(weights)).T
        ).reshape(len(a), len(b))
    i, j = np.triu_indices(len(a))
    pair = np.empty((len(a), len(a)), np.int32)
    pair[i, j] = pair[j, i] = np.arange(len(i))
    return matmul(jets.pin(weights), (a[i] * a[j]).T)[pair]


def _filled(matrix: Array, shape: tuple[int, ...]) -> Array:
    return jnp.pad(matrix, [(0, full - own) for full, own in zip(shape, matrix.shape, strict=True)])


def _add_per_cell(totals: Array, cell: Array, pieces: list[Array], shared: bool) -> Array:
    def scatter() -> Array:
        return _add_at(totals, cell, jnp.concatenate(jets.pin(pieces)).T)

    def product() -> Array:
        members = jax.nn.one_hot(cell, _padded(len(totals)), dtype=totals.dtype, axis=0)
        if not shared:
            return totals + matmul(members, jnp.concatenate(pieces).T)[: len(totals)]
        sums = [
            matmul(row, members.T) for row in jets.pin([row for piece in pieces for row in piece])
        ]
        return totals + jets.stack(sums).T[: len(totals)]

    if len(totals) > 64:
        return scatter()
    # On a GPU, rows that scatter to the same few cells would queue for them.
    return (
        product()
        if shared and len(totals) <= 8
        else lax.platform_dependent(cpu=scatter, default=product)
    )


def _assemble(likelihood: Likelihood, scheme: Scheme, sums: _Sums, targets: Array) -> Derivatives:
    """Put the sums in their places. `targets` is the parameter of each cell's intercept slots."""
    band, size, slots = likelihood.band, likelihood.size - likelihood.band, targets.shape[1]
    per_cell = sums.per_cell.reshape(*targets.shape, -1)
    # Everything is scattered into a table whose sum with its transpose is the Hessian, bordered by
    # the gradient. Blocks that are symmetric already count half. Padding falls outside.
    gradient, outside, entries = size, size + 1, []

    def padded(first: list[int], groups: list[Group], length: int = 0) -> Array:
        indices = first + [index - band for index in params_of(groups)]
        return jnp.array(indices + [outside] * (length - len(indices)), jnp.int32)

    for i, (group, product) in enumerate(zip(scheme.groups, sums.products, strict=True)):
        rows, columns = (
            padded([gradient], scheme.below(i), len(product)),
            padded([], [group], product.shape[1]),
        )
        halves = np.where(np.isin(np.arange(len(product)) - 1, range(len(group.params))), 0.5, 1)
        entries.append((rows[:, None], columns[None], halves[:, None], product))
    if not band:
        others = jnp.broadcast_to(
            padded([gradient], scheme.per_cell), per_cell[:, 0, :-slots].shape
        )
        halves = np.repeat([1, 0.5], [others.shape[1], slots])[None, None]
        entries.append(
            (targets[..., None], jnp.concatenate([others, targets], 1)[:, None], halves, per_cell)
        )
    table = jnp.zeros((size + 2) ** 2, per_cell.dtype)
    if entries:
        at = jnp.concatenate(
            [(rows * (size + 2) + columns).ravel() for rows, columns, *_ in entries]
        )
        values = [(sums * halves.astype(sums.dtype)).ravel() for *_, halves, sums in entries]
        table = _add_at(table, at, jnp.concatenate(values))
    table = table.reshape(size + 2, size + 2)
    table += table.T

    # In the band, a level's upper cut is beside its lower one.
    head = jnp.zeros((band, 3 + size), per_cell.dtype)
    if band:
        order = 1 + np.argsort(params_of(scheme.groups)).astype(int)
        own = [per_cell[:, 0, -2:], per_cell[:, 1, -1:] * np.array([[1, 0]], per_cell.dtype)]
        rows = jnp.concatenate([jnp.stack(own, 1), per_cell[..., :1], per_cell[..., order]], 2)
        head = _add_at(head, targets, rows)
    return Derivatives(
        sums.loglik,
        jnp.concatenate([head[:, 2], table[gradient, :size]]),
        Information(-head[:, 0], -head[:, 1], -head[:, 3:], -table[:size, :size]),
    )


def _add_at(totals: Array, index: Array, values: Array) -> Array:
    return totals.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
