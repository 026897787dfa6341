"""Which backend runs a job. `_ROUTES` is the table.

The times behind the thresholds are warm CPU times on one thread, with 5 covariates and 4 levels
unless stated. `plan_for(route=...)` forces a route. The shapes are in `cpu` and `accelerator`.
"""

import math
from collections.abc import Callable

from ordjax.backend import accelerator, cpu, resources
from ordjax.backend.padding import Padding, pad, split
from ordjax.backend.plan import ExecutionPlan, Route
from ordjax.backend.replicates import OUTCOMES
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


class _Job:
    """The arguments of `plan_for`, and what routing asks of them."""

    def __init__(self, model: Likelihood, size: int, count: int, refits: bool, one_off: bool):
        self.likelihood, self.size, self.count = model, size, count
        rows, one_outcome = size * count, model.association is None
        self.devices = resources.devices(rows)
        # A band's solve takes a trip per level, and random effects are integrated in NumPy.
        if model.effects or (model.band and not resources.are_cpus(self.devices)):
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
            self.is_small and resources.are_cpus(self.devices)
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
    Route.ACCELERATOR: lambda job: not resources.are_cpus(job.devices),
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
    route = route or next(route for route, applies in _ROUTES.items() if applies(job))
    match route:
        case Route.RESIDENT:
            plan = _resident(job, varying or (), memory)
        case Route.ACCELERATOR:
            plan = _on_accelerator(job, pad(likelihood, job.is_small), typical or size, memory)
        case Route.IN_STEP:
            plan = cpu.in_step(pad(likelihood, job.is_small), size, job.devices)
        case Route.NUMPY | Route.SHARDED:  # The first needs a kernel too, for Firth's fits.
            plan = _in_turn(job, job.is_small)
        case _:
            plan = _in_turn(job, route is Route.PADDED)
    # These leave whatever is singular to the plan `for_remainder`. Of tiny data sets, many are.
    leaves = route in (Route.RESIDENT, Route.ACCELERATOR) or (route is Route.IN_STEP and size > 64)
    damped = not (leaves and likelihood.is_concave)
    return plan._replace(route=route, config=plan.config._replace(damped=damped))


def for_remainder(plan: ExecutionPlan, size: int, count: int) -> ExecutionPlan:
    """The plan for the `count` data sets of `size` rows that a first pass leaves over.

    Their shapes change from stage to stage, and the host does much of their work, so they run
    on its CPU.
    """
    if plan.on_cpu and plan.route is not Route.RESIDENT and plan.config.damped:
        return plan
    with resources.using(plan.devices if plan.on_cpu else [resources.host()]):
        return plan_for(plan.padding.original, size, min(count, IN_STEP_COUNT - 1))


def _in_turn(job: _Job, small: bool) -> ExecutionPlan:
    return cpu.in_turn(pad(job.likelihood, generously=small), job.size, job.devices, small)


def _resident(job: _Job, varying: tuple[int, ...], memory: float | None) -> ExecutionPlan:
    """Replicates that share y get their Hessians from one matrix product for a whole group."""
    columns, on_cpu = (
        tuple(row for row in varying if row != OUTCOMES),
        resources.are_cpus(job.devices),
    )
    padding, size = split(job.likelihood, columns), job.size
    together = OUTCOMES not in varying and job.few_parameters
    together &= size <= SHARED_SIZE or not on_cpu
    if on_cpu:
        plan = cpu.resident(padding, size, job.devices, together, job.is_many_and_short)
    else:
        plan = _on_accelerator(job, padding, size, memory, resident=True)
    config = plan.config._replace(varying_columns=columns if together else None)
    return plan._replace(config=config, rows=math.ceil(plan.longest / config.block) * config.block)


def _on_accelerator(
    job: _Job, padding: Padding, typical: int, memory: float | None, resident: bool = False
) -> ExecutionPlan:
    budget = memory or resources.device_memory(job.devices[0]) / (2 * accelerator.FEEDING_THREADS)
    config, capacity, rows, memory = accelerator.shapes(
        padding.likelihood, job.size, typical, job.count, len(job.devices), budget, resident
    )
    return ExecutionPlan(
        config, capacity, rows, job.devices, padding, memory=memory, longest=job.size
    )
