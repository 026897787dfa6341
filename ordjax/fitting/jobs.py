"""Fits of one model to many data sets, in chunks that fit in memory and keep every thread busy."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax
import numpy as np

from ordjax.backend import resources
from ordjax.backend.batch import Batch, joined, select
from ordjax.backend.plan import ExecutionPlan, Route
from ordjax.backend.replicates import (
    OUTCOMES,
    Changes,
    Given,
    Guess,
    Pad,
    Replicates,
    Seeded,
    Source,
)
from ordjax.backend.resident import Resident
from ordjax.backend.routing import plan_for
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
from ordjax.estimation.whitening import whiten
from ordjax.fitting.settings import Settings

__all__ = [
    "BOUNDARY",
    "CONVERGED",
    "NOT_CONVERGED",
    "ONE_LEVEL",
    "OUTCOMES",
    "STATUS_NAMES",
    "Batch",
    "Changes",
    "Given",
    "Job",
    "Pad",
    "Quadratic",
    "Replicates",
    "Seeded",
    "Solution",
    "Source",
    "aliased_parameters",
    "joined",
    "map_chunks",
    "select",
]


class Job:
    """The estimator of `oj.fit`, set up for `count` data sets of about `size` rows each.

    Args:
        model: A layout, or the likelihood of a variant of one, which takes no penalty.
        longest: The most rows of any data set, if they differ.
        varying: If the data sets are `Replicates` of the same rows, theirs.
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
        self.size, self._varying = max(size, 1), varying
        careful = isinstance(model, Layout) and settings.firth
        self._plan = partial(
            plan_for,
            self.likelihood,
            longest or size,
            count,
            None if careful else varying,
            one_off,
            typical=self.size,
        )
        plan = self._plan()
        if isinstance(model, Layout):
            self.estimator = settings.estimator(model, plan)
        else:
            self.estimator = Estimator(model, plan, settings.constrain)
        self._follow(plan)

    @property
    def takes_all_at_once(self) -> bool:
        """Would a pilot, or a job for each class of sizes, only add calls and compilations?"""
        return not self.estimator.plan.on_cpu

    @property
    def is_resident(self) -> bool:
        """Are the data sets many replicates, which one program draws, starts and fits?"""
        return self.estimator.resident is not None

    @property
    def details_are_cheap(self) -> bool:
        """Would `detailed` fits cost no further transfers?"""
        return not self.is_resident or self.estimator.plan.on_cpu

    def solve(
        self,
        batch: Batch | Replicates,
        *,
        start: np.ndarray | Guess | None = None,
        fixed: np.ndarray | None = None,
        penalty: Quadratic | None = None,
        local: bool = False,
        detailed: bool = False,
    ) -> Solution:
        """Fit each data set. The arrays have a row for each, or one for all: see `Overrides`."""
        resident = self.is_resident
        if isinstance(batch, Batch) and (resident or isinstance(start, Guess)):
            batch = Replicates.of(batch, self._varying or ())
        overrides = Overrides(start, fixed, penalty, local, detailed)
        solution = self.solve_in_full(batch, overrides)._replace(standard=None)
        # A view would keep all of the kernel's output alive.
        return solution if resident else jax.tree.map(np.copy, solution)

    def solve_in_full(self, batch: Batch | Replicates, overrides: Overrides) -> Solution:
        """With the standard coordinates. When a device runs out of memory, its calls are halved."""
        estimator = self.estimator
        try:
            return solve(estimator, batch, overrides)
        except Exception as error:
            if not (resources.is_out_of_memory(error) and estimator.plan.memory):
                raise
            smaller = self._plan(memory=estimator.plan.memory / 2)
            if smaller.memory >= estimator.plan.memory:
                raise
        self._follow(smaller)
        return self.solve_in_full(batch, overrides)

    def score_statistics(
        self, batch: Batch | Replicates, params: np.ndarray, fixed: np.ndarray | None = None
    ) -> np.ndarray:
        """U' H^- U at each data set's parameters, for those that are not `fixed`."""
        estimator, batch = self.estimator, batch if isinstance(batch, Batch) else batch.batch()
        if estimator.resident is not None:
            estimator = estimator.for_remainder(self.size, len(batch))
        return score_statistics(estimator, batch, params, fixed)

    def _follow(self, plan: ExecutionPlan) -> None:
        resident = Resident(plan) if plan.route is Route.RESIDENT else None
        self.estimator = self.estimator._replace(plan=plan, resident=resident)

    def map[Result](self, function: Callable[[range], Result], numbers: range) -> Iterator[Result]:
        """The function's result for each chunk of the data sets' numbers, in order."""
        return map_chunks([(self, function, numbers)])


def aliased_parameters(layout: Layout, batch: Batch) -> np.ndarray:
    """Those whose columns an unpenalised fit to one data set would drop."""
    estimator = Job(layout, Settings(), 1, int(batch.sizes[0])).estimator
    rows, free = batch.rectangle(np.arange(1)), np.ones((1, layout.likelihood.size), bool)
    with np.errstate(all="ignore"):
        return whiten(estimator, rows, free, linear=False).aliased[0]


def map_chunks[Result](
    work: Sequence[tuple[Job, Callable[[range], Result], range]],
) -> Iterator[Result]:
    """`Job.map` for several jobs, whose chunks share the threads."""
    calls = []
    for job, function, numbers in work:
        step = max(1, job.estimator.plan.chunk_size(len(numbers), job.size))
        calls += [(function, numbers[i : i + step]) for i in range(0, len(numbers), step)]
    limits = filter(None, (job.estimator.plan.feeding_threads for job, *_ in work))
    return resources.spread(lambda call: call[0](call[1]), calls, min(limits, default=None))
