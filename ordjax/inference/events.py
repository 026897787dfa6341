"""The probabilities of events such as Y = 2 or Y >= 3 in every row, and their gradients."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from ordjax.core.likelihood import Likelihood, Place, every_cell, place_between
from ordjax.core.predictors import Predictor
from ordjax.engine import elementwise


@dataclass(frozen=True, eq=False)
class Events:
    """Linear combinations, called outputs, of the probabilities of some events."""

    likelihood: Likelihood
    """Of the outcomes that the events are about, with the whole model's parameters."""
    places: list[Place]
    """With a value per event."""
    matrix: Any = None
    """(outputs, events), or None if each event is an output."""

    @classmethod
    def cells(cls, likelihood: Likelihood, part: int | None = None) -> "Events":
        """Every level or cell, or every level of one outcome."""
        likelihood = likelihood if part is None else Likelihood((likelihood.margins[part],))
        return cls(likelihood, likelihood.places(every_cell(likelihood.levels)))

    @classmethod
    def above(cls, likelihood: Likelihood, part: int, matrix: Any = None) -> "Events":
        """Y >= level, for each level of one outcome but the lowest."""
        margin = likelihood.margins[part]
        floors = np.arange(1, margin.levels)
        place = place_between(floors, np.full_like(floors, margin.levels), margin.levels)
        return cls(Likelihood((margin,)), [place], matrix)

    def __len__(self) -> int:
        return len(self.places[0].upper)

    @property
    def outputs(self) -> int:
        return len(self if self.matrix is None else self.matrix)

    def combined(self, values: np.ndarray) -> np.ndarray:
        """From values (events, ...) to values (outputs, ...)."""
        return values if self.matrix is None else self.matrix @ values

    def slots(self, params: np.ndarray, x: np.ndarray) -> list[np.ndarray]:
        """Each slot, as (events, rows)."""
        tables = ((predictor.at_every_cut(params, x), cuts) for predictor, cuts in self._cuts())
        return [table[cut] for table, cuts in tables for cut in cuts]

    def probabilities(self, params: np.ndarray, x: np.ndarray) -> np.ndarray:
        """(events, rows), negative where the model is not valid."""
        return elementwise.probability(self.likelihood.form, self.slots(params, x), self._columns)

    def jets(self, params: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, elementwise.Jets]:
        """The probabilities, and the derivatives of their logarithms, which are zero at zero."""
        jets = elementwise.Jets(self.likelihood.form, self.slots(params, x), self._columns)
        if np.isfinite(jets.value).all():
            return np.exp(jets.value), jets
        np.nan_to_num(jets.stacked, False, posinf=0, neginf=0)
        return self.probabilities(params, x), jets

    def gradients(
        self, in_slots: np.ndarray, x: np.ndarray, size: int, ones: Any = None
    ) -> np.ndarray:
        """From derivatives (slots, events, rows) to the outputs' gradients (rows, outputs, size).

        Rows that stand for sums over other rows come with the `ones` that their intercepts
        multiply, and their gradients are added up.
        """
        rows, first = x.shape[1], 0
        found = np.zeros((rows if ones is None else 1, self.outputs, size))
        for (predictor, cuts), scatter in zip(self._cuts(), self._scatters, strict=True):
            own, first = in_slots[first : first + len(cuts)], first + len(cuts)
            table = scatter @ own.reshape(scatter.shape[1], rows)
            table = table.reshape(self.outputs, predictor.cuts, rows)
            for term in predictor.terms:
                covariates = term.covariates(x) if term.columns or ones is None else ones[None]
                by_cut = term.transposed(table)
                if ones is None:
                    parts = covariates.T[:, None, :, None] * by_cut.transpose(2, 0, 1)[:, :, None]
                else:
                    parts = covariates @ by_cut.mT
                shape = *found.shape[:2], len(term.params)
                found[..., term.params.start : term.params.stop] = parts.reshape(shape)
        return found

    def _cuts(self) -> Iterator[tuple[Predictor, list[np.ndarray]]]:
        """Each predictor, with the cuts of its slots."""
        cuts = self.likelihood.cuts(self.places)
        for predictor, own in zip(self.likelihood.predictors, cuts, strict=True):
            yield predictor, [cut * predictor.varies for cut in own]

    @cached_property
    def _columns(self) -> list[Place]:
        return [Place(*(field[:, None] for field in place)) for place in self.places]

    @cached_property
    def _scatters(self) -> list[Any]:
        """For each predictor, the map from (slot, event) to (output, cut)."""
        outputs = events = np.arange(len(self))
        weights = np.ones(len(self))
        if self.matrix is not None:
            outputs, events = self.matrix.nonzero()
            weights = self.matrix[outputs, events]
        scatters = []
        for predictor, cuts in self._cuts():
            targets = np.concatenate([outputs * predictor.cuts + cut[events] for cut in cuts])
            sources = np.concatenate([slot * len(self) + events for slot in range(len(cuts))])
            shape = self.outputs * predictor.cuts, len(cuts) * len(self)
            entries = np.tile(weights, len(cuts)), (targets, sources)
            scatters.append(scipy.sparse.coo_array(entries, shape))
        return scatters
