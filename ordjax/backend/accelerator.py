"""The shapes of a kernel on an accelerator: large enough to fill it, with few idle rows."""

import math
from typing import NamedTuple

from ordjax.backend.searches import KernelConfig
from ordjax.core.likelihood import Likelihood

FEEDING_THREADS = 4
"""So many calls are in progress, so that one's transfers overlap another's work."""
GROUPS = 16
"""Of a call. Each round's last group has idle lanes, which are then a small share of all."""
MOST_ROWS, MOST_LANES = 2**22, 2**16
"""Of a group. From these on, launching its kernels takes less time than running them."""


class Shapes(NamedTuple):
    """As in `ExecutionPlan`."""

    config: KernelConfig
    capacity: int
    rows: int
    memory: float


def rounded(length: float, digits: int = 5) -> int:
    """Rounded up to so many binary digits, so that similar jobs share a compilation."""
    length = max(math.ceil(length), 1)
    unit = 1 << max(length.bit_length() - digits, 0)
    return length + -length % unit


def shapes(
    likelihood: Likelihood,
    size: int,
    typical: int,
    count: int,
    devices: int,
    budget: float,
    resident: bool,
) -> Shapes:
    """For `count` data sets of up to `size` rows, and `typical` on average, in `budget` bytes."""
    cells = math.prod(levels + 1 for levels in likelihood.levels)
    # Bytes: of a row while it is evaluated, of a row while it waits, and of a search.
    evaluated = 8 * (3 * likelihood.size + 30 * len(likelihood.margins) ** 3 + cells)
    stored = 8 * (3 if resident else likelihood.columns + 2)
    search = 8 * 6 * likelihood.size * (likelihood.size + 4)

    if count == 1 and not resident:
        size = typical = -(-size // devices)
    count, groups = -(-count // devices), GROUPS
    blocks = math.ceil(size / min(MOST_ROWS, budget / evaluated))
    if size > 1.1 * typical:  # Data sets of like sizes form a group, and stop after their last row.
        blocks, groups = max(blocks, 8), 4 * GROUPS
    block = rounded(typical / blocks if size > 1.1 * typical else size / blocks)
    waiting = rounded(typical if size > 1.1 * typical else size) * stored + search
    lane = block * evaluated + groups * waiting
    most = max(int(min(MOST_LANES, MOST_ROWS / block, budget / lane)), 1)
    width = min(rounded(count / groups, 3), 1 << (most.bit_length() - 1))
    if width == 1:
        groups = max(min(groups, rounded(count, 3), int(budget / waiting)), 1)
    capacity = width * groups
    rows = max(capacity * ((waiting - search) // stored), -(-size // block) * block)
    rows = min(rows, max(int(budget / stored), block))
    memory = width * block * evaluated + rows * stored + capacity * search
    return Shapes(KernelConfig(block, width), capacity, rows, memory)
