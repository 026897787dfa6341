"""The marginal likelihood of other rows than a fit's own, with one factor or two nested ones."""

from dataclasses import replace

import numpy as np

from ordjax.backend.marginal.grouped import GroupedRows, nesting
from ordjax.backend.marginal.nested import Nested
from ordjax.backend.marginal.quadrature import Quadrature, Sums
from ordjax.core.coordinates import median_scaling
from ordjax.core.hermite import RULES
from ordjax.core.likelihood import LevelMaps, Likelihood, level_map
from ordjax.core.rows import Rows
from ordjax.design.design import stacked
from ordjax.fitting.batch_scores import ByUnit, Stacked
from ordjax.fitting.jobs import NOT_CONVERGED, Batch, Solution
from ordjax.fitting.sandwich import Sampling
from ordjax.fitting.working import in_terms_of_root


def _integrated(
    likelihood: Likelihood, params: np.ndarray, rows: Rows, level_maps: LevelMaps | None = None
) -> tuple[Sums | None, np.ndarray]:
    """The independent units' sums, and one row of each."""
    grouped = GroupedRows(likelihood, rows, level_maps)
    quadrature = Quadrature(grouped, pattern := Nested(grouped))
    with np.errstate(all="ignore"), pattern.threads():
        sums = quadrature.sums(params, quadrature.sufficient(params) or RULES[:1])
    return sums, grouped.positions[pattern.starts[pattern.firsts[:-1]]]


def marginal_loglik(
    likelihood: Likelihood, params: np.ndarray, rows: Rows, level_maps: LevelMaps
) -> float:
    """NaN where some probability is negative."""
    sums, _ = _integrated(likelihood, params, rows, level_maps)
    return np.nan if sums is None else sums.values.sum()


def covariance_at(
    likelihood: Likelihood, point: np.ndarray, batch: Batch, free: np.ndarray
) -> np.ndarray:
    """The inverse information of one data set that was drawn at a point, in the `free` parameters.

    It is for the fixed ones alone. The entries of L get the scores' squares in place of their
    curvature, which near a variance of zero can have either sign.
    """
    x, y = stacked(batch.x, batch.sizes[0]), batch.y
    coordinates = median_scaling(likelihood, batch.sample(128), free=free[None])
    params, _ = coordinates.inverse().restore(likelihood, point)
    sums, _ = _integrated(likelihood, params, Rows(coordinates.apply(x), y, np.ones(y.shape[1])))
    assert sums is not None
    information, of_root = -sums.hessian, likelihood.having("effect")
    information[np.ix_(of_root, of_root)] = sums.scores[:, of_root].T @ sums.scores[:, of_root]
    directions = coordinates.restore(likelihood, params, np.eye(len(point))[:, free])[1]
    inverse = np.linalg.pinv(information[np.ix_(free, free)], 1e-10, hermitian=True)
    return directions @ inverse @ directions.T


def of_groups(
    likelihood: Likelihood, sampling: Sampling, rows: Stacked
) -> tuple[Sampling, Stacked]:
    """With the outer factor's groups as the clusters, unless there are others."""
    assert likelihood.effects is not None
    if sampling.clusters is not None:
        return sampling, rows
    codes = [rows.x[row].astype(int) for row in likelihood.effects.groups]
    order = nesting([own[: rows.sizes[0]] for own in codes])
    assert order is not None
    places = np.arange(len(rows.places))
    return sampling._replace(clusters=codes[order[0]]), replace(rows, places=places)


def whitened_group_scores(
    likelihood: Likelihood, rows: Stacked, fits: Solution, factor: np.ndarray, by_unit: ByUnit
) -> np.ndarray:
    """`whitened_scores`, for clusters of whole groups."""
    assert likelihood.effects is not None
    rows = rows.with_weight()
    whitened = np.zeros((len(rows.places), factor.shape[2]))
    for i, first in enumerate(rows.sizes.cumsum() - rows.sizes):
        if fits.status[i] >= NOT_CONVERGED:
            continue
        own, point = rows.datasets(slice(i, i + 1)), fits.point[i]
        maps = map(level_map, likelihood.by_outcome(fits.present[i]))
        data = Rows(stacked(own.x, len(own.places)), own.y, own.frequencies())
        sums, leaders = _integrated(likelihood, point, data, tuple(maps))
        if sums is None:
            continue
        scores = sums.scores @ in_terms_of_root(likelihood.effects, point, factor[i])
        whitened[first + leaders] = scores / data.weights[leaders, None]
    ((terms, sizes),) = by_unit(rows, whitened.T)
    return np.array([each.T @ each for each in np.split(terms, sizes.cumsum()[:-1])])
