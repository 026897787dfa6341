"""The kinds of term: how each varies over the cuts, and what it is called."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

Variation = Literal["uniform", "scored", "each"]


class Kind(NamedTuple):
    variation: Variation
    heading: str
    """Of its rows in a summary."""
    symbol: str = ""
    """In a margin's equation."""
    suffix: str = ""
    """Of its parameters' names, unless they are named after their cuts."""
    scores: Callable[[np.ndarray], np.ndarray] | None = None
    """From the cuts' numbers to its default scores, if it adds to the slope of a margin's column.

    `Cumulative` and `CumulativeFamily` name the columns of such a kind in a keyword of its name.
    """


KINDS = {
    "intercept": Kind("each", "Intercepts", "alpha_i"),
    "slope": Kind("uniform", "Slopes", "x'beta"),
    "trend": Kind(
        "scored",
        "Trends (change in slope per unit of score)",
        "t_i x'gamma",
        "[trend]",
        lambda cuts: cuts,
    ),
    "nominal": Kind("each", "Nominal terms", "x'delta_i"),
    "effect": Kind("uniform", "Random effects", "w'b"),
    "scale": Kind("uniform", "Log scale", suffix="[scale]"),
    "baseline": Kind("scored", "Baseline", suffix="[trend]"),
}


def default_scores(cuts: int = 0) -> dict[str, np.ndarray]:
    """For each kind that adds to a slope."""
    numbers = np.arange(cuts, dtype=float)
    return {role: kind.scores(numbers) for role, kind in KINDS.items() if kind.scores}
