"""The columns that every test of a scan gives."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from ordjax.fitting.fitted import Fitted
from ordjax.inference.hypotheses import ChiSquare

Columns = dict[str, np.ndarray]
TESTED, CONSTANT, ALIASED, INDEFINITE = "converged", "constant", "aliased", "indefinite"


def estimate_columns(
    labels: Sequence[tuple[str, str]], estimates: np.ndarray, covariance: np.ndarray
) -> Columns:
    """For the last few of the parameters (count, d), a column and one of its errors for each."""
    se = np.sqrt(np.einsum("caa->ca", covariance))
    return {
        name: values[:, i].copy()
        for i, names in enumerate(labels, -len(labels))
        for name, values in zip(names, (estimates, se), strict=True)
    }


def p_columns(statistic: np.ndarray, df: int, df_residual: Any) -> Columns:
    columns = ChiSquare(statistic, np.full(len(statistic), df)).columns(df_residual)
    log_p = np.log(columns["p"])
    if (tiny := columns["p"] < 1e-300).any():
        log_p[tiny] = _far_log_tail(statistic, df, df_residual)[tiny]
    return columns | {"minus_log10_p": abs(log_p) / np.log(10)}


def with_few_groups(columns: Columns, df: int, between_df: np.ndarray) -> None:
    """Raise the p-values of the candidates that vary only between the groups of random effects."""
    which = np.flatnonzero(~np.isinf(between_df))
    own = p_columns(columns["statistic"][which], df, between_df[which])
    for name, keep in (("p", np.maximum), ("minus_log10_p", np.minimum)):
        columns[name][which] = keep(columns[name][which], own[name])


def _far_log_tail(statistic: np.ndarray, df: int, df_residual: Any) -> Any:
    """The first term of the continued fraction of the incomplete gamma or beta function."""
    a, b, x = df / 2, df_residual / 2, statistic / 2
    if np.isinf(df_residual).all():
        return a * np.log(x) - x - np.log(x + 1 - a) - scipy.special.gammaln(a)
    u = b / (b + x)
    power = b * np.log(u) + a * np.log1p(-u) - scipy.special.betaln(a, b)
    return power - np.log(b * (1 - (a + b) * u / (b + 1)))


def described(fit: Fitted, mean: np.ndarray, gaps: np.ndarray | None = None) -> Columns:
    """For candidates with those means, and any gaps (rows, count) among the fit's rows."""
    n = float(fit.design.size if fit.sampling.weighted else fit.nobs)
    missing = np.zeros(len(mean), int) if gaps is None else np.count_nonzero(gaps, 0)
    counts = None if fit.sampling.weighted else fit.design.weights
    lost = missing if gaps is None or counts is None else counts @ gaps
    return {"n": (n - lost).clip(0), "mean": mean, "missing": missing}


def counted(fit: Fitted, candidates: np.ndarray) -> Columns:
    """`described`, from the candidates (rows, count) themselves."""
    weights = fit.design.frequencies()
    if candidates.dtype.kind != "f":
        return described(fit, np.einsum("i,ij->j", weights, candidates) / weights.sum())
    _, gaps, mean = centred(weights, candidates)
    return described(fit, mean, gaps)


def centred(weights: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, ...]:
    """The candidates less their means, with zero where missing; where that is; and the means."""
    gaps = np.isnan(values := np.array(candidates.T, float, order="C"))
    holes, lowest = np.divmod(np.flatnonzero(gaps), len(weights)), np.fmin.reduce(values, 1)
    values -= np.nan_to_num(lowest, neginf=0, posinf=0)[:, None]  # A constant is now exactly zero.
    values[holes] = 0
    known = weights.sum() - np.bincount(holes[0], weights[holes[1]], len(values))
    excess = values @ weights / np.where(np.isnan(lowest), 1, known)
    values -= excess[:, None]
    values[holes] = 0
    return values.T, gaps.T, lowest + excess


def overwrite(columns: Columns, which: np.ndarray, others: Columns) -> None:
    for name, values in others.items():
        columns[name][which] = values
