"""How well a model predicts an outcome: discrimination, proper scores and calibration."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.design.design import stacked
from ordjax.design.frames import Frame, read_labels
from ordjax.design.names import cell_names
from ordjax.design.outcomes import Outcome, as_levels, in_order, numeric_levels
from ordjax.design.weights import Weights
from ordjax.errors import DataError, ModelError, counted, listed, warn, without_warnings
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.forecasts import Forecasts, Models
from ordjax.inference.calibration_slope import common_slopes, slopes_by_cut
from ordjax.inference.concordance import concordance
from ordjax.inference.points import points
from ordjax.inference.predictions import level_scores
from ordjax.inference.typical import rows_of

METRICS = ("concordance", "somers_d", "rps", "log_score", "calibration_slope")
_IN_CACHE = 32_000
"""Rows, of all the models that are scored together."""


class Observed(NamedTuple):
    """The outcome in the rows that are scored."""

    y: np.ndarray
    """Codes into the model's levels. A value that it lacks has the nearest lower one."""
    ranks: np.ndarray
    """Codes into the values that these rows have."""
    scores: np.ndarray
    """The value of each of the model's levels, for the mean."""

    @classmethod
    def of(cls, y: np.ndarray, scores: np.ndarray, values: np.ndarray | None = None) -> Observed:
        ranks = np.unique(y if values is None else values, return_inverse=True)[1]
        scores = scores if (np.diff(scores) > 0).all() else np.arange(len(scores))
        return cls(y, ranks.astype(np.int32), scores)

    @property
    def levels(self) -> int:
        return int(self.ranks.max()) + 1


def metrics_of(
    models: Models, observed: Observed, weights: list[np.ndarray], calibrated: int = 0
) -> np.ndarray:
    """The `METRICS` (samples, models, metrics) under some weights, each (rows) or (models, rows).

    In the first `calibrated` samples the slope is known to be one, and is not fitted.
    """
    (y, ranks, scores), link, count = observed, models.margin.link, len(models.points)
    linear, intercepts = models.linear() if models.is_shift else (None, None)
    slopes = np.ones((len(weights), count))
    for i in range(calibrated, len(weights)):
        if linear is None:
            slopes[i] = slopes_by_cut(link, models.arguments, y, weights[i])
        else:
            same_levels = np.array_equal(y, ranks) and observed.levels == len(scores)
            start = intercepts if same_levels else None
            slopes[i] = common_slopes(link, linear, ranks, weights[i], start)
    tables, step = [], max(1, _IN_CACHE // len(y))
    for block in (slice(first, first + step) for first in range(0, count, step)):
        forecasts = models.some(block).forecasts(y, scores)
        forecasts = forecasts if linear is None else forecasts._replace(mean=linear[block])
        own = [each[block] if each.ndim == 2 else each for each in weights]
        tables.append(_table(forecasts, ranks, own, slopes[:, block]))
    return np.concatenate(tables, axis=1)


def metrics_of_table(table: np.ndarray, observed: Observed, weights: np.ndarray) -> pd.Series:
    """The `METRICS` of any probabilities (rows, levels). The slope is on the logit scale."""
    (y, ranks, scores), present = _varying(observed), table.any(0)
    forecasts = Forecasts.of_table(table, y, scores)
    with np.errstate(divide="ignore", invalid="ignore"):
        logits = np.log(table[:, :0:-1].cumsum(1)[:, ::-1] / table[:, :-1].cumsum(1)).T
        inner = logits[slice(*np.flatnonzero(present)[[0, -1]])]
        is_shift = len(inner) > 0 and np.ptp(inner - inner[0], axis=1).max() < 1e-6
    if is_shift:
        slope = common_slopes("logit", inner[:1], ranks, weights)
    else:
        slope = slopes_by_cut("logit", lambda cuts: logits[None, cuts], y, weights)
    return pd.Series(_table(forecasts, ranks, [weights], slope[None])[0, 0], METRICS)


def _table(
    forecasts: Forecasts, ranks: np.ndarray, weights: list[np.ndarray], slopes: np.ndarray
) -> np.ndarray:
    every = np.array([np.broadcast_to(each, forecasts.rps.shape) for each in weights])
    possible = forecasts.probability > 0
    loss = -np.log(np.where(possible, forecasts.probability, 1))
    rps, log_score = (np.vecdot(every, each) / every.sum(2) for each in (forecasts.rps, loss))
    if not possible.all():
        log_score[np.vecdot(every, ~possible) > 0] = np.inf
    c = concordance(forecasts.mean, ranks, every)
    return np.stack([c, 2 * c - 1, rps, log_score, slopes], axis=2)


def own_rows(fit: Fitted, part: int, rows: np.ndarray) -> tuple[Models, Observed]:
    """The fit and its outcome at some of its rows, which must have that outcome."""
    x, scores = [x[rows] for x in fit.design.x], level_scores(fit.layout.outcomes[part], None)
    return _as_models(fit, part, x, len(rows)), Observed.of(fit.design.y[part, rows], scores)


def _as_models(fit: Fitted, part: int, x: list[np.ndarray], rows: int) -> Models:
    present = np.ones((1, fit.likelihood.levels[part]), bool)
    return Models(fit.likelihood, part, fit.point[None], present, stacked(x, rows))


def metrics(
    fit: Fitted, data: Any, outcome: str | None, weights: Any, predictions: Any, effects: str
) -> pd.Series:
    """See `Fit.metrics`."""
    part = fit.layout.part(outcome)
    if fit.status == "not converged":
        raise ModelError("The fit did not converge, so it has no predictions to score.")
    if data is None and weights is not None:
        raise ModelError("weights= goes with data. The fit's own rows have the fit's weights.")
    if data is None:
        design = fit.design
        rows = np.flatnonzero(~design.missing[part])
        (models, observed), counts = own_rows(fit, part, rows), design.frequencies()[rows]
        frame, positions = design.frame, design.positions[rows]
    else:
        frame = Frame(data)
        models, observed, counts, positions = _other_rows(fit, part, frame, weights)
    if predictions is not None or fit.likelihood.effects or effects != "average":
        if predictions is None:
            table = _predicted(fit, part, data, effects)[positions]
        else:
            table = margin_of(fit, part, frame, predictions)[positions]
        if (unknown := np.isnan(table).any(1)).any():
            warn(f"The metrics leave out {counted(unknown.sum())} with no prediction.")
        observed = Observed.of(observed.y[~unknown], observed.scores, observed.ranks[~unknown])
        result = metrics_of_table(table[~unknown], observed, counts[~unknown])
        if np.isinf(result["log_score"]):
            warn(
                "The log score is infinite, since some rows' own levels are given no probability. "
                "In cross-validation, so is a level that the other folds lack: use the `loglik` of "
                "oj.cross_validate instead, which scores it with its neighbour."
            )
    else:
        result = pd.Series(metrics_of(models, _varying(observed), [counts])[0, 0], METRICS)
    if fit.status == "separated" and predictions is None:
        lost = ["calibration_slope", "log_score"][: 1 + (data is not None)]
        result[lost] = np.nan
        warn(f"The fit is separated, which leaves {listed(lost)} undetermined. Add a penalty.")
    return result


def _predicted(fit: Fitted, part: int, data: Any, effects: str) -> np.ndarray:
    """One outcome's probabilities (rows, levels). The caller reports the rows that have none."""
    with without_warnings():
        at = points(fit, data, part, effects=effects)
    return at.among_all(at.response.raw_probabilities(part).clip(0))


def _varying(observed: Observed) -> Observed:
    if not observed.ranks.any():
        raise DataError("Metrics need rows with a prediction and at least two different outcomes.")
    return observed


def _other_rows(
    fit: Fitted, part: int, frame: Frame, weights: Any
) -> tuple[Models, Observed, np.ndarray, np.ndarray]:
    """The rows that can be scored, with their weights and positions."""
    chosen, given = fit.layout.outcomes[part], Weights("fractional_weights", weights).read(frame)
    counts = next(iter(given.values())).values if given else np.ones(len(frame))
    own = None if given or fit.imputations else rows_of(fit)
    if own is not None and np.ptp(own.frequencies()):
        warn("The fit has weights, and these rows count equally. If they have any, give weights=.")
    y, values, unseen = read_observed(chosen, frame)
    at = points(fit, frame, part)
    gaps = at.response.link_gaps(part, np.unique([0, len(chosen.levels) - 2])).max(1)
    usable = (gaps == 0) & ~at.response.invalid(part)
    usable &= (y[at.complete] >= 0) & (counts[at.complete] > 0)
    rows = at.complete[usable]
    if len(left := np.setdiff1d(np.flatnonzero(counts != 0), rows)):
        warn(
            f"The metrics leave out {len(left):,} of {counted(len(frame))}, for lack of an "
            f"outcome, a weight or a prediction: {listed(frame.index[left], 10)}."
        )
    if unseen[rows].any() and not fit.layout.many_levels:
        levels = frame.series(chosen.name).iloc[rows[unseen[rows]]].unique()
        warn(
            f"The fit has not seen {listed(levels)} in {chosen.name!r}. The scores take each for "
            "the nearest lower level that it has."
        )
    models = _as_models(fit, part, [x[usable] for x in at.x], len(rows))
    observed = Observed.of(y[rows], level_scores(chosen, None), values[rows])
    return models, observed, counts[rows], rows


def read_observed(outcome: Outcome, frame: Frame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`Observed.y`, with -1 where missing; numbers in the outcome's order; and what is unseen."""
    name, declared = outcome.name, outcome.declared
    labels = read_labels(name, frame.series(name))
    numeric = declared.dtype.kind in "iuf" and labels.levels.dtype.kind in "iuf"
    if numeric and declared.is_monotonic_increasing:
        labels = numeric_levels(name, in_order(name, labels, None))[0]
        levels = outcome.levels.to_numpy(float)
        values = np.append(as_levels(labels.levels.to_numpy(), levels), np.nan)[labels.codes]
        y = (levels.searchsorted(values, "right") - 1).clip(0)
        unseen = levels[y] != values
    else:
        values = in_order(name, labels, declared.tolist()).codes
        y, unseen = (outcome.used.cumsum() - 1).clip(0)[values], ~outcome.used[values]
    return np.where(labels.codes < 0, -1, y), values, unseen


def margin_of(fit: Fitted, part: int, frame: Frame, predictions: Any) -> np.ndarray:
    """One outcome's probabilities (rows, levels), from a table like `predict`'s."""
    table, cells = np.asarray(predictions, float), cell_names(fit.layout)
    frame.check_index(predictions, "predictions")
    named = isinstance(predictions, pd.DataFrame)
    if table.shape != (len(frame), len(cells)) or (named and not predictions.columns.equals(cells)):
        raise DataError(
            f"predictions must have the {len(frame):,} rows of the data, and the columns of "
            f"predict: {listed(cells)}."
        )
    if (table < 0).any() or (abs(table.sum(1) - 1) > 1e-4).any():
        raise DataError("predictions must be probabilities, which sum to one in each row.")
    return table.reshape(len(table), fit.likelihood.levels[0], -1).sum(2 - part)
