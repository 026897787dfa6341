"""The effect of a treatment on the population that the sample was drawn from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.design.grouping import read_groups
from ordjax.design.references import reference_first
from ordjax.design.variables import equations_of
from ordjax.errors import ModelError, checks_keywords, choose, listed, warn
from ordjax.fitting.events import Events
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.quantity import Estimated, Gap, Quantity
from ordjax.inference.hypotheses import wald
from ordjax.inference.samples import Sample, kinds_of_measure, measure, on_few_rows
from ordjax.inference.tables import crossed, explained_table
from ordjax.inference.typical import categories, shown

_MOST_SUBGROUPS = 100


@checks_keywords
def treatment_effect(
    fit: Fitted,
    variable: str,
    treated: Any = None,
    control: Any = None,
    *,
    by: Any = None,
    at: Mapping[str, Any] | None = None,
    outcome: str | None = None,
    scores: Sequence[float] | None = None,
    effects: str = "average",
    level: float = 0.95,
) -> pd.DataFrame:
    """Compare the sample with everyone treated against the sample with everyone a control.

    Gives the difference in each level's probability and each cumulative one (below 32 levels), in
    the mean, and the "superiority": the chance that a treated subject has a higher outcome than an
    independent control, with ties counting half, tested against 1/2. For a variable with two
    values, the control is by default the reference level, or the lower number. `at` sets other
    variables to given values in every row.

    `by` names a column, or several, whose subgroups are each averaged over their own rows.
    `p_interaction` then tests that a measure is the same in all of them.

    Random `effects` are averaged over, which gives the effect on the population, or are at "zero".
    The standard errors include the sampling of the covariates that are averaged over, which with
    random effects is by whole groups.
    """
    fit = fit if fit.sampling.robust or by is not None else on_few_rows(fit)
    treated, control = arms_of(fit, variable, treated, control)
    measures = {kind: measure(fit, kind, outcome, scores) for kind in kinds_of_measure(fit)}
    matrix = np.concatenate([each.events.matrix for each in measures.values()])
    events = replace(measures["mean"].events, matrix=matrix)
    arms = [Sample.of(fit, effects).at({**(at or {}), variable: v}) for v in (treated, control)]
    keys = [(kind, label) for kind, each in measures.items() for label in each.labels]
    index = pd.MultiIndex.from_tuples([*keys, ("superiority", "")], names=["measure", "on"])
    null, heading = np.append(np.zeros(len(matrix)), 0.5), f"{shown(treated)} vs {shown(control)}"
    if by is None:
        results, df, *_ = _effect(fit, arms, events, slice(None))
        return explained_table(results, df, index, level, null).rename_axis(columns=heading)

    groups, members = subgroups(fit, by)
    found = [_effect(fit, arms, events, rows) for rows in members]
    results = Estimated(*map(np.concatenate, zip(*(each.results for each in found), strict=True)))
    df = np.concatenate([each.df for each in found])
    table = explained_table(results, df, crossed(groups, index), level, np.tile(null, len(groups)))
    p = np.full(len(index), np.nan)
    if interacts(fit, fit.layout.part(outcome), variable, groups.names) and len(groups) > 1:
        p = _heterogeneity(fit, found)
    return table.assign(p_interaction=np.tile(p, len(groups))).rename_axis(columns=heading)


class _Effect(NamedTuple):
    results: Estimated
    df: np.ndarray
    shared: np.ndarray
    """H (measures, any), such that H H' is a covariance, within and between subgroups."""
    own: np.ndarray
    """A further standard error, which is independent of the other subgroups'."""
    gradient: np.ndarray


def _effect(fit: Fitted, samples: list[Sample], events: Events, rows: Any) -> _Effect:
    """The events' outputs, and then the superiority, in some rows of the treated and controls."""
    arms = [sample.average(events, rows) for sample in samples]
    high, low = (np.concatenate([[1], arm.probabilities, [0]]) for arm in arms)
    gain = high - low
    superiority = (1 - np.diff(low) @ (gain[:-1] + gain[1:])) / 2  # Exactly a half for no gain.
    values = np.append(events.matrix @ gain[1:-1], superiority)
    # Superiority is linear in each arm's cumulative probabilities, given the other arm's.
    linear = [
        replace(events, matrix=np.vstack([events.matrix, (other[:-2] - other[2:]) / 2]))
        for other in (low, high)
    ]
    means = arms[0].mean(linear[0]).minus(arms[1].mean(linear[1]))
    results = fit.assess(Quantity(values, means.gradient), linear[0].unit)

    # Each row also adds its own term of the means. Under the model that term is uncorrelated with
    # the row's score. Robust errors do not assume so.
    by_row = arms[0].by_row(linear[0].matrix) - arms[1].by_row(linear[1].matrix)
    influence = np.zeros((fit.design.size, len(values)))
    influence[rows] = (by_row - means.value) / fit.design.frequencies()[rows].sum()
    if fit.sampling.robust:
        shared, own = fit.by_unit(influence + fit.influence_on(means)).T, np.zeros(len(values))
        if fit.settings.firth:  # Its errors are at least the model's.
            own = np.sqrt((results.se**2 - (shared**2).sum(1)).clip(0))
    elif fit.likelihood.effects:  # A group's rows may lie in several subgroups.
        shared = np.hstack([fit.cov_factor(means), fit.by_group(influence).T])
        own = np.zeros(len(values))
    else:
        shared, own = fit.cov_factor(means), np.linalg.norm(fit.by_unit(influence), axis=0)
    se = np.where(np.isnan(results.se), np.nan, np.hypot(np.linalg.norm(shared, axis=1), own))
    results = results._replace(se=se).without(any(arm.is_invalid() for arm in arms), Gap.INVALID)
    return _Effect(results, np.resize(fit.df_of(means), len(values)), shared, own, means.gradient)


def _heterogeneity(fit: Fitted, effects: list[_Effect]) -> np.ndarray:
    """For each measure, the p-value of the test that it is the same in all subgroups."""
    values = np.array([np.where(np.isnan(e.results.se), np.nan, e.results.value) for e in effects])
    own = np.array([each.own for each in effects]).T[..., None] * np.eye(len(effects))
    factors = np.concatenate([np.stack([each.shared for each in effects], 1), own], 2)
    test = wald(np.diff(values.T), np.diff(factors, axis=1), fit.complete_df)
    gradients = np.diff([each.gradient for each in effects], axis=0).swapaxes(0, 1)
    each = map(Quantity, np.diff(values.T), gradients)
    return test.columns(np.array([fit.joint_df(one, fit.df_residual) for one in each]))["p"]


def subgroups(fit: Fitted, by: Any) -> tuple[pd.Index, list[np.ndarray]]:
    """The groups that the fit's rows are in, and each one's rows. A row may be in none."""
    ((name, labels),) = read_groups(fit.design.frame, by).items()
    codes = fit.design.kept(labels.codes)
    used = np.unique(codes[codes >= 0])
    if not 0 < len(used) <= _MOST_SUBGROUPS:
        raise ModelError(
            f"{name!r} has {len(used):,} values in the fit's rows, and by takes 1 to "
            f"{_MOST_SUBGROUPS}. Group a number first, as with pd.cut."
        )
    return labels.levels[used], [np.flatnonzero(codes == code) for code in used]


def observations(fit: Fitted, part: int, rows: np.ndarray) -> float:
    """How many of one outcome some rows stand for. A sampling weight does not repeat its row."""
    rows = rows[~fit.design.missing[part, rows]]
    if fit.sampling.weighted:
        return len(rows) * fit.nobs / fit.design.size
    return fit.design.frequencies()[rows].sum()


def interacts(fit: Fitted, part: int, variable: str, by: Sequence[str]) -> bool:
    """Does the model let a variable's effect differ by these? If not, a warning says so."""
    equations = [each for each in equations_of(fit.layout) if each.part == fit.layout.parts[part]]
    modifiers = {name for equation in equations for name in equation.modifiers(variable)}
    if absent := [name for name in by if name not in modifiers]:
        warn(
            f"The model has no interaction of {variable!r} with {listed(absent)}, so it assumes "
            "what a test of interaction would test, and that test is NaN. Add the interaction to "
            "the formula."
        )
    return not absent


def arms_of(fit: Fitted, variable: str, treated: Any, control: Any) -> tuple[Any, Any]:
    """The treated and the control value, which a variable with two values implies."""
    choose("variable", variable, fit.design.covariates)
    if treated is not None and control is not None:
        return treated, control
    values = categories(fit, variable, fit.design.size) or []
    others = [
        v for v in reference_first(fit.layout, variable, values) if v not in (treated, control)
    ]
    if len(others) != (treated is None) + (control is None):
        raise ModelError(
            f"Give both the treated and the control value of {variable!r}, which has the values "
            f"{listed(values)}."
        )
    return others[-1] if treated is None else treated, others[0] if control is None else control
