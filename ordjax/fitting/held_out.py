"""The probabilities of rows under estimates that were made without them."""

from dataclasses import replace

import numpy as np

from ordjax.backend import elementwise
from ordjax.backend.rowwise import RowJets, map_rows
from ordjax.core.likelihood import every_cell, level_map
from ordjax.core.rows import Rows
from ordjax.design.design import stacked
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import Solution
from ordjax.fitting.mixing import mixing_of
from ordjax.fitting.response import NEGATIVE
from ordjax.fitting.working import Working
lazy from ordjax.fitting.many_groups import marginal_loglik


def nearest_present(present: np.ndarray) -> np.ndarray:
    """The level that each is scored with: the nearest lower one that is present, or the lowest.

    So the levels that are present divide the whole range among them.
    """
    return np.flatnonzero(present)[(present.cumsum() - 1).clip(0)]


def probabilities_under_refit(fit: Fitted, refit: Solution, rows: np.ndarray) -> np.ndarray:
    """(rows, cells) for some of the fit's rows, under one `detailed` refit; NaN where invalid.

    They are averaged over any random effects.
    """
    likelihood = fit.likelihood
    maps = tuple(map(level_map, likelihood.by_outcome(refit.present)))
    places = likelihood.places(every_cell(likelihood.levels)[..., None], maps)
    absent = np.any([place.is_certain for place in places], axis=0)
    cuts = list(zip(likelihood.predictors, likelihood.cuts(places), strict=True))

    working, x = _at_refit(fit, refit, rows)
    mixing = mixing_of(replace(fit, working=working), x, "average")

    def given(x: np.ndarray) -> list[np.ndarray]:
        tables = ((each.at_every_cut(working.params, x), own, each.varies) for each, own in cuts)
        slots = [table[cut[:, 0] * varies] for table, own, varies in tables for cut in own]
        return [np.where(absent, 0, elementwise.probability(likelihood.row_model, slots, places)).T]

    per_row = 4 * likelihood.cells * mixing.nodes
    table = map_rows(lambda x: mixing.mean(given, x)[0].T, x, per_row=per_row)
    return np.where((table < NEGATIVE).any(0), np.nan, table.clip(0)).T


def loglik_under_refit(
    fit: Fitted, refit: Solution, rows: np.ndarray, weights: np.ndarray
) -> float:
    """Of those rows' own outcomes, or -inf if that is invalid. Any groups must be whole."""
    likelihood, codes, maps = fit.likelihood, [], []
    for y, present in zip(fit.design.y[:, rows], likelihood.by_outcome(refit.present), strict=True):
        codes.append(np.append(nearest_present(present), len(present))[y])
        maps.append(level_map(present))
    (working, x), y = _at_refit(fit, refit, rows), np.array(codes)
    if likelihood.effects:
        value = marginal_loglik(likelihood, working.params, Rows(x, y, weights), tuple(maps))
    else:
        places = likelihood.places(y, tuple(maps))
        value = weights @ RowJets(likelihood, working.params, x, places).jet.value
    return -np.inf if np.isnan(value) else value


def _at_refit(fit: Fitted, refit: Solution, rows: np.ndarray) -> tuple[Working, np.ndarray]:
    """A refit's parameters and some rows' x, in the fit's working coordinates."""
    working = Working.at(fit.likelihood, fit.working.coordinates, refit.point)
    x = stacked([column[rows] for column in fit.design.x], len(rows))
    return working, working.coordinates.apply(x)


def after_one_step(fit: Fitted, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The estimates (rows, parameters) one Newton step after each row loses a share of its
    weight, and that row's log-probability under them.

    Woodbury's identity keeps the step within the row's slots.
    """
    (likelihood, coordinates, params), factor = fit.working, fit.bread.factor

    def block(x: np.ndarray, y: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = likelihood.places(y)
        rows = RowJets(likelihood, params, x, places)
        loadings = rows.moves(factor.T).T
        spread = loadings @ loadings.mT
        system = np.eye(len(rows.slots)) + (rows.jet.second * shares).T @ spread
        pull = -np.linalg.solve(system, (rows.jet.first * shares).T[..., None])
        slots = rows.slots + (spread @ pull)[..., 0].T
        moved = elementwise.log_probability(likelihood.row_model, slots, places)
        return factor @ (loadings.mT @ pull)[..., 0].T, moved.value

    steps, values = map_rows(block, fit.working_x(), fit.design.y, shares, per_row=8 * len(factor))
    estimates = coordinates.restore(likelihood, params + steps.T)[0]
    return estimates, np.where(np.isnan(values), -np.inf, values)
