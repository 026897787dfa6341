"""Fitting one design."""

import jax

from ordjax.design.design import Design
from ordjax.engine.batch import Batch
from ordjax.engine.plan import plan_for
from ordjax.engine.solve import solve
from ordjax.engine.task import Options, Solution
from ordjax.fitting.settings import Settings


def solve_one(design: Design, settings: Settings, options: Options = Options()) -> Solution:  # noqa: B008
    """The solution without its axis of lanes."""
    task = settings.task(design.layout, plan_for(design.layout.likelihood, design.size, 1))
    solution = solve(task, Batch.single(design.x, design.y, design.weights), options)
    return jax.tree.map(lambda array: array[0], solution)
