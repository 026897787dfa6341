"""The backend of models with random effects."""

from copy import copy
from typing import Any, Self

import numpy as np

from ordjax.backend import resources
from ordjax.backend.batch import Batch, joined, select
from ordjax.backend.marginal.crossed import Crossed
from ordjax.backend.marginal.grouped import GroupedRows
from ordjax.backend.marginal.laplace import Laplace
from ordjax.backend.marginal.nested import Nested
from ordjax.backend.marginal.quadrature import ROUGH, Quadrature
from ordjax.backend.problem import Problem, SolveResult
from ordjax.backend.rounds import maximise_in_rounds
from ordjax.backend.rowwise import slack_by_part
from ordjax.core.coordinates import Coordinates
from ordjax.core.derivatives import Derivatives
from ordjax.core.hermite import ERROR, RULES
from ordjax.core.information import Information
from ordjax.core.likelihood import Likelihood
from ordjax.core.newton import Precision, Status

_ROUGH, _FINE = Precision(0.05, 0), Precision(2e-4, 2 * ERROR)
"""The nodes move with the parameters, so a step may seem to lose up to the integration's error."""
_NEAR = 0.1
"""A rule that is accurate at one point is taken to be so within this distance of it."""


class MarginalBackend:
    """A `Backend` that takes one problem at a time, with as many nodes as it needs."""

    def __init__(self, likelihood: Likelihood, batch: Batch, coordinates: Coordinates | None):
        self._likelihood, self._batch, self._coordinates = likelihood, batch, coordinates
        ends = np.array([[column.min(), column.max()] for column in batch.x], float)
        self.max_abs_columns = abs(coordinates.apply(ends) if coordinates else ends).max(1)
        self._is_rough = False
        self._latest: dict[int, tuple[GroupedRows, Any]] = {}

    def rough(self) -> Self:
        """The same with few nodes, which serves to come near the maximum."""
        rough = copy(self)
        rough._is_rough = True
        return rough

    def maximise(
        self, datasets: np.ndarray, problems: Problem, limit: int, measure: bool = True
    ) -> SolveResult:
        def solve(i: int) -> SolveResult:
            with np.errstate(all="ignore"):
                return self._maximise(datasets[i], select(problems, [i]), limit, measure)

        return joined(resources.spread(solve, range(len(datasets))))

    def _maximise(self, dataset: int, problem: Problem, limit: int, measure: bool) -> SolveResult:
        likelihood, level_maps = self._likelihood, select(problem.level_maps, 0)
        rows, pattern = self._grouped(dataset, level_maps)
        integral: Any = (Quadrature if rows.is_nested else Laplace)(rows, pattern)
        held = likelihood.having("effect") & ~problem.criterion.free
        problem = problem._replace(start=problem.start * ~held, guess=problem.guess * ~held)

        def search(problem: Problem, rule: int, precision: Precision) -> tuple[Any, Derivatives]:
            def evaluate(_: np.ndarray, points: np.ndarray) -> Derivatives:
                value, gradient, hessian = integral.derivatives(points[0], rule)
                none = np.empty((1, 0))
                information = Information(none, none, hessian[None, :0], -hessian[None])
                return Derivatives(np.array([value]), gradient[None], information)

            # Near the edge of the valid region, a short step is no sign of a maximum.
            strict = likelihood.can_be_invalid and not self._is_rough
            precision = precision._replace(step=Precision().step) if strict else precision
            with pattern.threads():
                return maximise_in_rounds(evaluate, problem, limit, precision)

        if held.sum() == len(rows.effects.params):  # Without effects, one node is exact.
            endpoint, derivatives = search(problem, 1, _ROUGH if self._is_rough else Precision())
        elif self._is_rough:
            endpoint, derivatives = search(problem, ROUGH, _ROUGH)
        else:
            rule, used = integral.sufficient(problem.guess[0], RULES[0]), None
            while used is None or rule not in (None, used):
                used, checked = rule or RULES[0], problem.guess
                endpoint, derivatives = search(problem, used, _FINE)
                problem = problem._replace(guess=endpoint.params)
                if abs(endpoint.params - checked).max() > _NEAR:
                    rule = integral.sufficient(endpoint.params[0], used)
            if rule is None:
                endpoint.status[:] = Status.UNFINISHED
        slack = np.full((1, likelihood.parts), np.inf)
        if measure and likelihood.can_be_invalid:
            slack[0] = slack_by_part(likelihood, endpoint.params[0], rows.x, level_maps).min(1)
        return SolveResult(endpoint, derivatives, slack)

    def _grouped(self, dataset: int, level_maps: Any) -> tuple[GroupedRows, Any]:
        """Only the latest is kept, which is enough for the many searches of a single data set."""
        key = dataset if self._batch.starts.any() else 0
        if (grouped := self._latest.get(key)) is None:
            rows = select(self._batch.dataset(dataset).rectangle(np.arange(1)), 0)
            if self._coordinates is not None:
                rows = rows._replace(x=self._coordinates.apply(rows.x))
            grouped = with_pattern(GroupedRows(self._likelihood, rows, level_maps))
            self._latest.clear()
            self._latest[key] = grouped
        return grouped


def with_pattern(rows: GroupedRows) -> tuple[GroupedRows, Any]:
    return rows, Nested(rows) if rows.is_nested else Crossed(rows)
