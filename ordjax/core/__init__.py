"""Ordinal models as pure functions of arrays, which compose with `jit`, `vmap` and `grad`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ordjax.core.differentiable import Estimate, estimate, loglik, probabilities
from ordjax.core.families import CumulativeFamily, GlobalOddsFamily
from ordjax.core.integrated import marginal_loglik
from ordjax.core.newton import Status

if TYPE_CHECKING:
    from ordjax.core.distributions import Ordinal, OrdinalPair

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


def __getattr__(name: str) -> Any:
    """The distributions need Equinox, which a fit of a frame does not wait for."""
    if name in ("Ordinal", "OrdinalPair"):
        return getattr(import_module("ordjax.core.distributions"), name)
    raise AttributeError(f"module 'ordjax.core' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
