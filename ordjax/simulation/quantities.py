"""What a study's fits estimate: parameters, odds ratios, probabilities or any function."""

from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.design.design import stacked
from ordjax.design.frames import Frame
from ordjax.design.layout import Layout
from ordjax.design.names import cell_names, cut_names, names
from ordjax.errors import ModelError, OrdjaxError, without_warnings
from ordjax.fitting.between import Between
from ordjax.fitting.jobs import NOT_CONVERGED, Solution
from ordjax.fitting.many_estimates import linear_functions, probabilities_of_each, standard_errors
from ordjax.fitting.user_functions import Function, linearise
from ordjax.inference.odds import cut_effects
from ordjax.refits.blocks import Block
from ordjax.refits.fits import Fits
from ordjax.results import Fit
from ordjax.simulation.scenario import Scenario


class Run(NamedTuple):
    """One analysis model on one scenario."""

    scenario: Scenario
    layout: Layout
    true: np.ndarray
    named_parts: set[str]
    """As in `TrueValues`."""
    solution: Solution
    lr: np.ndarray | None
    """For each replicate and parameter, the p-value of its likelihood ratio test."""
    detailed: Callable[[], Solution]
    """With the covariances, which an accelerator sends only on request."""
    df_residual: np.ndarray | None
    between: Between
    own_fit: Callable[[int], Fit]
    """A replicate's, by its number."""
    replicates: pd.Index

    @property
    def fits(self) -> Fits:
        block = Block.of(self.layout, self.solution, self.replicates)
        return Fits([block._replace(df_residual=self.df_residual, between=self.between)])

    @property
    def stated(self) -> dict[str, float]:
        return dict(zip(names(self.layout), self.true, strict=True))


class Quantities(NamedTuple):
    """The estimates and their errors are (replicates, quantities)."""

    labels: list[Any]
    true: np.ndarray
    estimates: np.ndarray
    se: np.ndarray
    effects: Any = False
    """Which are log odds ratios or other coefficients, to which a margin applies."""
    own: Any = None
    """The lower and upper limits and the p-values, if a function gives them itself."""
    df: Any = np.inf
    """What each one's t reference owes to the groups of random effects."""


def quantities(run: Run, of: str | Function, data: Any) -> Quantities:
    """`of` and `data` are as for `Study.summary`."""
    if callable(of):
        return _function(run, of)
    if of == "odds_ratios":
        return _log_odds_ratios(run)
    if of == "probabilities":
        return _probabilities(run, data)
    effects = run.layout.likelihood.on_covariates
    (estimates, se), df = (run.solution.params, run.solution.se), run.between.parameter_df()
    return Quantities(names(run.layout), run.true, estimates, se, effects, df=df)


def _nothing(run: Run) -> Quantities:
    return Quantities([], np.empty(0), *np.empty((2, len(run.solution.se), 0)))


def _log_odds_ratios(run: Run) -> Quantities:
    truth, layout, solution = run.scenario.truth, run.layout, run.detailed()
    if not (truth.likelihood.has_odds_ratios and layout.likelihood.has_odds_ratios):
        raise ModelError(
            "Odds ratios need the logit link without scale terms, in the truth and the analysis."
        )
    labels, true, estimates, se, df = [], [], [], [], []
    for part, outcome in enumerate(layout.outcomes):
        true_effects = cut_effects(truth.layout, truth.layout.part(outcome.name), truth.kept)
        prefix = f"{outcome.name}:" if len(layout.outcomes) > 1 else ""
        for column, effect in cut_effects(layout, part).items():
            labels += [f"{prefix}{column}[{cut}]" for cut in cut_names(outcome.levels)]
            known = column in true_effects and outcome.name in run.named_parts
            true.append(true_effects[column].at(truth.point) if known else effect.at(run.true))
            values, errors = linear_functions(solution, effect.weights, effect.positions)
            estimates.append(values)
            se.append(errors)
            df += [run.between.parameter_df()[effect.positions].min()] * values.shape[1]
    if not labels:
        return _nothing(run)
    return Quantities(
        labels, np.concatenate(true), np.hstack(estimates), np.hstack(se), True, df=np.array(df)
    )


def _probabilities(run: Run, data: Any) -> Quantities:
    scenario, layout, truth = run.scenario, run.layout, run.scenario.truth
    if data is None and truth.layout.factors:  # The probabilities are those of any group.
        read = [
            name
            for name in scenario.covariates
            if name in truth.layout.covariates | layout.covariates
        ]
        data = scenario.covariates[read].drop_duplicates()[: None if read else 1]
    frame = Frame(scenario.covariates if data is None else data)
    cells = cell_names(layout).tolist()
    if any(outcome.name in layout.covariates for outcome in truth.layout.outcomes):
        return _nothing(run)  # The model's probabilities are conditional on the other outcome.
    count = len(frame) * len(cells)
    if count > 1000 or layout.many_levels:
        raise ModelError(
            f"That is {count:,} probabilities. Give a few rows of covariates as data=."
        )
    table = scenario.probabilities(frame).to_numpy().reshape(len(frame), *truth.likelihood.levels)
    modelled_axes = [1 + truth.layout.part(outcome.name) for outcome in layout.outcomes]
    true = np.einsum(table, range(table.ndim), [0, *modelled_axes]).ravel()

    if layout.factors:
        values, se = _averaged_probabilities(run, frame, count)
    else:
        x = stacked(layout.code_frame(frame), len(frame))
        values, se = probabilities_of_each(layout.likelihood, run.detailed(), x)
    labels = []
    for i in range(len(frame)):
        where = ", ".join(f"{name}={frame.series(name).iloc[i]}" for name in layout.covariates)
        labels += [f"P({cell} | {where})" if where else f"P({cell})" for cell in cells]
    return Quantities(labels, true, values, se, df=run.between.parameter_df()[0])


def _averaged_probabilities(run: Run, frame: Frame, count: int) -> np.ndarray:
    """Over random effects, with their errors, from each replicate's own fit."""
    table = np.full((2, len(run.replicates), count), np.nan)
    present, by_outcome = run.detailed().present, run.layout.likelihood.by_outcome
    for i in np.flatnonzero(run.solution.status < NOT_CONVERGED):
        seen = np.tile(reduce(np.kron, by_outcome(present[i])), len(frame))
        with without_warnings(), suppress(OrdjaxError):
            found = run.own_fit(run.replicates[i]).probabilities(frame.data)
            table[:, i] = 0  # A level that a replicate lacks has no probability.
            table[:, i, seen] = found[["estimate", "se"]].T
    return table


def _function(run: Run, function: Function) -> Quantities:
    # The truth goes through the function as one more replicate.
    points = np.vstack([run.solution.params, run.true])
    labels, values, gradients, read = linearise(function, pd.Index(names(run.layout)), points)
    se = standard_errors(run.detailed(), gradients[:-1], read)
    shares = np.zeros((len(labels), len(run.true)))
    if run.layout.factors:
        shares[:, read] = np.nansum((gradients[:-1] * run.solution.se[:, None, read]) ** 2, 0)
    df = run.between.df_of(shares)
    return Quantities(list(map(str, labels)), values[-1], values[:-1], se, df=df)
