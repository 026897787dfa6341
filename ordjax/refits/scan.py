"""`scan`: a fit, and each of many candidate columns added to it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.candidates import read_candidates
from ordjax.design.matrix import Matrix
from ordjax.errors import DataError, ModelError, checks_keywords, choose, warn
from ordjax.fitting.fitted import Fitted
from ordjax.inference.hypotheses import TESTS
from ordjax.refits.progress import with_progress
from ordjax.refits.refit_scan import RefitScan
from ordjax.refits.scan_model import ScanModel
from ordjax.refits.scan_table import Columns, counted, with_few_groups
from ordjax.refits.score_scan import ScoreScan


@checks_keywords
def scan(
    fit: Fitted | Sequence[Fitted] | Mapping[Any, Fitted],
    candidates: Any,
    test: str = "score",
    *,
    term: str = "proportional",
    interaction: str | None = None,
    part: str | None = None,
    chunked: bool = False,
    progress: bool | None = None,
) -> Any:
    """Test each of many columns as one more term of a fitted model.

    Args:
        fit: The model without the candidates. Any penalty is left out. A list or a mapping of
            fits to one frame, as of several outcomes, shares one pass over the candidates.
        candidates: With a row per row of the fit's frame and a column per candidate: a frame, an
            array, anything sliced like one (a memory map, zarr, h5py), a sparse matrix, or an
            iterator of blocks of columns. NaN is missing, and so is a masked value.
        test: "wald" and "lr" (likelihood ratio) refit to the rows that have the candidate.
            "score" needs no refit, unless a candidate's gaps are related to the outcome.
        term: "proportional", or "trend" to test a slope and its trend together.
        interaction: A term of the model. Its product with the candidate is then tested, beside
            the candidate.
        part: For two outcomes, the one that gets the candidate, or "association".
        chunked: Return an iterator of tables, a chunk of candidates at a time.
        progress: Show a progress bar. By default it appears after two seconds.

    Returns:
        A frame with a row per candidate, or per outcome and candidate: the `estimate` and its
        `se`; the chi-square `statistic`, its `df`, `p` and `minus_log10_p`; the candidate's `n`,
        `mean` and number of `missing` values; `firth`, which is true where that estimate stands in
        for an infinite one; and a `status`. The score test adds `saddlepoint`, which is true where
        `p` is not the chi-square's own.
    """
    choose("test", test, TESTS)
    choose("term", term, ["proportional", "trend"])
    fits = _named(fit)
    for pooled in (each for each in fits.values() if each.imputations):
        pooled.require_maximum("A scan")
    count, blocks = read_candidates(next(iter(fits.values())).design.frame, candidates)
    scanners = {
        name: _Scanner(each, ScanModel.of(each, part, term, interaction), test, count)
        for name, each in fits.items()
    }
    tables = (
        (name, table)
        for block in blocks
        for name, scanner in scanners.items()
        for table in scanner.tables(block)
    )
    total, unit = count and count * len(fits), "candidates"
    done = with_progress(tables, total, progress, lambda each: len(each[1]), unit)
    if isinstance(fit, Fitted):
        alone = (table for _, table in done)
        return alone if chunked else pd.concat(alone)
    if chunked:
        return (pd.concat({name: table}, names=["outcome"]) for name, table in done)
    every = list(done)
    joined = {key: pd.concat(table for name, table in every if name == key) for key in fits}
    return pd.concat(joined, names=["outcome"])


def _named(given: Any) -> dict[Any, Fitted]:
    """Fits to one frame. Those of a list are known by their outcomes, or else by their numbers."""
    fits = [given]
    if isinstance(given, Mapping | list | tuple):
        fits = list(given.values() if isinstance(given, Mapping) else given)
    if not (fits and all(isinstance(fit, Fitted) for fit in fits)):
        raise ModelError("A scan needs a fit from oj.fit, or a list or a mapping of them.")
    if not all(fit.design.frame.index.equals(fits[0].design.frame.index) for fit in fits):
        raise DataError(
            "Fits that share a scan must be to frames with the same rows. Fit each to the whole "
            "frame, with NaN where its outcome is missing."
        )
    names: list[Any] = [", ".join(o.name for o in fit.layout.outcomes) for fit in fits]
    names = names if len(set(names)) == len(fits) else list(range(len(fits)))
    return dict(zip(given if isinstance(given, Mapping) else names, fits, strict=True))


class _Scanner:
    """One fit's tests."""

    def __init__(self, fit: Fitted, model: ScanModel, test: str, count: int | None) -> None:
        if test == "lr":
            model.fit.require_maximum("A likelihood ratio scan")
        # At a variance of zero the gradient is still zero, as a score test needs.
        singular = fit.design.groups and not model.fit.constrained
        if test == "score" and model.fit.status == "boundary" and not singular:
            test = "wald" if fit.sampling.robust else "lr"
            warn(f"The fit is on the boundary, so each candidate is refitted, with test={test!r}.")
        self._fit, self._model, self._test, self._count = fit, model, test, count
        self._scores = ScoreScan(model) if test == "score" else None
        self._refits = RefitScan(model)
        self._job = lru_cache(2)(self._refits.job)

    def tables(self, block: Matrix) -> Iterator[pd.DataFrame]:
        count = len(block.index)
        if (scores := self._scores) is not None:

            def scored(which: range, device: Any) -> pd.DataFrame:
                return self._table(block, partial(scores.tests, device=device), which)

            return self._model.added.map(scored, count)
        job, guess = self._job(self._count or count)
        tests = partial(self._refits.tests, job, guess, self._test)
        return job.map(partial(self._table, block, tests), range(count))

    def _table(
        self, block: Matrix, test: Callable[[np.ndarray], Columns], which: range
    ) -> pd.DataFrame:
        """The rows of some candidates, from a test of their values."""
        fit, used = self._fit, self._model.fit.design
        values = block.numbers(which, used.rows)
        with np.errstate(all="ignore"):
            columns = test(values)
            if used.groups:
                df = self._model.between_df(values, self._test)
                with_few_groups(columns, len(self._model.labels), df)
            if used.size < fit.design.size:
                columns |= counted(fit, block.numbers(which, fit.design.rows))
        for i in np.flatnonzero(~np.isfinite(columns["mean"])):
            if np.isinf(block.numbers(which[i : i + 1], fit.design.rows)).any():
                raise DataError(
                    f"The candidate {block.index[which[i]]!r} has infinite values. Correct them, "
                    "or make them missing."
                )
        last = {name: columns.pop(name) for name in ("n", "mean", "missing", "status")}
        return pd.DataFrame(
            columns | last, block.index[which.start : which.stop].rename("candidate")
        )
