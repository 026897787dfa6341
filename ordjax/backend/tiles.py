"""Small jobs, for which compiling a kernel would take longer than all the arithmetic.

Only the row function and the solver's step are compiled, and all formulas share those. NumPy's
matrix products carry the row function's derivatives to the parameters, a tile of rows at a time.
"""

from functools import lru_cache
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from ordjax.backend import elementwise, resources
from ordjax.backend.batch import Batch, joined, select, select_shared
from ordjax.backend.problem import Problem, SolveResult
from ordjax.backend.rounds import maximise_in_rounds
from ordjax.backend.slots import slot_jacobian
from ordjax.core.coordinates import Coordinates
from ordjax.core.derivatives import Derivatives
from ordjax.core.information import Information
from ordjax.core.likelihood import Likelihood, Place, Rows, place_between

_ROWS = 2 * elementwise.ROOM
"""Of a tile: enough to outweigh Python's share of the time."""


class NumpyBackend:
    """A batch in standard coordinates, ready to be climbed any number of times."""

    def __init__(self, likelihood: Likelihood, batch: Batch, coordinates: Coordinates | None):
        self._likelihood = likelihood
        x, y, weights = batch.rectangle(np.arange(len(batch)), shared=True)
        self._rows = Rows(x if coordinates is None else coordinates.apply(x), y, weights)
        self.largest = np.maximum(self._rows.x.max((0, 2)), -self._rows.x.min((0, 2)))
        """The largest absolute value in each standard column."""

    def maximise(
        self, lanes: np.ndarray, problems: Problem, limit: int, measure: bool = True
    ) -> SolveResult:
        """Carry out an order for each of the lanes."""
        together = max(1, 2 * _ROWS // self._rows.y.shape[2])
        if len(lanes) <= together:
            return self._climb(lanes, problems, limit, measure)
        threads = resources.threads()  # Each gets as many groups as the others.
        together = -(-len(lanes) // (-(-len(lanes) // (together * threads)) * threads))

        def maximise(first: int) -> SolveResult:
            own = slice(first, first + together)
            return self._climb(lanes[own], select(problems, own), limit, measure)

        return joined(resources.spread(maximise, range(0, len(lanes), together)))

    def _climb(
        self, lanes: np.ndarray, problems: Problem, limit: int, measure: bool
    ) -> SolveResult:
        likelihood = self._likelihood
        lanes = lanes[:1] if (lanes == lanes[0]).all() else lanes
        rows = Rows(*(_some(array, lanes) for array in self._rows))
        level_maps = [own[:1] if (own == own[0]).all() else own for own in problems.level_maps]
        size = rows.y.shape[2]
        spans = [slice(first, first + _ROWS) for first in range(0, size, _ROWS)]
        tiles = [
            _Tile(likelihood, Rows(*(a[..., span] for a in rows)), level_maps) for span in spans
        ]

        def evaluate(running: np.ndarray, points: np.ndarray) -> Derivatives:
            sums = resources.spread(lambda tile: tile.sums(running, points), tiles)
            return _derivatives(likelihood, *map(sum, zip(*sums, strict=True)))

        endpoint, found = maximise_in_rounds(evaluate, problems, limit)
        slack = np.full((len(problems.start), 2 * len(level_maps) - 1), np.inf)
        if measure and likelihood.can_be_invalid:
            for i, params in enumerate(endpoint.params):
                lane, own = select_shared((rows, level_maps), i)
                each = elementwise.slack(likelihood, params, lane.x, own)
                slack[i] = each.min(1, where=lane.used(likelihood), initial=np.inf)
        return SolveResult(endpoint, found, slack)


def _some(array: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    """Some lanes of an array, which has only one if they share it."""
    return array if len(array) == 1 else array[lanes]


class _Tile:
    """Rows of a few lanes, with their design."""

    def __init__(self, likelihood: Likelihood, rows: Rows, level_maps: list[np.ndarray]) -> None:
        self._likelihood, self._wiring, self._rows = likelihood, slot_jacobian(likelihood), rows
        lanes, size = max(map(len, [rows.x, rows.y, *level_maps])), rows.y.shape[2]
        places = []
        for y, table, levels in zip(
            rows.y.swapaxes(0, 1), level_maps, likelihood.levels, strict=True
        ):
            index = y + (np.arange(lanes) % len(table) * (levels + 1))[:, None]
            places.append(place_between(table[:, 0].take(index), table[:, 1].take(index), levels))
        x = np.broadcast_to(rows.x, (lanes, *rows.x.shape[1:])).swapaxes(0, 1)
        flat = [Place(*(field.ravel() for field in place)) for place in places]
        design = self._wiring.design(likelihood, x.reshape(len(x), lanes * size), flat)
        self._design = design.reshape(len(design), lanes, size).swapaxes(0, 1)
        # A row of no weight may be impossible, so it is given no outcome.
        self._ends = [[end | (rows.weights == 0) for end in place[2:]] for place in places]

    def sums(self, lanes: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-likelihoods, and the Hessians' lower blocks with the gradients beneath.

        Those are in the rows of the stacked design.
        """
        slot_jacobian, design = self._wiring, _some(self._design, lanes)
        slots = slot_jacobian.moves(points, design).swapaxes(0, 1)
        for slot, row in slot_jacobian.offsets:
            slots[slot] += _some(self._rows.x[:, row], lanes)
        places = [Place(None, None, *(_some(end, lanes) for end in own)) for own in self._ends]
        jets = elementwise.log_probability(self._likelihood.row_model, slots, places).stacked
        jets *= _some(self._rows.weights, lanes)
        pulls = _by_channel(self._likelihood) @ jets[1:].reshape(len(jets) - 1, -1)
        slopes = pulls.reshape(len(pulls), len(lanes), 1, -1)
        curvatures = iter(slopes[len(slot_jacobian.spans) :])
        products = np.zeros((len(lanes), design.shape[1] + 1, design.shape[1]))
        weighted = np.empty((len(lanes), design.shape[1] + 1, design.shape[2]))
        for i, span in enumerate(slot_jacobian.spans):
            for other in slot_jacobian.spans[i:]:
                np.multiply(design[:, other], next(curvatures), out=weighted[:, other])
            weighted[:, -1:] = slopes[i]
            products[:, span.start :, span] = weighted[:, span.start :] @ design[:, span].mT
        return jets[0].sum(1), products


@lru_cache(64)
def _by_channel(likelihood: Likelihood) -> np.ndarray:
    """From derivatives in slots and pairs of slots to those in channels and pairs of channels.

    A channel with itself counts half, since the Hessian's blocks get their transposes added.
    """
    channels, count = slot_jacobian(likelihood).channels, len(slot_jacobian(likelihood).feeds)
    column: dict[Any, int] = {pair: count + i for i, pair in enumerate(elementwise.pairs(count))}
    both = list(combinations_with_replacement(channels, 2))
    matrix = np.zeros((len(channels) + len(both), count + len(column)))
    for row, channel in zip(matrix, channels, strict=False):
        row[channel.slots] = 1
    for row, (one, other) in zip(matrix[len(channels) :], both, strict=True):
        for a in one.slots:
            for b in other.slots:
                row[column[min(a, b), max(a, b)]] += 0.5 if one is other else 1
    return matrix


def _derivatives(likelihood: Likelihood, loglik: Any, products: Any) -> Derivatives:
    gather = (slot_jacobian(likelihood).params[:, None] == np.arange(likelihood.size)).astype(float)
    products = products @ gather
    half, none = gather.T @ products[:, :-1], np.empty((len(loglik), 0))
    information = Information(none, none, products[:, :0], -(half + half.mT))
    return Derivatives(loglik, products[:, -1], information)
