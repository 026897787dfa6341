"""Outcomes drawn from given probabilities. Each class is a `Source` of replicates."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from ordjax.core import variates
from ordjax.core.arrays import AnyArray, namespace, take, tally
from ordjax.core.effects import Effects
from ordjax.fitting.jobs import Changes, Pad


class Counts(NamedTuple):
    """The table of each pattern of covariates by each cell, as weights."""

    totals: AnyArray
    """(patterns)."""
    probabilities: AnyArray
    """(patterns, cells)."""
    rows: Any = None
    """If some entries of the table are added up: the row of the data that each goes to."""

    def draw(self, streams: AnyArray) -> Changes:
        counts = variates.multinomial(streams, self.totals, self.probabilities)
        counts = counts.reshape(len(streams), -1)
        if self.rows is not None:
            counts = tally(self.rows, counts.astype(int), len(self.rows)).astype(float)
        return Changes(weights=counts)

    def padded(self, pad: Pad) -> Self:
        return self


class Cells(NamedTuple):
    """A cell for each row."""

    edges: AnyArray
    """(cells - 1, rows): the cumulative probabilities."""
    codes: AnyArray
    """(outcomes, cells)."""
    floor: AnyArray
    """(outcomes, rows): the code of a missing outcome where it stays missing, and else zero."""

    @property
    def size(self) -> int:
        """The uniform numbers that a data set takes."""
        return self.edges.shape[1]

    def at(self, uniform: AnyArray) -> Any:
        """From numbers (data sets, rows) to codes (data sets, outcomes, rows)."""
        codes = take(self.codes, variates.categorical(uniform, self.edges)).swapaxes(0, 1)
        return namespace(codes).maximum(codes, self.floor)

    def draw(self, streams: AnyArray) -> Changes:
        return Changes(y=self.at(variates.uniform(streams, self.size)))

    def padded(self, pad: Pad) -> Self:
        return self._replace(edges=pad(self.edges), floor=pad(self.floor))


class ManyLevels(NamedTuple):
    """`Cells` without the table of probabilities. Such fits are never drawn in compiled code."""

    at: Callable[[np.ndarray], np.ndarray]
    size: int

    def draw(self, streams: AnyArray) -> Changes:
        return Changes(y=self.at(variates.uniform(streams, self.size)))

    def padded(self, pad: Pad) -> Self:
        return self


class InGroups(NamedTuple):
    """New random effects for every group, and then a cell for each row. It draws in NumPy."""

    effects: Effects
    x: np.ndarray
    given: Callable[[np.ndarray], Sampler]
    """From the x of a fixed model."""
    places: np.ndarray
    """(effects, rows): where each row's lie among a data set's uniform numbers."""
    floor: Any = 0
    """As in `Cells`."""

    @classmethod
    def of(cls, effects: Effects, x: np.ndarray, given: Callable[[np.ndarray], Sampler]) -> Self:
        first, places = x.shape[1], []
        for factor in effects.factors:
            groups, codes = np.unique(x[effects.groups[factor]], return_inverse=True)
            places.append(first + codes)
            first += len(groups)
        return cls(effects, x, given, np.array(places))

    @property
    def size(self) -> int:
        return int(self.places.max()) + 1

    def at(self, uniform: np.ndarray) -> np.ndarray:
        def one(numbers: np.ndarray) -> np.ndarray:
            z = scipy.special.ndtri(numbers)[self.places]
            return self.given(self.effects.given(self.x, z)).at(numbers[None, : z.shape[1]])[0]

        return np.maximum([one(numbers) for numbers in uniform], self.floor)

    def draw(self, streams: AnyArray) -> Changes:
        return Changes(y=self.at(variates.uniform(streams, self.size)))

    def padded(self, pad: Pad) -> Self:
        return self


Sampler = Cells | ManyLevels | InGroups
