"""`Average` for any model: with random effects, it is a mean over those too."""

from collections.abc import Callable
from functools import cached_property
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
) -> "Average | MixedAverage":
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
        self._mixing = mixing_of(estimates, self._working_x, effects)

    def is_invalid(self) -> bool:
        return Average(self._estimates, self._events, self._x, self._shares).is_invalid()

    @cached_property
    def probabilities(self) -> np.ndarray:
        return self._total(lambda average, _: [average.probabilities])[0]

    def mean(self, events: Events | None = None) -> Quantity:
        return Quantity(*self._total(lambda average, _: average.mean(events)))

    def by_row(self, matrix: np.ndarray) -> np.ndarray:
        return self._total(lambda average, _: [average.by_row(matrix)])[0]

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
        def at(average: Average, z: np.ndarray) -> Quantity:
            return average.derivative_by_row(self._effects.given(steps, z))

        return Quantity(*self._total(at, bool(steps[list(self._effects.columns)].any())))

    def _total(self, function: Callable[[Average, np.ndarray], Any], complete: bool = False) -> Any:
        nodes: Any = [(1.0, np.zeros((self._effects.size, 1)))]
        if isinstance(self._mixing, Population):
            nodes = self._mixing.each_node(self._working_x, complete)
        total: list[Any] = []
        centre = self._estimates.working.coordinates.centre[:, None]
        for weight, z in nodes:
            x = centre + self._effects.given(self._x - centre, z)  # z multiplies working columns.
            arrays = function(Average(self._estimates, self._events, x, self._shares), z)
            total = [
                sum_ + weight * a
                for sum_, a in zip(total or [0] * len(arrays), arrays, strict=True)
            ]
        return total
