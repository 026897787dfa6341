"""Wald, score and likelihood ratio tests that some parameters are zero, in one fit or many."""

from typing import Any, NamedTuple

import numpy as np
import scipy

from ordjax.errors import warn
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.fitted import Maximum
from ordjax.fitting.jobs import BOUNDARY, CONVERGED, NOT_CONVERGED, Batch, Job, Replicates, Solution
from ordjax.fitting.quantity import Gap, Quantity

TESTS = ("wald", "score", "lr")


class ChiSquare(NamedTuple):
    statistic: Any
    df: Any
    own_df_residual: Any = None
    """In place of the fit's, as each test has after imputation or between groups."""
    on_boundary: Any = False
    """Does a likelihood ratio test put a variance at zero? Its reference is then an equal mixture
    of df and df - 1: exact for one variance (Stram and Lee 1994), and conservative for more.
    """

    def columns(self, df_residual: Any = np.inf) -> dict[str, Any]:
        """With the p-value. For a finite `df_residual` it is that of F = statistic / df."""
        df, size = np.asarray(self.df), np.maximum(self.statistic, 0)
        positive = np.where(df > 0, df, np.nan)
        df_residual = df_residual if self.own_df_residual is None else self.own_df_residual
        # One degree of freedom, the usual case, has a form that is many times quicker.
        p = np.asarray(scipy.special.erfc(np.sqrt(size / 2)))
        is_f = ~np.isinf(df_residual)
        scipy.special.chdtrc(positive, size, out=p, where=(df != 1) & ~is_f)
        scipy.special.fdtrc(positive, df_residual, size / positive, out=p, where=is_f)
        if np.any(self.on_boundary):
            fewer = np.where(df > 1, scipy.special.chdtrc(positive - 1, size), 0)
            # Half of the time, the estimate of a variance that is zero is zero too.
            p = np.where(self.on_boundary, np.where(size < 1e-6, 1, (p + fewer) / 2), p)
        return {"statistic": self.statistic, "df": df[()], "p": p[()]}


def degrees_of_freedom(full: Maximum | Solution, tested: np.ndarray) -> Any:
    """How many of the tested parameters the full fit estimates."""
    return (tested & ~full.dropped).sum(-1)


def wald(estimate: np.ndarray, factor: np.ndarray, df_residual: float = np.inf) -> ChiSquare:
    """b' (H H')^- b and the rank, for estimates b (..., count) and factors H (..., count, any)."""
    with np.errstate(all="ignore"):
        se = np.linalg.norm(factor, axis=-1)
        z, scaled = estimate / se, factor / se[..., None]
    absent = (estimate == 0) & (se == 0)
    # Scores that sum to zero over the clusters have a covariance of one dimension fewer.
    known = (np.isfinite(z) | absent).all(-1) & (estimate.shape[-1] <= df_residual)
    axes, spreads, _ = np.linalg.svd(np.nan_to_num(scaled), full_matrices=False)
    real = spreads > 1e-10
    along = np.einsum("...i,...ij->...j", np.where(np.isfinite(z), z, 0), axes)
    statistic = (real * (along / np.where(real, spreads, 1)) ** 2).sum(-1)
    df = np.where(known, real.sum(-1), estimate.shape[-1])
    return ChiSquare(np.where(known, statistic, np.nan)[()], df[()])


def wald_of_fit(fit: Estimates, quantity: Quantity) -> ChiSquare:
    """The test that some quantities are all zero."""
    lone = fit.assess(quantity).gap == Gap.LONE_CLUSTER
    return wald_of_known(fit, quantity, lone)


def wald_of_known(fit: Estimates, quantity: Quantity, unknown: np.ndarray) -> ChiSquare:
    """The same, or NaN if any of them is `unknown`."""
    factor, df_residual = fit.for_joint_test(quantity)
    result = wald(np.where(unknown, np.nan, quantity.value), factor, fit.complete_df)
    return result._replace(own_df_residual=df_residual)


def wald_of_parameters(fit: Estimates, tested: np.ndarray) -> ChiSquare:
    positions = np.flatnonzero(tested & fit.kept)
    quantity = fit.combination(np.eye(len(positions)), positions)
    return wald_of_known(fit, quantity, np.isnan(fit.errors[positions]))


def wald_of_each(fits: Solution, tested: np.ndarray) -> ChiSquare:
    """For fits of many data sets, each leaving out the parameters that it dropped.

    To test more than one parameter, they must be `detailed`.
    """
    live = ~fits.dropped[:, tested]
    estimate = np.where(np.isnan(fits.se[:, tested]), np.nan, fits.params[:, tested])
    if live.shape[1] == 1:
        return ChiSquare(np.where(live, (estimate / fits.se[:, tested]) ** 2, 0)[:, 0], live.sum(1))
    factor = np.where(live[..., None], fits.cov_factor[:, tested], 0)
    statistic = wald(np.where(live, estimate, 0), factor).statistic
    return ChiSquare(statistic, live.sum(1))


def likelihood_ratio(full: Maximum | Solution, restricted: Maximum | Solution) -> Any:
    """The statistic, or NaN unless both searches reached their maximum."""
    reached = np.maximum(full.status, restricted.status) < NOT_CONVERGED
    return np.where(reached, np.maximum(2 * (full.loglik - restricted.loglik), 0), np.nan)[()]


def is_stationary(fit: Any) -> Any:
    """Is a `Solution` a maximum with a score of zero? On a variance's boundary, L's is zero."""
    return (fit.status == CONVERGED) | ((fit.status == BOUNDARY) & ~np.asarray(fit.constrained))


def restricted_test(
    job: Job,
    batch: Batch | Replicates,
    full: Maximum | Solution,
    tested: np.ndarray,
    test: str = "lr",
    start: np.ndarray | None = None,
) -> tuple[ChiSquare, Solution]:
    """Refit with the tested parameters at zero, for the "lr" or the "score" test; and that refit.

    `tested` and the `full` fit have a row for each data set, or one for all. What the full fit
    dropped stays out, so that no aliased column takes a tested one's place.
    """
    dropped = np.atleast_2d(full.dropped)
    restricted = job.solve(batch, start=start, fixed=tested | dropped)
    if test == "lr":
        statistic = likelihood_ratio(full, restricted)
    else:
        statistic = job.score_statistics(batch, restricted.point, dropped)
        statistic = np.where(is_stationary(restricted), statistic, np.nan)
    df = np.broadcast_to(degrees_of_freedom(full, tested), statistic.shape)
    return ChiSquare(statistic, df), restricted


def explain_score(result: ChiSquare) -> None:
    if np.isnan(result.statistic).any():
        warn(
            "A score test is NaN where the smaller model has no ordinary maximum, as under "
            'separation, or where the larger one\'s information is indefinite there. Use test="lr".'
        )


def with_references(fit: Estimates, result: ChiSquare, tested: np.ndarray, test: str) -> ChiSquare:
    """For "lr" or "score" tests that parameters (..., parameters) are zero, with random effects."""
    if not fit.likelihood.effects:
        return result
    on_boundary = (tested & fit.likelihood.having("effect")).any(-1)
    df = np.apply_along_axis(fit.between.df_of_test, -1, tested, test)
    return result._replace(
        own_df_residual=np.where(on_boundary, np.inf, df), on_boundary=on_boundary
    )
