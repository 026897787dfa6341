"""Levels that a data set lacks, when that is only known inside compiled code.

The cuts around them are merged for the fit, and then set apart so that no level is impossible.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ordjax.core.arrays import matmul
from ordjax.core.information import Information
from ordjax.core.likelihood import Likelihood
from ordjax.core.predictors import Predictor


class Merged(NamedTuple):
    level_maps: list[Array]
    free: Array
    """The parameters that the levels in the data identify."""

    @classmethod
    def of(cls, likelihood: Likelihood, counts: list[Array]) -> Merged:
        """From each outcome's weight per level."""
        present = [count != 0 for count in counts]
        live = [levels[1:] & (levels.cumsum()[:-1] > 0) for levels in present]
        free = []
        for predictor, outcomes in _with_outcomes(likelihood):
            cuts = live[outcomes[0]] if len(outcomes) == 1 else jnp.outer(live[0], live[1]).ravel()
            for term in predictor.terms:
                identified = cuts if term.variation == "each" else cuts.any(keepdims=True)
                if term.variation == "scored":
                    identified = _independent(lax.stop_gradient(term.scores), cuts)
                free.append(jnp.tile(identified, term.count))
        return cls(list(map(_level_map, present, live)), jnp.concatenate(free))

    def dense(self, information: Information) -> Array:
        """The whole matrix, whose band joins each free intercept to the next free one."""
        whole = information._replace(off_diagonal=0 * information.off_diagonal).dense()
        cuts = jnp.arange(len(information.diagonal))
        following = self.level_maps[0][1, cuts + 1] - 1
        entries = jnp.where(following < len(cuts), information.off_diagonal, 0)
        above = jnp.zeros_like(whole).at[cuts, following].set(entries, mode="drop")
        return whole + above + above.T

    def spread(self, likelihood: Likelihood, smooth: Array, vectors: Array) -> Array:
        """Vectors (parameters, count) whose entries at merged cuts lie between their neighbours'.

        They are spaced as the intercepts of `smooth` are.
        """
        intercepts = [margin.location.terms[0] for margin in likelihood.margins]
        cuts = [(t.coefficients(smooth)[0], t.coefficients(self.free)[0]) for t in intercepts]
        pieces = []
        for predictor, outcomes in _with_outcomes(likelihood):
            for term in predictor.terms:
                piece = vectors[term.params.start : term.params.stop]
                if term.variation == "each":
                    shape = [likelihood.levels[i] - 1 for i in outcomes]
                    piece = piece.reshape(term.count, *shape, -1)
                    for axis, i in enumerate(outcomes, 1):
                        piece = _between(*cuts[i], piece.swapaxes(axis, -1)).swapaxes(axis, -1)
                pieces.append(piece.reshape(len(term.params), -1))
        return jnp.concatenate(pieces)


def _with_outcomes(likelihood: Likelihood) -> list[tuple[Predictor, list[int]]]:
    """Each predictor, and the outcomes over whose cuts it runs."""
    pairs = [(p, [i]) for i, m in enumerate(likelihood.margins) for p in (m.location, m.scale)]
    return [(p, outcomes) for p, outcomes in [*pairs, (likelihood.association, [0, 1])] if p]


def _level_map(present: Array, live: Array) -> Array:
    """`level_map`, in JAX."""
    levels, present = len(present), jnp.pad(present, (0, 1))
    floor = jnp.where(jnp.pad(live, 1), np.arange(levels + 1), 0)
    edge = lax.cummin(jnp.where(present, floor, levels), reverse=True)
    ceiling = jnp.where(present, jnp.roll(edge, -1), levels)
    return jnp.stack([floor, ceiling, edge]).astype(jnp.int32)


def _independent(scores: Array, live: Array) -> Array:
    """The rows of `scores` that, at the live cuts, a constant and the later rows do not span."""
    rest = jnp.where(live, jnp.vstack([scores, jnp.ones_like(scores[0])]), 0)
    least, kept = 100 * jnp.finfo(rest.dtype).eps * jnp.linalg.norm(rest, axis=1), []
    for i in reversed(range(len(rest))):
        length = jnp.linalg.norm(rest[i])
        kept.append(length > least[i])
        unit = jnp.where(kept[-1], rest[i] / length, 0)
        rest -= matmul(rest, unit)[:, None] * unit
    return jnp.stack(kept[:0:-1])


def _between(at: Array, live: Array, values: Array) -> Array:
    """Interpolate values (..., cuts) from the live cuts. Past the last one they stay level."""
    count, cuts = len(live), np.arange(len(live))
    before = lax.cummax(jnp.where(live, cuts, -1))
    after = lax.cummin(jnp.where(live, cuts, count), reverse=True)
    before, after = jnp.where(before < 0, after, before), jnp.where(after == count, before, after)
    before, after = before.clip(0, count - 1), after.clip(0, count - 1)
    inside = before < after
    share = jnp.where(inside, at - at[before], 0) / jnp.where(inside, at[after] - at[before], 1)
    return values[..., before] + share * (values[..., after] - values[..., before])
