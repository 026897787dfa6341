"""Cross-validation, and the choice of a penalty's strength."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.backend.batch import Batch, joined
from ordjax.backend.rowwise import RowJets
from ordjax.design.design import stacked
from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.estimation.solution import BOUNDARY, CONVERGED, Overrides, Quadratic, Solution
from ordjax.estimation.solve import solve
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.settings import Settings
from ordjax.fitting.single import fit_design
from ordjax.penalties import Ridge, Smooth
from ordjax.refits import draws, resampling
from ordjax.refits.fits import Fits
from ordjax.refits.guesses import near
from ordjax.refits.work import Chunk, chunks, run


def _folds(
    fit: Fitted, folds: int, seed: int | None, cluster: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The weights (folds, rows) to train on and to test on. Each level is dealt out evenly."""
    units = resampling.units(fit, "Cross-validation", cluster, merge=False)
    rng = np.random.default_rng(draws.as_seed(seed))
    if not 2 <= folds <= units.copies.sum():
        raise ModelError(
            f"folds must be from 2 to the {units.copies.sum():,} rows or clusters, not {folds!r}."
        )
    order = rng.permutation(len(units.copies))
    if not units.clustered:
        order = order[np.argsort(fit.design.y[0, order], kind="stable")]
    ends = np.cumsum(units.copies[order])
    held = np.empty((folds, len(order)))
    held[:, order] = np.diff((ends + np.arange(folds)[:, None]) // folds, prepend=0)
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

    def work(chunk: Chunk) -> Solution:
        estimator = settings.estimator(fit.layout, chunk.plan)
        strength, fold = np.divmod(chunk.lanes, len(weights))
        options = near(fit)
        if strengths is not None and estimator.penalty is not None:
            matrix = estimator.penalty.matrix * strengths[strength, None, None]
            options = Overrides(penalty=Quadratic(matrix, estimator.penalty.linear_term))
        batch = Batch.repeated(design.x, design.y, weights[fold].ravel(), len(fold))
        return solve(estimator, batch, options)._replace(standard=None)

    lanes = range(len(weights) * (1 if strengths is None else len(strengths)))
    return joined(run(work, chunks(fit.likelihood, lanes, design.size)))


def _held_out(fit: Fitted, solution: Solution, weights: np.ndarray) -> np.ndarray:
    """Each refit's log-likelihood of its fold: NaN if it failed, -inf if it rules a row out."""
    x, y = stacked(fit.design.x, fit.design.size), fit.design.y
    intercepts = [i for margin in fit.likelihood.margins for i in margin.location.terms[0].params]
    found = np.full(len(solution.status), np.nan)
    for i in np.flatnonzero(np.isin(solution.status, (CONVERGED, BOUNDARY))):
        if solution.dropped[i, intercepts].any():
            found[i] = -np.inf
            continue
        fold = weights[i % len(weights)]
        rows = np.flatnonzero(fold)
        params = np.nan_to_num(solution.params[i])
        places = fit.likelihood.places(y[:, rows])
        each = RowJets(fit.likelihood, params, x[:, rows], places).jets.value
        found[i] = fold[rows] @ np.nan_to_num(each, nan=-np.inf, neginf=-np.inf)
    return found


@checks_keywords
def cross_validate(
    fit: Fitted, folds: int = 10, seed: int | None = None, *, cluster: Any = None
) -> pd.DataFrame:
    """Each fold's log-likelihood under the fit to the others, its size, and that fit's status.

    It is NaN where that fit failed, and -inf where the fold holds a level that the others lack.
    """
    train, test = _folds(fit, folds, seed, cluster)
    solution = _refits(fit, train)
    fits = resampling.as_fits(fit, solution, pd.RangeIndex(folds, name="fold"))
    fits.warn_of_failures()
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
    """Refit at many strengths of the fit's penalty (a ridge if it has none), and choose one.

    `criterion` is "aic", with the effective number of parameters, or "cv", the cross-validated
    log-likelihood. The default strengths run from 0.01 to 10,000.
    """
    choose("criterion", criterion, ["aic", "cv"])
    penalty = fit.settings.penalty
    unit = replace(penalty, strength=1) if isinstance(penalty, Ridge | Smooth) else Ridge(1)
    if strengths is None:
        grid = np.logspace(-2, 4, 25)
    else:
        # Each passes through the penalty, which checks it.
        grid = np.array([replace(unit, strength=s).strength for s in strengths], float)
    solution = _refits(fit, fit.design.frequencies()[None], grid, unit)
    fits = Fits.of(fit.layout, solution, pd.Index(grid, name="strength"))
    table = fits.table[["status", "loglik", "df"]].assign(aic=2 * (fits.table["df"] - fits.loglik))
    loss = table["aic"]
    if criterion == "cv":
        train, test = _folds(fit, folds, seed, None)
        by_fold = _held_out(fit, _refits(fit, train, grid, unit), test)
        table["cv_loglik"] = by_fold.reshape(-1, folds).sum(1)
        loss = -table["cv_loglik"]
    loss = loss[np.isfinite(loss) & table["status"].isin(["converged", "boundary"])]
    if loss.empty:
        raise ModelError(
            f"No strength gives a finite {criterion}. If a level has a single row, merge it or "
            "choose by AIC."
        )
    settings = Settings(fit.settings.constrain, replace(unit, strength=float(loss.idxmin())))
    best = fit_design(type(fit), fit.design, settings, fit.sampling)
    return PenaltyPath(fits.params, table, best)
