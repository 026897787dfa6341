"""What a backend is asked to maximise, and what it answers. Arrays lead with a data set axis."""

from typing import Any, NamedTuple

from ordjax.core import validity
from ordjax.core.derivatives import Derivatives
from ordjax.core.newton import Criterion, NewtonResult


class Problem(NamedTuple):
    """One maximisation."""

    start: Any
    """Parameters at which the likelihood is finite."""
    guess: Any
    """Parameters to try first."""
    criterion: Criterion
    level_maps: tuple[Any, ...]
    """Each outcome's `level_map`."""


class SolveResult(NamedTuple):
    endpoint: NewtonResult
    derivatives: Derivatives
    """At the last point tried, without the penalty."""
    slack: Any
    """The least `validity.slack` of each part."""

    @property
    def invalid(self) -> Any:
        """Per part: has some row a negative probability?"""
        return self.slack < -validity.rounding(float)
