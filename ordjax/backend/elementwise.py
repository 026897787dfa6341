"""The nonlinear functions of the models, for NumPy arrays of any shape.

Each is compiled for one buffer of numbers and knows nothing of formulas or levels, so that all
models with the same links share a compilation.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import combinations_with_replacement
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ordjax.backend import resources
from ordjax.backend.compiling import jit
from ordjax.backend.kernel import aligned
from ordjax.core import cells, jets, validity
from ordjax.core.derivatives import CPU_BLOCK
from ordjax.core.likelihood import Likelihood, Place, RowModel
from ordjax.core.links import LINKS

ROOM = 8 * CPU_BLOCK
"""The elements that one call takes."""


class Jets:
    """A function of some slots with its derivatives in them, which are on the first axes."""

    def __init__(self, stacked: np.ndarray, slots: int) -> None:
        self.stacked = stacked
        """The value, the gradient, and the Hessian's `pairs`."""
        self.value, self.first = stacked[0], stacked[1 : 1 + slots]

    @cached_property
    def second(self) -> np.ndarray:
        count = len(self.first)
        index = np.empty((count, count), int)
        for i, (a, b) in enumerate(pairs(count), 1 + count):
            index[a, b] = index[b, a] = i
        return self.stacked[index]


def pairs(slots: int) -> list[tuple[int, int]]:
    """The order of the Hessian's entries."""
    return list(combinations_with_replacement(range(slots), 2))


def log_probability(form: RowModel, slots: Any, places: list[Place]) -> Jets:
    stacked = _apply(_log_probability, form, [*_ends(places), *slots], ROOM // len(places))
    return Jets(stacked, len(slots))


def above(link: str, slots: Sequence[Any]) -> Jets:
    """The probability of being above a cut, from the location there and any log scale."""
    return Jets(_apply(_above, link, slots, 4 * ROOM), len(slots))


def probability(form: RowModel, slots: Sequence[Any], places: list[Place]) -> np.ndarray:
    """Negative where the slots are not valid."""
    return _apply(_probability, form, [*_ends(places), *slots], 4 * ROOM)[0]


def sides(link: str, argument: np.ndarray) -> np.ndarray:
    """The link's distribution function and its complement, on a first axis."""
    return _apply(_sides, link, [argument], 4 * ROOM)


def slack(
    likelihood: Likelihood, params: np.ndarray, x: np.ndarray, level_maps: Any = None
) -> np.ndarray:
    """`validity.slack`."""

    def quadrants(links: tuple[str, ...], *arguments: np.ndarray) -> np.ndarray:
        return _apply(_quadrants, links, arguments, ROOM)[0]

    with np.errstate(all="ignore"):
        return validity.slack(likelihood, params, x, level_maps, quadrants)


def _ends(places: list[Place]) -> list[np.ndarray]:
    return [end for place in places for end in (place.lowest, place.highest)]


def _split(form: RowModel, block: Array) -> tuple[list[Array], list[tuple[Array, Array]]]:
    ends = [(block[2 * i] > 0, block[2 * i + 1] > 0) for i in range(len(form.links))]
    return list(block[2 * len(ends) :]), ends


def _flat(jet: Any) -> list[Array]:
    slots = len(jet.first)
    return [jet.value, *(jet.first[a] for a in range(slots)), *map(jet.second.get, pairs(slots))]


def _log_probability(form: RowModel, block: Array) -> list[Array]:
    return _flat(form.jet(*_split(form, block)))


def _above(link: str, block: Array) -> list[Array]:
    def chance(location: Array, log_scale: Any = 0.0) -> Array:
        return LINKS[link].sides(location * jnp.exp(-log_scale))[0]

    return _flat(jets.stage(chance, *map(jets.variable, block, range(len(block)))))


def _probability(form: RowModel, block: Array) -> list[Array]:
    return [cells.probability(*form.cell(*_split(form, block))).value()]


def _sides(link: str, block: Array) -> list[Array]:
    return list(LINKS[link].sides(block[0]))


def _quadrants(links: tuple[str, ...], block: Array) -> list[Array]:
    return [validity.quadrants(links, block[0], block[1], block[2])]


@cache
def _compiled(function: Callable[[Any, Array], list[Array]], static: Any) -> Any:
    def results(block: Array) -> Array:
        # XLA does not vectorise arithmetic that it has fused into a concatenation.
        return jnp.stack(jets.pin(function(static, block)))

    def blockwise(buffer: Array, blocks: Array) -> Array:
        traced_once = jax.jit(results, inline=True)

        def add_block(i: Array, done: Array) -> Array:
            block = lax.dynamic_slice_in_dim(
                buffer, i * CPU_BLOCK, CPU_BLOCK, 1, allow_negative_indices=False
            )
            return lax.dynamic_update_slice_in_dim(
                done, traced_once(block), i * CPU_BLOCK, 1, allow_negative_indices=False
            )

        count = len(traced_once.eval_shape(buffer[:, :CPU_BLOCK]))
        return lax.fori_loop(0, blocks, add_block, jnp.zeros((count, buffer.shape[1])))

    return jit(blockwise, small=False)


def _apply(function: Any, static: Any, arrays: Sequence[Any], room: int) -> np.ndarray:
    """A function's results, on a first axis, for arrays that broadcast together.

    One call takes up to `room` elements.
    """
    shape, compiled = np.broadcast(*arrays).shape, _compiled(function, static)
    size = math.prod(shape)
    flat = [
        np.broadcast_to(array, shape).ravel() if array.shape != shape else array.ravel()
        for array in arrays
    ]
    counts = [min(room, size - first) for first in range(0, max(size, 1), room)]
    buffers, results = aligned(len(counts), (len(arrays), room)), []
    with resources.locally():
        for i, (buffer, count) in enumerate(zip(buffers, counts, strict=True)):
            for row, values in zip(buffer, flat, strict=True):
                row[:count] = values[i * room : i * room + count]
            buffer[:, count : count + CPU_BLOCK] = 0
            # The call runs while the next buffer is filled.
            results.append(compiled(buffer, -(-count // CPU_BLOCK)))
    parts = [np.asarray(result)[:, :count] for result, count in zip(results, counts, strict=True)]
    return np.concatenate(parts, 1).reshape(len(parts[0]), *shape)
