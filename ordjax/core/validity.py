"""How far each row is from having a negative probability at some level or cell."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ordjax.core.cells import dependence
from ordjax.core.likelihood import Likelihood, Margin
from ordjax.core.links import LINKS
from ordjax.core.predictors import matmul


def rounding(dtype: DTypeLike) -> float:
    """A slack counts as negative below minus this."""
    return 500 * float(jnp.finfo(dtype).eps)


def slack(
    likelihood: Likelihood, params: Array, x: Array, bounds: tuple[Array, ...] | None = None
) -> Array:
    """Per row: each margin's least gap between cuts, then the association's least cell.

    The result is (parts, rows), and infinite for a part that cannot be invalid.
    """
    edges = (
        [jnp.arange(n + 1) for n in likelihood.levels] if bounds is None else [b[2] for b in bounds]
    )
    safe = jnp.full(x.shape[1], jnp.inf, x.dtype)
    parts = [
        _least_gap(margin, params, x, edge) if margin.can_cross else safe
        for margin, edge in zip(likelihood.margins, edges, strict=True)
    ]
    if likelihood.association is not None:
        parts.append(
            _least_cell(likelihood, params, x, edges) if likelihood.association.varies else safe
        )
    return jnp.stack(parts)


def _cut(edge: Array, margin: Margin) -> Array:
    return jnp.clip(edge - 1, 0, margin.levels - 2)


def _least_gap(margin: Margin, params: Array, x: Array, edge: Array) -> Array:
    upper, lower = _cut(edge[:-1], margin), _cut(edge[1:], margin)
    inner = (edge[:-1] > 0) & (edge[1:] < margin.levels) & (upper != lower)
    intercept, *terms = (term for term in margin.location.terms if term.variation != "uniform")

    def steps(table: Array) -> Array:
        return jnp.where(inner[None], table[:, upper] - table[:, lower], 0)

    base = jnp.where(inner, steps(intercept.table(params))[0], jnp.inf)
    if len(terms) == 1 and terms[0].variation == "scored":
        # One trend keeps the cuts in order on an interval, so no cuts-by-rows array is needed.
        rates = steps(jnp.asarray(terms[0].scores, x.dtype))[0]
        trend = matmul(terms[0].coefficients(params).T, terms[0].covariates(x))[0]
        room = base / abs(rates)
        below, above = (jnp.where(side, room, jnp.inf).min() for side in (rates < 0, rates > 0))
        return jnp.minimum(below - trend, above + trend) * abs(rates).max()
    shifts = sum(matmul(steps(term.table(params)).T, term.covariates(x)) for term in terms)
    return (base[:, None] + shifts).min(0)


def _least_cell(likelihood: Likelihood, params: Array, x: Array, edges: list[Array]) -> Array:
    sides, cuts = [], []
    for margin, edge in zip(likelihood.margins, edges, strict=True):
        cuts.append(_cut(edge, margin))
        value = margin.at_every_cut(params, x)[cuts[-1]]
        ends = [edge[:, None] == 0, edge[:, None] == margin.levels]
        sides.append(LINKS[margin.link].sides(jnp.select(ends, [jnp.inf, -jnp.inf], value)))
    (u, u_rest), (v, v_rest) = sides
    assert likelihood.association is not None
    pairs = cuts[0][:, None] * (likelihood.levels[1] - 1) + cuts[1][None]
    log_odds = likelihood.association.at_every_cut(params, x)[pairs]
    u, u_rest, v, v_rest = u[:, None], u_rest[:, None], v[None], v_rest[None]
    both = u * v * dependence(u, u_rest, v, v_rest, log_odds)
    real = (jnp.diff(edges[0]) > 0)[:, None] & (jnp.diff(edges[1]) > 0)[None]
    return jnp.where(real[..., None], jnp.diff(jnp.diff(both, axis=0), axis=1), jnp.inf).min((0, 1))
