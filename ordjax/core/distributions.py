"""Distributions of ordinal outcomes, from predictors that the caller computes."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ordjax.core import cells
from ordjax.core.likelihood import Place, every_cell, place_of
from ordjax.core.links import LINKS
from ordjax.core.precision import widened
from ordjax.errors import ModelError, choose


class Ordinal(eqx.Module):
    """One outcome with P(Y >= i + 1) = G(cuts[..., i] + shift), for codes 0 to K - 1.

    `cuts` must fall along its last axis, of length K - 1; its other axes broadcast with `shift`.
    """

    cuts: Array = eqx.field(converter=jnp.asarray)
    shift: Array = eqx.field(default=0.0, converter=jnp.asarray)
    link: str = eqx.field(static=True, default="logit")

    def __check_init__(self) -> None:
        choose("link", self.link, LINKS)
        if self.cuts.ndim == 0:
            raise ModelError("cuts needs a last axis, with a value for each cut.")

    @property
    def levels(self) -> int:
        return self.cuts.shape[-1] + 1

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one draw."""
        return jnp.broadcast_shapes(self.cuts.shape[:-1], self.shift.shape)

    @jax.jit
    def log_prob(self, y: ArrayLike) -> Array:
        """Zero where y is -1, which masks a row whatever its predictors are; NaN for other
        non-codes.
        """
        level, _, known = self._interval(jnp.asarray(y), self.shape)
        return jnp.where(known, cells.log_probability([level]), jnp.nan)

    @jax.jit
    def probs(self) -> Array:
        """The probabilities (..., K)."""
        at = lambda y: cells.probability([self._interval(y, self.shape)[0]]).value()  # noqa: E731
        return jax.vmap(at, out_axes=-1)(jnp.arange(self.levels))

    @jax.jit
    def cdf(self, y: ArrayLike) -> Array:
        """P(Y <= y), for any number y."""
        y = jnp.broadcast_to(widened(y), jnp.broadcast_shapes(jnp.shape(y), self.shape))
        cut = _pick(widened(self.cuts), y.clip(0, self.levels - 2).astype(jnp.int32))
        below = LINKS[self.link].sides(1.0 * cut + widened(self.shift))[1]
        return jnp.select([y < 0, y >= self.levels - 1, y >= 0], [0, 1, below], jnp.nan)

    @jax.jit
    def mean(self) -> Array:
        """Of the codes."""
        return self._above().sum(-1)

    @jax.jit
    def median(self) -> Array:
        """The lowest code whose `cdf` is at least a half."""
        return (self._above() > 0.5).sum(-1)

    @jax.jit
    def entropy(self) -> Array:
        """In nats."""
        probs = self.probs()
        return -(probs * jnp.log(jnp.where(probs == 0, 1, probs))).sum(-1)

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        """Codes of shape `shape + self.shape`."""
        above = self._above()
        return (jax.random.uniform(key, (*shape, *self.shape, 1), above.dtype) < above).sum(-1)

    def _above(self) -> Array:
        """The probability (..., K - 1) of being above each cut."""
        return LINKS[self.link].sides(widened(self.cuts) + widened(self.shift)[..., None])[0]

    def _interval(self, y: Array, shape: tuple[int, ...]) -> tuple[cells.Interval, Place, Array]:
        """The predictors at the cuts around y, those cuts, and whether y is a code or -1."""
        cuts, shift = widened(self.cuts), widened(self.shift)
        y = jnp.broadcast_to(widened(y), jnp.broadcast_shapes(y.shape, shape))
        codes = y.astype(jnp.int32)
        known = (codes == y) & (codes >= -1) & (codes < self.levels)
        place = place_of(jnp.where(known & (codes >= 0), codes, self.levels), self.levels)
        dtype = jnp.result_type(cuts, shift, 0.0)
        ends = (
            jnp.where(codes < 0, 0, _pick(cuts, cut) + shift).astype(dtype) for cut in place[:2]
        )
        return (
            cells.Interval(LINKS[self.link], next(ends), next(ends), place.lowest, place.highest),
            place,
            known,
        )


class OrdinalPair(eqx.Module):
    """Two outcomes with given margins and log global odds ratios.

    `log_odds` is one value for all pairs of cuts, which is always valid. With `per_cut`, its last
    two axes are the outcomes' cuts, and some values make a cell's probability negative.
    """

    first: Ordinal
    second: Ordinal
    log_odds: Array = eqx.field(converter=jnp.asarray)
    per_cut: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        cuts = self.first.levels - 1, self.second.levels - 1
        if self.per_cut and self.log_odds.shape[-2:] != cuts:
            raise ModelError(
                f"The last two axes of log_odds must be {cuts}, not {self.log_odds.shape[-2:]}."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one draw, which has a further axis for the two outcomes."""
        association = self.log_odds.shape[:-2] if self.per_cut else self.log_odds.shape
        return jnp.broadcast_shapes(self.first.shape, self.second.shape, association)

    @jax.jit
    def log_prob(self, y: ArrayLike) -> Array:
        """For codes (..., 2). An outcome that is -1 is summed out."""
        levels, association, known = self._cell(jnp.asarray(y))
        return jnp.where(known, cells.log_probability(levels, association), jnp.nan)

    @jax.jit
    def probs(self) -> Array:
        """The probabilities (..., K1, K2)."""
        levels = self.first.levels, self.second.levels
        flat = jax.vmap(lambda y: cells.probability(*self._cell(y)[:2]).value(), 1, -1)(
            every_cell(levels)
        )
        return flat.reshape(*self.shape, *levels)

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        """Codes of shape `shape + self.shape + (2,)`."""
        below = self.probs().reshape(*self.shape, -1).cumsum(-1)[..., :-1]
        cell = (jax.random.uniform(key, (*shape, *self.shape, 1), below.dtype) >= below).sum(-1)
        return jnp.stack(jnp.divmod(cell, self.second.levels), -1)

    def _cell(self, y: Array) -> tuple[list[cells.Interval], list[Array], Array]:
        """Each outcome's interval, the four corners' log odds ratios, and whether y is known."""
        if y.shape[-1:] != (2,):
            raise ModelError(f"y needs a last axis for the two outcomes, but has shape {y.shape}.")
        (a, rows, a_known), (b, columns, b_known) = (
            m._interval(y[..., i], self.shape) for i, m in enumerate((self.first, self.second))
        )
        log_odds = widened(self.log_odds)
        corners = [log_odds] * 4
        if self.per_cut:
            flat = log_odds.reshape(*log_odds.shape[:-2], -1)
            corners = [
                _pick(flat, rows[i] * (self.second.levels - 1) + columns[j])
                for i, j in cells.CORNERS
            ]
        dtype = jnp.result_type(a.upper, b.upper, log_odds)
        levels = [
            level._replace(upper=level.upper.astype(dtype), lower=level.lower.astype(dtype))
            for level in (a, b)
        ]
        both = jnp.broadcast_to((y >= 0).all(-1), rows.upper.shape)
        return (
            levels,
            [jnp.where(both, corner, 0).astype(dtype) for corner in corners],
            a_known & b_known,
        )


def _pick(table: Array, index: Array) -> Array:
    """Each element's own entry along the table's last axis."""
    if table.ndim == 1:
        return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    table = table.reshape((1,) * (index.ndim + 1 - table.ndim) + table.shape)
    return jnp.take_along_axis(table, index[..., None], -1, mode="promise_in_bounds")[..., 0]
