"""How fast the coded columns change with one variable, through whatever the formula does to it.

formulaic's transforms have no derivatives, so the variable is nudged. The nudges lie to one side
of a row's value and leave that value out, so a jump or a kink at it does not enter.
"""

from collections.abc import Mapping

import numpy as np

from ordjax.design.design import Design, stacked
from ordjax.design.formulas import label
from ordjax.design.frames import Column, Numbers

_NUDGE, _ACCURACY = 1e-5, 1e-3
"""The second bounds the relative error of a first difference. The result's is about its square."""


def column_slopes(design: Design, covariates: Mapping[str, Column], variable: str) -> np.ndarray:
    """d x / d variable (columns, rows) at some covariates, for an increase; NaN if it is infinite.

    A nudge is a share of the variable's spread. Where that does not do, it is a share of the row's
    own value, as a logarithm needs; then both are tried downwards. All stay within the variable's
    range, where splines are defined.
    """
    column, observed = covariates[variable], design.covariates[variable][0]
    assert isinstance(column, Numbers)
    values, spread = column.values, observed.std() or 1.0
    low, high = min(observed.min(), values.min()), max(observed.max(), values.max())
    sizes = np.array([[float(x.std())] for x in design.x])
    reading = {label(term) for term in design.layout.terms_reading(variable)} | {""}
    unread = np.array([source.term not in reading for source in design.layout.sources])[:, None]
    slopes, rows = np.full((len(design.x), len(values)), np.nan), np.arange(len(values))
    for sign, relative in ((1, False), (1, True), (-1, False), (-1, True)):
        size = np.maximum(
            _NUDGE * (abs(values[rows]) if relative else spread), 4 * abs(np.spacing(values[rows]))
        )
        nudge = np.ldexp(sign / 2, np.frexp(size)[1])  # A power of two is added without rounding.
        points = values[rows] + np.outer([1, 2, 3], nudge)
        some = {name: each.take(rows) for name, each in covariates.items()}
        moved = (some | {variable: column._replace(values=p.clip(low, high))} for p in points)
        near, middle, far = (stacked(design.code(each, len(rows)), len(rows)) for each in moved)
        with np.errstate(all="ignore"):
            bend = near - 2 * middle + far
            slope = (middle - near - 1.5 * bend) / nudge
            error = (abs(bend) + np.finfo(float).eps * (abs(near) + sizes)) / abs(nudge)
        unmoved = (near == far) & (unread | (not relative))
        good = (unmoved | (error <= _ACCURACY * (abs(slope) + sizes / spread))).all(0)
        good &= (low <= points[2]) & (points[2] <= high) & ((values[rows] != 0) | (not relative))
        slopes[:, rows[good]] = slope[:, good]
        if not len(rows := rows[~good]):
            break
    return slopes
