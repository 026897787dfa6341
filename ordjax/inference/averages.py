"""Effects averaged over the sample, through whatever the formula does to a variable."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from ordjax.core.coordinates import Coordinates
from ordjax.core.likelihood import Likelihood
from ordjax.core.links import LINKS
from ordjax.design.design import stacked
from ordjax.design.formulas import is_lookup, names_in
from ordjax.design.frames import Frame, Labels, Numbers
from ordjax.design.layout import like
from ordjax.design.names import cell_names, cut_names
from ordjax.engine.kernel import jit
from ordjax.engine.rowwise import each_block
from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.fitting.fitted import Fitted
from ordjax.inference.effects import above, level_scores
from ordjax.inference.wald import normal_table


class _Measure(NamedTuple):
    """Linear functions of one outcome's P(Y >= level), or of the cells if `part` is None."""

    part: int | None
    matrix: np.ndarray
    labels: list[Any]


def _measure(
    fit: Fitted, kind: str | None, outcome: str | None, scores: Sequence[float] | None
) -> _Measure:
    kind = kind or ("mean" if fit.likelihood.band else "level")
    choose(
        "kind",
        kind,
        ["mean"]
        + ["level", "cumulative"] * (not fit.likelihood.band)
        + ["joint"] * (len(fit.layout.outcomes) - 1),
    )
    if kind == "joint":
        cells = cell_names(fit.layout).tolist()
        return _Measure(None, np.eye(len(cells)), cells)
    part = fit.part(outcome)
    levels = fit.layout.outcomes[part].levels
    if kind == "mean":
        return _Measure(part, np.diff(level_scores(fit, part, scores))[None], ["mean"])
    if kind == "cumulative":
        return _Measure(part, np.eye(len(levels) - 1), cut_names(levels))
    return _Measure(part, np.diff(np.eye(len(levels)), axis=1), levels.tolist())


@cache
def _kernel(part: int | None, task: str) -> Any:
    """Weighted sums over a block, with their gradients: nothing is kept per row and parameter."""

    def block(
        likelihood: Likelihood,
        params: Any,
        matrix: Any,
        coordinates: Coordinates,
        x: Any,
        weights: Any,
    ) -> Any:
        x = coordinates.apply(x) * (weights > 0)[None]

        def sums(params: Any) -> Any:
            if part is None:
                return likelihood.probabilities(params, x) @ weights
            return (
                _sensitivities(likelihood, params, x, part) @ weights
                if task == "sensitivities"
                else above(likelihood, params, x, part) @ weights
            )

        if task == "values":
            return (sums(params),)
        values, pullback = jax.vjp(sums, params)
        return matrix @ values, jax.vmap(pullback)(matrix)[0]

    return jit(block, small=False)


def _sensitivities(likelihood: Likelihood, params: Any, x: Any, part: int) -> Any:
    """The derivatives of each P(Y >= level) in the location, and then in the log scale if any."""
    margin = likelihood.margins[part]
    predictor = margin.at_every_cut(params, x)
    density = jax.jvp(
        lambda e: LINKS[margin.link].sides(e)[0], (predictor,), (jnp.ones_like(predictor),)
    )[1]
    return jnp.concatenate(
        [
            margin.rescaled(density, params, x),
            *([] if margin.scale is None else [-density * predictor]),
        ]
    )


def _average(
    fit: Fitted, x: Any, part: int | None, matrix: np.ndarray, task: str = "gradients"
) -> list[np.ndarray]:
    shares, shared = (
        fit.design.frequencies() / fit.nobs,
        (fit.likelihood, fit.standard.params, matrix, fit.standard.coordinates),
    )
    per_row = int(np.prod(fit.likelihood.levels)) * len(matrix)
    blocks = each_block(_kernel(part, task), shared, x, shares, per_row=per_row)
    return [np.sum(each, axis=0) for each in zip(*(result for _, result in blocks), strict=True)]


def _with(fit: Fitted, variable: str, column: Labels | Numbers) -> list[np.ndarray]:
    return fit.layout.code({**fit.design.covariates, variable: column}, fit.design.size)


def _set_to(fit: Fitted, variable: str, value: Any) -> list[np.ndarray]:
    choose("variable", variable, fit.design.covariates)
    one = like(
        variable, Frame({variable: [value]}).series(variable), fit.layout.covariates[variable]
    )
    if one.missing() is not None:
        raise ModelError(f"{variable!r} cannot be set to a missing value.")
    return _with(fit, variable, one.take(np.zeros(fit.design.size, np.intp)))


def factor_values(fit: Fitted, variable: str) -> list[Any] | None:
    """The values of a variable that is used as a factor."""
    column = fit.design.covariates[variable]
    if isinstance(column, Labels):
        return column.levels.tolist()
    if column.kind == "boolean":
        return [False, True]
    factors = (f for coding in fit.layout.codings for f in coding.side.factors if not is_lookup(f))
    if any(
        factor.expr.startswith("C(") and variable in names_in(factor.expr, False)
        for factor in factors
    ):
        return [
            int(value) if value == int(value) else value
            for value in np.unique(column.values).tolist()
        ]
    return None


@checks_keywords
def marginal_effects(
    fit: Fitted,
    variables: str | Sequence[str] | None = None,
    kind: str | None = None,
    *,
    outcome: str | None = None,
    scores: Sequence[float] | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """Average marginal effects of the data's variables, by default all of them.

    For a number the effect is a derivative, and for a factor a difference from its first level.
    `kind` says on what: each "level"'s probability (the default), "cumulative" probabilities, the
    "mean" (the only choice from 32 levels up), or the "joint" probabilities of two outcomes.
    """
    part, matrix, labels = _measure(fit, kind, outcome, scores)
    offsets = {
        n
        for c in fit.layout.codings
        for t in c.side.offsets
        for n in names_in(t.factors[0].expr, False)
    }
    if variables is None:
        variables = [name for name in fit.design.covariates if name not in offsets]
    found: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    shared = None
    for variable in [variables] if isinstance(variables, str) else variables:
        choose("variable", variable, fit.design.covariates)
        if (values := factor_values(fit, variable)) is not None:
            base, *others = (
                _average(fit, _set_to(fit, variable, value), part, matrix) for value in values
            )
            found |= {
                f"{variable}[T.{value}]": (own[0] - base[0], own[1] - base[1])
                for value, own in zip(values[1:], others, strict=True)
            }
        elif part is not None and not fit.likelihood.band and _enters_plainly(fit, variable):
            margin = fit.likelihood.margins[part]
            shared = shared or _average(
                fit,
                fit.design.x,
                part,
                np.eye(margin.location.cuts * (1 + bool(margin.scale))),
                "sensitivities",
            )
            found[variable] = _plain_derivative(fit, variable, part, matrix, *shared)
        else:
            found[variable] = _derivative(fit, variable, part, matrix)
    if not found:
        raise ModelError("The model has no variables whose effects could be averaged.")
    estimates, gradients = map(np.concatenate, zip(*found.values(), strict=True))
    index = pd.MultiIndex.from_product(
        [list(found), pd.Index(labels, tupleize_cols=False)], names=["variable", "on"]
    )
    return normal_table(estimates, fit.covariance.errors(gradients), index, level)


def _enters_plainly(fit: Fitted, variable: str) -> bool:
    terms = (
        term for coding in fit.layout.codings for term in coding.side.terms + coding.side.offsets
    )
    using = [t for t in terms if any(variable in names_in(f.expr, is_lookup(f)) for f in t.factors)]
    return all(len(term.factors) == 1 and is_lookup(term.factors[0]) for term in using)


def _plain_derivative(
    fit: Fitted,
    variable: str,
    part: int,
    matrix: np.ndarray,
    sensitivity: np.ndarray,
    gradient: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Such a variable moves every row's predictors alike, so one pass serves all of them."""
    margin, size = fit.likelihood.margins[part], fit.likelihood.size
    unit = np.array([source.name == variable for source in fit.layout.sources], float)[:, None]
    step = fit.standard.coordinates._replace(centre=np.zeros(len(unit))).apply(unit)[:, 0]
    rates = []
    for predictor in filter(None, (margin.location, margin.scale)):
        rates.append(np.zeros((margin.location.cuts, size)))
        for term in predictor.terms:
            rates[-1] += (step[term.columns] @ term.table(np.eye(size))).T if term.columns else 0
    rate, matrix = np.concatenate(rates), np.tile(matrix, len(rates))
    moves = rate @ fit.standard.params
    return matrix @ (sensitivity * moves), matrix @ (
        gradient * moves[:, None] + sensitivity[:, None] * rate
    )


def _derivative(
    fit: Fitted, variable: str, part: int | None, matrix: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """formulaic's transforms have no derivatives, so the variable is nudged, within its range."""
    column = fit.design.covariates[variable]
    assert isinstance(column, Numbers)
    values = column.values
    # Small values get small nudges, so that a logarithm is followed closely.
    spread = values.std() or 1.0
    nudge = 1e-5 * np.where(values == 0, spread, np.minimum(abs(values), spread))
    ends = [np.clip(values + sign * nudge, values.min(), values.max()) for sign in (1, -1)]
    x = stacked(fit.design.x, len(values))
    up, down = (
        stacked(_with(fit, variable, column._replace(values=end)), len(values)) for end in ends
    )
    step = (up - down) / np.maximum(ends[0] - ends[1], np.finfo(float).tiny)
    size = 1e-5 / (abs(step * fit.standard.coordinates.scale[:, None]).mean(1).max() or 1)
    high, low = (_average(fit, x + sign * size * step, part, matrix) for sign in (1, -1))
    return (high[0] - low[0]) / (2 * size), (high[1] - low[1]) / (2 * size)


@checks_keywords
def treatment_effect(
    fit: Fitted,
    variable: str,
    treated: Any = None,
    control: Any = None,
    *,
    outcome: str | None = None,
    scores: Sequence[float] | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """Compare the sample with everyone treated against the sample with everyone a control.

    Gives the difference in each level's probability and each cumulative one (below 32 levels), in
    the mean, and the "superiority": the chance that a treated subject has a higher outcome than an
    independent control, with ties counting half, tested against 1/2. For a variable with two
    values, the first is the control by default.
    """
    choose("variable", variable, fit.design.covariates)
    if treated is None or control is None:
        values = (
            factor_values(fit, variable) or np.unique(fit.design.covariates[variable][0]).tolist()
        )
        if len(values) != 2 or not (treated is None and control is None):
            raise ModelError(f"Give both the treated and the control value of {variable!r}.")
        control, treated = values
    part, arms = fit.part(outcome), [_set_to(fit, variable, value) for value in (treated, control)]
    kinds = ["mean"] if fit.likelihood.band else ["level", "cumulative", "mean"]
    measures = {kind: _measure(fit, kind, outcome, scores) for kind in kinds}
    matrix = np.concatenate([measure.matrix for measure in measures.values()])
    high, low = (
        np.concatenate([[1], _average(fit, x, part, matrix[-1:], "values")[0], [0]]) for x in arms
    )
    superiority = -np.diff(low) @ (high[:-1] + high[1:]) / 2
    # Superiority is linear in each arm's cumulative probabilities.
    (a, da), (b, db) = (
        _average(fit, x, part, np.vstack([matrix, (other[:-2] - other[2:]) / 2]))
        for x, other in zip(arms, (low, high), strict=True)
    )
    keys = [(kind, label) for kind, measure in measures.items() for label in measure.labels]
    index = pd.MultiIndex.from_tuples([*keys, ("superiority", "")], names=["measure", "on"])
    table = normal_table(
        np.append((a - b)[:-1], superiority - 0.5), fit.covariance.errors(da - db), index, level
    )
    table.iloc[-1, table.columns.get_indexer(["estimate", "lower", "upper"])] += 0.5
    return table
