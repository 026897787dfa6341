"""The score test of many candidate columns, from one pass over the fit's rows."""

from typing import Any

import numpy as np

from ordjax.fitting.added_columns import AddedColumns, inner
from ordjax.inference.hypotheses import ChiSquare
from ordjax.refits.refit_scan import ALIASED, CONSTANT, RefitScan
from ordjax.refits.saddlepoint import chi_square_tail

TESTED, INDEFINITE = "converged", "indefinite"


def score_tests(
    added: AddedColumns, refits: RefitScan, candidates: np.ndarray, device: Any = None
) -> dict[str, np.ndarray]:
    """The table's columns for candidates (rows, count).

    A missing value is imputed from the fit's columns, which is valid if being missing has nothing
    to do with the outcome. Where it has, the fit is repeated on the rows that have the candidate.
    """
    count, df = candidates.shape[1], len(added.residuals)
    score, variance, raw, means, _ = added.moments(candidates, device)
    missing, status = np.zeros(count, int), np.full(count, TESTED, object)
    # Missing values and large means are rare, and are only dealt with where they show.
    again = np.flatnonzero(~(variance[:, 0, 0] > 1e-3 * raw[:, 0, 0]))
    centred, gaps = _centred(added.weights, candidates[:, again])
    if len(again):
        missing[again], constant = gaps.sum(0), ~centred.any(0)
        added.impute(centred, gaps)
        score[again], variance[again], raw[again], means[again], _ = added.moments(centred)
        explained = abs(variance[again, 0, 0]) <= 1e-5 * abs(raw[again, 0, 0])
        status[again] = np.select([constant, explained], [CONSTANT, ALIASED], TESTED)
    tested = (status == TESTED) & np.isfinite(variance).all((1, 2))
    variance[~tested] = np.eye(df)
    spreads = np.linalg.eigvalsh(variance)
    definite = spreads[:, 0] > 1e-12 * spreads[:, -1]
    variance[~definite] = np.eye(df)
    statistic = (score * np.linalg.solve(variance, score[..., None])[..., 0]).sum(1)
    status[tested & ~definite], tested = INDEFINITE, tested & definite
    statistic[~tested] = np.nan
    if len(selective := again[tested[again] & _is_selective(added, gaps)]):
        exact, status[selective] = refits.score_statistics(candidates[:, selective])
        score[selective] *= np.sqrt(exact / statistic[selective])[:, None]
        statistic[selective] = exact
    columns = ChiSquare(statistic, np.full(count, df)).columns()

    suspects = np.flatnonzero(columns["p"] <= 0.05)
    values = candidates[:, suspects] - means[suspects]
    values[:, np.isin(suspects, again)] = centred[:, np.isin(again, suspects)]
    chosen, corrected = _far_from_normal(added, values, statistic[suspects]), np.zeros(count, bool)
    for i, column in zip(suspects[chosen], values.T[chosen], strict=True):
        columns["p"][i], corrected[i] = _saddlepoint(added, column, score[i]), True
    return columns | {"saddlepoint": corrected, "missing": missing, "status": status}


def _centred(weights: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The candidates less their means, with zero where missing, and where that is."""
    gaps = np.isnan(values := np.array(candidates, float))
    values -= np.nan_to_num(np.fmin.reduce(values, 0))  # This makes a constant exactly zero.
    values[gaps] = 0
    known = weights @ ~gaps
    values -= weights @ values / np.where(known > 0, known, 1)
    return np.where(gaps, 0, values), gaps


def _is_selective(added: AddedColumns, gaps: np.ndarray) -> np.ndarray:
    """Could leaving out those rows shift a score by 0.2 of its spread, or its variance by 2%?"""
    residuals, curvature = added.residuals, np.einsum("aan->an", added.curvature)
    terms = np.vstack([added.weights * residuals, added.weights * residuals**2 - curvature])
    shift, excess = np.split(terms @ gaps, 2)
    total = abs(curvature).sum(1, keepdims=True)
    return ((shift**2 > 0.2**2 * total) | (abs(excess) > 0.02 * total)).any(0)


def _far_from_normal(added: AddedColumns, centred: np.ndarray, statistic: np.ndarray) -> np.ndarray:
    """By Edgeworth's series, would skewness and kurtosis move the p-value by over 2%?"""
    weights, squares = added.weights, centred * centred
    total = weights.sum()
    spread = weights @ squares / total
    third = weights @ (squares * centred) / total / spread**1.5
    fourth = weights @ (squares * squares) / total / spread**2
    r = added.residuals / np.sqrt(added.residuals**2 @ weights / total)[:, None]
    skew = abs(r**2 * r @ weights).max() / total
    kurtosis = abs((r**2) ** 2 @ weights / total - 3).max()
    statistic = np.minimum(statistic, 30)
    error = fourth * (kurtosis + 1) * statistic**2 / 24 + (third * skew) ** 2 * statistic**3 / 72
    return error / total > 0.02


def _saddlepoint(added: AddedColumns, column: np.ndarray, score: np.ndarray) -> float:
    """Rows at the candidate's usual value, if most are, add little each and count as normal."""
    (probabilities, new, old), weights = added.law, added.weights
    efficient, mass = column[:, None] * new, probabilities * weights[:, None]
    efficient = efficient - np.tensordot(inner(efficient * mass, old), old, 1)
    exact = column != np.partition(column, len(column) // 2)[len(column) // 2]
    exact |= weights @ ~exact < weights.sum() / 2
    rest = inner(efficient * (mass * ~exact[:, None]), efficient)
    return chi_square_tail(efficient[:, exact], probabilities[exact], weights[exact], rest, score)
