"""Tests of candidate columns that refit the model to the rows that have each."""

from typing import NamedTuple

import numpy as np

from ordjax.fitting.added_columns import AddedColumns
from ordjax.fitting.extension import Extension
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import STATUS_NAMES, Batch, Job, joined, select
from ordjax.inference.hypotheses import ChiSquare, likelihood_ratio, restricted_test, wald_of_each

CONSTANT, ALIASED = "constant", "aliased"


class RefitScan(NamedTuple):
    """Candidates are arrays (rows, count), with NaN where missing."""

    fit: Fitted
    wider: Extension

    def job(self, count: int, shared: bool = True) -> Job:
        """With `shared`, it makes use of the columns and outcomes that all the refits have."""
        varying = (
            tuple(i for i, row in enumerate(self.wider.sources) if row < 0) if shared else None
        )
        return Job(
            self.wider.likelihood, self.fit.settings, count, self.fit.design.size, varying=varying
        )

    def tests(
        self, job: Job, test: str, first_step: AddedColumns | None, candidates: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The table's columns for the "wald" or the "lr" test."""
        values, ranges, known = _rescaled(candidates)
        missing, added = self.fit.design.size - np.count_nonzero(known, 1), self.wider.added
        incomplete, fixed = np.flatnonzero(missing), np.tile(self._dropped, (len(values), 1))
        fixed[np.ix_(ranges == 0, added)] = True
        start = self._start if first_step is None else first_step.newton_step(values.T)
        fits = job.solve(self._batch(values, known), start=start, fixed=fixed, detailed=True)
        if test == "wald":
            statistic = wald_of_each(fits, added).statistic
        else:
            statistic = likelihood_ratio(fits, self.fit.maximum)
        if test == "lr" and len(incomplete):  # Their null fits have fewer rows too.
            batch, full = (
                self._batch(values[incomplete], known[incomplete]),
                select(fits, incomplete),
            )
            statistic[incomplete] = restricted_test(
                job, batch, full, self._tested, "lr", self._start
            )[0].statistic
        aliased = (fits.dropped | fits.confounded)[:, added].any(1)
        statistic[aliased] = np.nan
        statistic[incomplete[np.isinf(candidates[:, incomplete]).any(0)]] = np.nan
        columns = {}
        for position, labels in zip(
            added, [("estimate", "se"), ("trend", "trend_se")], strict=False
        ):
            for name, array in zip(labels, (fits.params, fits.se), strict=True):
                columns[name] = np.where(aliased, np.nan, array[:, position] / ranges)
        names = np.array(STATUS_NAMES)[fits.status]
        status = np.select(
            [ranges == 0, aliased & (names != "one level")], [CONSTANT, ALIASED], names
        )
        columns |= ChiSquare(statistic, np.full(len(values), len(added))).columns()
        return columns | {"missing": missing, "status": status}

    def score_statistics(self, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each candidate's score statistic at the null fit of its own rows, with its status."""
        job, full = (
            self.job(candidates.shape[1], False),
            self.fit.maximum._replace(dropped=self._dropped),
        )

        def refit(numbers: range) -> tuple[np.ndarray, np.ndarray]:
            values, _, known = _rescaled(candidates[:, numbers.start : numbers.stop])
            batch = self._batch(values, known)
            test, null = restricted_test(job, batch, full, self._tested, "score", self._start)
            return test.statistic, null.status

        statistic, status = joined(job.map(refit, range(candidates.shape[1])))
        names = np.where(statistic < 0, "indefinite", np.array(STATUS_NAMES)[status])
        return np.where(statistic < 0, np.nan, statistic), names

    @property
    def _tested(self) -> np.ndarray:
        return ~self.wider.placed(np.ones_like(self.fit.kept))

    @property
    def _dropped(self) -> np.ndarray:
        return self.wider.placed(~self.fit.kept)

    @property
    def _start(self) -> np.ndarray | None:
        return self.wider.placed(self.fit.point)[None] if self.fit.status == "converged" else None

    def _batch(self, values: np.ndarray, known: np.ndarray) -> Batch:
        design = self.fit.design
        weights = design.weights if known.all() else (known * design.frequencies()).ravel()
        return Batch.repeated(
            self.wider.x(design.x, [values.ravel()]), design.y, weights, len(values)
        )


def _rescaled(candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Candidates (count, rows) on the range 0 to 1, their former ranges, and where they are known.

    They share one column of a batch, and so need the same origin and unit.
    """
    values = np.empty(candidates.shape[::-1])
    for first in range(0, len(candidates), 512):  # A transpose in tiles stays in the cache.
        values[:, first : first + 512] = candidates[first : first + 512].T
    known = np.isfinite(values)
    if not (complete := known.all()):
        values[~known] = np.nan
    low, high = np.nan_to_num(np.fmin.reduce(values, 1)), np.nan_to_num(np.fmax.reduce(values, 1))
    values -= low[:, None]
    values *= 1 / np.where(low < high, high - low, 1)[:, None]
    if not complete:
        means = np.nansum(values, 1) / np.maximum(known.sum(1), 1)
        values = np.where(known, values, means[:, None])
    return values, high - low, known
