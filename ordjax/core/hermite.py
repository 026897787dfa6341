"""Gauss-Hermite rules, and how far they are refined."""

import numpy as np
import scipy

RULES = (7, 9, 13, 19, 27, 39, 57, 83, 121, 177, 259, 379, 555)
"""Nodes per effect."""
ERROR = 5e-4
"""The most that the groups' log-likelihoods may differ, in all, from the next rule's."""


def hermite(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes t and logs l, such that sum(exp(l) f(t)) is about the integral of f / sqrt(2 pi)."""
    t, weights = scipy.special.roots_hermitenorm(count)
    t, weights = t[weights > 1e-200], weights[weights > 1e-200]
    return t, np.log(weights / weights.sum()) + t * t / 2
