"""The nonlinear functions of the models, for NumPy arrays of any shape.

Each is compiled for one buffer of numbers and knows nothing of formulas or levels, so that all
models with the same links share a compilation.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property, partial
from itertools import combinations_with_replacement
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ordjax.backend import resources
from ordjax.backend.compiling import jit
from ordjax.backend.packing import aligned
from ordjax.core import cells, jets, validity
from ordjax.core.arrays import read_slice, triangle_positions, write_slice
from ordjax.core.derivatives import CPU_BLOCK
from ordjax.core.jets import Jet
from ordjax.core.likelihood import LevelMaps, Likelihood, Place, RowModel
from ordjax.core.links import LINKS

BUFFER = 8 * CPU_BLOCK
"""The elements that one call takes."""

_Function = Callable[[Any, Array], list[Array]]
"""From a static argument and a block (inputs, elements) to its results, each (elements)."""
_Arrays = Sequence[np.ndarray] | np.ndarray


class StackedJet:
    """A `Jet` in NumPy: `value` (...), `first` (slots, ...) and `second` (slots, slots, ...)."""

    def __init__(self, stacked: np.ndarray, slots: int) -> None:
        self.stacked = stacked
        """On a first axis: the value, the gradient, and the Hessian's upper triangle."""
        self.value, self.first = stacked[0], stacked[1 : 1 + slots]

    @cached_property
    def second(self) -> np.ndarray:
        return self.stacked[1 + len(self.first) + triangle_positions(len(self.first))]

    def as_jet(self) -> Jet:
        slots = len(self.first)
        second = zip(_upper_triangle(slots), self.stacked[1 + slots :], strict=True)
        return Jet(self.value, dict(enumerate(self.first)), dict(second))


def _upper_triangle(slots: int) -> list[tuple[int, int]]:
    return list(combinations_with_replacement(range(slots), 2))


def log_probability(model: RowModel, slots: _Arrays, places: list[Place]) -> StackedJet:
    """The log-probability of each row's level or cell. Of the places, it reads only the `ends`."""
    stacked = _apply(_log_probability, model, [*_ends(places), *slots], BUFFER // len(places))
    return StackedJet(stacked, len(slots))


def log_value(model: RowModel, slots: _Arrays, places: list[Place]) -> np.ndarray:
    """The same without its derivatives."""
    return _apply(_log_value, model, [*_ends(places), *slots], 4 * BUFFER)[0]


def along_location(model: RowModel, slots: _Arrays, places: list[Place]) -> list[StackedJet]:
    """The jets of one outcome's log-probability and of its first two derivatives in a shift."""
    stacked = _apply(_along_location, model, [*_ends(places), *slots], BUFFER)
    return [StackedJet(each, len(slots)) for each in np.split(stacked, 3)]


def gradient(model: RowModel, slots: _Arrays, places: list[Place]) -> np.ndarray:
    """The first derivatives of `log_probability` alone, (slots, ...)."""
    return _apply(_gradient, model, [*_ends(places), *slots], 4 * BUFFER)


def above(link: str, slots: _Arrays) -> StackedJet:
    """The probability of being above a cut, from the location there and any log scale."""
    return StackedJet(_apply(_above, link, slots, 4 * BUFFER), len(slots))


def probability(model: RowModel, slots: _Arrays, places: list[Place]) -> np.ndarray:
    """The probability of each row's level or cell; negative where the slots are not valid."""
    return _apply(_probability, model, [*_ends(places), *slots], 4 * BUFFER)[0]


def sides(link: str, argument: np.ndarray) -> np.ndarray:
    """The link's distribution function and its complement, on a first axis."""
    return _apply(_sides, link, [argument], 4 * BUFFER)


def slack(
    likelihood: Likelihood, params: np.ndarray, x: np.ndarray, level_maps: LevelMaps | None = None
) -> np.ndarray:
    """`validity.slack`, (parts, rows)."""

    def quadrants(links: tuple[str, ...], *arguments: np.ndarray) -> np.ndarray:
        return _apply(_quadrants, links, arguments, BUFFER)[0]

    with np.errstate(all="ignore"):
        return validity.slack(likelihood, params, x, level_maps, quadrants)


def _ends(places: list[Place]) -> list[np.ndarray]:
    return [end for place in places for end in place.ends]


def _slots_and_ends(model: RowModel, block: Array) -> tuple[list[Array], list[tuple[Array, Array]]]:
    ends = [(block[2 * i] > 0, block[2 * i + 1] > 0) for i in range(len(model.links))]
    # XLA does not vectorise arithmetic that it has fused with these slices.
    return jets.pin((list(block[2 * len(ends) :]), ends))


def _flat(jet: Any) -> list[Array]:
    slots = len(jet.first)
    second = (jet.second[pair] for pair in _upper_triangle(slots))
    return [jet.value, *(jet.first[slot] for slot in range(slots)), *second]


def _log_probability(model: RowModel, block: Array) -> list[Array]:
    return _flat(model.jet(*_slots_and_ends(model, block)))


def _log_value(model: RowModel, block: Array) -> list[Array]:
    mantissa, exponent = jets.pin(cells.probability(*model.cell(*_slots_and_ends(model, block))))
    return [jets.log(mantissa) + exponent]


def _along_location(model: RowModel, block: Array) -> list[Array]:
    (upper, lower, *others), ends = _slots_and_ends(model, block)

    def shifted(shift: Array) -> list[Array]:
        return _flat(model.jet([upper + shift, lower + shift, *others], ends))

    def with_slope(shift: Array) -> tuple[list[Array], list[Array]]:
        return jax.jvp(shifted, (shift,), (jnp.ones_like(shift),))

    (value, first), (_, second) = jax.jvp(with_slope, (0 * upper,), (jnp.ones_like(upper),))
    return [*value, *first, *second]


def _gradient(model: RowModel, block: Array) -> list[Array]:
    first = model.jet(*_slots_and_ends(model, block)).first
    return [first[slot] for slot in range(len(first))]


def _above(link: str, block: Array) -> list[Array]:
    def exceedance(location: Array, log_scale: Array | float = 0.0) -> Array:
        return LINKS[link].sides(location * jnp.exp(-log_scale))[0]

    return _flat(jets.stage(exceedance, *map(jets.variable, block, range(len(block)))))


def _probability(model: RowModel, block: Array) -> list[Array]:
    return [cells.probability(*model.cell(*_slots_and_ends(model, block))).value()]


def _sides(link: str, block: Array) -> list[Array]:
    return list(LINKS[link].sides(block[0]))


def _quadrants(links: tuple[str, ...], block: Array) -> list[Array]:
    return [validity.quadrants(links, block[0], block[1], block[2])]


def _blockwise(function: _Function, static: Hashable, buffer: Array, blocks: Array) -> Array:
    """The results (outputs, elements) for the first `blocks` blocks of a buffer."""

    @jax.jit(inline=True)  # So that it is traced once.
    def evaluate(block: Array) -> Array:
        # XLA does not vectorise arithmetic that it has fused into a concatenation.
        return jnp.stack(jets.pin(function(static, block)))

    def add_block(i: Array, results: Array) -> Array:
        block = read_slice(buffer, i * CPU_BLOCK, CPU_BLOCK, 1)
        return write_slice(results, evaluate(block), i * CPU_BLOCK, 1)

    outputs = len(evaluate.eval_shape(buffer[:, :CPU_BLOCK]))
    return lax.fori_loop(0, blocks, add_block, jnp.zeros((outputs, buffer.shape[1])))


@cache
def _compiled(function: _Function, static: Hashable) -> Callable[..., Array]:
    return jit(partial(_blockwise, function, static), small=False)


def _apply(function: _Function, static: Hashable, arrays: _Arrays, capacity: int) -> np.ndarray:
    """A function's results, on a first axis, for arrays that broadcast together.

    One call takes up to `capacity` elements.
    """
    shape, compiled = np.broadcast(*arrays).shape, _compiled(function, static)
    flat = [(a if a.shape == shape else np.broadcast_to(a, shape)).ravel() for a in arrays]
    size, buffer, results = len(flat[0]), aligned(1, (len(flat), capacity))[0], None
    with resources.locally():
        for first in range(0, max(size, 1), capacity):
            count = min(capacity, size - first)
            buffer[:, count : count + CPU_BLOCK] = 0
            for row, values in zip(buffer[:, :count], flat, strict=True):
                row[:] = values[first : first + count]
            part = np.asarray(compiled(buffer, -(-count // CPU_BLOCK)))
            results = np.empty((len(part), size)) if results is None else results
            results[:, first : first + count] = part[:, :count]
    assert results is not None
    return results.reshape(len(results), *shape)
