"""A scenario's truth in the coding of an analysis model, by least squares on the same rows."""

from typing import Any

import numpy as np

from ordjax.core.predictors import Predictor
from ordjax.design.design import Design, stacked
from ordjax.design.layout import Layout
from ordjax.design.variables import equations_of
from ordjax.fitting.estimability import triangular
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import Batch, aliased_parameters
from ordjax.inference.nesting import cuts_to_compare, design_of

_ROUNDING = 1e-9


class Recoding:
    """`design` is the analysis model's, on rows that have the scenario's covariates."""

    def __init__(self, truth: Fitted, design: Design) -> None:
        self._truth, self._layout = truth, design.layout
        true_x = list(map(design.kept, truth.layout.code_frame(design.frame)))
        upper = triangular(stacked([np.ones(design.size), *true_x, *design.x], design.size))
        self._ones, self._true_x, self._x = np.split(upper, [1, 1 + len(true_x)], axis=1)
        batch = Batch.single(design.x, np.zeros_like(design.y), None)
        self.kept = ~aliased_parameters(design.layout, batch)
        """The parameters that a fit to these rows would keep."""

    def exact(self, part: str) -> tuple[dict[int, float], float] | None:
        """If the part can equal the truth's: its values by position, and the latent scale's factor.

        A scale has no intercept, so another origin of its columns stretches the location.
        """
        (location, scale), (true_location, true_scale) = (
            _predictors(each, part) for each in (self._layout, self._truth.layout)
        )
        if (of_scale := self._solved(true_scale, scale, 1, self._ones)) is None:
            return None
        stretch = float(np.exp(-of_scale.pop(-1)))
        of_location = self._solved(true_location, location, stretch, None)
        return None if of_location is None else (of_location | of_scale, stretch)

    def is_recoded(self, part: str) -> bool:
        """Do the part's columns hold one of the truth's under another name or in other units?"""
        pairs = zip(
            _predictors(self._truth.layout, part), _predictors(self._layout, part), strict=True
        )
        for true, own in pairs:
            columns = _columns(self._layout, own, self._x)
            basis = np.column_stack([self._ones, *columns.values()])
            for name, column in _columns(self._truth.layout, true, self._true_x).items():
                # Its first entry is its mean, which only moves the intercepts.
                alike = name in columns and np.allclose(columns[name][1:], column[1:])
                if not alike and _coefficients(basis, column) is not None:
                    return True
        return False

    def _solved(
        self, true: Predictor | None, own: Predictor | None, stretch: float, constant: Any
    ) -> dict[int, float] | None:
        """Any `constant` is one more column, whose position is -1."""
        truth = self._truth
        cuts = cuts_to_compare(own, true, self._layout.many_levels and constant is None)
        given, read, offset = design_of(true, self._true_x, self._ones, cuts, truth.kept)
        basis, positions, base = design_of(own, self._x, self._ones, cuts, self.kept)
        if constant is not None:
            basis, positions = (
                np.hstack([basis, constant.repeat(len(cuts), 0)]),
                np.append(positions, -1),
            )
        values = _coefficients(basis, (given @ truth.point[read] + offset) * stretch - base)
        if values is None or np.linalg.matrix_rank(_normalised(basis)[0], 1e-10) < len(values):
            return None
        return dict(zip(positions.tolist(), values, strict=True))


def _predictors(layout: Layout, part: str) -> tuple[Predictor | None, Predictor | None]:
    """A part's location and scale."""
    own = {each.is_scale: each.predictor for each in equations_of(layout) if each.part == part}
    return own.get(False), own.get(True)


def _columns(layout: Layout, predictor: Predictor | None, x: np.ndarray) -> dict[str, np.ndarray]:
    terms = [term for term in predictor.terms if term.role != "effect"] if predictor else []
    return {layout.sources[row].name: x[:, row] for term in terms for row in term.columns or ()}


def _normalised(basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.linalg.norm(basis, axis=0).clip(1e-300)
    return basis / lengths, lengths


def _coefficients(basis: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """None unless they fit exactly."""
    (basis, lengths), rounding = _normalised(basis), _ROUNDING * np.linalg.norm(target)
    solved = np.linalg.lstsq(basis, target, rcond=1e-10)[0]
    if np.linalg.norm(basis @ solved - target) > rounding:
        return None
    return solved * (abs(solved) > rounding) / lengths
