"""The shapes in which work is handed to the compiled kernel."""

import math
from typing import Any, NamedTuple

import numpy as np

from ordjax.backend import resources
from ordjax.backend.kernel import KernelConfig
from ordjax.backend.padding import Padding, pad, split
from ordjax.core.derivatives import CPU_BLOCK
from ordjax.core.likelihood import Likelihood

_SMALL_LANE, _SMALL_JOB, _SMALL_REFITS = 15_000, 150_000, 600_000
"""Up to so many rows the wait is for compilation, not arithmetic: in a data set, in all, and in
all refits of the same rows, whose own kernel takes longest to compile.
"""
_PASSING_JOB, _TILED_NUMBERS = 1_000_000, 40_000_000
"""The most rows of a one_off model in `NumpyBackend`, and the most numbers in any design there."""
SHARD_ROWS = 8000
"""The fewest rows that are worth a thread or a device of their own."""
_FEW_PARAMETERS, _SHORT_LANE = 40, 320
"""Up to so many parameters and rows, lanes gain from advancing in step."""


class ExecutionPlan(NamedTuple):
    """One call takes up to `lanes` data sets and `rows` rows per device.

    On a CPU these hardly depend on the data, so one compilation serves very different sizes.
    """

    config: KernelConfig
    lanes: int
    rows: int
    devices: tuple[Any, ...]
    padding: Padding
    tiled: bool = False
    """Does the job run in `NumpyBackend`, without a kernel?"""

    @property
    def on_cpu(self) -> bool:
        return are_cpus(self.devices)

    @property
    def needs_every_level(self) -> bool:
        """Must each data set have every level of the outcomes? So it is when they share y."""
        return self.config.varying_columns is not None

    @property
    def in_step(self) -> bool:
        """Do data sets advance together, so that each waits for the slowest?"""
        return self.config.width > 1

    @property
    def feeding_threads(self) -> int | None:
        """How many threads prepare chunks: all on a CPU (None), and a few to keep a GPU fed."""
        return None if self.on_cpu else 4

    def chunk_size(self, count: int, size: int) -> int:
        """How many of `count` data sets of about `size` rows a thread should take at a time.

        On a CPU a chunk stays within the memory budget, and every thread gets as many chunks.
        """
        if not self.on_cpu:
            return self.lanes * len(self.devices)
        likelihood, threads, size = self.padding.original, resources.threads(), max(size, 1)
        shared = self.needs_every_level
        # The careful estimator holds a few copies of a chunk, and each thread has two in hand.
        numbers = 6 * size * (4 if shared else likelihood.columns + 4)
        numbers += 12 * likelihood.size * (likelihood.size - likelihood.band)
        # Each chunk costs milliseconds of Python, during which the other threads may have to wait.
        wanted = max(1_000_000 // size, 2 * self.lanes) if shared else max(500_000 // size, 1)
        per_device = min(wanted, max(4 * self.lanes, 1024))
        most = min(resources.memory() / threads / (8 * numbers), len(self.devices) * per_device)
        chunks = max(-(-count // max(int(most), 1)), min(threads, count * size // 20_000), 1)
        step = -(-count // (-(-chunks // threads) * threads if chunks > 1 else 1))
        return max(step + -step % self.config.width, 1)

    def for_remainder(self, size: int, count: int) -> "ExecutionPlan":
        """The plan for the `count` data sets of `size` rows that a first pass leaves over."""
        if not self.needs_every_level:
            return self
        return plan_for(self.padding.original, size, min(count, 255))

    def splits(self, size: int) -> bool:
        """Should several workers share a lone data set? Each would return all the levels."""
        return size >= max(2 * SHARD_ROWS, 16 * self.padding.likelihood.band)


def are_cpus(devices: tuple[Any, ...]) -> bool:
    return devices[0].platform == "cpu"


def power_of_two(at_least: float) -> int:
    return 1 << math.ceil(math.log2(max(at_least, 1)))


def row_order(likelihood: Likelihood, y: np.ndarray) -> np.ndarray | None:
    """A faster order for the rows of one data set, or None. y is (outcomes, rows).

    Sorted by outcome, the rows reach the sums of their many levels without leaving the cache.
    """
    return np.argsort(y[0]) if 16 * likelihood.band > y.shape[1] >= 20_000 else None


def plan_for(
    likelihood: Likelihood,
    size: int,
    lanes: int,
    varying_columns: tuple[int, ...] | None = None,
    one_off: bool = False,
) -> ExecutionPlan:
    """The plan for that many data sets of up to `size` rows each.

    If they all have that size and share y, `varying_columns` holds the rows of x that they do not share.
    A `one_off` model is a variant that a check fits once, whose kernel would serve nothing else.
    """
    devices = resources.devices(size * lanes)
    few = likelihood.size <= _FEW_PARAMETERS and not likelihood.band
    in_step = few and size <= _SHORT_LANE and lanes >= 256
    small = (
        size * lanes <= (_SMALL_JOB if varying_columns is None else _SMALL_REFITS) and not in_step
    )
    small &= size <= _SMALL_LANE or _is_proportional(likelihood)
    if small or not few or lanes < 64 or size > 100_000 or likelihood.can_have_several_maxima:
        varying_columns = None
    padding = (
        pad(likelihood, generously=small)
        if varying_columns is None
        else split(likelihood, varying_columns)
    )
    if not are_cpus(devices):
        return ExecutionPlan(
            *_wide(padding.likelihood, size, lanes / len(devices), varying_columns),
            devices,
            padding,
        )
    if in_step or varying_columns is not None:
        return ExecutionPlan(*_in_step(padding.likelihood, size, varying_columns), devices, padding)
    tiled = len(devices) == 1 and _goes_in_tiles(likelihood, size, lanes, small, one_off)
    return ExecutionPlan(*_in_turn(padding.likelihood, size, small), devices, padding, tiled)


def _is_proportional(likelihood: Likelihood) -> bool:
    return len(likelihood.predictors) == 1 and not likelihood.can_be_invalid and not likelihood.band


def _goes_in_tiles(
    likelihood: Likelihood, size: int, lanes: int, small: bool, one_off: bool
) -> bool:
    """A kernel is up to twice as quick as `NumpyBackend`, but takes seconds to compile."""
    rows, single = size * lanes, likelihood.association is None
    if likelihood.band or rows * likelihood.size > _TILED_NUMBERS:
        return False
    if single and likelihood.can_have_several_maxima:  # Its many starts take many steps.
        return False
    # The commonest models share their padded kernel widely, and so do the checks of many terms.
    if _is_proportional(likelihood):
        return small and size <= _SMALL_LANE and not 0 < likelihood.columns <= 15
    if one_off and small and single and lanes >= 16:
        return False
    return small or (one_off and rows <= _PASSING_JOB)


def _numbers_per_lane(likelihood: Likelihood) -> int:
    """About how many go into and come out of the kernel."""
    return 3 * likelihood.size * (likelihood.size - likelihood.band + 4)


def _cheap_rows(likelihood: Likelihood) -> int:
    """Under 4 MB, a buffer is cheap to allocate for a fit that touches only its first rows."""
    return max(8192, 480_000 // max(likelihood.columns, 6))


def _in_turn(likelihood: Likelihood, size: int, small: bool) -> tuple[KernelConfig, int, int]:
    """On a CPU, one data set at a time stays in the cache and stops as soon as it is done."""
    whole = power_of_two(size) if 16 * likelihood.band > size > SHARD_ROWS else 0
    lanes = min(max(50_000 // _numbers_per_lane(likelihood), 1), 160)
    return KernelConfig(CPU_BLOCK, 1, small), lanes, max(_cheap_rows(likelihood), whole)


def _in_step(
    likelihood: Likelihood, size: int, varying_columns: tuple[int, ...] | None
) -> tuple[KernelConfig, int, int]:
    """Small groups share the cost of each operation's dispatch, and perhaps their products."""
    longest = 64 if varying_columns is None or size < 200 else 120
    block = next((step for step in (8, 12, 20, 32, 48) if step >= size), longest)
    width = power_of_two((400 if varying_columns is None else 2048) / block)
    groups, room = 2, max(power_of_two(size), 2048)
    if size <= _SHORT_LANE:
        groups = min(max(250_000 // _numbers_per_lane(likelihood) // width, 1), 16)
        room = power_of_two(size)
    rows = _cheap_rows(likelihood) if varying_columns is None else groups * width * room
    return KernelConfig(block, width, varying_columns=varying_columns), groups * width, rows


def _wide(
    likelihood: Likelihood, size: int, lanes: float, varying_columns: tuple[int, ...] | None
) -> tuple[KernelConfig, int, int]:
    """An accelerator takes whole data sets, and as many at once as the memory budget allows."""
    per_row = 8 * (4 * (likelihood.size - likelihood.band) + 60 * len(likelihood.margins) ** 2)
    rows = power_of_two(resources.memory() / per_row / 2)
    block = min(power_of_two(max(size, 8)), rows)
    fitting = power_of_two(resources.memory() / _numbers_per_lane(likelihood) / 64)
    width = min(power_of_two(lanes), rows // block, fitting)
    return (
        KernelConfig(block, width, varying_columns=varying_columns),
        width,
        max(width * block, min(power_of_two(size), 1 << 26)),
    )
