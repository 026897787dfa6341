"""What estimation does for random effects: their starts, their boundary and their report."""

from typing import Any

import numpy as np

from ordjax.backend.problem import Problem
from ordjax.core.effects import Effects
from ordjax.core.likelihood import Likelihood
from ordjax.core.links import LINKS
from ordjax.estimation import tolerances
from ordjax.estimation.solution import BOUNDARY, CONVERGED, Solution, row_squares


def from_fixed_fit(likelihood: Likelihood, backend: Any, problems: Problem) -> Problem:
    """Guess from the fit without effects, and then from a rough fit with them."""
    criterion, datasets = problems.criterion, np.arange(len(problems.start))
    fixed = criterion._replace(free=criterion.free & ~likelihood.having("effect"))
    end = backend.maximise(datasets, problems._replace(criterion=fixed), 2, False).endpoint
    # The effects take a part of the latent variance, which stretches the rest.
    stretch = np.where(likelihood.marginal & ~likelihood.having("scale"), np.hypot(1, _SHARE), 1)
    guess = off_zero(likelihood, (end.params + np.nan_to_num(end.step)) * stretch, _SHARE)
    end = backend.rough().maximise(datasets, problems._replace(guess=guess), 8, False).endpoint
    return problems._replace(guess=off_zero(likelihood, end.params + np.nan_to_num(end.step)))


_SHARE = 0.6
"""A first guess at an effect's standard deviation, as a share of the link's own."""


def off_zero(likelihood: Likelihood, params: np.ndarray, least: float = 0.02) -> np.ndarray:
    """With no diagonal entry of L at zero, where its gradient is zero whatever the data are."""
    if (effects := likelihood.effects) is None:
        return params
    params = params.copy()
    seen = set()
    for param, part, effect in np.transpose([effects.params, effects.parts, effects.effect])[
        effects.is_sd
    ]:
        floor = least * LINKS[likelihood.margins[part].link].quantile(np.array(0.84), np)
        floor /= 3 if (part, effects.factors[effect]) in seen else 1  # Slopes tend to vary less.
        seen.add((part, effects.factors[effect]))
        params[:, param] = np.copysign(np.maximum(abs(params[:, param]), floor), params[:, param])
    return params


def as_reported(effects: Effects, solution: Solution, largest: np.ndarray) -> Solution:
    """With standard deviations and correlations in place of L, which `point` keeps.

    An entry of L is zero if it moves no row's predictor by more than a trifle: `largest` is each
    column's largest absolute value. A fit whose L is singular lies on the boundary.
    """
    params, is_effect = list(effects.params), np.zeros(solution.point.shape[1], bool)
    is_effect[params] = True
    point, diagonal = solution.point.copy(), np.array(params)[effects.is_sd]
    point[:, params] *= (
        abs(point[:, params]) * largest[list(effects.columns)] > tolerances.NO_EFFECT
    )
    values, cov_factor = effects.reported(point, solution.cov_factor)
    at_edge = np.where(effects.is_sd, values[:, params] == 0, ~(abs(values[:, params]) < 1 - 1e-12))
    se = np.sqrt(row_squares(cov_factor))
    se[:, params] = np.where(at_edge, np.nan, se[:, params])
    # An infinite entry leaves nothing to say of its effect.
    lost = effects.root((np.isnan(solution.params) & ~solution.dropped) * 1.0).any(-1)
    values[:, params] = np.where(
        lost[:, effects.effect] | lost[:, effects.normal], np.nan, values[:, params]
    )
    singular = ((point == 0) & ~solution.dropped)[:, diagonal].any(1)
    return solution._replace(
        params=np.where(is_effect, values, solution.params),
        se=np.where(
            is_effect & ~np.isnan(solution.se), np.where(np.isnan(values), np.nan, se), solution.se
        ),
        point=point,
        status=np.where(singular & (solution.status == CONVERGED), BOUNDARY, solution.status),
        cov_factor=np.nan_to_num(cov_factor, posinf=0, neginf=0),
    )
