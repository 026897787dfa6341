"""A fit as the arrays of `ordjax.core`."""

from typing import Any, NamedTuple

import numpy as np

from ordjax.core.families import Family
from ordjax.design.design import stacked
from ordjax.design.frames import Frame
from ordjax.fitting.fitted import Fitted


class Arrays(NamedTuple):
    family: Family
    params: np.ndarray
    """In the family's order, with zero for any that the fit dropped."""
    x: np.ndarray
    y: np.ndarray | None
    weights: np.ndarray | None
    columns: list[str]


def arrays(fit: Fitted, data: Any = None) -> Arrays:
    """The fit's family, estimates and rows, such that `core.loglik(*fit.arrays()[:5])` is its own.

    With `data`, x holds those rows, with NaN where one is incomplete, and y and the weights are
    None.
    """
    fit.require_no_effects("A family's arrays", "core.marginal_loglik takes them separately.")
    family, width, _, reads, *_ = fit.layout.structure
    names = {read: source.name for read, source in zip(reads, fit.layout.sources, strict=True)}
    y = weights = None
    if data is None:
        design = fit.design
        count, columns, complete = design.size, design.x, np.arange(design.size)
        codes = np.where(design.missing, -1, design.y)
        y, weights = codes[0] if len(codes) == 1 else codes.T, design.frequencies().copy()
    else:
        covariates, complete = fit.layout.read(frame := Frame(data))
        count, columns = len(frame), fit.code(covariates, len(complete))
    x = np.full((count, width), np.nan)
    x[np.ix_(complete, np.array(reads, int))] = stacked(columns, len(complete)).T
    return Arrays(family, fit.point.copy(), x, y, weights, [names[i] for i in range(width)])
