"""Coding a predictor's terms as columns. formulaic's quirks are dealt with here."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec
from formulaic.errors import FormulaicError
from formulaic.materializers import PandasMaterializer
from formulaic.parser.types import Factor, Term
from formulaic.transforms import C

from ordjax.design import limits
from ordjax.design.formulas import ONE, Side, is_lookup, label, names_read
from ordjax.design.frames import Column, Labels, Numbers, read_labels
from ordjax.errors import DataError, OrdjaxError, listed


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
) -> tuple[Coding, dict[Term, list[np.ndarray]]]:
    """The columns of each term and offset, for data without missing values."""
    uses = Counter(factor.expr for factor in side.factors)
    names: dict[Term, list[str]] = {}
    values: dict[Term, list[np.ndarray]] = {}
    categorical, others = set(), []
    for term in side.terms + side.offsets:
        factor = term.factors[0]
        # A column that appears only by itself is quicker to code here, without copies.
        if len(term.factors) > 1 or not is_lookup(factor) or uses[factor.expr] > 1:
            others.append(term)
        elif isinstance(column := data[factor.expr], Numbers):
            names[term], values[term] = [factor.expr], [column.values]
        else:
            names[term] = [f"{factor.expr}[T.{level}]" for level in column.levels[1:]]
            limits.check_parameters({factor.expr: len(names[term])}, rows)
            values[term] = [column.codes == level for level in range(1, len(column.levels))]
            categorical.add(term)
    spec = None
    if others:
        spec, coded = _materialise(others, data, rows, trained and trained.spec)
        if checked:
            _check_defined(coded)
        for term, scoped, own in (spec.structure or [])[1:]:
            names[term] = own
            values[term] = [coded[name] for name in own]
            kinds = [spec.encoder_state[f.factor.expr][0] for s in scoped for f in s.factors]
            if Factor.Kind.CATEGORICAL in kinds:
                categorical.add(term)
    return Coding(side, names, spec, frozenset(categorical)), values


def _materialise(
    terms: list[Term], data: Mapping[str, Column], rows: int, trained: ModelSpec | None
) -> tuple[ModelSpec, dict[str, np.ndarray]]:
    needed = names_read(factor for term in terms for factor in term.factors)
    columns = {name: _for_formulaic(data[name]) for name in needed if name in data}
    frame = pd.DataFrame(columns, pd.RangeIndex(rows), copy=False)
    materializer = _Materializer(frame, context={"offset": lambda values: values, "C": _factor})
    materializer.trained = trained
    spec = trained or ModelSpec(
        Formula([ONE, *terms], _ordering="none"), na_action="ignore", output="numpy"
    )
    try:
        with np.errstate(all="ignore"):  # The columns are checked later, by name.
            matrix: Any = materializer.get_model_matrix(spec)
    except FormulaicError as error:
        if isinstance(error.__cause__, OrdjaxError):
            raise error.__cause__ from None
        raise DataError(
            f"{error} Formulas can use the data's columns, formulaic's transforms and np."
        ) from error
    coded = {name: np.asarray(column, float) for name, column in matrix.__wrapped__.items()}
    return matrix.model_spec, coded


def _check_length(name: str, values: Any, rows: int) -> None:
    for column in values.values() if isinstance(values, dict) else [values]:
        if np.shape(column)[:1] != (rows,):
            raise DataError(
                f"{name!r} must give a value for each of the {rows:,} rows, and gives "
                f"{np.size(column):,}. Compute it into a column first."
            )


def _check_defined(coded: Mapping[str, np.ndarray]) -> None:
    for name, column in coded.items():
        if bad := np.count_nonzero(~np.isfinite(column)):
            raise DataError(
                f"{name!r} is infinite or undefined in {bad:,} rows, as the logarithm of zero or "
                "of a negative number is. Change the transform, or leave those rows out."
            )


def _for_formulaic(column: Column) -> Any:
    if isinstance(column, Labels):
        ordered = column.kind == "ordered"
        return pd.Categorical.from_codes(column.codes, column.levels, ordered=ordered)
    return column.values.astype(bool) if column.kind == "boolean" else column.values


def _factor(values: Any, *args: Any, levels: Any = None, **keywords: Any) -> Any:
    """formulaic's C(), with whole numbers named as such, and no value coded as another."""
    series = pd.Series(getattr(values, "__wrapped__", values))
    labels = read_labels(str(series.name), series)
    found = labels.levels[labels.used()]
    if (labels.codes < 0).any() or (levels is not None and not found.isin(levels).all()):
        odd = listed(found.difference(levels)) if levels is not None else "missing values"
        raise DataError(
            f"C({series.name}) has values outside its levels: {odd}. Add them, or leave those "
            "rows out."
        )
    return C(pd.Series(_for_formulaic(labels.recoded(found))), *args, levels=levels, **keywords)


class _Materializer(PandasMaterializer):
    """Checks factors before they are coded, and returns the columns without stacking them."""

    INTERFACE_EXPLICIT_OVERRIDES = False
    trained: ModelSpec | None

    def _is_categorical(self, values: Any) -> bool:
        # formulaic would try to multiply the text that np.where returns.
        text = isinstance(values, np.ndarray) and values.dtype.kind == "U"
        return text or super()._is_categorical(values)

    def _build_model_matrix(self, spec: ModelSpec, drop_rows: Any) -> Any:
        widths = {}
        for name, factor in self.factor_cache.items():
            if factor.metadata.kind is not Factor.Kind.CONSTANT:
                _check_length(name, factor.values.__wrapped__, self.nrows)
            if factor.metadata.kind is Factor.Kind.CATEGORICAL:
                levels = pd.Series(factor.values.__wrapped__).unique()
                widths[name] = len(levels)
                if self.trained is None:
                    limits.check_factor(name, len(levels), self.nrows)
                elif name in self.trained.encoder_state:
                    seen = self.trained.encoder_state[name][1]["categories"]
                    check_seen(name, pd.Index(list(levels)), pd.Index(seen))
        sizes = {
            label(t): math.prod(max(1, widths.get(f.expr, 2) - 1) for f in t.factors)
            for t in spec.formula
        }
        limits.check_parameters(sizes, self.nrows)
        return super()._build_model_matrix(spec, drop_rows)

    def _combine_columns(self, cols: Any, spec: ModelSpec, drop_rows: Any) -> Any:
        return dict(cols)


def check_seen(name: str, levels: pd.Index, trained: pd.Index) -> None:
    """Refuse levels that the fit has not seen. formulaic would take them for the first."""
    if len(unseen := levels[trained.get_indexer(levels) < 0]):
        raise DataError(
            f"{name!r} has values that the fit has not seen: {listed(unseen)}. "
            f"Its levels are {listed(trained, 12)}."
        )
