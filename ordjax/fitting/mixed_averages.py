"""`Average` for any model: with random effects, it is a mean over those too."""

from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from typing import Any

import numpy as np

from ordjax.design.design import stacked
from ordjax.errors import ModelError
from ordjax.fitting.averages import Average
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.events import Events
from ordjax.fitting.mixing import Population, mixing_of
from ordjax.fitting.quantity import Quantity


def average_of(
    estimates: Estimates, events: Events, x: Any, shares: np.ndarray, effects: str = "average"
) -> Average | MixedAverage:
    if estimates.likelihood.effects is None:
        mixing_of(estimates, x, effects)  # Refuses what such a model cannot give.
        return Average(estimates, events, x, shares)
    if effects == "groups":
        raise ModelError(
            'An average over the sample takes effects="average" or "zero": the modes of its groups '
            "vary less than their true effects, and would bias it. For known groups, use "
            "probabilities or mean."
        )
    return MixedAverage(estimates, events, stacked(x, len(shares)), shares, effects)


class MixedAverage:
    """It has the methods of `Average`, each summed over the nodes of the effects."""

    def __init__(
        self, estimates: Estimates, events: Events, x: np.ndarray, shares: np.ndarray, effects: str
    ) -> None:
        assert estimates.likelihood.effects is not None
        self._estimates, self._events, self._x, self._shares = estimates, events, x, shares
        self._kind, self._effects = effects, estimates.likelihood.effects
        self._working_x = estimates.working.coordinates.apply(x)
        if events.part is not None:  # The other outcome's effects then need no nodes.
            others = np.not_equal(self._effects.parts, events.part)
            self._working_x[np.array(self._effects.columns)[others]] = 0
        self._mixing = mixing_of(estimates, self._working_x, effects)

    def is_invalid(self) -> bool:
        return Average(self._estimates, self._events, self._x, self._shares).is_invalid()

    @cached_property
    def probabilities(self) -> np.ndarray:
        return reduce(np.add, (average.probabilities for average, *_ in self._batches()))

    def mean(self, events: Events | None = None) -> Quantity:
        return _summed(average.mean(events) for average, *_ in self._batches())

    def by_row(self, matrix: np.ndarray) -> np.ndarray:
        each = (
            np.tensordot(weights, average.by_row(matrix).reshape(len(weights), -1, len(matrix)), 1)
            for average, weights, _ in self._batches()
        )
        return reduce(np.add, each)

    def after(self, steps: np.ndarray) -> list[tuple[Quantity, bool]]:
        each = (
            MixedAverage(
                self._estimates, self._events, self._x + step[:, None], self._shares, self._kind
            )
            for step in steps.T
        )
        return [(average.mean(), average.is_invalid()) for average in each]

    def derivative_along(self, step: np.ndarray) -> Quantity:
        return self.derivative_by_row(np.tile(step[:, None], len(self._shares)))

    def derivative_by_row(self, steps: np.ndarray) -> Quantity:
        complete = bool(steps[list(self._effects.columns)].any())
        return _summed(
            average.derivative_by_row(self._effects.given(np.tile(steps, len(weights)), z))
            for average, weights, z in self._batches(complete)
        )

    def _batches(self, complete: bool = False) -> Iterator[tuple[Average, np.ndarray, np.ndarray]]:
        """The sum over the rows at each of some nodes, with their weights and z (effects, rows)."""
        batches: Any = [(np.ones(1), np.zeros((self._effects.size, 1)))]
        if isinstance(self._mixing, Population):
            batches = self._mixing.in_batches(self._working_x, complete)
        centre = self._estimates.working.coordinates.centre[:, None]
        for weights, z in batches:
            z, shares = z.reshape(len(z), -1), np.outer(weights, self._shares).ravel()
            # z multiplies the working columns, which are centred.
            x = centre + self._effects.given(np.tile(self._x - centre, len(weights)), z)
            yield Average(self._estimates, self._events, x, shares), weights, z


def _summed(quantities: Iterable[Quantity]) -> Quantity:
    return reduce(lambda total, each: Quantity(*map(np.add, total, each)), quantities)
