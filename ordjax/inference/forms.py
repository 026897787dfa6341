"""Likelihood ratio tests among the forms that a term, or the association, can take."""

from collections import ChainMap
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.engine.batch import Batch, rows_of
from ordjax.engine.solve import solve
from ordjax.engine.task import STATUS_NAMES, Options, Solution
from ordjax.errors import ModelError
from ordjax.fitting.extension import Extension, extend, trend_scores
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.single import refit
from ordjax.inference.chi_square import chi_square, likelihood_ratio
from ordjax.inference.odds import by_cut, location_rows
from ordjax.inference.terms import term_index, term_positions
from ordjax.models import GlobalOdds

_FORMS = ["proportional", "trend", "nominal"]


def _tests(fits: dict[str, Solution]) -> dict[str, dict[str, object]]:
    """The tests among three nested forms."""
    first, middle, last = fits
    rows = {}
    for small, large in ((first, middle), (middle, last), (first, last)):
        df = round(fits[large].df - fits[small].df)
        if df or middle not in (small, large):  # With few cuts, two of the forms are one.
            test = chi_square(likelihood_ratio(fits[large], fits[small]), df)
            status = STATUS_NAMES[max(fits[small].status, fits[large].status)]
            rows[f"{small} vs {large}"] = test | {"df": df, "status": status}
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
    columns: dict[str, list[str]]
    scores: np.ndarray

    def effects(self, term: str, column: str) -> np.ndarray:
        """A column's effect at each cut under the proportional and the trend form."""
        index = self.columns[term].index(column)
        slope, trend = (self.wider.new[role][index, 0] for role in ("slope", "trend"))
        flat, sloped = (self.fits[term][form].params for form in _FORMS[:2])
        return np.array(
            [flat[slope] + 0 * self.scores, sloped[slope] + sloped[trend] * self.scores]
        )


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
    options = Options(guess[needed], held[needed], local=True)
    found = solve(fit.task(len(batch), wider.likelihood), batch, options)._replace(standard=None)
    lanes = iter(range(len(batch)))
    fits = {
        term: {
            form: rows_of(found, next(lanes)) if refitted else fit.solution._replace(params=own)
            for form, refitted, own in zip(_FORMS, needed[i], guess[i], strict=True)
        }
        for i, term in enumerate(terms)
    }
    return TermForms(fits, wider, dict(zip(terms, names, strict=True)), trend_scores(fit, part))


def check_odds(fit: Fitted) -> pd.DataFrame:
    """For each term, likelihood ratio tests among its proportional, trend and nominal forms.

    The other terms stay as they are. A small p favours the second form. `status` tells if either
    fit is on the boundary or separated, where the chi-square is only a rough guide. With three
    levels, the trend and the nominal form are the same model.
    """
    fit.require_maximum("A likelihood ratio test")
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
            fits = ChainMap(*(term_forms(fit, part, own).fits for own in batches if own))
            for term in terms:
                tests = _tests(fits[term]).items()
                rows |= {(outcome.name, term, name): row for name, row in tests}
    index = term_index(fit, list(rows), ("term", "test"))
    return pd.DataFrame(list(rows.values()), index, ["statistic", "df", "p", "status"])


def check_association(fit: Fitted) -> pd.DataFrame:
    """Likelihood ratio tests among the constant, trend and free baselines of the association."""
    model = fit.model
    if not isinstance(model, GlobalOdds):
        raise ModelError("check_association needs a model of two outcomes: see oj.GlobalOdds.")
    fit.require_maximum("A likelihood ratio test")

    def fitted(baseline: str) -> Solution:
        if baseline == model.association.baseline:
            return fit.solution
        association = replace(model.association, baseline=baseline, scores=None)
        return refit(fit, GlobalOdds(model.first, model.second, association)).solution

    fits = {baseline: fitted(baseline) for baseline in ("constant", "trend", "free")}
    return pd.DataFrame.from_dict(_tests(fits), "index").rename_axis("test")
