"""The adjustment of the score that removes the estimate's leading bias."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from ordjax.core.arrays import matmul
from ordjax.core.derivatives import Derivatives, derivatives, row_jet
from ordjax.core.jacobian import Jacobian, fine_groups
from ordjax.core.likelihood import LevelMaps, Likelihood, every_cell
from ordjax.core.rows import Rows


def bias_reducing(
    likelihood: Likelihood,
    params: Array,
    block: Callable[[Array], Rows],
    blocks: Array | int,
    level_maps: LevelMaps | None,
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
        rows = block(lax.div(index, jnp.array(count, index.dtype)))
        cell = codes[:, index % count, None]
        seen = rows.y < jnp.array(likelihood.levels, jnp.int32)[:, None]
        # A missing outcome stays missing, and its row is visited at that outcome's first level.
        visited = (seen | (cell == 0)).all(0)
        places = likelihood.places(jnp.broadcast_to(cell, rows.y.shape), level_maps)
        absent = jnp.stack([place.is_certain for place in places]) & seen
        y = jnp.where(seen, cell, rows.y)
        return Rows(rows.x, y, rows.weights * (visited & ~absent.any(0))), (y == rows.y).all(0)

    def expected(index: Array) -> Rows:
        rows, _ = at_cell(index)
        jet = row_jet(likelihood, params, rows.x, likelihood.places(rows.y, level_maps))
        return rows._replace(weights=rows.weights * jnp.exp(jet.value))

    fisher = derivatives(likelihood, params, expected, blocks * count, level_maps).information
    cov_factor = fisher.factor(free, jnp.zeros_like(params)).cov_factor() * free[:, None]
    groups, intercepts = fine_groups(likelihood)

    def adjusted(index: Array) -> Rows:
        rows, observed = at_cell(index)
        places = likelihood.places(rows.y, level_maps)
        jet = row_jet(likelihood, params, rows.x, places)
        # With F^-1 = R R', the trace is that of (JR)'(H + g g')(JR) P, in the slots' g and H.
        loadings = Jacobian.at(likelihood, intercepts + groups, rows.x, places).times(cov_factor.T)
        trace = sum(
            (1 + (a != b))
            * (second + jet.first[a] * jet.first[b])
            * (loadings[a] * loadings[b]).sum(0)
            for (a, b), second in jet.second.items()
        )
        return rows._replace(weights=rows.weights * (observed + jnp.exp(jet.value) * trace / 2))

    score = derivatives(likelihood, params, adjusted, blocks * count, level_maps).gradient
    return Derivatives(-(matmul(score, cov_factor) ** 2).sum(), score, fisher)
