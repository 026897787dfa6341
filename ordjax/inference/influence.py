"""What each row does to a fit, from that one fit."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ordjax.errors import ModelError, checks_keywords
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.held_out import after_one_step
from ordjax.penalties import Firth


class LeaveOneOut(NamedTuple):
    """Per row of the data, with one of its observations left out of the fit."""

    params: pd.DataFrame
    loglik: pd.Series
    """That observation's log-probability under those estimates."""
    total: float
    """The weighted sum of `loglik`, which estimates the log-likelihood of new data."""


def _require_smooth(fit: Fitted) -> None:
    fit.require_no_effects("The influence of single rows", "oj.jackknife leaves out whole groups.")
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
    positions = np.flatnonzero(fit.kept)[fit.layout.folded :]
    values = fit.influence_on(fit.combination(np.eye(len(positions)), positions))
    values /= fit.errors[positions] if standardize else 1
    names = fit.index[fit.layout.folded :]
    return pd.DataFrame(fit.design.among_all(values), fit.design.frame.index, names)


def leave_one_out(fit: Fitted) -> LeaveOneOut:
    """Approximate each leave-one-out fit by one Newton step. `oj.jackknife` really refits."""
    _require_smooth(fit)
    if fit.layout.many_levels:
        raise ModelError(
            "With this many levels, leaving a row out may remove its level. Use influence."
        )
    weights = fit.design.frequencies()
    params, loglik = after_one_step(
        fit, weights if fit.sampling.weighted else np.minimum(weights, 1)
    )
    among, index = fit.design.among_all, fit.design.frame.index
    return LeaveOneOut(
        pd.DataFrame(among(params[:, fit.kept]), index, fit.index),
        pd.Series(among(loglik), index, name="loglik"),
        float(weights @ loglik),
    )
