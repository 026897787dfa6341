"""The choices of a fit that its refits inherit."""

from typing import Any, NamedTuple

from ordjax.design.layout import Layout
from ordjax.engine.plan import Plan
from ordjax.engine.task import Task


class Settings(NamedTuple):
    constrain: bool = True
    penalty: Any = None

    def task(self, layout: Layout, plan: Plan) -> Task:
        return Task(layout.likelihood, plan, self.constrain, layout.preference)
