"""A permutation test of a term."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ordjax.backend.batch import Batch, joined
from ordjax.design.design import stacked
from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.estimation.solution import CONVERGED, STATUS_NAMES, Overrides
from ordjax.estimation.solve import solve
from ordjax.fitting.fitted import Fitted
from ordjax.inference.chi_square import likelihood_ratio
from ordjax.refits import draws
from ordjax.refits.resampling import stratum_codes
from ordjax.refits.work import chunks, solve_chunks, with_progress


@dataclass(frozen=True, eq=False, repr=False)
class PermutationTest:
    statistic: float
    """The likelihood ratio statistic of the term."""
    null: pd.Series
    """That statistic in each permutation, NaN where the fit did not converge."""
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

    Args:
        fit: With clusters, a term that is constant within them is exchanged between whole
            clusters, and any other within each cluster.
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
    lanes, stream = draws.as_range(replicates), draws.as_seed(seed)
    choose("exchange", exchange, ["residuals", "values"])
    if fit.settings.penalty is not None or fit.sampling.weighted:
        raise ModelError("A permutation test needs a fit without a penalty or sampling weights.")
    tested = _tested(fit, term, part)
    column_of = np.concatenate(
        [np.repeat(t.columns or [-1], t.width) for t in fit.likelihood.terms]
    )
    moved = np.unique(column_of[tested])
    others = []
    if exchange == "residuals":
        others = [i for i, source in enumerate(fit.layout.sources) if source.term != term]

    rows = draws.written_out(draws.counts(fit, "A permutation test"))
    x, y = stacked(fit.design.x, fit.design.size)[:, rows], fit.design.y[:, rows]
    shuffle, among, unit = _shuffler(fit, x[moved], rows, strata)
    kept = _explained(x[moved], x[others], unit) if others else np.zeros((len(moved), len(rows)))
    null = solve(fit.estimator(), fit.batch(), Overrides(fixed=(tested | ~fit.shown)[None]))
    if np.isnan(observed := float(likelihood_ratio(fit.solution, null)[0])):
        raise ModelError(
            f"A permutation test needs the fits with and without {term!r} to converge."
        )

    def batch(own: range) -> Batch:
        order = draws.drawn(stream, own, len(rows), shuffle)
        columns = np.tile(x, len(own))
        columns[moved] = (kept[:, None] + (x[moved] - kept)[:, order]).reshape(len(moved), -1)
        return Batch.repeated(columns, y, None, len(own))

    guess = np.nan_to_num(null.params) if null.status[0] == CONVERGED else None
    parts = chunks(fit.likelihood, lanes, len(rows))
    solved = solve_chunks(
        fit.layout, fit.settings, parts, batch, Overrides(guess, ~fit.shown[None])
    )
    solved = with_progress(solved, len(lanes), progress, lambda chunk: len(chunk[0]))
    statistics, status = joined((likelihood_ratio(own, null), own.status) for _, own in solved)
    what = f"the values of {term!r}"
    if others:
        what = f"the residuals of {term!r} on the other covariates"
    return PermutationTest(
        observed,
        pd.Series(statistics, pd.RangeIndex(lanes, name="replicate")),
        pd.Series(np.array(STATUS_NAMES)[status]).value_counts(),
        f"{what}, {among}.",
    )


def _tested(fit: Fitted, term: str, part: str | None) -> np.ndarray:
    """Which parameters belong to the term, in one part or in all."""
    if part is not None:
        fit.part(part, association=True)  # Refuses a part that the model lacks.
    terms = [p.term if part in (None, p.part) else None for p in fit.parameters]
    choose("term", term, dict.fromkeys(name for name in terms if name not in (None, "Intercept")))
    return np.array([name == term for name in terms])


def _explained(term: np.ndarray, others: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """The term's least-squares fit on the other columns' means over each unit of exchange."""
    sums = np.array([np.bincount(unit, column - column.mean()) for column in others])
    means = sums / np.bincount(unit)
    basis = (means / np.maximum(means.std(1, keepdims=True), np.finfo(float).tiny))[:, unit].T
    return (basis @ np.linalg.lstsq(basis, (term - term.mean(1, keepdims=True)).T)[0]).T


def _shuffler(
    fit: Fitted, term: np.ndarray, rows: np.ndarray, strata: Any
) -> tuple[Callable[[np.random.Generator, int], np.ndarray], str, np.ndarray]:
    """A draw of the row that each row takes its value from, that in words, and each row's unit."""
    layers = stratum_codes(fit.design, strata)[rows]
    unit = first = np.arange(len(rows))
    among = "among all observations" if strata is None else "among the observations of each stratum"
    if fit.sampling.clusters is not None:
        clusters = fit.sampling.clusters[rows]
        leaders = np.unique(clusters, return_index=True)[1]
        if (term == term[:, leaders[clusters]]).all():
            unit, first = clusters, leaders
            among = "among whole clusters"
            if strata is not None:
                among += " of each stratum"
        else:
            layers = layers * len(leaders) + clusters
            among = "among the observations of each cluster"
    layers = np.unique(layers[first], return_inverse=True)[1]
    place = np.argsort(np.argsort(layers, kind="stable"))[unit]

    def shuffle(rng: np.random.Generator, count: int) -> np.ndarray:
        return first[np.argsort(layers + rng.random((count, len(first))), axis=1)[:, place]]

    return shuffle, among, unit
