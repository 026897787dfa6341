"""A model as its data shaped it: coded terms, levels and the array family that they make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd
from formulaic.parser.types import Term

from ordjax.core.likelihood import BANDED_FROM, Likelihood
from ordjax.design import limits
from ordjax.design.bars import Bar
from ordjax.design.coding import Coding, check_seen, code
from ordjax.design.complete_cases import check_finite
from ordjax.design.formulas import label, names_read
from ordjax.design.frames import Column, Frame, Labels, Numbers, read, read_labels
from ordjax.design.outcomes import Outcome
from ordjax.design.structure import Structure, structure
from ordjax.errors import DataError, ModelError, choose, listed
from ordjax.models import Model


class Source(NamedTuple):
    """One column of the family's x."""

    name: str
    term: str
    """Its term's label, which is empty for an offset, and for a bar's ones and groups."""
    categorical: bool


@dataclass(frozen=True, eq=False)
class Layout:
    """Everything needed to code rows and to name parameters, and none of the rows."""

    model: Model
    outcomes: tuple[Outcome, ...]
    covariates: dict[str, Column]
    """Each column read from the frame, emptied of its rows."""
    codings: tuple[Coding, ...]
    """Each margin's location and scale, then any association, then any bars."""

    @cached_property
    def _pool(self) -> list[Source]:
        """The columns of the family's x: each coding's terms, then its offset or its bar's two."""
        pool = []
        for coding in self.codings:
            for term in coding.side.terms:
                names = coding.columns.get(term, [])
                pool += [Source(name, label(term), term in coding.categorical) for name in names]
            if coding.side.offsets:
                pool.append(Source("offset", "", False))
            if coding.side.bar:
                pool += [Source("Intercept", "", False), Source(coding.side.bar.name, "", False)]
        return pool

    @cached_property
    def structure(self) -> Structure:
        sides = tuple((coding.side, coding.widths) for coding in self.codings)
        outcomes = tuple((outcome.name, outcome.used.tobytes()) for outcome in self.outcomes)
        return structure(self.model, sides, outcomes)

    @property
    def likelihood(self) -> Likelihood:
        return self.structure.likelihood

    @cached_property
    def factors(self) -> list[Bar]:
        """The first bar of each grouping factor."""
        bars = [coding.side.bar for coding in self.codings if coding.side.bar]
        return [bar for i, bar in enumerate(bars) if bar.name not in [b.name for b in bars[:i]]]

    @cached_property
    def effect_names(self) -> list[str]:
        """Of the random effects, without their factors. With two outcomes, each has its own."""
        if (effects := self.likelihood.effects) is None:
            return []
        prefixes = [f"{o.name}:" if len(self.outcomes) > 1 else "" for o in self.outcomes]
        each = zip(effects.effect, effects.parts, effects.columns, strict=True)
        names = {a: prefixes[part] + self.sources[column].name for a, part, column in each}
        return [names[a] for a in range(effects.size)]

    @property
    def many_levels(self) -> bool:
        """Has a lone outcome so many levels that results are not given for each of them?"""
        return len(self.outcomes) == 1 and self.outcomes[0].as_reported.used.sum() >= BANDED_FROM

    @property
    def folded(self) -> int:
        """With many levels, the number of intercepts, which are the first parameters. Else 0."""
        return self.likelihood.band

    @property
    def intercepts_hidden(self) -> int:
        """`folded`, but also with random effects, for results that do not list each intercept."""
        hidden = self.many_levels and self.likelihood.effects
        return self.likelihood.levels[0] - 1 if hidden else self.folded

    @property
    def parts(self) -> list[str]:
        """The outcomes' names, and "association" if there is one."""
        names = [outcome.name for outcome in self.outcomes]
        return [*names, "association"][: self.likelihood.parts]

    def part(self, name: str | None, association: bool = False) -> int:
        """The number of one of the `parts`. A lone outcome needs no name."""
        parts = self.parts if association else self.parts[: len(self.outcomes)]
        keyword = "part" if association else "outcome"
        if name is None and len(parts) > 1:
            raise ModelError(
                f"Say which part of the model is meant, with {keyword}=: {listed(parts)}."
            )
        choose(keyword, name or parts[0], parts)
        return parts.index(name or parts[0])

    @cached_property
    def sources(self) -> list[Source]:
        """The columns in the order in which the likelihood reads them."""
        return [self._pool[i] for i in self.structure.columns]

    @cached_property
    def preference(self) -> list[int]:
        """The order in which to keep aliased columns: by term, and a factor's first level last.

        So data that lack the reference level get the next level as theirs.
        """
        sources, order = self.sources, []
        for _, columns in groupby(range(len(sources)), lambda i: sources[i].term):
            order += sorted(columns, key=lambda i: -i if sources[i].categorical else i)
        return order

    def terms_reading(self, variable: str) -> list[Term]:
        terms = (t for coding in self.codings for t in coding.side.terms + coding.side.offsets)
        return [term for term in terms if variable in names_read(term.factors)]

    def arrange(
        self, coded: Sequence[Mapping[Term, list[np.ndarray]]], rows: int
    ) -> list[np.ndarray]:
        """Each coding's columns as the likelihood's x, with all rows in the first groups."""
        pool = pooled_columns(self.codings, coded, rows)
        return [pool[i] for i in self.structure.columns]

    def code(self, covariates: Mapping[str, Column], rows: int) -> list[np.ndarray]:
        """The likelihood's x for complete rows of covariates like the fitted ones."""
        return self.arrange([code(c.side, covariates, rows, c)[1] for c in self.codings], rows)

    def code_frame(self, frame: Frame) -> list[np.ndarray]:
        """The likelihood's x for a frame whose rows are all complete."""
        return self.code(self.read(frame)[0], len(frame))

    def read(self, frame: Frame, lenient: bool = False) -> tuple[dict[str, Column], np.ndarray]:
        """The covariates of a frame's complete rows, and the positions of those rows.

        If `lenient`, a level that the fit has not seen counts as missing.
        """
        if absent := [name for name in self.covariates if name not in frame]:
            raise DataError(
                f"The model needs {listed(absent)}, but the data have only "
                f"{listed(frame.names, 12)}."
            )
        columns = {
            name: like(name, frame.series(name), trained, lenient)
            for name, trained in self.covariates.items()
        }
        gaps = [rows for column in columns.values() if (rows := column.missing()) is not None]
        if not gaps:
            return columns, np.arange(len(frame))
        complete = np.flatnonzero(~np.any(gaps, axis=0))
        return {name: column.take(complete) for name, column in columns.items()}, complete

    def check_size(self, rows: int, added: Mapping[str, int] | None = None) -> None:
        """Refuse a model past the limits, with any `added` terms' numbers of parameters."""
        # Many intercepts are solved in linear time, and so have no limit.
        terms = self.likelihood.terms[1:] if self.folded else self.likelihood.terms
        sizes = dict(added or {})
        for term in terms:
            for name in [self.sources[column].term for column in term.columns or ()] or [term.role]:
                sizes[name] = sizes.get(name, 0) + term.width
        limits.check_parameters(sizes, rows)


def pooled_columns(
    codings: Sequence[Coding],
    coded: Sequence[Mapping[Term, list[np.ndarray]]],
    rows: int,
    groups: Mapping[str, Labels] | None = None,
) -> list[np.ndarray]:
    """The columns of the family's x: each coding's terms, then the sum of its offsets, or a bar's
    ones and the codes of its `groups`.
    """
    pool: list[np.ndarray] = []
    for coding, values in zip(codings, coded, strict=True):
        pool += [column for term in coding.side.terms for column in values.get(term, [])]
        if offsets := [column for term in coding.side.offsets for column in values[term]]:
            pool.append(np.sum(offsets, axis=0))
        if bar := coding.side.bar:
            pool += [np.ones(rows), groups[bar.name].codes if groups else np.zeros(rows)]
    return pool


def like(name: str, series: pd.Series, trained: Column, lenient: bool = False) -> Column:
    """A new column, read as the fitted one was."""
    if isinstance(trained, Labels):
        labels = read_labels(name, series)
        if not lenient:
            check_seen(name, labels.levels[labels.used()], trained.levels)
        return labels.recoded(trained.levels)._replace(kind=trained.kind)
    column = read(name, series)
    if isinstance(column, Numbers):
        check_finite(name, column.values)
        if _can_stand_for(column, trained.kind):
            return column._replace(kind=trained.kind)
    if series.isna().all():
        return Numbers(np.full(len(series), np.nan), trained.kind)
    raise DataError(
        f"Column {name!r} held {trained.kind}s in the fit, but its type is now {series.dtype}. "
        "Convert it back."
    )


def _can_stand_for(column: Numbers, kind: str) -> bool:
    if (column.kind, kind) == ("number", "boolean"):
        return bool(np.isin(np.nan_to_num(column.values), (0, 1)).all())
    return column.kind == kind or (column.kind, kind) == ("boolean", "number")
