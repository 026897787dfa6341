"""Random numbers as functions of a stream and a position, alike in NumPy and on any JAX device.

The generator is SplitMix64 (Steele, Lea and Flood 2014). JAX's own depends on global settings,
cannot run without a compilation, and on a CPU takes longer than the refits that it would feed.
Streams are unsigned 64-bit integers, so JAX needs `enable_x64`.
"""

import math
from typing import Any

import numpy as np

from ordjax.core import jets
from ordjax.core.arrays import AnyArray, namespace, resized, while_loop

_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_ONE = np.float64(1).view(np.uint64)
_LARGE_MEAN = 10
"""The least mean for which Hormann's constants hold."""


def root(seed: int) -> np.ndarray:
    """A seed's stream, of shape (1,)."""
    return np.random.SeedSequence(seed).generate_state(1, np.uint64)


def bits(streams: AnyArray, positions: AnyArray) -> Any:
    """The streams' random 64 bits at some positions. These also serve as new streams."""
    z = streams + jets.stored((positions.astype(np.uint64) + np.uint64(1)) * _GAMMA)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def leading_bits(streams: AnyArray, count: int) -> Any:
    """The first `bits` of each stream, on a new last axis."""
    return bits(streams[..., None], namespace(streams).arange(count))


def as_uniform(random_bits: AnyArray) -> Any:
    """Strictly between 0 and 1."""
    # As the digits of a number from 1 to 2, since a conversion of 64 bits is not vectorised.
    return ((random_bits >> np.uint64(12)) | _ONE).view(np.float64) - (1 - 2.0**-53)


def uniform(streams: AnyArray, count: int) -> Any:
    """The first numbers of each stream, on a new last axis."""
    return as_uniform(leading_bits(streams, count))


def categorical(uniform: AnyArray, edges: AnyArray) -> Any:
    """The category of each number (..., rows), from cumulative probabilities (edges, rows)."""
    return sum((uniform >= edge).astype(np.int32) for edge in edges)


def multinomial(streams: AnyArray, totals: AnyArray, masses: AnyArray) -> Any:
    """Counts (streams, rows, categories) with the rows' totals, in proportion to the masses.

    The masses are (rows, categories). Neighbouring categories are merged, and the merged counts
    split by binomial draws, so the depth is logarithmic.
    """
    xp, (rows, categories) = namespace(streams, masses), masses.shape
    if categories == 1:
        return xp.broadcast_to(totals[:, None], (len(streams), rows, 1))
    pairs, (own, coarser) = categories // 2, leading_bits(streams, 2).T
    even = resized(masses, categories + categories % 2)
    merged = even[:, ::2] + even[:, 1::2]
    counts = multinomial(coarser, totals, merged)
    share = (even[:, ::2] / xp.where(merged > 0, merged, 1))[:, :pairs]
    first = binomial(leading_bits(leading_bits(own, rows), pairs), counts[..., :pairs], share)
    split = xp.stack([first, counts[..., :pairs] - first], -1).reshape(len(streams), rows, -1)
    return xp.concatenate([split, counts[..., pairs:]], -1)


def binomial(streams: AnyArray, trials: AnyArray, chance: AnyArray) -> Any:
    """One count from each stream, in a time that does not grow with the trials."""
    xp, shape = namespace(streams, trials, chance), streams.shape
    streams, n, chance = (xp.broadcast_to(a, shape).ravel() for a in (streams, trials, chance))
    p = xp.minimum(chance, 1 - chance)
    large = n * p >= _LARGE_MEAN
    with np.errstate(all="ignore"):
        few = _by_inversion(streams, xp.where(large, 0, n), p)
        count = xp.where(large, _by_rejection(streams, n, p, large), few)
    return xp.where(chance > 0.5, n - count, count).reshape(shape)


def _by_inversion(streams: AnyArray, n: AnyArray, p: AnyArray) -> Any:
    """Take P(0), P(1), ... from a uniform number until none of it is left."""
    xp, odds = namespace(streams, n), p / (1 - p)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        k, left, probability, count = state
        for _ in range(4):  # Several in a trip, since a trip costs more than its arithmetic.
            left = xp.where(probability > 0, left - probability, 0)
            count, probability = count + (left > 0), probability * odds * ((n - k) / (k + 1))
            k = k + 1
        return k, left, probability, count

    start = xp.zeros(()), as_uniform(streams), xp.exp(n * xp.log1p(-p)), xp.zeros_like(p)
    return xp.minimum(while_loop(lambda state: (state[1] > 0).any(), step, start)[-1], n)


def _by_rejection(streams: AnyArray, n: AnyArray, p: AnyArray, wanted: AnyArray) -> Any:
    """Hormann's (1993) transformed rejection, BTRS, for p up to a half and a large mean."""
    xp = namespace(streams, n)
    spread, mode = xp.sqrt(n * p * (1 - p)), xp.floor((n + 1) * p)
    b = 1.15 + 2.53 * spread
    a, alpha = -0.0873 + 0.0248 * b + 0.01 * p, (2.83 + 5.1 / b) * spread
    log_odds = _log(p / (1 - p))

    def log_mass(k: AnyArray) -> Any:
        return (k - mode) * log_odds - _log_factorial(k) - _log_factorial(n - k)

    at_mode = log_mass(mode)

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        position, pending, count = state
        u, v = (as_uniform(bits(streams, position + i)) for i in range(2))
        margin = 0.5 - abs(u - 0.5)
        k = xp.floor((2 * a / margin + b) * (u - 0.5) + n * p + 0.5)
        height = _log(v * alpha / (a / margin**2 + b))
        accepted = pending & (k >= 0) & (k <= n) & (height <= log_mass(k) - at_mode)
        return position + 2, pending & ~accepted, xp.where(accepted, k, count)

    start = xp.zeros(1, int), wanted, xp.zeros_like(p)
    return while_loop(lambda state: state[1].any(), attempt, start)[-1]


def _log_factorial(k: AnyArray) -> Any:
    """Stirling's series at k + 5, good to 1e-8. On a CPU, XLA's own is ten times as slow."""
    z = k + 5
    inverse = 1 / z
    series = inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1260))
    shift = _log((k + 1) * (k + 2) * (k + 3) * (k + 4))
    return (z - 0.5) * _log(z) - z + math.log(2 * math.pi) / 2 + series - shift


def _log(x: AnyArray) -> Any:
    return np.log(x) if isinstance(x, np.ndarray) else jets.log(x)
