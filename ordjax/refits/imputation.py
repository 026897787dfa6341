"""Multiple imputation: one model of several completed frames."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from ordjax.design.design import Design, build
from ordjax.design.frames import Frame, Numbers
from ordjax.design.weights import Weights
from ordjax.errors import DataError, checks_keywords, listed, warn
from ordjax.fitting.drawn import Drawn
from ordjax.fitting.pooling import PooledRows
from ordjax.fitting.settings import Settings
from ordjax.models import Model, as_model
from ordjax.penalties import Penalty
from ordjax.results import Fit
lazy from ordjax.fitting.survey import Survey


class Pooled(PooledRows, Fit):
    """A fit by Rubin's rules. Its `df_residual` is the least of its parameters' own."""

    def binary_fits(self, **_: Any) -> NoReturn:
        self.require_maximum("binary_fits")

    def leave_one_out(self) -> NoReturn:
        self.require_maximum("leave_one_out")

    def influence(self, standardize: bool = False) -> NoReturn:
        self.require_maximum("influence")


@checks_keywords
def fit_imputed(
    model: Model | str,
    frames: Iterable[Any],
    weights: Any = None,
    robust: bool = False,
    cluster: Any = None,
    constrain: bool = True,
    penalty: Penalty | None = None,
    *,
    fractional_weights: Any = None,
    sampling_weights: Any = None,
    survey: Survey | None = None,
) -> Fit:
    """Fit each of several completed copies of a frame, and pool the fits by Rubin's rules.

    Levels, centres and knots are found once, from all the copies together. The other arguments are
    those of `fit`, and apply to each copy.
    """
    each, given = _frames(frames), Weights.of(weights, fractional_weights, sampling_weights)
    drawn = [Drawn.read(frame, given, robust, cluster, survey) for frame in each]
    count, length = len(each), len(each[0])
    design = build(
        as_model(model),
        _stacked(each),
        _joined([one.weights for one in drawn]),
        _joined([one.required for one in drawn]),
    )
    edges = np.searchsorted(design.positions, length * np.arange(count + 1))
    if not np.diff(edges).all():
        raise DataError(f"Frame {np.diff(edges).argmin()} has no complete rows to fit.")
    rows = np.split(design.positions % length, edges[1:-1])
    _check_completed(design, rows, drawn)
    coefficients = design.layout.likelihood.on_covariates.sum()
    samplings, notes = zip(
        *(one.of_rows(own, coefficients) for one, own in zip(drawn, rows, strict=True)), strict=True
    )
    of_stack = [f"In all the imputations together: {note}" for note in design.notes]
    design = replace(design, notes=[*of_stack, *notes[0]])
    result = Pooled.of(design, edges, Settings(constrain, penalty), samplings)
    for message in result.notes[len(result.design.notes) :]:
        warn(message)
    return result


def _check_completed(design: Design, used: Sequence[np.ndarray], drawn: Sequence[Drawn]) -> None:
    """Refuse a frame that is incomplete in all the rows on which the other frames disagree.

    Up to four may be so by chance, where an imputed value decides whether a column applies.
    """
    if len(set(map(len, used))) == 1:
        return
    _, first, row = np.unique(every := np.concatenate(used), return_index=True, return_inverse=True)
    differs = np.any([each != each[first[row]] for each in (*design.x, *design.y)], axis=0)
    imputed = np.unique(every[differs])
    for number, (rows, one) in enumerate(zip(used, drawn, strict=True)):
        has_weight = all(column.values[imputed].any() for column in one.weights.values())
        if len(imputed) > 4 and has_weight and not np.isin(imputed, rows).any():
            raise DataError(
                f"Frame {number} has missing values wherever the others have imputed ones. If it "
                "is the data before imputation, leave it out."
            )


def _frames(given: Any) -> list[Frame]:
    if isinstance(given, pd.api.typing.DataFrameGroupBy):
        given = [part for _, part in given]
    given = list(given.values()) if isinstance(given, Mapping) else given
    several = isinstance(given, Iterable) and not hasattr(given, "columns")
    if not several or len(frames := [Frame(one) for one in given]) < 2:
        raise DataError(
            "frames must be a list of two completed frames or more. For imputations stacked in one "
            'frame, pass data.groupby("imputation").'
        )
    for number, frame in enumerate(frames):
        odd = sorted(set(frame.names) ^ set(frames[0].names))
        if odd or len(frame) != len(frames[0]):
            rows = f"has {len(frame):,} rows and frame 0 has {len(frames[0]):,}"
            fault = f"and frame 0 do not both have {listed(odd)}" if odd else rows
            raise DataError(
                f"The frames must be copies of one data set, but frame {number} {fault}."
            )
    return frames


def _stacked(frames: Sequence[Frame]) -> Frame:
    """One frame after another, with an index of imputation and row."""
    tables = [
        f.data if isinstance(f.data, pd.DataFrame) else pd.DataFrame(f.columns()) for f in frames
    ]
    stack = pd.concat(tables, keys=range(len(tables)), names=["imputation"])
    # concat drops a categorical type, and so the order of its levels, if the categories differ.
    for name in stack.columns[~stack.columns.duplicated(keep=False)]:
        types = [t[name].dtype for t in tables if isinstance(t[name].dtype, pd.CategoricalDtype)]
        if types and any(table[name].dtype != types[0] for table in tables):
            stack[name] = stack[name].astype(_common(name, types, stack[name]))
    return Frame(stack)


def _common(name: Any, types: list[pd.CategoricalDtype], values: pd.Series) -> pd.CategoricalDtype:
    """The type whose levels include all the others', in their order if they have one."""
    widest = max(types, key=lambda dtype: len(dtype.categories))
    for dtype in types:
        places = widest.categories.get_indexer(dtype.categories)
        if dtype.ordered and (np.diff(places, prepend=-1) <= 0).any():
            break
    else:
        if values.dropna().isin(widest.categories).all():
            return widest
    raise DataError(
        f"{name!r} has other categories in some of the frames. Give it the same type in all."
    )


def _joined(each: Sequence[Mapping[str, Any]]) -> dict[str, Numbers]:
    """Weights end to end; of labels, only where they are missing."""

    def numbers(column: Any) -> np.ndarray:
        return (
            column.values if isinstance(column, Numbers) else np.where(column.codes < 0, np.nan, 0)
        )

    columns = zip(*(one.values() for one in each), strict=True)
    return {
        name: Numbers(np.concatenate(list(map(numbers, parts))))
        for name, parts in zip(each[0], columns, strict=True)
    }
