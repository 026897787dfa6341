"""The log-probability of rows under estimates that were made without them."""

import numpy as np

from ordjax.backend import elementwise
from ordjax.backend.rowwise import RowJets, map_rows
from ordjax.core.likelihood import level_map
from ordjax.design.design import stacked
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import Solution


def under_refit(fit: Fitted, refit: Solution, rows: np.ndarray) -> np.ndarray:
    """For some of the fit's rows, under one `detailed` refit. It is -inf where that is invalid.

    A level that the refit's rows lack is scored with the nearest lower level that they have, or
    else with their lowest. So the levels that they have divide the whole range among them.
    """
    likelihood, codes, maps = fit.likelihood, [], []
    by_outcome = np.split(refit.present, np.cumsum(likelihood.levels)[:-1])
    for y, present in zip(fit.design.y[:, rows], by_outcome, strict=True):
        nearest = np.flatnonzero(present)[(present.cumsum() - 1).clip(0)]
        codes.append(np.append(nearest, len(present))[y])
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
