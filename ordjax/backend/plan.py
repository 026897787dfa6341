"""Routing: which backend runs a job, and in which shapes. `_ROUTES` is the table.

The times behind the thresholds are warm CPU times on one thread, with 5 covariates and 4 levels
unless stated. `plan_for(route=...)` forces a route. An accelerator's are in `accelerator.py`.
"""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from ordjax.backend import accelerator, resources
from ordjax.backend.padding import Padding, pad, split
from ordjax.backend.replicates import OUTCOMES
from ordjax.backend.searches import KernelConfig
from ordjax.core.derivatives import CPU_BLOCK
from ordjax.core.likelihood import Likelihood

SMALL_SIZE, SMALL_JOB = 15_000, 150_000
"""The most rows of a small job: in a data set, and in all.

A trend model's kernel takes 1.8 s to compile. NumPy takes 7 ms to its 4 for a data set of 15,000
rows, and 73 ms to its 36 for 100 of 1,500.
"""
SMALL_REFITS = 600_000
"""In place of `SMALL_JOB`, for refits of the same rows.

Sharing the design takes 300 refits of 2,000 rows from 65 to 31 ms, after 4 s of compiling.
"""
ONE_OFF_JOB = 1_000_000
"""The most rows of a one-off model in NumPy. With a trend they take 0.29 s, or 0.16 compiled."""
ONE_OFF_COUNT = 16
"""From so many variants of one outcome's model, a padded kernel serves the checks of many terms.

For 16 trend fits of 1,500 rows it takes 8 ms to NumPy's 18, after 1 s of compiling.
"""
NUMPY_NUMBERS = 40_000_000
"""The most rows times parameters in NumPy, which holds the whole design: 320 MB."""
COMMON_COLUMNS = 15
"""Up to so many columns, proportional models are common enough to earn their padded kernels.

Each takes under 1 s to compile. A fit of 2,000 rows then takes 1.6 ms to NumPy's 2.4.
"""
IN_STEP_SIZE, IN_STEP_COUNT = 700, 256
"""The most rows and the fewest data sets that advance in step, whose kernel compiles in 2 s.

For many data sets of 330 rows that is 1.3 times as quick as in turn, of 500 or 700 rows 1.1 times,
and of 1,100 rows no quicker.
"""
FEW_PARAMETERS = 40
"""The most parameters in step. With 40, that is about 1.2 times as quick on 320 rows."""
SHARED_COUNT, SHARED_SIZE = 64, 100_000
"""The fewest refits that share a design, and their most rows in step on a CPU.

Sharing takes 64 refits of 10,000 rows from 48 to 35 ms, but 16 from 15 to 20 ms. On 100,000 rows
either way may be the quicker.
"""
SHARD_ROWS = 8000
"""The fewest rows that are worth a worker.

With 20 covariates their derivatives take 0.5 ms, and Newton's step between rounds takes 0.07 ms.
"""
ROWS_PER_LEVEL = 16
"""With fewer, a data set stays whole, as each shard would return all levels. Not measured."""


class Route(enum.Enum):
    MARGINAL = enum.auto()
    """Random effects, on the CPU: `MarginalBackend`."""
    RESIDENT = enum.auto()
    """Replicates of the same rows, drawn, fitted and judged in one program on any device."""
    ACCELERATOR = enum.auto()
    """A kernel in which as many data sets advance in step as the memory allows."""
    IN_STEP = enum.auto()
    """Short data sets in groups, which share the cost of each operation's dispatch."""
    NUMPY = enum.auto()
    """No kernel: `NumpyBackend`."""
    SHARDED = enum.auto()
    """Long data sets in shards, which a kernel evaluates side by side: `ShardedBackend`."""
    PADDED = enum.auto()
    """`IN_TURN`, with the model rounded up to a shape that many models share."""
    IN_TURN = enum.auto()
    """One data set after another, each of which stays in the cache and stops when it is done."""


class ExecutionPlan(NamedTuple):
    """One call takes up to `capacity` data sets per device, and `rows` rows: in all, or if they are
    resident, in each. On a CPU these hardly depend on the data, so a compilation serves many sizes.
    """

    config: KernelConfig
    capacity: int
    rows: int
    devices: tuple[jax.Device, ...]
    padding: Padding
    route: Route = Route.IN_TURN
    memory: float = 0
    """On an accelerator, about how many bytes a call takes."""

    @property
    def on_cpu(self) -> bool:
        return are_cpus(self.devices)

    @property
    def pilots_pay(self) -> bool:
        """Do a few rows cost less than all? An accelerator takes them all in one block,
        and a part of a group is no group.
        """
        return self.on_cpu and self.route is not Route.MARGINAL

    @property
    def workers(self) -> int:
        """How many shards can be evaluated at once."""
        return len(self.devices) * (resources.threads() if self.on_cpu else 1)

    @property
    def feeding_threads(self) -> int | None:
        """How many threads prepare chunks: all on a CPU (None), and a few to keep a GPU fed."""
        return None if self.on_cpu else accelerator.FEEDING_THREADS

    @property
    def drawn_together(self) -> int:
        """How many resident replicates are drawn at a time: enough to fill the vectors."""
        width = self.config.width
        return math.gcd(self.capacity, width * power_of_two(16_384 / self.rows / width))

    def rounded(self, length: int) -> int:
        """The length of a resident buffer, which similar jobs share. The rows fill whole blocks."""
        length = power_of_two(length) if self.on_cpu else accelerator.rounded(length)
        return self.rows if self.rows / 2 < length <= self.rows else length

    def room(self, unshared: bool, size: int) -> int:
        """The rows of a buffer for data sets of up to that size, whose last block may overhang."""
        block = self.config.block
        if self.on_cpu or (unshared and self.capacity > 1):
            return self.rows + block
        return -(-size // block) * block

    def needs_shards(self, count: int, size: int) -> bool:
        """Are `count` data sets of up to `size` rows too long for the kernel, or for one worker?

        This is asked of every batch, since a plan also serves pilot fits and fits with added rows.
        """
        worth_sharing = size >= max(2 * SHARD_ROWS, ROWS_PER_LEVEL * self.padding.likelihood.band)
        return size > self.rows or (count == 1 and worth_sharing and self.workers > 1)

    def chunk_size(self, count: int, size: int) -> int:
        """How many of `count` data sets of about `size` rows a thread should take at a time.

        On a CPU a chunk stays within the memory budget, and every thread gets as many chunks.
        """
        if not self.on_cpu:
            return self.capacity * len(self.devices)
        likelihood, threads, size = self.padding.original, resources.threads(), max(size, 1)
        shared = self.route is Route.RESIDENT
        # The careful estimator holds a few copies of a chunk, and each thread has two in hand.
        numbers = 6 * size * (4 if shared else likelihood.columns + 4)
        numbers += 12 * likelihood.size * (likelihood.size - likelihood.band)
        # Each chunk costs milliseconds of Python, during which the other threads may have to wait.
        wanted = max(self.capacity, 512) if shared else max(500_000 // size, 1)
        if self.route is Route.MARGINAL:  # Its fits are long, so short chunks share out better.
            wanted = max(wanted // 50, 1)
        # Results that are large, as with many levels, bound a chunk as its rows do.
        by_results = max(2_000_000 // _numbers_per_dataset(self.padding.likelihood), self.capacity)
        per_device = min(wanted, by_results, max(4 * self.capacity, 1024))
        most = min(resources.memory() / threads / (8 * numbers), len(self.devices) * per_device)
        chunks = max(-(-count // max(int(most), 1)), min(threads, count * size // 20_000), 1)
        step = -(-count // (-(-chunks // threads) * threads if chunks > 1 else 1))
        return max(step + -step % self.config.width, 1)

    def for_remainder(self, size: int, count: int) -> ExecutionPlan:
        """The plan for the `count` data sets of `size` rows that a first pass leaves over.

        Their shapes change from stage to stage, and the host does much of their work, so they run
        on its CPU.
        """
        if self.on_cpu and self.route is not Route.RESIDENT and self.config.damped:
            return self
        with resources.using(self.devices if self.on_cpu else [resources.host()]):
            return plan_for(self.padding.original, size, min(count, IN_STEP_COUNT - 1))


class _Job:
    """The arguments of `plan_for`, and what routing asks of them."""

    def __init__(self, model: Likelihood, size: int, count: int, refits: bool, one_off: bool):
        self.likelihood, self.size, self.count = model, size, count
        rows, one_outcome = size * count, model.association is None
        self.devices = resources.devices(rows)
        # A band's solve takes a trip per level, and random effects are integrated in NumPy.
        if model.effects or (model.band and not are_cpus(self.devices)):
            self.devices = (resources.host(),)
        proportional = len(model.predictors) == 1 and not model.can_be_invalid and not model.band
        self.few_parameters = model.size <= FEW_PARAMETERS and not model.band
        self.is_many_and_short = (
            self.few_parameters and size <= IN_STEP_SIZE and count >= IN_STEP_COUNT
        )

        few_rows = rows <= (SMALL_REFITS if refits else SMALL_JOB)
        few_rows &= size <= SMALL_SIZE or proportional
        self.is_small = few_rows and not self.is_many_and_short
        """Is the wait for compilation, and not for arithmetic?"""

        self.can_reside = refits and not (model.band or model.can_have_several_maxima)
        self.residing_pays = count >= SHARED_COUNT and not (
            self.is_small and are_cpus(self.devices)
        )

        has_many_starts = one_outcome and model.can_have_several_maxima  # Those take many steps.
        too_large = model.band or rows * model.size > NUMPY_NUMBERS
        if too_large or has_many_starts or len(self.devices) > 1:
            self.suits_numpy = False
        elif proportional:
            is_common = 0 < model.columns <= COMMON_COLUMNS
            self.suits_numpy = self.is_small and size <= SMALL_SIZE and not is_common
        elif self.is_small:
            self.suits_numpy = not (one_off and one_outcome and count >= ONE_OFF_COUNT)
        else:
            self.suits_numpy = one_off and rows <= ONE_OFF_JOB


_ROUTES: dict[Route, Callable[[_Job], bool]] = {
    Route.MARGINAL: lambda job: job.likelihood.effects is not None,
    Route.RESIDENT: lambda job: job.can_reside and job.residing_pays,
    Route.ACCELERATOR: lambda job: not are_cpus(job.devices),
    Route.IN_STEP: lambda job: job.is_many_and_short,
    Route.NUMPY: lambda job: job.suits_numpy,
    Route.SHARDED: lambda job: _in_turn(job, job.is_small).needs_shards(job.count, job.size),
    Route.PADDED: lambda job: job.is_small,
    Route.IN_TURN: lambda job: True,
}
"""A job takes the first route whose condition holds."""


def plan_for(
    likelihood: Likelihood,
    size: int,
    count: int,
    varying: tuple[int, ...] | None = None,
    one_off: bool = False,
    route: Route | None = None,
    typical: int | None = None,
    memory: float | None = None,
) -> ExecutionPlan:
    """The plan for `count` data sets of up to `size` rows each, and `typical` on average.

    If they are replicates of the same rows, `varying` is that of `Replicates`. A `one_off` model is
    a variant that a check fits once, whose kernel would serve nothing else. A `route` overrides
    the table, so that routes can be compared. `memory` bounds a call on an accelerator.
    """
    job = _Job(likelihood, size, count, varying is not None, one_off)
    match route := route or next(route for route, applies in _ROUTES.items() if applies(job)):
        case Route.RESIDENT:
            plan = _resident(job, varying or (), memory)
        case Route.ACCELERATOR:
            plan = _on_accelerator(job, pad(likelihood, job.is_small), typical or size, memory)
        case Route.IN_STEP:
            plan = _in_step(job)
        case Route.NUMPY | Route.SHARDED:  # The first needs a kernel too, for Firth's fits.
            plan = _in_turn(job, job.is_small)
        case _:
            plan = _in_turn(job, route is Route.PADDED)
    # These leave whatever is singular to the plan `for_remainder`. Of tiny data sets, many are.
    leaves = route in (Route.RESIDENT, Route.ACCELERATOR) or (route is Route.IN_STEP and size > 64)
    damped = not (leaves and likelihood.is_concave)
    return plan._replace(route=route, config=plan.config._replace(damped=damped))


def row_order(likelihood: Likelihood, y: np.ndarray) -> np.ndarray | None:
    """A faster order for the rows of one data set, or None. y is (outcomes, rows).

    Sorted by outcome, the rows reach the sums of their many levels without leaving the cache.
    """
    return np.argsort(y[0]) if ROWS_PER_LEVEL * likelihood.band > y.shape[1] >= 20_000 else None


def are_cpus(devices: tuple[jax.Device, ...]) -> bool:
    return devices[0].platform == "cpu"


def power_of_two(at_least: float) -> int:
    return 1 << math.ceil(math.log2(max(at_least, 1)))


def _numbers_per_dataset(likelihood: Likelihood) -> int:
    """About how many go into and come out of the kernel."""
    return 3 * likelihood.size * (likelihood.size - likelihood.band + 4)


def _cheap_rows(likelihood: Likelihood) -> int:
    """Under 4 MB, a buffer is cheap to allocate for a fit that touches only its first rows."""
    return max(8192, 480_000 // max(likelihood.columns, 6))


def _in_turn(job: _Job, small: bool) -> ExecutionPlan:
    padding = pad(job.likelihood, generously=small)
    padded = padding.likelihood
    capacity = min(max(50_000 // _numbers_per_dataset(padded), 1), 160)
    whole = power_of_two(job.size) if ROWS_PER_LEVEL * padded.band > job.size > SHARD_ROWS else 0
    config, rows = KernelConfig(CPU_BLOCK, 1, small), max(_cheap_rows(padded), whole)
    return ExecutionPlan(config, capacity, rows, job.devices, padding)


def _short_blocks(size: int, longer: tuple[int, ...], rows_at_once: int) -> KernelConfig:
    """One block if that is short, and else the `longer` length that leaves the fewest idle rows."""
    block = next((step for step in (8, 12, 20, 32, 48, 64) if step >= size), None)
    block = block or min(longer, key=lambda step: -size % step)
    return KernelConfig(block, power_of_two(rows_at_once / block))


def _own_blocks(size: int) -> KernelConfig:
    """For data sets in step that share no matrix products."""
    config = _short_blocks(size, (168, 104), 1600)
    return config._replace(width=min(config.width, 64))


def _in_step(job: _Job) -> ExecutionPlan:
    padding, config = pad(job.likelihood, job.is_small), _own_blocks(job.size)
    groups = min(max(250_000 // _numbers_per_dataset(padding.likelihood) // config.width, 1), 16)
    rows = _cheap_rows(padding.likelihood)
    return ExecutionPlan(config, groups * config.width, rows, job.devices, padding)


def _resident(job: _Job, varying: tuple[int, ...], memory: float | None) -> ExecutionPlan:
    """Replicates that share y get their Hessians from one matrix product for a whole group."""
    columns, on_cpu = tuple(row for row in varying if row != OUTCOMES), are_cpus(job.devices)
    padding, size = split(job.likelihood, columns), job.size
    together = OUTCOMES not in varying and job.few_parameters
    together &= size <= SHARED_SIZE or not on_cpu
    if not on_cpu:
        plan, least = _on_accelerator(job, padding, size, memory, resident=True), size
    else:
        config, least = KernelConfig(CPU_BLOCK, 1), power_of_two(size)
        if together:
            config = _short_blocks(size, (120 if size >= 200 else 64,), 2048)
        elif job.is_many_and_short:
            config = _own_blocks(size)
        numbers = config.width * (least + _numbers_per_dataset(padding.likelihood))
        capacity = config.width * power_of_two(1_000_000 / numbers)
        plan = ExecutionPlan(config, capacity, 0, job.devices, padding)
    config = plan.config._replace(
        varying_columns=columns if together else None, one_block=least <= plan.config.block
    )
    return plan._replace(config=config, rows=-(-least // config.block) * config.block)


def _on_accelerator(
    job: _Job, padding: Padding, typical: int, memory: float | None, resident: bool = False
) -> ExecutionPlan:
    budget = memory or resources.device_memory(job.devices[0]) / (2 * accelerator.FEEDING_THREADS)
    config, capacity, rows, memory = accelerator.shapes(
        padding.likelihood, job.size, typical, job.count, len(job.devices), budget, resident
    )
    config = config._replace(one_block=job.size <= config.block)
    return ExecutionPlan(config, capacity, rows, job.devices, padding, memory=memory)
