"""What a fit's rows say of its groups' random effects, and of the integration over them."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ordjax.backend.marginal.crossed import Crossed
from ordjax.backend.marginal.grouped import GroupedRows
from ordjax.backend.marginal.laplace import Laplace
from ordjax.backend.marginal.marginal_backend import with_pattern
from ordjax.backend.marginal.modes import find_mode, mode_slopes
from ordjax.backend.marginal.nested import Nested
from ordjax.backend.marginal.quadrature import Quadrature
from ordjax.core.effects import Effects
from ordjax.core.hermite import RULES
from ordjax.core.likelihood import Likelihood
from ordjax.core.rows import Rows
from ordjax.errors import ModelError


class Normals(NamedTuple):
    """The standard normal effects z of some rows' groups, given the data and the estimates."""

    mode: np.ndarray
    """(effects, rows)."""
    covariance: np.ndarray
    """(effects, effects, rows), from the curvature at the joint mode."""


class Posterior:
    """The likelihood, its parameters and the rows are in working coordinates."""

    def __init__(self, likelihood: Likelihood, params: np.ndarray, rows: Rows) -> None:
        self._params, self._given = params, rows
        self._rows, self._pattern = with_pattern(GroupedRows(likelihood, rows, None))
        self._at, self._place = self._rows.predictors(params), np.argsort(self._rows.order)

    def normals(self, x: np.ndarray) -> Normals:
        """Of rows whose groups the fit knows."""
        index, place = self._index(x), self._place
        covariance = self._mode.curvature.covariance(index)
        return Normals(
            (self._mode.z + self._mode.step)[index[place]], covariance[np.ix_(place, place)]
        )

    def slopes(self, x: np.ndarray) -> np.ndarray:
        """(effects, rows, parameters): how the modes move with the parameters."""
        return self._slopes[self._index(x)[self._place]]

    def row_scores(self) -> np.ndarray:
        """(rows, parameters): each independent unit's score, shared equally by its observations."""
        rows, pattern = self._rows, self._pattern
        if not rows.is_nested:
            raise ModelError(
                "This needs independent groups of rows, and crossed random effects leave none. "
                "Use the fit's own errors, or a parametric bootstrap."
            )
        quadrature, unit = Quadrature(rows, pattern), pattern.unit[pattern.group]
        sums = quadrature.sums(self._params, quadrature.sufficient(self._params) or RULES[:1])
        assert sums is not None
        scores = np.zeros((len(self._given.weights), len(self._params)))
        scores[rows.positions] = (sums.scores / np.bincount(unit, rows.weights)[:, None])[unit]
        return scores

    def laplace_error(self) -> tuple[float, np.ndarray]:
        """About how far the exact log-likelihood and its gradient are from Laplace's.

        Each factor in turn is integrated both ways, with the others held at their modes.
        """
        (x, y, weights), effects, params = self._given, self._rows.effects, self._params
        z, value, gradient = self._mode.z[self._index(x)[self._place]], 0.0, 0 * params
        for entry, effect in enumerate(effects.effect):
            row = effects.groups[effects.factors[effect]]
            param, column = effects.params[entry], effects.columns[entry]
            alone = Effects((param,), (column,), (0,), (0,), (0,), (0,), range(row, row + 1))
            held = effects.given(x, np.where(np.arange(len(z))[:, None] == effect, 1, z))
            rows = GroupedRows(
                replace(self._rows.likelihood, effects=alone), Rows(held, y, weights), None
            )
            quadrature = Quadrature(rows, Nested(rows))
            exact = quadrature.derivatives(params, quadrature.sufficient(params) or RULES[-1:])
            rough = Laplace(rows, Crossed(rows)).derivatives(params, (1,))
            value, gradient = value + exact[0] - rough[0], gradient + exact[1] - rough[1]
        return value, gradient

    @cached_property
    def _mode(self) -> Any:
        start = np.zeros(self._rows.size)
        with self._pattern.threads():
            mode = find_mode(self._rows, self._pattern, self._at, start, 1e-6)
        if mode is None:
            raise ModelError("The groups' effects have no mode, as the fit reached no maximum.")
        return mode

    @cached_property
    def _slopes(self) -> np.ndarray:
        return mode_slopes(self._rows, self._at, self._mode, self._rows.jacobian_at(self._mode.z))

    def _index(self, x: np.ndarray) -> np.ndarray:
        """Where the effects of some rows' groups lie in z."""
        rows, index = self._rows, []
        for effect, own in zip(rows.order, rows.index, strict=True):
            row = rows.effects.groups[rows.effects.factors[effect]]
            place = np.zeros(int(rows.x[row].max()) + 1, int)
            place[rows.x[row].astype(int)] = own
            index.append(place[x[row].astype(int)])
        return np.array(index)
