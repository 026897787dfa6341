"""The shapes in which work is handed to the compiled kernel."""

from typing import Any, NamedTuple

import numpy as np

from ordjax.core.derivatives import CPU_BLOCK
from ordjax.core.likelihood import Likelihood
from ordjax.engine import resources
from ordjax.engine.padding import Padding, pad

_SMALL_LANE, _SMALL_JOB = 8000, 100_000
"""Up to so many rows in a data set and in all, the wait is for compilation, not arithmetic."""


class Plan(NamedTuple):
    """One call takes up to `lanes` data sets and `rows` rows per device.

    On a CPU these depend on the model alone, so one compilation serves all sizes of data.
    """

    block: int
    """Rows evaluated at a time."""
    width: int
    """Lanes that advance in step."""
    lanes: int
    rows: int
    devices: tuple[Any, ...]
    padding: Padding
    small: bool
    firth: bool = False

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"


def power_of_two(at_least: float) -> int:
    return 1 << int(np.ceil(np.log2(max(at_least, 1))))


def plan_for(likelihood: Likelihood, size: int, lanes: int, devices: tuple[Any, ...] | None = None) -> Plan:
    """The plan for that many data sets of up to `size` rows each."""
    devices = devices or resources.devices(size * lanes)
    in_step = size <= 320 and lanes >= 256 and likelihood.size <= 36
    small = size <= _SMALL_LANE and size * lanes <= _SMALL_JOB and not in_step
    padding = pad(likelihood, generously=small)
    likelihood = padding.likelihood
    dense = likelihood.size - likelihood.band
    per_lane = 3 * likelihood.size * (dense + 4)
    share = -(-lanes // len(devices))
    if devices[0].platform != "cpu":
        per_row = 8 * (4 * dense + 60 * len(likelihood.margins) ** 2)
        rows = power_of_two(resources.memory() / per_row / 2)
        block = min(power_of_two(max(size, 8)), rows)
        most = min(rows // block, power_of_two(resources.memory() / per_lane / 32))
        width = min(power_of_two(share), most)
        return Plan(block, width, width, max(width * block, min(power_of_two(size), 1 << 26)), devices, padding, small)
    # Under 4 MB, a buffer is cheap to allocate for a fit that touches only its first rows.
    rows = max(8192, 480_000 // max(likelihood.columns, 6))
    if likelihood.band:
        rows = max(rows, power_of_two(likelihood.band / 2))
    if in_step:
        # Short data sets advance in step, to share the cost of each operation's dispatch.
        block = next((step for step in (8, 12, 20, 32, 48) if step >= size), 64)
        width = power_of_two(400 / block)
        return Plan(block, width, max(width, min(32 * width, power_of_two(250_000 / per_lane))), rows, devices, padding, small)
    return Plan(CPU_BLOCK, 1, int(np.clip(50_000 // per_lane, 1, 160)), rows, devices, padding, small)
