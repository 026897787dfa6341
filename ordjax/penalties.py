"""Penalties, for data too sparse for plain maximum likelihood."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from ordjax.errors import ModelError, choose


@dataclass(frozen=True)
class Firth:
    """Mean bias reduction (Kosmidis 2014), which is Firth's estimator for two levels and the logit.

    Its slopes are finite under separation.
    """


@dataclass(frozen=True)
class Ridge:
    """Subtract `strength` / 2 times the sum of the covariates' squared coefficients, in their
    units.
    """

    strength: float

    def __post_init__(self) -> None:
        _check(self.strength)


@dataclass(frozen=True)
class Smooth:
    """Subtract `strength` / 2 times the sum of squared differences between neighbouring cuts.

    It acts on nominal terms and on a free association baseline. First differences shrink them
    `towards` "proportional" odds or a constant association, and second differences towards a
    "trend".
    """

    strength: float
    towards: str = "proportional"

    def __post_init__(self) -> None:
        _check(self.strength)
        choose("target", self.towards, ["proportional", "trend"])


Penalty = Firth | Ridge | Smooth


def _check(strength: float) -> None:
    if not (isinstance(strength, Real | np.floating) and 0 <= strength < math.inf):
        raise ModelError(
            f"A penalty's strength must be a finite number from zero up, not {strength!r}."
        )
