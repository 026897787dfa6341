"""The backend of models with random effects."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np

from ordjax.backend import resources
from ordjax.backend.batch import Batch, joined, select
from ordjax.backend.marginal.crossed import Crossed
from ordjax.backend.marginal.grouped import GroupedRows
from ordjax.backend.marginal.laplace import Laplace
from ordjax.backend.marginal.nested import Nested
from ordjax.backend.marginal.pivoting import (
    Order,
    best_order,
    converted,
    own_order,
    pivoted,
    restored,
)
from ordjax.backend.marginal.quadrature import ROUGH, Counts, Quadrature
from ordjax.backend.numpy_backend import NumpyBackend
from ordjax.backend.problem import Problem, SolveResult
from ordjax.backend.rounds import maximise_in_rounds
from ordjax.backend.rowwise import slack_by_part
from ordjax.core.coordinates import Coordinates
from ordjax.core.derivatives import Derivatives
from ordjax.core.hermite import ERROR, RULES
from ordjax.core.information import Information
from ordjax.core.likelihood import Likelihood
from ordjax.core.newton import NewtonResult, Precision, Status

_ROUGH, _FINE = Precision(0.05, 0), Precision(2e-4, 2 * ERROR)
"""The nodes move with the parameters, so a step may seem to lose up to the integration's error."""
_NEAR = 0.1
"""A rule that is accurate at one point is taken to be so within this distance of it."""
_STINT = 8
"""Evaluations, after which the rule is looked at again."""


class MarginalBackend:
    """A `Backend` that takes one problem at a time, with as many nodes as it needs."""

    def __init__(self, likelihood: Likelihood, batch: Batch, coordinates: Coordinates | None):
        self._likelihood, self._batch, self._coordinates = likelihood, batch, coordinates
        ends = np.array([[column.min(), column.max()] for column in batch.x], float)
        self.max_abs_columns = abs(coordinates.apply(ends) if coordinates else ends).max(1)
        self._is_rough = False
        self._latest: dict[Any, Any] = {}

    def rough(self) -> Self:
        """The same with few nodes, which serves to come near the maximum."""
        rough = copy(self)
        rough._is_rough = True
        return rough

    def maximise(
        self, datasets: np.ndarray, problems: Problem, limit: int, measure: bool = True
    ) -> SolveResult:
        # An integral remembers its modes, so only a lone problem may take over the last one.
        integral = partial(self._integral, fresh=len(datasets) > 1)

        def solve(i: int) -> SolveResult:
            with np.errstate(all="ignore"):
                return self._maximise(integral, datasets[i], select(problems, [i]), limit, measure)

        return joined(resources.spread(solve, range(len(datasets))))

    def _maximise(
        self,
        integral: Callable[..., Any],
        dataset: int,
        problem: Problem,
        limit: int,
        measure: bool,
    ) -> SolveResult:
        likelihood, level_maps = self._likelihood, select(problem.level_maps, 0)
        held = likelihood.having("effect") & ~problem.criterion.free
        problem = problem._replace(start=problem.start * ~held, guess=problem.guess * ~held)
        if held.sum() == likelihood.having("effect").sum():  # Then there is nothing to integrate.
            plain = NumpyBackend(likelihood, self._batch.dataset(dataset), self._coordinates)
            return plain.maximise(np.arange(1), problem, limit, measure)
        search = _Search(likelihood, partial(integral, dataset, level_maps), problem, limit)
        # Near the edge of the valid region, a short step is no sign of a maximum.
        precision = _FINE._replace(step=Precision().step) if likelihood.can_be_invalid else _FINE
        precision = _ROUGH if self._is_rough else precision
        if self._is_rough:
            endpoint, derivatives = search.run((ROUGH,), limit, precision)
        else:
            endpoint, derivatives = search.refined(limit, precision)
        slack = np.full((1, likelihood.parts), np.inf)
        if measure and likelihood.can_be_invalid:
            x = search.integral.rows.x
            slack[0] = slack_by_part(likelihood, endpoint.params[0], x, level_maps).min(1)
        return SolveResult(endpoint, derivatives, slack)

    def _integral(self, dataset: int, level_maps: Any, order: Order, fresh: bool) -> Any:
        """Only the latest is kept, which is enough for the many searches of a single data set."""
        key = dataset if self._batch.starts.any() else 0, order
        if (latest := self._latest.get(key)) is None:
            given = select(self._batch.dataset(dataset).rectangle(np.arange(1)), 0)
            if self._coordinates is not None:
                given = given._replace(x=self._coordinates.apply(given.x))
            rows, pattern = with_pattern(
                GroupedRows(pivoted(self._likelihood, order), given, level_maps)
            )
            kind: Any = Quadrature if rows.is_nested else Laplace
            latest = kind(rows, pattern)
            self._latest.clear()
            self._latest[key] = latest
        return type(latest)(latest.rows, latest.pattern) if fresh else latest


class _Search:
    """Newton's method on one problem. Its pivots and its rule follow the parameters."""

    def __init__(
        self, likelihood: Likelihood, integral: Callable[[Order], Any], problem: Problem, limit: int
    ) -> None:
        assert likelihood.effects is not None
        self._effects, self._integral_for, self._problem = likelihood.effects, integral, problem
        params, (free, _, _, penalty, *_) = self._effects.params, problem.criterion
        self._can_pivot = limit > 1 and free[0, params].all() and not penalty[0, params].any()
        self._order: Order = ()
        self._move_to(problem.guess)

    def refined(self, limit: int, precision: Precision) -> tuple[NewtonResult, Derivatives]:
        """In stints. Those that prove to have had too few nodes do not count against the limit."""
        rule, checked, spent = self.integral.sufficient(self._guess[0]), self._guess, 0
        while True:
            used = rule or RULES[:1]
            endpoint, derivatives = self.run(used, min(limit, _STINT) if rule else 1, precision)
            self._move_to(endpoint.params)
            if rule and abs(abs(self._guess) - abs(checked)).max() > _NEAR:
                rule, checked = self.integral.sufficient(self._guess[0], max(used)), self._guess
            if rule and np.greater(rule, used).any():
                rule = tuple(np.maximum(rule, used).tolist())
                continue
            spent += endpoint.iterations[0]
            if not rule or endpoint.status[0] != Status.UNFINISHED or spent >= limit:
                status = endpoint.status if rule else np.array([Status.UNFINISHED], np.int32)
                return endpoint._replace(status=status, iterations=np.array([spent])), derivatives

    def run(
        self, rule: Counts, limit: int, precision: Precision
    ) -> tuple[NewtonResult, Derivatives]:
        """The derivatives stay in the order of the pivots."""
        problem = self._problem._replace(start=self._start, guess=self._guess)
        with self.integral.pattern.threads():
            evaluate = partial(_derivatives, self.integral, rule)
            endpoint, derivatives = maximise_in_rounds(evaluate, problem, limit, precision)
        return restored(endpoint, self.integral.rows.effects, self._effects), derivatives

    def _move_to(self, params: np.ndarray) -> None:
        effects = self._effects
        order = best_order(effects, params[0]) if self._can_pivot else own_order(effects)
        if order != self._order:
            self.integral, self._order = self._integral_for(order), order
        self._start, self._guess = (
            converted(each, effects, self.integral.rows.effects, order)
            for each in (self._problem.start, params)
        )


def _derivatives(integral: Any, rule: Counts, _: np.ndarray, points: np.ndarray) -> Derivatives:
    value, gradient, hessian = integral.derivatives(points[0], rule)
    none = np.empty((1, 0))
    information = Information(none, none, hessian[None, :0], -hessian[None])
    return Derivatives(np.array([value]), gradient[None], information)


def with_pattern(rows: GroupedRows) -> tuple[GroupedRows, Any]:
    return rows, Nested(rows) if rows.is_nested else Crossed(rows)
