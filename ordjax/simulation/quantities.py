"""What a study's fits estimate: parameters, odds ratios, probabilities or any function."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ordjax.backend import resources
from ordjax.backend.compiling import jit
from ordjax.core.likelihood import Likelihood, level_map
from ordjax.design.design import stacked
from ordjax.design.frames import Frame
from ordjax.design.layout import Layout
from ordjax.design.names import cell_names, cut_names, names
from ordjax.errors import ModelError
from ordjax.estimation.solution import Solution
from ordjax.inference.odds import by_cut, effect_weights
from ordjax.simulation.scenario import Scenario

Function = Callable[[Mapping[str, Any]], Any]


class Run(NamedTuple):
    """One analysis model on one scenario."""

    scenario: Scenario
    layout: Layout
    true: np.ndarray
    solution: Solution
    lr: np.ndarray | None
    """For each replicate and parameter, the p-value of its likelihood ratio test."""


class Quantities(NamedTuple):
    """The estimates and their errors are (replicates, quantities)."""

    labels: list[str]
    true: np.ndarray
    estimates: np.ndarray
    se: np.ndarray


def quantities(run: Run, of: str | Function, data: Any) -> Quantities:
    """`of` and `data` are as for `Study.summary`."""
    if callable(of):
        return _function(run, of)
    if of == "odds_ratios":
        return _log_odds_ratios(run)
    if of == "probabilities":
        return _probabilities(run, data)
    return Quantities(names(run.layout), run.true, run.solution.params, run.solution.se)


def _nothing(run: Run) -> Quantities:
    return Quantities([], np.empty(0), *np.empty((2, len(run.solution.se), 0)))


def _log_odds_ratios(run: Run) -> Quantities:
    truth, layout, solution = run.scenario.truth, run.layout, run.solution
    if not (truth.likelihood.has_odds_ratios and layout.likelihood.has_odds_ratios):
        raise ModelError(
            "Odds ratios need the logit link without scale terms, in the truth and the analysis."
        )
    labels, true, estimates, se = [], [], [], []
    for part, outcome in enumerate(layout.outcomes):
        true_effects = by_cut(truth, truth.part(outcome.name))
        prefix = f"{outcome.name}:" if len(layout.outcomes) > 1 else ""
        for column, (positions, weights) in effect_weights(layout, part).items():
            labels += [f"{prefix}{column}[{cut}]" for cut in cut_names(outcome.levels)]
            if column in true_effects:
                true_positions, true_weights = true_effects[column]
                true.append(true_weights @ truth.point[true_positions])
            else:
                true.append(weights @ run.true[positions])
            absent = np.isnan(solution.se[:, positions]) @ (weights != 0).T
            effects = np.nan_to_num(solution.params[:, positions]) @ weights.T
            estimates.append(np.where(absent, np.nan, effects))
            se.append(np.linalg.norm(weights @ solution.cov_factor[:, positions], axis=2))
    if not labels:
        return _nothing(run)
    return Quantities(labels, np.concatenate(true), np.hstack(estimates), np.hstack(se))


def _each_lane(compiled: Any, arrays: list[np.ndarray], per_lane: int) -> Any:
    """A compiled function's results for the arrays' last axis, in blocks of one shape."""
    count, step = arrays[0].shape[-1], max(1, min(504, 4_000_000 // per_lane))
    with resources.locally():
        blocks = (np.arange(first, first + step) % count for first in range(0, count, step))
        parts = [compiled(*(array[..., block] for array in arrays)) for block in blocks]
    return [np.concatenate(each, axis=-1)[..., :count] for each in zip(*parts, strict=True)]


def _with_errors(function: Callable[..., Any], params: Any, root: Any, *rest: Any) -> Any:
    """Values and delta-method errors, with the replicates on the last axis."""

    def one(params: Any, root: Any, *rest: Any) -> tuple[Any, Any]:
        values, derivative = jax.linearize(lambda p: jnp.ravel(function(p, *rest)), params)
        return values, jnp.linalg.norm(jax.vmap(derivative, 1)(root), axis=0)

    return jax.vmap(one, -1, -1)(params, root, *rest)


@jit
def _lane_probabilities(likelihood: Likelihood, x: Any, *lanes: Any) -> Any:
    return _with_errors(lambda p, *bounds: likelihood.probabilities(p, x, bounds).T, *lanes)


def _probabilities(run: Run, data: Any) -> Quantities:
    scenario, layout, solution = run.scenario, run.layout, run.solution
    truth, likelihood = scenario.truth, layout.likelihood
    frame = Frame(scenario.covariates if data is None else data)
    cells = cell_names(layout).tolist()
    if any(outcome.name in layout.covariates for outcome in truth.layout.outcomes):
        return _nothing(run)  # The model's probabilities are conditional on the other outcome.
    count = len(frame) * len(cells)
    if count > 1000 or likelihood.band:
        raise ModelError(
            f"That is {count:,} probabilities. Give a few rows of covariates as data=."
        )
    table = scenario.probabilities(frame).to_numpy().reshape(len(frame), *truth.likelihood.levels)
    modelled_axes = [1 + truth.part(outcome.name) for outcome in layout.outcomes]
    true = np.einsum(table, range(table.ndim), [0, *modelled_axes]).ravel()

    x = stacked(layout.code_frame(frame), len(frame))
    present = np.split(solution.present, np.cumsum(likelihood.levels)[:-1], axis=1)
    arrays = [np.nan_to_num(solution.params), np.nan_to_num(solution.cov_factor)]
    lanes = [np.moveaxis(array, 0, -1) for array in (*arrays, *map(level_map, present))]
    per_row = count * likelihood.size
    values, se = _each_lane(partial(_lane_probabilities, likelihood, x), lanes, per_row)
    values[:, (np.isnan(solution.se) & ~solution.dropped).any(1)] = np.nan

    labels = []
    for i in range(len(frame)):
        where = ", ".join(f"{name}={frame.series(name).iloc[i]}" for name in layout.covariates)
        labels += [f"P({cell} | {where})" if where else f"P({cell})" for cell in cells]
    return Quantities(labels, true, values.T, se.T)


def _function(run: Run, function: Function) -> Quantities:
    keys: list[str] = []

    def flat(vector: Any) -> Any:
        result = function(dict(zip(names(run.layout), vector, strict=True)))
        keys[:] = list(result) if isinstance(result, Mapping) else []
        return jnp.asarray(list(result.values()) if keys else result, float)

    # The truth goes through the function as one more replicate.
    params = np.vstack([run.solution.params, run.true]).T
    root = np.pad(np.nan_to_num(run.solution.cov_factor), [(0, 1), (0, 0), (0, 0)]).transpose(
        1, 2, 0
    )
    values, se = _each_lane(jit(partial(_with_errors, flat)), [params, root], root[..., 0].size)
    labels = keys or [str(i) for i in range(len(values))]
    return Quantities(labels, values[:, -1], values[:, :-1].T, se[:, :-1].T)
