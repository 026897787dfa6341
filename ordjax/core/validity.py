"""How far each row is from having a negative probability at some level or cell."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from ordjax.core.cells import dependence
from ordjax.core.likelihood import Likelihood, Margin
from ordjax.core.links import LINKS
from ordjax.core.predictors import matmul, namespace


def rounding(dtype: DTypeLike) -> float:
    """A slack counts as negative below minus this."""
    return 500 * float(jnp.finfo(dtype).eps)


def quadrants(links: tuple[str, ...], first: Array, second: Array, log_odds: Array) -> Array:
    """The probability that both outcomes are above their cuts, from the links' arguments."""
    (u, u_rest), (v, v_rest) = LINKS[links[0]].sides(first), LINKS[links[1]].sides(second)
    return u * v * dependence(u, u_rest, v, v_rest, log_odds)


def slack(
    likelihood: Likelihood,
    params: Any,
    x: Any,
    level_maps: tuple[Any, ...] | None = None,
    quadrants: Callable[..., Any] = quadrants,
) -> Any:
    """Per row: each margin's least gap between cuts, then the association's least cell.

    The result is (parts, rows), and infinite for a part that cannot be invalid. NumPy arrays come
    with a compiled form of `quadrants`.
    """
    xp, association = namespace(params, x), likelihood.association
    edges = (
        [b[2] for b in level_maps] if level_maps else [xp.arange(n + 1) for n in likelihood.levels]
    )
    safe = xp.full(x.shape[1], np.inf, x.dtype)
    parts = [
        _least_gap(margin, params, x, edge) if margin.can_cross else safe
        for margin, edge in zip(likelihood.margins, edges, strict=True)
    ]
    if association is not None:
        varies = association.varies
        parts.append(_least_cell(likelihood, params, x, edges, quadrants) if varies else safe)
    return xp.stack(parts)


def _cut(edge: Any, margin: Margin) -> Any:
    return (edge - 1).clip(0, margin.levels - 2)


def _least_gap(margin: Margin, params: Any, x: Any, edge: Any) -> Any:
    xp = namespace(params, x)
    upper, lower = _cut(edge[:-1], margin), _cut(edge[1:], margin)
    inner = (edge[:-1] > 0) & (edge[1:] < margin.levels) & (upper != lower)
    intercept, *terms = (term for term in margin.location.terms if term.variation != "uniform")

    def steps(table: Any) -> Any:
        return xp.where(inner[None], table[:, upper] - table[:, lower], 0)

    base = xp.where(inner, steps(intercept.table(params))[0], np.inf)
    if len(terms) == 1 and terms[0].variation == "scored":
        # One trend keeps the cuts in order on an interval, so no cuts-by-rows array is needed.
        rates = steps(xp.asarray(terms[0].scores, x.dtype))[0]
        trend = matmul(terms[0].coefficients(params).T, terms[0].covariates(x))[0]
        room = base / abs(rates)
        below, above = (xp.where(side, room, np.inf).min() for side in (rates < 0, rates > 0))
        return xp.minimum(below - trend, above + trend) * abs(rates).max()
    shifts = sum(matmul(steps(term.table(params)).T, term.covariates(x)) for term in terms)
    return (base[:, None] + shifts).min(0)


def _least_cell(
    likelihood: Likelihood, params: Any, x: Any, edges: list[Any], quadrants: Callable[..., Any]
) -> Any:
    xp, arguments, cuts = namespace(params, x), [], []
    for margin, edge in zip(likelihood.margins, edges, strict=True):
        cuts.append(_cut(edge, margin))
        value = xp.where(edge[:, None] == 0, np.inf, margin.at_every_cut(params, x)[cuts[-1]])
        arguments.append(xp.where(edge[:, None] == margin.levels, -np.inf, value))
    assert likelihood.association is not None
    pairs = cuts[0][:, None] * (likelihood.levels[1] - 1) + cuts[1][None]
    log_odds = likelihood.association.at_every_cut(params, x)[pairs]
    both = quadrants(
        likelihood.row_model.links, arguments[0][:, None], arguments[1][None], log_odds
    )
    real = (xp.diff(edges[0]) > 0)[:, None] & (xp.diff(edges[1]) > 0)[None]
    return xp.where(real[..., None], xp.diff(xp.diff(both, axis=0), axis=1), np.inf).min((0, 1))
