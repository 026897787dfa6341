"""The backend of long data sets, whose shards threads and devices evaluate side by side."""

import jax
import numpy as np

from ordjax.backend.batch import Batch, joined, select
from ordjax.backend.compiled import CompiledBackend
from ordjax.backend.plan import SHARD_ROWS, ExecutionPlan
from ordjax.backend.problem import Problem, SolveResult
from ordjax.backend.rounds import maximise_in_rounds
from ordjax.core.coordinates import Coordinates
from ordjax.core.derivatives import Derivatives


class ShardedBackend:
    """A `Backend` that gives a kernel each data set as a batch of shards, and adds their sums."""

    def __init__(self, batch: Batch, coordinates: Coordinates | None, plan: ExecutionPlan) -> None:
        shards = (_shards(batch.dataset(i), plan) for i in range(len(batch)))
        self._backends = [CompiledBackend(each, coordinates, plan) for each in shards]
        self.max_abs_columns = np.max(
            [backend.max_abs_columns for backend in self._backends], axis=0
        )

    def maximise(
        self, datasets: np.ndarray, problems: Problem, limit: int, measure: bool = True
    ) -> SolveResult:
        return joined(
            _maximise(self._backends[dataset], select(problems, [i]), limit, measure)
            for i, dataset in enumerate(datasets)
        )


def _shards(dataset: Batch, plan: ExecutionPlan) -> Batch:
    """Shards of equal size that fit the kernel, as many for each worker."""
    size = int(dataset.sizes[0])
    workers = max(1, min(plan.workers, size // SHARD_ROWS))
    count = -(-size // (plan.rows * workers)) * workers
    sizes = np.diff(np.arange(count + 1) * size // count)
    return Batch(dataset.x, dataset.y, dataset.weights, sizes)


def _maximise(shards: CompiledBackend, problem: Problem, limit: int, measure: bool) -> SolveResult:
    count = len(shards.batch)
    all_fixed = problem.criterion._replace(free=problem.criterion.free & False)

    def at(point: np.ndarray, evaluations: int, measure: bool) -> SolveResult:
        once = Problem(point, point, all_fixed, problem.level_maps)
        copies = jax.tree.map(lambda a: np.broadcast_to(a, (count, *a.shape[1:])), once)
        return shards.maximise(np.arange(count), copies, evaluations, measure)

    def evaluate(_: np.ndarray, point: np.ndarray) -> Derivatives:
        return jax.tree.map(lambda a: a.sum(0, keepdims=True), at(point, 1, False).derivatives)

    endpoint, derivatives = maximise_in_rounds(evaluate, problem, limit)
    slack = np.full((1, shards.likelihood.parts), np.inf)
    if measure and shards.likelihood.can_be_invalid:
        slack = at(endpoint.params, 0, True).slack.min(0, keepdims=True)
    return SolveResult(endpoint, derivatives, slack)
