"""Each row's score, and the independent units that a sandwich covariance sums them over."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from ordjax.backend.rowwise import RowJets, Scores, map_rows
from ordjax.core.coordinates import Coordinates
from ordjax.core.likelihood import Likelihood
from ordjax.fitting.quantity import Matrix

if TYPE_CHECKING:
    from ordjax.fitting.survey_variance import ReplicateWeights, Stages


class Sampling(NamedTuple):
    """How the rows were sampled, as far as standard errors are concerned."""

    robust: bool = False
    clusters: np.ndarray | None = None
    """A code from zero for each row used."""
    cluster_name: str = ""
    weighted: bool = False
    """Are the weights sampling weights, and not frequencies?"""
    survey: Stages | ReplicateWeights | None = None
    """A survey's design, which takes the place of `clusters`."""
    stated: str = ""
    """The `description`, for a pooled or saved fit, where the other fields do not tell it."""

    @classmethod
    def of_clusters(cls, codes: np.ndarray) -> Sampling:
        return cls(True, pd.factorize(codes)[0])

    @property
    def df_residual(self) -> float:
        """G - 1 for G clusters, whose scores sum to zero, or what a survey's design leaves."""
        if self.survey is not None:
            return self.survey.df
        return np.inf if self.clusters is None else float(self.clusters.max())

    @property
    def description(self) -> str:
        """The kind of standard errors, for a summary."""
        if self.stated:
            return self.stated
        if self.survey is not None:
            return f"survey design, {self.survey.description}"
        if self.clusters is not None:
            return f"robust to {self.clusters.max() + 1:,} clusters of {self.cluster_name}"
        return "sandwich" if self.robust else "observed information"

    def units(self, size: int) -> np.ndarray:
        """The independent unit of each of the rows, as a code from zero."""
        if self.survey is not None:
            return self.survey.units
        return np.arange(size) if self.clusters is None else self.clusters

    def of_rows(self, rows: np.ndarray | None) -> Sampling:
        """For some of the rows. In a survey they are a domain, and the other rows still count."""
        if rows is not None and self.survey is not None:
            return self._replace(survey=self.survey.of_rows(rows))
        if rows is None or self.clusters is None:
            return self
        return self._replace(clusters=pd.factorize(self.clusters[rows], sort=True)[0])

    def by_unit(self, weights: np.ndarray, rows: Matrix) -> Matrix:
        """Terms (rows, ...) of a weighted sum as S (units, ...), such that S'S is its variance."""
        if self.survey is not None:
            return self.survey.by_unit(weights, rows)
        if self.clusters is None:
            return (weights if self.weighted else np.sqrt(weights))[:, None] * rows
        return sum_by(self.clusters, weights * np.sqrt(1 + 1 / self.df_residual), rows)


INDEPENDENT = Sampling()


def sum_by(codes: np.ndarray, weights: np.ndarray, rows: Matrix) -> Matrix:
    """The weighted sum of each group's rows."""
    return scipy.sparse.csr_array((weights, (codes, np.arange(len(codes))))) @ rows


def row_scores(
    likelihood: Likelihood,
    coordinates: Coordinates | None,
    params: np.ndarray,
    x: list[np.ndarray],
    y: np.ndarray,
) -> Matrix:
    """Each row's gradient (rows, parameters) for a weight of one; sparse with many levels."""

    def block(x: np.ndarray, y: np.ndarray) -> Scores:
        x = x if coordinates is None else coordinates.apply(x)
        return RowJets(likelihood, params, x, likelihood.places(y)).scores()

    per_row = 2 * (likelihood.size - likelihood.band + 8)
    return as_matrix(likelihood, map_rows(block, x, y, per_row=per_row), y)


def as_matrix(likelihood: Likelihood, scores: Scores, y: np.ndarray) -> Matrix:
    """Gradients as (rows, parameters): an array, or a sparse one if there is a band."""
    if not likelihood.band:
        return scores.dense.T
    cuts = np.clip([y[0] - 1, y[0]], 0, likelihood.band - 1)
    return with_intercepts(likelihood.band, cuts, scores.band, scores.dense.T)


def with_intercepts(band: int, cuts: np.ndarray, weights: np.ndarray, rest: np.ndarray) -> Matrix:
    """Sparse gradients: `weights` at the intercepts `cuts`, both (..., rows), beside the `rest`."""
    rows = np.broadcast_to(np.arange(len(rest)), cuts.shape)
    head = scipy.sparse.csr_array(
        (weights.ravel(), (rows.ravel(), cuts.ravel())), (len(rest), band)
    )
    return scipy.sparse.hstack([head, scipy.sparse.csr_array(rest)], "csr")
