"""Tests among the forms that a term, or the association, can take."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.linalg

from ordjax.design.formulas import label
from ordjax.errors import ModelError
from ordjax.fitting.extension import Extension, extend, trend_scores
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import STATUS_NAMES, Batch, Solution, select
from ordjax.fitting.single import refit
from ordjax.inference.comparison import wald_of_nested
from ordjax.inference.differences import CutEffects
from ordjax.inference.hypotheses import ChiSquare, likelihood_ratio, wald
from ordjax.inference.nesting import embedding_of
from ordjax.inference.odds import cut_effects
from ordjax.inference.term_tests import estimated_terms, term_index
from ordjax.models import GlobalOdds

_FORMS = {"proportional": ("slope",), "trend": ("slope", "trend"), "nominal": ("nominal",)}
"""The roles that a term's columns have in each form."""
_WIDE = 8
"""A batch has parameters for its widest term in all its forms, so a wider term's go one by one."""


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
            f"{purpose} needs an outcome with 3 to 31 levels. With more, add a scale term and "
            "test that, or group the levels."
        )


class _Refit(NamedTuple):
    """With one term taken out of the model and put in spare columns, in one of its forms."""

    wider: Extension
    solution: Solution

    def of_role(self, role: str) -> np.ndarray:
        """The spare columns' estimates (columns, width)."""
        return self.solution.params[self.wider.new[role]]


class TermForms(NamedTuple):
    """Fits with one term in each of its forms, and the rest of the model unchanged."""

    fit: Fitted
    columns: dict[str, CutEffects]
    """The term's, in the fit."""
    scores: np.ndarray
    refits: dict[str, _Refit]
    """Without the proportional form, if that is the fit itself."""

    @property
    def positions(self) -> np.ndarray:
        """The term's parameters in the fit."""
        return np.concatenate([effect.positions for effect in self.columns.values()])

    def effects(self, column: str) -> np.ndarray:
        """A column's effect at each cut under the proportional and the trend form."""
        i, flat = list(self.columns).index(column), self.columns[column].at(self.fit.point)
        if "proportional" in self.refits:
            flat = self.refits["proportional"].of_role("slope")[i] + 0 * self.scores
        slope, trend = (self.refits["trend"].of_role(role)[i] for role in _FORMS["trend"])
        return np.array([flat, slope + trend * self.scores])

    def tests(self) -> dict[str, dict[str, object]]:
        fit, count, cov_factor = self.fit, len(self.columns), cache(self._robust_factor)

        def wald_statistic(small: str, large: str) -> float:
            wider, solution = self.refits[large]
            tested = wider.new[large][:count].ravel()
            if np.isnan([*solution.se[tested], *fit.errors[self.positions]]).any():
                return np.nan
            departures = np.ones((1, 1))
            if large == "nominal":
                allowed = np.vander(self.scores, 1 + (small == "trend"))
                departures = scipy.linalg.null_space(allowed.T).T
            constraints = np.kron(np.eye(count), departures)
            estimate, factor = solution.params[tested], cov_factor(large)[tested]
            return wald(constraints @ estimate, constraints @ factor, fit.df_residual).statistic

        maxima = {form: refit.solution for form, refit in self.refits.items()}
        return _tests(fit, {"proportional": fit.maximum} | maxima, wald_statistic)

    def _robust_factor(self, form: str) -> np.ndarray:
        design, (wider, solution) = self.fit.design, self.refits[form]
        spare = [design.x[effect.row] for effect in self.columns.values()]
        spare += [np.zeros(design.size)] * (len(wider.new[form]) - len(spare))
        return self.fit.sandwich_of(wider.likelihood, wider.x(design.x, spare), design.y, solution)


def term_forms(fit: Fitted, part: int, terms: list[str]) -> dict[str, TermForms]:
    effects, scores = cut_effects(fit.layout, part, fit.kept), trend_scores(fit, part)
    forms = {term: TermForms(fit, {}, scores, {}) for term in terms}
    coding = fit.layout.codings[2 * part]
    for term in (term for term in coding.side.terms if label(term) in forms):
        # With its margins, an interaction's forms depend on no origin or reference level.
        names = (
            name for each in (*coding.side.margins(term), term) for name in coding.columns[each]
        )
        forms[label(term)].columns.update(
            {name: effects[name] for name in names if name in effects}
        )
    wide: list[tuple[str, str]] = []
    narrow: list[tuple[str, str]] = []
    for term, own in forms.items():
        # Without a penalty, a proportional term's first form is the fit itself.
        known = fit.settings.penalty is None and fit.likelihood.having("slope")[own.positions].all()
        needed = [(term, form) for form in list(_FORMS)[int(known) :]]
        (wide if len(own.columns) > _WIDE else narrow).extend(needed)
    # The widest comes first, since the limits may refuse it.
    wide.sort(key=lambda key: (len(forms[key[0]].columns), key[1] == "nominal"), reverse=True)
    solved: dict[tuple[str, str], _Refit] = {}
    for batch in filter(None, [*([key] for key in wide), narrow]):
        solved |= zip(batch, _refits(fit, part, forms, batch), strict=True)
    for term, own in forms.items():
        own.refits.update({form: solved[term, form] for form in _FORMS if (term, form) in solved})
    return forms


def _refits(
    fit: Fitted, part: int, terms: dict[str, TermForms], wanted: list[tuple[str, str]]
) -> list[_Refit]:
    """One batch, with a fit for each pair of a term and a form."""
    design, count = fit.compact.design, len(wanted)
    widest = max((term for term, _ in wanted), key=lambda term: len(terms[term].columns))
    roles = tuple(dict.fromkeys(role for _, form in wanted for role in _FORMS[form]))
    wider = extend(fit, part, widest, len(terms[widest].columns), roles)
    # Neighbouring rows then use the same cuts, which makes a wide nominal term's Hessian quick.
    order = np.argsort(design.y[part], kind="stable")
    spare = np.zeros((len(terms[widest].columns), count, design.size))
    start = np.tile(wider.placed(fit.point), (count, 1))
    fixed = np.tile(~wider.placed(fit.kept), (count, 1))
    for i, (term, form) in enumerate(wanted):
        fixed[i, wider.old[terms[term].positions]] = True
        for j, effect in enumerate(terms[term].columns.values()):
            for role in _FORMS[form]:
                fixed[i, wider.new[role][j]] = False
            start[i, wider.new[_FORMS[form][0]][j]] = effect.at(fit.point).mean()
            spare[j, i] = design.x[effect.row][order]
    x = wider.x([column[order] for column in design.x], spare.reshape(len(spare), -1))
    weights = None if design.weights is None else design.weights[order]
    batch = Batch.repeated(x, design.y[:, order], weights, count)
    solutions = fit.job(count, wider.likelihood).solve(
        batch, start=start, fixed=fixed, local=True, detailed=fit.sampling.robust
    )
    return [_Refit(wider, select(solutions, i)) for i in range(count)]


def check_odds(fit: Fitted) -> pd.DataFrame:
    """For each term, likelihood ratio tests among its proportional, trend and nominal forms.

    The other terms stay as they are, but an interaction takes its margins along: the rows of g:x
    test g, x and g:x together. A small p favours the second form. `status`
    tells if either fit is on the boundary or separated, where the chi-square is only a rough guide.
    With three levels, the trend and the nominal form are the same model. A fit with robust errors
    gets Wald tests with those errors.
    """
    fit.require_maximum("check_odds", allow_robust=True)
    require_few_levels(fit, "check_odds")
    rows: dict[tuple[str, str, str], Any] = {}
    for part, outcome in enumerate(fit.layout.outcomes):
        terms = [
            term
            for (name, term), mask in estimated_terms(fit).items()
            if name == outcome.name and not fit.likelihood.having("scale")[mask].any()
        ]
        for term, forms in term_forms(fit, part, terms).items() if len(outcome.levels) > 2 else ():
            rows |= {(outcome.name, term, name): row for name, row in forms.tests().items()}
    index = term_index(fit, list(rows), ("term", "test"))
    return pd.DataFrame(list(rows.values()), index, ["statistic", "df", "p", "status"])


def check_association(fit: Fitted) -> pd.DataFrame:
    """Tests among the constant, trend and free baselines of the association, as in `check_odds`."""
    model = fit.model
    if not isinstance(model, GlobalOdds):
        raise ModelError("check_association needs a model of two outcomes: see oj.GlobalOdds.")
    if fit.likelihood.effects:
        raise ModelError(
            "With random effects the association can only be constant over the cuts, which leaves "
            "check_association nothing to compare. Run it on a fit with cluster= in their place."
        )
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
