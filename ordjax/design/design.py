"""A model and a frame, as the arrays that are fitted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design import formulas, limits
from ordjax.design.coding import Coding, UndefinedRowsError, check_size, code
from ordjax.design.complete_cases import CompleteCases, complete_cases
from ordjax.design.frames import Column, Frame, Labels, Numbers, read_labels
from ordjax.design.layout import Layout, pooled_columns
from ordjax.design.names import check_names
from ordjax.design.outcomes import Outcome, numeric_levels, observed, read_outcome
from ordjax.design.random_terms import check_effects, combinations
from ordjax.design.row_dependent import row_dependent_terms
from ordjax.errors import DataError, ModelError, listed
from ordjax.models import GlobalOdds, Model


@dataclass(frozen=True, eq=False)
class Design:
    layout: Layout
    frame: Frame
    rows: np.ndarray | None
    """The positions in the frame of the rows used, or None for all."""
    covariates: dict[str, Column]
    x: list[np.ndarray]
    """The likelihood's columns."""
    y: np.ndarray
    """Codes (outcomes, rows). A missing outcome's code is its number of levels."""
    weights: np.ndarray | None
    notes: list[str]
    groups: dict[str, Labels] = field(default_factory=dict)
    """For each grouping factor of random effects, the rows' groups. x holds the same codes."""

    @property
    def size(self) -> int:
        return self.y.shape[1]

    @property
    def missing(self) -> np.ndarray:
        """Where an outcome (outcomes, rows) is."""
        return self.y == np.array(self.layout.likelihood.levels)[:, None]

    @property
    def positions(self) -> np.ndarray:
        """`rows`, written out."""
        return np.arange(self.size) if self.rows is None else self.rows

    @property
    def variables(self) -> list[str]:
        """The frame's columns that the right-hand sides read."""
        grouping = (name for bar in self.layout.factors for name in bar.factor)
        return list(dict.fromkeys([*self.covariates, *grouping]))

    def kept(self, values: Any) -> Any:
        """The used rows of something that has one entry per row of the frame."""
        return values if self.rows is None else values[self.rows]

    def column(self, name: str) -> Any:
        """The used rows of one of the frame's columns, as the frame holds them."""
        return self.kept(self.frame.series(name).array)

    def among_all(self, values: np.ndarray) -> np.ndarray:
        """Values of the used rows, placed among all of the frame's."""
        return among(values, self.rows, len(self.frame))

    def frequencies(self) -> np.ndarray:
        return np.ones(self.size) if self.weights is None else self.weights

    @cached_property
    def row_dependent(self) -> list[formulas.Term]:
        """The terms whose value in one row depends on the other rows."""
        return row_dependent_terms(self.layout.codings, self.covariates, self.size)

    def code(self, covariates: Mapping[str, Column], rows: int) -> list[np.ndarray]:
        """`Layout.code`, unless that would give a term another meaning than it has here."""
        self.check_codable(covariates, self.row_dependent)
        return self.layout.code(covariates, rows)

    def check_codable(
        self, covariates: Mapping[str, Column], terms: Sequence[formulas.Term]
    ) -> None:
        """Refuse other values of a variable, if one of these terms is `row_dependent` on it."""
        for term in (term for term in terms if term in self.row_dependent):
            for name in formulas.names_read(term.factors) & set(covariates):
                if not np.array_equal(covariates[name][0], self.covariates[name][0]):
                    raise DataError(
                        f"The term {formulas.label(term)!r} depends on all of the fit's rows, so "
                        f"it cannot be computed for other values of {name!r}. Write it with "
                        "center() or scale(), which remember those rows, or compute it as a "
                        "column before fitting."
                    )

    def take(self, rows: np.ndarray | slice) -> Design:
        """Some of the rows, with the same frame and layout, and no notes."""
        return replace(
            self,
            rows=self.positions[rows],
            covariates={name: column.take(rows) for name, column in self.covariates.items()},
            x=[column[rows] for column in self.x],
            y=self.y[:, rows],
            weights=None if self.weights is None else self.weights[rows],
            notes=[],
            groups={name: labels.take(rows) for name, labels in self.groups.items()},
        )

    def resampled(self, rows: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> Design:
        """Some rows, which may repeat, with these outcomes. They keep the coding of all rows."""
        outcomes, codes, columns = [], [], {}
        for outcome, drawn in zip(self.layout.outcomes, y, strict=True):
            labels = outcome.labels(drawn)
            outcomes.append(observed(outcome.name, labels)[0]._replace(reported=outcome.used))
            codes.append(outcomes[-1].codes(labels))
            columns[outcome.name] = labels.as_categorical()
        design = Design(
            replace(self.layout, outcomes=tuple(outcomes)),
            self.frame.take(self.variables, self.positions[rows], columns),
            None,
            {name: column.take(rows) for name, column in self.covariates.items()},
            [column[rows] for column in self.x],
            np.array(codes, np.int32),
            weights,
            [],
            {name: labels.take(rows) for name, labels in self.groups.items()},
        )
        design.__dict__["row_dependent"] = self.row_dependent
        return design


def among(values: np.ndarray, positions: np.ndarray | None, count: int) -> np.ndarray:
    """Values placed at their positions among `count` rows, with NaN in the others."""
    if positions is None or len(positions) == count:
        return values
    every = np.full((count, *values.shape[1:]), np.nan)
    every[positions] = values
    return every


def stacked(columns: Any, rows: int) -> np.ndarray:
    """Columns as one array (columns, rows), even if there are none."""
    return np.array(columns, float).reshape(len(columns), rows)


@dataclass(frozen=True, eq=False)
class CodedRows:
    """A frame's complete rows with their terms coded, before the outcomes' levels are settled."""

    model: Model
    outcomes: tuple[str, ...]
    cases: CompleteCases
    codings: tuple[Coding, ...]
    columns: list[np.ndarray]
    """The family's x."""
    notes: list[str]
    groups: dict[str, Labels]

    @cached_property
    def learns(self) -> bool:
        """Would other rows be coded differently, as they are by center() or a spline?"""
        stateful = any(coding.is_stateful for coding in self.codings)
        return stateful or bool(
            row_dependent_terms(self.codings, self.cases.covariates, self.cases.size)
        )

    def relearnt(self, covariates: Mapping[str, Column], rows: int) -> list[np.ndarray]:
        """The same columns for other rows, from which any such terms learn anew."""
        fresh = [
            c._replace(spec=c.spec and c.spec.update(transform_state={})) for c in self.codings
        ]
        return pooled_columns(fresh, [code(c.side, covariates, rows, c)[1] for c in fresh], rows)

    def layout(self, outcomes: Sequence[Outcome], rows: int) -> Layout:
        """The layout for those levels, if it is within the limits for that many rows."""
        _check_levels(self.model, self.outcomes, [outcome.used.sum() for outcome in outcomes])
        emptied = {name: column.take([]) for name, column in self.cases.covariates.items()}
        layout = Layout(self.model, tuple(outcomes), emptied, self.codings)
        layout.check_size(rows)
        check_names(layout)
        return layout


def code_rows(
    model: Model,
    frame: Frame,
    weights: Mapping[str, Numbers],
    required: Mapping[str, Column] | None = None,
    with_outcomes: bool = True,
    one_dataset: bool = False,
) -> CodedRows:
    """`required` are further columns that a row must have."""
    required = required or {}
    unused = tuple(name for name in frame.names if name not in weights and name not in required)
    parsed, labels = formulas.parse(model, unused), {}
    if with_outcomes:
        for name, margin in zip(parsed.outcomes, model.margins, strict=True):
            labels[name] = read_outcome(frame, name, margin.levels)
    variables = formulas.variables(parsed.sides, frame)
    grouping = {name: read_labels(name, frame.series(name)) for name in parsed.grouping}
    cases = complete_cases(frame, variables, labels, weights, {**required, **grouping})
    # Each side checks its own size before it is coded. Their total needs a count beforehand.
    if sum(bool(side.terms) + bool(side.nominal) for side in parsed.sides) > 1:
        counts = [2] * len(parsed.outcomes)
        if one_dataset and with_outcomes:
            counts = [numeric_levels("", each)[0].used().sum() for each in cases.outcomes]
            _check_levels(model, parsed.outcomes, counts)
        check_size(parsed.sides, counts, cases.covariates, cases.size)
    try:
        sides = [code(side, cases.covariates, cases.size) for side in parsed.sides]
    except UndefinedRowsError as error:
        raise error.at(error.rows, cases.rows) from None
    codings, coded = zip(*sides, strict=True)
    notes = [*parsed.notes, *cases.notes, *_constant_notes(codings), *_reference_notes(codings)]
    bars = [coding for coding in codings if coding.side.bar]
    _check_bars(bars, len(parsed.outcomes))
    groups = {
        bar.name: combinations({name: grouping[name] for name in bar.factor}, cases.rows)
        for bar in (coding.side.bar for coding in bars)
        if bar
    }
    columns = pooled_columns(codings, coded, cases.size, groups)
    return CodedRows(model, parsed.outcomes, cases, codings, columns, notes, groups)


def _check_bars(codings: Sequence[Coding], outcomes: int) -> None:
    named = []
    for coding in codings:
        bar = coding.side.bar
        assert bar is not None
        if coding.categorical and not bar.intercept:
            raise ModelError(
                f"A factor's random slopes need the intercept beside them: drop the 0 from the "
                f"effects of {bar.name!r}, or code the levels as columns of your own."
            )
        slopes = [name for term in coding.side.terms for name in coding.columns.get(term, ())]
        named += [(bar, name) for name in ["Intercept"] * bar.intercept + slopes]
    check_effects(named, outcomes)


def build(
    model: Model,
    frame: Frame,
    weights: Mapping[str, Numbers],
    required: Mapping[str, Column] | None = None,
    levels: Sequence[pd.Index] | None = None,
) -> Design:
    """With the outcomes' `levels`, the frame's own outcomes are not read, and y is all missing."""
    coded = code_rows(model, frame, weights, required, levels is None, one_dataset=True)
    cases, notes, outcomes, codes = coded.cases, list(coded.notes), [], []
    for i, name in enumerate(coded.outcomes):
        if levels is None:
            labels, on_rounding = numeric_levels(name, cases.outcomes[i])
            outcome, on_unused = observed(name, labels)
            notes += on_rounding + on_unused
            codes.append(outcome.codes(labels))
        else:
            outcome = Outcome(name, levels[i], np.ones(len(levels[i]), bool))
            codes.append(np.full(cases.size, len(levels[i]), np.int32))
        outcomes.append(outcome)
    layout = coded.layout(outcomes, cases.size)
    x = [coded.columns[i] for i in layout.structure.columns]
    return Design(
        layout,
        frame,
        cases.rows,
        cases.covariates,
        x,
        np.stack(codes),
        cases.weights,
        notes,
        coded.groups,
    )


def _check_levels(model: Model, names: Sequence[str], counts: Sequence[int]) -> None:
    for margin, name, count in zip(model.margins, names, counts, strict=True):
        if margin.nominal:
            limits.check_nominal(name, count)
    if isinstance(model, GlobalOdds):
        per_pair = model.association.baseline == "free" or bool(model.association.nominal)
        limits.check_pair(names, counts, per_pair)


def _constant_notes(codings: Sequence[Coding]) -> list[str]:
    empty = [term for c in codings for term in c.side.terms if not c.columns.get(term)]
    names = dict.fromkeys(map(formulas.label, empty))
    return [f"{name!r} is constant in the rows used and was dropped." for name in names]


def _reference_notes(codings: Sequence[Coding]) -> list[str]:
    notes = []
    for coding in codings:
        kinds = [*coding.side.scored, ("nominal", coding.side.nominal)]
        for role, terms in kinds:
            for term in terms:
                free = {*terms, *coding.side.nominal}
                if held := [formulas.label(t) for t in coding.side.margins(term) if t not in free]:
                    notes.append(
                        f"{formulas.label(term)!r} is a {role} term and its margins are not, so "
                        f"the model depends on origins and reference levels. To avoid that, add "
                        f"{listed(held)} to {role}=."
                    )
    return notes
