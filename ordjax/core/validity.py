"""Slack: how far each row is from having a negative probability at some level or cell."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from ordjax.core.arrays import AnyArray, ArrayT, matmul, namespace
from ordjax.core.cells import dependence
from ordjax.core.likelihood import LevelMaps, Likelihood, Margin
from ordjax.core.links import LINKS
from ordjax.core.rows import Rows


def rounding(dtype: DTypeLike) -> float:
    """A slack counts as negative below minus this."""
    return 500 * float(jnp.finfo(dtype).eps)


def quadrants(links: tuple[str, ...], first: Array, second: Array, log_odds: Array) -> Array:
    """The probability that both outcomes are above their cuts, from the links' arguments."""
    (u, u_rest), (v, v_rest) = LINKS[links[0]].sides(first), LINKS[links[1]].sides(second)
    return u * v * dependence(u, u_rest, v, v_rest, log_odds)


def slack(
    likelihood: Likelihood,
    params: AnyArray,
    x: ArrayT,
    level_maps: LevelMaps | None = None,
    quadrants: Callable[..., AnyArray] = quadrants,
) -> ArrayT:
    """Per row: each margin's least gap between cuts, then the association's least cell.

    The result is (parts, rows), and infinite for a part that cannot be invalid. NumPy arrays come
    with a compiled form of `quadrants`.
    """
    xp, association = namespace(params, x), likelihood.association
    edges = [maps[2] for maps in level_maps or ()] or [xp.arange(n + 1) for n in likelihood.levels]
    safe = xp.full(x.shape[1], np.inf, x.dtype)
    parts = [
        _least_gap(margin, params, x, edge) if margin.can_cross else safe
        for margin, edge in zip(likelihood.margins, edges, strict=True)
    ]
    if association is not None:
        varies = association.varies
        parts.append(_least_cell(likelihood, params, x, edges, quadrants) if varies else safe)
    return xp.stack(parts)


def least(likelihood: Likelihood, by_row: ArrayT, rows: Rows) -> ArrayT:
    """A data set's slack (parts): the least `slack` of the rows that are in use."""
    return namespace(by_row).where(rows.used(likelihood)[None], by_row, np.inf).min(1)


def _cut(edge: AnyArray, margin: Margin) -> AnyArray:
    """The cut of P(Y >= edge), or the nearest if that is certain or impossible."""
    return (edge - 1).clip(0, margin.levels - 2)


def _least_gap(margin: Margin, params: AnyArray, x: ArrayT, edge: AnyArray) -> ArrayT:
    """The least of location(upper cut) - location(lower cut) over the levels in the data."""
    xp = namespace(params, x)
    upper, lower = _cut(edge[:-1], margin), _cut(edge[1:], margin)
    inner = (edge[:-1] > 0) & (edge[1:] < margin.levels) & (upper != lower)
    intercept, *terms = (term for term in margin.location.terms if term.variation != "uniform")

    def steps(table: AnyArray) -> ArrayT:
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
    likelihood: Likelihood,
    params: AnyArray,
    x: ArrayT,
    edges: list[AnyArray],
    quadrants: Callable[..., AnyArray],
) -> ArrayT:
    """The least probability of a cell of the levels in the data."""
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
