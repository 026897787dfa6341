"""From a call's weights, clusters or survey to the `Sampling` of a frame's rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ordjax.design.design import Design, build
from ordjax.design.frames import Column, Frame, Numbers
from ordjax.design.grouping import read_groups
from ordjax.design.weights import Weights
from ordjax.errors import DataError, ModelError
from ordjax.fitting.quantity import Matrix
from ordjax.fitting.sandwich import Sampling
from ordjax.models import Model
lazy from ordjax.fitting.survey import Survey

ENOUGH_CLUSTERS = 30


class Drawn(NamedTuple):
    """How all the rows of a frame were drawn, before any is dropped."""

    weights: dict[str, Numbers]
    required: dict[str, Column]
    """The columns that a row must have, and that a formula's dot leaves out."""
    sampling: Sampling
    notes: list[str]

    @classmethod
    def read(
        cls,
        frame: Frame,
        weights: Weights,
        robust: bool = False,
        cluster: Any = None,
        survey: Survey | None = None,
    ) -> Drawn:
        if survey is not None:
            return cls._of_survey(frame, survey, weights.given is None and cluster is None)
        groups = {} if cluster is None else read_groups(frame, cluster, "cluster")
        sampling = Sampling(robust or weights.sampling, weighted=weights.sampling)
        for name, labels in groups.items():
            sampling = Sampling(True, labels.codes, name, weights.sampling)
        return cls(weights.read(frame), dict(groups), sampling, [])

    @classmethod
    def _of_survey(cls, frame: Frame, survey: Any, alone: bool) -> Drawn:
        if not isinstance(survey, Survey):
            raise ModelError(f"survey must be an oj.Survey(weights, ...), not {survey!r}.")
        if not alone:
            raise ModelError("With survey=, give the weights and the clusters inside oj.Survey.")
        weights, sampling, notes = survey.read(frame)
        # The survey has checked its own columns.
        complete = Numbers(np.zeros(len(frame)))
        return cls(weights, dict.fromkeys(survey.columns(frame), complete), sampling, notes)

    def design(self, model: Model, frame: Frame) -> tuple[Design, Sampling]:
        """The frame's usable rows, coded, and their sampling."""
        design = build(model, frame, self.weights, self.required)
        sampling, notes = self.of_rows(
            design.positions, design.layout.likelihood.on_covariates.sum()
        )
        return replace(design, notes=[*design.notes, *notes]), sampling

    def take(self, rows: np.ndarray) -> Drawn:
        """For a frame that holds only those rows."""
        weights = {name: column.take(rows) for name, column in self.weights.items()}
        required = {name: column.take(rows) for name, column in self.required.items()}
        return Drawn(weights, required, self.sampling.of_rows(rows), self.notes)

    def of_rows(self, rows: np.ndarray, coefficients: int) -> tuple[Sampling, list[str]]:
        """The sampling of the rows that a fit uses, which a survey takes as a domain; and notes."""
        sampling, notes = self.sampling.of_rows(rows), list(self.notes)
        df = sampling.df_residual
        if sampling.survey is not None:
            if df <= 0:
                raise DataError(
                    f"The rows used have {sampling.survey.description}, which leaves the design no "
                    "degrees of freedom. Widen the domain, or merge strata."
                )
            notes.append(f"The errors follow a survey design with {sampling.survey.description}.")
            if df < coefficients:
                notes.append(f"A joint test of more than {df:g} coefficients is NaN.")
        elif df < 1:
            raise DataError(
                f"The rows form a single cluster of {sampling.cluster_name!r}. Robust errors need "
                "many."
            )
        elif sampling.clusters is not None:
            weights = next((each.values[rows] for each in self.weights.values()), None)
            notes += _on_few_clusters(np.bincount(sampling.clusters, weights), coefficients)
        return sampling, notes


def effective_clusters(sizes: Matrix) -> np.ndarray:
    """Kish's effective number for sizes (..., clusters): their sum squared over their squares."""
    return np.round(sizes.sum(-1) ** 2 / (sizes**2.0).sum(-1))


def _on_few_clusters(sizes: np.ndarray, coefficients: int) -> list[str]:
    count, effective = len(sizes), effective_clusters(sizes)
    remedy = (
        "The intervals of oj.jackknife(fit).summary() allow for clusters that are few and unequal."
    )
    if count < ENOUGH_CLUSTERS or count <= coefficients:
        return [
            f"With only {count} clusters, robust standard errors tend to be too small, and a joint "
            f"test of {count} coefficients or more is NaN. {remedy}"
        ]
    if effective < ENOUGH_CLUSTERS:
        return [
            f"The {count:,} clusters differ so much in size that they count as {effective:.0f}, "
            f"and robust standard errors tend to be too small. {remedy}"
        ]
    return []
