"""Coding transforms and interactions with formulaic, whose quirks are dealt with here."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import product
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec
from formulaic.errors import FormulaicError
from formulaic.materializers import PandasMaterializer
from formulaic.materializers.types import EvaluatedFactor, ScopedFactor
from formulaic.parser.types import Factor, Term
from formulaic.transforms import TRANSFORMS, C
from formulaic.utils.stateful_transforms import stateful_eval, stateful_transform

from ordjax.design import limits
from ordjax.design.expressions import alias, unaliased, with_aliases
from ordjax.design.formulas import check_names_differ, names_read
from ordjax.design.frames import Column, Labels, read_labels
from ordjax.errors import DataError, OrdjaxError, listed

_INTERCEPT = Term([Factor("1  # the intercept, not a column named 1", eval_method="literal")])


def materialise(
    terms: list[Term], data: Mapping[str, Column], rows: int, trained: ModelSpec | None
) -> tuple[ModelSpec, dict[str, np.ndarray]]:
    """formulaic's record, whose first term is the intercept, and the columns (rows,) by name."""
    if trained and trained.structure and len(terms) + 1 < len(trained.structure):
        structure = [each for each in trained.structure if each.term in (_INTERCEPT, *terms)]
        trained = trained.update(formula=_spec(terms).formula, structure=structure)
    materialiser = _Materialiser(terms, data, rows, trained)
    with _explained():
        matrix: Any = materialiser.get_model_matrix(trained or _spec(terms))
    coded = {name: np.asarray(column, float) for name, column in matrix.__wrapped__.items()}
    return matrix.model_spec, coded


def count_columns(terms: list[Term], data: Mapping[str, Column], rows: int) -> dict[Term, int]:
    """Each term's number of columns. No basis, dummy or product is computed."""
    with _explained():
        return _Counter(terms, data, rows).count(_spec(terms))


def evaluate(expression: str, data: Mapping[str, Column], trained: ModelSpec | None) -> np.ndarray:
    """The numbers that a part of a trained term stands for."""
    term, rows = Term([Factor(expression, eval_method="python")]), len(next(iter(data.values()))[0])
    with _explained():
        values, _ = _Materialiser([term], data, rows)._evaluate(
            expression, {}, trained or _spec([])
        )
    return np.asarray(values, float)


def check_seen(name: str, levels: pd.Index, trained: pd.Index) -> None:
    """Refuse levels that the fit has not seen. formulaic would take them for the first."""
    if len(unseen := levels[trained.get_indexer(levels) < 0]):
        raise DataError(
            f"{name!r} has values that the fit has not seen: {listed(unseen)}. "
            f"Its levels are {listed(trained, 12)}."
        )


def _spec(terms: list[Term]) -> ModelSpec:
    formula: Any = Formula([_INTERCEPT, *terms], _ordering="none")
    return ModelSpec(formula, na_action="ignore", output="numpy")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):  # The columns are checked later, by name.
            yield
    except FormulaicError as error:
        if isinstance(error.__cause__, OrdjaxError):
            raise error.__cause__ from None
        raise DataError(
            f"{unaliased(str(error))} Formulas can use the data's columns, formulaic's transforms "
            "and np."
        ) from error


def _for_formulaic(column: Column) -> pd.Categorical | np.ndarray:
    if isinstance(column, Labels):
        ordered = column.kind == "ordered"
        return pd.Categorical.from_codes(column.codes, column.levels, ordered=ordered)
    return column.values.astype(bool) if column.kind == "boolean" else column.values


def _factor(values: Any, *args: Any, levels: Any = None, **keywords: Any) -> Any:
    """formulaic's C(), with whole numbers named as such, and no value coded as another."""
    series = pd.Series(getattr(values, "__wrapped__", values))
    labels = read_labels(str(series.name), series)
    used = labels.levels[labels.used()]
    if (labels.codes < 0).any() or (levels is not None and not used.isin(levels).all()):
        odd = listed(used.difference(levels)) if levels is not None else "missing values"
        raise DataError(
            f"C({series.name}) has values outside its levels: {odd}. Add them, or leave those "
            "rows out."
        )
    categories = pd.Series(_for_formulaic(labels.recoded(used)))
    if levels is not None:
        categories = categories.cat.set_categories(levels)
    return C(categories, *args, levels=levels, **keywords)


def _nan_outside(spline: Callable[..., Any]) -> Callable[..., Any]:
    """A fitted spline that is NaN outside its range, where formulaic would refuse every row."""

    @stateful_transform
    def basis(x: Any, *args: Any, _state: Any = None, **keywords: Any) -> Any:
        try:
            return spline(x, *args, _state=_state, **keywords)
        except ValueError:
            if "knots" not in _state:
                raise
        inside = np.clip(np.nan_to_num(x), _state["lower_bound"], _state["upper_bound"])
        columns = spline(inside, *args, _state=_state, **keywords)
        for column in columns.values():
            column[np.asarray(inside != x)] = np.nan
        return columns

    return basis


_SPLINES = {name: _nan_outside(TRANSFORMS[name]) for name in ("bs", "cr", "cs", "cc")}


class _Materialiser(PandasMaterializer):
    """Keeps columns apart from functions, loses none to its name, and does not stack them."""

    INTERFACE_EXPLICIT_OVERRIDES = False

    def __init__(
        self,
        terms: list[Term],
        data: Mapping[str, Column],
        rows: int,
        trained: ModelSpec | None = None,
    ) -> None:
        needed = names_read(factor for term in terms for factor in term.factors)
        columns = {
            name: pd.Series(_for_formulaic(data[name]), name=name, copy=False)
            for name in needed
            if name in data
        }
        super().__init__(columns)
        self.rows = rows
        self.trained = trained
        self.coded_names: list[str] = []
        self.namespace = TRANSFORMS | {
            **_SPLINES,
            "offset": lambda x: x,
            "C": _factor,
            "Q": columns.__getitem__,
        }
        self.namespace |= {alias(name): column for name, column in columns.items()}

    def _init(self) -> None:
        """The columns stay a dict, which is quicker to make and to read than a frame."""

    @property
    def nrows(self) -> int:
        return self.rows

    def _evaluate(self, expr: str, metadata: Any, spec: ModelSpec) -> tuple[Any, set[Any]]:
        source = with_aliases(expr, self.data)
        return stateful_eval(source, self.namespace, {}, spec.transform_state, spec), set()

    def _is_categorical(self, values: Any) -> bool:
        # formulaic would try to multiply the text that np.where returns.
        text = isinstance(values, np.ndarray) and values.dtype.kind == "U"
        return text or super()._is_categorical(values)

    def _build_model_matrix(self, spec: ModelSpec, drop_rows: Sequence[int]) -> Any:
        self.check_lengths()
        for name, (kind, state) in self.trained.encoder_state.items() if self.trained else ():
            if kind is Factor.Kind.CATEGORICAL and name in self.factor_cache:
                levels = pd.Series(self.factor_cache[name].values.__wrapped__).unique()
                check_seen(name, pd.Index(list(levels)), pd.Index(state["categories"]))
        return super()._build_model_matrix(spec, drop_rows)

    def check_lengths(self) -> None:
        for name, factor in self.factor_cache.items():
            values = factor.values.__wrapped__
            for column in values.values() if isinstance(values, dict) else [values]:
                constant = factor.metadata.kind is Factor.Kind.CONSTANT
                if not constant and np.shape(column)[:1] != (self.nrows,):
                    raise DataError(
                        f"{name!r} must give a value for each of the {self.nrows:,} rows, and "
                        f"gives {np.size(column):,}. Compute it into a column first."
                    )

    def _flatten_encoded_evaled_factor(self, name: str, values: Any) -> dict[str, Any]:
        # formulaic would drop a level whose label starts with two underscores.
        if not isinstance(values, dict):
            return {name: values}
        pattern = values.__formulaic_metadata__.get_format()  # type: ignore[attr-defined]
        names = [pattern.format(name=name, field=field) for field in values]
        check_names_differ(names, "coded columns")
        return dict(zip(names, values.values(), strict=True))

    def _get_columns_for_term(
        self, factors: list[dict[str, Any]], spec: ModelSpec, scale: float = 1
    ) -> dict[str, np.ndarray]:
        """Every product of one column of each factor, the first factor's varying fastest."""
        products = {}
        for chosen in product(*(factor.items() for factor in reversed(factors))):
            names, columns = zip(*reversed(chosen), strict=True)
            self.coded_names.append(name := ":".join(names))
            products[name] = scale * reduce(np.multiply, map(np.asarray, columns))
        return products

    def _combine_columns(self, cols: Any, spec: ModelSpec, drop_rows: Sequence[int]) -> Any:
        check_names_differ(self.coded_names, "coded columns")
        return dict(cols[1:])


class _BasisWidth(Exception):
    """Ends the evaluation of a factor at a spline or polynomial, with its number of columns."""


def _stopping(width: Callable[..., int]) -> Callable[..., NoReturn]:
    def stop(x: Any, *args: Any, **keywords: Any) -> NoReturn:
        raise _BasisWidth(int(width(*args, **keywords)))

    return stop


def _b_spline_width(
    df: int | None = None, knots: Any = None, degree: int = 3, *_: Any, **__: Any
) -> int:
    return df or degree + (0 if knots is None else len(knots))


def _cubic_spline_width(df: int | None = None, knots: Any = None, *_: Any, **__: Any) -> int:
    """The fewest that there can be: cyclic and centred splines have fewer than natural ones."""
    return df or (0 if knots is None else len(knots))


_BASES = {
    "poly": _stopping(lambda degree=1, raw=False: degree),
    "bs": _stopping(_b_spline_width),
    **dict.fromkeys(["cr", "cs", "cc"], _stopping(_cubic_spline_width)),
}


class _Counter(_Materialiser):
    """Evaluates the factors with a placeholder for each basis, to count the terms' columns."""

    def count(self, spec: ModelSpec) -> dict[Term, int]:
        self.namespace |= _BASES
        for factor in (factor for term in spec.formula for factor in term.factors):
            self._evaluate_factor(factor, spec, set())
        self.check_lengths()
        full = {name: self._width(factor) for name, factor in self.factor_cache.items()}

        def width(factors: Sequence[ScopedFactor]) -> int:
            return math.prod(full[scoped.factor.expr] - scoped.reduced for scoped in factors)

        return {
            term: sum(width(part.factors) for part in parts)
            for term, parts in self._get_scoped_terms(spec.formula)
        }

    def _evaluate(self, expr: str, metadata: Any, spec: ModelSpec) -> tuple[Any, set[Any]]:
        try:
            return super()._evaluate(expr, metadata, spec)
        except _BasisWidth as basis:
            return np.broadcast_to(0.0, (self.nrows, *basis.args)), set()

    def _width(self, factor: EvaluatedFactor) -> int:
        """Its number of columns, before any is left out for the intercept."""
        values = factor.values.__wrapped__
        if factor.metadata.kind is Factor.Kind.CATEGORICAL:
            levels = len(pd.Categorical(values).categories)
            limits.check_factor(factor.expr, levels, self.nrows)
            return levels
        return len(values) if isinstance(values, dict) else math.prod(np.shape(values)[1:])
