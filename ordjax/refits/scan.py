"""`scan`: one fit, and each of many candidate columns added to it."""

from typing import Any

import jax
import numpy as np
import pandas as pd

from ordjax.engine import resources
from ordjax.engine.batch import Batch
from ordjax.engine.plan import are_cpus
from ordjax.engine.solve import solve
from ordjax.engine.task import NOT_CONVERGED, STATUS_NAMES, Options, Task
from ordjax.errors import DataError, ModelError, checks_keywords, choose
from ordjax.fitting.extension import Extension, extend
from ordjax.fitting.fitted import Fitted
from ordjax.inference.terms import TESTS
from ordjax.inference.wald import chi_square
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
    number, matrix = (
        fit.part(part, association=True),
        Matrix(fit.design.frame, candidates, "candidates"),
    )
    if term == "trend" and number < 2 and fit.likelihood.levels[number] < 3:
        raise ModelError("A trend needs an outcome with three levels or more.")
    if test == "score" and fit.status != "converged":
        raise ModelError(
            f"A score test needs an ordinary maximum, and this fit is {fit.status!r}. Use "
            'test="lr".'
        )
    wider, lanes = (
        extend(fit, number, 1, ("slope", "trend") if term == "trend" else ("slope",)),
        range(len(matrix.index)),
    )

    def read(own: range) -> np.ndarray:
        return matrix.numbers(own, fit.design.rows)

    def table(own: range, values: np.ndarray, columns: dict[str, np.ndarray]) -> pd.DataFrame:
        for i in np.flatnonzero(np.isnan(columns["statistic"])):
            if np.isinf(values[:, i]).any():
                raise DataError(
                    f"The candidate {matrix.index[own[i]]!r} has infinite values. Correct them, "
                    "or make them missing."
                )
        return pd.DataFrame(columns, matrix.index[own.start : own.stop].rename("candidate"))

    if test == "score":
        devices, score_test = (
            resources.devices(fit.design.size * len(lanes) / 100),
            ScoreTest(fit, wider),
        )
        budget = resources.memory() / resources.threads() / 64 / fit.design.size
        step = int(
            max(1, min(budget, 2**23 // fit.design.size, -(-len(lanes) // resources.threads())))
        )

        def score(i: int) -> pd.DataFrame:
            own, device = lanes[i : i + step], devices[i // step % len(devices)]
            with np.errstate(all="ignore"):
                local = not are_cpus(devices) and device.process_index == jax.process_index()
                return table(
                    own, values := read(own), score_test(values, device if local else None)
                )

        tables = resources.spread(score, range(0, len(lanes), step))
    else:
        first_step = (
            ScoreTest(fit, wider) if fit.status == "converged" and not fit.likelihood.band else None
        )

        def refit(chunk: Chunk) -> pd.DataFrame:
            task = Task(wider.likelihood, chunk.plan, fit.settings.constrain)
            return table(
                chunk.lanes,
                values := read(chunk.lanes),
                _refit(fit, wider, task, values, test, first_step),
            )

        tables = run(
            refit,
            chunks(
                wider.likelihood,
                lanes,
                fit.design.size,
                own=tuple(i for i, row in enumerate(wider.sources) if row < 0),
            ),
        )
    tables = with_progress(tables, len(lanes), progress, unit="candidates")
    return tables if chunked else pd.concat(tables)


def _refit(
    fit: Fitted,
    wider: Extension,
    task: Task,
    candidates: np.ndarray,
    test: str,
    first_step: ScoreTest | None,
) -> dict[str, np.ndarray]:
    design, values = fit.design, np.empty(candidates.shape[::-1])
    for first in range(0, design.size, 512):  # A transpose in tiles stays in the cache.
        values[:, first : first + 512] = candidates[first : first + 512].T
    new, known = np.concatenate([own.ravel() for own in wider.new.values()]), np.isfinite(values)
    missing, weights = design.size - np.count_nonzero(known, 1), None
    partial = np.flatnonzero(missing)
    if missing.any():
        values[~known] = np.nan
        weights = known * design.frequencies()
    # Candidates share one column of the batch, so each is brought to the same origin and unit.
    low, high = np.nan_to_num(np.fmin.reduce(values, 1)), np.nan_to_num(np.fmax.reduce(values, 1))
    constant, unit = low == high, np.where(low < high, high - low, 1)
    values -= low[:, None]
    values *= 1 / unit[:, None]
    if missing.any():
        values = np.where(
            known,
            values,
            np.nansum(values, 1, keepdims=True) / np.maximum(known.sum(1, keepdims=True), 1),
        )

    def solved(lanes: Any, held: np.ndarray, guess: np.ndarray | None) -> Any:
        own = design.weights if weights is None else weights[lanes].ravel()
        batch = Batch.repeated(wider.x(design.x, [values[lanes].ravel()]), design.y, own, len(held))
        return solve(task, batch, Options(guess, held, detailed=True))

    held = np.tile(wider.placed(~fit.shown), (len(values), 1))
    held[np.ix_(constant, new)] = True
    near = wider.placed(fit.point)[None] if fit.status == "converged" else None
    found = solved(
        slice(None), held, near if first_step is None else first_step.newton_step(values.T)
    )
    estimate, se = found.params[:, new], found.se[:, new]
    if test == "wald":
        root, usable = found.root[:, new], np.isfinite(se).all(1)
        statistic = np.full(len(values), np.nan)
        statistic[usable] = (
            estimate[usable, None]
            @ np.linalg.solve(root[usable] @ root[usable].mT, estimate[usable, :, None])
        )[:, 0, 0]
    else:
        null = np.full(len(values), fit.loglik)
        if len(partial):
            held[:, new] = True
            null[partial] = solved(partial, held[partial], near).loglik
        statistic = np.maximum(2 * (found.loglik - null), 0)
    aliased = found.dropped[:, new].any(1) | found.confounded[:, new].any(1)
    statistic[aliased | (found.status >= NOT_CONVERGED)] = np.nan
    statistic[partial[np.isinf(candidates[:, partial]).any(0)]] = np.nan
    status = np.select(
        [constant, aliased], [CONSTANT, ALIASED], np.array(STATUS_NAMES)[found.status]
    )
    estimate, se = (np.where(aliased[:, None], np.nan, a / unit[:, None]) for a in (estimate, se))
    names = [("estimate", "se"), ("trend", "trend_se")]
    columns = {
        name: a[:, i]
        for i, pair in enumerate(names[: len(new)])
        for name, a in zip(pair, (estimate, se), strict=True)
    }
    return (
        columns
        | chi_square(statistic, np.full(len(values), len(new)))
        | {"missing": missing, "status": status}
    )
