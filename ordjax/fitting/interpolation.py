"""A few nodes in place of very many cuts, so that sums over rows and cuts take linear time.

A row's P(Y >= level) is a smooth function of the cut's intercept and trend scores. So within a
panel of nearby cuts it is a polynomial through Chebyshev nodes, to about seven digits or more.
"""

from dataclasses import replace
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import scipy.sparse
from numpy.polynomial import chebyshev

from ordjax.core.likelihood import Likelihood
from ordjax.core.predictors import Predictor, Term
from ordjax.fitting.quantity import Matrix

_NODES = chebyshev.chebpts1(10)
"""Along each coordinate of a panel, across which no row's argument moves by more than one."""
_FROM_CUTS = 400


class Nodes(NamedTuple):
    """A model whose cuts are the nodes, and whose other parameters are the original's."""

    likelihood: Likelihood
    params: np.ndarray
    weights: Matrix
    """(cuts, nodes): from values at the nodes to values at the cuts."""


def nodes_for(likelihood: Likelihood, params: np.ndarray, x: np.ndarray) -> Nodes | None:
    """For the rows of x (columns, rows), or None if there are too few cuts or rows to gain."""
    if min(likelihood.band, x.shape[1]) < _FROM_CUTS:
        return None
    (margin,), cuts = likelihood.margins, likelihood.band
    trends = [term for term in margin.location.terms if term.variation == "scored"]
    points = np.column_stack([params[:cuts], *(term.scores[0] for term in trends)])
    rates = [np.ones(x.shape[1]), *(params[term.params] @ term.covariates(x) for term in trends)]
    steepest = abs(margin.rescaled(np.array(rates), params, x)).max(1)
    panels = np.append(0, (abs(np.diff(points, axis=0)) @ steepest).cumsum()) // 1
    edges = np.flatnonzero(np.diff(panels, prepend=-1, append=np.inf))
    nodes, weights = zip(*(_panel(points[a:b]) for a, b in pairwise(edges)), strict=True)
    intercepts, *scores = np.concatenate(nodes).T
    count, by_term = len(intercepts), dict(zip(trends, scores, strict=True))

    def moved(term: Term) -> Term:
        start, stop = (max(0, end + count - cuts) for end in (term.params.start, term.params.stop))
        at_nodes = by_term[term][None] if term in by_term else None
        return replace(term, params=range(start, stop), scores=at_nodes)

    location = Predictor(count, tuple(map(moved, margin.location.terms)), margin.location.offset)
    scale = margin.scale and replace(margin.scale, terms=tuple(map(moved, margin.scale.terms)))
    return Nodes(
        Likelihood((replace(margin, location=location, scale=scale),)),
        np.append(intercepts, params[cuts:]),
        scipy.sparse.block_diag(list(map(scipy.sparse.coo_array, weights)), "csr"),
    )


def _panel(points: np.ndarray) -> tuple[np.ndarray, Matrix]:
    """The nodes of points (count, coordinates) and their weights; the points, if they are fewer."""
    grid = np.array(list(product(_NODES, repeat=points.shape[1])))
    if len(points) <= len(grid):
        return points, scipy.sparse.eye_array(len(points))
    centre, radius = (points.max(0) + points.min(0)) / 2, np.ptp(points, axis=0) / 2
    inverse = np.linalg.inv(chebyshev.chebvander(_NODES, len(_NODES) - 1))
    weights = np.ones((len(points), 1))
    for coordinate in ((points - centre) / np.where(radius > 0, radius, 1)).T:
        along = chebyshev.chebvander(coordinate, len(_NODES) - 1) @ inverse
        weights = (weights[:, :, None] * along[:, None]).reshape(len(points), -1)
    return centre + radius * grid, weights
