"""A model as its data shaped it: coded terms, levels and the array family that they make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.parser.types import Term

from ordjax.core.families import CumulativeFamily, Family, GlobalOddsFamily
from ordjax.core.likelihood import Likelihood
from ordjax.design import limits
from ordjax.design.coding import Coding, check_seen, code
from ordjax.design.formulas import label, term_named
from ordjax.design.frames import Column, Frame, Labels, Numbers, read, read_labels
from ordjax.design.outcomes import Outcome
from ordjax.design.sample import check_finite
from ordjax.errors import DataError, ModelError, suggestion
from ordjax.models import Cumulative, Model, ScoresByTerm


class Source(NamedTuple):
    """One column of the family's x."""

    name: str
    term: str
    categorical: bool


@dataclass(frozen=True, eq=False)
class Layout:
    """Everything needed to code rows and to name parameters, and none of the rows."""

    model: Model
    outcomes: tuple[Outcome, ...]
    covariates: dict[str, Column]
    """Each column read from the frame, emptied of its rows."""
    codings: tuple[Coding, ...]
    """Each margin's location and scale, then the association."""

    @cached_property
    def _numbered(self) -> tuple[list[Source], list[dict[Term | None, list[int]]]]:
        """The columns of x, and per coding those of each term, with its offset under None."""
        sources: list[Source] = []
        numbers: list[dict[Term | None, list[int]]] = []
        for coding in self.codings:
            numbers.append({})
            for term in coding.side.terms:
                names = coding.columns.get(term, [])
                numbers[-1][term] = list(range(len(sources), len(sources) + len(names)))
                sources += [Source(name, label(term), term in coding.categorical) for name in names]
            if coding.side.offsets:
                numbers[-1][None] = [len(sources)]
                sources.append(Source("offset", "offset", False))
        return sources, numbers

    @cached_property
    def family(self) -> Family:
        """The same model for `ordjax.core`."""
        numbers, outcomes = self._numbered[1], self.outcomes

        def roles(i: int) -> dict[str, Any]:
            side, own = self.codings[i].side, numbers[i]
            return {
                "columns": [c for term in side.terms if term not in side.nominal for c in own[term]],
                "nominal": [c for term in side.nominal for c in own[term]],
                "offset": own.get(None, [None])[0],
            }

        margins = []
        for i, (margin, outcome) in enumerate(zip(self.model.margins, outcomes, strict=True)):
            trend = self.codings[2 * i].side.trend
            scores = zip(trend, _trend_scores(margin, trend, outcome), strict=True)
            by_column = {column: own for term, own in scores for column in numbers[2 * i][term]}
            margins.append(
                CumulativeFamily(
                    int(outcome.used.sum()),
                    link=margin.link,
                    trend=list(by_column),
                    scores=np.array(list(by_column.values())) if by_column else None,
                    scale=[column for own in numbers[2 * i + 1].values() for column in own],
                    **roles(2 * i),
                )
            )
        if isinstance(self.model, Cumulative):
            return margins[0]
        association = self.model.association
        given = association.scores or [np.arange(1, len(outcome.declared)) for outcome in outcomes]
        scores_ = tuple(map(_at_cuts, given, outcomes))
        return GlobalOddsFamily(margins[0], margins[1], baseline=association.baseline, scores=scores_, **roles(4))

    @cached_property
    def _bound(self) -> tuple[Likelihood, list[int]]:
        return self.family.bind(len(self._numbered[0]))

    @property
    def likelihood(self) -> Likelihood:
        return self._bound[0]

    @cached_property
    def sources(self) -> list[Source]:
        """The columns in the order in which the likelihood reads them."""
        return [self._numbered[0][i] for i in self._bound[1]]

    @cached_property
    def preference(self) -> list[int]:
        """The order in which to keep aliased columns: by term, and a factor's first level last.

        So data that lack the reference level get the next level as theirs.
        """
        terms = np.cumsum([a.term != b.term for a, b in zip(self.sources[:1] + self.sources, self.sources, strict=False)])
        return sorted(range(len(terms)), key=lambda i: (terms[i], -i if self.sources[i].categorical else i))

    def arrange(self, coded: Sequence[Mapping[Term, list[np.ndarray]]]) -> list[np.ndarray]:
        """Each coding's columns as the likelihood's x."""
        pool: list[np.ndarray] = []
        for coding, values in zip(self.codings, coded, strict=True):
            pool += [column for term in coding.side.terms for column in values.get(term, [])]
            if offsets := [column for term in coding.side.offsets for column in values[term]]:
                pool.append(np.sum(offsets, axis=0))
        return [pool[i] for i in self._bound[1]]

    def code(self, covariates: Mapping[str, Column], rows: int) -> list[np.ndarray]:
        """The likelihood's x for complete rows of covariates like the fitted ones."""
        return self.arrange([code(c.side, covariates, rows, c)[1] for c in self.codings])

    def read(self, frame: Frame, lenient: bool = False) -> tuple[dict[str, Column], np.ndarray]:
        """The covariates of a frame's complete rows, and the positions of those rows.

        If `lenient`, a level that the fit has not seen counts as missing.
        """
        columns = {name: _like(name, frame.series(name), trained, lenient) for name, trained in self.covariates.items()}
        gaps = [rows for column in columns.values() if (rows := column.missing()) is not None]
        complete = np.flatnonzero(~np.any(gaps, axis=0)) if gaps else np.arange(len(frame))
        return {name: column.take(complete) for name, column in columns.items()} if gaps else columns, complete

    def check_size(self, rows: int) -> None:
        sizes: dict[str, int] = {}
        for term in self.likelihood.terms[bool(self.likelihood.band) :]:
            for name in [self.sources[column].term for column in term.columns or ()] or [term.role]:
                sizes[name] = sizes.get(name, 0) + term.width
        limits.check_parameters(sizes, rows)


def _like(name: str, series: pd.Series, trained: Column, lenient: bool) -> Column:
    """A new column, read as the fitted one was."""
    if isinstance(trained, Labels):
        labels = read_labels(name, series)
        if not lenient:
            check_seen(name, labels.levels[labels.used()], trained.levels)
        return labels.recoded(trained.levels)._replace(kind=trained.kind)
    column = read(name, series)
    if isinstance(column, Numbers):
        check_finite(name, column.values)
        if column.kind == trained.kind or (column.kind, trained.kind) == ("boolean", "number"):
            return column._replace(kind=trained.kind)
        if (column.kind, trained.kind) == ("number", "boolean") and np.isin(np.nan_to_num(column.values), (0, 1)).all():
            return column._replace(kind=trained.kind)
    if series.isna().all():
        return Numbers(np.full(len(series), np.nan), trained.kind)
    raise DataError(f"Column {name!r} held {trained.kind}s in the fit, but its type is now {series.dtype}. Convert it back.")


def _trend_scores(margin: Cumulative, terms: Sequence[Term], outcome: Outcome) -> list[np.ndarray]:
    default, scores = np.arange(len(outcome.declared) - 1), margin.scores
    if isinstance(scores, ScoresByTerm):
        by_term = {term_named(name): own for name, own in scores}
        for term in by_term.keys() - set(terms):
            raise ModelError(f"scores names {label(term)!r}, which is not a trend term. {suggestion(label(term), map(label, terms))}")
        scores = [by_term.get(term, default) for term in terms]
    elif scores is None or np.ndim(scores[0]) == 0:
        scores = [default if scores is None else scores] * len(terms)
    if len(scores) != len(terms):
        raise ModelError(f"There are {len(scores)} lists of scores for {len(terms)} trend terms. Give one list, or one per term.")
    return [_at_cuts(own, outcome) for own in scores]


def _at_cuts(scores: Any, outcome: Outcome) -> np.ndarray:
    if len(scores) != len(outcome.declared) - 1:
        raise ModelError(
            f"There are {len(scores)} scores, but {outcome.name!r} has {len(outcome.declared):,} levels, and "
            "needs a score for each cut between two of them. State levels that no row has with levels=."
        )
    return np.asarray(scores, float)[outcome.cuts]
