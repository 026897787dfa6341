"""Refits that leave data out: the jackknife, cross-validation, and the choice of a penalty."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.core.likelihood import Likelihood
from ordjax.design.design import stacked
from ordjax.engine.batch import Batch
from ordjax.engine.kernel import jit
from ordjax.engine.rowwise import map_rows
from ordjax.engine.solve import solve
from ordjax.engine.task import BOUNDARY, CONVERGED, Options, Quadratic, Solution
from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.settings import Settings
from ordjax.fitting.single import fit_design
from ordjax.penalties import Ridge, Smooth
from ordjax.refits import draws, resampling
from ordjax.refits.fits import Fits
from ordjax.refits.guesses import near
from ordjax.refits.work import Chunk, chunks, joined, run, with_progress

_log_probability = jit(Likelihood.log_probability)


@dataclass(frozen=True, eq=False, repr=False)
class Jackknife(Fits):
    """The refits of a jackknife, with a row per row or cluster left out."""

    fit: Fitted
    copies: np.ndarray

    def summary(self) -> pd.DataFrame:
        """Estimates with their jackknife bias and standard error, NaN if any refit lacks them."""
        total, values = self.copies.sum(), self.params.to_numpy()
        mean = self.copies @ values / total
        se = np.sqrt((total - 1) / total * self.copies @ (values - mean) ** 2)
        return pd.DataFrame(
            {"estimate": self.fit.params, "bias": (total - 1) * (mean - self.fit.params), "se": se}
        )


@checks_keywords
def jackknife(fit: Fitted, *, cluster: Any = None, progress: bool | None = None) -> Jackknife:
    """Refit without each row, or each cluster. A row with a frequency weight loses one count."""
    units = resampling.units(fit, "A jackknife", cluster, merge=False)
    count, design = len(units.copies), fit.design
    solutions = resampling.reweighted(
        fit, units, range(count), lambda own: units.copies - np.eye(len(own), count, own.start)
    )
    index = (
        pd.RangeIndex(count, name="cluster") if units.clustered else design.kept(design.frame.index)
    )
    fits = resampling.as_fits(
        fit,
        joined(s for _, s in with_progress(solutions, count, progress, lambda part: len(part[0]))),
        index,
    )
    fits.warn_of_failures()
    return Jackknife(fits.params, fits.se, fits.table, [], fit, units.copies)


def _folds(
    fit: Fitted, folds: int, seed: int | None, cluster: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The weights (folds, rows) to train on and to test on. Each level is dealt out evenly."""
    units, rng = (
        resampling.units(fit, "Cross-validation", cluster, merge=False),
        np.random.default_rng(draws.as_seed(seed)),
    )
    if not 2 <= folds <= units.copies.sum():
        raise ModelError(
            f"folds must be from 2 to the {units.copies.sum():,} rows or clusters, not {folds!r}."
        )
    order = rng.permutation(len(units.copies))
    if not units.clustered:
        order = order[np.argsort(fit.design.y[0, order], kind="stable")]
    ends, held = np.cumsum(units.copies[order]), np.empty((folds, len(order)))
    held[:, order] = np.diff((ends + np.arange(folds)[:, None]) // folds, prepend=0)
    return units.weights(units.copies - held), units.weights(held)


def _refits(
    fit: Fitted,
    weights: np.ndarray,
    strengths: np.ndarray | None = None,
    unit: Ridge | Smooth | None = None,
) -> Solution:
    """The fit under each row of weights, at each strength of a penalty in turn."""
    design, settings = (
        fit.design,
        fit.settings if unit is None else Settings(fit.settings.constrain, unit),
    )

    def work(chunk: Chunk) -> Solution:
        task, (which, fold) = (
            settings.task(fit.layout, chunk.plan),
            np.divmod(chunk.lanes, len(weights)),
        )
        options = near(fit)
        if strengths is not None and task.penalty is not None:
            matrix = task.penalty.matrix * strengths[which, None, None]
            options = Options(penalty=Quadratic(matrix, task.penalty.tilt))
        return solve(
            task, Batch.repeated(design.x, design.y, weights[fold].ravel(), len(fold)), options
        )._replace(standard=None)

    lanes = range(len(weights) * (1 if strengths is None else len(strengths)))
    return joined(run(work, chunks(fit.likelihood, lanes, design.size)))


def _held_out(fit: Fitted, solution: Solution, weights: np.ndarray) -> np.ndarray:
    """Each refit's log-likelihood of its fold: NaN if it failed, -inf if it rules a row out."""
    x, found = stacked(fit.design.x, fit.design.size), np.full(len(solution.status), np.nan)
    intercepts = [i for margin in fit.likelihood.margins for i in margin.location.terms[0].params]
    for i in np.flatnonzero(np.isin(solution.status, (CONVERGED, BOUNDARY))):
        rows = np.flatnonzero(own := weights[i % len(weights)])
        each = map_rows(
            _log_probability,
            (fit.likelihood, np.nan_to_num(solution.params[i])),
            x[:, rows],
            fit.design.y[:, rows],
        )
        found[i] = (
            -np.inf
            if solution.dropped[i, intercepts].any()
            else own[rows] @ np.nan_to_num(each, nan=-np.inf, neginf=-np.inf)
        )
    return found


@checks_keywords
def cross_validate(
    fit: Fitted, folds: int = 10, seed: int | None = None, *, cluster: Any = None
) -> pd.DataFrame:
    """Each fold's log-likelihood under the fit to the other folds, with its size and that fit's
    status.

    It is NaN where that fit failed, and -inf where the fold holds a level that the others lack.
    """
    train, test = _folds(fit, folds, seed, cluster)
    solution = _refits(fit, train)
    fits = resampling.as_fits(fit, solution, pd.RangeIndex(folds, name="fold"))
    fits.warn_of_failures()
    return pd.DataFrame(
        {"loglik": _held_out(fit, solution, test), "nobs": test.sum(1), "status": fits.status}
    )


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
    unit = (
        replace(fit.settings.penalty, strength=1)
        if isinstance(fit.settings.penalty, Ridge | Smooth)
        else Ridge(1)
    )
    grid = (
        np.logspace(-2, 4, 25)
        if strengths is None
        else np.array([replace(unit, strength=s).strength for s in strengths], float)
    )
    fits = Fits.of(
        fit.layout,
        _refits(fit, fit.design.frequencies()[None], grid, unit),
        pd.Index(grid, name="strength"),
    )
    table = fits.table[["status", "loglik", "df"]].assign(aic=2 * (fits.table["df"] - fits.loglik))
    loss = table["aic"]
    if criterion == "cv":
        train, test = _folds(fit, folds, seed, None)
        table["cv_loglik"] = (
            _held_out(fit, _refits(fit, train, grid, unit), test).reshape(-1, folds).sum(1)
        )
        loss = -table["cv_loglik"]
    loss = loss[np.isfinite(loss) & table["status"].isin(["converged", "boundary"])]
    if loss.empty:
        raise ModelError(
            f"No strength gives a finite {criterion}. If a level has a single row, merge it or "
            "choose by AIC."
        )
    settings = Settings(fit.settings.constrain, replace(unit, strength=float(loss.idxmin())))
    return PenaltyPath(
        fits.params, table, fit_design(type(fit), fit.design, settings, fit.sampling)
    )
