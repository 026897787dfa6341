"""The marginal score and information of a column g that is not yet known, as forms in g.

Given the effects, let r be a row's score for a column of ones, and s the gradient of its unit. By
Louis's identities, under the posterior, g has the score g'E(r), the information
(g^2)'E(-r') - Var(g'r), and the crossed information -g'(E(dr) + Cov(r, s)).
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from ordjax.backend.marginal.grouped import GroupedRows
from ordjax.backend.marginal.nested import Nested
from ordjax.backend.marginal.quadrature import Block, Nodes, Quadrature
from ordjax.core.hermite import RULES


class RowMoments(NamedTuple):
    """Of d added parameters. The rows' weights are in them."""

    scores: np.ndarray
    """(d, rows): E(r)."""
    slopes: np.ndarray
    """(d, rows, parameters): E(dr)."""
    covariances: np.ndarray
    """(d, rows, parameters): Cov(r, s)."""
    roots: list[Any]
    """For each of the d, a sparse K (any, rows). The covariance of two g'r is (K g)'(K g)."""
    gradient: np.ndarray
    hessian: np.ndarray


def row_moments(rows: GroupedRows, params: np.ndarray, added: np.ndarray) -> RowMoments:
    """`added` are the parameters of the columns of ones. The rows are in their given order."""
    quadrature = Quadrature(rows, pattern := Nested(rows))
    rule = quadrature.sufficient(params) or RULES[:1]
    quadrature.sums(params, rule)  # Centres the nodes of an outer effect.
    with np.errstate(all="ignore"), pattern.threads():
        parts = [_of_block(block, added) for block in quadrature.blocks(params, rule)]
    *by_row, roots, gradients, hessians = zip(*parts, strict=True)
    order = np.argsort(rows.positions)
    scores, slopes, covariances = (np.concatenate(each, 1)[:, order] for each in by_row)
    joined = [
        scipy.sparse.block_diag(each, "csc")[:, order].tocsr() for each in zip(*roots, strict=True)
    ]
    return RowMoments(
        scores, slopes, covariances, joined, np.sum(gradients, 0), np.sum(hessians, 0)
    )


def _of_block(block: Block, added: np.ndarray) -> RowMoments:
    sums, nodes = block.sums(True)
    assert nodes is not None
    rows, inner, outer = block.rows, nodes.inner, nodes.outer[block.unit]
    posterior = (inner * outer[..., None]).reshape(len(inner), -1)
    deviations = _unit_deviations(block, nodes, sums.scores) * posterior
    residuals, slopes, covariances = [], [], []
    for piece, jet in zip(block.pieces, block.jets(), strict=True):
        span, group = piece.span, piece.group
        jacobian = np.array([each[span].toarray() for each in rows.jacobians])
        along = jacobian[..., added] * rows.weights[span, None]
        residuals.append(r := np.einsum("snd,snk->dnk", along, jet.first))
        factors = nodes.factors[group] * posterior[group, None]
        second = np.einsum("stnk,nak->stna", jet.second, factors)[..., rows.multiplier]
        slopes.append(
            np.einsum("snd,snp->dnp", along, np.einsum("stnp,tnp->snp", second, jacobian))
        )
        covariances.append(np.stack([np.vecdot(r, each[group]) for each in deviations], 2))
    group = np.concatenate([piece.group for piece in block.pieces])
    r = np.concatenate(residuals, 1).reshape(len(added), len(group), *inner.shape[1:])
    means = np.vecdot(r, inner[group])
    scores = np.vecdot(means, outer[group])
    # Given the outer effect, the groups are independent. Then that effect varies too.
    within = (r - means[..., None]).reshape(*scores.shape, -1) * np.sqrt(posterior[group])
    roots = _compressed(within, group)
    if block.outer:
        between = (means - scores[..., None]) * np.sqrt(outer[group])
        pairs = zip(roots, _compressed(between, block.unit[group]), strict=True)
        roots = list(map(scipy.sparse.vstack, pairs))
    slope, covariance = (np.concatenate(each, 1) for each in (slopes, covariances))
    return RowMoments(scores, slope, covariance, roots, sums.scores.sum(0), sums.hessian)


def _unit_deviations(block: Block, nodes: Nodes, scores: np.ndarray) -> np.ndarray:
    """(parameters, groups, nodes): the mean of s given a group's effects, less its overall mean."""
    gradients = nodes.gradients.reshape(-1, *block.shape)
    means = np.vecdot(gradients, nodes.inner)
    of_units = block.by_unit(means, 1) - scores.T[..., None]
    return (gradients + (of_units[:, block.unit] - means)[..., None]).reshape(nodes.gradients.shape)


def _compressed(values: np.ndarray, group: np.ndarray) -> list[Any]:
    """For D (d, rows, nodes), sparse K with each group's K'K = D D', and zero between groups.

    A score is smooth in the effects, so a few singular vectors hold all of it.
    """
    sizes, entries, count = np.bincount(group), [], 0
    for size in np.unique(sizes):
        rows = (sizes.cumsum() - sizes)[sizes == size, None] + np.arange(size)
        stacked = values[:, rows].swapaxes(0, 1).reshape(len(rows), -1, values.shape[2])
        axes, spreads, _ = np.linalg.svd(stacked, full_matrices=False)
        owner, _ = kept = np.nonzero(spreads > 1e-5 * spreads[:, :1])
        vectors = (axes.mT[kept] * spreads[kept][:, None]).reshape(len(owner), len(values), size)
        numbers, count = np.arange(count, count + len(owner)).repeat(size), count + len(owner)
        entries.append(
            (vectors.swapaxes(0, 1).reshape(len(values), -1), numbers, rows[owner].ravel())
        )
    data, *places = (np.concatenate(each, -1) for each in zip(*entries, strict=True))
    return [scipy.sparse.csr_array((each, places), (count, len(group))) for each in data]
