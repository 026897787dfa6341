"""The backend of small jobs, for which compiling a kernel would take longer than the arithmetic.

Only the row function and Newton's step are compiled, and all formulas share those. The chain rule
between them runs in NumPy.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from ordjax.backend import elementwise, resources
from ordjax.backend.batch import Batch, joined, select, select_shared
from ordjax.backend.problem import Problem, SolveResult
from ordjax.backend.rounds import maximise_in_rounds
from ordjax.core import assembly, validity
from ordjax.core.coordinates import Coordinates
from ordjax.core.derivatives import Derivatives
from ordjax.core.information import Information
from ordjax.core.jacobian import Jacobian, SlotDesign, few_groups
from ordjax.core.jets import total_of
from ordjax.core.likelihood import Likelihood, Place, place_between
from ordjax.core.rows import Rows

_BLOCK = 2 * elementwise.BUFFER
"""Rows of a data set evaluated at a time: enough to outweigh Python's share of the time."""


class NumpyBackend:
    """A `Backend` for models without a band."""

    def __init__(self, likelihood: Likelihood, batch: Batch, coordinates: Coordinates | None):
        self._likelihood = likelihood
        x, y, weights = batch.rectangle(np.arange(len(batch)), shared=True)
        self._rows = Rows(x if coordinates is None else coordinates.apply(x), y, weights)
        self.max_abs_columns = np.maximum(self._rows.x.max((0, 2)), -self._rows.x.min((0, 2)))

    def maximise(
        self, datasets: np.ndarray, problems: Problem, limit: int, measure: bool = True
    ) -> SolveResult:
        count, together = len(datasets), max(1, 2 * _BLOCK // self._rows.y.shape[2])
        if count <= together:
            return self._maximise_together(datasets, problems, limit, measure)
        threads = resources.threads()  # Each gets as many parts as the others.
        together = -(-count // (-(-count // (together * threads)) * threads))

        def maximise_part(first: int) -> SolveResult:
            part = slice(first, first + together)
            return self._maximise_together(datasets[part], select(problems, part), limit, measure)

        return joined(resources.spread(maximise_part, range(0, count, together)))

    def _maximise_together(
        self, datasets: np.ndarray, problems: Problem, limit: int, measure: bool
    ) -> SolveResult:
        likelihood = self._likelihood
        datasets = datasets[:1] if (datasets == datasets[0]).all() else datasets
        rows = Rows(*(array if len(array) == 1 else array[datasets] for array in self._rows))
        level_maps = [maps[:1] if (maps == maps[0]).all() else maps for maps in problems.level_maps]
        blocks = [
            _Block(likelihood, Rows(*(a[..., first : first + _BLOCK] for a in rows)), level_maps)
            for first in range(0, rows.y.shape[2], _BLOCK)
        ]
        spread: Any = resources.spread if len(blocks) > 1 else map

        def evaluate(running: np.ndarray, points: np.ndarray) -> Derivatives:
            sums = spread(lambda block: block.sums(running, points), blocks)
            loglik, *products = map(total_of, zip(*sums, strict=True))
            gradient, hessian = _table(likelihood).assemble(products, (len(running),))
            information = Information(gradient[:, :0], gradient[:, :0], hessian[:, :0], -hessian)
            return Derivatives(loglik, gradient, information)

        endpoint, derivatives = maximise_in_rounds(evaluate, problems, limit)
        slack = np.full((len(problems.start), likelihood.parts), np.inf)
        if measure and likelihood.can_be_invalid:
            for i, params in enumerate(endpoint.params):
                dataset, maps = select_shared((rows, level_maps), i)
                by_row = elementwise.slack(likelihood, params, dataset.x, maps)
                slack[i] = validity.least(likelihood, by_row, dataset)
        return SolveResult(endpoint, derivatives, slack)


@lru_cache(64)
def _table(likelihood: Likelihood) -> assembly.Table:
    groups, size = few_groups(likelihood), likelihood.size
    placements = [assembly.place_product(groups[i:], 0, size) for i in range(len(groups))]
    return assembly.Table.of(placements, size)


class _Block:
    """Some rows of a few data sets, with their Jacobian.

    Arrays are (..., data sets, rows), and hold a single data set if all of them share it.
    """

    def __init__(self, likelihood: Likelihood, rows: Rows, level_maps: list[np.ndarray]) -> None:
        count, places = max(map(len, [rows.x, rows.y, *level_maps])), []
        outcomes = zip(rows.y.swapaxes(0, 1), level_maps, likelihood.levels, strict=True)
        for y, maps, levels in outcomes:
            index = y + (np.arange(count) % len(maps) * (levels + 1))[:, None]
            places.append(place_between(maps[:, 0].take(index), maps[:, 1].take(index), levels))
        x = np.broadcast_to(rows.x, (count, *rows.x.shape[1:])).swapaxes(0, 1)
        self._model, self._weights, self._count = likelihood.row_model, rows.weights, count
        self._jacobian = Jacobian.at(likelihood, few_groups(likelihood), x, places)
        pairs = zip(likelihood.predictors, likelihood.slot_ranges, strict=True)
        self._offsets = {s: x[p.offset] for p, span in pairs for s in span if p.offset is not None}
        # A row of no weight may be impossible, so it is given no outcome.
        self._ends = [[end | (rows.weights == 0) for end in place.ends] for place in places]

    def sums(self, running: np.ndarray, points: np.ndarray) -> list[np.ndarray]:
        """Those data sets' log-likelihoods at their points, then each group's cross product."""
        # Multiplying shared columns with each other pays once they are few beside the data sets.
        shared = self._count < len(running) and points.shape[1] <= 2 * len(running)

        def some(array: Any) -> Any:
            whole = isinstance(array, int) or array.shape[-2] in (1, len(running))
            return array if whole else array.take(running, axis=-2)

        def for_running(design: SlotDesign) -> SlotDesign:
            factors = {slot: some(factor) for slot, factor in design.factors.items()}
            return SlotDesign(factors, some(design.matrix), shared)

        groups, designs = self._jacobian
        if self._count != len(running):
            designs = [list(map(for_running, group)) for group in designs]
        slots = Jacobian(groups, designs).times(points)
        for slot, offset in self._offsets.items():
            slots[slot] = slots[slot] + some(offset)
        places = [Place(None, None, *map(some, ends)) for ends in self._ends]
        by_row = elementwise.log_probability(self._model, [slots[s] for s in sorted(slots)], places)
        by_row.stacked *= some(self._weights)
        # Stacking saves calls but takes a copy, which for wide models costs more.
        jet, pairwise = by_row.as_jet(), shared or by_row.value.size * points.shape[1] > 400_000
        products = [assembly.cross_product(jet, designs[i:], pairwise) for i in range(len(groups))]
        return [by_row.value.sum(1), *products]
