"""Estimates for a rare candidate from its carriers: the few rows that lack its usual value."""

from typing import Any, NamedTuple

import numpy as np

from ordjax.backend import elementwise
from ordjax.backend.rowwise import RowJets
from ordjax.core.likelihood import every_cell
from ordjax.design.design import stacked
from ordjax.fitting.extension import Extension
from ordjax.fitting.fitted import Fitted

RARE = 0.1
"""The largest share of carriers. The estimates below err by about its square."""


class Carriers(NamedTuple):
    """Of several candidates, one after another."""

    owner: np.ndarray
    """The number of each one's candidate."""
    rows: np.ndarray
    values: np.ndarray
    """Less the usual value."""
    candidates: int

    @classmethod
    def of(cls, candidates: np.ndarray, usual: np.ndarray) -> Carriers:
        """From candidates (count, rows). A missing value is no carrier."""
        differ = candidates != usual[:, None]
        owner, rows = np.divmod(np.flatnonzero(differ), candidates.shape[1])
        values = candidates[owner, rows].astype(float) - usual[owner]
        known = np.isfinite(values)
        return cls(owner[known], rows[known], values[known], len(candidates))

    def take(self, chosen: np.ndarray) -> Carriers:
        """Those of the candidates where `chosen` is true."""
        kept, numbers = chosen[self.owner], chosen.cumsum() - 1
        return Carriers(numbers[self.owner[kept]], self.rows[kept], self.values[kept], chosen.sum())

    def dense(self, rows: int) -> np.ndarray:
        """The candidates (rows, count) less their usual values, with zero where missing."""
        values = np.zeros((self.candidates, rows))
        values[self.owner, self.rows] = self.values
        return values.T

    def sums(self, terms: np.ndarray) -> np.ndarray:
        """From (..., carriers) to each candidate's (count, ...)."""
        flat = terms.reshape(int(np.prod(terms.shape[:-1])), len(self.owner))
        totals = np.array([np.bincount(self.owner, each, self.candidates) for each in flat], float)
        return totals.T.reshape(self.candidates, *terms.shape[:-1])


def usual_values(candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median of a few rows of candidates (rows, count), and whether most of those have it."""
    sample = candidates[np.arange(63) * len(candidates) // 63]
    ordered = np.sort(sample.astype(float), axis=0)
    known = np.isfinite(ordered).sum(0)
    median = np.nan_to_num(ordered[known // 2, np.arange(len(known))])
    return median.astype(candidates.dtype), 1.5 * (sample == median).sum(0) >= known


class CarrierFits(NamedTuple):
    """A fit's model with each candidate, whose d parameters act on its carriers alone."""

    fit: Fitted
    wider: Extension
    modifiers: list[np.ndarray]
    """As for `AddedColumns`."""
    part: int

    def separated(self, carriers: Carriers) -> np.ndarray:
        """Does the likelihood rise for ever with the slope?

        It does if the carriers all lie in their outcome's highest level or all in its lowest, given
        values on one side of the usual one.
        """
        if self.part >= len(self.fit.likelihood.levels):
            return np.zeros(carriers.candidates, bool)
        levels = self.fit.likelihood.levels[self.part]
        y = self.fit.design.y[self.part, carriers.rows]
        pull = np.sign(carriers.values) * ((y == levels - 1).astype(int) - (y == 0))
        count = carriers.sums(y < levels)
        return (abs(carriers.sums(pull)) == count) & (count > 0)

    def estimates(self, carriers: Carriers, variance: np.ndarray) -> tuple[np.ndarray, ...]:
        """`solve` by maximum likelihood, or by Firth's estimator where that fails; and where."""
        estimates, covariance = np.full(variance.shape[:2], np.nan), variance * np.nan
        for firth in (False, True):
            chosen = np.isnan(estimates[:, 0]) if firth else ~self.separated(carriers)
            if chosen.any():
                found = self.solve(carriers.take(chosen), variance[chosen], firth)
                estimates[chosen], covariance[chosen] = found
        return estimates, covariance, chosen & np.isfinite(estimates[:, 0])

    def solve(
        self, carriers: Carriers, variance: np.ndarray, firth: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The estimates (count, d) and their covariance, or NaN where the search fails.

        The fit's own parameters hardly move. They are held for the search, and then allowed for by
        one Newton step: with the score U and information I at zero, and the `variance` V of U
        given those parameters, the estimate gains (V^-1 - I^-1) U and its covariance V^-1 - I^-1.
        """
        size = len(self.wider.added)
        estimates = np.zeros((carriers.candidates, size))
        covariance = np.full((carriers.candidates, size, size), np.nan)
        terms, active = _Terms.of(self, carriers, firth), np.arange(carriers.candidates)
        score, information, _ = terms.newton(estimates, False)
        allowance = np.nan_to_num(inverses(variance) - inverses(information))
        for _ in range(25):
            gradient, information, more = terms.newton(estimates[active], firth)
            step = (inverses(information + more) @ gradient[..., None])[..., 0]
            longest = np.zeros(len(active))
            np.fmax.at(longest, terms.carriers.owner, abs(terms.shifts(step)).max((0, 1)))
            estimates[active] += step / np.maximum(longest / 2, 1)[:, None]
            if (done := longest < 3e-3).any():
                covariance[active[done]] = inverses(information[done])
                terms, active = terms.take(~done), active[~done]
            if done.all():
                break
        estimates += (allowance @ score[..., None])[..., 0]
        covariance += allowance
        found = (np.einsum("caa->ca", covariance) > 0).all(1) & np.isfinite(estimates).all(1)
        estimates[~found], covariance[~found] = np.nan, np.nan
        return estimates, covariance


class _Terms(NamedTuple):
    """The carriers' slots at their own cells, and for Firth's estimator then at every cell."""

    fit: Fitted
    carriers: Carriers
    y: np.ndarray
    """(outcomes, cells, carriers)."""
    slots: np.ndarray
    """(slots, cells, carriers)."""
    moves: np.ndarray
    """Their derivatives (d, slots, cells, carriers) in the new parameters."""

    @classmethod
    def of(cls, fits: CarrierFits, carriers: Carriers, every: bool) -> _Terms:
        (fit, wider, modifiers, _), rows = fits, carriers.rows
        likelihood, y = wider.likelihood, fit.design.y[:, None, rows]
        if every:
            cells = every_cell(likelihood.levels)[..., None]
            y = np.hstack([y, np.where(fit.design.missing[:, None, rows], y, cells)])
        new = [carriers.values, *(carriers.values * column[rows] for column in modifiers)]
        x = stacked(wider.x([column[rows] for column in fit.design.x], new), len(rows))
        places = likelihood.places(y.reshape(len(y), -1))
        at = RowJets(likelihood, wider.placed(fit.point), np.tile(x, y.shape[1]), places)
        moves = at.moves((np.arange(likelihood.size) == wider.added[:, None]).astype(float))
        slots, moves = (a.reshape(*a.shape[:-1], *y.shape[1:]) for a in (at.slots, moves))
        return cls(fit, carriers, y, slots, moves)

    def take(self, chosen: np.ndarray) -> _Terms:
        kept = chosen[self.carriers.owner]
        arrays = (array[..., kept] for array in (self.y, self.slots, self.moves))
        return _Terms(self.fit, self.carriers.take(chosen), *arrays)

    def shifts(self, estimates: np.ndarray) -> np.ndarray:
        return np.einsum("dscm,md->scm", self.moves, estimates[self.carriers.owner])

    def newton(self, estimates: np.ndarray, firth: bool) -> tuple[np.ndarray, np.ndarray, Any]:
        """The score (count, d), the observed information, and what Firth's adjustment adds to that.

        It adds the counts of `core.firth` to each cell, which weigh about as much as one carrier.
        """
        value, first, second = self._derivatives(estimates)
        score, information = self._sums(first[:, 0]), -self._sums(second[:, :, 0])
        if not firth:
            return score, information, 0
        shares = np.exp(value[1:])
        shares /= shares.sum(0)  # A missing outcome repeats the other's levels.
        squares = first[:, None, 1:] * first[None, :, 1:]
        expected = self._sums((squares * shares).sum(2))
        inverse = inverses(expected)[self.carriers.owner]
        counts = shares * np.einsum("mab,abcm->cm", inverse, second[:, :, 1:] + squares) / 2
        score += self._sums((first[:, 1:] * counts).sum(1))
        weight = self._sums(np.ones(len(inverse)))
        # Carriers that all have one level say nothing of a trend at the other cuts.
        information = np.where(np.isnan(inverses(information)), expected, information)
        return score, information, expected * len(first) / weight[:, None, None]

    def _derivatives(self, estimates: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        likelihood, moves = self.fit.likelihood, self.moves
        slots, places = self.slots + self.shifts(estimates), likelihood.places(self.y)
        jet = elementwise.log_probability(likelihood.row_model, slots, places)
        half = np.einsum("stcm,btcm->bscm", jet.second, moves)
        first = np.einsum("ascm,scm->acm", moves, jet.first)
        return jet.value, first, np.einsum("ascm,bscm->abcm", moves, half)

    def _sums(self, terms: np.ndarray) -> np.ndarray:
        weights = self.fit.design.weights
        return self.carriers.sums(terms if weights is None else terms * weights[self.carriers.rows])


def inverses(matrices: np.ndarray) -> np.ndarray:
    """Of matrices (count, d, d), with NaN for a singular one."""
    if matrices.shape[1] == 1:
        return 1 / matrices
    finite = np.nan_to_num(matrices)
    regular = np.linalg.det(finite) > 1e-12 * abs(np.einsum("caa->ca", finite).prod(1))
    inverse = np.linalg.inv(np.where(regular[:, None, None], matrices, np.eye(matrices.shape[1])))
    return np.where(regular[:, None, None], inverse, np.nan)
