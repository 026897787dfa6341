"""The probability of one level of an outcome, or of one cell of two, from its predictors.

Differences of cumulative probabilities cancel in the tails. So each is taken from the side on
which those probabilities are smallest, and with their common order of magnitude factored out.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ordjax.core import jets
from ordjax.core.jets import Number, value_of
from ordjax.core.links import Link

CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))
"""Of a cell: each outcome's upper (0) or lower (1) cut."""


class Scaled(NamedTuple):
    """The number `mantissa * exp(exponent)`."""

    mantissa: Any
    """An array, or a jet if the predictors are jets."""
    exponent: Array

    def value(self) -> Array:
        return self.mantissa * jnp.exp(self.exponent)


class Interval(NamedTuple):
    """One level of one outcome: its probability is G(upper) - G(lower)."""

    link: Link
    upper: Any
    """The link's argument at the cut of P(Y >= level): an array or a jet, as is `lower`."""
    lower: Any
    lowest: Array
    """Where `upper` stands for +inf."""
    highest: Array
    """Where `lower` stands for -inf."""


def probability(levels: Sequence[Interval], association: Sequence[Number] = ()) -> Scaled:
    """The probability of a level, or of a cell with the log odds ratios at its CORNERS.

    Two binary outcomes have one log odds ratio, and independent ones have none. It is negative
    where the predictors are not valid.
    """
    if len(association) == 1:
        return _quadrant(levels[0], levels[1], association[0])
    if association:
        return _cell(levels[0], levels[1], association)
    return _level(*levels) if len(levels) == 1 else _independent_cell(*levels)


def log_probability(levels: Sequence[Interval], association: Sequence[Number] = ()) -> Any:
    """An array, or a jet if the predictors are jets."""
    mantissa, exponent = probability(levels, association)
    return jets.stage(lambda m: jets.log(m) + exponent, mantissa)


def _level(level: Interval) -> Scaled:
    """G(upper) - G(lower), or the same from 1 - G where that is the smaller side."""
    flip = level.lowest | (~level.highest & (value_of(level.upper) + value_of(level.lower) > 0))
    sign = jnp.where(flip, -1.0, 1.0).astype(value_of(level.upper).dtype)
    mantissas, exponent = _oriented(level, flip, (sign, -sign))
    return Scaled(jets.total(mantissas), exponent)


def _oriented(
    level: Interval, flip: Array, signs: tuple[Array, Array] | None = None
) -> tuple[list[Number], Array]:
    """P(above), or P(below) where flipped, at both cuts: two mantissas and their exponent."""
    cuts, link = (value_of(level.upper), value_of(level.lower)), level.link
    larger = jnp.where(flip, cuts[1], cuts[0])
    # Both must lie in the tail, which for crossed cuts does not follow from the larger one.
    positive = level.lowest | (cuts[0] >= 0), ~level.highest & (cuts[1] >= 0)
    small_side = (positive[0] == flip) & (positive[1] == flip)
    rough_log = link.tail(larger).rough_log
    exponent = jnp.where(
        small_side & (rough_log < math.log(jnp.finfo(rough_log.dtype).eps)), rough_log, 0
    )

    def mantissa_near(
        cut: Array, infinite: Array, is_upper: bool, sign: Array
    ) -> Callable[[Array], Array]:
        """All choices are made here among constants, which keeps them out of the derivatives."""
        rough_log = lax.stop_gradient(link.tail(cut).rough_log)
        in_tail = jnp.where(infinite, is_upper, cut >= 0) == flip
        # Only crossed cuts can be so far above the unit; their negative difference stays finite.
        unit = jnp.where(
            infinite, 0, jnp.where(rough_log - exponent > 30, rough_log - 30, exponent)
        )
        factor = jnp.where(infinite, 0, jnp.where(in_tail, sign, -sign))
        if isinstance(level.upper, jets.Jet):
            unit, factor = jets.pin((unit, factor))
        return lambda cut: jnp.where(in_tail, 0, sign) + factor * link.tail(cut, unit).value

    infinite, signs = (level.lowest, level.highest), signs or (jnp.ones_like(larger),) * 2
    each = zip((level.upper, level.lower), infinite, (True, False), signs, strict=True)
    mantissas = [
        jets.stage(mantissa_near(value_of(cut), end, is_upper, sign), cut)
        for cut, end, is_upper, sign in each
    ]
    return mantissas, exponent


def _is_upper(like: Array) -> Array:
    """Tells a level's two cuts apart, on a first axis."""
    return (jnp.arange(2) == 0).reshape(2, *[1] * like.ndim)


class _Sides(NamedTuple):
    """P(above) and P(below) at a level's upper and lower cut, as constants."""

    above: Array
    below: Array


def _sides(level: Interval) -> _Sides:
    cuts = jets.stack([level.upper, level.lower])
    infinite = jets.stack([level.lowest, level.highest])
    cuts = jnp.where(infinite, jnp.where(_is_upper(level.lowest), jnp.inf, -jnp.inf), cuts)
    return jets.pin(_Sides(*level.link.sides(lax.stop_gradient(cuts))))


def _cell(first: Interval, second: Interval, association: Sequence[Number]) -> Scaled:
    """The alternating sum over the corners of the probabilities of their quadrants."""
    sides = _sides(first), _sides(second)
    log_odds = lax.stop_gradient(jets.stack(association))
    flips = _least_probable_quadrant(*sides, log_odds)
    (us, u_exponent), (vs, v_exponent) = map(_oriented, (first, second), flips)
    u_rest, v_rest = _at_corners(
        *(
            jnp.where(jnp.broadcast_to(f, side.above.shape), *side)
            for f, side in zip(flips, sides, strict=True)
        )
    )
    # Reversing one outcome inverts the odds ratio, and swaps which corners are subtracted.
    reversal = jnp.where(flips[0] == flips[1], 1.0, -1.0).astype(log_odds.dtype)
    # Two crossed pairs of cuts would otherwise pass for a cell with a positive probability.
    valid = jnp.where(_is_crossed(first) & _is_crossed(second), -reversal, reversal)
    signs = jets.stack([(-1) ** (i + j) * valid for i, j in CORNERS])
    u_rest, v_rest, reversal, signs, u_unit, v_unit = jets.pin(
        (u_rest, v_rest, reversal, signs, jnp.exp(u_exponent), jnp.exp(v_exponent))
    )

    def corner(u: Array, v: Array, log_odds: Array) -> Array:
        probabilities = u * u_unit[None], u_rest, v * v_unit[None], v_rest
        return signs * u * v * dependence(*probabilities, reversal[None] * log_odds)

    calls = [(us[i], vs[j], psi) for (i, j), psi in zip(CORNERS, association, strict=True)]
    return Scaled(jets.total(jets.stage_each(corner, calls)), u_exponent + v_exponent)


def _quadrant(first: Interval, second: Interval, log_odds: Number) -> Scaled:
    """A cell of two binary outcomes, which has one corner that counts."""
    (u, u_exponent), (v, v_exponent) = _level(first), _level(second)
    rests = [side.below[0] + side.above[1] for side in map(_sides, (first, second))]
    reversal = jnp.where(first.lowest == second.lowest, 1.0, -1.0).astype(u_exponent.dtype)
    u_rest, v_rest, reversal, u_unit, v_unit = jets.pin(
        (*rests, reversal, jnp.exp(u_exponent), jnp.exp(v_exponent))
    )

    def corner(u: Array, v: Array, log_odds: Array) -> Array:
        return u * v * dependence(u * u_unit, u_rest, v * v_unit, v_rest, reversal * log_odds)

    return Scaled(jets.stage(corner, u, v, log_odds), u_exponent + v_exponent)


def _independent_cell(first: Interval, second: Interval) -> Scaled:
    (u, u_exponent), (v, v_exponent) = _level(first), _level(second)
    both_crossed = _is_crossed(first) & _is_crossed(second)
    sign = jnp.where(both_crossed, -1.0, 1.0).astype(u_exponent.dtype)
    return Scaled(jets.stage(lambda u, v: sign * u * v, u, v), u_exponent + v_exponent)


def _is_crossed(level: Interval) -> Array:
    return (value_of(level.upper) < value_of(level.lower)) & ~level.lowest & ~level.highest


def dependence(u: Array, u_rest: Array, v: Array, v_rest: Array, log_odds: Array) -> Array:
    """Plackett's P(both) / (u v) for events of probabilities u and v, with their complements.

    This is the root of a quadratic, in a form that is smooth at independence and whose
    discriminant is a sum of positive terms.
    """
    limit = math.log(jnp.finfo(log_odds.dtype).max) / 2
    half = jnp.where(abs(log_odds) > limit, jnp.sign(log_odds) * limit, log_odds) / 2
    root_odds, inverse = jnp.exp(half), jnp.exp(-half)
    apart = root_odds * _refined(u - v, u * v_rest - u_rest * v)
    opposed = inverse * _refined(-u - v, u_rest * v_rest - u * v)
    variances = u * _refined(-u, u_rest) + v * _refined(-v, v_rest)
    linear = opposed + root_odds * (u + v)
    root = jets.sqrt(apart * apart + opposed * opposed + 2 * variances)
    positive = linear >= 0
    denominator = jnp.where(positive, linear + root, 2 * (inverse - root_odds) * u * v)
    return jnp.where(positive, 2 * root_odds, root - linear) * jets.reciprocal(denominator)


@jax.custom_jvp
def _refined(varying: Array, value: Array) -> Array:
    """`value`, which avoids a cancellation, with the simpler derivatives of `varying`."""
    return value


_refined.defjvp(lambda primals, tangents: (_refined(*primals), tangents[0]))


def _at_corners(first: Array, second: Array) -> tuple[Array, Array]:
    return jets.stack([first[i] for i, _ in CORNERS]), jets.stack([second[j] for _, j in CORNERS])


def _least_probable_quadrant(first: _Sides, second: _Sides, log_odds: Array) -> tuple[Array, ...]:
    """Per outcome: does the smallest of the four quadrants that hold the cell open downward?"""
    u, v = _at_corners(*(jets.stack([s.above[0], s.below[1]]) for s in (first, second)))
    u_rest, v_rest = _at_corners(*(jets.stack([s.below[0], s.above[1]]) for s in (first, second)))
    oriented = jets.stack([(-1) ** (i + j) * log_odds[k] for k, (i, j) in enumerate(CORNERS)])
    u, v, u_rest, v_rest, oriented = jets.pin((u, v, u_rest, v_rest, oriented))
    # Where the products underflow, each outcome's smaller side decides.
    tie_break = (u + v) * (jnp.finfo(u.dtype).tiny / jnp.finfo(u.dtype).eps)
    size = jets.pin(u * v * dependence(u, u_rest, v, v_rest, oriented) + tie_break)
    flip_first = jnp.minimum(size[2], size[3]) < jnp.minimum(size[0], size[1])
    flip_second = jnp.where(flip_first, size[3] < size[2], size[1] < size[0])
    return jets.pin((flip_first, flip_second))
