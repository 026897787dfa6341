"""The nonlinear functions of the models, for NumPy arrays of any shape.

Each is compiled for one block of numbers and knows nothing of formulas or levels, so that all
models with the same links share a compilation.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import combinations_with_replacement
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ordjax.core import cells, jets, validity
from ordjax.core.likelihood import Form, Likelihood, Place
from ordjax.core.links import LINKS
from ordjax.engine import resources
from ordjax.engine.kernel import jit

BLOCKS = (2040, 504)
"""For one outcome and for two: the most that stay in a core's cache."""


class Jets:
    """The log-probability with its derivatives in the slots, which are on the first axes."""

    def __init__(self, form: Form, slots: Any, places: list[Place]) -> None:
        self.stacked = _apply(_jets, form, [*_ends(places), *slots], BLOCKS[len(places) - 1])
        """The value, the gradient, and the Hessian's `pairs`."""
        self.value, self.first = self.stacked[0], self.stacked[1 : 1 + len(slots)]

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


def probability(form: Form, slots: Sequence[Any], places: list[Place]) -> np.ndarray:
    """Negative where the slots are not valid."""
    return _apply(_probability, form, [*_ends(places), *slots], 4 * BLOCKS[len(places) - 1])[0]


def sides(link: str, argument: np.ndarray) -> np.ndarray:
    """The link's distribution function and its complement, on a first axis."""
    return _apply(_sides, link, [argument], 4 * BLOCKS[0])


def slack(
    likelihood: Likelihood, params: np.ndarray, x: np.ndarray, bounds: Any = None
) -> np.ndarray:
    """`validity.slack`."""

    def quadrants(links: tuple[str, ...], *arguments: np.ndarray) -> np.ndarray:
        return _apply(_quadrants, links, arguments, BLOCKS[0])[0]

    with np.errstate(all="ignore"):
        return validity.slack(likelihood, params, x, bounds, quadrants)


def _ends(places: list[Place]) -> list[np.ndarray]:
    return [end for place in places for end in (place.lowest, place.highest)]


def _split(form: Form, block: Array) -> tuple[list[Array], list[tuple[Array, Array]]]:
    ends = [(block[2 * i] > 0, block[2 * i + 1] > 0) for i in range(len(form.links))]
    return list(block[2 * len(ends) :]), ends


def _jets(form: Form, block: Array) -> list[Array]:
    slots, ends = _split(form, block)
    value, first, second = form.jet(slots, ends)
    return [value, *(first[a] for a in range(len(slots))), *(second[p] for p in pairs(len(slots)))]


def _probability(form: Form, block: Array) -> list[Array]:
    return [cells.probability(*form.cell(*_split(form, block))).value()]


def _sides(link: str, block: Array) -> list[Array]:
    return list(LINKS[link].sides(block[0]))


def _quadrants(links: tuple[str, ...], block: Array) -> list[Array]:
    return [validity.quadrants(links, block[0], block[1], block[2])]


@cache
def _compiled(function: Callable[[Any, Array], list[Array]], static: Any) -> Any:
    # XLA does not vectorise arithmetic that it has fused into a concatenation.
    return jit(lambda block: jnp.stack(jets.pin(function(static, block))))


def _apply(function: Any, static: Any, arrays: Sequence[Any], block: int) -> np.ndarray:
    """A function's results, on a first axis, for arrays that broadcast together."""
    shape, compiled = np.broadcast(*arrays).shape, _compiled(function, static)
    size, filled = math.prod(shape), max(1, -(-math.prod(shape) // block)) * block
    inputs = np.empty((len(arrays), filled))
    for row, array in zip(inputs, arrays, strict=True):
        row[:size].reshape(shape)[...] = array
    inputs[:, size:] = 0
    with resources.locally():
        # JAX runs one block while it is handed the next.
        results = [compiled(inputs[:, i : i + block].copy()) for i in range(0, filled, block)]
    return np.concatenate(results, 1)[:, :size].reshape(len(results[0]), *shape)
