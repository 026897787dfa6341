"""What a study does with each replicate, wherever the replicates come from."""

from typing import Any, NamedTuple

import numpy as np

from ordjax.design.layout import Layout
from ordjax.design.names import parameters
from ordjax.design.terms import narrowest_term, term_mask
from ordjax.errors import ModelError
from ordjax.fitting.between import Between
from ordjax.fitting.fitted import Maximum
from ordjax.fitting.jobs import Batch, Job, Replicates, Solution
from ordjax.fitting.settings import Settings
from ordjax.models import Model
from ordjax.refits.errors_of_many import USUAL, Errors
from ordjax.results import Fit, fit
from ordjax.simulation.margins import Null


class Plan(NamedTuple):
    numbers: range
    seed: int
    settings: Settings
    errors: Errors
    null: Null
    lr: bool
    looks: list[int | None]
    """None stands for a whole replicate."""
    true: dict[str, float]

    def check(self) -> None:
        self.errors.require_names()
        if self.lr and self.errors != USUAL:
            raise ModelError("Likelihood ratio tests would ignore the robust errors. Drop lr=True.")

    @property
    def options(self) -> dict[str, Any]:
        """For `oj.fit` and `oj.fit_many`."""
        return vars(self.settings) | self.errors._asdict()

    def fit(self, model: Model, frame: Any) -> Fit:
        return fit(model, frame, **self.options)

    def analyses(self, models: dict[Any, Model]) -> dict[tuple[Any, ...], tuple[Model, int | None]]:
        """Each model at each look, by their names."""
        return {
            (name,) if look is None else (name, look): (model, look)
            for name, model in models.items()
            for look in self.looks
        }


class Chunk(NamedTuple):
    """The results of some replicates."""

    study: Any
    size: int
    results: dict[tuple[Any, ...], Any]


class RatioTests:
    """A likelihood ratio test for each parameter: that of its term, or of a trend by itself."""

    def __init__(self, layout: Layout, between: Between, null: Null) -> None:
        each = zip(parameters(layout), layout.likelihood.on_covariates, strict=True)
        keys = [(narrowest_term(p), p.part) if is_tested else None for p, is_tested in each]
        masks = {key: term_mask(layout, *key) for key in filter(None, keys)}
        # A margin or a side is for one coefficient.
        masks = {key: mask for key, mask in masks.items() if null == Null() or mask.sum() == 1}
        self._layout, self._null, self._masks = layout, null, list(masks.values())
        self._df = [between.df_of_test(mask, "lr") for mask in self._masks]
        self._numbers = [list(masks).index(key) if key in masks else -1 for key in keys]

    def p(
        self, job: Job, batch: Batch | Replicates, full: Maximum | Solution, points: np.ndarray
    ) -> np.ndarray:
        """(data sets, parameters), for fits that ended at those points."""
        columns = []
        for mask, df in zip(self._masks, self._df, strict=True):
            test = self._null.likelihood_ratio(self._layout, job, batch, full, mask)
            columns.append(self._null.p(test.columns(df)["p"], points[:, mask.argmax()]))
        return np.column_stack([*columns, np.full(len(points), np.nan)])[:, self._numbers]
