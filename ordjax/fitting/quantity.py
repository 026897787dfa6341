"""Functions of the estimates, before and after the delta method."""

import enum
from typing import Any, NamedTuple

import numpy as np

Matrix = Any
"""A NumPy array, or a SciPy sparse one."""


class Quantity(NamedTuple):
    """Functions of the parameters, to first order. Sums and multiples of gradients are gradients.

    `gradient` is (..., parameters) for a `value` (...), in coordinates that only a fit knows. A
    sparse one is (count, parameters), and has at most one of many intercepts in a row.
    """

    value: np.ndarray
    gradient: Matrix

    def minus(self, other: Quantity) -> Quantity:
        return Quantity(self.value - other.value, self.gradient - other.gradient)


class Gap(enum.IntEnum):
    """Why a result, or only its standard error, is NaN."""

    NONE = 0
    LONE_CLUSTER = 1
    SEPARATED = 2
    NOT_ESTIMABLE = 3
    INVALID = 4
    NO_DERIVATIVE = 5


class Estimated(NamedTuple):
    """Arrays of one shape."""

    value: np.ndarray
    se: np.ndarray
    gap: np.ndarray

    def without(self, where: Any, gap: Gap) -> Estimated:
        """With NaN in some places, for a reason."""
        value, se = (np.where(where, np.nan, array) for array in (self.value, self.se))
        return Estimated(value, se, np.where(where, gap, self.gap))
