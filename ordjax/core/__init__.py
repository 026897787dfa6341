"""Ordinal models as pure functions of arrays, which compose with `jit`, `vmap` and `grad`."""

from ordjax.core.differentiable import Estimate, estimate, loglik, probabilities
from ordjax.core.families import CumulativeFamily, GlobalOddsFamily
from ordjax.core.integrated import marginal_loglik
from ordjax.core.newton import Status
lazy from ordjax.core.distributions import Ordinal, OrdinalPair

__all__ = [
    "CumulativeFamily",
    "Estimate",
    "GlobalOddsFamily",
    "Ordinal",
    "OrdinalPair",
    "Status",
    "estimate",
    "loglik",
    "marginal_loglik",
    "probabilities",
]


def __dir__() -> list[str]:
    return __all__
