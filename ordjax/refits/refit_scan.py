"""Tests of candidate columns that refit the model to the rows that have each."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from ordjax.core.arrays import AnyArray, as_floats, namespace
from ordjax.fitting.extension import Extension
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import STATUS_NAMES, Batch, Changes, Job, Pad, Replicates, joined, select
from ordjax.fitting.warm_start import OneMoreColumn
from ordjax.inference.hypotheses import ChiSquare, likelihood_ratio, restricted_test, wald_of_each

CONSTANT, ALIASED = "constant", "aliased"


class Candidates(NamedTuple):
    """The `Source` whose items are candidates (count, rows), of the type that they are stored in.

    They share one column of a batch, so each is centred and divided by its range. Its summary is
    that range and the number of its missing values.
    """

    weights: AnyArray
    """(rows), all positive."""
    factors: AnyArray
    """(varying columns, rows): each of those columns is the candidate times its factor."""

    def draw(self, items: AnyArray) -> Changes:
        xp, values, used = namespace(items), as_floats(items), self.weights > 0
        known = used & xp.isfinite(values) if items.dtype.kind == "f" else used[None]
        low = xp.where(known, values, np.inf).min(1, keepdims=True)
        ranges = (xp.where(known, values, -np.inf).max(1, keepdims=True) - low).clip(0)
        values, count = xp.where(known, values - low, 0), known.sum(1, keepdims=True)
        values = values - values.sum(1, keepdims=True) / count.clip(1)
        values = xp.where(known, values * (1 / xp.where(ranges > 0, ranges, 1)), 0)
        complete = items.dtype.kind != "f" or (xp is np and known.all())
        return Changes(
            weights=None if complete else known * self.weights,
            columns=values[:, None] * self.factors,
            summary=xp.hstack([ranges, xp.broadcast_to(used.sum() - count, ranges.shape)]),
        )

    def padded(self, pad: Pad) -> Self:
        return pad(self)


@dataclass(frozen=True, eq=False)
class RefitScan:
    """Candidates are arrays (rows, count), with NaN where missing."""

    fit: Fitted
    wider: Extension

    def job(self, count: int, shared: bool = True) -> Job:
        """With `shared`, it makes use of the columns and outcomes that all the refits have."""
        varying = self._replicates.varying if shared else None
        return Job(
            self.wider.likelihood, self.fit.settings, count, self.fit.design.size, varying=varying
        )

    def tests(
        self, job: Job, test: str, first_step: OneMoreColumn | None, candidates: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The table's columns for the "wald" or the "lr" test."""
        added, start = self.wider.added, first_step or self._start
        fits = job.solve(
            self._with(candidates), start=start, fixed=self._dropped[None], detailed=len(added) > 1
        )
        ranges, missing = fits.summary[:, 0], fits.summary[:, 1].astype(int)
        incomplete = np.flatnonzero(missing)
        if test == "wald":
            statistic = wald_of_each(fits, added).statistic
        else:
            statistic = likelihood_ratio(fits, self.fit.maximum)
        if test == "lr" and len(incomplete):  # Their null fits have fewer rows too.
            batch, full = self._with(candidates[:, incomplete]), select(fits, incomplete)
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
        columns |= ChiSquare(statistic, np.full(len(ranges), len(added))).columns()
        return columns | {"missing": missing, "status": status}

    def score_statistics(self, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each candidate's score statistic at the null fit of its own rows, with its status."""
        job, full = (
            self.job(candidates.shape[1], False),
            self.fit.maximum._replace(dropped=self._dropped),
        )

        def refit(numbers: range) -> tuple[np.ndarray, np.ndarray]:
            batch = self._with(candidates[:, numbers.start : numbers.stop]).batch()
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
    def _start(self) -> Any:
        return self.wider.placed(self.fit.point)[None] if self.fit.status == "converged" else None

    def _with(self, candidates: np.ndarray) -> Replicates:
        return replace(self._replicates, items=candidates.T)

    @cached_property
    def _replicates(self) -> Replicates:
        design, varying = self.fit.design, np.flatnonzero(np.array(self.wider.sources) < 0)
        like_a_candidate = (np.arange(design.size) == 0).astype(float)
        base = Batch.single(self.wider.x(design.x, [like_a_candidate]), design.y, design.weights)
        source = Candidates(design.frequencies(), np.ones((len(varying), design.size)))
        return Replicates(base, tuple(varying.tolist()), source, None)
