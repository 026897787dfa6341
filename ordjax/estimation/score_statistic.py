"""The likelihood's derivatives at given points, without a search."""

import numpy as np

from ordjax.backend.backends import evaluate_at, prepare
from ordjax.backend.batch import Batch
from ordjax.backend.problem import SolveResult
from ordjax.core import coordinates as standardise
from ordjax.core.coordinates import Coordinates
from ordjax.estimation.identification import ObservedLevels, observed_levels
from ordjax.estimation.objective import make_problems
from ordjax.estimation.solution import Estimator


def derivatives_at(
    estimator: Estimator,
    batch: Batch,
    coordinates: Coordinates | None,
    points: np.ndarray,
    fixed: np.ndarray | None = None,
) -> tuple[SolveResult, ObservedLevels]:
    """One evaluation of each data set at its point, which is in standard coordinates."""
    likelihood, observed = estimator.likelihood, observed_levels(estimator.likelihood, batch, fixed)
    problems = make_problems(
        likelihood, observed, coordinates, points, np.ones(likelihood.columns), None
    )
    backend = prepare(batch, coordinates, estimator.plan)
    return evaluate_at(backend, np.arange(len(batch)), problems, points), observed


def score_statistics(
    estimator: Estimator, batch: Batch, params: np.ndarray, fixed: np.ndarray | None = None
) -> np.ndarray:
    """U' H^- U at each data set's parameters, for the score U and the observed information H.

    It is NaN where H is indefinite, as it can be far from the maximum of a model with a scale.
    """
    coordinates = standardise.median_scaling(
        estimator.likelihood, batch.sample(128), free=None if fixed is None else ~fixed
    )
    points, _ = coordinates.inverse().restore(estimator.likelihood, params)
    result, observed = derivatives_at(estimator, batch, coordinates, points, fixed)
    score = (result.derivatives.gradient * observed.free)[:, None]
    if estimator.likelihood.band:  # The band's scores are zero, since every model has intercepts.
        return ((score @ result.endpoint.cov_factor) ** 2).sum((1, 2))
    information = result.derivatives.information.dense_block
    diagonal = abs(np.einsum("dii->di", information))
    unit = (observed.free / np.sqrt(np.where(diagonal > 0, diagonal, np.inf)))[:, None]
    scaled = np.nan_to_num(unit * information * unit.mT)
    curvatures, axes = np.linalg.eigh(scaled)
    real = abs(curvatures) > 1e-12 * abs(curvatures).max(1, keepdims=True)
    terms = ((score * unit) @ axes)[:, 0] ** 2 / np.where(real, curvatures, np.inf)
    return np.where((terms < -1e-6).any(1), np.nan, terms.sum(1))
