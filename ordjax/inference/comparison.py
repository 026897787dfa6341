"""Comparing fits of the same rows."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
import scipy.linalg

from ordjax.core.predictors import Predictor
from ordjax.design.design import stacked
from ordjax.engine.evaluation import score_statistics
from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.fitting.fitted import Fitted
from ordjax.inference.chi_square import TESTS, chi_square, likelihood_ratio
from ordjax.inference.wald import linear, quadratic_form


def labelled(fits: Sequence[Fitted | Mapping[str, Fitted]]) -> dict[str, Fitted]:
    """Fits given one by one, in a list, or in a mapping from their names."""
    given = fits[0] if len(fits) == 1 and not isinstance(fits[0], Fitted) else fits
    named = (
        dict(given)
        if isinstance(given, Mapping)
        else {f"model {i + 1}": fit for i, fit in enumerate(given)}
    )
    if not named or not all(isinstance(fit, Fitted) for fit in named.values()):
        raise ModelError("Give fits, or one mapping from names to fits.")
    return named  # type: ignore[return-value]


@checks_keywords
def compare(*fits: Fitted | Mapping[str, Fitted], test: str | None = "lr") -> pd.DataFrame:
    """Fit statistics from the smallest model up, with a test of each against the one before.

    The test is "lr" (likelihood ratio), "wald" or "score", and needs nested models; with None,
    any models of the same rows can be compared by AIC and BIC.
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
            embedding = _embedding(small, large)
            if embedding is None or large.shown.sum() == small.shown.sum():
                raise ModelError(
                    f"{name!r} is not a special case of {other!r} with fewer parameters, so no "
                    "test applies. Pass test=None to compare them by AIC and BIC."
                )
            row |= chi_square(
                _statistic(test, small, large, *embedding), large.shown.sum() - small.shown.sum()
            )
    return pd.DataFrame(rows, [name for name, _ in ordered], dtype=float)


def _require_same_rows(name: str, small: Fitted, other: str, large: Fitted) -> None:
    a, b = small.design, large.design
    labels = [own.frame.index if own.rows is None else own.frame.index[own.rows] for own in (a, b)]
    comparable = isinstance(a.frame.data, pd.DataFrame) and len(a.frame) == len(b.frame)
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


def _statistic(
    test: str, small: Fitted, large: Fitted, matrix: np.ndarray, shift: np.ndarray
) -> float:
    if test == "lr":
        for fit in (small, large):
            fit.require_maximum("A likelihood ratio test")
        return likelihood_ratio(large.solution, small.solution)
    if large.likelihood.band:
        raise ModelError(
            "With this many levels, compare fits by likelihood ratio, or use wald_test on the "
            "larger."
        )
    if test == "score":
        small.require_maximum("A score test")
        point = (matrix @ small.point + shift)[None]
        return (
            float(score_statistics(large.task(), large.batch(), point, ~large.shown[None])[0])
            if small.status == "converged"
            else np.nan
        )
    shown = np.flatnonzero(large.shown)
    units = np.nan_to_num(large.solution.se[shown], nan=1)
    spanned = matrix[shown][:, small.shown] / units[:, None]
    constraints = scipy.linalg.null_space((spanned / np.linalg.norm(spanned, axis=0)).T).T
    constraints = np.where(abs(constraints) > 1e-9, constraints, 0) / units
    estimate, half = linear(large, constraints, shown)
    return quadratic_form(estimate - constraints @ shift[shown], half)[0]


def _embedding(small: Fitted, large: Fitted) -> tuple[np.ndarray, np.ndarray] | None:
    """The affine map that gives the large model the small one's predictors, if there is one.

    With many levels, only some cuts are looked at, and only the map's existence is known.
    """
    if [m.link for m in small.likelihood.margins] != [m.link for m in large.likelihood.margins]:
        return None
    # A triangular factor has the same linear relations among its columns as all the rows.
    size, columns = (
        small.design.size,
        [np.ones(small.design.size), *small.design.x, *large.design.x],
    )
    blocks = (
        stacked([c[i : i + 8192] for c in columns], min(8192, size - i)).T
        for i in range(0, size, 8192)
    )
    upper = np.linalg.qr(
        np.concatenate([np.linalg.qr(block, mode="r") for block in blocks]), mode="r"
    )
    ones, own, other = np.split(upper, [1, 1 + small.likelihood.columns], axis=1)
    dense = not large.likelihood.band
    matrix, shift = (
        np.zeros((large.likelihood.size * dense, small.likelihood.size)),
        np.zeros(large.likelihood.size),
    )
    for inner, outer in zip(_parts(small), _parts(large), strict=True):
        cuts = (inner or outer or Predictor(1, ())).cuts
        chosen = np.arange(cuts) if dense else np.linspace(0, cuts - 1, 16).astype(int)
        wanted, given, offset = _design(inner, own, ones, chosen, small.shown)
        basis, available, base = _design(outer, other, ones, chosen, large.shown)
        target, lengths = np.column_stack([wanted, offset - base]), np.linalg.norm(basis, axis=0)
        solved = np.linalg.lstsq(basis / lengths, target, rcond=1e-13)[0] / lengths[:, None]
        sizes = np.linalg.norm(np.column_stack([wanted, abs(offset) + abs(base)]), axis=0)
        if (np.linalg.norm(basis @ solved - target, axis=0) > 1e-9 * sizes).any():
            return None
        if dense:
            matrix[np.ix_(available, given)], shift[available] = solved[:, :-1], solved[:, -1]
    return matrix, shift


def _parts(fit: Fitted) -> list[Predictor | None]:
    return [
        *(part for m in fit.likelihood.margins for part in (m.location, m.scale)),
        fit.likelihood.association,
    ]


def _design(
    predictor: Predictor | None,
    x: np.ndarray,
    ones: np.ndarray,
    cuts: np.ndarray,
    shown: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A predictor's design over rows and cuts, the parameter of each column, and its offset."""
    designs, params = [np.empty((len(x) * len(cuts), 0))], [np.empty(0, int)]
    for term in predictor.terms if predictor else ():
        own = cuts if term.variation == "each" else np.arange(term.width)
        profile = {"each": np.eye(len(cuts)), "uniform": np.ones((len(cuts), 1))}.get(
            term.variation
        )
        designs.append(
            np.kron(
                x[:, term.columns] if term.columns else ones,
                term.scores[:, cuts].T if profile is None else profile,
            )
        )
        params.append((term.params[0] + term.width * np.arange(term.count)[:, None] + own).ravel())
    offset = (
        0 * ones[:, 0] if predictor is None or predictor.offset is None else x[:, predictor.offset]
    )
    kept = shown[np.concatenate(params)]
    return np.hstack(designs)[:, kept], np.concatenate(params)[kept], offset.repeat(len(cuts))
