"""Which levels each data set has, and which parameters those levels identify."""

from typing import NamedTuple

import numpy as np

from ordjax.backend.batch import Batch
from ordjax.core.likelihood import Likelihood, level_map
from ordjax.core.predictors import Predictor


class ObservedLevels(NamedTuple):
    """Arrays lead with a data set axis."""

    counts: list[np.ndarray]
    """Per outcome, the weight at each level."""
    weight: np.ndarray
    """The total weight of the rows that have an outcome."""
    level_maps: tuple[np.ndarray, ...]
    free: np.ndarray
    """Per parameter: is it identified, and not fixed?"""
    usable: np.ndarray
    """Does every outcome have two levels or more?"""


def observed_levels(
    likelihood: Likelihood, batch: Batch, fixed: np.ndarray | None
) -> ObservedLevels:
    counts = batch.counts(likelihood.levels)
    present = np.concatenate(counts, axis=1) > 0
    patterns, which = present[:1], np.zeros(len(batch), int)
    if (present != patterns).any():
        keys = np.packbits(present, axis=1)
        _, first, which = np.unique(keys.view(f"V{keys.shape[1]}")[:, 0], True, True)
        patterns = present[first]
    by_outcome = likelihood.by_outcome(patterns)
    usable = np.all([levels.sum(1) > 1 for levels in by_outcome], axis=0)
    free = (_identified(likelihood, by_outcome) & usable[:, None])[which]
    return ObservedLevels(
        counts,
        counts[0].sum(1) if len(counts) == 1 else batch.weight(likelihood.levels),
        tuple(level_map(levels)[which] for levels in by_outcome),
        free if fixed is None else free & ~fixed,
        usable[which],
    )


def every_level(likelihood: Likelihood, fixed: np.ndarray) -> ObservedLevels:
    """Of one data set with a weight of one at every level."""
    present = [np.ones((1, levels), bool) for levels in likelihood.levels]
    counts, free = [each.astype(float) for each in present], _identified(likelihood, present)
    return ObservedLevels(counts, counts[0].sum(1), (), free & ~fixed, np.ones(1, bool))


def _identified(likelihood: Likelihood, present: list[np.ndarray]) -> np.ndarray:
    """Per pattern and parameter. Cut k is identified if level k and a lower one are present."""
    live = [levels[:, 1:] & (levels.cumsum(1)[:, :-1] > 0) for levels in present]
    parts = []
    for margin, cuts in zip(likelihood.margins, live, strict=True):
        parts += _on_cuts(margin.location, cuts)
        parts += [] if margin.scale is None else _on_cuts(margin.scale, cuts)
    if likelihood.association is not None:
        pairs = live[0][:, :, None] & live[1][:, None]
        parts += _on_cuts(likelihood.association, pairs.reshape(len(pairs), -1))
    return np.concatenate(parts, axis=1)


def _on_cuts(predictor: Predictor, live: np.ndarray) -> list[np.ndarray]:
    """Per term, the parameters that the live cuts (patterns, cuts) identify."""
    parts = []
    for term in predictor.terms:
        if term.variation == "scored":
            identified = np.array([_independent(term.scores[:, cuts]) for cuts in live])
        else:
            identified = live if term.variation == "each" else np.ones((len(live), 1), bool)
        parts.append(np.tile(identified, term.count))
    return parts


def _independent(scores: np.ndarray) -> np.ndarray:
    """The rows of `scores` that are linearly independent of a constant and of the later rows."""
    kept = np.zeros(len(scores), bool)
    basis = np.full((1, scores.shape[1]), max(scores.shape[1], 1) ** -0.5)
    for i in reversed(range(len(scores))):
        rest = scores[i] - basis.T @ (basis @ scores[i])
        kept[i] = rest @ rest > 1e-20 * (scores[i] @ scores[i])
        if kept[i]:
            basis = np.vstack([basis, rest / np.linalg.norm(rest)])
    return kept
