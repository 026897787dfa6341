"""What a fit says about given rows: probabilities, means and quantiles, with intervals."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy

from ordjax.backend import elementwise
from ordjax.backend.rowwise import in_blocks
from ordjax.core.links import LINKS
from ordjax.design.names import cell_names, cut_names
from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.fitting.fitted import Fitted
from ordjax.inference.events import Above, Cells, Events
from ordjax.inference.prediction import Points, invalid_rows, points, warn_of_invalid, with_errors
from ordjax.inference.wald import critical


def level_scores(fit: Fitted, part: int, scores: Sequence[float] | None) -> np.ndarray:
    """The value of each level: as given, or its own number, or its declared rank from 1."""
    outcome = fit.layout.outcomes[part]
    if scores is None:
        numeric = outcome.levels.dtype.kind in "iufb"
        return outcome.levels.to_numpy(float) if numeric else np.flatnonzero(outcome.used) + 1.0
    if len(scores) != len(outcome.levels):
        raise ModelError(
            f"Give a score for each of the {len(outcome.levels)} levels of {outcome.name!r}."
        )
    return np.asarray(scores, float)


def _of_events(fit: Fitted, events: Events, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The outputs (rows, outputs) and their gradients."""
    chances, slopes = events.derivatives(events.slots(fit.standard.params, x), 1)
    return events.combined(chances).T, events.gradients(slopes, x)


def _conditional(
    fit: Fitted, cells: Events, part: int, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's share of the other outcome's level, and its gradient."""
    chances, gradients = _of_events(fit, cells, x)
    tables = np.concatenate([chances[..., None], gradients], 2)
    tables = tables.reshape(len(tables), *fit.likelihood.levels, tables.shape[2])
    given = tables.sum(1 + part, keepdims=True)
    shares = tables[..., :1] / given[..., :1]
    slopes = (tables - shares * given)[..., 1:] / given[..., :1]
    return shares.reshape(chances.shape), slopes.reshape(gradients.shape)


def _arguments(
    fit: Fitted, part: int, x: np.ndarray, cuts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The link's argument at each row's own cuts (count, rows), and its gradient."""
    margin, params = fit.likelihood.margins[part], fit.standard.params
    values = np.array([margin.at_cut(params, x, cut) for cut in cuts])
    gradients = np.zeros((len(cuts), fit.likelihood.size, x.shape[1]))
    for gradient, value, cut in zip(gradients, values, cuts, strict=True):
        for term in margin.location.terms:
            gradient[term.params] = margin.rescaled(term.design(x, cut), params, x)
        for term in margin.scale.terms if margin.scale else ():
            gradient[term.params] = -value * term.covariates(x)
    return values.T, gradients.transpose(2, 0, 1)


def _table(fit: Fitted, at: Points, labels: pd.Index | None, **columns: np.ndarray) -> pd.DataFrame:
    """Columns (rows, labels) in long form, with NaN for the rows where the model is not valid."""
    warn_of_invalid(at, invalid := invalid_rows(fit, at.x))
    spread = {
        name: at.spread(np.where(invalid[:, None], np.nan, values)).ravel()
        for name, values in columns.items()
    }
    return pd.DataFrame(spread, at.index if labels is None else at.crossed(labels))


def _logit_limits(p: np.ndarray, se: np.ndarray, level: float) -> dict[str, np.ndarray]:
    with np.errstate(all="ignore"):
        p = np.clip(p, 0, 1)
        centre, margin = (
            scipy.special.logit(p),
            critical(level) * np.where(p * (1 - p) > 0, se / (p * (1 - p)), 0),
        )
    return {
        "estimate": p,
        "se": se,
        "lower": scipy.special.expit(centre - margin),
        "upper": scipy.special.expit(centre + margin),
    }


@checks_keywords
def probabilities(
    fit: Fitted,
    data: Any = None,
    kind: str = "level",
    *,
    outcome: str | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """Probabilities for each row of `data`, with intervals that are symmetric on the logit scale.

    `kind` is "level" or, for two outcomes, its synonym "joint"; "cumulative", for P(Y >= level);
    "marginal", for one `outcome` of two; or "conditional", for one `outcome` given the other.
    """
    two = len(fit.layout.outcomes) == 2
    choose("kind", kind, ["level", "cumulative", *["joint", "marginal", "conditional"] * two])
    part = 0 if kind in ("level", "joint") else fit.part(outcome)
    own, at = fit.layout.outcomes[part].levels, points(fit, data)
    labels = {"cumulative": pd.Index(cut_names(own), name=own.name), "marginal": own}.get(
        kind, cell_names(fit.layout)
    )
    events: Events = Cells(fit.likelihood, part if kind == "marginal" else None)
    if kind == "cumulative":
        events = Above(fit.likelihood, part)
    function = partial(_of_events, fit, events)
    if kind == "conditional":
        function = partial(_conditional, fit, events, part)
    estimate, se = with_errors(fit, function, len(labels), at.x)
    return _table(fit, at, labels, **_logit_limits(estimate, se, level))


@checks_keywords
def exceedance(
    fit: Fitted, data: Any, values: Any, *, outcome: str | None = None, level: float = 0.95
) -> pd.DataFrame:
    """P(Y >= value) for each row of `data`. For a numeric outcome, a value need not be a level."""
    part, values = fit.part(outcome), pd.Index(np.atleast_1d(np.asarray(values, object)).tolist())
    levels, at = fit.layout.outcomes[part].levels, points(fit, data)
    if levels.dtype.kind in "iuf" and levels.is_monotonic_increasing:
        cuts = levels.searchsorted(values) - 1
    else:
        for value in values:
            choose("level", value, levels)
        cuts = levels.get_indexer(values) - 1
    inner = np.tile(np.clip(cuts, 0, len(levels) - 2).astype(np.int32)[:, None], len(at.complete))
    predictor, se = with_errors(fit, partial(_arguments, fit, part), len(cuts), at.x, inner)
    predictor = np.where(cuts < 0, np.inf, np.where(cuts > len(levels) - 2, -np.inf, predictor))
    z = critical(level)
    ends = np.stack([predictor, predictor - z * se, predictor + z * se])
    found = elementwise.sides(fit.likelihood.margins[part].link, ends)[0]
    return _table(
        fit, at, values.rename(levels.name), estimate=found[0], lower=found[1], upper=found[2]
    )


@checks_keywords
def mean(
    fit: Fitted,
    data: Any = None,
    *,
    scores: Sequence[float] | None = None,
    outcome: str | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """The mean outcome for each row of `data`. By default, labels score 1, 2, ..."""
    part, at = fit.part(outcome), points(fit, data)
    values = level_scores(fit, part, scores)
    rises = Above(fit.likelihood, part, np.diff(values)[None])
    rise, se = with_errors(fit, partial(_of_events, fit, rises), 1, at.x)
    estimate = values[0] + rise
    margin = critical(level) * se
    return _table(
        fit, at, None, estimate=estimate, se=se, lower=estimate - margin, upper=estimate + margin
    )


@checks_keywords
def quantiles(
    fit: Fitted,
    data: Any = None,
    q: Any = 0.5,
    *,
    interpolate: bool = False,
    outcome: str | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """Quantiles for each row of `data`: the lowest level whose cumulative probability reaches q.

    `interpolate` gives values between the levels of a numeric outcome, as rms does. The interval
    is Woodruff's: the levels at which the cumulative probability is within its margin of q.
    """
    part, q, at = fit.part(outcome), np.atleast_1d(np.asarray(q, float)), points(fit, data)
    if not ((q > 0) & (q < 1)).all():
        raise ModelError(f"q must lie between 0 and 1, as 0.5 does, and not be {q.tolist()}.")
    levels, margin = fit.layout.outcomes[part].levels, fit.likelihood.margins[part]
    scores, target = level_scores(fit, part, None), LINKS[margin.link].quantile(1 - q, np)
    reach = critical(level) * np.array([0, 1, -1])[:, None, None]

    def block(x: np.ndarray) -> np.ndarray:
        """The estimates and their limits, as (3, rows, q)."""
        arguments = margin.at_every_cut(fit.standard.params, x).T
        cuts = np.minimum((arguments[:, None] > target[:, None]).sum(2), len(levels) - 2)
        ends = (
            target + reach * with_errors(fit, partial(_arguments, fit, part), len(q), x, cuts.T)[1]
        )
        if not interpolate:
            return (arguments[:, None] > ends[..., None]).sum(3)
        chances, below = (elementwise.sides(margin.link, own)[1] for own in (ends, arguments))
        for row, own in enumerate(below):
            chances[:, row] = _interpolated(chances[:, row], own, scores)
        return chances

    estimate, lower, upper = np.concatenate([*in_blocks(block, at.x, per_row=len(levels))], 1)
    table = _table(fit, at, pd.Index(q, name="q"), estimate=estimate, lower=lower, upper=upper)
    if interpolate:
        return table
    codes, dtype = table.fillna(-1).astype(int), pd.CategoricalDtype(levels, ordered=True)
    as_levels = table.assign(**{c: pd.Categorical.from_codes(codes[c], dtype=dtype) for c in codes})
    return as_levels.astype(float) if levels.dtype.kind in "iuf" else as_levels


def _interpolated(q: np.ndarray, below: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Liu, Shepherd, Li and Harrell's (2017) blend of each level with the next."""
    share = (below - below[0]) / max(below[-1] - below[0], np.finfo(float).tiny)
    blended = [values[0], *((1 - share) * values[:-1] + share * values[1:]), values[-1]]
    return np.interp(q, [0, *below, 1], blended)
