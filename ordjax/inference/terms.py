"""A test of each term, and of all together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ordjax.backend.batch import select
from ordjax.design.formulas import label
from ordjax.errors import checks_keywords, choose
from ordjax.estimation.score_statistic import score_statistics
from ordjax.estimation.solution import CONVERGED, Overrides
from ordjax.estimation.solve import solve
from ordjax.fitting.fitted import Fitted
from ordjax.inference.chi_square import TESTS, chi_square, likelihood_ratio
from ordjax.inference.wald import all_zero


def term_positions(fit: Fitted) -> dict[tuple[str, str], list[int]]:
    """The parameters of each part's terms. A scale term is apart from its namesake."""
    found: dict[tuple[str, str], list[int]] = {}
    for i in np.flatnonzero(fit.shown & fit.likelihood.on_covariates):
        parameter = fit.parameters[i]
        term = f"{parameter.term}[scale]" if parameter.role == "scale" else parameter.term
        found.setdefault((parameter.part, term), []).append(int(i))
    return found


def term_index(
    fit: Fitted, keys: Sequence[tuple[str, ...]], names: tuple[str, ...] = ("term",)
) -> pd.Index:
    """An index whose first level, the part, is left out for one outcome."""
    index = pd.MultiIndex.from_tuples(keys, names=["part", *names])
    return index.droplevel(0) if len(fit.layout.outcomes) == 1 else index


@checks_keywords
def test_terms(fit: Fitted, test: str = "wald") -> pd.DataFrame:
    """Test that each term has no effect, by "wald", "score" or "lr" (likelihood ratio).

    A term's trend or nominal coefficients are tested with it. A term that is part of an
    interaction is left out, since its test would depend on how the other factor is coded.
    """
    choose("test", test, TESTS)
    inside = _inside_interactions(fit)
    terms = {key: np.array(own) for key, own in term_positions(fit).items() if key not in inside}
    if test == "wald" or not terms:
        statistics = [all_zero(fit, own)[0] for own in terms.values()]
    else:
        statistics = _against_refits(fit, test, list(terms.values()))
    df = [len(own) for own in terms.values()]
    return pd.DataFrame(chi_square(np.array(statistics), df), term_index(fit, list(terms)))


def null_test(fit: Fitted) -> pd.Series:
    """Test all the terms at once against the intercepts alone, with two pseudo R-squared.

    The test is by likelihood ratio, or Wald's if the fit has robust errors. The null model keeps
    any offsets and the association's baseline.
    """
    fit.require_maximum("null_test", allow_robust=True)
    on_covariates = fit.likelihood.on_covariates
    held = (on_covariates | ~fit.shown)[None]
    null = select(solve(fit.estimator(), fit.batch(), Overrides(fixed=held, local=True)), 0)
    tested = np.flatnonzero(fit.shown & on_covariates)
    statistic = ratio = likelihood_ratio(fit.solution, null)
    if fit.sampling.robust and len(tested):
        statistic = all_zero(fit, tested)[0]
    measures = {
        "null_loglik": null.loglik,
        "mcfadden": ratio / (-2 * null.loglik),
        "nagelkerke": np.expm1(-ratio / fit.nobs) / np.expm1(2 * null.loglik / fit.nobs),
    }
    return pd.Series(chi_square(statistic, len(tested)) | measures, dtype=float)


def _against_refits(fit: Fitted, test: str, terms: list[np.ndarray]) -> Any:
    """The score or likelihood ratio statistics, from a fit without each term's parameters."""
    fit.require_maximum("A score test" if test == "score" else "A likelihood ratio test")
    held = np.array([~fit.shown | np.isin(np.arange(len(fit.shown)), own) for own in terms])
    estimator, batch = fit.estimator(len(terms)), fit.batch(len(terms))
    null = solve(estimator, batch, Overrides(fixed=held))
    if test == "lr":
        return likelihood_ratio(fit.solution, null)
    statistics = score_statistics(estimator, batch, np.nan_to_num(null.params), ~fit.shown[None])
    return np.where(null.status == CONVERGED, statistics, np.nan)


def _inside_interactions(fit: Fitted) -> set[tuple[str, str]]:
    parts = [(o.name, suffix) for o in fit.layout.outcomes for suffix in ("", "[scale]")]
    sides = zip([*parts, ("association", "")], fit.layout.codings, strict=False)
    return {
        (part, label(term) + suffix)
        for (part, suffix), coding in sides
        for term in coding.side.terms
        if any(set(term.factors) < set(other.factors) for other in coding.side.terms)
    }
