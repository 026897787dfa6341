"""How a job runs: its route, its devices, and the shapes of its kernel."""

import enum
import math
from typing import NamedTuple

import jax
import numpy as np

from ordjax.backend import accelerator, resources
from ordjax.backend.padding import Padding
from ordjax.backend.searches import KernelConfig
from ordjax.core.likelihood import Likelihood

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
    longest: float = math.inf
    """The most rows of a data set, if the kernel's shapes are made for those."""

    def config_for(self, size: int) -> KernelConfig:
        """The kernel for data sets of up to `size` rows, which all of a job's chunks share."""
        return self.config._replace(one_block=max(self.longest, size) <= self.config.block)

    @property
    def on_cpu(self) -> bool:
        return resources.are_cpus(self.devices)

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
        length = resident_length(length) if self.on_cpu else accelerator.rounded(length)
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
        by_results = max(2_000_000 // numbers_per_dataset(self.padding.likelihood), self.capacity)
        per_device = min(wanted, by_results, max(4 * self.capacity, 1024))
        most = min(resources.memory() / threads / (8 * numbers), len(self.devices) * per_device)
        chunks = max(-(-count // max(int(most), 1)), min(threads, count * size // 20_000), 1)
        step = -(-count // (-(-chunks // threads) * threads if chunks > 1 else 1))
        return max(step + -step % self.config.width, 1)


def row_order(likelihood: Likelihood, y: np.ndarray) -> np.ndarray | None:
    """A faster order for the rows of one data set, or None. y is (outcomes, rows).

    Sorted by outcome, the rows reach the sums of their many levels without leaving the cache.
    """
    return np.argsort(y[0]) if ROWS_PER_LEVEL * likelihood.band > y.shape[1] >= 20_000 else None


def power_of_two(at_least: float) -> int:
    return 1 << math.ceil(math.log2(max(at_least, 1)))


def resident_length(length: int) -> int:
    """On a CPU. Draws and starts work on the padding too, so long buffers have finer steps."""
    return power_of_two(length) if length <= 2048 else accelerator.rounded(length, 3)


def numbers_per_dataset(likelihood: Likelihood) -> int:
    """About how many go into and come out of the kernel."""
    return 3 * likelihood.size * (likelihood.size - likelihood.band + 4)
