"""The sizes that a scenario can have, and the search among them for one that reaches a power."""

import math
from collections.abc import Callable

import numpy as np

from ordjax.errors import ModelError
from ordjax.simulation.scenario import Scenario


def whole_size(scenario: Scenario, n: float) -> int:
    """The size from about n up at which the groups of any random effects are whole."""
    if (sizes := scenario.group_sizes()) is None:
        return math.ceil(n)
    if scenario.grouped is not None:
        return scenario.grouped.size_from(n)
    doubled = scenario.resized(2 * scenario.n).group_sizes()  # A function's groups may grow.
    step = int(sizes.max()) if doubled is not None and doubled.max() == sizes.max() else 1
    return max(math.ceil(n / step), 2) * step


def smallest_size(
    scenario: Scenario, needed: Callable[[int], float], tolerance: float, most: float
) -> float:
    """For a design whose information per row depends on its size.

    `needed(n)` is the size that would reach the power at the information per row of n rows, to
    about that relative `tolerance`. The search follows it, in growing strides until it has sizes
    on both sides of the answer, and by bisection wherever it would leave those.
    """
    short, enough, n, stride = 0, np.inf, scenario.n, 1
    while True:
        try:
            wanted = needed(n)
        except ModelError:  # Too small a design may lack an arm.
            if n >= scenario.n:
                raise
            wanted = scenario.n
        if abs(np.log(wanted / n)) < tolerance:
            return wanted
        short, enough = (n, enough) if wanted > n else (short, n)
        if short >= most:
            raise ModelError(
                f"No size up to {most:,.0f} reaches that power. The effect is tiny, or the power "
                "hardly grows with n, as when further rows join the same groups or only one arm."
            )
        guess = np.clip(n * np.exp(min(stride * np.log(wanted / n), 20)), n / 10, most)
        stride *= 2 if short == 0 or np.isinf(enough) else 1
        n = whole_size(scenario, guess if short < guess < enough else (short + enough) / 2)
        n = n if n < enough else whole_size(scenario, short + 1)
        if n >= enough or enough < short * (1 + tolerance):
            return enough
