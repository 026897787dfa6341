"""The score and information of columns that might be added to a fit, without a refit."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg

from ordjax.backend import resources
from ordjax.backend.compiling import jit
from ordjax.backend.rowwise import RowJets, Scores, map_rows, scores_along
from ordjax.core.arrays import resized
from ordjax.core.likelihood import every_cell
from ordjax.fitting.candidate_start import OneMoreColumn
from ordjax.fitting.extension import Extension
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.sandwich import as_matrix


class Moments(NamedTuple):
    """Of candidates with d parameters each."""

    score: np.ndarray
    """(count, d)."""
    variance: np.ndarray
    """(count, d, d), allowing for the fit's own parameters being estimated."""
    raw_variance: np.ndarray
    """Not allowing for that."""
    mean: np.ndarray
    crossed: np.ndarray
    """g'B F, as (count, d, parameters)."""
    reach: np.ndarray
    """No value lies further from the mean."""


class AddedColumns:
    """A candidate g with d parameters has the score g'r and the information (g^2)'W - |g'B F|^2.

    Here r, W and B are each row's derivatives in those parameters for a candidate of ones: first,
    second, and crossed with the fit's own. F F' is the fit's model-based covariance. The new
    columns are g, and g times each of the `modifiers`.
    """

    def __init__(self, fit: Fitted, wider: Extension, modifiers: Sequence[np.ndarray] = ()) -> None:
        self._fit, self._wider, size = fit, wider, fit.design.size
        self.weights, self._factor = fit.design.frequencies(), fit.bread.factor
        self._x = np.array(wider.x(fit.working_x(), [np.ones(size), *modifiers]))
        self._params = wider.placed(fit.working.params)
        self._differentiate()
        crossed = [(matrix @ self._factor).T for matrix in self._crossed]
        self._linear = np.vstack([self.residuals * self.weights, self.weights[None], *crossed])

    def _differentiate(self) -> None:
        wider, likelihood, y = self._wider, self._wider.likelihood, self._fit.design.y
        directions = (np.arange(likelihood.size) == wider.added[:, None]).astype(float)
        first, second = scores_along(likelihood, self._params, directions, self._x, y)
        self.residuals = first.dense[wider.added - likelihood.band]
        """r, as (d, rows)."""
        self.curvature = -(second.dense[:, wider.added - likelihood.band] * self.weights)
        """W times the weights, as (d, d, rows)."""
        self._crossed = []
        for scores in map(Scores, *second):
            matrix = self.weights[:, None] * as_matrix(likelihood, scores, y)
            self._crossed.append((matrix.tocsr() if likelihood.band else matrix)[:, wider.old])

    @property
    def row_information(self) -> np.ndarray:
        """(d, rows): what the weighted squares of r are expected to be."""
        return np.einsum("aan->an", self.curvature)

    def map[Result](self, function: Callable[[range, Any], Result], count: int) -> Iterator[Result]:
        """A function's result for each chunk of `count` candidates, and the device for it."""
        rows, threads = len(self.weights), resources.threads()
        devices = resources.devices(rows * count / 100)
        budget = min(resources.memory() / threads / 64, 2**23) // rows
        step = self._width = int(max(1, min(budget, -(-count // threads))))
        self._sent: dict[Any, Any] = {}

        def call(first: int) -> Result:
            device = devices[first // step % len(devices)]
            local = not resources.are_cpus(devices) and device.process_index == jax.process_index()
            return function(range(count)[first : first + step], device if local else None)

        return resources.spread(call, range(0, count, step))

    def moments(self, candidates: np.ndarray, device: Any = None) -> Moments:
        """Of candidates (rows, count)."""
        df, count, band = len(self.residuals), candidates.shape[1], self._fit.bread.band
        linear, square, (peak,) = self._sums(candidates, device)
        crossed = linear[df + 1 :].reshape(df, -1, count).transpose(2, 0, 1)
        raw = square.T.reshape(count, df, df)
        variance = raw - crossed @ crossed.mT
        if band is not None:
            heads = np.array([matrix[:, : len(band)].T @ candidates for matrix in self._crossed])
            variance -= np.einsum("akc,bkc->cab", heads, list(map(band.solve, heads)))
        mean = linear[df] / self._fit.nobs
        reach = np.sqrt(peak) + abs(mean)
        return Moments(linear[:df].T.copy(), variance, raw.copy(), mean, crossed, reach)

    def sandwich(self, candidates: np.ndarray, crossed: np.ndarray) -> np.ndarray:
        """The score's variance (count, d, d) between a robust fit's independent units.

        A row adds g r, less its regression on the fit's own scores. `crossed` is as in `Moments`.
        """
        fit, band, units = self._fit, self._fit.bread.band, []
        for r, matrix, loadings in zip(
            self.residuals, self._crossed, crossed.transpose(1, 2, 0), strict=True
        ):
            slopes = self._factor @ loadings
            if band is not None:
                slopes[: len(band)] += band.solve(matrix[:, : len(band)].T @ candidates)
            units.append(fit.by_unit(r[:, None] * candidates))
            units[-1] += self._unit_scores @ slopes
        return np.array([[np.einsum("uc,uc->c", a, b) for a in units] for b in units]).T

    @cached_property
    def _unit_scores(self) -> Any:
        return self._fit.by_unit(self._fit.row_scores())

    def first_step(self) -> OneMoreColumn:
        """A start for each candidate's refit."""
        return OneMoreColumn(
            self._fit.working,
            self._fit.bread.factor,
            np.delete(self._linear, len(self.residuals), 0),
            self.curvature.reshape(-1, len(self.weights)),
            self._wider.order,
        )

    def impute(self, candidates: np.ndarray, gaps: np.ndarray) -> None:
        """Fill gaps that hold zero with each candidate's regression on the fit's columns."""
        if not len(incomplete := np.flatnonzero(gaps.any(0))):
            return
        basis, unit = self._orthonormal, np.eye(self._orthonormal.shape[1]) * (1 + 1e-10)
        sums = (basis.T * self.weights) @ candidates[:, incomplete]
        for i, where, total in zip(incomplete, gaps.T[incomplete], sums.T, strict=True):
            lost = basis[rows := np.flatnonzero(where)]
            candidates[rows, i] = lost @ np.linalg.solve(
                unit - lost.T * self.weights[rows] @ lost, total
            )

    @cached_property
    def _orthonormal(self) -> np.ndarray:
        """A basis (rows, rank) of a constant and the columns of the candidate's predictor."""
        terms = self._wider.predictor.terms
        columns = self._x[[row for term in terms for row in term.columns or ()]]
        roots = np.sqrt(self.weights)[:, None]
        return scipy.linalg.orth(columns.T * roots, 1e-9) / roots

    @cached_property
    def law(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Under the fit: the probabilities (rows, cells), the new scores, the whitened old."""
        fit, size = self._fit, self._fit.design.size
        if fit.likelihood.band:
            # With many levels, all rows' residuals have nearly one law, which their quantiles give.
            order, ranks = np.argsort(self.residuals[0]), (np.arange(32) + 0.5) / 32 * fit.nobs
            atoms = self.residuals[:, order[np.searchsorted(self.weights[order].cumsum(), ranks)]]
            atoms = (atoms - atoms.mean(1, keepdims=True))[:, None]
            # A column of ones stands for the intercepts.
            old = np.tensordot(_whitening(inner(atoms, atoms) * fit.nobs / 32), atoms, 1)
            new, old = (np.broadcast_to(each, (len(each), size, 32)) for each in (atoms, old))
            return np.broadcast_to(1 / 32, (size, 32)), new, old
        probabilities = fit.response().raw_probabilities().clip(0)
        scores = [self._scores_at(cell) for cell in every_cell(fit.likelihood.levels).T]
        by_cell = np.nan_to_num(np.stack(scores, -1))
        old = by_cell[self._wider.old[fit.kept]]
        whitening = _whitening(inner(old * (probabilities * self.weights[:, None]), old))
        return probabilities, by_cell[self._wider.added], np.tensordot(whitening, old, 1)

    def _scores_at(self, cell: np.ndarray) -> np.ndarray:
        """The rows' gradients were they all in one cell. A missing outcome stays missing."""
        likelihood, design = self._wider.likelihood, self._fit.design

        def block(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            return RowJets(likelihood, self._params, x, likelihood.places(y)).scores().dense

        y = np.where(design.missing, design.y, cell[:, None])
        return map_rows(block, self._x, y, per_row=4 * likelihood.size)

    def _sums(self, candidates: np.ndarray, device: Any) -> list[np.ndarray]:
        """The products of r, the weights and B F with the candidates; of W with their squares; and
        the largest squares.
        """
        linear, curvature = self._linear, self.curvature.reshape(-1, len(self.weights))
        if device is not None:
            # The rows' terms are sent once, and all chunks have one shape.
            count = candidates.shape[1]
            with resources.on(device):
                if device not in self._sent:
                    self._sent[device] = jax.device_put((linear, curvature), device)
                filled = candidates if count >= self._width else resized(candidates, self._width)
                return [
                    np.array(a)[:, :count] for a in _compiled_products(*self._sent[device], filled)
                ]
        # Tiles that stay in the cache serve both products.
        rows, count = candidates.shape
        height, width = max(8, 100_000 // count), count
        if candidates.flags.f_contiguous:
            height, width = rows, max(8, 100_000 // rows)
        sums = [np.zeros((length, count)) for length in (len(linear), len(curvature), 1)]
        for i, j in product(range(0, rows, height), range(0, count, width)):
            down, across = slice(i, i + height), slice(j, j + width)
            parts = _products(linear[:, down], curvature[:, down], candidates[down, across])
            for total, part, join in zip(sums, parts, (np.add, np.add, np.maximum), strict=True):
                join(total[:, across], part, out=total[:, across])
        return sums


def inner(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Of scores (parameters, rows, cells), over the rows and cells."""
    return np.tensordot(one, other, ((1, 2), (1, 2)))


def _whitening(covariance: np.ndarray) -> np.ndarray:
    """It leaves out the directions of a separation, in which nothing varies."""
    variances, axes = np.linalg.eigh(covariance)
    real = variances > 1e-12 * variances[-1]
    return axes[:, real].T / np.sqrt(variances[real])[:, None]


def _products(linear: Any, curvature: Any, candidates: Any) -> tuple[Any, Any, Any]:
    candidates = candidates.astype(np.float64, copy=False)
    squares = candidates * candidates
    return linear @ candidates, curvature @ squares, squares.max(0, keepdims=True)


_compiled_products = jit(_products, small=False)
