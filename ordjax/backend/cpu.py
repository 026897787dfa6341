"""The shapes of a kernel on a CPU: blocks that stay in the cache, in buffers for many sizes."""

from ordjax.backend.kernel import Devices
from ordjax.backend.padding import Padding
from ordjax.backend.plan import (
    ROWS_PER_LEVEL,
    SHARD_ROWS,
    ExecutionPlan,
    numbers_per_dataset,
    power_of_two,
    resident_length,
)
from ordjax.backend.searches import KernelConfig
from ordjax.core.derivatives import CPU_BLOCK
from ordjax.core.likelihood import Likelihood


def in_turn(padding: Padding, size: int, devices: Devices, small: bool) -> ExecutionPlan:
    padded = padding.likelihood
    capacity = min(max(50_000 // numbers_per_dataset(padded), 1), 160)
    whole = power_of_two(size) if ROWS_PER_LEVEL * padded.band > size > SHARD_ROWS else 0
    config, rows = KernelConfig(CPU_BLOCK, 1, small), max(_cheap_rows(padded), whole)
    return ExecutionPlan(config, capacity, rows, devices, padding)


def in_step(padding: Padding, size: int, devices: Devices) -> ExecutionPlan:
    config, padded = _own_blocks(size), padding.likelihood
    groups = min(max(250_000 // numbers_per_dataset(padded) // config.width, 1), 16)
    return ExecutionPlan(config, groups * config.width, _cheap_rows(padded), devices, padding)


def resident(
    padding: Padding, size: int, devices: Devices, together: bool, in_step: bool
) -> ExecutionPlan:
    """Replicates that are `together` share their matrix products."""
    config, rows = KernelConfig(CPU_BLOCK, 1), resident_length(size)
    if together:
        config = _short_blocks(size, (120 if size >= 200 else 64,), 2048)
    elif in_step:
        config = _own_blocks(size)
    numbers = config.width * (rows + numbers_per_dataset(padding.likelihood))
    capacity = config.width * power_of_two(1_000_000 / numbers)
    return ExecutionPlan(config, capacity, rows, devices, padding, longest=rows)


def _cheap_rows(likelihood: Likelihood) -> int:
    """Under 4 MB, a buffer is cheap to allocate for a fit that touches only its first rows."""
    return max(8192, 480_000 // max(likelihood.columns, 6))


def _short_blocks(size: int, longer: tuple[int, ...], rows_at_once: int) -> KernelConfig:
    """One block if that is short, and else the `longer` length that leaves the fewest idle rows."""
    block = next((step for step in (8, 12, 20, 32, 48, 64) if step >= size), None)
    block = block or min(longer, key=lambda step: -size % step)
    return KernelConfig(block, power_of_two(rows_at_once / block))


def _own_blocks(size: int) -> KernelConfig:
    """For data sets in step that share no matrix products."""
    config = _short_blocks(size, (168, 104), 1600)
    return config._replace(width=min(config.width, 64))
