"""Cross-validation, and the choice of a penalty's strength."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from ordjax.design.names import cell_names
from ordjax.errors import ModelError, as_seed, checks_keywords, choose, counted, warn
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.held_out import loglik_under_refit, probabilities_under_refit
from ordjax.fitting.jobs import (
    BOUNDARY,
    Batch,
    Job,
    Quadratic,
    Solution,
    aliased_parameters,
    joined,
    select,
)
from ordjax.fitting.quantity import Gap
from ordjax.fitting.settings import Settings
from ordjax.fitting.single import fit_design
from ordjax.inference.predictions import by_reported_cell
from ordjax.inference.tables import explain
from ordjax.penalties import Ridge, Smooth
from ordjax.refits import resampling
from ordjax.refits.blocks import Block
from ordjax.refits.fits import Fits


def _folds(fit: Fitted, folds: int, seed: int, cluster: Any) -> tuple[np.ndarray, np.ndarray]:
    """The weights (folds, rows) to train on and to test on. Each level is dealt out evenly."""
    units = resampling.units(fit, "Cross-validation", cluster, merge=False)
    rng = np.random.default_rng(seed)
    if not (isinstance(folds, Integral) and 2 <= folds <= units.copies.sum()):
        raise ModelError(
            f"folds must be from 2 to the {units.copies.sum():,} rows or clusters, not {folds!r}."
        )
    level = np.zeros_like(units.copies) if units.clustered else fit.design.y[0]
    order = rng.permutation(len(units.copies))
    order = order[np.argsort(level[order], kind="stable")]
    ends = np.cumsum(units.copies[order])
    held = np.empty((folds, len(order)))
    held[:, order] = np.diff((ends + np.arange(folds)[:, None]) // folds, prepend=0)
    # A count dealt out evenly would make each fold a copy of the others, and so easy to predict.
    for rows in np.split(order, np.flatnonzero(np.diff(level[order])) + 1):
        if len(rows) > 1 and (counts := units.copies[rows]).max() > 1:
            table = scipy.stats.random_table(held[:, rows].sum(1), counts, seed=rng)
            held[:, rows] = table.rvs()
    return units.weights(units.copies - held), units.weights(held)


def _refits(
    fit: Fitted,
    weights: np.ndarray,
    strengths: np.ndarray | None = None,
    unit: Ridge | Smooth | None = None,
) -> Solution:
    """The fit under each row of weights, at each strength of a penalty in turn."""
    design = fit.design
    settings = fit.settings if unit is None else Settings(fit.settings.constrain, unit)

    count = len(weights) * (1 if strengths is None else len(strengths))
    job, penalty = Job(fit.layout, settings, count, design.size), settings.quadratic(fit.layout)
    aliased = np.zeros(fit.likelihood.size, bool)
    if strengths is not None and not strengths.all():  # No penalty tells those columns apart.
        aliased = aliased_parameters(fit.layout, fit.batch())

    def refit(numbers: range) -> Solution:
        strength, fold = np.divmod(numbers, len(weights))
        arguments = fit.near
        if strengths is not None and penalty is not None:
            matrix = penalty.matrix * strengths[strength, None, None]
            fixed = aliased & (strengths[strength, None] == 0)
            arguments = {"penalty": Quadratic(matrix, penalty.linear_term), "fixed": fixed}
        batch = Batch.repeated(design.x, design.y, weights[fold].ravel(), len(fold))
        return job.solve(batch, detailed=True, **arguments)._replace(cov_factor=None)

    return joined(job.map(refit, range(count)))


def _usable(fit: Fitted, refits: Solution) -> list[int]:
    """The refits that can predict their folds."""
    if (lost := (refits.aliased & fit.kept).any(1)).any():
        warn(
            f"{counted(lost.sum(), 'fold is', 'folds are')} NaN, for rows that the other folds "
            "cannot estimate, such as all the rows of a factor's level. Merge rare levels, or add "
            "a ridge penalty."
        )
    return np.flatnonzero((refits.status <= BOUNDARY) & ~lost).tolist()


def _held_out(fit: Fitted, refits: Solution, weights: np.ndarray) -> np.ndarray:
    """Each refit's log-likelihood of its fold: NaN if it cannot say, -inf if it rules a row out."""
    loglik = np.full(len(refits.status), np.nan)
    for i in _usable(fit, refits):
        rows = np.flatnonzero(fold := weights[i % len(weights)])
        loglik[i] = loglik_under_refit(fit, select(refits, i), rows, fold[rows])
    return loglik


def _predictions(fit: Fitted, refits: Solution, weights: np.ndarray, seed: int) -> pd.DataFrame:
    """A row whose observations lie in several folds gets the prediction of one, drawn at random.

    Their mean would keep only what tells against the row's own outcome, and so rank it last.
    """
    design, ends = fit.design, weights.cumsum(0)
    fold = (ends <= ends[-1] * np.random.default_rng([seed, 1]).random(design.size)).sum(0)
    table, usable = np.full((design.size, fit.likelihood.cells), np.nan), _usable(fit, refits)
    for i in np.intersect1d(usable, fold):
        rows = np.flatnonzero(fold == i)
        table[rows] = probabilities_under_refit(fit, select(refits, i), rows)
    invalid = np.isnan(table[:, 0]) & np.isin(fold, usable)
    explain(Gap.INVALID * invalid, design.kept(design.frame.index), "rows")
    table = by_reported_cell(fit.layout.outcomes, table)
    return pd.DataFrame(design.among_all(table), design.frame.index, cell_names(fit.layout))


@checks_keywords
def cross_validate(
    fit: Fitted,
    folds: int = 10,
    seed: int | None = None,
    *,
    cluster: Any = None,
    predictions: bool = False,
) -> pd.DataFrame:
    """Each fold's log-likelihood under the fit to the others, its size, and that fit's status.

    It is NaN where that fit failed. A level that the other folds lack, as most of a continuous
    outcome's are, is scored with the nearest lower level that they have. With random effects, a
    fold holds whole groups, and its likelihood and predictions are averaged over their effects.

    With `predictions`, the result is instead a table like `predict`'s, of each row's probabilities
    under the fit without its fold. `fit.metrics(predictions=...)` scores it.
    """
    train, test = _folds(fit, folds, stream := as_seed(seed), cluster)
    solution = _refits(fit, train)
    fits = Fits([Block.of(fit.layout, solution, pd.RangeIndex(folds, name="fold"), fit.kept)])
    fits.warn_of_failures()
    if predictions:
        return _predictions(fit, solution, test, stream)
    loglik = _held_out(fit, solution, test)
    return pd.DataFrame({"loglik": loglik, "nobs": test.sum(1), "status": fits.status})


class PenaltyPath(NamedTuple):
    """Fits at several strengths of a penalty."""

    params: pd.DataFrame
    table: pd.DataFrame
    """Each strength's status, loglik, effective df and aic, and cv_loglik if cross-validated."""
    best: Any
    """The fit at the best strength."""


@checks_keywords
def penalty_path(
    fit: Fitted,
    strengths: Sequence[float] | None = None,
    criterion: str = "aic",
    *,
    folds: int = 10,
    seed: int | None = None,
) -> PenaltyPath:
    """Refit at many strengths of the fit's `Ridge` or `Smooth`, or else of a ridge, and choose.

    `criterion` is "aic", with the effective number of parameters, or "cv", the cross-validated
    log-likelihood. The default strengths run from 0.01 to 10,000.
    """
    choose("criterion", criterion, ["aic", "cv"])
    if criterion == "aic" and fit.sampling.robust:
        raise ModelError('A fit with robust errors has no AIC. Use criterion="cv".')
    penalty = fit.settings.penalty
    unit = replace(penalty, strength=1) if isinstance(penalty, Ridge | Smooth) else Ridge(1)
    if strengths is None:
        grid = np.logspace(-2, 4, 25)
    elif np.ndim(strengths) != 1 or not len(strengths):
        raise ModelError(f"strengths must be a list, such as [1, 10, 100], not {strengths!r}.")
    else:
        # Each passes through the penalty, which checks it.
        grid = np.array([replace(unit, strength=s).strength for s in strengths], float)
    solution = _refits(fit, fit.design.frequencies()[None], grid, unit)
    solution = solution._replace(confounded=solution.confounded & False)  # The rows are the fit's.
    fits = Fits([Block.of(fit.layout, solution, pd.Index(grid, name="strength"))])
    table = fits.table[["status", "loglik", "df"]].assign(aic=2 * (fits.table["df"] - fits.loglik))
    table = table.drop(columns="aic") if fit.sampling.robust else table
    loss = table.get("aic")
    if criterion == "cv":
        train, test = _folds(fit, folds, as_seed(seed), None)
        by_fold = _held_out(fit, _refits(fit, train, grid, unit), test)
        table["cv_loglik"] = by_fold.reshape(-1, folds).sum(1)
        loss = -table["cv_loglik"]
    loss = loss[np.isfinite(loss) & table["status"].isin(["converged", "boundary"])]
    if loss.empty:
        raise ModelError(
            f"No strength gives a finite {criterion}. Merge sparse levels, or try stronger ones."
        )
    settings = Settings(fit.settings.constrain, replace(unit, strength=float(loss.idxmin())))
    best = fit_design(type(fit), fit.design, settings, fit.sampling)
    return PenaltyPath(fits.params, table, best)
