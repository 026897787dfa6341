"""Observed shares against predicted probabilities, in groups of rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.frames import Frame
from ordjax.design.outcomes import Outcome
from ordjax.design.weights import Weights
from ordjax.errors import DataError, ModelError, counted, warn
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.sandwich import Sampling
from ordjax.inference.metrics import margin_of, read_observed
from ordjax.inference.predictions import exceedance
from ordjax.inference.tables import critical, require_count

_MOST_CUTS = 9


def calibration_table(
    fit: Fitted,
    data: Any,
    given: Weights,
    predictions: Any,
    outcome: str | None,
    groups: int,
    level: float,
) -> pd.DataFrame:
    """For each cut's level and each group: the mean prediction, and the share with its interval."""
    require_count("groups", groups, 1)
    chosen = fit.layout.outcomes[part := fit.layout.part(outcome)]
    if data is None:
        if given.given is not None:
            raise ModelError("weights belong to data. The fit's own rows keep the fit's weights.")
        y = np.where(fit.design.missing[part], np.nan, fit.design.y[part])
        weights, by_unit, df = fit.design.frequencies(), fit.by_group, fit.prediction_df
        unclustered = partial(Sampling(weighted=fit.sampling.weighted).by_unit, weights)
    else:
        y, weights = _read(Frame(data), chosen, given)
        sampling = Sampling(weighted=given.sampling)
        by_unit = unclustered = partial(sampling.by_unit, np.nan_to_num(weights))
        df = np.inf
    known = ~np.isnan(y) & (weights > 0)
    cuts = np.arange(1, len(chosen.levels))
    if len(cuts) > _MOST_CUTS and known.any():
        quartiles = _quantiles(y[known], weights[known], [0.25, 0.5, 0.75])
        cuts = np.unique(quartiles.clip(1)).astype(int)
    if predictions is None:
        table = exceedance(fit, data, chosen.levels[cuts], outcome=outcome)
        predicted = table["estimate"].to_numpy().reshape(-1, len(cuts))
    else:
        each = margin_of(fit, part, fit.design.frame if data is None else Frame(data), predictions)
        predicted = each[:, ::-1].cumsum(1)[:, ::-1][:, cuts]
    predicted = fit.design.kept(predicted) if data is None else predicted
    if not (known := known & ~np.isnan(predicted).any(1)).any():
        raise DataError(f"No row has both a prediction and a value of {chosen.name!r}.")
    lost = np.count_nonzero(~known & (weights != 0))
    if lost and (data is not None or predictions is not None):
        warn(
            f"The plot leaves out {lost:,} of {counted(len(y))}, for lack of an outcome, a weight "
            "or a prediction."
        )
    weights_used, z = np.where(known, weights, 0), critical(level, df)
    tables = {
        chosen.levels[cut]: _shares(p, y >= cut, weights_used, (by_unit, unclustered), groups, z)
        for cut, p in zip(cuts, predicted.T, strict=True)
    }
    return pd.concat(tables, names=["cut", "group"])


def _read(frame: Frame, outcome: Outcome, given: Weights) -> tuple[np.ndarray, np.ndarray]:
    """Each row's number of cuts at or below its outcome, and its weight."""
    y, *_ = read_observed(outcome, frame)
    counts = next((column.values for column in given.read(frame).values()), np.ones(len(frame)))
    return np.where(y < 0, np.nan, y), counts


def _quantiles(values: np.ndarray, weights: np.ndarray, q: Any) -> np.ndarray:
    return np.quantile(values, q, weights=weights, method="inverted_cdf")


def _shares(
    predicted: np.ndarray,
    happened: np.ndarray,
    weights: np.ndarray,
    by_unit: tuple[Callable[..., Any], Callable[..., Any]],
    groups: int,
    z: float,
) -> pd.DataFrame:
    """Rows with equal predictions stay together, so there may be fewer groups than were asked.

    `by_unit` is that of the sampling, and that of the same rows if they were independent.
    """
    used = np.flatnonzero(weights)
    edges = _quantiles(predicted[used], weights[used], np.arange(1, groups) / groups)
    _, codes = np.unique(edges.searchsorted(predicted[used]), return_inverse=True)
    totals = np.bincount(codes, weights[used])
    mean, share = (np.bincount(codes, (weights * v)[used]) / totals for v in (predicted, happened))

    def variance(terms: Any, by_unit: Callable[..., Any]) -> np.ndarray:
        rows = np.zeros((len(weights), len(totals)))
        rows[used, codes] = terms / totals[codes]
        return (by_unit(rows) ** 2).sum(0)

    # Wilson's interval, for as many independent rows as would give the share's variance, and no
    # more than there are. A group within one cluster shows no variance, and has no interval.
    most = 1 / variance(1, by_unit[1])
    with np.errstate(all="ignore"):
        size = share * (1 - share) / variance(happened[used] - share[codes], by_unit[0])
    size = np.where(size > 1e9 * most, np.nan, np.fmin(size, most))
    centre = (share + z**2 / (2 * size)) / (1 + z**2 / size)
    margin = z * np.sqrt(share * (1 - share) / size + (z / (2 * size)) ** 2) / (1 + z**2 / size)
    return pd.DataFrame(
        {"predicted": mean, "estimate": share, "lower": centre - margin, "upper": centre + margin}
    )
