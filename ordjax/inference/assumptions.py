"""Checks of proportional odds and of a constant association."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from ordjax.core.families import CumulativeFamily
from ordjax.design.design import stacked
from ordjax.design.names import cut_names
from ordjax.engine.batch import Batch
from ordjax.engine.solve import score_statistics, solve
from ordjax.engine.task import CONVERGED, NOT_CONVERGED, STATUS_NAMES, Options, Solution
from ordjax.errors import ModelError, checks_keywords
from ordjax.fitting.extension import Extension, extend, trend_scores
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.single import refit
from ordjax.inference.odds import by_cut
from ordjax.inference.terms import term_index, term_positions
from ordjax.inference.wald import chi_square, normal_table
from ordjax.models import GlobalOdds


def _tests(
    forms: list[str], loglik: np.ndarray, df: np.ndarray, status: np.ndarray
) -> dict[str, dict[str, object]]:
    """Likelihood ratio tests among three nested forms."""
    loglik, rows = np.where(status == NOT_CONVERGED, np.nan, loglik), {}
    for a, b in ((0, 1), (1, 2), (0, 2)):
        if df[a] == df[b] and (a, b) != (0, 2):  # With few cuts, two of the forms are one.
            continue
        test = chi_square(np.maximum(2 * (loglik[b] - loglik[a]), 0), round(df[b] - df[a]))
        rows[f"{forms[a]} vs {forms[b]}"] = {name: value.item() for name, value in test.items()} | {
            "status": STATUS_NAMES[max(status[a], status[b])]
        }
    return rows


def _require_few_levels(fit: Fitted, purpose: str) -> None:
    if fit.likelihood.band or max(fit.likelihood.levels) < 3:
        raise ModelError(
            f"{purpose} needs an outcome with 3 to 31 levels. With more, add a trend or scale "
            "term and test that."
        )


class TermForms(NamedTuple):
    """Fits with one term in its proportional, trend and nominal form, and the rest unchanged."""

    found: Solution
    """Three lanes for each term."""
    wider: Extension
    columns: list[list[str]]
    scores: np.ndarray

    def effects(self, column: str) -> np.ndarray:
        """A column's effect at each cut under the proportional and the trend form."""
        term = next(i for i, own in enumerate(self.columns) if column in own)
        slope, trend = (
            self.wider.new[role][self.columns[term].index(column), 0] for role in ("slope", "trend")
        )
        proportional, with_trend = self.found.params[3 * term : 3 * term + 2]
        return np.array(
            [
                proportional[slope] + 0 * self.scores,
                with_trend[slope] + with_trend[trend] * self.scores,
            ]
        )


def term_forms(fit: Fitted, part: int, terms: list[str]) -> TermForms:
    """One batch, in which each lane takes a term out of the model and puts it back in spare
    columns.
    """
    positions = [term_positions(fit)[fit.layout.outcomes[part].name, term] for term in terms]
    names = [list(dict.fromkeys(fit.parameters[i].column for i in own)) for own in positions]
    effects, rows, lanes = by_cut(fit, part), _location(fit, part)[0], 3 * len(terms)
    wider = extend(fit, part, max(map(len, names)), ("slope", "trend", "nominal"))
    spare = np.zeros((len(wider.new["slope"]), len(terms), 3, fit.design.size))
    guess, held = (
        np.tile(values, (len(terms), 3, 1))
        for values in (wider.placed(fit.point), ~wider.placed(fit.shown))
    )
    for i, (own, columns) in enumerate(zip(positions, names, strict=True)):
        held[i, :, wider.old[own]] = True
        for j, name in enumerate(columns):
            slope, trend, nominal = (wider.new[role][j] for role in ("slope", "trend", "nominal"))
            held[i, :2, slope] = held[i, 1, trend] = held[i, 2, nominal] = False
            guess[i, :, np.append(slope, nominal)] = (
                effects[name][1] @ fit.point[effects[name][0]]
            ).mean()
            spare[j, i] = fit.design.x[rows[name]]
    batch = Batch.repeated(
        wider.x(fit.design.x, spare.reshape(len(spare), -1)),
        fit.design.y,
        fit.design.weights,
        lanes,
    )
    options = Options(guess.reshape(lanes, -1), held.reshape(lanes, -1), local=True)
    return TermForms(
        solve(fit.task(lanes, wider.likelihood), batch, options),
        wider,
        names,
        trend_scores(fit, part),
    )


def check_odds(fit: Fitted) -> pd.DataFrame:
    """For each term, likelihood ratio tests among its proportional, trend and nominal forms.

    The other terms stay as they are. A small p favours the second form. `status` tells if either
    fit is on the boundary or separated, where the chi-square is only a rough guide.
    """
    fit.require_maximum("A likelihood ratio test")
    _require_few_levels(fit, "check_odds")
    rows: dict[tuple[str, str, str], Any] = {}
    forms = ["proportional", "trend", "nominal"]
    for part, outcome in enumerate(fit.layout.outcomes):
        terms = [
            term
            for name, term in term_positions(fit)
            if name == outcome.name and not term.endswith("[scale]")
        ]
        if terms and len(outcome.levels) > 2:
            found = term_forms(fit, part, terms).found
            for term, *own in zip(
                terms,
                *(a.reshape(-1, 3) for a in (found.loglik, found.df, found.status)),
                strict=True,
            ):
                rows |= {
                    (outcome.name, term, name): row for name, row in _tests(forms, *own).items()
                }
    return pd.DataFrame(
        list(rows.values()),
        term_index(fit, list(rows), ("term", "test")),
        ["statistic", "df", "p", "status"],
    )


def check_association(fit: Fitted) -> pd.DataFrame:
    """Likelihood ratio tests among the constant, trend and free baselines of the association."""
    model, forms = fit.model, ["constant", "trend", "free"]
    if not isinstance(model, GlobalOdds):
        raise ModelError("check_association needs a model of two outcomes: see oj.GlobalOdds.")
    fit.require_maximum("A likelihood ratio test")
    own = model.association
    variants = (
        own if own.baseline == form else replace(own, baseline=form, scores=None) for form in forms
    )
    fits = [
        fit if v is own else refit(fit, GlobalOdds(model.first, model.second, v)) for v in variants
    ]
    loglik, df, status = (
        np.array([getattr(f.solution, name) for f in fits]) for name in ("loglik", "df", "status")
    )
    return pd.DataFrame.from_dict(_tests(forms, loglik, df, status), "index").rename_axis("test")


def _margin(fit: Fitted, outcome: str | None) -> Fitted:
    return (
        fit
        if len(fit.layout.outcomes) == 1 and not fit.part(outcome)
        else refit(fit, fit.model.margins[fit.part(outcome)])
    )


def _location(fit: Fitted, part: int = 0) -> tuple[dict[str, int], list[int]]:
    """The row of x of each column of one outcome's location, and the row of its offset if any."""
    location, shown = fit.likelihood.margins[part].location, by_cut(fit, part)
    rows = {
        fit.layout.sources[row].name: row for term in location.terms for row in term.columns or ()
    }
    return {
        name: row for name, row in rows.items() if name in shown
    }, [] if location.offset is None else [location.offset]


def _binary(fit: Fitted, link: str) -> Solution:
    """The fit of "at or above" against "below" at each cut."""
    rows, offset = _location(fit)
    x, cuts = [fit.design.x[row] for row in [*rows.values(), *offset]], fit.likelihood.levels[0] - 1
    likelihood, _ = CumulativeFamily(2, link=link, offset=len(rows) if offset else None).bind(
        len(x)
    )
    y = (fit.design.y > np.arange(cuts)[:, None]).astype(np.int32).reshape(1, -1)
    return solve(
        fit.task(cuts, likelihood), Batch(x, y, fit.design.weights, np.full(cuts, fit.design.size))
    )


@checks_keywords
def binary_fits(fit: Fitted, *, outcome: str | None = None, level: float = 0.95) -> pd.DataFrame:
    """Each column's coefficient in a separate binary regression at each cut, with the fit's link.

    The standard errors are those of independent rows, and the coefficients NaN under separation.
    """
    fit = _margin(fit, outcome)
    _require_few_levels(fit, "binary_fits")
    found, cuts = (
        _binary(fit, fit.likelihood.margins[0].link),
        cut_names(fit.layout.outcomes[0].levels),
    )
    index = pd.MultiIndex.from_product(
        [["Intercept", *_location(fit)[0]], cuts], names=["column", "cut"]
    )
    return normal_table(found.params.T.ravel(), found.se.T.ravel(), index, level)


@checks_keywords
def brant_test(fit: Fitted, *, outcome: str | None = None) -> pd.DataFrame:
    """Brant's (1990) test that the binary logit fits at all cuts have the same slopes, overall and
    by term.
    """
    fit.require_maximum("The Brant test")
    fit = _margin(fit, outcome)
    _require_few_levels(fit, "The Brant test")
    (rows, offset), design = _location(fit), fit.design
    if fit.likelihood.margins[0].link != "logit" or not rows:
        raise ModelError(
            "The Brant test needs the logit link and a covariate. See check_odds and score_test."
        )
    found = _binary(fit, "logit")
    if (found.status != CONVERGED).any() or found.dropped.any():
        raise ModelError(
            "A binary fit at some cut is separated, so the Brant test does not exist. Use "
            "check_odds."
        )
    x = stacked([design.x[row] for row in rows.values()], design.size)
    p = scipy.special.expit(
        found.params[:, :1] + found.params[:, 1:] @ x + sum(design.x[row] for row in offset)
    )
    spreads = x.std(1)
    z = np.vstack([np.ones(design.size), (x - x.mean(1)[:, None]) / spreads[:, None]])
    cuts, weights = len(p), design.frequencies()
    meat = [
        [(z * weights * p[max(i, j)] * (1 - p[min(i, j)])) @ z.T for j in range(cuts)]
        for i in range(cuts)
    ]
    bread = scipy.linalg.block_diag(*(np.linalg.inv(meat[i][i])[1:] for i in range(cuts)))
    covariance, slopes = bread @ np.block(meat) @ bread.T, (found.params[:, 1:] * spreads).ravel()
    terms = np.array([fit.layout.sources[row].term for row in rows.values()])
    results = {}
    for name, chosen in {
        "overall": terms == terms,
        **{term: terms == term for term in terms.tolist()},
    }.items():
        differences = np.kron(np.diff(np.eye(cuts), axis=0), np.eye(len(terms))[chosen])
        variances, axes = np.linalg.eigh(differences @ covariance @ differences.T)
        results[name] = (
            float(((differences @ slopes @ axes) ** 2 / variances).sum()),
            len(differences),
        )
    return pd.DataFrame(
        chi_square(*map(np.array, zip(*results.values(), strict=True))),
        pd.Index(list(results), name="term"),
    )


@checks_keywords
def score_test(fit: Fitted, *, outcome: str | None = None) -> pd.Series:
    """The score test against the model in which every term is nominal, as SAS PROC LOGISTIC prints
    it.
    """
    fit.require_maximum("A score test")
    fit = _margin(fit, outcome)
    _require_few_levels(fit, "The score test")
    margin, (rows, offset) = fit.likelihood.margins[0], _location(fit)
    if fit.status != "converged" or margin.scale is not None:
        raise ModelError(
            "The score test needs an ordinary maximum of a model without scale terms. Use "
            "check_odds."
        )
    family = CumulativeFamily(
        margin.levels,
        link=margin.link,
        nominal=range(len(rows)),
        offset=len(rows) if offset else None,
    )
    likelihood, effects = family.bind(len(rows) + len(offset))[0], by_cut(fit, 0)
    point = np.concatenate(
        [
            fit.point[: margin.levels - 1],
            *(effects[name][1] @ fit.point[effects[name][0]] for name in rows),
        ]
    )
    batch = Batch.single(
        [fit.design.x[row] for row in [*rows.values(), *offset]], fit.design.y, fit.design.weights
    )
    statistic = score_statistics(fit.task(1, likelihood), batch, point[None])[0]
    return pd.Series(chi_square(statistic, likelihood.size - fit.df), dtype=float)
