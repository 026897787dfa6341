"""Tests of candidate columns that refit the model to the rows that have each."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from ordjax.core.arrays import AnyArray, as_floats, namespace
from ordjax.fitting.candidate_start import OneMoreSlope
from ordjax.fitting.jobs import (
    STATUS_NAMES,
    Batch,
    Changes,
    Job,
    Pad,
    Replicates,
    Solution,
    joined,
    select,
)
from ordjax.fitting.many_sandwiches import with_sandwiches
from ordjax.inference.hypotheses import likelihood_ratio, restricted_test
from ordjax.refits.rare import Rare
from ordjax.refits.scan_model import ScanModel
from ordjax.refits.scan_table import (
    ALIASED,
    CONSTANT,
    INDEFINITE,
    TESTED,
    Columns,
    counted,
    described,
    estimate_columns,
    overwrite,
    p_columns,
)


class Candidates(NamedTuple):
    """The `Source` whose items are candidates (count, rows), of the type that they are stored in.

    They share one column of a batch, so each is centred and divided by its range. Its summary is
    that range, the number of its missing values and its mean.
    """

    weights: AnyArray
    """(rows), all positive."""
    factors: AnyArray
    """(varying columns, rows): each of those columns is the candidate times its factor."""
    missing_weight: Any = np.zeros(())
    """None if no value is missing. All refits then share their weights, which is quicker."""

    def draw(self, items: AnyArray) -> Changes:
        xp, values, used = namespace(items), as_floats(items), self.weights > 0
        missing = self.missing_weight
        known = used[None] if missing is None else used & xp.isfinite(values)
        low = xp.where(known, values, np.inf).min(1, keepdims=True)
        ranges = (xp.where(known, values, -np.inf).max(1, keepdims=True) - low).clip(0)
        values, count = xp.where(known, values - low, 0), known.sum(1, keepdims=True)
        mean = values @ self.weights[:, None] / self.weights.sum()
        values = xp.where(known, (values - mean) * (1 / xp.where(ranges > 0, ranges, 1)), 0)
        return Changes(
            weights=None if missing is None else xp.where(known, self.weights, missing),
            columns=values[:, None] * self.factors,
            summary=xp.hstack(
                [ranges, xp.broadcast_to(used.sum() - count, ranges.shape), low + mean]
            ),
        )

    def padded(self, pad: Pad) -> Self:
        return pad(self)


class Found(NamedTuple):
    """Of candidates with d parameters each."""

    estimates: np.ndarray
    variance: np.ndarray
    """(count, d, d)."""
    statistic: np.ndarray
    ratio: np.ndarray
    """The likelihood ratio statistic, unless the test is Wald's."""
    status: np.ndarray
    missing: np.ndarray
    mean: np.ndarray
    """Where none is missing."""
    df_residual: np.ndarray


@dataclass(frozen=True, eq=False)
class RefitScan:
    """Candidates are arrays (rows, count), with NaN where missing."""

    model: ScanModel

    def job(self, count: int, shared: bool = True) -> tuple[Job, Any]:
        """With its start. If `shared`, it makes use of the rows that all the refits have."""
        fit, varying = self.model.fit, self._replicates.varying if shared else None
        job = Job(
            self.model.wider.likelihood, fit.settings, count, fit.design.size, varying=varying
        )
        return job, self._guess(job)

    def tests(self, job: Job, guess: Any, test: str, candidates: np.ndarray) -> Columns:
        """The table's columns."""
        model, rare = self.model, Rare.among(self.model, candidates)
        found = self._blank(candidates.shape[1])
        # A separation that shows in the carriers is spared the long search for it.
        has_limit = test == "wald" or (test == "lr" and len(model.fit.likelihood.levels) == 1)
        infinite = rare.separated(candidates) & has_limit
        settled = infinite | rare.constant
        if len(finite := np.flatnonzero(~settled)):
            some = candidates[:, finite] if settled.any() else candidates
            refits = self._refits(job, guess, test, some, rare.take(finite))
            for array, part in zip(found, refits, strict=True):
                array[finite] = part
        found.status[infinite], found.status[rare.constant] = "separated", CONSTANT
        if test == "lr" and infinite.any():
            found.statistic[infinite] = self._limits(
                job, candidates[:, infinite], rare.usual[infinite]
            )
        lost = (found.status == "separated") & np.isnan(found.estimates).any(1)
        firth = rare.replace_infinite(found.estimates, found.variance, lost, candidates)
        statistic = found.statistic
        if test == "wald":
            statistic = model.wald(found.estimates, found.variance)
        columns = estimate_columns(model.labels, found.estimates, found.variance)
        columns |= p_columns(statistic, len(model.labels), found.df_residual)
        # From a few carriers, a score's tail is far longer than the likelihood ratio's.
        if test == "score" and model.modifiers:
            longer = np.flatnonzero(rare.concentrated(candidates) & (found.ratio < statistic))
            tails = p_columns(found.ratio[longer], len(model.labels), np.inf)
            overwrite(columns, longer, {name: tails[name] for name in ("p", "minus_log10_p")})
        columns |= {"firth": firth, "status": found.status} | described(model.fit, found.mean)
        if len(uncounted := np.flatnonzero((found.missing > 0) | settled)):
            overwrite(columns, uncounted, counted(model.fit, candidates[:, uncounted]))
        return columns

    def refitted(self, candidates: np.ndarray, test: str) -> Columns:
        """`tests`, for the few candidates that a score scan cannot settle."""
        job, guess = self.job(candidates.shape[1], False)
        parts = job.map(
            lambda which: self.tests(job, guess, test, candidates[:, which.start : which.stop]),
            range(candidates.shape[1]),
        )
        return joined(parts)

    def _refits(self, job: Job, guess: Any, test: str, candidates: np.ndarray, rare: Rare) -> Found:
        fit, added = self.model.fit, self.model.wider.added
        batch, robust = self._with(candidates), fit.sampling.robust
        detailed = len(added) > 1 or robust
        fits = job.solve(batch, start=guess, fixed=self._dropped[None], detailed=detailed)
        (ranges, missing, mean), found = fits.summary.T, self._blank(len(fits.status))
        covariance = _covariance(fits, added)
        if robust:
            rows, usual = np.tile(np.arange(fit.design.size), len(mean)), covariance
            fits, found.df_residual[:] = with_sandwiches(
                job.likelihood, batch.batch(), fits, fit.sampling, rows
            )
            covariance = rare.floored(_covariance(fits, added), usual, candidates)
        aliased = (fits.dropped | fits.confounded)[:, added].any(1)
        scales = np.where(aliased, np.nan, ranges)[:, None]
        if test != "wald":
            found.ratio[:] = found.statistic[:] = likelihood_ratio(fits, fit.maximum)
            # An interaction's null fit has the candidate, and one with gaps has fewer rows.
            if len(own := np.flatnonzero(missing + len(self.model.modifiers) + (test == "score"))):
                full, some = select(fits, own), self._with(candidates[:, own])
                result, null = restricted_test(job, some, full, self._tested, test, self._start)
                found.ratio[own] = ratio = likelihood_ratio(full, null)
                # A null fit that is separated, on the boundary or far off has no score test.
                found.statistic[own] = np.where(np.isnan(result.statistic), ratio, result.statistic)
        names = np.array(STATUS_NAMES, object)[fits.status]
        causes = [ranges == 0, aliased & (names != "one level"), found.statistic < 0]
        return found._replace(
            estimates=fits.params[:, added] / scales,
            variance=covariance / scales[..., None] ** 2,
            statistic=np.where(aliased | (found.statistic < 0), np.nan, found.statistic),
            status=np.select(causes, [CONSTANT, ALIASED, INDEFINITE], names),
            missing=missing,
            mean=mean,
        )

    def _limits(self, job: Job, candidates: np.ndarray, usual: np.ndarray) -> np.ndarray:
        """The likelihood ratios at an infinite slope, where only the other rows are uncertain."""

        def without(values: np.ndarray) -> Solution:
            fixed = (self._dropped | self._tested)[None]
            return job.solve(self._with(values), start=self._start, fixed=fixed)

        others = np.where(candidates == usual, candidates, np.float32(np.nan))
        limits = without(others)
        ratios = likelihood_ratio(limits, self.model.fit.maximum)
        if len(holed := np.flatnonzero(np.isnan(candidates).any(0))):
            ratios[holed] = likelihood_ratio(select(limits, holed), without(candidates[:, holed]))
        return ratios

    def _blank(self, count: int) -> Found:
        size, blank = len(self.model.wider.added), partial(np.full, fill_value=np.nan)
        return Found(
            blank((count, size)),
            blank((count, size, size)),
            blank(count),
            blank(count),
            np.full(count, TESTED, object),
            np.zeros(count),
            blank(count),
            np.full(count, self.model.fit.df_residual),
        )

    @property
    def _tested(self) -> np.ndarray:
        return np.isin(np.arange(self.model.wider.likelihood.size), self.model.tested)

    @property
    def _dropped(self) -> np.ndarray:
        return self.model.wider.placed(~self.model.fit.kept)

    @property
    def _start(self) -> Any:
        fit = self.model.fit
        return self.model.wider.placed(fit.point)[None] if fit.status == "converged" else None

    def _guess(self, job: Job) -> Any:
        fit, wider = self.model.fit, self.model.wider
        if self._start is None or fit.layout.many_levels or fit.design.groups:
            return self._start
        if len(wider.added) == 1 and job.is_resident:  # Only so many refits repay the series.
            return OneMoreSlope.of(fit, wider)
        return self.model.added.first_step()

    def _with(self, candidates: np.ndarray) -> Replicates:
        complete = candidates.dtype.kind != "f" or np.isfinite(candidates.sum())
        return replace(self._complete if complete else self._replicates, items=candidates.T)

    @cached_property
    def _complete(self) -> Replicates:
        source: Any = self._replicates.source
        return replace(self._replicates, source=source._replace(missing_weight=None))

    @cached_property
    def _replicates(self) -> Replicates:
        design, wider = self.model.fit.design, self.model.wider
        factors, varying = (
            [np.ones(design.size), *self.model.modifiers],
            np.array(wider.sources) < 0,
        )
        like_a_candidate = (np.arange(design.size) == 0).astype(float)
        like_them = [like_a_candidate * abs(factor).max() for factor in factors]
        base = Batch.single(wider.x(design.x, like_them), design.y, design.weights)
        in_order = np.array([factors[-1 - i] for i in wider.sources if i < 0])
        source = Candidates(design.frequencies(), in_order)
        return Replicates(base, tuple(np.flatnonzero(varying).tolist()), source, None)


def _covariance(fits: Solution, positions: np.ndarray) -> np.ndarray:
    se = fits.se[:, positions, None]
    if len(positions) == 1:
        return se**2
    factor = np.where(np.isnan(se), np.nan, fits.cov_factor[:, positions])
    return factor @ factor.mT
