"""Odds ratios: fitted, and as a table shows them."""

from typing import Any

import numpy as np
import pandas as pd

from ordjax.core.likelihood import Likelihood
from ordjax.design.design import build
from ordjax.design.frames import Frame
from ordjax.design.groups import read_groups
from ordjax.design.layout import Layout
from ordjax.design.names import cut_names
from ordjax.design.sample import read_weights
from ordjax.errors import ModelError, checks_keywords
from ordjax.fitting.fitted import Fitted
from ordjax.inference.prediction import points, with_errors
from ordjax.inference.terms import term_index
from ordjax.inference.wald import linear, ratio_table
from ordjax.models import Cumulative, GlobalOdds


def effect_weights(layout: Layout, part: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each column of a margin, its parameters and their weights (cuts, parameters) in its
    effect.
    """
    location = layout.likelihood.margins[part].location
    found: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for term in location.terms:
        for i, row in enumerate(term.columns or ()):
            own = term.params[0] + i * term.width + np.arange(term.width)
            weights = term.scores.T if term.variation == "scored" else np.eye(term.width)
            positions, so_far = found.get(
                name := layout.sources[row].name, (own[:0], np.empty((location.cuts, 0)))
            )
            found[name] = (
                np.append(positions, own),
                np.hstack([so_far, np.broadcast_to(weights, (location.cuts, term.width))]),
            )
    return found


def by_cut(fit: Fitted, part: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """`effect_weights` without the parameters that the fit dropped."""
    every = effect_weights(fit.layout, part).items()
    return {
        name: (own[kept], weights[:, kept])
        for name, (own, weights) in every
        if (kept := fit.shown[own]).any()
    }


@checks_keywords
def odds_ratios(fit: Fitted, level: float = 0.95) -> pd.DataFrame:
    """Each column's odds ratio of being at or above each cut, per unit of the column.

    A trend term also has a row "trend": exp(gamma), the factor by which its odds ratio changes per
    unit of score. With 32 levels or more, a proportional term has the single row "all".
    """
    if not fit.likelihood.has_odds_ratios:
        raise ModelError(
            "Coefficients are log odds ratios only under the logit link without scale terms. Use "
            "marginal_effects."
        )
    keys, estimates, errors = [], [np.empty(0)], [np.empty(0)]
    for part, outcome in enumerate(fit.layout.outcomes):
        for name, (positions, weights) in by_cut(fit, part).items():
            labels = cut_names(outcome.levels)
            if fit.likelihood.band and len(positions) == 1:
                labels, weights = ["all"], weights[:1]
            if fit.parameters[positions[-1]].role == "trend":
                labels, weights = (
                    [*labels, "trend"],
                    np.vstack([weights, np.eye(len(positions))[-1]]),
                )
            estimate, half = linear(fit, np.eye(len(positions)), positions)
            absent, unsure = ((weights[:, np.isnan(a)] != 0).any(1) for a in (estimate, half[:, 0]))
            estimate, half = np.nan_to_num(estimate), np.nan_to_num(half)
            estimates.append(np.where(absent, np.nan, weights @ estimate))
            variances = ((weights @ (half @ half.T)) * weights).sum(1)
            errors.append(np.where(unsure, np.nan, np.sqrt(variances)))
            keys += [(outcome.name, name, label) for label in labels]
    return ratio_table(
        np.concatenate(estimates),
        np.concatenate(errors),
        term_index(fit, keys, ("column", "cut")),
        level,
    )


def _log_odds(likelihood: Likelihood, params: Any, x: Any) -> Any:
    assert likelihood.association is not None
    return likelihood.association.at_every_cut(params, x)


@checks_keywords
def global_odds_ratios(fit: Fitted, data: Any = None, level: float = 0.95) -> pd.DataFrame:
    """The global odds ratio at each pair of cuts, for each row of `data` (by default the fit's)."""
    if fit.likelihood.association is None:
        raise ModelError("Global odds ratios belong to a model of two outcomes: see oj.GlobalOdds.")
    at = points(fit, data)
    estimate, se = (
        at.spread(a).ravel()
        for a in with_errors(fit, _log_odds, fit.likelihood.association.cuts, at.x)
    )
    cuts = [pd.Index(cut_names(o.levels), name=o.name) for o in fit.layout.outcomes]
    return ratio_table(estimate, se, at.crossed(pd.MultiIndex.from_product(cuts)), level)


@checks_keywords
def observed_odds(
    data: Any, *outcomes: str, by: Any = None, weights: Any = None, level: float = 0.95
) -> pd.DataFrame:
    """The odds and odds ratios that the data show without a model, with Wald intervals.

    For each of one or two outcomes, the odds of being at or above each cut; for two, also the
    global odds ratio at each pair of cuts. With `by`, these come for each group, along with each
    group's odds ratios against the first.
    """
    if len(outcomes) not in (1, 2):
        raise ModelError("Name one or two outcome columns.")
    frame, margins = Frame(data), [Cumulative(f"`{name}` ~ 1") for name in outcomes]
    groups = {} if by is None else read_groups(frame, by)
    design = build(
        margins[0] if len(margins) == 1 else GlobalOdds(margins[0], margins[1]),
        frame,
        read_weights(frame, weights),
        groups,
    )
    codes, names = next(
        ((design.kept(g.codes), g.levels) for g in groups.values()), (0 * design.y[0], ["all"])
    )
    table = np.zeros((len(names), *(count + 1 for count in design.layout.likelihood.levels)))
    np.add.at(table, (codes, *design.y), design.frequencies())
    cuts = [
        [name + cut for cut in cut_names(o.levels)]
        for name, o in zip(outcomes, design.layout.outcomes, strict=True)
    ]
    found = {}
    for g, group in enumerate(names):
        for axis, own in enumerate(cuts):
            margin = table.sum(2 - axis) if len(cuts) == 2 else table
            for i, cut in enumerate(own, 1):
                above, below = margin[:, i:-1].sum(1), margin[:, :i].sum(1)
                found[group, "odds", cut] = [above[g]], [below[g]]
                if g:
                    found[group, f"odds ratio against {names[0]}", cut] = (
                        [above[g], below[0]],
                        [below[g], above[0]],
                    )
        for i, j in np.ndindex(*map(len, cuts)) if len(cuts) == 2 else ():
            (a, b), (c, d) = np.add.reduceat(
                np.add.reduceat(table[g, :-1, :-1], [0, i + 1]), [0, j + 1], 1
            )
            found[group, "global odds ratio", f"{cuts[0][i]}, {cuts[1][j]}"] = [a, d], [b, c]
    with np.errstate(all="ignore"):
        estimate = np.array([np.log(up).sum() - np.log(down).sum() for up, down in found.values()])
        se = np.array([np.sqrt(np.reciprocal([*up, *down]).sum()) for up, down in found.values()])
        result = ratio_table(
            estimate, se, pd.MultiIndex.from_tuples(found, names=["group", "measure", "cut"]), level
        )
    return result if groups else result.droplevel(0)
