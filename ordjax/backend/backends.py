"""What estimation asks of a backend, and the choice of one for a batch."""

from typing import Protocol

import numpy as np

from ordjax.backend.batch import Batch
from ordjax.backend.compiled import CompiledBackend
from ordjax.backend.numpy_backend import NumpyBackend
from ordjax.backend.plan import ExecutionPlan, Route, power_of_two
from ordjax.backend.problem import Problem, SolveResult
from ordjax.backend.sharded import ShardedBackend
from ordjax.core.coordinates import Coordinates
lazy from ordjax.backend.marginal.marginal_backend import MarginalBackend


class Backend(Protocol):
    """A batch in standard coordinates, on which any number of problems can be solved."""

    max_abs_columns: np.ndarray
    """The largest absolute value in each standard column."""

    def maximise(
        self, datasets: np.ndarray, problems: Problem, limit: int, measure: bool = True
    ) -> SolveResult:
        """Solve problem i on data set `datasets[i]`, in at most `limit` evaluations.

        The indices must be sorted, and may repeat. Without `measure`, the slack is left infinite.
        """


def prepare(batch: Batch, coordinates: Coordinates | None, plan: ExecutionPlan) -> Backend:
    """The backend of the plan's route. Without coordinates, x is taken to be standard already."""
    if plan.route is Route.MARGINAL:
        return MarginalBackend(plan.padding.original, batch, coordinates)
    if plan.route is Route.NUMPY:
        return NumpyBackend(plan.padding.original, batch, coordinates)
    if plan.needs_shards(len(batch), batch.sizes.max()):
        return ShardedBackend(batch, coordinates, plan)
    return CompiledBackend(batch, coordinates, plan)


def prepare_bias_reducing(batch: Batch, plan: ExecutionPlan) -> Backend:
    """A backend that solves the adjusted score equations of `core.firth`."""
    # The adjustment needs the whole information, so a long data set cannot go in shards.
    rows = max(plan.rows, power_of_two(batch.sizes.max()))
    config = plan.config._replace(firth=True, damped=True)
    return CompiledBackend(batch, None, plan._replace(rows=rows, config=config))


def evaluate_at(
    backend: Backend, datasets: np.ndarray, problems: Problem, points: np.ndarray
) -> SolveResult:
    """One evaluation of each problem at its point, with no search."""
    return backend.maximise(datasets, problems._replace(start=points, guess=points), 1, False)
