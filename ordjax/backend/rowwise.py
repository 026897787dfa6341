"""Functions of single rows, for any number of rows and without a compilation for each model."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ordjax.backend import elementwise, resources
from ordjax.backend.batch import Columns
from ordjax.core.jacobian import Jacobian, few_groups
from ordjax.core.likelihood import LevelMaps, Likelihood, Place

_NUMBERS = 400_000
"""About how many a block holds: enough to outweigh Python's share of the time."""


def in_blocks(function: Callable[..., Any], *arrays: Any, per_row: int) -> Iterator[Any]:
    """The function's result for each block of the arrays' last axis, by several threads.

    A list of columns stands for the array that would hold them. `per_row` is about how many
    numbers the function holds for each row.
    """
    size, step = arrays[-1].shape[-1], max(1, _NUMBERS // per_row)
    step -= step % elementwise.BUFFER if step > elementwise.BUFFER else 0

    def call(first: int) -> Any:
        span = slice(first, min(first + step, size))
        with np.errstate(all="ignore"):
            return function(*(_block(array, span) for array in arrays))

    return resources.spread(call, range(0, max(size, 1), step))


def _block(array: Any, span: slice) -> np.ndarray:
    if not isinstance(array, list):
        return array[..., span]
    block = np.array([column[span] for column in array], float)
    return block.reshape(len(array), span.stop - span.start)


def map_rows(function: Callable[..., Any], *arrays: Any, per_row: int) -> Any:
    """The results of `in_blocks`, joined along their last axis."""
    parts = in_blocks(function, *arrays, per_row=per_row)
    return jax.tree.map(lambda *each: np.concatenate(each, axis=-1), *parts)


def row_slack(
    likelihood: Likelihood, params: np.ndarray, x: np.ndarray, level_maps: LevelMaps | None = None
) -> np.ndarray:
    """Each row's `validity.slack` in the part where it is least."""
    return slack_by_part(likelihood, params, x, level_maps).min(0)


def slack_by_part(
    likelihood: Likelihood, params: np.ndarray, x: np.ndarray, level_maps: LevelMaps | None = None
) -> np.ndarray:
    slack = partial(elementwise.slack, likelihood, params, level_maps=level_maps)
    per_row = 4 * min(likelihood.cells, 100) + len(x)
    return map_rows(slack, x, per_row=per_row)


class Scores(NamedTuple):
    """Gradients with the rows on the last axis."""

    dense: np.ndarray
    """In the parameters past the band."""
    band: np.ndarray
    """In the intercepts at a row's upper and lower cut, if there is a band."""


class RowJets:
    """Each row's log-probability, with its gradient g and its Hessian H in the slots.

    The methods carry those to the parameters, by the row's `Jacobian` J.
    """

    def __init__(
        self, likelihood: Likelihood, params: np.ndarray, x: np.ndarray, places: list[Place]
    ) -> None:
        self._likelihood, self._x, self._places = likelihood, x, places
        self.slots = np.array(likelihood.slots(params, x, places))
        self.jet = elementwise.log_probability(likelihood.row_model, self.slots, places)

    def scores(self, in_slots: np.ndarray | None = None) -> Scores:
        """The gradients J'g, or J'u for other derivatives u (..., slots, rows) in the slots."""
        band, size = self._likelihood.band, self._likelihood.size
        in_slots = self.jet.first if in_slots is None else in_slots
        dense = self._jacobian.transposed_times(in_slots, range(band, size))
        return Scores(dense, in_slots[..., : 2 if band else 0, :])

    def moves(self, directions: np.ndarray) -> np.ndarray:
        """J v (count, slots, rows), for directions v (count, parameters), zero in any band."""
        moves = np.zeros((len(directions), *self.slots.shape))
        for slot, move in self._jacobian.times(directions).items():
            moves[:, slot] = move
        return moves

    def along(self, directions: np.ndarray) -> Scores:
        """J'HJ v: the derivatives of the gradients along such directions."""
        return self.scores(np.einsum("abn,dbn->dan", self.jet.second, self.moves(directions)))

    @cached_property
    def _jacobian(self) -> Jacobian:
        return Jacobian.at(self._likelihood, few_groups(self._likelihood), self._x, self._places)


def scores_along(
    likelihood: Likelihood, params: np.ndarray, directions: np.ndarray, x: Columns, y: np.ndarray
) -> tuple[Scores, Scores]:
    """The rows' gradients, and their derivatives in some directions."""

    def block(x: np.ndarray, y: np.ndarray) -> tuple[Scores, Scores]:
        rows = RowJets(likelihood, params, x, likelihood.places(y))
        return rows.scores(), rows.along(directions)

    return map_rows(block, x, y, per_row=(likelihood.size - likelihood.band) * len(directions))
