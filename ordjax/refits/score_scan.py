"""The score test of many candidate columns, from one pass over the fit's rows and no refit."""

from functools import cached_property
from typing import Any

import jax
import numpy as np
import scipy

from ordjax.core.likelihood import every_cell
from ordjax.engine.rowwise import RowJets, Scores, map_rows, scores_along
from ordjax.fitting.extension import Extension
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.scores import as_matrix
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
        crossed = [
            self.weights[:, None] * as_matrix(wider.likelihood, Scores(*own), self.y)
            for own in zip(*second, strict=True)
        ]
        self.crossed = [
            (own.tocsr() if fit.likelihood.band else own)[:, wider.old] for own in crossed
        ]
        linear = [self.residuals * self.weights, self.weights[None]]
        self.linear = np.vstack(linear + [(own @ fit.covariance.root).T for own in self.crossed])

    def __call__(self, candidates: np.ndarray, device: Any = None) -> dict[str, np.ndarray]:
        """The table's columns for candidates (rows, count)."""
        count, df = candidates.shape[1], len(self.new)
        score, variance, raw, means, _ = self._moments(candidates, device)
        missing, flag = np.zeros(count, int), np.full(count, TESTED, object)
        # Missing values and large means are rare, and are only dealt with where they show.
        again = np.flatnonzero(~(variance[:, 0, 0] > 1e-3 * raw[:, 0, 0]))
        centred = np.array(candidates[:, again], float)
        if len(again):
            gaps = np.isnan(centred)
            missing[again], known = gaps.sum(0), self.weights @ ~gaps
            centred -= np.nan_to_num(np.fmin.reduce(centred, 0))
            centred[gaps] = 0
            centred = np.where(
                gaps, 0, centred - self.weights @ centred / np.where(known > 0, known, 1)
            )
            score[again], variance[again], raw[again], means[again], _ = self._moments(
                centred, None
            )
            explained = abs(variance[again, 0, 0]) <= 1e-5 * abs(raw[again, 0, 0])
            flag[again] = np.select([~centred.any(0), explained], [CONSTANT, ALIASED], TESTED)
        tested = (flag == TESTED) & np.isfinite(variance).all((1, 2))
        variance[~tested] = np.eye(df)
        spreads = np.linalg.eigvalsh(variance)
        definite = spreads[:, 0] > 1e-12 * spreads[:, -1]
        variance[~definite] = np.eye(df)
        statistic = np.where(
            tested & definite,
            (score * np.linalg.solve(variance, score[..., None])[..., 0]).sum(1),
            np.nan,
        )
        p, corrected = scipy.special.chdtrc(df, statistic), np.zeros(count, bool)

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
        fit, (score, variance, _, _, half) = self.fit, self._moments(candidates, None)
        variance = np.where(np.isfinite(variance), variance, 0)
        new = (np.linalg.pinv(variance, hermitian=True) @ np.nan_to_num(score)[..., None]).mT
        new *= (abs(new) < 2).all(2, keepdims=True)
        old = fit.standard.params + np.nan_to_num(new @ half)[:, 0] @ fit.covariance.root.T
        params = self.wider.placed(fit.standard.coordinates.restore(fit.likelihood, old)[0])
        params[:, self.new] = new[:, 0]
        return params

    def _moments(self, candidates: np.ndarray, device: Any) -> tuple[np.ndarray, ...]:
        """Per candidate: the score, its variance, that variance were the fit known, the mean, and
        g'B root.
        """
        df, count = len(self.new), candidates.shape[1]
        if device is None:
            step = max(8, 100_000 // len(candidates)) if candidates.flags.f_contiguous else count
            rows = len(candidates) if candidates.flags.f_contiguous else max(8, 100_000 // count)
            linear, square = np.zeros((len(self.linear), count)), np.zeros((df * df, count))
            # Tiles that stay in the cache serve both products.
            for i, j in np.ndindex(-(-len(candidates) // rows), -(-count // step)):
                down, across = slice(i * rows, (i + 1) * rows), slice(j * step, (j + 1) * step)
                own = _products(
                    self.linear[:, down], self.curvature[:, down], candidates[down, across]
                )
                linear[:, across] += own[0]
                square[:, across] += own[1]
        else:
            with jax.enable_x64(True):
                linear, square = map(
                    np.array,
                    _compiled_products(
                        *jax.device_put((self.linear, self.curvature, candidates), device)
                    ),
                )
        half = linear[df + 1 :].reshape(df, -1, count).transpose(2, 0, 1)
        raw = square.T.reshape(count, df, df)
        variance = raw - half @ half.mT
        if band := self.fit.likelihood.band:
            heads = np.array([own[:, :band].T @ candidates for own in self.crossed])
            variance -= np.einsum(
                "akc,bkc->cab", heads, [self.fit.covariance.solve_band(head) for head in heads]
            )
        return linear[:df].T.copy(), variance, raw.copy(), linear[df] / self.fit.nobs, half

    @cached_property
    def _law(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Under the fit: chances (rows, cells), and the new and old scores (parameters, rows,
        cells).
        """
        size = self.fit.design.size
        if self.fit.likelihood.band:
            # With many levels, all rows' residuals have nearly one law, which their quantiles give.
            order = np.argsort(self.residuals[0])
            atoms = self.residuals[
                :,
                order[
                    np.searchsorted(
                        self.weights[order].cumsum(), (np.arange(32) + 0.5) / 32 * self.fit.nobs
                    )
                ],
            ]
            return (
                np.full((size, 32), 1 / 32),
                np.broadcast_to(
                    (atoms - atoms.mean(1, keepdims=True))[:, None], (len(atoms), size, 32)
                ),
                None,
            )
        chances = raw_probabilities(self.fit, self.fit.rows().x)
        scores = np.array(
            [self._scores_at(cell) for cell in every_cell(self.fit.likelihood.levels).T]
        )
        chances, scores = np.maximum(chances.T, 0), np.nan_to_num(scores).transpose(1, 2, 0)
        old = scores[self.wider.old[self.fit.shown]]
        lower = np.linalg.cholesky(
            np.tensordot(old * (chances * self.weights[:, None]), old, ((1, 2), (1, 2)))
        )
        return chances, scores[self.new], np.tensordot(np.linalg.inv(lower), old, 1)

    def _scores_at(self, cell: np.ndarray) -> np.ndarray:
        """The rows' gradients were they all in one cell. A missing outcome stays missing."""
        likelihood, params = self.shared
        y = np.where(self.y == np.array(likelihood.levels)[:, None], self.y, cell[:, None])

        def block(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            return RowJets(likelihood, params, x, likelihood.places(y)).scores().dense

        return map_rows(block, self.x, y, per_row=4 * likelihood.size)

    def _far_from_normal(self, centred: np.ndarray, statistic: np.ndarray) -> np.ndarray:
        """Would the score's skewness and kurtosis move the p-value by over 2%, by Edgeworth's
        series?
        """
        total, squares = self.fit.nobs, centred * centred
        spread = self.weights @ squares / total
        third, fourth = (
            self.weights @ (squares * centred) / total / spread**1.5,
            self.weights @ (squares * squares) / total / spread**2,
        )
        r = self.residuals / np.sqrt(self.residuals**2 @ self.weights / total)[:, None]
        skew, kurtosis = (
            abs(r**3 @ self.weights).max() / total,
            abs(r**4 @ self.weights / total - 3).max(),
        )
        statistic = np.minimum(statistic, 30)
        return (
            fourth * (kurtosis + 1) * statistic**2 / 24 + (third * skew) ** 2 * statistic**3 / 72
        ) / total > 0.02

    def _saddlepoint(self, column: np.ndarray, score: np.ndarray) -> float:
        """Rows at the candidate's usual value, if most are, add little each and are taken as
        normal.
        """
        chances, new, old = self._law
        efficient, mass = column[:, None] * new, chances * self.weights[:, None]
        if old is not None:
            efficient = efficient - np.tensordot(
                np.tensordot(efficient * mass, old, ((1, 2), (1, 2))), old, 1
            )
        exact = column != np.partition(column, len(column) // 2)[len(column) // 2]
        exact |= self.weights @ ~exact < self.fit.nobs / 2
        rest = np.tensordot(efficient * (mass * ~exact[:, None]), efficient, ((1, 2), (1, 2)))
        return chi_square_tail(
            efficient[:, exact], chances[exact], self.weights[exact], rest, score
        )


def _products(linear: Any, curvature: Any, candidates: Any) -> tuple[Any, Any]:
    candidates = candidates.astype(np.float64, copy=False)
    return linear @ candidates, curvature @ (candidates * candidates)


_compiled_products = jax.jit(_products)
