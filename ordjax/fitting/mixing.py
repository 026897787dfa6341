"""How predictions treat random effects: averaged over them, at zero, or at the groups' own.

Everything is in working coordinates, and x is (columns, rows).
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np

from ordjax.errors import ModelError, choose
from ordjax.fitting.covariance import Covariance
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.quantity import Estimated, Quantity

EFFECTS = ("average", "zero", "groups")
_BATCH_ROWS = 50_000


class Mixing:
    """Without random effects, which leaves nothing to do."""

    nodes = 1
    """How many times each row is evaluated."""

    def __init__(self, estimates: Estimates) -> None:
        self.likelihood, _, self.params = estimates.working

    def given(self, x: np.ndarray) -> np.ndarray:
        """The x of a fixed model, if a single one serves."""
        return x

    def mean(self, function: Callable[..., Any], x: np.ndarray, *more: np.ndarray) -> list[Any]:
        """Of a function's arrays (rows, ...), from an x and more arrays (..., rows)."""
        return list(function(self.given(x), *more))

    def assess(
        self, covariance: Covariance, quantity: Quantity, x: np.ndarray, unit: Any
    ) -> Estimated:
        """Of values (rows, outputs)."""
        return covariance.assess(quantity, unit)


class AtZero(Mixing):
    def __init__(self, estimates: Estimates) -> None:
        super().__init__(estimates)
        assert self.likelihood.effects is not None
        self.effects = self.likelihood.effects

    def given(self, x: np.ndarray) -> np.ndarray:
        return self.effects.given(x, np.zeros((self.effects.size, 1)))

    def loadings(self, x: np.ndarray) -> np.ndarray:
        return self.effects.loadings(self.params, x, len(self.likelihood.margins))


class OfGroups(AtZero):
    """At the modes. Their errors allow for what the data leave unknown of each group's effect, and
    for its dependence on the estimates (Booth and Hobert 1998).
    """

    def __init__(self, estimates: Estimates) -> None:
        super().__init__(estimates)
        self.posterior = estimates.posterior

    def given(self, x: np.ndarray) -> np.ndarray:
        return self.effects.given(x, self.posterior.normals(x).mode)

    def assess(
        self, covariance: Covariance, quantity: Quantity, x: np.ndarray, unit: Any
    ) -> Estimated:
        value = quantity.value
        gradient = quantity.gradient.reshape(*value.shape, self.likelihood.size)
        # An effect moves a margin as all its intercepts do together.
        intercepts = (margin.location.terms[0].params for margin in self.likelihood.margins)
        in_shifts = np.array([gradient[..., each].sum(-1) for each in intercepts])
        in_z = np.einsum("mno,man->noa", in_shifts, self.loadings(x))
        gradient = gradient + in_z @ self.posterior.slopes(x).swapaxes(0, 1)
        own = np.einsum("noa,abn,nob->no", in_z, self.posterior.normals(x).covariance, in_z)
        result = covariance.assess(Quantity(value, gradient), unit)
        return result._replace(se=np.sqrt(result.se**2 + own))


class Population(AtZero):
    """The mean over the effects, by the trapezoid rule.

    A row depends on z only through each margin's shift, so its nodes lie along those directions.
    The rule's error falls as exp(-2 pi d / step), for an integrand that is analytic within d of the
    real line. Every link is so within one unit of its argument.
    """

    def __init__(self, estimates: Estimates, x: np.ndarray) -> None:
        super().__init__(estimates)
        margins, shifts = self.likelihood.margins, np.linalg.norm(self.loadings(x), axis=1)
        scaled = [
            m.rescaled(sd[None], self.params, x) for m, sd in zip(margins, shifts, strict=True)
        ]
        widest = max(float(np.nan_to_num(each).max(initial=0)) for each in scaled)
        self._parts = [part for part, sd in enumerate(shifts) if sd.any()] or [0]
        step = max(0.5 / max(widest, 0.7), 0.01)
        line = step * np.arange(-(7 // step), 7 // step + 1)
        grid = np.array(list(product(line, repeat=len(self._parts))))
        self.grid = grid[(grid**2).sum(1) <= 7**2]
        self.weights = np.exp(-(self.grid**2).sum(1) / 2)
        self.weights /= self.weights.sum()
        self.nodes = len(self.grid)

    def mean(self, function: Callable[..., Any], x: np.ndarray, *more: np.ndarray) -> list[Any]:
        z = np.einsum("kd,dan->akn", self.grid, self._directions(x)).reshape(self.effects.size, -1)
        tiled, *more_tiled = (np.tile(array, self.nodes) for array in (x, *more))
        arrays = function(self.effects.given(tiled, z), *more_tiled)
        by_node = (
            array.reshape(self.nodes, len(array) // self.nodes, *array.shape[1:])
            for array in arrays
        )
        return [np.tensordot(self.weights, array, 1) for array in by_node]

    def in_batches(self, x: np.ndarray, complete: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The weights of some nodes at a time, and their z (effects, nodes, rows).

        A `complete` rule has z's second moments in the other directions too, which a derivative in
        the variable of a random slope needs.
        """
        directions, size = self._directions(x), self.effects.size
        others: Any = np.zeros((1, size, 1))
        if complete and len(directions) < size:
            across = np.eye(size)[..., None] - directions[0] * directions[0][:, None]
            others = np.sqrt(size) * np.concatenate([across, -across])
        count = max(_BATCH_ROWS // x.shape[1], 1)
        for first, other in product(range(0, self.nodes, count), others):
            weights, grid = self.weights[first : first + count], self.grid[first : first + count]
            yield weights / len(others), np.einsum("kd,dan->akn", grid, directions) + other[:, None]

    def _directions(self, x: np.ndarray) -> np.ndarray:
        """(directions, effects, rows), of length one or zero."""
        if self.grid.shape[1] == self.effects.size:
            return np.eye(self.effects.size)[..., None].repeat(x.shape[1], 2)
        loadings = self.loadings(x)[self._parts]
        return loadings / np.linalg.norm(loadings, axis=1, keepdims=True).clip(1e-150)


def mixing_of(estimates: Estimates, x: np.ndarray, effects: str) -> Mixing:
    choose("effects", effects, EFFECTS)
    if estimates.likelihood.effects is None:
        if effects == "groups":
            raise ModelError('effects="groups" needs random effects, such as (1 | id).')
        return Mixing(estimates)
    if effects == "average":
        return Population(estimates, x)
    return AtZero(estimates) if effects == "zero" else OfGroups(estimates)
