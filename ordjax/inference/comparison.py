"""Comparing fits of the same rows."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import scipy.linalg

from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.quantity import Quantity
from ordjax.fitting.variance_profile import with_covariance
from ordjax.inference.hypotheses import (
    TESTS,
    ChiSquare,
    explain_score,
    likelihood_ratio,
    restricted_test,
    wald_of_fit,
)
from ordjax.inference.nesting import effects_within, embedding_of


def labelled(fits: Sequence[Fitted | Mapping[str, Fitted]]) -> dict[str, Fitted]:
    """Fits given one by one, in a list, or in a mapping from their names."""
    given: Any = fits[0] if len(fits) == 1 and not isinstance(fits[0], Fitted) else fits
    if not isinstance(given, Mapping):
        given = {f"model {i + 1}": fit for i, fit in enumerate(given)}
    named = dict(given)
    if not named or not all(isinstance(fit, Fitted) for fit in named.values()):
        raise ModelError("Give fits, or one mapping from names to fits.")
    return named


@checks_keywords
def compare(*fits: Fitted | Mapping[str, Fitted], test: str | None = "lr") -> pd.DataFrame:
    """Fit statistics from the smallest model up, with a test of each against the one before.

    The test is "lr" (likelihood ratio), "wald" or "score", and needs nested models; with None,
    any models of the same rows can be compared by AIC and BIC.

    Added random effects need "lr". Its reference is then an equal mixture of chi-squares on df and
    df - 1: exact for one effect with its correlations, and conservative for several. Where only the
    larger fit needed the Laplace approximation, the smaller is refitted with it for the test.
    """
    choose("test", test, [*TESTS, None])
    ordered = sorted(labelled(fits).items(), key=lambda item: item[1].df)
    rows = [
        {"parameters": fit.df, "loglik": fit.loglik, "aic": fit.aic, "bic": fit.bic}
        for _, fit in ordered
    ]
    for row, ((name, small), (other, large)) in zip(rows[1:], pairwise(ordered), strict=True):
        _require_same_rows(name, small, other, large)
        if test is not None:
            embedding, effects = embedding_of(small, large), effects_within(small, large)
            if embedding is None or effects is None or large.kept.sum() == small.kept.sum():
                raise ModelError(
                    f"{name!r} is not a special case of {other!r} with fewer parameters, so no "
                    "test applies. Pass test=None to compare them by AIC and BIC."
                    + " Scale terms must be coded alike."
                    * any(small.likelihood.row_model.scaled)
                )
            df = large.kept.sum() - small.kept.sum()
            result = _test(test, small, large, *embedding, effects)
            if test == "score":
                explain_score(result)
            result = result._replace(df=df, on_boundary=len(effects) > effects.shape[1])
            if test != "wald" and large.likelihood.effects and not result.on_boundary:
                shares = (_constraints(small, large, embedding[0]) != 0).sum(0)
                result = result._replace(own_df_residual=large.between.df_of(shares, test, df))
            row |= result.columns(large.df_residual)
    return pd.DataFrame(rows, [name for name, _ in ordered], dtype=float)


def _require_same_rows(name: str, small: Fitted, other: str, large: Fitted) -> None:
    a, b = small.design, large.design
    names = [[outcome.name for outcome in fit.layout.outcomes] for fit in (small, large)]
    if len(names[0]) == 2 and names[0] == names[1][::-1]:
        raise ModelError(f"{name!r} and {other!r} must have their outcomes in the same order.")
    labels = [design.kept(design.frame.index) for design in (a, b)]
    comparable = type(a.frame.data) is type(b.frame.data) and len(a.frame) == len(b.frame)
    if not (
        np.array_equal(a.y, b.y)
        and np.array_equal(a.frequencies(), b.frequencies())
        and (not comparable or labels[0].equals(labels[1]))
    ):
        raise ModelError(
            f"{name!r} and {other!r} were not fitted to the same outcomes, rows and weights "
            f"({a.size:,} and {b.size:,} rows). If missing values differ, drop those rows first "
            "and fit both again."
        )


def _test(
    test: str,
    small: Fitted,
    large: Fitted,
    matrix: np.ndarray,
    shift: np.ndarray,
    effects: np.ndarray,
) -> ChiSquare:
    """Without its degrees of freedom."""
    for fit in (small, large) if test != "wald" else ():
        fit.require_maximum("A score test" if test == "score" else "A likelihood ratio test")
    if test == "lr":
        if small.likelihood.effects and small.hierarchy.exact != large.hierarchy.exact:
            return _under_laplace(small, large, shift)
        return ChiSquare(likelihood_ratio(large.maximum, small.maximum), None)
    if len({fit.likelihood.having("effect")[fit.kept].sum() for fit in (small, large)}) > 1:
        raise ModelError(
            'Fits that differ in their random effects need test="lr", without robust errors: a '
            "variance of zero is a boundary, where Wald and score tests do not hold."
        )
    if large.layout.many_levels:
        raise ModelError(
            "With this many levels, compare fits by likelihood ratio, or use wald_test on the "
            "larger."
        )
    if test == "score":
        if small.status not in ("converged", "boundary") or small.constrained:
            return ChiSquare(np.nan, None)
        point = matrix @ small.point + shift
        if (inner := small.likelihood.effects) and (outer := large.likelihood.effects):
            root = effects @ inner.root(small.point)
            point = with_covariance(outer, point, root @ root.T)
        (statistic,) = large.job().score_statistics(large.batch(), point[None], ~large.kept[None])
        return ChiSquare(statistic, None)
    return wald_of_nested(small, large, matrix, shift)


def _under_laplace(small: Fitted, large: Fitted, shift: np.ndarray) -> ChiSquare:
    """Its error can be several units of log-likelihood, so both fits must share it."""
    if shift.any() or not small.index.isin(large.index).all():
        raise ModelError(
            "Only the larger fit uses the Laplace approximation, so the smaller must be refitted "
            "with it. Write the smaller model as the larger one less some terms."
        )
    tested = large.kept.copy()
    tested[large.kept] = ~large.index.isin(small.index)
    result, _ = restricted_test(large.job(), large.batch(), large.maximum, tested)
    return ChiSquare(result.statistic[0], None)


def wald_of_nested(
    small: Fitted, large: Fitted, matrix: np.ndarray, shift: np.ndarray
) -> ChiSquare:
    """Wald's test of the small model within the large fit, given their `embedding_of`."""
    constraints = _constraints(small, large, matrix)
    kept = np.flatnonzero(constraints.any(0))
    value, gradient = large.combination(constraints[:, kept], kept)
    return wald_of_fit(large, Quantity(value - constraints @ shift, gradient))


def _constraints(small: Fitted, large: Fitted, matrix: np.ndarray) -> np.ndarray:
    """(count, parameters): the functions of the large fit's parameters that the small one fixes."""
    kept, given = (fit.kept & ~fit.likelihood.having("effect") for fit in (large, small))
    units = np.nan_to_num(large.errors[kept], nan=1)
    spanned = matrix[kept][:, given] / units[:, None]
    null = scipy.linalg.null_space((spanned / np.linalg.norm(spanned, axis=0)).T).T
    constraints = np.zeros((len(null), len(kept)))
    constraints[:, kept] = np.where(abs(null) > 1e-9, null, 0) / units
    return constraints
