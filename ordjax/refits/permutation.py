"""A permutation test of a term."""

from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ordjax.core import variates
from ordjax.core.arrays import AnyArray, namespace, take
from ordjax.design.design import stacked
from ordjax.design.terms import term_mask, warn_of_margins
from ordjax.errors import ModelError, as_seed, checks_keywords, choose
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import (
    CONVERGED,
    STATUS_NAMES,
    Batch,
    Changes,
    Job,
    Pad,
    Replicates,
    Seeded,
    joined,
)
from ordjax.inference.hypotheses import likelihood_ratio, restricted_test
from ordjax.refits import draws, whole_groups
from ordjax.refits.progress import with_progress
from ordjax.refits.resampling import stratum_codes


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
    layers, first, unit, among = _exchangeable(fit, x[moved], rows, strata)
    kept = np.zeros((len(moved), len(rows)))
    if others:
        kept = _explained(x[moved], x[others], unit, layers[unit])
        if (np.ptp(x[moved] - kept, axis=1) < 1e-9 * np.ptp(x[moved], axis=1)).all():
            raise ModelError(
                f"The other covariates leave nothing of {term!r} to shuffle. Test one part at a "
                'time, or pass exchange="values".'
            )
    ((observed,), *_), null = restricted_test(fit.job(), fit.batch(), fit.maximum, tested)
    if np.isnan(observed):
        raise ModelError(
            f"A permutation test needs the fits with and without {term!r} to converge."
        )
    varying, source = tuple(moved.tolist()), Shuffles.of(x[moved], kept, layers, first, unit)
    shuffled = Replicates(Batch.single(x, y, None), varying, source, Seeded(stream, numbers))
    job = Job(fit.layout, fit.settings, len(numbers), len(rows), varying=varying)
    start = null.point if null.status[0] == CONVERGED else None

    def refit(chunk: range) -> tuple[np.ndarray, np.ndarray]:
        fits = job.solve(shuffled.numbered(chunk), start=start, fixed=~fit.kept[None])
        return likelihood_ratio(fits, null), fits.status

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


def _explained(
    term: np.ndarray, others: np.ndarray, unit: np.ndarray, sets: np.ndarray
) -> np.ndarray:
    """The term's least-squares fit on the other columns' means over each unit of exchange.

    It is within the sets, since an exchange keeps whatever differs between them.
    """

    def means(columns: np.ndarray, codes: np.ndarray) -> np.ndarray:
        sums = np.array([np.bincount(codes, column) for column in columns])
        return (sums / np.bincount(codes))[:, codes]

    others = others - others[:, :1]
    others /= others.std(1, keepdims=True).clip(np.finfo(float).tiny)
    basis = means(others, unit) - means(others, sets)
    basis = basis[basis.std(1) > 1e-10].T  # Rounding is all that is left of the others.
    return (basis @ np.linalg.lstsq(basis, (term - means(term, sets)).T)[0]).T


def _exchangeable(
    fit: Fitted, term: np.ndarray, rows: np.ndarray, strata: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray, str]:
    """Each unit's set of exchange and first row, each row's unit, and all that in words."""
    layers = stratum_codes(fit.design, strata)[rows]
    unit = first = np.arange(len(rows))
    what, within = "the observations", "" if strata is None else " of each stratum"
    for noun, factor, codes in _nested_units(fit):
        _, leaders, codes = np.unique(codes[rows], return_index=True, return_inverse=True)
        if (term == term[:, leaders[codes]]).all():
            unit, first, what = codes, leaders, f"whole {noun}s{factor}"
            break
        layers, within = layers * len(leaders) + codes, f" of each {noun}{factor}"
    among = f"among {what}{within}" if within or unit is not first else "among all observations"
    return np.unique(layers[first], return_inverse=True)[1], first, unit, among


def _nested_units(fit: Fitted) -> list[tuple[str, str, np.ndarray]]:
    """The rows' clusters and groups from the outer to the inner, with the words for them."""
    design, clusters = fit.design, fit.sampling.clusters
    units = [] if clusters is None else [("cluster", "", clusters)]
    if design.groups:
        whole_groups.independent_groups(design, "A permutation test")
    for name, labels in sorted(design.groups.items(), key=lambda each: each[1].used().sum()):
        units.append(("group", f" of {name!r}", labels.codes))
    return units


class Shuffles(NamedTuple):
    """The `Source` of permuted columns.

    One sort orders the units by their set and then at random. A unit's key holds the set's number,
    random bits, and its own number, from the highest bit down.
    """

    complements: AnyArray
    """(units): of the keys without their random bits. So padding sorts last."""
    random_bits: Any
    number_bits: Any
    place: AnyArray
    """(rows): where its unit lies when the units are sorted by set."""
    kept: AnyArray
    """(columns, rows)."""
    exchanged: AnyArray
    """(columns, units)."""

    @classmethod
    def of(
        cls,
        term: np.ndarray,
        kept: np.ndarray,
        sets: np.ndarray,
        first: np.ndarray,
        unit: np.ndarray,
    ) -> Self:
        below_set = 63 - int(sets.max()).bit_length()
        number_bits = (1 << len(sets).bit_length()) - 1
        keys = (sets << below_set | np.arange(len(sets))).astype(np.uint64)
        masks = np.array([(1 << below_set) - 1 - number_bits, number_bits], np.uint64)
        place = np.argsort(np.argsort(sets, kind="stable"))[unit]
        return cls(~keys, masks[0], masks[1], place, kept, (term - kept)[:, first])

    def draw(self, streams: AnyArray) -> Changes:
        random = variates.leading_bits(streams, len(self.complements)) & self.random_bits
        keys = namespace(streams).sort(~self.complements | random, axis=1, stable=False)
        units = (take(keys, self.place) & self.number_bits).astype(np.int32)
        return Changes(columns=self.kept + take(self.exchanged, units).swapaxes(0, 1))

    def padded(self, pad: Pad) -> Self:
        return pad(self)
