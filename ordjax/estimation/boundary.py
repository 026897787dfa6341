"""The maximum under the constraint that no row has a negative probability anywhere.

Every cell of the rows at risk is added to the data with a small weight. Its log-probability is
then a barrier that the ordinary solver will not cross, and the weight is driven towards zero.
"""

import numpy as np

from ordjax.backend.backends import evaluate_at, prepare
from ordjax.backend.batch import Batch, select, with_replaced
from ordjax.backend.problem import Problem, SolveResult
from ordjax.backend.rowwise import least_slack
from ordjax.core.likelihood import Likelihood, Rows, every_cell
from ordjax.core.newton import Status
from ordjax.estimation.multistart import Guesses, Searches, best_of, scattered, stronger_association
from ordjax.estimation.ridge_path import with_ridge
from ordjax.estimation.solution import Estimator

_WEIGHTS = (1e-4, 3e-6, 1e-7, 3e-9, 1e-10)
"""The weight of an added row, as a share of the data's."""
_SCATTERED = (16, 4, 1)
"""How many random starts scarce data get at each of the first weights."""
_ITERATIONS = 1000
"""Per weight. Along a curved boundary, Newton's method takes short steps."""
_ALL_ROWS_UP_TO = 4096
"""Added rows. Past this, only the rows that are found to need a barrier get one."""


def constrain(
    estimator: Estimator, rows: Rows, problems: Problem, ordinary: np.ndarray
) -> tuple[SolveResult, SolveResult]:
    """The constrained fits of lanes whose `ordinary` estimates are not valid.

    Also returns the same points as the data alone see them, without the barrier.
    """
    likelihood, (count, size) = estimator.likelihood, rows.weights.shape
    lanes, used = np.arange(count), rows.used(likelihood)
    guarded, params, more = np.zeros_like(used), ordinary, max(1, 256 // likelihood.cells)
    while True:
        if size * likelihood.cells <= _ALL_ROWS_UP_TO:
            guarded = used
        else:
            slack = _slack(likelihood, rows, params, problems.level_maps)
            worst = np.argsort(np.where(used & ~guarded, slack, np.inf), axis=1)[:, :more]
            guarded[lanes[:, None], worst] |= used[lanes[:, None], worst]
        found = _follow_barrier(estimator, rows, guarded, problems)
        params, more = found.endpoint.params, 2 * more
        if not found.invalid.any() or (guarded == used).all():
            break
    if likelihood.association is not None and likelihood.association.varies:
        # Its valid region is not convex, and the barrier's first weight favours some maxima.
        for first, starts in enumerate(_SCATTERED):
            guesses = scattered(likelihood, rows, problems, starts)
            found = _or_a_rival(
                estimator, rows, guarded, problems, found, guesses, _WEIGHTS[first:]
            )
        # A constant association is always valid, so a weak barrier can start from a strong one.
        guesses = stronger_association(likelihood, found.endpoint.params, problems.criterion)
        found = _or_a_rival(estimator, rows, guarded, problems, found, guesses, _WEIGHTS[2:])
    plain = evaluate_at(
        prepare(Batch.of(rows), None, estimator.plan), lanes, problems, found.endpoint.params
    )
    return found._replace(
        endpoint=found.endpoint._replace(objective=plain.endpoint.objective)
    ), plain


def _or_a_rival(
    estimator: Estimator,
    rows: Rows,
    guarded: np.ndarray,
    problems: Problem,
    found: SolveResult,
    guesses: Guesses,
    weights: tuple[float, ...],
) -> SolveResult:
    """The fits in hand, or higher ones that the guesses lead to."""
    if not len(lanes := guesses.lanes):
        return found
    rows, guarded, problems = select((rows, guarded, problems), lanes)
    first = _follow_barrier(
        estimator, rows, guarded, problems._replace(guess=guesses.points), weights[:1]
    )
    heights = (first.endpoint.objective / problems.criterion.weight).round(7)
    distinct = np.unique(np.stack([lanes, heights]), axis=1, return_index=True)[1]
    problems = problems._replace(guess=first.endpoint.params)
    lanes, rows, guarded, problems = select((lanes, rows, guarded, problems), distinct)
    rival = _follow_barrier(estimator, rows, guarded, problems, weights[1:])
    gain = rival.endpoint.objective - found.endpoint.objective[lanes]
    arrived = (rival.endpoint.status == Status.CONVERGED) & (rival.endpoint.damping < 1e-6)
    better = arrived & (gain > 1e-6 * problems.criterion.weight) & ~rival.invalid.any(1)
    rivals = select(Searches(lanes, problems, rival), better)
    best = select(rivals, best_of(rivals))
    return with_replaced(found, best.lanes, best.found)


def _follow_barrier(
    estimator: Estimator,
    rows: Rows,
    guarded: np.ndarray,
    problems: Problem,
    weights: tuple[float, ...] = _WEIGHTS,
) -> SolveResult:
    cells, lanes = every_cell(estimator.likelihood.levels), np.arange(len(guarded))
    chosen = np.argsort(~guarded, axis=1, kind="stable")[:, : guarded.sum(1).max()]
    x = np.take_along_axis(rows.x, chosen[:, None], 2).repeat(cells.shape[1], 2)
    y = np.broadcast_to(np.tile(cells, chosen.shape[1]), (len(lanes), len(cells), x.shape[2]))
    share = np.take_along_axis(guarded, chosen, 1) * problems.criterion.weight[:, None]
    share = share.repeat(cells.shape[1], 1)
    x, y = np.concatenate([rows.x, x], 2), np.concatenate([rows.y, y], 2)
    path: list[tuple[float, np.ndarray]] = []
    iterations = 0
    for weight in weights:
        if len(path) > 1:  # Near its end, the path is a straight line in the weight.
            (before, earlier), (now, latest) = path[-2:]
            ahead = latest + (latest - earlier) * (weight - now) / (now - before)
            problems = problems._replace(start=latest, guess=ahead)
        batch = Batch.of(Rows(x, y, np.concatenate([rows.weights, weight * share], 1)))
        backend, last = prepare(batch, None, estimator.plan), weight == _WEIGHTS[-1]
        found = backend.maximise(
            lanes, with_ridge(problems, weight / 1000), _ITERATIONS, measure=last
        )
        problems = problems._replace(guess=found.endpoint.params)
        path.append((weight, found.endpoint.params))
        iterations += found.endpoint.iterations
    # So close to the barrier, a search that can gain nothing more has arrived.
    status = np.where(found.endpoint.status == Status.FLAT, Status.CONVERGED, found.endpoint.status)
    return found._replace(endpoint=found.endpoint._replace(iterations=iterations, status=status))


def _slack(
    likelihood: Likelihood, rows: Rows, params: np.ndarray, level_maps: tuple[np.ndarray, ...]
) -> np.ndarray:
    """Each lane's least slack in each row."""
    each = zip(params, rows.x, zip(*level_maps, strict=True), strict=True)
    return np.stack([least_slack(likelihood, *lane) for lane in each])
