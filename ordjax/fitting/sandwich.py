"""Each row's gradient, and the sandwich covariance that is built from them."""

from typing import Any

import jax
import numpy as np
import scipy.sparse

from ordjax.backend import resources
from ordjax.backend.compiling import jit
from ordjax.backend.rowwise import RowJets, Scores, map_rows
from ordjax.core.information import factor_band
from ordjax.core.likelihood import Likelihood
from ordjax.estimation.solution import Standardised
from ordjax.fitting.covariance import Covariance
from ordjax.fitting.fitted import Fitted


def as_matrix(likelihood: Likelihood, scores: Scores, y: np.ndarray) -> Any:
    """Gradients as (rows, parameters): an array, or a sparse one if there is a band."""
    if not likelihood.band:
        return scores.dense.T
    cuts = np.clip([y[0] - 1, y[0]], 0, likelihood.band - 1).ravel()
    where = np.tile(np.arange(y.shape[1]), 2), cuts
    band = scipy.sparse.csr_array((scores.band.ravel(), where), (y.shape[1], likelihood.band))
    return scipy.sparse.hstack([band, scipy.sparse.csr_array(scores.dense.T)], "csr")


def scores(fit: Fitted) -> Any:
    """Each row's gradient in the standard parameters, for a weight of one."""
    return scores_at(fit.likelihood, fit.standard, fit.design.x, fit.design.y)


def scores_at(likelihood: Likelihood, standard: Standardised, x: Any, y: np.ndarray) -> Any:
    def block(x: np.ndarray, y: np.ndarray) -> Scores:
        standard_x = standard.coordinates.apply(x)
        return RowJets(likelihood, standard.params, standard_x, likelihood.places(y)).scores()

    per_row = 2 * (likelihood.size - likelihood.band + 8)
    return as_matrix(likelihood, map_rows(block, x, y, per_row=per_row), y)


def sum_by(codes: np.ndarray, weights: np.ndarray, rows: Any) -> Any:
    """The weighted sum of each group's rows."""
    return scipy.sparse.csr_array((weights, (codes, np.arange(len(codes))))) @ rows


def by_unit(fit: Fitted, rows: Any) -> Any:
    """The rows' scores as those of independent units, whose cross product is a sandwich's meat."""
    weights, clusters = fit.design.frequencies(), fit.sampling.clusters
    if clusters is None:
        return (weights if fit.sampling.weighted else np.sqrt(weights))[:, None] * rows
    count = clusters.max() + 1
    return sum_by(clusters, weights * np.sqrt(count / (count - 1)), rows)


def sandwich(fit: Fitted) -> tuple[Covariance, np.ndarray]:
    """The robust covariance of a fit that still has the ordinary one, and the standard errors."""
    meat = by_unit(fit, scores(fit))
    whitened = meat @ fit.covariance.root
    variances, axes = np.linalg.eigh(whitened.T @ whitened)
    half = axes * np.sqrt(np.maximum(variances, 0))
    band, root = fit.likelihood.band, fit.in_user_units(fit.covariance.root)
    variance = ((root @ half) ** 2).sum(1)
    if not band:
        return Covariance(fit.covariance.root @ half), np.sqrt(variance)
    meat = scipy.sparse.csr_array(meat)
    factor = fit.in_user_units(np.eye(len(root), 1))[0, 0]
    crossed = (fit.covariance.solve_band(meat[:, :band].T @ whitened) * root[:band]).sum(1)
    variance[:band] += 2 * factor * crossed + factor**2 * _band_sandwich(fit, meat[:, :band])
    return fit.covariance._replace(meat=meat), np.sqrt(variance)


def _band_sandwich(fit: Fitted, meat: Any) -> np.ndarray:
    """The diagonal of A^-1 M A^-1, for the information's band A and the meat's block M."""
    if fit.sampling.clusters is not None:
        step = max(1, 2_000_000 // meat.shape[1])
        blocks = (meat[i : i + step].T.toarray() for i in range(0, meat.shape[0], step))
        return np.sum([(fit.covariance.solve_band(block) ** 2).sum(1) for block in blocks], axis=0)
    block, information = meat.T @ meat, fit.standard.information
    diagonals = block.diagonal(), np.append(block.diagonal(1), 0)
    with resources.locally():
        return np.asarray(_tridiagonal_sandwich(information[:2], diagonals))


@jit
def _tridiagonal_sandwich(band: tuple[Any, Any], meat: tuple[Any, Any]) -> Any:
    """A^-1 M A^-1 is minus the derivative of A^-1 in the direction M."""
    free: Any = np.ones(len(band[0]), bool)
    return -jax.jvp(lambda a, b: factor_band(a, b, free).inverse_diagonal(), band, meat)[1]
