"""`scan`: one fit, and each of many candidate columns added to it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ordjax.errors import DataError, ModelError, checks_keywords, choose
from ordjax.fitting.added_columns import AddedColumns
from ordjax.fitting.extension import Extension, extend
from ordjax.fitting.fitted import Fitted
from ordjax.inference.hypotheses import TESTS
from ordjax.refits.matrices import Matrix
from ordjax.refits.progress import with_progress
from ordjax.refits.refit_scan import RefitScan
from ordjax.refits.score_scan import score_tests


@checks_keywords
def scan(
    fit: Fitted,
    candidates: Any,
    test: str = "score",
    *,
    term: str = "proportional",
    part: str | None = None,
    chunked: bool = False,
    progress: bool | None = None,
) -> Any:
    """Test each of many columns as one more term of a fitted model.

    Args:
        fit: The model without the candidates.
        candidates: A frame or array, memory-mapped if need be, with a row per row of the fit's
            frame and a column per candidate. NaN is missing, and so is a masked value.
        test: "wald" and "lr" (likelihood ratio) refit to the rows that have the candidate.
            "score" needs no refit, unless a candidate's gaps are related to the outcome.
        term: "proportional", or "trend" to test a slope and its trend together.
        part: For two outcomes, the one that gets the candidate, or "association".
        chunked: Return an iterator of tables, a chunk of candidates at a time.
        progress: Show a progress bar. By default it appears after two seconds.

    Returns:
        A frame with a row per candidate: the chi-square `statistic`, its `df` and `p`, the number
        of `missing` values and a `status`. Refits add the estimates and their standard errors. The
        score test adds `saddlepoint`, which is true where `p` is not the chi-square's own.
    """
    choose("test", test, TESTS)
    choose("term", term, ["proportional", "trend"])
    fit.require_maximum("A scan")
    number = fit.layout.part(part, association=True)
    matrix = Matrix(fit.design.frame, candidates, "candidates")
    if term == "trend" and number < 2 and fit.likelihood.levels[number] < 3:
        raise ModelError("A trend needs an outcome with three levels or more.")
    if test == "score" and fit.status != "converged":
        raise ModelError(
            f"A score test needs an ordinary maximum, and this fit is {fit.status!r}. Use "
            'test="lr".'
        )
    roles = ("slope", "trend") if term == "trend" else ("slope",)
    tables = _tables(fit, extend(fit, number, "the candidate", 1, roles), matrix, test)
    tables = with_progress(tables, len(matrix.index), progress, unit="candidates")
    return tables if chunked else pd.concat(tables)


def _table(
    fit: Fitted, matrix: Matrix, which: range, test: Callable[[np.ndarray], dict[str, np.ndarray]]
) -> pd.DataFrame:
    """The rows of some candidates, from a test of their values."""
    values = matrix.numbers(which, fit.design.rows)
    with np.errstate(all="ignore"):
        columns = test(values)
    for i in np.flatnonzero(np.isnan(columns["statistic"])):
        if np.isinf(values[:, i]).any():
            raise DataError(
                f"The candidate {matrix.index[which[i]]!r} has infinite values. Correct them, or "
                "make them missing."
            )
    return pd.DataFrame(columns, matrix.index[which.start : which.stop].rename("candidate"))


def _tables(fit: Fitted, wider: Extension, matrix: Matrix, test: str) -> Iterator[pd.DataFrame]:
    refits, count = RefitScan(fit, wider), len(matrix.index)
    if test == "score":
        added = AddedColumns(fit, wider)

        def scored(which: range, device: Any) -> pd.DataFrame:
            return _table(fit, matrix, which, partial(score_tests, added, refits, device=device))

        return added.map(scored, count)
    ordinary = fit.status == "converged" and not fit.layout.many_levels
    job = refits.job(count)
    tests = partial(
        refits.tests, job, test, AddedColumns(fit, wider).first_step() if ordinary else None
    )
    return job.map(lambda which: _table(fit, matrix, which, tests), range(count))
