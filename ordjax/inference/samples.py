"""A fit's sample with some variables set to given values, and what is averaged over it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ordjax.design.frames import Column
from ordjax.design.names import cell_names, cut_names
from ordjax.errors import ModelError, choose
from ordjax.fitting.averages import Average
from ordjax.fitting.events import Above, Cells, Events
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.mixed_averages import MixedAverage, average_of
from ordjax.inference.predictions import by_reported_cell, level_scores
from ordjax.inference.typical import as_column


class Measure(NamedTuple):
    events: Events
    labels: list[Any]


def kinds_of_measure(fit: Fitted) -> list[str]:
    """The measures of one outcome, starting with the default."""
    return ["mean"] if fit.layout.many_levels else ["level", "cumulative", "mean"]


def measure(
    fit: Fitted, kind: str | None, outcome: str | None, scores: Sequence[float] | None
) -> Measure:
    """Up to a constant, which cancels in any effect."""
    likelihood, kinds = fit.likelihood, kinds_of_measure(fit)
    kind = kind or kinds[0]
    choose("kind", kind, kinds if len(likelihood.margins) == 1 else [*kinds, "joint"])
    if kind == "joint":
        labels, matrix = cell_names(fit.layout).tolist(), None
        if len(labels) > likelihood.cells:
            matrix = by_reported_cell(fit.layout.outcomes, np.eye(likelihood.cells)).T
        return Measure(Cells(likelihood, None, matrix), labels)
    chosen = fit.layout.outcomes[part := fit.layout.part(outcome)]
    if kind == "mean":
        return Measure(
            Above(likelihood, part, np.diff(level_scores(chosen, scores))[None]), ["mean"]
        )
    levels = chosen.as_reported.levels
    at_least = np.eye(likelihood.levels[part] + 1)[chosen.levels_below, 1:-1]
    if kind == "cumulative":
        return Measure(Above(likelihood, part, at_least[1:-1]), cut_names(levels))
    return Measure(Above(likelihood, part, -np.diff(at_least, axis=0)), levels.tolist())


class Sample(NamedTuple):
    fit: Fitted
    covariates: dict[str, Column]
    x: list[np.ndarray]
    effects: str
    """How averages treat random effects."""

    @classmethod
    def of(cls, fit: Fitted, effects: str = "average") -> Sample:
        return cls(fit, fit.design.covariates, fit.design.x, effects)

    def at(self, values: Mapping[str, Any] | None) -> Sample:
        """With some variables at the same value in every row."""
        if not values:
            return self
        covariates, size = dict(self.covariates), self.fit.design.size
        for name, value in values.items():
            if np.ndim(value):
                raise ModelError(f"{name!r} can be set to one value at a time, not to {value!r}.")
            covariates[name] = as_column(self.fit, name, [value]).take(np.zeros(size, np.intp))
        return self._replace(covariates=covariates, x=self.fit.code(covariates, size))

    def average(self, events: Events, rows: Any = slice(None)) -> Average | MixedAverage:
        """Over all rows, or some."""
        weights = self.fit.design.frequencies()[rows]
        x = [column[rows] for column in self.x]
        return average_of(self.fit, events, x, weights / weights.sum(), self.effects)


def on_few_rows(fit: Fitted) -> Fitted:
    """The fit with equal rows merged, unless a term would then be coded differently."""
    compact = fit.compact
    return fit if compact is fit or fit.design.row_dependent else compact
