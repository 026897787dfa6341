"""Effects averaged over the sample, through whatever the formula does to a variable."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.backend.rowwise import in_blocks
from ordjax.design.design import stacked
from ordjax.design.formulas import is_lookup, names_read
from ordjax.design.frames import Column, Frame
from ordjax.design.layout import like
from ordjax.design.names import cell_names, cut_names
from ordjax.design.row_dependent import recode, row_dependent_terms
from ordjax.errors import ModelError, checks_keywords, choose, listed
from ordjax.fitting.factors import factor_values, reference_first
from ordjax.fitting.fitted import Fitted
from ordjax.inference.effects import level_scores
from ordjax.inference.events import Above, Cells, Events
from ordjax.inference.wald import normal_table


class _Measure(NamedTuple):
    events: Events
    labels: list[Any]


def _kinds(fit: Fitted) -> list[str]:
    """The measures of one outcome, starting with the default."""
    return ["mean"] if fit.likelihood.band else ["level", "cumulative", "mean"]


def _recodable(fit: Fitted) -> Fitted:
    """The fit with equal rows merged, unless a term would then be coded differently."""
    return fit if row_dependent_terms(fit.design) else fit.compact


def _measure(
    fit: Fitted, kind: str | None, outcome: str | None, scores: Sequence[float] | None
) -> _Measure:
    likelihood = fit.likelihood
    kinds = _kinds(fit)
    kind = kind or kinds[0]
    choose("kind", kind, kinds if likelihood.association is None else [*kinds, "joint"])
    if kind == "joint":
        return _Measure(Cells(likelihood), cell_names(fit.layout).tolist())
    part = fit.part(outcome)
    levels = fit.layout.outcomes[part].levels
    if kind == "mean":
        matrix, labels = np.diff(level_scores(fit, part, scores))[None], ["mean"]
    elif kind == "cumulative":
        matrix, labels = np.eye(len(levels) - 1), cut_names(levels)
    else:
        matrix, labels = np.diff(np.eye(len(levels)), axis=1), levels.tolist()
    return _Measure(Above(likelihood, part, matrix), labels)


def _moments(
    fit: Fitted, x: Any, events: Events, order: int, steps: np.ndarray | None = None
) -> list[np.ndarray]:
    """CompleteCases means of the events' probabilities, and of their derivatives in the slots.

    Each has a last axis for its product with 1, and then with each standard column, so nothing is
    kept per row and parameter. With `steps` (columns, count), each has a first axis for the sample
    with every row moved by a step.
    """
    shifts: Any = None if steps is None else _rates(fit, events, steps).transpose(2, 0, 1)

    def block(x: np.ndarray, shares: np.ndarray) -> list[np.ndarray]:
        x = fit.standard.coordinates.apply(x)
        slots, columns = events.slots(fit.standard.params, x), np.vstack([shares, x * shares]).T

        def means(slots: list[np.ndarray]) -> list[np.ndarray]:
            return [np.tensordot(own, columns, 1) for own in events.derivatives(slots, order)]

        if steps is None:
            return means(slots)
        moved = (means(list(map(np.add, slots, shift[..., None]))) for shift in shifts)
        return [np.array(each) for each in zip(*moved, strict=True)]

    shares = fit.design.frequencies() / fit.nobs
    blocks = in_blocks(block, x, shares, per_row=4 * len(events) + len(x) // 4)
    found = reduce(lambda sums, own: list(map(np.add, sums, own)), blocks)
    if steps is not None:
        for own in found:
            own[..., 1:] += np.einsum("l...,cl->l...c", own[..., 0], steps)
    return found


def _standard_steps(fit: Fitted, steps: np.ndarray) -> np.ndarray:
    return fit.standard.coordinates._replace(centre=np.zeros(len(steps))).apply(steps)


def _rates(fit: Fitted, events: Events, steps: np.ndarray) -> np.ndarray:
    """How far the slots (slots, events, count) move with standard steps (columns, count)."""
    # The slots hold the intercepts too, which drown a short step.
    length = abs(steps).max(initial=0) or 1
    ends = np.array(events.slots(fit.standard.params, np.pad(steps / length, [(0, 0), (1, 0)])))
    return (ends[..., 1:] - ends[..., :1]) * length


def _gradient(events: Events, moments: np.ndarray) -> np.ndarray:
    """The gradient of averaged outputs, from the `_moments` of their derivatives in the slots."""
    unit = np.eye(moments.shape[-1])
    return events.gradients(moments, unit[1:], ones=unit[0])[0]


def _average(fit: Fitted, x: Any, events: Events) -> tuple[np.ndarray, np.ndarray]:
    """The averaged outputs, and their gradients."""
    chances, slopes = _moments(fit, x, events, 1)
    return events.combined(chances[:, 0]), _gradient(events, slopes)


def _read(fit: Fitted, variable: str, values: list[Any]) -> Column:
    return like(
        variable, Frame({variable: values}).series(variable), fit.layout.covariates[variable]
    )


def _with(fit: Fitted, values: Mapping[str, Any] | None) -> Fitted:
    """The fit with some variables set to the same value in every row."""
    covariates, size = dict(fit.design.covariates), fit.design.size
    for name, value in (values or {}).items():
        choose("variable", name, covariates)
        if np.ndim(value):
            raise ModelError(f"{name!r} can be set to one value at a time, not to {value!r}.")
        one = _read(fit, name, [value])
        if one.missing() is not None:
            raise ModelError(f"{name!r} cannot be set to a missing value.")
        covariates[name] = one.take(np.zeros(size, np.intp))
    x = recode(fit.design, covariates, size) if values else fit.design.x
    return replace(fit, design=fit.design._replace(covariates=covariates, x=x))


@checks_keywords
def marginal_effects(
    fit: Fitted,
    variables: str | Sequence[str] | None = None,
    kind: str | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    outcome: str | None = None,
    scores: Sequence[float] | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """Average marginal effects of the data's variables, by default all of them.

    For a number the effect is a derivative, and for a factor a difference from its reference level.
    `kind` says on what: each "level"'s probability (the default), "cumulative" probabilities, the
    "mean" (the only choice from 32 levels up), or the "joint" probabilities of two outcomes.
    `at` sets variables to given values in every row.
    """
    fit = _recodable(fit)
    (events, labels), sample = _measure(fit, kind, outcome, scores), _with(fit, at)
    if variables is None:
        offsets = [term.factors[0] for coding in fit.layout.codings for term in coding.side.offsets]
        variables = [name for name in fit.design.covariates if name not in names_read(offsets)]
    moments = cache(lambda: _moments(sample, sample.design.x, events, 2))
    found: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for variable in [variables] if isinstance(variables, str) else variables:
        choose("variable", variable, fit.design.covariates)
        if (values := factor_values(fit, variable)) is not None:
            values = reference_first(fit, variable, values)
            base, *others = _at_each(sample, variable, values, events)
            for value, own in zip(values[1:], others, strict=True):
                found[f"{variable}[T.{value}]"] = own[0] - base[0], own[1] - base[1]
        elif _enters_plainly(fit, variable):
            found[variable] = _plain_derivative(fit, variable, events, *moments()[1:])
        else:
            found[variable] = _derivative(sample, variable, events, fit.design.covariates[variable])
    if not found:
        raise ModelError("The model has no variables whose effects could be averaged.")
    estimates, gradients = map(np.concatenate, zip(*found.values(), strict=True))
    index = pd.MultiIndex.from_product(
        [list(found), pd.Index(labels, tupleize_cols=False)], names=["variable", "on"]
    )
    return normal_table(estimates, fit.covariance.errors(gradients), index, level)


def _at_each(
    fit: Fitted, variable: str, values: list[Any], events: Events
) -> list[tuple[np.ndarray, np.ndarray]]:
    """`_average` with every row at each of a variable's values."""
    interacts = any(names_read(term.factors) != {variable} for term in _terms_of(fit, variable))
    if interacts or row_dependent_terms(fit.design):
        return [_average(fit, _with(fit, {variable: value}).design.x, events) for value in values]
    # Without interactions, a value moves every row alike, and need be coded in only one.
    row = {
        name: own.take(np.zeros(len(values), int)) for name, own in fit.design.covariates.items()
    }
    row[variable] = _read(fit, variable, values)
    coded = stacked(fit.layout.code(row, len(values)), len(values))
    x, steps = _with(fit, {variable: values[0]}).design.x, coded - coded[:, :1]
    moments = zip(*_moments(fit, x, events, 1, _standard_steps(fit, steps)), strict=True)
    return [
        (events.combined(chances[:, 0]), _gradient(events, slopes)) for chances, slopes in moments
    ]


def _terms_of(fit: Fitted, variable: str) -> list[Any]:
    terms = (t for coding in fit.layout.codings for t in coding.side.terms + coding.side.offsets)
    return [term for term in terms if variable in names_read(term.factors)]


def _enters_plainly(fit: Fitted, variable: str) -> bool:
    return all(len(t.factors) == 1 and is_lookup(t.factors[0]) for t in _terms_of(fit, variable))


def _plain_derivative(
    fit: Fitted, variable: str, events: Events, slopes: np.ndarray, curvatures: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Such a variable moves every row's slots alike, so one pass serves all of them."""
    unit = np.array([source.name == variable for source in fit.layout.sources], float)[:, None]
    step = _standard_steps(fit, unit)
    rates = _rates(fit, events, step)[..., 0]
    moments = np.einsum("ae,abem->bem", rates, curvatures) + slopes[..., :1] * np.append(0, step)
    return events.combined((rates * slopes[..., 0]).sum(0)), _gradient(events, moments)


def _derivative(
    fit: Fitted, variable: str, events: Events, observed: Any
) -> tuple[np.ndarray, np.ndarray]:
    """formulaic's transforms have no derivatives, so the variable is nudged, within its range."""
    covariates, size = fit.design.covariates, fit.design.size
    values, spread = covariates[variable][0], observed.values.std() or 1.0
    low, high = min(observed.values.min(), values.min()), max(observed.values.max(), values.max())
    # Small values get small nudges, so that a logarithm is followed closely.
    nudge = 1e-5 * np.where(values == 0, spread, np.minimum(abs(values), spread))
    ends = [np.clip(values + sign * nudge, low, high) for sign in (1, -1)]
    up, down = (
        stacked(
            recode(fit.design, covariates | {variable: observed._replace(values=end)}, size), size
        )
        for end in ends
    )
    x, step = stacked(fit.design.x, size), (up - down) / np.maximum(ends[0] - ends[1], 1e-300)
    length = 1e-5 / (abs(step * fit.standard.coordinates.scale[:, None]).mean(1).max() or 1)
    above, below = (_average(fit, x + sign * length * step, events) for sign in (1, -1))
    return (above[0] - below[0]) / (2 * length), (above[1] - below[1]) / (2 * length)


def _arms(fit: Fitted, variable: str, treated: Any, control: Any) -> tuple[Any, Any]:
    """The treated and the control value, which a variable with two values implies."""
    choose("variable", variable, fit.design.covariates)
    if treated is not None and control is not None:
        return treated, control
    values = factor_values(fit, variable) or np.unique(fit.design.covariates[variable][0]).tolist()
    others = [v for v in reference_first(fit, variable, values) if v not in (treated, control)]
    if len(others) != (treated is None) + (control is None):
        raise ModelError(
            f"Give both the treated and the control value of {variable!r}, which has the values "
            f"{listed(values)}."
        )
    return others[-1] if treated is None else treated, others[0] if control is None else control


@checks_keywords
def treatment_effect(
    fit: Fitted,
    variable: str,
    treated: Any = None,
    control: Any = None,
    *,
    at: Mapping[str, Any] | None = None,
    outcome: str | None = None,
    scores: Sequence[float] | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """Compare the sample with everyone treated against the sample with everyone a control.

    Gives the difference in each level's probability and each cumulative one (below 32 levels), in
    the mean, and the "superiority": the chance that a treated subject has a higher outcome than an
    independent control, with ties counting half, tested against 1/2. For a variable with two
    values, the control is by default the reference level, or the lower number. `at` sets other
    variables to given values in every row.
    """
    fit = _recodable(fit)
    treated, control = _arms(fit, variable, treated, control)
    measures = {kind: _measure(fit, kind, outcome, scores) for kind in _kinds(fit)}
    above = measures["mean"].events
    arms = [
        _moments(fit, _with(fit, {**(at or {}), variable: value}).design.x, above, 1)
        for value in (treated, control)
    ]
    high, low = (np.concatenate([[1], chances[:, 0], [0]]) for chances, _ in arms)
    matrix = np.concatenate([measure.events.matrix for measure in measures.values()])
    estimates = np.append(matrix @ (high - low)[1:-1], -np.diff(low) @ (high[:-1] + high[1:]) / 2)
    # Superiority is linear in each arm's cumulative probabilities.
    gradients = [
        _gradient(replace(above, matrix=np.vstack([matrix, (other[:-2] - other[2:]) / 2])), own)
        for (_, own), other in zip(arms, (low, high), strict=True)
    ]
    keys = [(kind, label) for kind, measure in measures.items() for label in measure.labels]
    index = pd.MultiIndex.from_tuples([*keys, ("superiority", "")], names=["measure", "on"])
    null = np.append(np.zeros(len(matrix)), 0.5)
    table = normal_table(
        estimates, fit.covariance.errors(np.subtract(*gradients)), index, level, null
    )
    return table.rename_axis(columns=f"{treated} vs {control}")
