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


def _far_log_tail(statistic: np.ndarray, df: int, df_residual: Any) -> Any:
    """The first term of the continued fraction of the incomplete gamma or beta function."""
    a, b, x = df / 2, df_residual / 2, statistic / 2
    if np.isinf(df_residual).all():
        return a * np.log(x) - x - np.log(x + 1 - a) - scipy.special.gammaln(a)
    u = b / (b + x)
    power = b * np.log(u) + a * np.log1p(-u) - scipy.special.betaln(a, b)
    return power - np.log(b * (1 - (a + b) * u / (b + 1)))


def complete(fit: Fitted, mean: np.ndarray) -> Columns:
    """`counted`, for candidates with those means that lack no value."""
    n = float(fit.design.size if fit.sampling.weighted else fit.nobs)
    return {"n": np.full(len(mean), n), "mean": mean, "missing": np.zeros(len(mean), int)}


def counted(fit: Fitted, candidates: np.ndarray) -> Columns:
    """The observations among the fit's that have each candidate (rows, count), and its mean."""
    weights = fit.design.frequencies()
    columns = complete(fit, np.einsum("i,ij->j", weights, candidates) / weights.sum())
    if len(holed := np.flatnonzero(np.isnan(columns["mean"]))):
        gaps = np.isnan(values := candidates[:, holed])
        known = weights @ ~gaps
        columns["mean"][holed] = weights @ np.where(gaps, 0, values) / known
        columns["n"][holed] = (~gaps).sum(0) if fit.sampling.weighted else known
        columns["missing"][holed] = gaps.sum(0)
    return columns


def overwrite(columns: Columns, which: np.ndarray, others: Columns) -> None:
    for name, values in others.items():
        columns[name][which] = values
