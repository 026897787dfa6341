"""Fitting one design."""

from dataclasses import replace
from typing import TypeVar

import jax
import numpy as np

from ordjax.design.design import Design, build
from ordjax.design.frames import Numbers
from ordjax.design.groups import patterns
from ordjax.engine.batch import Batch
from ordjax.engine.plan import plan_for
from ordjax.engine.solve import solve
from ordjax.engine.task import Solution
from ordjax.fitting.covariance import Covariance
from ordjax.fitting.diagnosis import diagnose
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.scores import sandwich
from ordjax.fitting.settings import INDEPENDENT, Sampling, Settings
from ordjax.models import Model

Result = TypeVar("Result", bound=Fitted)


def solve_one(design: Design, settings: Settings) -> Solution:
    """The solution without its axis of lanes."""
    batch = collapsed(design)
    task = settings.task(design.layout, plan_for(design.layout.likelihood, int(batch.sizes[0]), 1))
    return jax.tree.map(lambda array: array[0], solve(task, batch))


def collapsed(design: Design, from_rows: int = 20_000) -> Batch:
    """The data as one lane, with equal rows merged into counts if that leaves few."""
    columns = list({id(column): column for column in design.x}.values()) + list(design.y)
    sample = np.arange(0, design.size, design.size // 2000 + 1)
    if 16 * design.layout.likelihood.band > design.size >= from_rows:
        # In order, the rows reach their many levels' sums without leaving the cache.
        order = np.argsort(design.y[0])
        weights = None if design.weights is None else design.weights[order]
        return Batch.single([column[order] for column in design.x], design.y[:, order], weights)
    if (
        design.size < from_rows
        or len(patterns((c[sample] for c in columns), len(sample))[1]) > len(sample) / 2
    ):
        return Batch.single(design.x, design.y, design.weights)
    codes, first = patterns(columns, design.size)
    return Batch.single(
        [column[first] for column in design.x],
        design.y[:, first],
        np.bincount(codes, design.weights).astype(float),
    )


def fit_design(
    kind: type[Result], design: Design, settings: Settings, sampling: Sampling = INDEPENDENT
) -> Result:
    """Fit without warning. The notes past the design's are the ones to warn of."""
    solution = solve_one(design, settings)
    assert solution.standard is not None
    notes = design.notes + diagnose(design.layout, solution)
    fit = kind(design, settings, solution, notes, Covariance.of(solution.standard), sampling)
    if not sampling.robust:
        return fit
    covariance, se = sandwich(fit)
    return replace(
        fit,
        covariance=covariance,
        solution=solution._replace(se=np.where(np.isnan(solution.se), np.nan, se)),
    )


def refit(fit: Fitted, model: Model) -> Fitted:
    """Another model of the same rows, with ordinary standard errors."""
    weights = {"": Numbers(fit.design.among_all(fit.design.frequencies(), 0))}
    return fit_design(
        Fitted, build(model, fit.design.frame, weights), Settings(fit.settings.constrain)
    )
