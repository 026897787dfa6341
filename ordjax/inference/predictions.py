"""What a fit says about given rows: probabilities, means and quantiles, with intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy

from ordjax.core.links import LINKS
from ordjax.core.predictors import Predictor
from ordjax.design.design import stacked
from ordjax.design.names import cell_names, cut_names
from ordjax.design.outcomes import Outcome, as_levels
from ordjax.errors import ModelError, checks_keywords, choose, listed
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.events import Above, Cells
from ordjax.fitting.quantity import Gap, of_values
from ordjax.fitting.response import Response, link_probability
from ordjax.inference.points import Points, points
from ordjax.inference.tables import critical


def level_scores(outcome: Outcome, scores: Sequence[float] | None) -> np.ndarray:
    """The value of each level: as given, in order or by level; else its number or its rank."""
    if scores is None:
        numeric = outcome.levels.dtype.kind in "iufb"
        return outcome.levels.to_numpy(float) if numeric else np.flatnonzero(outcome.used) + 1.0
    reported = outcome.as_reported.used
    if isinstance(scores, Mapping | pd.Series):
        levels, keyed = outcome.as_reported.levels, pd.Series(scores)
        if levels.isin(keyed.index).all():
            scores = keyed[levels].tolist()
        elif not isinstance(keyed.index, pd.RangeIndex) or isinstance(scores, Mapping):
            raise ModelError(f"scores must have a value for each level: {listed(levels)}.")
    if len(scores) != reported.sum():
        raise ModelError(
            f"Give a score for each of the {reported.sum()} levels of {outcome.name!r}."
        )
    return np.asarray(scores, float)[outcome.used[reported]]


def by_reported_cell(outcomes: Sequence[Outcome], values: np.ndarray) -> np.ndarray:
    """Values (rows, cells) with a zero for each cell that is reported, but that no row had."""
    if all(outcome.reported is None for outcome in outcomes):
        return values
    present = np.ix_(*(outcome.used[outcome.as_reported.used] for outcome in outcomes))
    table = np.zeros((len(values), *(outcome.as_reported.used.sum() for outcome in outcomes)))
    table[:, *present] = values.reshape(len(values), *(outcome.used.sum() for outcome in outcomes))
    return table.reshape(len(values), -1)


def _table(
    at: Points, part: int | None, gaps: np.ndarray, labels: pd.Index | None, **columns: np.ndarray
) -> pd.DataFrame:
    """Columns (rows, labels) in long form, with NaN for the rows where the model is not valid."""
    invalid = at.response.invalid(part)[:, None]
    at.explain(np.where(invalid, Gap.INVALID, gaps))
    blank = invalid | (of_values(gaps) > 0)
    long = {
        name: at.among_all(np.where(blank, np.nan, values)).ravel()
        for name, values in columns.items()
    }
    return pd.DataFrame(long, at.index if labels is None else at.crossed(labels))


@checks_keywords
def predict(
    fit: Estimates,
    data: Any = None,
    kind: str = "level",
    *,
    outcome: str | None = None,
    effects: str = "average",
) -> pd.DataFrame:
    """The probability of each level or cell, for each row of `data` (by default the fit's).

    `kind="linear"` gives one `outcome`'s linear predictor instead: x'beta with any offset, and no
    intercept or scale. It is one column, or one per cut under trend or nominal terms.
    `kind="link"` gives the link's whole argument at each cut, such as the logit of P(Y >= level).

    Random `effects` are averaged over, which describes the population or a row of a new group. With
    "zero" they are those of a typical group, and with "groups" the modes of each row's own. What
    "link" averages is the probability, and "linear" includes w'b only for "groups".

    A row is NaN if it lacks a covariate, lies outside a spline's range, lies where the model is
    not valid, or lies where the fit's data say nothing, as in an empty cell of an interaction.
    """
    choose("kind", kind, ["level", "linear", "link"])
    if kind != "level":
        part = fit.layout.part(outcome)
        at = points(fit, data, part, kind == "link", effects)
        averaged = kind == "link" and effects == "average" and bool(fit.likelihood.effects)
        return _linear_predictor(fit, part, at, kind, averaged)
    if outcome is not None and len(fit.layout.outcomes) == 2:
        raise ModelError('For one outcome of two, use probabilities(data, "marginal", outcome=).')
    at = points(fit, data, effects=effects)
    table, gaps = at.response.raw_probabilities(), at.response.gaps()
    at.explain(gaps)
    table[gaps > 0] = np.nan
    table = by_reported_cell(fit.layout.outcomes, np.maximum(table, 0, out=table))
    return pd.DataFrame(at.among_all(table), at.index, cell_names(fit.layout), copy=False)


def _linear_predictor(
    fit: Estimates, part: int, at: Points, kind: str, averaged: bool
) -> pd.DataFrame:
    margin, x = fit.likelihood.margins[part], at.response.given(stacked(at.x, len(at.complete)))
    labels = cut_names(fit.layout.outcomes[part].levels)
    if kind == "linear":
        labels = labels if margin.can_cross else ["linear"]
        location = replace(margin.location, cuts=len(labels), terms=margin.location.terms[1:])
        margin = replace(margin, location=location, scale=None)
    gaps = at.response.link_gaps(part, np.arange(len(labels)))
    if kind == "linear" and fit.status == "separated":
        gaps = np.where(gaps == Gap.SEPARATED, Gap.NONE, gaps)  # Those may be the intercepts'.
        gaps = np.where(_is_undetermined(fit, margin.location, x), Gap.SEPARATED, gaps)
    at.explain(gaps)
    values = margin.at_every_cut(fit.point, x).T
    if averaged:
        cuts = np.tile(np.arange(values.shape[1])[:, None], len(values))
        values = at.response.link_arguments(part, cuts).value
    return pd.DataFrame(at.among_all(np.where(gaps > 0, np.nan, values)), at.index, labels)


def _is_undetermined(fit: Estimates, location: Predictor, x: np.ndarray) -> np.ndarray:
    """Where (rows, cuts) separation leaves a predictor without intercepts undetermined."""
    undetermined = np.zeros((x.shape[1], location.cuts), bool)
    terms = [term for term in location.terms if term.role != "effect"]
    for cut in range(location.cuts) if terms else ():
        weights = np.vstack([term.design(x, np.full(x.shape[1], cut)) for term in terms]).T
        results = fit.assess_combinations(weights, np.concatenate([t.params for t in terms]))
        undetermined[:, cut] = results.gap == Gap.SEPARATED
    return undetermined


@checks_keywords
def probabilities(
    fit: Estimates,
    data: Any = None,
    kind: str = "level",
    *,
    outcome: str | None = None,
    effects: str = "average",
    level: float = 0.95,
) -> pd.DataFrame:
    """Probabilities for each row of `data`, with intervals that are symmetric on the logit scale.

    `kind` is "level" or, for two outcomes, its synonym "joint"; "cumulative", for P(Y >= level);
    "marginal", for one `outcome` of two; or "conditional", for one `outcome` given the other.

    Random `effects` are as in `predict`. For "groups", the intervals also allow for what the data
    leave unknown of each group's effects.
    """
    two = len(fit.layout.outcomes) == 2
    choose("kind", kind, ["level", "cumulative", *["joint", "marginal", "conditional"] * two])
    part = 0 if kind in ("level", "joint") else fit.layout.part(outcome)
    margin, chosen = part if kind in ("cumulative", "marginal") else None, fit.layout.outcomes[part]
    at, levels = points(fit, data, margin, effects=effects), chosen.as_reported.levels
    if kind == "cumulative":
        labels = pd.Index(cut_names(levels), name=levels.name)
        results = at.response.of_events(Above(fit.likelihood, part))
        p, se, gaps = (
            np.pad(array, [(0, 0), (1, 1)], constant_values=(first, 0))[
                :, chosen.levels_below[1:-1]
            ]
            for array, first in zip(results, (1, 0, 0), strict=True)
        )
    else:
        labels = cell_names(fit.layout) if margin is None else levels
        if kind == "conditional":
            results = at.response.conditional(part)
        else:
            results = at.response.of_events(Cells(fit.likelihood, margin))
        outcomes = fit.layout.outcomes if margin is None else [chosen]
        p, se, gaps = (by_reported_cell(outcomes, array) for array in results)
    with np.errstate(all="ignore"):
        p = np.clip(p, 0, 1)
        slope = np.where(p * (1 - p) > 0, 1 / (p * (1 - p)), 0)
        width = critical(level, _df(fit, effects)) * se * slope
        lower, upper = (scipy.special.expit(scipy.special.logit(p) + s * width) for s in (-1, 1))
    return _table(at, margin, gaps, labels, estimate=p, se=se, lower=lower, upper=upper)


@checks_keywords
def exceedance(
    fit: Estimates,
    data: Any,
    values: Any,
    *,
    outcome: str | None = None,
    effects: str = "average",
    level: float = 0.95,
) -> pd.DataFrame:
    """P(Y >= value) for each row of `data`. For a numeric outcome, a value need not be a level."""
    at = points(fit, data, part := fit.layout.part(outcome), effects=effects)
    values = pd.Index(np.atleast_1d(np.asarray(values, object)).tolist())
    if values.empty:
        raise ModelError("values must hold at least one value of the outcome.")
    chosen = fit.layout.outcomes[part]
    levels, count = chosen.as_reported.levels, fit.likelihood.levels[part]
    if levels.dtype.kind in "iuf" and levels.is_monotonic_increasing:
        if values.hasnans or values.inferred_type == "string":
            raise ModelError(f"values must be numbers, as the outcome is, not {listed(values)}.")
        positions = levels.searchsorted(as_levels(values.to_numpy(), levels.to_numpy()))
    else:
        for value in values:
            choose("level", value, levels)
        positions = levels.get_indexer(values)
    cuts = chosen.levels_below[positions] - 1
    inner = cuts.clip(0, count - 2)
    argument, se, gaps = at.response.link_arguments(part, np.tile(inner[:, None], len(at.complete)))
    argument = np.where(cuts < 0, np.inf, np.where(cuts > count - 2, -np.inf, argument))
    width = critical(level, _df(fit, effects)) * np.where(cuts == inner, se, 0)
    ends = np.stack([argument, argument - width, argument + width])
    p, lower, upper = link_probability(fit.likelihood.margins[part].link, ends)
    labels = values.rename(levels.name)
    return _table(at, part, gaps * (cuts == inner), labels, estimate=p, lower=lower, upper=upper)


@checks_keywords
def mean(
    fit: Estimates,
    data: Any = None,
    *,
    scores: Sequence[float] | None = None,
    outcome: str | None = None,
    effects: str = "average",
    level: float = 0.95,
) -> pd.DataFrame:
    """The mean outcome for each row of `data`. By default, labels score 1, 2, ..."""
    at = points(fit, data, part := fit.layout.part(outcome), effects=effects)
    values = level_scores(fit.layout.outcomes[part], scores)
    rises = Above(fit.likelihood, part, np.diff(values)[None])
    rise, se, gaps = at.response.of_events(rises)
    estimate, width = values[0] + rise, critical(level, _df(fit, effects)) * se
    lower, upper = estimate - width, estimate + width
    return _table(at, part, gaps, None, estimate=estimate, se=se, lower=lower, upper=upper)


@checks_keywords
def quantiles(
    fit: Estimates,
    data: Any = None,
    q: Any = 0.5,
    *,
    interpolate: bool = False,
    outcome: str | None = None,
    effects: str = "average",
    level: float = 0.95,
) -> pd.DataFrame:
    """Quantiles for each row of `data`: the lowest level whose cumulative probability reaches q.

    `interpolate` gives values between the levels of a numeric outcome, as rms does. The interval
    is Woodruff's: the levels at which the cumulative probability is within its margin of q.
    """
    at = points(fit, data, part := fit.layout.part(outcome), effects=effects)
    q = np.atleast_1d(np.asarray(q, float))
    if not (len(q) and ((q > 0) & (q < 1)).all()):
        raise ModelError(f"q must lie between 0 and 1, as 0.5 does, and not be {q.tolist()}.")
    chosen = fit.layout.outcomes[part]
    link = fit.likelihood.margins[part].link
    response = at.response
    levels = chosen.levels
    targets = np.tile(LINKS[link].quantile(1 - q, np)[:, None], response.rows)
    cuts = response.cuts_above(part, targets).clip(max=len(levels) - 2)
    _, se, gaps = response.link_arguments(part, cuts)
    width = critical(level, _df(fit, effects)) * se.T
    ends = np.concatenate([targets, targets + width, targets - width])
    values = codes = response.cuts_above(part, ends)
    if interpolate:
        shares = 1 - link_probability(link, ends)
        values = _interpolated(response, part, shares, codes, level_scores(chosen, None))
    estimate, lower, upper = (
        each.T for each in np.split(np.where(np.isnan(ends), np.nan, values), 3)
    )
    labels = pd.Index(q, name="q")
    table = _table(at, part, gaps, labels, estimate=estimate, lower=lower, upper=upper)
    if interpolate:
        return table
    codes, dtype = table.fillna(-1).astype(int), pd.CategoricalDtype(levels, ordered=True)
    as_levels = table.assign(**{c: pd.Categorical.from_codes(codes[c], dtype=dtype) for c in table})
    return as_levels.astype(float) if levels.dtype.kind in "iuf" else as_levels


def _interpolated(
    response: Response, part: int, q: np.ndarray, codes: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Liu, Shepherd, Li and Harrell's (2017) blend of each level with the next.

    The quantile is linear between the two cuts around the level `codes` (count, rows). A cut has
    the blend of its two levels that its P(below) has of the first and last cuts' P(below).
    """
    last = len(values) - 2
    cuts = np.stack([codes - 1, codes, 0 * codes, 0 * codes + last])
    *around, first, final = response.above(part, cuts.clip(0, last))[1]
    knots, blends = [], []
    for cut, below in zip(cuts, around, strict=False):
        share = (below - first) / np.maximum(final - first, np.finfo(float).tiny)
        blend = (1 - share) * values[cut.clip(0)] + share * values[(cut + 1).clip(max=last + 1)]
        knots.append(np.where(cut < 0, 0, np.where(cut > last, 1, below)))
        blends.append(blend)
    along = (q - knots[0]) / np.maximum(knots[1] - knots[0], np.finfo(float).tiny)
    return blends[0] + along.clip(0, 1) * (blends[1] - blends[0])


def _df(fit: Estimates, effects: str) -> float:
    """A known group's own rows tell where it lies, however few the groups are."""
    return fit.df_residual if effects == "groups" else fit.prediction_df
