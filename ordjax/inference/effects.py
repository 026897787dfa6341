"""What a fit says about given rows: probabilities, means and quantiles, with intervals."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy

from ordjax.core.likelihood import Likelihood
from ordjax.core.links import LINKS
from ordjax.design.names import cell_names, cut_names
from ordjax.engine.kernel import jit
from ordjax.engine.rowwise import each_block, map_rows
from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.fitting.fitted import Fitted
from ordjax.inference.prediction import Points, invalid_rows, points, warn_of_invalid, with_errors
from ordjax.inference.wald import critical


def above(likelihood: Likelihood, params: Any, x: Any, part: int) -> Any:
    """P(Y >= level) for each level but the lowest, as (cuts, rows)."""
    margin = likelihood.margins[part]
    return LINKS[margin.link].sides(margin.at_every_cut(params, x))[0]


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


@cache
def _kernel(kind: str, part: int) -> Any:
    def function(likelihood: Likelihood, params: Any, *rest: Any) -> Any:
        if kind == "cumulative":
            return above(likelihood, params, rest[0], part)
        if kind == "mean":
            return (jnp.diff(rest[0]) @ above(likelihood, params, rest[1], part))[None] + rest[0][0]
        if kind == "predictor":
            return jnp.stack(
                [likelihood.margins[part].at_cut(params, rest[0], cut) for cut in rest[1]]
            )
        if kind == "marginal":
            return Likelihood((likelihood.margins[part],)).probabilities(params, rest[0])
        joint = likelihood.probabilities(params, rest[0])
        if kind == "conditional":
            table = joint.reshape(*likelihood.levels, -1)
            return (table / table.sum(1 - part, keepdims=True)).reshape(joint.shape)
        return joint

    return function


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
    kernel = _kernel(kind, 1 - part if kind == "conditional" else part)
    return _table(
        fit, at, labels, **_logit_limits(*with_errors(fit, kernel, len(labels), at.x), level)
    )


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
    predictor, se = with_errors(fit, _kernel("predictor", part), len(cuts), at.x, inner)
    predictor = np.where(cuts < 0, np.inf, np.where(cuts > len(levels) - 2, -np.inf, predictor))
    link, z = LINKS[fit.likelihood.margins[part].link], critical(level)
    ends = np.stack([predictor, predictor - z * se, predictor + z * se])
    found = map_rows(_distribution(link), (), ends.ravel()).reshape(ends.shape)
    return _table(
        fit, at, values.rename(levels.name), estimate=found[0], lower=found[1], upper=found[2]
    )


@cache
def _distribution(link: Any) -> Any:
    return jit(lambda predictor: link.sides(predictor)[0])


@checks_keywords
def mean(
    fit: Fitted,
    data: Any = None,
    *,
    scores: Sequence[float] | None = None,
    outcome: str | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """The mean outcome for each row of `data`. Levels that are not numbers score 1, 2, ... by
    default.
    """
    part, at = fit.part(outcome), points(fit, data)
    estimate, se = with_errors(
        fit, _kernel("mean", part), 1, at.x, shared=(level_scores(fit, part, scores),)
    )
    margin = critical(level) * se
    return _table(
        fit, at, None, estimate=estimate, se=se, lower=estimate - margin, upper=estimate + margin
    )


@cache
def _every_cut(part: int) -> Any:
    def function(likelihood: Likelihood, params: Any, x: Any) -> Any:
        predictor = likelihood.margins[part].at_every_cut(params, x)
        return predictor.T, LINKS[likelihood.margins[part].link].sides(predictor)[1].T

    return jit(function)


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
    levels, link = fit.layout.outcomes[part].levels, LINKS[fit.likelihood.margins[part].link]
    scores, target, found, first = level_scores(fit, part, None), link.quantile(1 - q, np), [], 0
    shared = fit.likelihood, fit.standard.params
    for count, (predictor, below) in each_block(
        _every_cut(part), shared, at.x, per_row=4 * len(levels)
    ):
        x, first = at.x[:, first : first + count], first + count
        cuts = np.minimum((predictor[:count, None] > target[:, None]).sum(2), len(levels) - 2)
        margin = (
            critical(level)
            * with_errors(fit, _kernel("predictor", part), len(q), x, cuts.T.astype(np.int32))[1]
        )
        ends = target + margin * np.array([0, 1, -1])[:, None, None]
        if interpolate:
            chances = 1 - map_rows(_distribution(link), (), ends.ravel()).reshape(ends.shape)
            found.append(
                np.stack([_interpolated(chances[:, i], below[i], scores) for i in range(count)], 1)
                if count
                else ends
            )
        else:
            found.append((predictor[:count, None] > ends[..., None]).sum(3))
    estimate, lower, upper = np.concatenate(found, 1)
    table = _table(fit, at, pd.Index(q, name="q"), estimate=estimate, lower=lower, upper=upper)
    if interpolate:
        return table
    as_levels = (
        table.fillna(-1)
        .astype(int)
        .apply(lambda codes: pd.Categorical.from_codes(codes, levels, ordered=True))
    )
    return as_levels.astype(float) if levels.dtype.kind in "iuf" else as_levels


def _interpolated(q: np.ndarray, below: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Liu, Shepherd, Li and Harrell (2017): a blend that moves from each level to the next as q
    rises.
    """
    share = (below - below[0]) / max(below[-1] - below[0], np.finfo(float).tiny)
    blended = [values[0], *((1 - share) * values[:-1] + share * values[1:]), values[-1]]
    return np.interp(q, [0, *below, 1], blended)
