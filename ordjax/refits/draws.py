"""Random numbers that depend on a replicate's number and the seed, and on nothing else."""

from collections.abc import Callable
from functools import partial
from numbers import Integral

import numpy as np

from ordjax.backend.rowwise import map_rows
from ordjax.core.likelihood import Margin
from ordjax.core.links import LINKS
from ordjax.errors import DataError, ModelError
from ordjax.fitting.fitted import Fitted
from ordjax.inference.prediction import cell_probabilities

MOST_ROWS = 20_000_000
"""Of a data set whose frequency weights have to be written out as rows."""


def as_range(replicates: int | range) -> range:
    lanes = range(replicates) if isinstance(replicates, Integral) else replicates
    if not isinstance(lanes, range) or lanes.step != 1 or lanes.start < 0 or not lanes:
        raise ModelError(
            "replicates must be a positive count, or a range such as range(1000, 2000), not "
            f"{replicates!r}."
        )
    return lanes


def as_seed(seed: int | None) -> int:
    if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
        raise ModelError(f"seed must be a whole number from zero up, or None, not {seed!r}.")
    return int(np.random.default_rng().integers(2**63) if seed is None else seed)


def drawn(
    seed: int, lanes: range, size: int, draw: Callable[[np.random.Generator, int], np.ndarray]
) -> np.ndarray:
    """`draw(generator, count)` for some replicates, of about `size` numbers each.

    Replicates share a stream in fixed groups, since starting one costs more than a short draw.
    """
    group = max(1, 8192 // size)
    streams = range(lanes.start // group, -(-lanes.stop // group))
    values = [draw(np.random.default_rng([seed, stream]), group) for stream in streams]
    return np.concatenate(values)[lanes.start % group :][: len(lanes)]


def uniform(seed: int, lanes: range, size: int) -> np.ndarray:
    """Uniform numbers (lanes, size)."""
    return drawn(seed, lanes, size, lambda rng, count: rng.random((count, size)))


def tables(seed: int, lanes: range, totals: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """Multinomial counts (lanes, rows * cells) with the rows' totals."""
    shares = chances / chances.sum(1, keepdims=True)

    def draw(rng: np.random.Generator, count: int) -> np.ndarray:
        found = rng.multinomial(totals, shares, (count, len(totals)))
        return found.reshape(count, -1).astype(float)

    return drawn(seed, lanes, chances.size, draw)


def counts(fit: Fitted, purpose: str) -> np.ndarray:
    """The number of observations in each row."""
    weights = np.ones(fit.design.size) if fit.sampling.weighted else fit.design.frequencies()
    if (weights % 1).any():
        raise DataError(
            f"{purpose} needs whole frequency weights. If they come from a survey, fit with "
            "sampling_weights=."
        )
    return weights.astype(np.int64)


def written_out(repeats: np.ndarray) -> np.ndarray:
    """The row of each observation."""
    if repeats.sum() > MOST_ROWS:
        raise DataError(
            f"This needs a row for each of {repeats.sum():,} observations, and the limit is "
            f"{MOST_ROWS:,}."
        )
    return np.repeat(np.arange(len(repeats)), repeats)


def outcome_sampler(fit: Fitted, x: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From uniform numbers (lanes, rows) to codes (outcomes, lanes * rows), at standard x."""
    likelihood = fit.likelihood

    def by_bisection(uniform: np.ndarray) -> np.ndarray:
        latent = LINKS[likelihood.margins[0].link].quantile(1 - uniform.ravel(), np)
        bisect = partial(_bisect, likelihood.margins[0], fit.standard.params)
        return map_rows(bisect, np.tile(x, len(uniform)), latent, per_row=len(x) + 8)[None]

    if likelihood.band:
        return by_bisection
    below = valid_probabilities(fit, x).T.cumsum(0)[:-1]

    def by_comparison(uniform: np.ndarray) -> np.ndarray:
        cell = sum((uniform >= edge for edge in below), np.zeros(uniform.shape, np.int32)).ravel()
        if len(likelihood.levels) == 1:
            return cell[None]
        return np.stack(np.divmod(cell, np.int32(likelihood.levels[1])))

    return by_comparison


def valid_probabilities(fit: Fitted, x: np.ndarray) -> np.ndarray:
    chances = cell_probabilities(fit, x)
    if np.isnan(chances).any():
        raise ModelError(
            "Outcomes cannot be drawn, because the model gives some rows a negative probability."
        )
    return chances


def _bisect(margin: Margin, params: np.ndarray, x: np.ndarray, latent: np.ndarray) -> np.ndarray:
    """How many cuts lie above each row's latent value."""
    count = np.zeros(len(latent), np.int32)
    for bit in reversed(range(margin.levels.bit_length())):
        more = np.minimum(count + (1 << bit), margin.levels - 1)
        count = np.where(margin.at_cut(params, x, more - 1) > latent, more, count)
    return count
