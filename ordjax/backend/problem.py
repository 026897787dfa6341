"""What a backend is asked to maximise, and what it answers.

Outside the kernel, every array leads with an axis of problems, which the shapes here leave out.
"""

from typing import Any, NamedTuple

from ordjax.core import validity
from ordjax.core.arrays import ArrayT
from ordjax.core.derivatives import Derivatives
from ordjax.core.newton import Criterion, NewtonResult


class Problem[ArrayT: Any](NamedTuple):
    """One maximisation."""

    start: ArrayT
    """(parameters): a point at which the likelihood is finite."""
    guess: ArrayT
    """(parameters): the point to try first."""
    criterion: Criterion
    level_maps: tuple[ArrayT, ...]
    """Each outcome's `level_map`, (3, levels + 1)."""


class SolveResult[ArrayT: Any](NamedTuple):
    endpoint: NewtonResult
    derivatives: Derivatives
    """At the last point tried, without the penalty."""
    slack: ArrayT
    """(parts): `validity.least` at the endpoint."""

    @property
    def invalid(self) -> ArrayT:
        """(parts): has some row a negative probability?"""
        return self.slack < -validity.rounding(float)
