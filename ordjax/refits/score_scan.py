"""The score test of many candidate columns, from one pass over the fit's rows and no refit."""

from functools import cached_property
from itertools import product
from typing import Any

import jax
import numpy as np

from ordjax.backend.rowwise import RowJets, Scores, map_rows, scores_along
from ordjax.core.likelihood import every_cell
from ordjax.fitting.extension import Extension
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.sandwich import as_matrix
from ordjax.inference.chi_square import chi_square
from ordjax.inference.prediction import raw_probabilities
from ordjax.refits.saddlepoint import chi_square_tail

TESTED, CONSTANT, ALIASED, INDEFINITE = "converged", "constant", "aliased", "indefinite"


class ScoreTest:
    """A candidate g with d parameters has the score g'r and the information (g^2)'W - |g'B root|^2.

    Here r, W and B are each row's derivatives in those parameters for a candidate of ones: first,
    second, and crossed with the fit's own.
    """

    def __init__(self, fit: Fitted, wider: Extension) -> None:
        self.fit, self.wider = fit, wider
        x, self.y, self.weights = fit.rows()
        self.x = np.array([x[i] if i >= 0 else np.ones(fit.design.size) for i in wider.sources])
        self.new = wider.added
        self.shared = wider.likelihood, wider.placed(fit.standard.params)
        directions = (np.arange(wider.likelihood.size) == self.new[:, None]).astype(float)
        first, second = scores_along(*self.shared, directions, self.x, self.y)
        new = self.new - wider.likelihood.band
        self.residuals = first.dense[new]
        self.curvature = -(second.dense[:, new] * self.weights).reshape(-1, fit.design.size)
        self.crossed = []
        for own in map(Scores, *second):
            matrix = self.weights[:, None] * as_matrix(wider.likelihood, own, self.y)
            self.crossed.append((matrix.tocsr() if fit.likelihood.band else matrix)[:, wider.old])
        linear = [self.residuals * self.weights, self.weights[None]]
        self.linear = np.vstack(linear + [(own @ fit.covariance.root).T for own in self.crossed])

    def __call__(self, candidates: np.ndarray, device: Any = None) -> dict[str, np.ndarray]:
        """The table's columns for candidates (rows, count)."""
        count, df = candidates.shape[1], len(self.new)
        score, variance, raw, means, _ = self._moments(candidates, device)
        missing, flag = np.zeros(count, int), np.full(count, TESTED, object)
        # Missing values and large means are rare, and are only dealt with where they show.
        again = np.flatnonzero(~(variance[:, 0, 0] > 1e-3 * raw[:, 0, 0]))
        centred, missing[again] = self._centred(candidates[:, again])
        if len(again):
            score[again], variance[again], raw[again], means[again], _ = self._moments(centred)
            explained = abs(variance[again, 0, 0]) <= 1e-5 * abs(raw[again, 0, 0])
            flag[again] = np.select([~centred.any(0), explained], [CONSTANT, ALIASED], TESTED)
        tested = (flag == TESTED) & np.isfinite(variance).all((1, 2))
        variance[~tested] = np.eye(df)
        spreads = np.linalg.eigvalsh(variance)
        definite = spreads[:, 0] > 1e-12 * spreads[:, -1]
        variance[~definite] = np.eye(df)
        statistic = (score * np.linalg.solve(variance, score[..., None])[..., 0]).sum(1)
        statistic[~(tested & definite)] = np.nan
        p, corrected = chi_square(statistic, df)["p"], np.zeros(count, bool)

        suspects = np.flatnonzero(tested & ~(p > 0.05))
        columns = candidates[:, suspects] - means[suspects]
        columns[:, np.isin(suspects, again)] = centred[:, np.isin(again, suspects)]
        chosen = self._far_from_normal(columns, np.nan_to_num(statistic[suspects], nan=np.inf))
        for i, column in zip(suspects[chosen], columns.T[chosen], strict=True):
            p[i], corrected[i] = self._saddlepoint(column, score[i]), True
        flag[tested & ~definite] = INDEFINITE
        return {
            "statistic": statistic,
            "df": np.full(count, df),
            "p": p,
            "saddlepoint": corrected,
            "missing": missing,
            "status": flag,
        }

    def newton_step(self, candidates: np.ndarray) -> np.ndarray:
        """Newton's first step from the fit with each candidate, if that step is short."""
        fit, (score, variance, _, _, half) = self.fit, self._moments(candidates)
        variance = np.where(np.isfinite(variance), variance, 0)
        new = (np.linalg.pinv(variance, hermitian=True) @ np.nan_to_num(score)[..., None]).mT
        new *= (abs(new) < 2).all(2, keepdims=True)
        old = fit.standard.params + np.nan_to_num(new @ half)[:, 0] @ fit.covariance.root.T
        params = self.wider.placed(fit.standard.coordinates.restore(fit.likelihood, old)[0])
        params[:, self.new] = new[:, 0]
        return params

    def _centred(self, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The candidates less their means, with zero where missing, and how many are missing."""
        gaps = np.isnan(values := np.array(candidates, float))
        values -= np.nan_to_num(np.fmin.reduce(values, 0))  # This makes a constant exactly zero.
        values[gaps] = 0
        known = self.weights @ ~gaps
        values -= self.weights @ values / np.where(known > 0, known, 1)
        return np.where(gaps, 0, values), gaps.sum(0)

    def _sums(self, candidates: np.ndarray, device: Any) -> list[np.ndarray]:
        """The products of `linear` with the candidates, and of `curvature` with their squares."""
        if device is not None:
            with jax.enable_x64(True):
                arrays = jax.device_put((self.linear, self.curvature, candidates), device)
                return list(map(np.array, _compiled_products(*arrays)))
        # Tiles that stay in the cache serve both products.
        rows, count = candidates.shape
        height, width = max(8, 100_000 // count), count
        if candidates.flags.f_contiguous:
            height, width = rows, max(8, 100_000 // rows)
        sums = [np.zeros((len(matrix), count)) for matrix in (self.linear, self.curvature)]
        for i, j in product(range(0, rows, height), range(0, count, width)):
            down, across = slice(i, i + height), slice(j, j + width)
            own = _products(self.linear[:, down], self.curvature[:, down], candidates[down, across])
            for total, part in zip(sums, own, strict=True):
                total[:, across] += part
        return sums

    def _moments(self, candidates: np.ndarray, device: Any = None) -> tuple[np.ndarray, ...]:
        """Each candidate's score, its variance, that were the fit known, its mean, and g'B root."""
        df, count = len(self.new), candidates.shape[1]
        linear, square = self._sums(candidates, device)
        half = linear[df + 1 :].reshape(df, -1, count).transpose(2, 0, 1)
        raw = square.T.reshape(count, df, df)
        variance = raw - half @ half.mT
        if band := self.fit.likelihood.band:
            heads = np.array([own[:, :band].T @ candidates for own in self.crossed])
            solved = [self.fit.covariance.solve_band(head) for head in heads]
            variance -= np.einsum("akc,bkc->cab", heads, solved)
        return linear[:df].T.copy(), variance, raw.copy(), linear[df] / self.fit.nobs, half

    @cached_property
    def _law(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Under the fit: the chances (rows, cells), and the new and the whitened old scores."""
        fit, size = self.fit, self.fit.design.size
        if fit.likelihood.band:
            # With many levels, all rows' residuals have nearly one law, which their quantiles give.
            order, ranks = np.argsort(self.residuals[0]), (np.arange(32) + 0.5) / 32 * fit.nobs
            atoms = self.residuals[:, order[np.searchsorted(self.weights[order].cumsum(), ranks)]]
            atoms = (atoms - atoms.mean(1, keepdims=True))[:, None]
            return np.full((size, 32), 1 / 32), np.broadcast_to(atoms, (len(atoms), size, 32)), None
        chances = np.maximum(raw_probabilities(fit, fit.rows().x).T, 0)
        scores = [self._scores_at(cell) for cell in every_cell(fit.likelihood.levels).T]
        scores_by_cell = np.nan_to_num(np.stack(scores, -1))
        old = scores_by_cell[self.wider.old[fit.shown]]
        lower = np.linalg.cholesky(_inner(old * (chances * self.weights[:, None]), old))
        return chances, scores_by_cell[self.new], np.tensordot(np.linalg.inv(lower), old, 1)

    def _scores_at(self, cell: np.ndarray) -> np.ndarray:
        """The rows' gradients were they all in one cell. A missing outcome stays missing."""
        likelihood, params = self.shared
        y = np.where(self.y == np.array(likelihood.levels)[:, None], self.y, cell[:, None])

        def block(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            return RowJets(likelihood, params, x, likelihood.places(y)).scores().dense

        return map_rows(block, self.x, y, per_row=4 * likelihood.size)

    def _far_from_normal(self, centred: np.ndarray, statistic: np.ndarray) -> np.ndarray:
        """By Edgeworth's series, would skewness and kurtosis move the p-value by over 2%?"""
        total, squares = self.fit.nobs, centred * centred
        spread = self.weights @ squares / total
        third = self.weights @ (squares * centred) / total / spread**1.5
        fourth = self.weights @ (squares * squares) / total / spread**2
        r = self.residuals / np.sqrt(self.residuals**2 @ self.weights / total)[:, None]
        skew = abs(r**2 * r @ self.weights).max() / total
        kurtosis = abs((r**2) ** 2 @ self.weights / total - 3).max()
        statistic = np.minimum(statistic, 30)
        error = (
            fourth * (kurtosis + 1) * statistic**2 / 24 + (third * skew) ** 2 * statistic**3 / 72
        )
        return error / total > 0.02

    def _saddlepoint(self, column: np.ndarray, score: np.ndarray) -> float:
        """Rows at the candidate's usual value, if most are, add little each and count as normal."""
        chances, new, old = self._law
        efficient, mass = column[:, None] * new, chances * self.weights[:, None]
        if old is not None:
            efficient = efficient - np.tensordot(_inner(efficient * mass, old), old, 1)
        exact = column != np.partition(column, len(column) // 2)[len(column) // 2]
        exact |= self.weights @ ~exact < self.fit.nobs / 2
        rest = _inner(efficient * (mass * ~exact[:, None]), efficient)
        weights = self.weights[exact]
        return chi_square_tail(efficient[:, exact], chances[exact], weights, rest, score)


def _inner(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Of scores (parameters, rows, cells), over the rows and cells."""
    return np.tensordot(one, other, ((1, 2), (1, 2)))


def _products(linear: Any, curvature: Any, candidates: Any) -> tuple[Any, Any]:
    candidates = candidates.astype(np.float64, copy=False)
    return linear @ candidates, curvature @ (candidates * candidates)


_compiled_products = jax.jit(_products)
