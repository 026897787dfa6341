"""The likelihood's derivatives at given points, without a search."""

import numpy as np

from ordjax.core import coordinates as standardise
from ordjax.core.coordinates import Coordinates
from ordjax.engine.ascent import evaluate_at, prepare
from ordjax.engine.batch import Batch
from ordjax.engine.kernel import Report
from ordjax.engine.levels import Census, take_census
from ordjax.engine.orders import make_orders
from ordjax.engine.task import Task


def derivatives_at(
    task: Task,
    batch: Batch,
    coordinates: Coordinates | None,
    points: np.ndarray,
    held: np.ndarray | None = None,
) -> tuple[Report, Census]:
    """One evaluation of each lane at its standard point."""
    likelihood, census = task.likelihood, take_census(task.likelihood, batch, held)
    orders = make_orders(likelihood, census, coordinates, points, np.ones(likelihood.columns), None)
    ascent = prepare(batch, coordinates, task.plan)
    return evaluate_at(ascent, np.arange(len(batch)), orders, points), census


def score_statistics(
    task: Task, batch: Batch, params: np.ndarray, held: np.ndarray | None = None
) -> np.ndarray:
    """U' H^- U at each lane's parameters, with the observed information H."""
    coordinates = standardise.robust(task.likelihood, batch.sample(128))
    points, _ = coordinates.inverse().restore(task.likelihood, params)
    (summit, found, _), census = derivatives_at(task, batch, coordinates, points, held)
    score = (found.gradient * census.free)[:, None]
    if task.likelihood.band:  # The intercepts' own scores are zero, since every model has them all.
        return ((score @ summit.root) ** 2).sum((1, 2))
    diagonal = abs(np.einsum("lii->li", found.information.corner))
    unit = (census.free / np.sqrt(np.where(diagonal > 0, diagonal, np.inf)))[:, None]
    scaled = np.nan_to_num(unit * found.information.corner * unit.mT)
    inverse = np.linalg.pinv(scaled, 1e-12, hermitian=True)
    return ((score * unit) @ inverse @ (score * unit).mT)[:, 0, 0]
