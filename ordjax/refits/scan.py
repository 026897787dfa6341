"""`scan`: one fit, and each of many candidate columns added to it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd

from ordjax.backend import resources
from ordjax.backend.batch import Batch, select
from ordjax.backend.plan import are_cpus
from ordjax.errors import DataError, ModelError, checks_keywords, choose
from ordjax.estimation.solution import STATUS_NAMES, Estimator, Overrides, Solution
from ordjax.estimation.solve import solve
from ordjax.fitting.extension import Extension, extend
from ordjax.fitting.fitted import Fitted
from ordjax.inference.chi_square import TESTS, chi_square, likelihood_ratio, wald_statistics
from ordjax.refits.matrices import Matrix
from ordjax.refits.score_scan import ALIASED, CONSTANT, ScoreTest
from ordjax.refits.work import Chunk, chunks, run, with_progress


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
            frame and a column per candidate. NaN is missing.
        test: "score" needs no refit, and gives a missing value its candidate's mean. "wald" and
            "lr" (likelihood ratio) refit to the rows that have the candidate.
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
    number = fit.part(part, association=True)
    matrix = Matrix(fit.design.frame, candidates, "candidates")
    if term == "trend" and number < 2 and fit.likelihood.levels[number] < 3:
        raise ModelError("A trend needs an outcome with three levels or more.")
    if test == "score" and fit.status != "converged":
        raise ModelError(
            f"A score test needs an ordinary maximum, and this fit is {fit.status!r}. Use "
            'test="lr".'
        )
    wider = extend(fit, number, 1, ("slope", "trend") if term == "trend" else ("slope",))
    tables = _scored(fit, wider, matrix) if test == "score" else _refitted(fit, wider, matrix, test)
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


def _scored(fit: Fitted, wider: Extension, matrix: Matrix) -> Iterator[pd.DataFrame]:
    rows, lanes, threads = fit.design.size, range(len(matrix.index)), resources.threads()
    devices, score_test = resources.devices(rows * len(lanes) / 100), ScoreTest(fit, wider)
    budget = min(resources.memory() / threads / 64, 2**23) // rows
    step = int(max(1, min(budget, -(-len(lanes) // threads))))

    def score(first: int) -> pd.DataFrame:
        device = devices[first // step % len(devices)]
        local = not are_cpus(devices) and device.process_index == jax.process_index()
        test = partial(score_test, device=device if local else None)
        return _table(fit, matrix, lanes[first : first + step], test)

    return resources.spread(score, lanes[::step])


def _refitted(fit: Fitted, wider: Extension, matrix: Matrix, test: str) -> Iterator[pd.DataFrame]:
    ordinary = fit.status == "converged" and not fit.likelihood.band
    first_step = ScoreTest(fit, wider) if ordinary else None

    def refit(chunk: Chunk) -> pd.DataFrame:
        estimator = Estimator(wider.likelihood, chunk.plan, fit.settings.constrain)
        return _table(
            fit, matrix, chunk.lanes, partial(_refit, fit, wider, estimator, test, first_step)
        )

    own = tuple(i for i, row in enumerate(wider.sources) if row < 0)
    return run(refit, chunks(wider.likelihood, range(len(matrix.index)), fit.design.size, own=own))


def _rescaled(candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Candidates (count, rows) on the range 0 to 1, their former ranges, and where they are known.

    They share one column of a batch, and so need the same origin and unit.
    """
    values = np.empty(candidates.shape[::-1])
    for first in range(0, len(candidates), 512):  # A transpose in tiles stays in the cache.
        values[:, first : first + 512] = candidates[first : first + 512].T
    known = np.isfinite(values)
    if not (complete := known.all()):
        values[~known] = np.nan
    low, high = np.nan_to_num(np.fmin.reduce(values, 1)), np.nan_to_num(np.fmax.reduce(values, 1))
    values -= low[:, None]
    values *= 1 / np.where(low < high, high - low, 1)[:, None]
    if not complete:
        means = np.nansum(values, 1) / np.maximum(known.sum(1), 1)
        values = np.where(known, values, means[:, None])
    return values, high - low, known


def _refit(
    fit: Fitted,
    wider: Extension,
    estimator: Estimator,
    test: str,
    first_step: ScoreTest | None,
    candidates: np.ndarray,
) -> dict[str, np.ndarray]:
    design, new = fit.design, wider.added
    values, ranges, known = _rescaled(candidates)
    missing = design.size - np.count_nonzero(known, 1)
    incomplete = np.flatnonzero(missing)

    def solved(lanes: Any, held: np.ndarray, guess: np.ndarray | None) -> Solution:
        weights = (known[lanes] * design.frequencies()).ravel() if missing.any() else design.weights
        x = wider.x(design.x, [values[lanes].ravel()])
        batch = Batch.repeated(x, design.y, weights, len(held))
        return solve(estimator, batch, Overrides(guess, held, detailed=True))._replace(
            standard=None
        )

    held = np.tile(wider.placed(~fit.shown), (len(values), 1))
    held[np.ix_(ranges == 0, new)] = True
    near = wider.placed(fit.point)[None] if fit.status == "converged" else None
    guess = near if first_step is None else first_step.newton_step(values.T)
    found = solved(slice(None), held, guess)
    statistic = (
        wald_statistics(found, new) if test == "wald" else likelihood_ratio(found, fit.solution)
    )
    if test == "lr" and len(incomplete):  # Their null fits have fewer rows too.
        held[:, new] = True
        null = solved(incomplete, held[incomplete], near)
        statistic[incomplete] = likelihood_ratio(select(found, incomplete), null)
    aliased = (found.dropped | found.confounded)[:, new].any(1)
    statistic[aliased] = np.nan
    statistic[incomplete[np.isinf(candidates[:, incomplete]).any(0)]] = np.nan
    columns = {}
    for position, labels in zip(new, [("estimate", "se"), ("trend", "trend_se")], strict=False):
        for name, array in zip(labels, (found.params, found.se), strict=True):
            columns[name] = np.where(aliased, np.nan, array[:, position] / ranges)
    names = np.array(STATUS_NAMES)[found.status]
    status = np.select([ranges == 0, aliased], [CONSTANT, ALIASED], names)
    tests = chi_square(statistic, np.full(len(values), len(new)))
    return columns | tests | {"missing": missing, "status": status}
