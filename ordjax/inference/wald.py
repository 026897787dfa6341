"""Tests and intervals from the estimates and their covariance."""

from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy

from ordjax.design.formulas import linear_hypothesis
from ordjax.errors import ModelError, checks_keywords
from ordjax.fitting.fitted import Fitted
from ordjax.inference.chi_square import chi_square


def critical(level: float) -> float:
    """The normal quantile of a two-sided interval."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ModelError(f"level must lie between 0 and 1, as 0.95 does, and not be {level!r}.")
    return float(scipy.special.ndtri((1 + level) / 2))


def normal_table(
    estimate: Any, se: Any, index: pd.Index, level: float, null: Any = 0
) -> pd.DataFrame:
    """Estimates with tests against `null` and intervals."""
    with np.errstate(all="ignore"):
        z, margin = np.divide(estimate - null, se), critical(level) * se
    p = scipy.special.erfc(abs(z) / np.sqrt(2))
    return pd.DataFrame(
        {
            "estimate": estimate,
            "se": se,
            "z": z,
            "p": p,
            "lower": estimate - margin,
            "upper": estimate + margin,
        },
        index,
    )


def ratio_table(log_ratio: Any, se: Any, index: pd.Index, level: float) -> pd.DataFrame:
    table = normal_table(log_ratio, se, index, level)
    with np.errstate(over="ignore"):
        return np.exp(table[["estimate", "lower", "upper"]]).assign(p=table["p"])


def linear(
    fit: Fitted, weights: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Combinations (count, positions) of parameters, and H with H H' their covariance.

    Those that involve a parameter without a finite estimate are NaN.
    """
    needed = (weights != 0).any(0)
    weights, positions = weights[:, needed], positions[needed]
    estimate, half = (
        weights @ fit.point[positions],
        fit.covariance.half(weights @ fit.jacobian(positions)),
    )
    for values, known in ((estimate, fit.solution.params), (half, fit.solution.se)):
        values[(weights[:, np.isnan(known[positions])] != 0).any(1)] = np.nan
    return estimate, half


def quadratic_form(fit: Fitted, difference: np.ndarray, half: np.ndarray) -> tuple[float, int]:
    """Wald's statistic and its degrees of freedom."""
    lengths, clusters = np.linalg.norm(half, axis=1), fit.sampling.clusters
    # The clusters' scores sum to zero, so their covariance has one dimension fewer.
    singular = clusters is not None and len(difference) > clusters.max()
    if singular or not (np.isfinite(difference).all() and (lengths > 0).all()):
        return np.nan, len(difference)
    axes, spreads, _ = np.linalg.svd(half / lengths[:, None], full_matrices=False)
    real = spreads > 1e-10
    whitened = (difference / lengths) @ axes[:, real] / spreads[real]
    return float(whitened @ whitened), len(whitened)


def all_zero(fit: Fitted, positions: np.ndarray) -> tuple[float, int]:
    """Wald's statistic that some parameters are zero, and its degrees of freedom."""
    return quadratic_form(fit, *linear(fit, np.eye(len(positions)), positions))


def _hypotheses(fit: Fitted, hypotheses: Any) -> tuple[np.ndarray, np.ndarray, pd.Index]:
    each = [hypotheses] if isinstance(hypotheses, str | Mapping) else hypotheses
    if isinstance(each, pd.DataFrame):
        return _hypotheses(fit, each.fillna(0).to_dict("records"))[:2] + (each.index,)  # noqa: RUF005
    if not all(isinstance(one, str | Mapping) for one in each):
        weights = np.atleast_2d(np.asarray(each, float))
        if weights.shape[1:] != fit.index.shape:
            raise ModelError(
                f"A contrast needs a weight for each of the {len(fit.index)} parameters."
            )
        return weights, np.zeros(len(weights)), pd.RangeIndex(len(weights))
    weights, values, names = np.zeros((len(each), len(fit.index))), np.zeros(len(each)), []
    for i, one in enumerate(each):
        if isinstance(one, str) and one not in fit.index:
            weights[i], values[i] = linear_hypothesis(one, list(fit.index))
        else:
            for name, weight in ({one: 1} if isinstance(one, str) else one).items():
                weights[i, np.count_nonzero(fit.shown[: fit.position(name)])] = weight
        names.append(
            one if isinstance(one, str) else " ".join(f"{w:+g} {name}" for name, w in one.items())
        )
    return weights, values, pd.Index(names)


@checks_keywords
def contrast(fit: Fitted, hypotheses: Any, level: float = 0.95) -> pd.DataFrame:
    """Estimate and test linear combinations of the parameters, one by one.

    A hypothesis is text such as "age + 2 * `age[trend]`" or "a - b = 1", a mapping from names to
    weights, or a row of weights. Several go in a list or a frame.
    """
    weights, values, index = _hypotheses(fit, hypotheses)
    estimate, half = linear(fit, weights, np.flatnonzero(fit.shown))
    return normal_table(estimate - values, np.linalg.norm(half, axis=1), index, level)


@checks_keywords
def wald_test(fit: Fitted, hypotheses: Any) -> pd.Series:
    """Test the hypotheses of `contrast` jointly."""
    weights, values, _ = _hypotheses(fit, hypotheses)
    estimate, half = linear(fit, weights, np.flatnonzero(fit.shown))
    return pd.Series(chi_square(*quadratic_form(fit, estimate - values, half)), dtype=float)


class _ByName(Mapping[str, Any]):
    """A traced vector of parameters, read by name."""

    def __init__(self, fit: Fitted, vector: Any) -> None:
        self._fit, self._vector = fit, vector

    def __getitem__(self, name: str) -> Any:
        return self._vector[self._fit.position(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fit.index)

    def __len__(self) -> int:
        return len(self._fit.index)


@checks_keywords
def delta(
    fit: Fitted, function: Callable[[Mapping[str, Any]], Any], level: float = 0.95, *, null: Any = 0
) -> pd.DataFrame:
    """Estimate any function of the parameters, with its standard error by the delta method.

    The function gets the parameters by name, and uses `jax.numpy`. It returns a number, an array
    or a mapping of numbers, as in `lambda p: jnp.exp(p["age"] + p["age[trend]"])`. The p-value
    tests the value `null`: give 1 for a ratio.
    """
    names: list[Any] = []

    def flat(vector: Any) -> tuple[Any, Any]:
        result = function(_ByName(fit, vector))
        names[:] = list(result) if isinstance(result, Mapping) else []
        values = jnp.ravel(jnp.asarray(list(result.values()) if names else result, float))
        return values, values

    try:
        with jax.enable_x64(True):
            gradients, values = map(np.asarray, jax.jacrev(flat, has_aux=True)(fit.point))
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ModelError(
            "The function must compute with jax.numpy, so that it can be differentiated: write "
            "jnp.exp for np.exp or math.exp."
        ) from error
    known, half = linear(fit, gradients, np.arange(fit.likelihood.size))
    index = pd.Index(names) if names else pd.RangeIndex(len(values))
    return normal_table(
        np.where(np.isnan(known), np.nan, values), np.linalg.norm(half, axis=1), index, level, null
    )
