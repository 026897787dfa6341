"""Reading the columns of pandas and polars frames as numbers or labels."""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.errors import DataError, listed, suggestion

_NUMBER_LIKE = {"integer", "floating", "mixed-integer-float", "decimal", "empty"}


class Numbers(NamedTuple):
    """A column as float64, with NaN where missing."""

    values: np.ndarray
    kind: str = "number"
    """"number", "boolean", "date" (days since 1970) or "duration" (days)."""

    def take(self, rows: Any) -> Numbers:
        return Numbers(self.values[rows], self.kind)

    def missing(self) -> np.ndarray | None:
        # A sum is the quickest look at a long column, and is finite unless something is amiss.
        with np.errstate(all="ignore"):
            return None if np.isfinite(self.values.sum()) else np.isnan(self.values)


class Labels(NamedTuple):
    """A column as codes into its levels, with -1 where missing."""

    codes: np.ndarray
    levels: pd.Index
    kind: str
    """"ordered" or "categorical" if the frame says so, else "text" or "number"."""
    respelt: bool = False
    """Were labels merged that differed only in their Unicode form?"""

    def take(self, rows: Any) -> Labels:
        return self._replace(codes=self.codes[rows])

    def missing(self) -> np.ndarray | None:
        return self.codes < 0 if self.codes.min(initial=0) < 0 else None

    def used(self) -> np.ndarray:
        return _occurring(self.codes, len(self.levels))

    def recoded(self, levels: pd.Index) -> Labels:
        """The same values as codes into other levels; those not among them become missing."""
        if levels is self.levels or levels.equals(self.levels):
            return self
        return self._moved(levels.get_indexer(self.levels), levels)

    def as_categorical(self) -> pd.Categorical:
        return pd.Categorical.from_codes(self.codes, self.levels, ordered=self.kind == "ordered")

    def merged(self, values: pd.Index, sort: bool = False) -> Labels:
        """With a new value for each level, of which equal ones become one level."""
        return self._moved(*values.factorize(sort=sort))

    def _moved(self, positions: np.ndarray, levels: pd.Index) -> Labels:
        codes = np.append(positions, -1).astype(np.int32)[self.codes]
        return self._replace(codes=codes, levels=levels)


Column = Numbers | Labels


class Frame:
    """The caller's data, which is only ever read.

    With `keep`, a column is copied when it is first read. The caller may hold its memory as a
    NumPy array, whose edits neither pandas nor polars would notice.
    """

    data: Any

    def __init__(self, data: Any, keep: bool = False) -> None:
        self._copies: dict[str, pd.Series | np.ndarray] | None = {} if keep else None
        if isinstance(data, Frame):
            data, self._copies = data.data, data._copies
        elif isinstance(data, Mapping):
            try:
                data = pd.DataFrame(data, index=None if any(map(np.ndim, data.values())) else [0])
            except ValueError as error:
                raise DataError(f"The columns do not make a frame: {error}.") from None
        elif _is_polars(data) and hasattr(data, "lazy"):
            data = data.lazy().collect()
        elif isinstance(data, pd.DataFrame):
            # Copy-on-write shields this from the caller's edits. Plain labels are quick to look up.
            labels = pd.Index(data.columns.tolist(), object, tupleize_cols=False)
            data = data.set_axis(labels, axis=1)
        else:
            library = type(data).__module__.partition(".")[0].replace("builtins", "Python")
            remedy = "Convert it to pandas; for arrays, see ordjax.core."
            if isinstance(data, pd.Series):
                remedy = "For one row, pass row.to_dict()."
            raise DataError(
                "data must be a pandas or polars DataFrame, a polars LazyFrame or a mapping of "
                f"columns, not {library}'s {type(data).__name__}. {remedy}"
            )
        self.data = data
        keys = data.columns.tolist() if isinstance(data, pd.DataFrame) else data.columns
        self._keys = {str(key): key for key in keys}

    def __len__(self) -> int:
        return len(self.data)

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._keys)

    @property
    def index(self) -> pd.Index:
        return self.data.index if isinstance(self.data, pd.DataFrame) else pd.RangeIndex(len(self))

    def series(self, name: str) -> pd.Series:
        if isinstance(held := self._held(name), np.ndarray):
            return pd.Series(held, self.index, name=self._keys[name], copy=False)
        return held

    def covariate(self, name: str) -> Column:
        held = self._held(name)
        return Numbers(held) if isinstance(held, np.ndarray) else read(name, held)

    def _held(self, name: str) -> pd.Series | np.ndarray:
        """Floats are kept as an array, whose copy takes a tenth of the time of a short series."""
        if self._copies is None:
            return self._read(name)
        if name not in self._copies:
            if (series := self._read(name)).dtype == np.float64:
                self._copies[name] = values = series.to_numpy().copy()
                values.flags.writeable = False
            else:
                self._copies[name] = series.copy()
        return self._copies[name]

    def series_at(self, position: int) -> pd.Series:
        if isinstance(self.data, pd.DataFrame):
            return self.data.iloc[:, position]
        return _from_polars(self.data.to_series(position))

    def take(self, names: Iterable[str], rows: np.ndarray, others: dict[str, Any]) -> Frame:
        """Some rows of some columns, beside `others` that have just those rows."""
        columns = {name: self.series(name).array.take(rows) for name in names}
        return Frame(pd.DataFrame(columns | others, self.index[rows], copy=False))

    def _read(self, name: str) -> pd.Series:
        if name not in self:
            raise DataError(f"The data have no column {name!r}. {suggestion(name, self.names)}")
        column = self.data[self._keys[name]]
        if isinstance(column, pd.DataFrame):
            raise DataError(
                f"The data have {column.shape[1]} columns named {name!r}. Rename or drop all but "
                "one."
            )
        return column if isinstance(column, pd.Series) else _from_polars(column)

    def columns(self) -> dict[str, pd.Series]:
        return {name: self.series(name) for name in self.names}

    def aligned(self, values: Any, role: str) -> tuple[str, pd.Series]:
        """The name and values of an argument that names a column or has a value per row."""
        if isinstance(values, str):
            return values, self.series(values)
        if np.ndim(values) != 1 or len(values) != len(self):
            raise DataError(
                f"{role} must name a column or have a value for each of the {len(self):,} rows, "
                f"but has shape {np.shape(values)}."
            )
        self.check_index(values, role)
        series = (_from_polars(values) if _is_polars(values) else pd.Series(values)).copy()
        name = str(series.name or role)
        # Values computed from a column inherit its name, and must not pass for that column.
        if name in self and not self.series(name).array.equals(series.array):
            name = f"{role}="
        return name, series

    def check_index(self, values: Any, role: str) -> None:
        if not isinstance(self.data, pd.DataFrame):
            return
        if isinstance(values, pd.Series | pd.DataFrame) and not values.index.equals(self.index):
            raise DataError(
                f"The index of {role} differs from the data's. Reindex it, or pass "
                ".to_numpy() to match the rows by position."
            )


def _is_polars(value: Any) -> bool:
    return type(value).__module__.startswith("polars")


def _from_polars(column: Any) -> pd.Series:
    """Convert without pyarrow, which polars does not require."""
    if hasattr(column.dtype, "categories") and type(column.dtype).__name__ == "Enum":
        codes = column.to_physical().cast(int).fill_null(-1).to_numpy()
        levels = column.dtype.categories.to_list()
        values: Any = pd.Categorical.from_codes(codes, levels, ordered=True)
    else:
        values = column.to_numpy()
    return pd.Series(values, name=column.name, copy=False)


def read(name: str, series: pd.Series) -> Column:
    """A covariate: numbers if it holds numbers, booleans or times, and else labels."""
    if series.dtype == np.float64:
        return Numbers(series.to_numpy())
    kind = _kind(series)
    if kind in ("number", "boolean"):
        return Numbers(series.to_numpy(float, na_value=np.nan), kind)
    if kind in ("date", "duration"):
        if kind == "date":
            elapsed = pd.to_datetime(series, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
        else:
            elapsed = pd.to_timedelta(series)
        return Numbers((elapsed / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan), kind)
    return read_labels(name, series)


def read_numbers(name: str, series: pd.Series) -> Numbers:
    column = read(name, series)
    if isinstance(column, Labels):
        raise DataError(
            f"Column {name!r} must hold numbers, but holds text or categories such as "
            f"{listed(column.levels, 3)}. Convert it with pd.to_numeric."
        )
    return column


def read_labels(name: str, series: pd.Series) -> Labels:
    """Any column as levels, which are sorted unless the frame declares them."""
    if isinstance(series.dtype, pd.ArrowDtype) and hasattr(series.dtype.pyarrow_dtype, "ordered"):
        series = series.array.__arrow_array__().to_pandas()
    if isinstance(series.dtype, pd.CategoricalDtype):
        declared: Any = series.array
        codes, levels = declared.codes.astype(np.int32), declared.categories
        kind = "ordered" if declared.ordered else "categorical"
    else:
        kind = "text" if _kind(series) == "text" else "number"
        try:
            codes, levels = _factorize(series)
        except TypeError:
            raise DataError(
                f"Column {name!r} holds values such as {series.iloc[0]!r}, not single numbers or "
                "labels."
            ) from None
    if levels.dtype == object and levels.inferred_type == "bytes":
        levels = levels.str.decode("utf-8", "backslashreplace")
    labels = Labels(codes.astype(np.int32, copy=False), plain_levels(levels), kind)
    if labels.levels.dtype.kind == "O":
        # SAS, SPSS and Stata write a missing text as a blank one.
        blank = [isinstance(level, str) and not level.strip() for level in labels.levels.tolist()]
        return _composed(labels.recoded(labels.levels[~np.array(blank, bool)]))
    return labels.recoded(labels.levels.dropna()) if labels.levels.hasnans else labels


def composed(label: Any) -> Any:
    """Text in Unicode's composed form. An accent may be a character of its own, as macOS has it."""
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def _composed(labels: Labels) -> Labels:
    """The labels with those that are one text in two Unicode forms as one."""
    spellings = labels.levels.tolist()
    if (texts := list(map(composed, spellings))) == spellings:
        return labels
    merged = labels.merged(pd.Index(texts), sort=labels.kind == "text")
    return merged._replace(respelt=len(merged.levels) < len(texts))


def _occurring(codes: np.ndarray, count: int) -> np.ndarray:
    """Which of the codes from zero occur. A thin sample usually shows that all do."""
    occurs = np.zeros(count + 1, bool)
    occurs[codes[:: len(codes) // (1000 + 8 * count) + 1]] = True
    if not occurs[:-1].all():
        occurs[codes] = True
    return occurs[:-1]


def _factorize(series: pd.Series) -> tuple[np.ndarray, pd.Index]:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind == "i" and len(series):
        values = series.to_numpy()
        lowest, highest = int(values.min()), int(values.max())
        # Small integers are their own codes, which is several times quicker than hashing them.
        if highest - lowest < min(4 * len(values), 2**31):
            codes = np.empty(len(values), np.int32)
            np.subtract(values, lowest, out=codes, dtype=np.int64, casting="unsafe")
            occurs = _occurring(codes, highest - lowest + 1)
            codes = codes if occurs.all() else (occurs.cumsum() - 1)[codes]
            return codes, pd.Index(np.flatnonzero(occurs) + lowest)
    return series.factorize(sort=True)


def plain_levels(levels: pd.Index) -> pd.Index:
    """Levels in NumPy's types, and whole numbers as integers whatever a missing value made them."""
    if not isinstance(levels.dtype, np.dtype) or levels.dtype == object:
        levels = pd.Index(levels.tolist())
    if levels.dtype == object and levels.inferred_type == "decimal":
        levels = levels.astype(float)
    if levels.dtype.kind == "f":
        values = levels.to_numpy()
        if (abs(values) < 2**53).all() and (values == values.round()).all():
            return levels.astype(np.int64)
    return levels


def _kind(series: pd.Series) -> str:
    if isinstance(series.dtype, pd.CategoricalDtype):
        return "text"
    letter, name = series.dtype.kind, str(series.dtype)
    inferred = pd.api.types.infer_dtype(series) if series.dtype == object else ""
    if letter in "iuf" or inferred in _NUMBER_LIKE or name.startswith(("decimal", "null")):
        return "number"
    if letter == "b" or inferred == "boolean":
        return "boolean"
    if letter == "M" or inferred in ("date", "datetime", "datetime64"):
        return "date"
    return "duration" if letter == "m" or inferred.startswith("timedelta") else "text"
