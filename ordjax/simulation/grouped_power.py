"""The large-sample power of a test in a true model with random effects.

The expected information has no closed form. It is taken as the observed one, at the true
parameters, of many samples together, which leaves the power an error of under 0.01.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import scipy

from ordjax.design.frames import Frame
from ordjax.design.layout import Layout
from ordjax.design.names import names
from ordjax.errors import ModelError
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.jobs import BOUNDARY, Batch, Job
from ordjax.fitting.many_groups import covariance_at
from ordjax.fitting.response import Response
from ordjax.fitting.settings import Settings
from ordjax.refits.errors_of_many import USUAL
from ordjax.refits.whole_groups import with_codes
from ordjax.simulation.large_sample import Limit
from ordjax.simulation.margins import Null
from ordjax.simulation.samplers import Subjects, as_batch
from ordjax.simulation.scenario import Scenario
from ordjax.simulation.sizes import smallest_size, whole_size

_ROWS, _GROUPS, _MOST_ROWS = 30_000, 200, 500_000
"""The least of each in the samples together, and the most rows."""


def is_true_model(scenario: Scenario, layout: Layout) -> bool:
    """However it is written: it has the truth's parameters, and at those its probabilities."""
    truth, rows = scenario.truth, scenario.covariates[:200]
    if layout.model == scenario.model or names(layout) != names(truth.layout):
        return layout.model == scenario.model
    model = Estimates.given(layout, truth.finite_values, truth.nobs)
    own = Response(model, layout.code_frame(Frame(rows)), len(rows))
    return np.allclose(own.raw_probabilities(), scenario.response(rows).raw_probabilities())


class GroupedPower:
    """It has the methods of `LargeSample`."""

    def __init__(
        self,
        scenario: Scenario,
        select: Callable[[Layout], np.ndarray],
        test: str,
        null: Null,
    ) -> None:
        self._scenario, self._test, self._null = scenario, test, null
        self._tested, self._at = select(scenario.truth.layout), cache(self._limit)
        self._grows_evenly = scenario.grouped is not None and scenario.grouped.has_equal_groups
        """Has it the same information per row at every size?"""

    def powers(self, sizes: Sequence[int], alpha: float) -> list[float]:
        return [self._near(n).power(n, alpha) for n in sizes]

    def sample_size(self, power: float, alpha: float) -> float:
        def needed(n: int) -> float:
            return self._near(n).sample_size(power, alpha)

        if self._grows_evenly:
            return needed(self._scenario.n)
        most = np.inf if self._scenario.grouped else _MOST_ROWS
        return smallest_size(self._scenario, needed, 0.03, most)

    def _near(self, n: int) -> Limit:
        """In many copies of a frame, the odd groups left over hardly matter."""
        scenario, grouped = self._scenario, self._scenario.grouped
        if self._grows_evenly:
            return self._at(scenario.n)
        if grouped is not None and n > min(20 * len(grouped.rows), _MOST_ROWS):
            return self._at(len(grouped.rows))
        return self._at(whole_size(scenario, n))

    def _limit(self, n: int) -> Limit:
        if n > 2 * _MOST_ROWS:
            raise ModelError(f"The power of {n:,} rows in groups is out of reach.")
        scenario, null = self._scenario.resized(n), self._null
        truth, batch = scenario.truth, _samples(scenario)
        job = Job(truth.layout, Settings(), 1, size := batch.sizes[0])
        fit = job.solve(batch, start=truth.point[None], fixed=~truth.kept[None], detailed=True)
        tested = self._tested & ~fit.dropped[0]
        if fit.status[0] > BOUNDARY or not tested.any():
            raise ModelError("The design cannot estimate that term.")
        covariance = covariance_at(truth.likelihood, truth.point, batch, ~fit.dropped[0])
        root = np.linalg.cholesky(size * covariance[np.ix_(tested, tested)])
        effect = np.linalg.solve(root, truth.point[tested] - null.value)
        source = Subjects(scenario, 0, USUAL)
        between = source.analysis(scenario.model).between(source)
        groups, df = (each[tested][between.df[tested].argmin()] for each in between)
        # The two statistics share the samples' chance, which cancels in their ratio.
        if self._test == "lr" and (wald := null.wald(fit, tested).statistic[0]) > 10:
            ratio = null.likelihood_ratio(truth.layout, job, batch, fit, tested).statistic[0]
            # The reference allows for G log(1 + W / G) already, and exprel undoes that.
            effect *= np.sqrt(ratio / wald * scipy.special.exprel(ratio * n / (groups * size)))

        def df_residual(rows: float) -> float:
            return max(df + groups * (rows / n - 1), 1)

        return Limit(effect, np.eye(len(effect)), null.side, df_residual if df < np.inf else None)


def _samples(scenario: Scenario) -> Batch:
    """Several as one data set, each with groups of its own."""
    n, layout, groups = scenario.n, scenario.truth.layout, scenario.group_count
    assert layout.likelihood.effects is not None and groups is not None
    rows = _ROWS / layout.likelihood.effects.size**2  # Each row then costs far more.
    count = int(np.ceil(min(max(rows / n, _GROUPS / groups), _MOST_ROWS / n)))
    batch = as_batch(layout, Subjects(scenario, 0, USUAL).draw(range(count)).frame())
    codes = [
        batch.x[row] * count + np.arange(count).repeat(n)
        for row in layout.likelihood.effects.groups
    ]
    return replace(batch, x=with_codes(layout, batch.x, codes))
