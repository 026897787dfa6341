"""A permutation test of a term."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.design import stacked
from ordjax.design.terms import term_mask, warn_of_margins
from ordjax.errors import ModelError, as_seed, checks_keywords, choose
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import (
    CONVERGED,
    STATUS_NAMES,
    Batch,
    Job,
    Replicates,
    Seeded,
    Solution,
    joined,
)
from ordjax.fitting.many_sandwiches import with_sandwiches
from ordjax.inference.hypotheses import likelihood_ratio, restricted_test, wald_of_each
from ordjax.refits import draws
from ordjax.refits.exchanges import Shuffles, exchangeable, not_shuffled
from ordjax.refits.progress import with_progress


@dataclass(frozen=True, eq=False, repr=False)
class PermutationTest:
    statistic: float
    """The likelihood ratio statistic of the term."""
    null: pd.Series
    """That statistic in each permutation, NaN where the fit did not converge.

    For a robust fit it is rescaled from the permutation's design effect to that of the data.
    """
    counts: pd.Series
    """The number of permutations with each status."""
    exchanged: str

    @property
    def p(self) -> float:
        """The share of statistics at least as large, among the permutations and the data."""
        as_large = self.null >= self.statistic * (1 - 1e-9) - 1e-9  # Rounding must not break ties.
        return float((1 + as_large.sum()) / (1 + self.null.count()))

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {status}" for status, count in self.counts.items())
        return (
            f"Likelihood ratio {self.statistic:.3f}, p = {self.p:.4g} "
            f"({len(self.null):,} permutations: {counts})\nExchanged: {self.exchanged}"
        )


@checks_keywords
def permutation_test(
    fit: Fitted,
    term: str,
    replicates: int | range = 2000,
    seed: int | None = None,
    *,
    part: str | None = None,
    exchange: str = "residuals",
    strata: Any = None,
    progress: bool | None = None,
) -> PermutationTest:
    """Test a term by its likelihood ratio, against that of shuffled versions of its columns.

    For a fit with robust errors, the ratios are compared after dividing each by its design effect:
    the model's Wald statistic over the robust one. The test then also holds in large samples if
    groups differ in spread, or clusters in their slopes.

    Args:
        fit: With clusters or the groups of random effects, a term that is constant within them
            is exchanged between whole ones, and any other within each.
        term: Its name, as in `test_terms`.
        replicates: A count, or a range of replicate numbers.
        seed: With a seed, a permutation depends only on its number.
        part: An outcome or "association", to test the term there alone and not in every part.
        exchange: "residuals" shuffles what the other covariates do not explain of the term
            (Potter 2005), which allows it to be correlated with them. "values" shuffles the term
            itself, which is exact for a randomised treatment.
        strata: A column within whose groups the exchanges stay.
        progress: Show a progress bar. By default it appears after two seconds.
    """
    numbers, stream = draws.as_range(replicates), as_seed(seed)
    choose("exchange", exchange, ["residuals", "values"])
    if fit.settings.penalty is not None or fit.sampling.weighted:
        raise ModelError("A permutation test needs a fit without a penalty or sampling weights.")
    tested = term_mask(fit.layout, term, part)
    # Shuffled, a trend would lose its own slope, and be another term.
    roles = {p.role for p in compress(fit.parameters, tested)}
    if roles == {"trend"}:
        raise ModelError(
            f"A trend cannot be shuffled apart from its slope. Test {term!r} by check_odds."
        )
    column_of = np.concatenate(
        [np.repeat(t.columns or [-1], t.width) for t in fit.likelihood.terms]
    )
    moved = np.unique(column_of[tested])
    labels = {fit.layout.sources[row].term for row in moved}
    effects, sources = fit.likelihood.effects, fit.layout.sources
    if effects and labels & {sources[row].term for row in effects.columns}:
        raise ModelError(
            f"{term!r} has a random effect, which shuffling would part from it. Use "
            "fit.test_terms() or a bootstrap."
        )
    others = []
    if exchange == "residuals":
        # Only a predictor's own estimated columns compete with the term. Any other may equal it.
        beside = np.zeros_like(tested)
        for predictor in fit.likelihood.predictors:
            own = np.concatenate([each.params for each in predictor.terms])
            beside[own] = tested[own].any()
        rivals = np.unique(column_of[beside & fit.kept & fit.likelihood.on_covariates])
        others = [row for row in rivals.tolist() if sources[row].term not in labels]

    fit.require_resampling("A permutation test")
    warn_of_margins(fit.layout, tested)
    rows = draws.written_out(draws.observations(fit, "A permutation test"))
    x, y = stacked(fit.design.x, fit.design.size)[:, rows], fit.design.y[:, rows]
    layers, first, unit, among = exchangeable(fit, x[moved], rows, strata)
    kept = not_shuffled(term, x[moved], x[others], unit, layers[unit], among)
    ((observed,), *_), null = restricted_test(fit.job(), fit.batch(), fit.maximum, tested)
    if np.isnan(observed):
        raise ModelError(
            f"A permutation test needs the fits with and without {term!r} to converge."
        )
    varying, source = tuple(moved.tolist()), Shuffles.of(x[moved], kept, layers, first, unit)
    shuffled = Replicates(Batch.single(x, y, None), varying, source, Seeded(stream, numbers))
    job = Job(fit.layout, fit.settings, len(numbers), len(rows), varying=varying)
    start = null.point if null.status[0] == CONVERGED else None

    def adjusted(job: Job, data: Replicates | Batch, robust: bool) -> tuple[Solution, Any]:
        fits = job.solve(data, start=start, fixed=~fit.kept[None], detailed=robust)
        return fits, _robust_factors(fit, data, fits, rows, tested) if robust else 1

    # Without the data's own design effect, the ratios are compared as they are.
    factor = np.nan
    if fit.sampling.robust:
        (factor,) = adjusted(Job(fit.layout, fit.settings, 1, len(rows)), shuffled.base, True)[1]

    def refit(chunk: range) -> tuple[np.ndarray, np.ndarray]:
        fits, factors = adjusted(job, shuffled.numbered(chunk), not np.isnan(factor))
        return likelihood_ratio(fits, null) * np.nan_to_num(factors / factor, nan=1), fits.status

    chunks = with_progress(job.map(refit, numbers), len(numbers), progress, lambda c: len(c[0]))
    statistics, status = joined(chunks)
    what = f"the values of {term!r}"
    if others:
        what = f"the residuals of {term!r} on the other covariates"
    return PermutationTest(
        float(observed),
        pd.Series(statistics, pd.RangeIndex(numbers, name="replicate")),
        pd.Series(np.array(STATUS_NAMES)[status]).value_counts(),
        f"{what}, {among}.",
    )


def _robust_factors(
    fit: Fitted, data: Batch | Replicates, fits: Solution, rows: np.ndarray, tested: np.ndarray
) -> np.ndarray:
    """The robust Wald statistic over the model's, or NaN where there is none."""
    batch = data if isinstance(data, Batch) else data.batch()
    robust, _ = with_sandwiches(
        fit.likelihood, batch, fits, fit.sampling, np.tile(rows, len(batch))
    )
    with np.errstate(all="ignore"):
        factors = wald_of_each(robust, tested).statistic / wald_of_each(fits, tested).statistic
    return np.where(np.isfinite(factors) & (factors > 0), factors, np.nan)
