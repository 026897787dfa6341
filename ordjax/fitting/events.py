"""The probabilities of events such as Y = 2 or Y >= 3 in every row, and their gradients."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from ordjax.backend import elementwise
from ordjax.core.likelihood import Likelihood, Place, every_cell
from ordjax.core.predictors import Predictor


@dataclass(frozen=True, eq=False)
class Events(ABC):
    """Linear combinations, called outputs, of the probabilities of some events."""

    likelihood: Likelihood
    part: int | None = None
    """The outcome that the events are about, or None for all."""
    matrix: Any = None
    """(outputs, events), or None if each event is an output."""

    @property
    @abstractmethod
    def cuts(self) -> list[list[np.ndarray]]:
        """For each of the part's predictors, each slot's cut in each event."""

    @abstractmethod
    def derivatives(self, slots: list[np.ndarray], order: int) -> list[np.ndarray]:
        """The probabilities (events, rows), then their derivatives in the slots up to an order."""

    def __len__(self) -> int:
        return len(self.cuts[0][0])

    @property
    def outputs(self) -> int:
        return len(self if self.matrix is None else self.matrix)

    @property
    def unit(self) -> Any:
        """The range of each output."""
        return 1.0 if self.matrix is None else abs(self.matrix).sum(1)

    def combined(self, values: np.ndarray) -> np.ndarray:
        """From values (events, ...) to values (outputs, ...)."""
        return values if self.matrix is None else self.matrix @ values

    def slots(self, params: np.ndarray, x: np.ndarray) -> list[np.ndarray]:
        """Each slot, as (events, rows)."""
        tables = (
            (predictor.at_every_cut(params, x), cuts) for predictor, cuts in self._predictor_cuts()
        )
        return [table[cut] for table, cuts in tables for cut in cuts]

    def gradients(self, in_slots: np.ndarray, x: np.ndarray, ones: Any = None) -> np.ndarray:
        """From derivatives (slots, events, rows) to the outputs' gradients (rows, outputs, size).

        Rows that stand for sums over other rows come with the `ones` that their intercepts
        multiply, and their gradients are added up.
        """
        rows, first = x.shape[1], 0
        gradients = np.zeros((rows if ones is None else 1, self.outputs, self.likelihood.size))
        for (predictor, cuts), scatter in zip(self._predictor_cuts(), self._scatters, strict=True):
            slopes, first = in_slots[first : first + len(cuts)], first + len(cuts)
            table = scatter @ slopes.reshape(scatter.shape[1], rows)
            table = table.reshape(self.outputs, predictor.cuts, rows)
            for term in predictor.terms:
                covariates = term.covariates(x) if term.columns or ones is None else ones[None]
                by_cut = term.transposed(table)
                if ones is None:
                    parts = covariates.T[:, None, :, None] * by_cut.transpose(2, 0, 1)[:, :, None]
                else:
                    parts = covariates @ by_cut.mT
                shape = *gradients.shape[:2], len(term.params)
                gradients[..., term.params.start : term.params.stop] = parts.reshape(shape)
        return gradients

    @cached_property
    def modelled(self) -> Likelihood:
        """The likelihood of the events' outcomes, in the whole model's parameters."""
        likelihood = self.likelihood
        return likelihood if self.part is None else Likelihood((likelihood.margins[self.part],))

    def _predictor_cuts(self) -> Iterator[tuple[Predictor, list[np.ndarray]]]:
        for predictor, cuts in zip(self.modelled.predictors, self.cuts, strict=True):
            yield predictor, [cut * predictor.varies for cut in cuts]

    @cached_property
    def _scatters(self) -> list[Any]:
        """For each predictor, the map from (slot, event) to (output, cut)."""
        outputs = events = np.arange(len(self))
        weights = np.ones(len(self))
        if self.matrix is not None:
            outputs, events = self.matrix.nonzero()
            weights = self.matrix[outputs, events]
        scatters = []
        for predictor, cuts in self._predictor_cuts():
            targets = np.concatenate([outputs * predictor.cuts + cut[events] for cut in cuts])
            sources = np.concatenate([slot * len(self) + events for slot in range(len(cuts))])
            shape = self.outputs * predictor.cuts, len(cuts) * len(self)
            entries = np.tile(weights, len(cuts)), (targets, sources)
            scatters.append(scipy.sparse.coo_array(entries, shape))
        return scatters


class Above(Events):
    """Y >= level, for each level of one outcome but the lowest."""

    @cached_property
    def cuts(self) -> list[list[np.ndarray]]:
        return [[np.arange(self.modelled.levels[0] - 1)] for _ in self.modelled.predictors]

    def derivatives(self, slots: list[np.ndarray], order: int) -> list[np.ndarray]:
        jets = elementwise.above(self.modelled.row_model.links[0], slots)
        return [getattr(jets, name) for name in ("value", "first", "second")[: order + 1]]


class Cells(Events):
    """Every level, or every cell. Where the model is not valid, some are negative."""

    @cached_property
    def cuts(self) -> list[list[np.ndarray]]:
        return self.modelled.cuts(self.modelled.places(every_cell(self.modelled.levels)))

    def derivatives(self, slots: list[np.ndarray], order: int) -> list[np.ndarray]:
        form, places = self.modelled.row_model, self._places
        if not order:
            return [elementwise.probability(form, slots, places)]
        # These come from the logarithm's derivatives, which fits have compiled already.
        jets = elementwise.log_probability(form, slots, places)
        probabilities = np.exp(jets.value)
        if not (probabilities > 0).all():
            probabilities = elementwise.probability(form, slots, places)
            np.nan_to_num(jets.stacked, False, posinf=0, neginf=0)
        orders = [probabilities, probabilities * jets.first]
        if order == 2:
            orders.append(probabilities * jets.second + jets.first[:, None] * orders[1])
        return orders

    @cached_property
    def _places(self) -> list[Place]:
        return self.modelled.places(every_cell(self.modelled.levels)[..., None])
