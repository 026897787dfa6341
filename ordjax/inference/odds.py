"""A fit's odds ratios."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from ordjax.core.predictors import Predictor
from ordjax.design.layout import Layout
from ordjax.design.names import cut_names
from ordjax.errors import ModelError, checks_keywords
from ordjax.fitting.fitted import Fitted
from ordjax.inference.prediction import points, with_errors
from ordjax.inference.terms import term_index
from ordjax.inference.wald import linear, ratio_table


def effect_weights(layout: Layout, part: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each column of a margin: its parameters, and their weights (cuts, parameters)."""
    location = layout.likelihood.margins[part].location
    found: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for term in location.terms:
        for i, row in enumerate(term.columns or ()):
            own = term.params[0] + i * term.width + np.arange(term.width)
            weights = term.scores.T if term.variation == "scored" else np.eye(term.width)
            name = layout.sources[row].name
            positions, so_far = found.get(name, (own[:0], np.empty((location.cuts, 0))))
            weights = np.broadcast_to(weights, (location.cuts, term.width))
            found[name] = np.append(positions, own), np.hstack([so_far, weights])
    return found


def by_cut(fit: Fitted, part: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """`effect_weights` without the parameters that the fit dropped."""
    every = effect_weights(fit.layout, part).items()
    return {
        name: (own[kept], weights[:, kept])
        for name, (own, weights) in every
        if (kept := fit.shown[own]).any()
    }


def location_rows(fit: Fitted, part: int = 0) -> tuple[dict[str, int], list[int]]:
    """The row of x of each column of one outcome's location, and the row of its offset if any."""
    location, shown = fit.likelihood.margins[part].location, by_cut(fit, part)
    every = (row for term in location.terms for row in term.columns or ())
    rows = {name: row for row in every if (name := fit.layout.sources[row].name) in shown}
    return rows, [] if location.offset is None else [location.offset]


def require_odds_ratios(fit: Fitted) -> None:
    if not fit.likelihood.has_odds_ratios:
        raise ModelError(
            "Coefficients are log odds ratios only under the logit link without scale terms. Use "
            "marginal_effects."
        )


@checks_keywords
def odds_ratios(fit: Fitted, level: float = 0.95) -> pd.DataFrame:
    """Each column's odds ratio of being at or above each cut, per unit of the column.

    A trend term also has a row "trend": exp(gamma), the factor by which its odds ratio changes per
    unit of score. With 32 levels or more, a proportional term has the single row "all".
    """
    require_odds_ratios(fit)
    keys, estimates, errors = [], [np.empty(0)], [np.empty(0)]
    for part, outcome in enumerate(fit.layout.outcomes):
        for name, (positions, weights) in by_cut(fit, part).items():
            labels = cut_names(outcome.levels)
            if fit.likelihood.band and len(positions) == 1:
                labels, weights = ["all"], weights[:1]
            if fit.parameters[positions[-1]].role == "trend":
                labels = [*labels, "trend"]
                weights = np.vstack([weights, np.eye(len(positions))[-1]])
            estimate, half = linear(fit, np.eye(len(positions)), positions)
            absent, unsure = ((weights[:, np.isnan(a)] != 0).any(1) for a in (estimate, half[:, 0]))
            estimate, half = np.nan_to_num(estimate), np.nan_to_num(half)
            estimates.append(np.where(absent, np.nan, weights @ estimate))
            variances = ((weights @ (half @ half.T)) * weights).sum(1)
            errors.append(np.where(unsure, np.nan, np.sqrt(variances)))
            keys += [(outcome.name, name, label) for label in labels]
    index = term_index(fit, keys, ("column", "cut"))
    return ratio_table(np.concatenate(estimates), np.concatenate(errors), index, level)


def _log_odds(fit: Fitted, association: Predictor, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The association at every pair of cuts, and its gradients."""
    gradients = np.zeros((x.shape[1], association.cuts, fit.likelihood.size))
    for term, cut in product(association.terms, range(association.cuts)):
        gradients[:, cut, term.params] = term.design(x, np.full(x.shape[1], cut)).T
    return association.at_every_cut(fit.standard.params, x).T, gradients


@checks_keywords
def global_odds_ratios(fit: Fitted, data: Any = None, level: float = 0.95) -> pd.DataFrame:
    """The global odds ratio at each pair of cuts, for each row of `data` (by default the fit's)."""
    if (association := fit.likelihood.association) is None:
        raise ModelError("Global odds ratios belong to a model of two outcomes: see oj.GlobalOdds.")
    at = points(fit, data)
    found = with_errors(fit, partial(_log_odds, fit, association), association.cuts, at.x)
    estimate, se = (at.spread(values).ravel() for values in found)
    cuts = [pd.Index(cut_names(o.levels), name=o.name) for o in fit.layout.outcomes]
    return ratio_table(estimate, se, at.crossed(pd.MultiIndex.from_product(cuts)), level)
