"""Wald intervals that keep within each parameter's range."""

import numpy as np

from ordjax.fitting.estimates import Estimates
from ordjax.inference.tables import critical


def ranges(fit: Estimates) -> tuple[np.ndarray, np.ndarray]:
    """Each parameter's least and greatest value."""
    is_sd, is_cor = _kinds(fit)
    return np.select([is_sd, is_cor], [0, -1], -np.inf), np.where(is_cor, 1, np.inf)


def criticals(fit: Estimates, level: float, test: str = "wald") -> np.ndarray:
    """(parameters, 2): where intervals end, in standard errors or in the signed root deviance."""
    df = fit.parameter_df if test == "wald" else fit.between.parameter_df(test)
    ends = np.outer(np.broadcast_to(critical(level, df), df.shape), [-1, 1])
    for position in np.flatnonzero(_kinds(fit)[0] & np.isfinite(fit.between.df)):
        ends[position] = fit.between.variance_criticals(int(position), level, test)
    return ends


def wald_limits(fit: Estimates, level: float) -> np.ndarray:
    """(parameters, 2): from log(sd), from atanh(cor), and from any other parameter itself."""
    if not fit.likelihood.effects:
        return (fit.values + critical(level, fit.parameter_df) * fit.errors * [[-1], [1]]).T
    (is_sd, is_cor), (centre, se) = _kinds(fit), _unbounded(fit, fit.values)
    limits = centre + criticals(fit, level).T * se
    with np.errstate(over="ignore"):
        return np.select([is_sd, is_cor], [np.exp(limits), np.tanh(limits)], limits).T


def wald_distance(fit: Estimates, position: int, values: np.ndarray) -> np.ndarray:
    """How many standard errors some values of a parameter lie from its estimate, on that scale."""
    (centre, se), (others, _) = _unbounded(fit, fit.values), _unbounded(fit, values[:, None])
    with np.errstate(invalid="ignore"):
        return ((others - centre) / se)[:, position]


def _unbounded(fit: Estimates, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Values (..., parameters) and the fit's errors there, on scales that have no ends."""
    kinds = _kinds(fit)
    with np.errstate(all="ignore"):
        slopes = np.select(kinds, [1 / values, 1 / (1 - values**2)], 1)
        return np.select(kinds, [np.log(values), np.arctanh(values)], values), slopes * fit.errors


def _kinds(fit: Estimates) -> list[np.ndarray]:
    """Which parameters are standard deviations, and which correlations."""
    is_sd = np.zeros(len(fit.kept), bool)
    if effects := fit.likelihood.effects:
        is_sd[list(effects.params)] = effects.is_sd
    return [is_sd, fit.likelihood.having("effect") & ~is_sd]
