"""Coding a predictor's terms as columns."""

import math
import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from formulaic import ModelSpec
from formulaic.parser.types import Factor, Term

from ordjax.design import limits
from ordjax.design.formulas import Side, check_names_differ, is_lookup, label
from ordjax.design.frames import Column, Numbers
from ordjax.design.materialiser import check_seen, count_columns, materialise
from ordjax.errors import UnusableRowsError, counted

__all__ = ["Coding", "UndefinedRowsError", "check_seen", "check_size", "code", "widths"]


class UndefinedRowsError(UnusableRowsError):
    """A term has no value in some rows. Its arguments are the term's label and a mask of them."""

    @property
    def rows(self) -> np.ndarray:
        return self.args[1]

    def __str__(self) -> str:
        term = self.args[0]
        cause = "as a division by zero or the logarithm of zero or less is. Change the transform"
        if re.search(r"\b(bs|cr|cs|cc)\(", term):
            cause = 'as a spline is outside its range. Give it extrapolation="extend" or "clip"'
        return (
            f"{term!r} is infinite or undefined in {counted(self.rows.sum())}, {cause}, or "
            "leave those rows out."
        )


class Coding(NamedTuple):
    """How a side's terms were coded, so that other rows can be coded alike."""

    side: Side
    columns: dict[Term, list[str]]
    spec: ModelSpec | None
    """formulaic's record of the terms that are more than a lone column."""
    categorical: frozenset[Term]

    @property
    def widths(self) -> tuple[int, ...]:
        """The number of columns of each term."""
        return tuple(len(self.columns.get(term, ())) for term in self.side.terms)

    @property
    def is_stateful(self) -> bool:
        """Do the columns depend on other rows, as those of center() and splines do?"""
        return self.spec is not None and any(self.spec.transform_state.values())


def code(
    side: Side,
    data: Mapping[str, Column],
    rows: int,
    trained: Coding | None = None,
    checked: bool = True,
    only: Container[Term] | None = None,
) -> tuple[Coding, dict[Term, list[np.ndarray]]]:
    """The columns (rows,) of each term and offset, for data without missing values.

    Of a `trained` coding, `only` some terms may be wanted. The data then need only their columns.
    """
    counts = trained.widths if trained else widths(side, data, rows)
    limits.check_parameters(dict(zip(map(label, side.terms), counts, strict=True)), rows)
    lone, others = _split(side)
    if only is not None:
        lone = {term: name for term, name in lone.items() if term in only}
        others = [term for term in others if term in only]
    names: dict[Term, list[str]] = {}
    values: dict[Term, list[np.ndarray]] = {}
    categorical = set()
    for term, name in lone.items():
        if isinstance(column := data[name], Numbers):
            names[term], values[term] = [name], [column.values]
        else:
            names[term] = [f"{name}[T.{level}]" for level in column.levels[1:]]
            values[term] = [column.codes == level for level in range(1, len(column.levels))]
            categorical.add(term)
    spec = None
    if others:
        spec, coded = materialise(others, data, rows, trained.spec if trained else None)
        for term, scoped, columns in (spec.structure or [])[1:]:
            names[term] = columns
            values[term] = [coded[name] for name in columns]
            kinds = [spec.encoder_state[f.factor.expr][0] for s in scoped for f in s.factors]
            if Factor.Kind.CATEGORICAL in kinds:
                categorical.add(term)
        if checked:
            _check_defined({term: values.get(term, []) for term in others})
    check_names_differ(chain(*names.values()), "coded columns")
    return Coding(side, names, spec, frozenset(categorical)), values


def widths(side: Side, data: Mapping[str, Column], rows: int) -> tuple[int, ...]:
    """The number of columns that each term would get, found without making them."""
    lone, others = _split(side)
    counts = count_columns(others, data, rows) if others else {}
    for term, name in lone.items():
        column = data[name]
        counts[term] = 1 if isinstance(column, Numbers) else len(column.levels) - 1
    return tuple(counts[term] for term in side.terms)


def check_size(
    sides: Sequence[Side], levels: Sequence[int], data: Mapping[str, Column], rows: int
) -> None:
    """Refuse a model whose `Parsed.sides` together have too many parameters, before coding any.

    `levels` is each outcome's number of levels. A column has a slope and one more parameter for a
    trend, or else, if nominal, one for each cut (in the association, each pair of cuts).
    """
    cuts = [count - 1 for count in levels]
    side_cuts = [*chain(*((count, 1) for count in cuts)), math.prod(cuts)]
    sizes: Counter[str] = Counter()
    for side, count in zip(sides, side_cuts, strict=False):
        scored = Counter(term for _, terms in side.scored for term in terms)
        for term, width in zip(side.terms, widths(side, data, rows), strict=True):
            sizes[label(term)] += width * (count if term in side.nominal else 1 + scored[term])
    limits.check_parameters(sizes, rows)


def _split(side: Side) -> tuple[dict[Term, str], list[Term]]:
    """The columns that appear only by themselves, which need no formulaic, and the other terms."""
    uses = Counter(factor.expr for factor in side.factors)
    lone = {
        term: factor.expr
        for term in side.terms
        if len(term.factors) == 1
        and is_lookup(factor := term.factors[0])
        and uses[factor.expr] == 1
    }
    return lone, [term for term in side.terms + side.offsets if term not in lone]


def _check_defined(coded: Mapping[Term, list[np.ndarray]]) -> None:
    for term, columns in coded.items():
        if not all(np.isfinite(column).all() for column in columns):
            raise UndefinedRowsError(label(term), ~np.isfinite(np.array(columns)).all(0))
