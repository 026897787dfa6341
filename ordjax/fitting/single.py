"""Fitting one design."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from ordjax.backend.batch import Batch, select
from ordjax.backend.plan import plan_for
from ordjax.design.design import Design, build
from ordjax.design.frames import Numbers
from ordjax.design.merging import merged
from ordjax.estimation.solution import Solution
from ordjax.estimation.solve import solve
from ordjax.fitting.covariance import Covariance
from ordjax.fitting.diagnosis import diagnose
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.sandwich import sandwich
from ordjax.fitting.settings import INDEPENDENT, Sampling, Settings
from ordjax.models import Model

Result = TypeVar("Result", bound=Fitted)


def _solve_one(design: Design, settings: Settings) -> Solution:
    """The solution without its axis of lanes."""
    x, y, weights, likelihood = design.x, design.y, design.weights, design.layout.likelihood
    if 16 * likelihood.band > design.size >= 20_000:
        # In order, the rows reach their many levels' sums without leaving the cache.
        order = np.argsort(y[0])
        x, y = [column[order] for column in x], y[:, order]
        weights = None if weights is None else weights[order]
    estimator = settings.estimator(design.layout, plan_for(likelihood, design.size, 1))
    return select(solve(estimator, Batch.single(x, y, weights)), 0)


def fit_design(
    kind: type[Result], design: Design, settings: Settings, sampling: Sampling = INDEPENDENT
) -> Result:
    """Fit without warning. The notes past the design's are the ones to warn of."""
    distinct = merged(design)
    solution = _solve_one(distinct, settings)
    assert solution.standard is not None
    notes = design.notes + diagnose(design.layout, solution)
    fit = kind(
        design, settings, solution, notes, Covariance.of(solution.standard), sampling, distinct
    )
    if not sampling.robust:
        return fit
    covariance, se = sandwich(fit)
    return replace(
        fit,
        covariance=covariance,
        solution=solution._replace(se=np.where(np.isnan(solution.se), np.nan, se)),
    )


def refit(fit: Fitted, model: Model, sampling: Sampling = INDEPENDENT) -> Fitted:
    """Another model of the same rows."""
    weights = {"": Numbers(fit.design.among_all(fit.design.frequencies(), 0))}
    design = build(model, fit.design.frame, weights)
    return fit_design(Fitted, design, Settings(fit.settings.constrain), sampling)
