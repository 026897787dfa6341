"""The probabilities of rows under estimates that were made without them."""

import numpy as np

from ordjax.backend import elementwise
from ordjax.backend.rowwise import RowJets, map_rows
from ordjax.core.likelihood import every_cell, level_map
from ordjax.design.design import stacked
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import Solution


def nearest_present(present: np.ndarray) -> np.ndarray:
    """The level that each is scored with: the nearest lower one that is present, or the lowest.

    So the levels that are present divide the whole range among them.
    """
    return np.flatnonzero(present)[(present.cumsum() - 1).clip(0)]


def _by_outcome(fit: Fitted, refit: Solution) -> list[np.ndarray]:
    return np.split(refit.present, np.cumsum(fit.likelihood.levels)[:-1])


def probabilities_under_refit(fit: Fitted, refit: Solution, rows: np.ndarray) -> np.ndarray:
    """(rows, cells) for some of the fit's rows, under one `detailed` refit; NaN where invalid."""
    likelihood, maps = fit.likelihood, tuple(map(level_map, _by_outcome(fit, refit)))
    places = likelihood.places(every_cell(likelihood.levels)[..., None], maps)
    absent = np.any([place.is_certain for place in places], axis=0)
    cuts = list(zip(likelihood.predictors, likelihood.cuts(places), strict=True))

    def block(x: np.ndarray, _: np.ndarray) -> np.ndarray:
        tables = ((each.at_every_cut(refit.point, x), own, each.varies) for each, own in cuts)
        slots = [table[cut[:, 0] * varies] for table, own, varies in tables for cut in own]
        return np.where(absent, 0, elementwise.probability(likelihood.row_model, slots, places))

    table = map_rows(block, [x[rows] for x in fit.design.x], rows, per_row=4 * likelihood.cells)
    return np.where((table < -1e-10).any(0), np.nan, table.clip(0)).T


def under_refit(fit: Fitted, refit: Solution, rows: np.ndarray) -> np.ndarray:
    """The log-probability of those rows' own outcomes. It is -inf where that is invalid."""
    likelihood, codes, maps = fit.likelihood, [], []
    for y, present in zip(fit.design.y[:, rows], _by_outcome(fit, refit), strict=True):
        codes.append(np.append(nearest_present(present), len(present))[y])
        maps.append(level_map(present))
    x = stacked([column[rows] for column in fit.design.x], len(rows))
    places = likelihood.places(np.array(codes), tuple(maps))
    values = RowJets(likelihood, refit.point, x, places).jets.value
    return np.where(np.isnan(values), -np.inf, values)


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
        system = np.eye(len(rows.slots)) + (rows.jets.second * shares).T @ spread
        pull = -np.linalg.solve(system, (rows.jets.first * shares).T[..., None])
        slots = rows.slots + (spread @ pull)[..., 0].T
        moved = elementwise.log_probability(likelihood.row_model, slots, places)
        return factor @ (loadings.mT @ pull)[..., 0].T, moved.value

    steps, values = map_rows(block, fit.working_x(), fit.design.y, shares, per_row=8 * len(factor))
    estimates = coordinates.restore(likelihood, params + steps.T)[0]
    return estimates, np.where(np.isnan(values), -np.inf, values)
