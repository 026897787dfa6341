"""How well a fit describes its rows: residuals and goodness of fit."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ordjax.core.links import LINKS
from ordjax.design.groups import patterns
from ordjax.engine import elementwise
from ordjax.engine.rowwise import map_rows
from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.fitting.fitted import Fitted
from ordjax.inference.chi_square import chi_square
from ordjax.inference.prediction import cell_probabilities


def _outside(fit: Fitted, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """P(Y < y) and P(Y > y), as (2, outcomes, rows)."""
    x, found = fit.standard.coordinates.apply(x), []
    for margin, place in zip(fit.likelihood.margins, fit.likelihood.places(y), strict=True):
        arguments = np.array([margin.at_cut(fit.standard.params, x, cut) for cut in place[:2]])
        above, below = elementwise.sides(margin.link, arguments)
        found.append([np.where(place.lowest, 0, below[0]), np.where(place.highest, 0, above[1])])
    return np.stack(found, 1)


@checks_keywords
def residuals(
    fit: Fitted, kind: str = "probability", *, seed: int | None = None
) -> pd.Series | pd.DataFrame:
    """A residual for each row of the data, NaN for those not used; a column per outcome if two.

    "probability" is P(Y < y) - P(Y > y). "surrogate" is a random draw of the latent error given y,
    which has the link's distribution if the model is right. Both rise with the outcome.
    """
    choose("kind", kind, ["probability", "surrogate"])
    x, y = fit.design.x, fit.design.y
    lower, higher = map_rows(partial(_outside, fit), x, y, per_row=2 * len(x) + 16)
    values = lower - higher
    if kind == "surrogate":
        above = higher + np.random.default_rng(seed).random(y.shape) * (1 - lower - higher)
        above = np.clip(above, np.finfo(float).tiny, 1 - np.finfo(float).eps)
        values = np.stack(
            [
                -LINKS[m.link].quantile(p, np)
                for m, p in zip(fit.likelihood.margins, above, strict=True)
            ]
        )
    values[y == np.array(fit.likelihood.levels)[:, None]] = np.nan
    names = [outcome.name for outcome in fit.layout.outcomes]
    return pd.DataFrame(fit.design.among_all(values.T), fit.design.frame.index, names).squeeze(
        "columns"
    )


@checks_keywords
def goodness_of_fit(fit: Fitted, groups: int = 10) -> pd.DataFrame:
    """Tests of observed against expected counts, with the share of expected counts below 5.

    If the covariates form a table with five observations or more per cell on average, these are
    Pearson's and the deviance. Otherwise each outcome gets the ordinal Hosmer-Lemeshow test of
    Fagerland and Hosmer, on `groups` groups of equal weight by mean score.
    """
    fit.require_maximum("A goodness-of-fit test")
    fit = fit.compact
    design, levels = fit.design, fit.likelihood.levels
    if fit.likelihood.band:
        raise ModelError(
            "An outcome with this many levels leaves no counts to compare. Look at the residuals."
        )
    x, y, weights = fit.rows()
    expected = cell_probabilities(fit, x).reshape(-1, *levels)
    seen = y < np.array(levels)[:, None]
    codes, first = patterns(design.x, design.size)
    cells, rows = fit.likelihood.cells, {}
    if seen.all() and fit.nobs >= 5 * len(first) * cells:
        table = _counts(
            codes, np.ravel_multi_index(tuple(y), levels), weights, expected.reshape(-1, cells)
        )
        df = len(first) * (cells - 1) - fit.df
        with np.errstate(all="ignore"):
            deviance = 2 * np.nansum(table[0] * np.log(table[0] / table[1]))
        rows = {
            "Pearson": _row(_pearson(*table), df, table[1]),
            "deviance": _row(deviance, df, table[1]),
        }
    for i, outcome in enumerate(fit.layout.outcomes if not rows else ()):
        own, share = (
            (expected.sum(2 - i) if len(levels) == 2 else expected)[seen[i]],
            weights[seen[i]],
        )
        ties = np.unique(own @ np.arange(levels[i]), return_inverse=True)[1]
        mass = np.bincount(ties, share)
        bins = np.unique(
            ((mass.cumsum() - mass / 2) / mass.sum() * groups).astype(int), return_inverse=True
        )[1]
        table = _counts(bins[ties], y[i, seen[i]], share, own)
        df = (len(table[0]) - 2) * (levels[i] - 1) + levels[i] - 2
        rows["Hosmer-Lemeshow" + f": {outcome.name}" * (len(levels) == 2)] = _row(
            _pearson(*table), max(df, 0), table[1]
        )
    return pd.DataFrame.from_dict(rows, "index", dtype=float).rename_axis("test")


def _counts(
    groups: np.ndarray, cells: np.ndarray, weights: np.ndarray, chances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    shape = groups.max() + 1, chances.shape[1]
    observed = np.bincount(groups * shape[1] + cells, weights, shape[0] * shape[1]).reshape(shape)
    return observed, np.column_stack(
        [np.bincount(groups, weights * column) for column in chances.T]
    )


def _pearson(observed: np.ndarray, expected: np.ndarray) -> float:
    return float(((observed - expected) ** 2 / np.maximum(expected, np.finfo(float).tiny)).sum())


def _row(statistic: float, df: float, expected: np.ndarray) -> dict[str, Any]:
    return chi_square(statistic, df) | {"sparse": (expected < 5).mean()}
