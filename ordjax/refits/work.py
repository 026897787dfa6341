"""Long runs of fits, in chunks that fit in memory and keep every thread busy."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from ordjax.backend import resources
from ordjax.backend.batch import Batch
from ordjax.backend.plan import ExecutionPlan, plan_for
from ordjax.core.likelihood import Likelihood
from ordjax.design.layout import Layout
from ordjax.estimation.solution import Overrides, Solution
from ordjax.estimation.solve import solve
from ordjax.fitting.settings import Settings

Item = TypeVar("Item")


class Chunk(NamedTuple):
    lanes: range
    plan: ExecutionPlan
    key: Any = None
    """Which of several jobs it belongs to."""


def chunks(
    likelihood: Likelihood,
    lanes: range,
    size: int,
    longest: int | None = None,
    own: tuple[int, ...] | None = None,
) -> list[Chunk]:
    """Split lanes of about `size` rows each. `own` is as for `plan_for`."""
    plan = plan_for(likelihood, longest or size, len(lanes), own)
    step = (
        _cpu_chunk(plan, len(lanes), max(size, 1))
        if plan.on_cpu
        else plan.lanes * len(plan.devices)
    )
    return [Chunk(lanes[i : i + step], plan) for i in range(0, len(lanes), max(step, 1))]


def _cpu_chunk(plan: ExecutionPlan, lanes: int, size: int) -> int:
    """The lanes of a chunk: within the memory budget, and so that every thread gets as many."""
    likelihood, threads = plan.padding.original, resources.threads()
    shared = plan.config.varying_columns is not None
    # The careful estimator holds a few copies of a chunk, and each thread has two in hand.
    numbers = 6 * size * (4 if shared else likelihood.columns + 4)
    numbers += 12 * likelihood.size * (likelihood.size - likelihood.band)
    # Each chunk costs milliseconds of Python, during which the other threads may have to wait.
    wanted = max(1_000_000 // size, 2 * plan.lanes) if shared else max(500_000 // size, 1)
    per_device = min(wanted, max(4 * plan.lanes, 1024))
    most = min(resources.memory() / threads / (8 * numbers), len(plan.devices) * per_device)
    count = max(-(-lanes // max(int(most), 1)), min(threads, lanes * size // 20_000), 1)
    step = -(-lanes // (-(-count // threads) * threads if count > 1 else 1))
    return step + -step % plan.config.width


def solve_chunks(
    layout: Layout,
    settings: Settings,
    parts: Sequence[Chunk],
    batch: Callable[[range], Batch],
    options: Overrides | Callable[[Batch], Overrides] = Overrides(),  # noqa: B008
) -> Iterator[tuple[range, Solution]]:
    """The solutions of the chunks, in order. `batch` makes a chunk's data, in a worker."""

    def work(chunk: Chunk) -> tuple[range, Solution]:
        data = batch(chunk.lanes)
        own = options(data) if callable(options) else options
        solution = solve(settings.estimator(layout, chunk.plan), data, own)
        return chunk.lanes, solution._replace(standard=None)

    return run(work, parts)


def run(work: Callable[[Chunk], Item], parts: Sequence[Chunk]) -> Iterator[Item]:
    # A few threads are enough to keep a GPU fed.
    return resources.spread(work, parts, None if all(part.plan.on_cpu for part in parts) else 4)


def with_progress(
    items: Iterable[Item],
    total: int | None,
    progress: bool | None,
    count: Callable[[Any], int] = len,
    unit: str = "fits",
) -> Iterator[Item]:
    """Show a bar with the rate: always, never, or by default once the run has taken two seconds."""
    from tqdm import tqdm

    with tqdm(
        total=total,
        unit=f" {unit}",
        unit_scale=(total or 0) > 9999,
        delay=0 if progress else 2,
        disable=progress is False,
        leave=bool(progress),
    ) as bar:
        for item in items:
            bar.update(count(item))
            yield item
