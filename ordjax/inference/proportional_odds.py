"""Tests among the forms that a term, or the association, can take."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.linalg

from ordjax.errors import ModelError
from ordjax.fitting.extension import Extension, extend, trend_scores
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import BOUNDARY, STATUS_NAMES, Batch, select
from ordjax.fitting.single import refit
from ordjax.inference.comparison import wald_of_nested
from ordjax.inference.hypotheses import ChiSquare, likelihood_ratio, wald
from ordjax.inference.nesting import embedding_of
from ordjax.inference.odds import cut_effects
from ordjax.inference.term_tests import estimated_terms, term_index
from ordjax.models import GlobalOdds

_FORMS = ["proportional", "trend", "nominal"]
_ROLES = ("slope", "trend", "nominal")


def _tests(
    fit: Fitted, forms: dict[str, Any], wald_statistic: Callable[[str, str], float]
) -> dict[str, dict[str, object]]:
    """Among the `Maximum` of three nested forms: by likelihood ratio, or Wald's if robust."""
    first, middle, last = forms
    rows = {}
    for small, large in ((first, middle), (middle, last), (first, last)):
        df = round(forms[large].df - forms[small].df)
        if df or middle not in (small, large):  # With few cuts, two of the forms are one.
            statistic = likelihood_ratio(forms[large], forms[small])
            if fit.sampling.robust and df:
                statistic = wald_statistic(small, large)
            status = STATUS_NAMES[max(forms[small].status, forms[large].status)]
            columns = ChiSquare(statistic, df).columns(fit.df_residual)
            rows[f"{small} vs {large}"] = columns | {"status": status}
    return rows


def require_few_levels(fit: Fitted, purpose: str) -> None:
    if fit.layout.many_levels or max(fit.likelihood.levels) < 3:
        raise ModelError(
            f"{purpose} needs an outcome with 3 to 31 levels. With more, add a trend or scale "
            "term and test that."
        )


class TermForms(NamedTuple):
    """Fits with one term in each of its forms, and the rest of the model unchanged."""

    fit: Fitted
    wider: Extension
    columns: dict[str, int]
    """The term's, with their rows of the fit's x."""
    positions: np.ndarray
    """The term's parameters in the fit."""
    scores: np.ndarray
    maxima: dict[str, Any]
    params: dict[str, np.ndarray]

    def effects(self, column: str) -> np.ndarray:
        """A column's effect at each cut under the proportional and the trend form."""
        index = list(self.columns).index(column)
        slope, trend = (self.wider.new[role][index, 0] for role in ("slope", "trend"))
        flat, sloped = self.params["proportional"], self.params["trend"]
        return np.array(
            [flat[slope] + 0 * self.scores, sloped[slope] + sloped[trend] * self.scores]
        )

    def tests(self) -> dict[str, dict[str, object]]:
        fit, count, cov_factor = self.fit, len(self.columns), cache(self._robust_factor)

        def wald_statistic(small: str, large: str) -> float:
            if self.maxima[large].status > BOUNDARY or np.isnan(fit.errors[self.positions]).any():
                return np.nan
            departures = np.ones((1, 1))
            if large == "nominal":
                allowed = np.vander(self.scores, 1 + (small == "trend"))
                departures = scipy.linalg.null_space(allowed.T).T
            constraints, tested = (
                np.kron(np.eye(count), departures),
                self.wider.new[large][:count].ravel(),
            )
            estimate = constraints @ self.params[large][tested]
            return wald(
                estimate, constraints @ cov_factor(large)[tested], fit.df_residual
            ).statistic

        return _tests(fit, self.maxima, wald_statistic)

    def _robust_factor(self, form: str) -> np.ndarray:
        design = self.fit.design
        spare = [design.x[row] for row in self.columns.values()]
        spare += [np.zeros(design.size)] * (len(self.wider.new[form]) - len(spare))
        x = self.wider.x(design.x, spare)
        return self.fit.sandwich_of(self.wider.likelihood, x, design.y, self.maxima[form])


def term_forms(fit: Fitted, part: int, terms: list[str]) -> dict[str, TermForms]:
    """One batch, whose fits each take a term out of the model and put it in spare columns."""
    design, effects = fit.compact.design, cut_effects(fit.layout, part, fit.kept)
    masks = estimated_terms(fit)
    positions = [np.flatnonzero(masks[fit.layout.parts[part], term]) for term in terms]
    names = [list(dict.fromkeys(fit.parameters[i].column for i in each)) for each in positions]
    widest = max(range(len(terms)), key=lambda i: len(names[i]))
    wider = extend(fit, part, terms[widest], len(names[widest]), _ROLES)
    spare = np.zeros((len(names[widest]), len(terms), 3, design.size))
    start = np.tile(wider.placed(fit.point), (len(terms), 3, 1))
    fixed = np.tile(~wider.placed(fit.kept), (len(terms), 3, 1))
    for i, columns in enumerate(names):
        fixed[i, :, wider.old[positions[i]]] = True
        for j, name in enumerate(columns):
            slope, trend, nominal = (wider.new[role][j] for role in _ROLES)
            fixed[i, :2, slope] = fixed[i, 1, trend] = fixed[i, 2, nominal] = False
            start[i, :, np.append(slope, nominal)] = effects[name].at(fit.point).mean()
            spare[j, i] = design.x[effects[name].row]
    # Without a penalty, a proportional term's first form is the fit itself.
    proportional = [fit.likelihood.having("slope")[each].all() for each in positions]
    needed = np.ones((len(terms), 3), bool)
    needed[proportional, 0] = fit.settings.penalty is not None
    x = wider.x(design.x, spare[:, needed].reshape(len(spare), -1))
    batch = Batch.repeated(x, design.y, design.weights, needed.sum())
    refits = fit.job(len(batch), wider.likelihood).solve(
        batch, start=start[needed], fixed=fixed[needed], local=True, detailed=fit.sampling.robust
    )
    params, numbers, forms = start.copy(), needed.cumsum().reshape(needed.shape) - 1, {}
    params[needed] = refits.params
    for i, term in enumerate(terms):
        maxima = [select(refits, numbers[i, k]) if needed[i, k] else fit.maximum for k in range(3)]
        forms[term] = TermForms(
            fit,
            wider,
            {name: effects[name].row for name in names[i]},
            positions[i],
            trend_scores(fit, part),
            dict(zip(_FORMS, maxima, strict=True)),
            dict(zip(_FORMS, params[i], strict=True)),
        )
    return forms


def check_odds(fit: Fitted) -> pd.DataFrame:
    """For each term, likelihood ratio tests among its proportional, trend and nominal forms.

    The other terms stay as they are. A small p favours the second form. `status` tells if either
    fit is on the boundary or separated, where the chi-square is only a rough guide. With three
    levels, the trend and the nominal form are the same model. A fit with robust errors gets Wald
    tests with those errors.
    """
    fit.require_maximum("check_odds", allow_robust=True)
    require_few_levels(fit, "check_odds")
    rows: dict[tuple[str, str, str], Any] = {}
    for part, outcome in enumerate(fit.layout.outcomes):
        sizes = {
            term: mask.sum()
            for (name, term), mask in estimated_terms(fit).items()
            if name == outcome.name and not fit.likelihood.having("scale")[mask].any()
        }
        if len(outcome.levels) < 3:
            continue
        # A batch has spare columns for its widest term, so wide ones go by themselves.
        wide = sorted((term for term in sizes if sizes[term] > 8), key=sizes.__getitem__)
        batches = [*([term] for term in reversed(wide)), [t for t in sizes if t not in wide]]
        forms = {
            k: v for terms in batches if terms for k, v in term_forms(fit, part, terms).items()
        }
        for term in sizes:
            rows |= {(outcome.name, term, name): row for name, row in forms[term].tests().items()}
    index = term_index(fit, list(rows), ("term", "test"))
    return pd.DataFrame(list(rows.values()), index, ["statistic", "df", "p", "status"])


def check_association(fit: Fitted) -> pd.DataFrame:
    """Tests among the constant, trend and free baselines of the association, as in `check_odds`."""
    model = fit.model
    if not isinstance(model, GlobalOdds):
        raise ModelError("check_association needs a model of two outcomes: see oj.GlobalOdds.")
    fit.require_maximum("check_association", allow_robust=True)

    def fitted(baseline: str) -> Fitted:
        if baseline == model.association.baseline:
            return fit
        association = replace(model.association, baseline=baseline, scores=None)
        return refit(fit, GlobalOdds(model.first, model.second, association))

    def wald_statistic(small: str, large: str) -> float:
        embedding = embedding_of(fits[small], fits[large])
        return (
            wald_of_nested(fits[small], fits[large], *embedding).statistic if embedding else np.nan
        )

    # The widest comes first, since the limits may refuse it.
    fits = {baseline: fitted(baseline) for baseline in ("free", "trend", "constant")}
    maxima = {baseline: fits[baseline].maximum for baseline in reversed(fits)}
    return pd.DataFrame.from_dict(_tests(fit, maxima, wald_statistic), "index").rename_axis("test")
