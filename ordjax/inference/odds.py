"""A fit's odds ratios."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.core.kinds import KINDS
from ordjax.design.layout import Layout
from ordjax.design.names import cut_names
from ordjax.errors import ModelError, checks_keywords
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.quantity import Estimated, Gap
from ordjax.inference.points import points
from ordjax.inference.tables import as_ratios, explained_table, wald_table
from ordjax.inference.term_tests import term_index


class CutEffects(NamedTuple):
    """A column's effect at each cut, as weights of its parameters."""

    positions: np.ndarray
    weights: np.ndarray
    """(cuts, positions)."""
    row: int
    """Of the likelihood's x."""

    def at(self, params: np.ndarray) -> np.ndarray:
        return self.weights @ params[self.positions]


def cut_effects(layout: Layout, part: int, kept: np.ndarray | None = None) -> dict[str, CutEffects]:
    """For each column of a margin's location, among the `kept` parameters."""
    location = layout.likelihood.margins[part].location
    effects: dict[str, CutEffects] = {}
    for term in location.terms:
        weights = (
            term.scores.T
            if term.variation == "scored"
            else np.eye(term.width if term.columns else 1)
        )
        for i, row in enumerate(term.columns or ()):
            positions = term.params[0] + i * term.width + np.arange(term.width)
            live = np.ones(term.width, bool) if kept is None else kept[positions]
            name = layout.sources[row].name
            so_far = effects.get(name, CutEffects(positions[:0], np.empty((location.cuts, 0)), row))
            if live.any():
                added = np.broadcast_to(weights, (location.cuts, term.width))[:, live]
                positions = np.append(so_far.positions, positions[live])
                effects[name] = CutEffects(positions, np.hstack([so_far.weights, added]), row)
    return effects


def require_odds_ratios(fit: Estimates) -> None:
    if not fit.likelihood.has_odds_ratios:
        raise ModelError(
            "Coefficients are log odds ratios only under the logit link without scale terms. Use "
            "marginal_effects."
        )


@checks_keywords
def odds_ratios(fit: Estimates, level: float = 0.95) -> pd.DataFrame:
    """Each column's odds ratio of being at or above each cut, per unit of the column.

    A trend term also has a row "trend": exp(gamma), the factor by which its odds ratio changes per
    unit of score. With 32 levels or more, a proportional term has the single row "all".
    """
    require_odds_ratios(fit)
    keys, results = [], [Estimated(*np.empty((3, 0)))]
    for part, outcome in enumerate(fit.layout.outcomes):
        for name, (positions, weights, _) in cut_effects(fit.layout, part, fit.kept).items():
            if fit.layout.many_levels and len(positions) == 1:
                labels, weights = ["all"], weights[:1]
            else:
                labels = cut_names(outcome.levels)
            if KINDS[role := fit.parameters[positions[-1]].role].scores:
                labels = [*labels, role]
                weights = np.vstack([weights, np.eye(len(positions))[-1]])
            results.append(fit.assess_combinations(weights, positions))
            keys += [(outcome.name, name, label) for label in labels]
    joined = Estimated(*map(np.concatenate, zip(*results, strict=True)))
    return as_ratios(explained_table(fit, joined, term_index(fit, keys, ("column", "cut")), level))


@checks_keywords
def global_odds_ratios(fit: Estimates, data: Any = None, level: float = 0.95) -> pd.DataFrame:
    """The global odds ratio at each pair of cuts, for each row of `data` (by default the fit's)."""
    if fit.likelihood.association is None:
        raise ModelError(
            "Global odds ratios belong to a model of two outcomes with an association: see "
            "oj.GlobalOdds."
        )
    at = points(fit, data)
    results = at.response.log_global_odds().without(at.response.invalid()[:, None], Gap.INVALID)
    at.explain(results.gap)
    estimate, se = (at.among_all(values).ravel() for values in results[:2])
    cuts = [pd.Index(cut_names(o.levels), name=o.name) for o in fit.layout.outcomes]
    index = at.crossed(pd.MultiIndex.from_product(cuts))
    return as_ratios(wald_table(estimate, se, index, level, fit.df_residual))
