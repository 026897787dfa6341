"""Which levels each data set has, and which parameters those levels identify."""

from typing import NamedTuple

import numpy as np

from ordjax.backend.batch import Batch
from ordjax.core.likelihood import Likelihood, level_map
from ordjax.core.predictors import Predictor


class ObservedLevels(NamedTuple):
    counts: list[np.ndarray]
    weight: np.ndarray
    level_maps: tuple[np.ndarray, ...]
    free: np.ndarray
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
    by_outcome = np.split(patterns, np.cumsum(likelihood.levels)[:-1], axis=1)
    usable = np.all([own.sum(1) > 1 for own in by_outcome], axis=0)
    free = (_identified(likelihood, by_outcome) & usable[:, None])[which]
    return ObservedLevels(
        counts,
        counts[0].sum(1) if len(counts) == 1 else batch.weight(likelihood.levels),
        tuple(level_map(own)[which] for own in by_outcome),
        free if fixed is None else free & ~fixed,
        usable[which],
    )


def _identified(likelihood: Likelihood, present: list[np.ndarray]) -> np.ndarray:
    """A cut survives if its own level is present, and so is a lower one."""
    live = [own[:, 1:] & (own.cumsum(1)[:, :-1] > 0) for own in present]
    parts = []
    for margin, cuts in zip(likelihood.margins, live, strict=True):
        parts += _on_cuts(margin.location, cuts)
        parts += [] if margin.scale is None else _on_cuts(margin.scale, cuts)
    if likelihood.association is not None:
        pairs = live[0][:, :, None] & live[1][:, None]
        parts += _on_cuts(likelihood.association, pairs.reshape(len(pairs), -1))
    return np.concatenate(parts, axis=1)


def _on_cuts(predictor: Predictor, live: np.ndarray) -> list[np.ndarray]:
    parts = []
    for term in predictor.terms:
        if term.variation == "scored":
            own = np.array([_independent(term.scores[:, cuts]) for cuts in live])
        else:
            own = live if term.variation == "each" else np.ones((len(live), 1), bool)
        parts.append(np.tile(own, term.count))
    return parts


def _independent(scores: np.ndarray) -> np.ndarray:
    """The rows that add to a constant and to the later rows, so the first is the reference."""
    kept = np.zeros(len(scores), bool)
    basis = np.full((1, scores.shape[1]), max(scores.shape[1], 1) ** -0.5)
    for i in reversed(range(len(scores))):
        rest = scores[i] - basis.T @ (basis @ scores[i])
        kept[i] = rest @ rest > 1e-20 * (scores[i] @ scores[i])
        if kept[i]:
            basis = np.vstack([basis, rest / np.linalg.norm(rest)])
    return kept
