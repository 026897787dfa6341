"""Tests among the forms that a term, or the association, can take."""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.linalg

from ordjax.backend.batch import Batch, select
from ordjax.errors import ModelError
from ordjax.estimation.solution import BOUNDARY, STATUS_NAMES, Overrides, Solution
from ordjax.estimation.solve import solve
from ordjax.fitting.extension import Extension, extend, trend_scores
from ordjax.fitting.fitted import Fitted, given
from ordjax.fitting.sandwich import by_unit, scores_at
from ordjax.fitting.single import refit
from ordjax.inference.chi_square import chi_square, likelihood_ratio
from ordjax.inference.comparison import wald_statistic
from ordjax.inference.nesting import embedding_of
from ordjax.inference.odds import by_cut, location_rows
from ordjax.inference.terms import term_index, term_positions
from ordjax.inference.wald import quadratic_form
from ordjax.models import GlobalOdds

_FORMS = ["proportional", "trend", "nominal"]


def _tests(
    fits: dict[str, Solution], wald: Callable[[str, str], float] | None
) -> dict[str, dict[str, object]]:
    """The tests among three nested forms, by likelihood ratio unless `wald` is given."""
    first, middle, last = fits
    rows = {}
    for small, large in ((first, middle), (middle, last), (first, last)):
        df = round(fits[large].df - fits[small].df)
        if df or middle not in (small, large):  # With few cuts, two of the forms are one.
            statistic = (
                wald(small, large) if wald and df else likelihood_ratio(fits[large], fits[small])
            )
            status = STATUS_NAMES[max(fits[small].status, fits[large].status)]
            rows[f"{small} vs {large}"] = chi_square(statistic, df) | {"df": df, "status": status}
    return rows


def require_few_levels(fit: Fitted, purpose: str) -> None:
    if fit.likelihood.band or max(fit.likelihood.levels) < 3:
        raise ModelError(
            f"{purpose} needs an outcome with 3 to 31 levels. With more, add a trend or scale "
            "term and test that."
        )


class TermForms(NamedTuple):
    """Fits with one term in each of its forms, and the rest of the model unchanged."""

    fits: dict[str, dict[str, Solution]]
    """By term and form."""
    wider: Extension
    columns: dict[str, dict[str, int]]
    """Each term's, with their rows of the fit's x."""
    scores: np.ndarray

    def effects(self, term: str, column: str) -> np.ndarray:
        """A column's effect at each cut under the proportional and the trend form."""
        index = list(self.columns[term]).index(column)
        slope, trend = (self.wider.new[role][index, 0] for role in ("slope", "trend"))
        flat, sloped = (self.fits[term][form].params for form in _FORMS[:2])
        return np.array(
            [flat[slope] + 0 * self.scores, sloped[slope] + sloped[trend] * self.scores]
        )

    def tests(self, fit: Fitted, term: str) -> dict[str, dict[str, object]]:
        """The tests among a term's forms: Wald's if the fit has robust errors."""
        half = cache(partial(self._robust_half, fit, term))

        def wald(small: str, large: str) -> float:
            found, count = self.fits[term][large], len(self.columns[term])
            if found.status > BOUNDARY:
                return np.nan
            departures = np.ones((1, 1))
            if large == "nominal":
                allowed = np.vander(self.scores, 1 + (small == "trend"))
                departures = scipy.linalg.null_space(allowed.T).T
            constraints = np.kron(np.eye(count), departures)
            tested = self.wider.new[large][:count].ravel()
            estimate = constraints @ found.params[tested]
            return quadratic_form(fit, estimate, constraints @ half(large)[tested])[0]

        return _tests(self.fits[term], wald if fit.sampling.robust else None)

    def _robust_half(self, fit: Fitted, term: str, form: str) -> np.ndarray:
        """H, such that H H' is the covariance of one form's fit, with errors like the fit's."""
        found, design = self.fits[term][form], fit.design
        spare = [design.x[row] for row in self.columns[term].values()]
        spare += [np.zeros(design.size)] * (len(self.wider.new[form]) - len(spare))
        point, _ = given(self.wider.likelihood, found.params)
        x = self.wider.x(design.x, spare)
        meat = by_unit(fit, scores_at(self.wider.likelihood, point, x, design.y))
        return found.cov_factor @ (meat @ found.cov_factor).T


def term_forms(fit: Fitted, part: int, terms: list[str]) -> TermForms:
    """One batch, whose lanes each take a term out of the model and put it in spare columns."""
    design, effects, rows = fit.compact.design, by_cut(fit, part), location_rows(fit, part)[0]
    every = term_positions(fit)
    positions = [every[fit.layout.outcomes[part].name, term] for term in terms]
    names = [list(dict.fromkeys(fit.parameters[i].column for i in own)) for own in positions]
    wider = extend(fit, part, max(map(len, names)), ("slope", "trend", "nominal"))
    spare = np.zeros((len(wider.new["slope"]), len(terms), 3, design.size))
    guess = np.tile(wider.placed(fit.point), (len(terms), 3, 1))
    held = np.tile(~wider.placed(fit.shown), (len(terms), 3, 1))
    for i, (own, columns) in enumerate(zip(positions, names, strict=True)):
        held[i, :, wider.old[own]] = True
        for j, name in enumerate(columns):
            slope, trend, nominal = (wider.new[role][j] for role in ("slope", "trend", "nominal"))
            held[i, :2, slope] = held[i, 1, trend] = held[i, 2, nominal] = False
            params, weights = effects[name]
            guess[i, :, np.append(slope, nominal)] = (weights @ fit.point[params]).mean()
            spare[j, i] = design.x[rows[name]]
    # Without a penalty, a proportional term's first form is the fit itself.
    proportional = [{fit.parameters[i].role for i in own} == {"slope"} for own in positions]
    needed = np.ones((len(terms), 3), bool)
    needed[proportional, 0] = fit.settings.penalty is not None
    x = wider.x(design.x, spare[:, needed].reshape(len(spare), -1))
    batch = Batch.repeated(x, design.y, design.weights, needed.sum())
    options = Overrides(guess[needed], held[needed], local=True, detailed=fit.sampling.robust)
    found = solve(fit.estimator(len(batch), wider.likelihood), batch, options)._replace(
        standard=None
    )
    lanes = iter(range(len(batch)))
    fits = {
        term: {
            form: select(found, next(lanes)) if refitted else fit.solution._replace(params=own)
            for form, refitted, own in zip(_FORMS, needed[i], guess[i], strict=True)
        }
        for i, term in enumerate(terms)
    }
    by_term = {
        term: {name: rows[name] for name in own} for term, own in zip(terms, names, strict=True)
    }
    return TermForms(fits, wider, by_term, trend_scores(fit, part))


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
    positions = term_positions(fit)
    for part, outcome in enumerate(fit.layout.outcomes):
        terms = [term for name, term in positions if name == outcome.name]
        terms = [term for term in terms if not term.endswith("[scale]")]
        if len(outcome.levels) > 2:
            # A batch has spare columns for its widest term, so wide ones go by themselves.
            wide = [[term] for term in terms if len(positions[outcome.name, term]) > 8]
            batches = [[term for term in terms if [term] not in wide], *wide]
            forms = ChainMap(
                *(dict.fromkeys(own, term_forms(fit, part, own)) for own in batches if own)
            )
            for term in terms:
                tests = forms[term].tests(fit, term).items()
                rows |= {(outcome.name, term, name): row for name, row in tests}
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
        return refit(fit, GlobalOdds(model.first, model.second, association), fit.sampling)

    def wald(small: str, large: str) -> float:
        embedding = embedding_of(fits[small], fits[large])
        return wald_statistic(fits[small], fits[large], *embedding) if embedding else np.nan

    fits = {baseline: fitted(baseline) for baseline in ("constant", "trend", "free")}
    solutions = {baseline: own.solution for baseline, own in fits.items()}
    tests = _tests(solutions, wald if fit.sampling.robust else None)
    return pd.DataFrame.from_dict(tests, "index").rename_axis("test")
