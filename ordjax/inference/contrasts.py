"""Linear and other functions of the parameters, by the delta method."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.linear_forms import equations, linear_hypothesis
from ordjax.design.terms import parameters_named
from ordjax.errors import ModelError, checks_keywords, choose, listed
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.quantity import Quantity
from ordjax.fitting.user_functions import Function, linearise
from ordjax.inference.hypotheses import wald_of_known
from ordjax.inference.ranges import ranges
from ordjax.inference.tables import explain, explained_table


def spelt_out(fit: Estimates, name: str) -> list[str]:
    """A parameter's name, or the parameters of a term or a variable."""
    return [name] if name in fit.index else parameters_named(fit.layout, name, fit.kept)


def one_parameter(fit: Estimates, name: str) -> str:
    if len(names := spelt_out(fit, name)) > 1:
        raise ModelError(f"{name!r} has several parameters. Name one of {listed(names)}.")
    return names[0]


def _variables_in(fit: Estimates, text: str) -> list[str]:
    """Those that some text mentions, unless they are parameters already."""
    return [name for name in fit.layout.covariates if name in text and name not in fit.index]


def _by_name(given: Any) -> Any:
    """A series of numbers with names as its labels is a mapping, whatever their order."""
    labelled = isinstance(given, pd.Series) and given.index.inferred_type == "string"
    return given.dropna().to_dict() if labelled and given.dtype.kind in "iufb" else given


def _one_by_one(fit: Estimates, hypothesis: Any) -> list[Any]:
    if not isinstance(hypothesis, str):
        return [hypothesis]
    names = spelt_out(fit, hypothesis)
    return names if names[0] in fit.index else equations(hypothesis)


def _differences(fit: Estimates, hypotheses: Any, joint: bool = False) -> tuple[Quantity, pd.Index]:
    """Each hypothesis's left side less its right side, and its name."""
    if isinstance(hypotheses, pd.DataFrame):
        return _differences(fit, hypotheses.fillna(0).to_dict("records"))[0], hypotheses.index
    each = [one] if isinstance(one := _by_name(hypotheses), str | Mapping) else hypotheses
    each = list(map(_by_name, each)) if isinstance(each, list | tuple) else each
    kept = np.flatnonzero(fit.kept)
    if not all(isinstance(one, str | Mapping) for one in each):
        weights = np.atleast_2d(np.asarray(each, float))
        if weights.shape[1:] != kept.shape:
            raise ModelError(f"A contrast needs a weight for each of the {len(kept)} parameters.")
        _require_interior(fit, weights, np.zeros(len(weights)), kept)
        return fit.combination(weights, kept), pd.RangeIndex(len(weights))
    each = [single for one in each for single in _one_by_one(fit, one)]
    weights, values, names = np.zeros((len(each), len(fit.kept))), np.zeros(len(each)), []
    for i, one in enumerate(each):
        if isinstance(one, str) and one not in fit.index:
            named, values[i] = linear_hypothesis(one, [*fit.index, *_variables_in(fit, one)])
        else:
            named = {one: 1} if isinstance(one, str) else dict(one)
        for name, weight in named.items():
            if weight:
                weights[i, fit.position(one_parameter(fit, name))] += weight
        names.append(
            one if isinstance(one, str) else " ".join(f"{w:+g} {name}" for name, w in one.items())
        )
    _require_interior(fit, weights, values, np.arange(len(fit.kept)))
    if joint and not np.allclose(weights @ np.linalg.lstsq(weights, values)[0], values):
        raise ModelError(f"These cannot all hold: {listed(names)}. Test them apart, with contrast.")
    value, gradient = fit.combination(weights)
    return Quantity(value - values, gradient), pd.Index(names)


def _require_interior(
    fit: Estimates, weights: np.ndarray, values: np.ndarray, positions: np.ndarray
) -> None:
    """Refuse a hypothesis that holds only on the boundary of the random effects, or past it."""
    if not fit.likelihood.effects:
        return
    low, high = (ends[positions] for ends in ranges(fit))
    with np.errstate(invalid="ignore"):
        ends = np.where(weights == 0, 0, [weights * low, weights * high])
    if ((values <= ends.min(0).sum(1)) | (values >= ends.max(0).sum(1)))[weights.any(1)].any():
        raise ModelError(
            "A Wald test does not hold where a standard deviation is 0, or a correlation is 1 or "
            '-1. Use test_terms("lr") or oj.compare, or confint for an interval.'
        )


@checks_keywords
def contrast(fit: Estimates, hypotheses: Any, level: float = 0.95) -> pd.DataFrame:
    """Estimate and test linear combinations of the parameters, one by one.

    A hypothesis is text such as "age + 2 * `age[trend]`" or "a - b = 1", a mapping or series from
    names to weights, or a row of weights. Several go in a list or a frame, or in "a = b = 0". The
    name of a term or a variable stands for each of its parameters.
    """
    differences, names = _differences(fit, hypotheses)
    return explained_table(fit.assess(differences, np.inf), fit.df_of(differences), names, level)


@checks_keywords
def wald_test(fit: Estimates, hypotheses: Any) -> pd.Series:
    """Test the hypotheses of `contrast` jointly."""
    differences, names = _differences(fit, hypotheses, joint=True)
    _, se, gaps = fit.assess(differences, np.inf)
    explain(gaps, names)
    result = wald_of_known(fit, differences, np.isnan(se))
    return pd.Series(result.columns(fit.df_residual), dtype=float)


@checks_keywords
def delta(
    fit: Estimates, function: Function, level: float = 0.95, *, null: Any = 0
) -> pd.DataFrame:
    """Estimate any function of the parameters, with its standard error by the delta method.

    The function gets the parameters by name, and uses `jax.numpy`. It returns a number, an array
    or a mapping of numbers, as in `lambda p: jnp.exp(p["age"] + p["age[trend]"])`. The p-value
    tests the value `null`: give 1 for a ratio, or a mapping for some of the results. For a function
    of random effects alone, 0 is apt to be a boundary, and is not tested.
    """
    labels, (values,), (gradients,), read = linearise(
        function, fit.index, fit.finite_values[None, fit.kept], partial(one_parameter, fit)
    )
    if isinstance(null := _by_name(null), Mapping):
        for label in null:
            choose("result", label, labels)
        null = np.array([null.get(label, 0) for label in labels])
    linear = fit.combination(gradients, positions := np.flatnonzero(fit.kept)[read])
    if fit.likelihood.effects:
        is_fixed = gradients[:, ~fit.likelihood.having("effect")[positions]].any(1)
        null = np.where(is_fixed | (np.asarray(null) != 0), null, np.nan)
    # Where a function is flat, as a variance is at zero, the first order says nothing.
    gradient = np.where(gradients.any(1, keepdims=True), linear.gradient, np.nan)
    quantity = Quantity(np.where(np.isnan(linear.value), np.nan, values), gradient)
    return explained_table(fit.assess(quantity, np.inf), fit.df_of(quantity), labels, level, null)
