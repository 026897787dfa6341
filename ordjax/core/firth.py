"""The adjustment of the score that removes the estimate's leading bias."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ordjax.core.derivatives import Derivatives, derivatives, row_derivatives
from ordjax.core.likelihood import Likelihood, Rows, every_cell
from ordjax.core.predictors import matmul


def _slot_loadings(
    likelihood: Likelihood, cov_factor: Array, x: Array, cuts: list[list[Array]]
) -> list[Any]:
    """For each slot, how it moves (directions, rows) along each column of `cov_factor`."""
    return [
        sum(
            matmul(cov_factor[t.params.start : t.params.stop].T, t.design(x, cut))
            for t in predictor.terms
        )
        for predictor, own in zip(likelihood.predictors, cuts, strict=True)
        for cut in own
    ]


def bias_reducing(
    likelihood: Likelihood,
    params: Array,
    block: Callable[[Array], Rows],
    blocks: Any,
    level_maps: Any,
    free: Array,
) -> Derivatives:
    """Derivatives on which Newton's method solves Kosmidis's (2014) adjusted score equations.

    The adjustment amounts to a count of tr(F^-1 P'') / 2 added to every cell of every row, where
    F is the expected information and P the cell's probability. No function has the adjusted score
    as its gradient, so minus its squared length stands in for the log-likelihood.
    """
    codes = jnp.asarray(every_cell(likelihood.levels))
    count = codes.shape[1]

    def at_cell(index: Array) -> tuple[Rows, Array]:
        """A block with every row moved to one cell, and the rows that were there."""
        rows, cell = (
            block(lax.div(index, jnp.array(count, index.dtype))),
            codes[:, index % count, None],
        )
        seen = rows.y < jnp.array(likelihood.levels, jnp.int32)[:, None]
        # A missing outcome stays missing, and its row is visited at that outcome's first level.
        visited = (seen | (cell == 0)).all(0)
        places = likelihood.places(jnp.broadcast_to(cell, rows.y.shape), level_maps)
        absent = jnp.stack([place.lowest & place.highest for place in places]) & seen
        y = jnp.where(seen, cell, rows.y)
        return Rows(rows.x, y, rows.weights * (visited & ~absent.any(0))), (y == rows.y).all(0)

    def expected(index: Array) -> Rows:
        rows, _ = at_cell(index)
        return rows._replace(
            weights=rows.weights
            * jnp.exp(row_derivatives(likelihood, params, rows, level_maps)[0].value)
        )

    fisher = derivatives(likelihood, params, expected, blocks * count, level_maps).information
    cov_factor = fisher.factor(free, jnp.zeros_like(params)).cov_factor() * free[:, None]

    def adjusted(index: Array) -> Rows:
        rows, observed = at_cell(index)
        row, cuts = row_derivatives(likelihood, params, rows, level_maps)
        spreads = _slot_loadings(likelihood, cov_factor, rows.x, cuts)
        trace = sum(
            (1 + (a != b))
            * (second + row.first[a] * row.first[b])
            * (spreads[a] * spreads[b]).sum(0)
            for (a, b), second in row.second.items()
        )
        return rows._replace(weights=rows.weights * (observed + jnp.exp(row.value) * trace / 2))

    score = derivatives(likelihood, params, adjusted, blocks * count, level_maps).gradient
    return Derivatives(-(matmul(score, cov_factor) ** 2).sum(), score, fisher)
