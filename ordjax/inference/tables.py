"""Estimates with their tests and intervals as frames, and the reasons for any gaps in them."""

from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import scipy

from ordjax.errors import ModelError, listed, warn
from ordjax.fitting.quantity import Estimated, Gap

_REASONS = {
    Gap.AT_LIMIT: "without a standard error: the data are separated, and drive the value to its "
    "limit. For an interval, fit with a penalty such as oj.Firth()",
    Gap.LONE_CLUSTER: "without a standard error: a single cluster determines the value, so robust "
    "errors cannot see how it varies",
    Gap.SEPARATED: "NaN: the data are separated, and leave the value undetermined",
    Gap.NOT_ESTIMABLE: "NaN: the data cannot estimate a value that rests on an empty cell "
    "or an aliased column",
    Gap.INVALID: "NaN: at those covariates, the model's trend, nominal or association terms "
    "would give a negative probability",
    Gap.NO_DERIVATIVE: "NaN: the variable acts only in steps, or has no finite derivative in "
    "some rows. Compare two of its values with treatment_effect",
}


def explain(gaps: np.ndarray, labels: pd.Index, noun: str = "results") -> None:
    """Warn once for each reason among gaps (labels, ...)."""
    if not gaps.any():
        return
    for gap, reason in _REASONS.items():
        if (affected := (gaps == gap).reshape(len(labels), -1).any(1)).any():
            which = f"{noun.removesuffix('s')} is" if affected.sum() == 1 else f"{noun} are"
            warn(
                f"{affected.sum():,} {which} {reason}. The {which} {listed(labels[affected], 10)}."
            )


def require_count(name: str, value: Any, least: int) -> None:
    if not (isinstance(value, Integral) and int(value) >= least):
        raise ModelError(f"{name} must be a whole number from {least} up, not {value!r}.")


def critical(level: float, df_residual: Any = np.inf) -> Any:
    """The quantile of a two-sided interval: Student's, or the normal one."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ModelError(f"level must lie between 0 and 1, as 0.95 does, and not be {level!r}.")
    if np.isinf(df_residual).all():
        return float(scipy.special.ndtri((1 + level) / 2))
    return scipy.special.stdtrit(df_residual, (1 + level) / 2)


def two_sided(z: Any, df_residual: Any = np.inf) -> Any:
    """The p-value of an estimate over its standard error."""
    if np.isinf(df_residual).all():
        return scipy.special.erfc(abs(z) / np.sqrt(2))
    return 2 * scipy.special.stdtr(df_residual, -abs(z))


def wald_table(
    estimate: Any, se: Any, index: pd.Index, level: float, df_residual: Any, null: Any = 0
) -> pd.DataFrame:
    """Estimates with tests against `null` and intervals."""
    with np.errstate(all="ignore"):
        z, margin = np.divide(estimate - null, se), critical(level, df_residual) * se
    columns = {"estimate": estimate, "se": se, "z": z, "p": two_sided(z, df_residual)}
    return pd.DataFrame(columns | {"lower": estimate - margin, "upper": estimate + margin}, index)


def explained_table(
    results: Estimated, df: Any, index: pd.Index, level: float, null: Any = 0
) -> pd.DataFrame:
    """The `wald_table` of results with `df` degrees of freedom, and a warning of any gaps."""
    explain(results.gap, index)
    return wald_table(results.value, results.se, index, level, df, null)


def as_ratios(table: pd.DataFrame) -> pd.DataFrame:
    """From a `wald_table` of logarithms."""
    with np.errstate(over="ignore"):
        return np.exp(table[["estimate", "lower", "upper"]]).assign(p=table["p"])


def crossed(outer: pd.Index, inner: pd.Index) -> pd.MultiIndex:
    """An index with each inner label for each outer one."""
    both = outer.repeat(len(inner)), inner[np.tile(np.arange(len(inner)), len(outer))]
    return pd.MultiIndex.from_arrays(
        [each.get_level_values(i) for each in both for i in range(each.nlevels)]
    )
