"""Ordinal models as pure functions of arrays, which compose with `jit`, `vmap` and `grad`."""

from ordjax.core.differentiable import Estimate, estimate, loglik, probabilities
from ordjax.core.distributions import Ordinal, OrdinalPair
from ordjax.core.families import CumulativeFamily, GlobalOddsFamily
from ordjax.core.newton import Status

__all__ = [
    "CumulativeFamily",
    "Estimate",
    "GlobalOddsFamily",
    "Ordinal",
    "OrdinalPair",
    "Status",
    "estimate",
    "loglik",
    "probabilities",
]
