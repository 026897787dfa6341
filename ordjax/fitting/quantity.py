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
    AT_LIMIT = 1
    LONE_CLUSTER = 2
    SEPARATED = 3
    NOT_ESTIMABLE = 4
    INVALID = 5
    NO_DERIVATIVE = 6


def of_values(gaps: np.ndarray) -> np.ndarray:
    """Without the gaps that leave a value, and take only its standard error."""
    return gaps * (gaps > Gap.LONE_CLUSTER)


class Estimated(NamedTuple):
    """Arrays of one shape."""

    value: np.ndarray
    se: np.ndarray
    gap: np.ndarray

    def without(self, where: Any, gap: Gap) -> Estimated:
        """With NaN in some places, for a reason."""
        value, se = (np.where(where, np.nan, array) for array in (self.value, self.se))
        return Estimated(value, se, np.where(where, gap, self.gap))

    def without_error(self, where: Any, gap: Gap) -> Estimated:
        """The same for the standard errors alone."""
        return self.without(where, gap)._replace(value=self.value)
