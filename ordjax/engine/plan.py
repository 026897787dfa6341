"""The shapes in which work is handed to the compiled kernel."""

import math
from typing import Any, NamedTuple

from ordjax.core.derivatives import CPU_BLOCK
from ordjax.core.likelihood import Likelihood
from ordjax.engine import resources
from ordjax.engine.kernel import Style
from ordjax.engine.padding import Padding, pad, split

_SMALL_LANE, _SMALL_JOB = 8000, 150_000
"""Up to so many rows in a data set and in all, the wait is for compilation, not arithmetic."""
SHARD_ROWS = 4096
"""The fewest rows that are worth a thread or a device of their own."""
_FEW_PARAMETERS = 40
"""Up to here, lanes gain from advancing in step."""


class Plan(NamedTuple):
    """One call takes up to `lanes` data sets and `rows` rows per device.

    On a CPU these hardly depend on the data, so one compilation serves very different sizes.
    """

    style: Style
    lanes: int
    rows: int
    devices: tuple[Any, ...]
    padding: Padding

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    def splits(self, size: int) -> bool:
        """Should several workers share a lone data set? Each would return all the levels."""
        return size >= max(2 * SHARD_ROWS, 16 * self.padding.likelihood.band)

    def general(self, likelihood: Likelihood, size: int) -> "Plan":
        """A plan for the few lanes that this one has left over."""
        return plan_for(likelihood, size, 1)


def power_of_two(at_least: float) -> int:
    return 1 << math.ceil(math.log2(max(at_least, 1)))


def plan_for(
    likelihood: Likelihood, size: int, lanes: int, own: tuple[int, ...] | None = None
) -> Plan:
    """The plan for that many data sets of up to `size` rows each.

    If they all have that size and share y, `own` holds the rows of x that they do not share.
    """
    devices = resources.devices(size * lanes)
    few = likelihood.size <= _FEW_PARAMETERS and not likelihood.band
    in_step = few and size <= 320 and lanes >= 256
    small = size <= _SMALL_LANE and size * lanes <= _SMALL_JOB and not in_step
    if small or not few or lanes < 64 or size > 100_000 or likelihood.can_have_several_maxima:
        own = None
    padding = pad(likelihood, generously=small) if own is None else split(likelihood, own)
    padded = padding.likelihood
    dense = padded.size - padded.band
    per_lane = 3 * padded.size * (dense + 4)
    if devices[0].platform != "cpu":
        per_row = 8 * (4 * dense + 60 * len(padded.margins) ** 2)
        rows = power_of_two(4 * resources.memory() / per_row)
        block = min(power_of_two(max(size, 8)), rows)
        width = min(
            power_of_two(lanes / len(devices) / 4)
            if lanes > 1024
            else power_of_two(lanes / len(devices)),
            rows // block,
            power_of_two(resources.memory() / per_lane / 64),
        )
        return Plan(
            Style(block, width, own=own),
            width,
            max(width * block, min(power_of_two(size), 1 << 26)),
            devices,
            padding,
        )
    # Under 4 MB, a buffer is cheap to allocate for a fit that touches only its first rows.
    rows = max(8192, 480_000 // max(padded.columns, 6))
    if 16 * padded.band > size > 4096:
        rows = max(rows, power_of_two(size))
    if in_step or own is not None:
        # Lanes in step share the cost of each operation's dispatch, and perhaps their products.
        block = next(
            (step for step in (8, 12, 20, 32, 48) if step >= size),
            64 if own is None or size < 200 else 120,
        )
        width = power_of_two((400 if own is None else 2048) / block)
        groups = min(16, max(1, 250_000 // per_lane // width)) if size <= 320 else 2
        rows = (
            rows if own is None else groups * width * max(power_of_two(size), 2048 * (size > 320))
        )
        return Plan(Style(block, width, own=own), groups * width, rows, devices, padding)
    return Plan(
        Style(CPU_BLOCK, 1, small), min(max(50_000 // per_lane, 1), 160), rows, devices, padding
    )
