"""Fits of one model to many data sets, in chunks that fit in memory and keep every thread busy."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np

from ordjax.backend import resources
from ordjax.backend.batch import Batch, joined, select
from ordjax.backend.plan import plan_for
from ordjax.core.likelihood import Likelihood
from ordjax.design.layout import Layout
from ordjax.estimation.score_statistic import score_statistics
from ordjax.estimation.solution import (
    BOUNDARY,
    CONVERGED,
    NOT_CONVERGED,
    ONE_LEVEL,
    STATUS_NAMES,
    Estimator,
    Overrides,
    Quadratic,
    Solution,
)
from ordjax.estimation.solve import solve
from ordjax.fitting.settings import Settings

__all__ = [
    "BOUNDARY",
    "CONVERGED",
    "NOT_CONVERGED",
    "ONE_LEVEL",
    "STATUS_NAMES",
    "Batch",
    "Job",
    "Quadratic",
    "Solution",
    "joined",
    "map_chunks",
    "select",
]

Result = TypeVar("Result")


class Job:
    """The estimator of `oj.fit`, set up for `count` data sets of about `size` rows each.

    Args:
        model: A layout, or the likelihood of a variant of one, which takes no penalty.
        longest: The most rows of any data set, if they differ.
        varying: If the data sets have the same rows and outcomes, the columns of x that differ.
        one_off: The model is a variant that a check fits once.
    """

    def __init__(
        self,
        model: Layout | Likelihood,
        settings: Settings,
        count: int,
        size: int,
        *,
        longest: int | None = None,
        varying: tuple[int, ...] | None = None,
        one_off: bool = False,
    ) -> None:
        self.likelihood = model.likelihood if isinstance(model, Layout) else model
        self.size = max(size, 1)
        plan = plan_for(self.likelihood, longest or size, count, varying, one_off)
        if isinstance(model, Layout):
            self.estimator = settings.estimator(model, plan)
        else:
            self.estimator = Estimator(model, plan, settings.constrain)

    def solve(
        self,
        batch: Batch,
        *,
        start: np.ndarray | None = None,
        fixed: np.ndarray | None = None,
        penalty: Quadratic | None = None,
        local: bool = False,
        detailed: bool = False,
    ) -> Solution:
        """Fit each data set. The arrays have a row for each, or one for all: see `Overrides`."""
        overrides = Overrides(start, fixed, penalty, local, detailed)
        solution = solve(self.estimator, batch, overrides)._replace(standard=None)
        # A view would keep all of the kernel's output alive.
        return jax.tree.map(np.copy, solution)

    def score_statistics(
        self, batch: Batch, params: np.ndarray, fixed: np.ndarray | None = None
    ) -> np.ndarray:
        """U' H^- U at each data set's parameters, for those that are not `fixed`."""
        return score_statistics(self.estimator, batch, params, fixed)

    def map(self, function: Callable[[range], Result], numbers: range) -> Iterator[Result]:
        """The function's result for each chunk of the data sets' numbers, in order."""
        return map_chunks([(self, function, numbers)])


def map_chunks(work: Sequence[tuple[Job, Callable[[range], Result], range]]) -> Iterator[Result]:
    """`Job.map` for several jobs, whose chunks share the threads."""
    calls = []
    for job, function, numbers in work:
        step = max(1, job.estimator.plan.chunk_size(len(numbers), job.size))
        calls += [(function, numbers[i : i + step]) for i in range(0, len(numbers), step)]
    limits = filter(None, (job.estimator.plan.feeding_threads for job, *_ in work))
    return resources.spread(lambda call: call[0](call[1]), calls, min(limits, default=None))
