"""Probabilities averaged over a sample, and how they change with its columns."""

from collections.abc import Callable
from functools import cached_property, reduce
from typing import Any

import numpy as np

from ordjax.backend.rowwise import in_blocks, map_rows
from ordjax.design.design import stacked
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.events import Above, Events
from ordjax.fitting.interpolation import nodes_for
from ordjax.fitting.quantity import Quantity
from ordjax.fitting.response import invalid_rows


class Average:
    """The mean of some events' outputs over the rows of x, whose weights `shares` sum to one.

    Rows are summed into *moments*: the means of the probabilities, or of their derivatives in the
    slots, times 1 and then times each column. So nothing is kept per row and parameter. Steps
    are changes in the columns of x, in the user's units.
    """

    def __init__(self, estimates: Estimates, events: Events, x: Any, shares: np.ndarray) -> None:
        self._estimates, self._events, self._x, self._shares = estimates, events, x, shares
        likelihood, self._coordinates, self._params = estimates.working
        self._nodes = (
            nodes_for(likelihood, self._params, self._working_x) if likelihood.band else None
        )
        self._grid, self._grid_params = events, self._params
        if self._nodes is not None:
            self._grid, self._grid_params = Above(self._nodes.likelihood, 0), self._nodes.params

    def is_invalid(self) -> bool:
        """Has some row a negative probability?"""
        modelled = self._events.modelled
        return modelled.can_be_invalid and bool(
            invalid_rows(modelled, self._params, self._working_x).any()
        )

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The mean probability of each event."""
        return self._first_order[0][:, 0]

    def mean(self, events: Events | None = None) -> Quantity:
        """Of the outputs, or of those of the same events under another matrix."""
        return _quantity(events or self._events, *self._first_order)

    def by_row(self, matrix: np.ndarray) -> np.ndarray:
        """Each row's outputs (rows, outputs) under a matrix."""
        matrix = matrix if self._nodes is None else matrix @ self._nodes.weights

        def block(x: np.ndarray) -> np.ndarray:
            slots = self._grid.slots(self._grid_params, self._coordinates.apply(x))
            return matrix @ self._grid.derivatives(slots, 0)[0]

        return map_rows(lambda x, _: block(x), self._x, self._shares, per_row=self._per_row).T

    def after(self, steps: np.ndarray) -> list[tuple[Quantity, bool]]:
        """`mean` and `is_invalid` with every row moved by each of some steps (columns, count)."""
        if self._nodes is not None or self._events.modelled.can_be_invalid:
            x = stacked(self._x, len(self._shares))
            each = (
                Average(self._estimates, self._events, x + step[:, None], self._shares)
                for step in steps.T
            )
            return [(average.mean(), average.is_invalid()) for average in each]
        steps = steps * self._coordinates.scale[:, None]
        shifts = _rates(self._events, self._params, steps).transpose(2, 0, 1)

        def block(slots: list[np.ndarray], columns: np.ndarray) -> list[np.ndarray]:
            moved = (list(map(np.add, slots, shift[..., None])) for shift in shifts)
            moments = (self._times(self._grid.derivatives(each, 1), columns) for each in moved)
            return [np.array(order) for order in zip(*moments, strict=True)]

        probabilities, slopes = self._moments(block)
        slopes[..., 1:] += np.einsum("l...,cl->l...c", slopes[..., 0], steps)
        return [
            (_quantity(self._events, *each), False)
            for each in zip(probabilities, slopes, strict=True)
        ]

    def derivative_along(self, step: np.ndarray) -> Quantity:
        """The mean's derivative along one step (columns,) for all rows. All such share a pass."""
        step = step * self._coordinates.scale
        rates = _rates(self._events, self._params, step[:, None])[..., 0]
        _, slopes, curvatures = self._second_order
        moments = np.einsum("ae,abem->bem", rates, curvatures) + slopes[..., :1] * np.append(
            0, step
        )
        return _quantity(self._events, (rates[..., None] * slopes).sum(0), moments)

    def derivative_by_row(self, steps: np.ndarray) -> Quantity:
        """The mean's derivative along each row's own step (columns, rows)."""

        def block(
            slots: list[np.ndarray], columns: np.ndarray, steps: np.ndarray
        ) -> list[np.ndarray]:
            steps = steps * self._coordinates.scale[:, None]
            rates = _rates(self._grid, self._grid_params, steps)
            _, slopes, curvatures = self._grid.derivatives(slots, 2)
            changes = [(rates * slopes).sum(0), np.einsum("aen,aben->ben", rates, curvatures)]
            values, moments = self._times(changes, columns)
            moments[..., 1:] += slopes @ (steps.T * columns[:, :1])
            return [values, moments]

        return _quantity(self._events, *self._moments(block, steps))

    @cached_property
    def _working_x(self) -> np.ndarray:
        return self._coordinates.apply(stacked(self._x, len(self._shares)))

    @property
    def _per_row(self) -> int:
        return 4 * len(self._grid) + len(self._x) // 4

    @cached_property
    def _first_order(self) -> list[np.ndarray]:
        return self._moments(
            lambda slots, columns: self._times(self._grid.derivatives(slots, 1), columns)
        )

    @cached_property
    def _second_order(self) -> list[np.ndarray]:
        return self._moments(
            lambda slots, columns: self._times(self._grid.derivatives(slots, 2), columns)
        )

    @staticmethod
    def _times(arrays: list[np.ndarray], columns: np.ndarray) -> list[np.ndarray]:
        return [np.tensordot(array, columns, 1) for array in arrays]

    def _moments(self, function: Callable[..., list[np.ndarray]], *more: Any) -> list[np.ndarray]:
        """The sum over blocks of arrays (..., events, 1 + columns), from slots and columns."""

        def block(x: np.ndarray, shares: np.ndarray, *more: np.ndarray) -> list[np.ndarray]:
            x = self._coordinates.apply(x)
            columns = np.vstack([shares, x * shares]).T
            return function(self._grid.slots(self._grid_params, x), columns, *more)

        blocks = in_blocks(block, self._x, self._shares, *more, per_row=self._per_row)
        moments = reduce(lambda sums, block: list(map(np.add, sums, block)), blocks)
        if self._nodes is None:
            return moments
        at_cuts = np.vectorize(self._nodes.weights.__matmul__, signature="(j,c)->(k,c)")
        return list(map(at_cuts, moments))


def _rates(events: Events, params: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """How far the slots (slots, events, count) move with working steps (columns, count)."""
    # The slots hold the intercepts too, which would drown a short step.
    lengths = abs(steps).max(0, initial=1e-300)
    ends = np.array(events.slots(params, np.pad(steps / lengths, [(0, 0), (1, 0)])))
    return (ends[..., 1:] - ends[..., :1]) * lengths


def _quantity(events: Events, values: np.ndarray, slopes: np.ndarray) -> Quantity:
    """The outputs, from the moments of the events' values and of their derivatives in the slots."""
    unit = np.eye(slopes.shape[-1])
    gradient = events.gradients(slopes, unit[1:], ones=unit[0])[0]
    return Quantity(events.combined(values[:, 0]), gradient)
