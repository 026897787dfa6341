"""Tests of observed against expected counts."""

from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.grouping import patterns
from ordjax.errors import ModelError, checks_keywords
from ordjax.fitting.fitted import Fitted
from ordjax.inference.hypotheses import ChiSquare
from ordjax.inference.tables import require_count


@checks_keywords
def goodness_of_fit(fit: Fitted, groups: int = 10) -> pd.DataFrame:
    """Tests of observed against expected counts, with the share of expected counts below 5.

    If the covariates form a table with five observations or more per cell on average, and one or
    more in four of its rows in five, these are Pearson's and the deviance. Otherwise each outcome
    gets the ordinal Hosmer-Lemeshow test of Fagerland and Hosmer, on `groups` groups of equal
    weight by mean score. An outcome that some rows lack is tested given the other.
    """
    fit.require_no_effects("A goodness-of-fit test", "Use check_odds, or plot.calibration.")
    fit.require_maximum("A goodness-of-fit test")
    require_count("groups", groups, 2)
    fit = fit.compact
    if fit.layout.many_levels:
        raise ModelError(
            "An outcome with this many levels leaves no counts to compare. Look at the residuals."
        )
    y, weights, levels = fit.design.y, fit.design.frequencies(), fit.likelihood.levels
    probabilities, seen = fit.response().valid_probabilities(), ~fit.design.missing
    codes, first = patterns(fit.design.x, fit.design.size)
    rows = {}
    per_cell = np.bincount(codes, weights) / fit.likelihood.cells
    if seen.all() and per_cell.mean() >= 5 and np.mean(per_cell < 1) <= 0.2:
        observed, expected = _counts(
            codes, np.ravel_multi_index(tuple(y), levels), weights, probabilities
        )
        df = len(first) * (fit.likelihood.cells - 1) - fit.df
        with np.errstate(all="ignore"):
            deviance = 2 * np.nansum(observed * np.log(observed / expected))
        rows["Pearson"] = _row(_pearson(observed, expected), df, expected)
        rows["deviance"] = _row(deviance, df, expected)
    elif len(levels) == 1:
        rows["Hosmer-Lemeshow"] = _hosmer_lemeshow(y[0], weights, probabilities, groups, fit.df)
    else:
        for i, (outcome, has) in enumerate(zip(fit.layout.outcomes, seen, strict=True)):
            joint = probabilities.reshape(-1, *levels).swapaxes(1, 1 + i)
            margin, parts = joint.sum(2), [outcome.name]
            if not has.all():  # Which rows have it may depend on the other outcome.
                both = np.flatnonzero(seen.all(0))
                given = joint[both, :, y[1 - i, both]]
                margin[both] = given / given.sum(1, keepdims=True)
                parts.append("association")
            size = sum(p.part in parts for p in compress(fit.parameters, fit.kept))
            test = _hosmer_lemeshow(y[i, has], weights[has], margin[has], groups, size)
            rows[f"Hosmer-Lemeshow: {outcome.name}"] = test
    return pd.DataFrame.from_dict(rows, "index", dtype=float).rename_axis("test")


def _hosmer_lemeshow(
    y: np.ndarray, weights: np.ndarray, probabilities: np.ndarray, groups: int, parameters: float
) -> dict[str, Any]:
    """Rows with the same mean score up to rounding stay in one group.

    If no group mixes scores, the table is Pearson's, and has his degrees of freedom.
    """
    levels = probabilities.shape[1]
    ties = np.unique((probabilities @ np.arange(levels)).round(10), return_inverse=True)[1]
    mass = np.bincount(ties, weights)
    ranks = (mass.cumsum() - mass / 2) / mass.sum()
    bins = np.unique((ranks * groups).astype(int), return_inverse=True)[1]
    observed, expected = _counts(bins[ties], y, weights, probabilities)
    df = len(observed) * (levels - 1) - (parameters if len(observed) == len(mass) else levels)
    return _row(_pearson(observed, expected), max(df, 0), expected)


def _counts(
    groups: np.ndarray, cells: np.ndarray, weights: np.ndarray, probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The observed and the expected table (groups, cells)."""
    shape = groups.max() + 1, probabilities.shape[1]
    observed = np.bincount(groups * shape[1] + cells, weights, shape[0] * shape[1]).reshape(shape)
    expected = [np.bincount(groups, weights * column) for column in probabilities.T]
    return observed, np.column_stack(expected)


def _pearson(observed: np.ndarray, expected: np.ndarray) -> float:
    return float(((observed - expected) ** 2 / np.maximum(expected, np.finfo(float).tiny)).sum())


def _row(statistic: float, df: float, expected: np.ndarray) -> dict[str, Any]:
    return ChiSquare(statistic, df).columns() | {"sparse": (expected < 5).mean()}
