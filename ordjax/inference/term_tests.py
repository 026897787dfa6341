"""A test of each term, and of all together."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ordjax.design.terms import inside_interactions, term_masks
from ordjax.errors import checks_keywords, choose
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.fitted import Fitted
from ordjax.inference.hypotheses import (
    TESTS,
    ChiSquare,
    explain_score,
    restricted_test,
    wald_of_parameters,
    with_references,
)


def estimated_terms(fit: Estimates) -> dict[tuple[str, str], np.ndarray]:
    """`term_masks`, without what the fit dropped."""
    masks = {key: mask & fit.kept for key, mask in term_masks(fit.layout).items()}
    return {key: mask for key, mask in masks.items() if mask.any()}


def term_index(
    fit: Estimates, keys: Sequence[tuple[str, ...]], names: tuple[str, ...] = ("term",)
) -> pd.Index:
    """An index whose first level, the part, is left out for one outcome."""
    index = pd.MultiIndex.from_tuples(keys, names=["part", *names])
    return index.droplevel(0) if len(fit.layout.outcomes) == 1 else index


@checks_keywords
def test_terms(fit: Fitted, test: str = "wald") -> pd.DataFrame:
    """Test that each term has no effect, by "wald", "score" or "lr" (likelihood ratio).

    A term's trend or nominal coefficients are tested with it. A term that is part of an
    interaction is left out, since its test would depend on how the other factor is coded.

    "lr" also tests each random effect, with its correlations, against an equal mixture of
    chi-squares on df and df - 1. An intercept that is correlated with a slope is left out.
    """
    choose("test", test, TESTS)
    inside = inside_interactions(fit.layout)
    terms = {key: mask for key, mask in estimated_terms(fit).items() if key not in inside}
    terms |= _random_terms(fit) if test == "lr" else {}
    if test == "wald" or not terms:
        each = [wald_of_parameters(fit, mask) for mask in terms.values()]
        result = ChiSquare(*(np.array([one[i] for one in each]) for i in range(3)))
    else:
        fit.require_maximum("A score test" if test == "score" else "A likelihood ratio test")
        count, tested = len(terms), np.array(list(terms.values()))
        result, _ = restricted_test(fit.job(count), fit.batch(count), fit.maximum, tested, test)
        result = with_references(fit, result, tested, test)
        if test == "score":
            explain_score(result)
    return pd.DataFrame(result.columns(fit.df_residual), term_index(fit, list(terms)))


def _random_terms(fit: Estimates) -> dict[tuple[str, str], np.ndarray]:
    """Each effect's row and column of L, which hold its variance and its covariances."""
    if (effects := fit.likelihood.effects) is None:
        return {}
    params, pairs, terms = np.array(effects.params), np.array([effects.effect, effects.normal]), {}
    for position, effect in zip(params[effects.is_sd], pairs[0, effects.is_sd], strict=True):
        mask = np.isin(np.arange(len(fit.kept)), params[(pairs == effect).any(0)]) & fit.kept
        if mask.sum() == 1 or (mask.any() and fit.layout.effect_names[effect] != "Intercept"):
            terms[fit.parameters[position].part, fit.parameters[position].name] = mask
    return terms


def null_test(fit: Fitted) -> pd.Series:
    """Test all the terms at once against the intercepts alone, with two pseudo R-squared.

    The test is by likelihood ratio, or Wald's if the fit has robust errors. The null model keeps
    any offsets, random effects and the association's baseline.
    """
    fit.require_maximum("null_test", allow_robust=True)
    tested = fit.likelihood.on_covariates
    ((ratio,), (df,), *_), null = restricted_test(fit.job(), fit.batch(), fit.maximum, tested)
    result = with_references(fit, ChiSquare(ratio, df), tested & fit.kept, "lr")
    result = wald_of_parameters(fit, tested) if fit.sampling.robust and df else result
    (null_loglik,) = null.loglik
    measures = {
        "null_loglik": null_loglik,
        "mcfadden": ratio / (-2 * null_loglik),
        "nagelkerke": np.expm1(-ratio / fit.nobs) / np.expm1(2 * null_loglik / fit.nobs),
    }
    return pd.Series(result.columns(fit.df_residual) | measures, dtype=float)
