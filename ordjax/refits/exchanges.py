"""What a permutation test exchanges, among which rows, and the shuffles themselves."""

from typing import Any, NamedTuple, Self

import numpy as np

from ordjax.core import variates
from ordjax.core.arrays import AnyArray, namespace, take
from ordjax.errors import DataError, ModelError, warn
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.hierarchy import lies_within
from ordjax.fitting.jobs import (
    Changes,
    Pad,
)
from ordjax.refits import whole_groups
from ordjax.refits.resampling import stratum_codes


def exchangeable(
    fit: Fitted, term: np.ndarray, rows: np.ndarray, strata: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray, str]:
    """Each unit's set of exchange and first row, each row's unit, and all that in words."""
    layers = stratum_codes(fit.design, strata)[rows]
    unit = first = np.arange(len(rows))
    what, within = "the observations", "" if strata is None else " of each stratum"
    for noun, factor, codes in _nested_units(fit):
        _, leaders, codes = np.unique(codes[rows], return_index=True, return_inverse=True)
        if (term == term[:, leaders[codes]]).all():
            if not lies_within(codes, layers):
                raise DataError(
                    f"strata= divides some {noun}s{factor}, which are exchanged whole. Give a "
                    "column that is constant within them."
                )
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


def not_shuffled(
    name: str, term: np.ndarray, others: np.ndarray, unit: np.ndarray, sets: np.ndarray, among: str
) -> np.ndarray:
    """The part of a term's columns that stays in its rows, if that leaves some to shuffle."""
    within = term - _means(term, sets)
    if _is_nothing(within, term):
        raise ModelError(f"{name!r} is constant {among}, so there is nothing to shuffle.")
    kept = _explained(within, others, unit, sets) if len(others) else np.zeros_like(term)
    if _is_nothing(within - kept, term):
        raise ModelError(
            f"The other covariates leave nothing of {name!r} to shuffle {among}. Test one part at "
            'a time, or pass exchange="values".'
        )
    if (share := (within.var(1) / term.var(1)).max()) < 0.1:
        warn(
            f"Only {share:.1%} of the variance of {name!r} lies {among}, where it is shuffled, so "
            "the test has little power. Give a term that is assigned to whole clusters one value "
            "in each."
        )
    return kept


def _explained(
    term: np.ndarray, others: np.ndarray, unit: np.ndarray, sets: np.ndarray
) -> np.ndarray:
    """The least-squares fit of a term, less its sets' means, on the other columns' unit means.

    It is within the sets, since an exchange keeps whatever differs between them.
    """
    others = others - others[:, :1]
    others /= others.std(1, keepdims=True).clip(np.finfo(float).tiny)
    basis = _means(others, unit) - _means(others, sets)
    basis = basis[basis.std(1) > 1e-10].T  # Rounding is all that is left of the others.
    return (basis @ np.linalg.lstsq(basis, term.T)[0]).T


def _means(columns: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Each row's mean of the columns (count, rows) over the rows that have its code."""
    sums = np.array([np.bincount(codes, column) for column in columns])
    return (sums / np.bincount(codes))[:, codes]


def _is_nothing(rest: np.ndarray, columns: np.ndarray) -> bool:
    return bool((np.ptp(rest, axis=1) <= 1e-9 * np.ptp(columns, axis=1)).all())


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
