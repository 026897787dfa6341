"""A test of each term."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ordjax.engine.evaluation import score_statistics
from ordjax.engine.solve import solve
from ordjax.engine.task import CONVERGED, Options
from ordjax.errors import checks_keywords, choose
from ordjax.fitting.fitted import Fitted
from ordjax.inference.chi_square import TESTS, chi_square, likelihood_ratio
from ordjax.inference.wald import linear, quadratic_form


def term_positions(fit: Fitted) -> dict[tuple[str, str], list[int]]:
    """The parameters of each part's terms. A scale term is apart from its namesake."""
    found: dict[tuple[str, str], list[int]] = {}
    for i in np.flatnonzero(fit.shown & fit.likelihood.on_covariates):
        parameter = fit.parameters[i]
        found.setdefault(
            (parameter.part, parameter.term + "[scale]" * (parameter.role == "scale")), []
        ).append(int(i))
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
    terms = term_positions(fit)
    inside = _inside_interactions(fit)
    terms = {key: own for key, own in terms.items() if key not in inside}
    df, statistic = [len(own) for own in terms.values()], np.empty(0)
    if test == "wald":
        statistic = np.array(
            [
                quadratic_form(*linear(fit, np.eye(len(own)), np.array(own)))[0]
                for own in terms.values()
            ]
        )
    elif terms:
        fit.require_maximum(f"A {'score' if test == 'score' else 'likelihood ratio'} test")
        held = np.array(
            [~fit.shown | np.isin(np.arange(len(fit.shown)), own) for own in terms.values()]
        )
        task, batch = fit.task(len(terms)), fit.batch(len(terms))
        null = solve(task, batch, Options(held=held))
        if test == "lr":
            statistic = likelihood_ratio(fit.solution, null)
        else:
            statistic = score_statistics(task, batch, np.nan_to_num(null.params), ~fit.shown[None])
            statistic[null.status != CONVERGED] = np.nan
    return pd.DataFrame(chi_square(statistic, df), term_index(fit, list(terms)))


def _inside_interactions(fit: Fitted) -> set[tuple[str, str]]:
    parts = [
        (outcome.name, suffix) for outcome in fit.layout.outcomes for suffix in ("", "[scale]")
    ]
    return {
        (part, ":".join(factor.expr for factor in term.factors) + suffix)
        for (part, suffix), coding in zip(
            [*parts, ("association", "")], fit.layout.codings, strict=False
        )
        for term in coding.side.terms
        if any(set(term.factors) < set(other.factors) for other in coding.side.terms)
    }
