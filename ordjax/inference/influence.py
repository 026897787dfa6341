"""What each row does to a fit, from that one fit."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from ordjax.backend import elementwise
from ordjax.backend.rowwise import RowJets, map_rows
from ordjax.errors import ModelError, checks_keywords
from ordjax.fitting.covariance import Covariance
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.sandwich import scores
from ordjax.penalties import Firth


class LeaveOneOut(NamedTuple):
    """Per row of the data, with one of its observations left out of the fit."""

    params: pd.DataFrame
    loglik: pd.Series
    """That observation's log-probability under those estimates."""
    total: float
    """The weighted sum of `loglik`, which estimates the log-likelihood of new data."""


def _require_smooth(fit: Fitted) -> None:
    if fit.status != "converged" or isinstance(fit.settings.penalty, Firth):
        raise ModelError(
            "This needs a converged maximum of the likelihood, or of a ridge penalty. Use "
            "oj.jackknife."
        )


@checks_keywords
def influence(fit: Fitted, standardize: bool = False) -> pd.DataFrame:
    """How much each coefficient rises per unit of each row's weight.

    With `standardize`, it is in standard errors. Rows not used are NaN. The intercepts of an
    outcome with 32 levels or more are left out.
    """
    _require_smooth(fit)
    positions = np.flatnonzero(fit.shown)[fit.likelihood.band :]
    values = scores(fit) @ Covariance.of(fit.standard).times(fit.jacobian(positions).T)
    values /= fit.solution.se[positions] if standardize else 1
    return pd.DataFrame(
        fit.design.among_all(values), fit.design.frame.index, fit.index[fit.likelihood.band :]
    )


def _without_each(
    fit: Fitted, x: np.ndarray, y: np.ndarray, share: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One Newton step of the fit without each row, and the row's log-probability after it.

    Woodbury's identity keeps the step within the row's slots.
    """
    likelihood, root, places = fit.likelihood, fit.standard.cov_factor, fit.likelihood.places(y)
    rows = RowJets(likelihood, fit.standard.params, x, places)
    loadings = rows.moves(root.T).T
    spread = loadings @ loadings.mT
    system = np.eye(len(rows.slots)) + (rows.jets.second * share).T @ spread
    pull = -np.linalg.solve(system, (rows.jets.first * share).T[..., None])
    moved = elementwise.log_probability(
        likelihood.row_model, rows.slots + (spread @ pull)[..., 0].T, places
    )
    return root @ (loadings.mT @ pull)[..., 0].T, moved.value


def leave_one_out(fit: Fitted) -> LeaveOneOut:
    """Approximate each leave-one-out fit by one Newton step. `oj.jackknife` really refits."""
    _require_smooth(fit)
    if fit.likelihood.band:
        raise ModelError(
            "With this many levels, leaving a row out may remove its level. Use influence."
        )
    x, y, weights = fit.rows()
    share, standard = weights if fit.sampling.weighted else np.minimum(weights, 1), fit.standard
    per_row = 8 * len(standard.cov_factor)
    steps, loglik = map_rows(partial(_without_each, fit), x, y, share, per_row=per_row)
    loglik = np.where(np.isnan(loglik), -np.inf, loglik)
    params = standard.coordinates.restore(fit.likelihood, standard.params + steps.T)[0][
        :, fit.shown
    ]
    among, index = fit.design.among_all, fit.design.frame.index
    return LeaveOneOut(
        pd.DataFrame(among(params), index, fit.index),
        pd.Series(among(loglik), index, name="loglik"),
        float(weights @ loglik),
    )
