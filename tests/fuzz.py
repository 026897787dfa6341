"""Small, sparse random data sets, against an independent optimiser and a linear program.

`python -m tests.fuzz COUNT [FIRST_SEED]` prints the disagreements. The test suite runs a few.
"""

import sys
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import ordjax as oj
from tests import oracle
from tests.support import quietly

KINDS = ("logit", "probit", "cloglog", "trend", "nominal", "cauchit", "scale", "pair", "free")


class Problem(NamedTuple):
    """A model, and the same model as the oracle sees it."""

    model: Any
    cells: np.ndarray
    start: np.ndarray
    probabilities: Any
    slack: Any = None
    """Negative where the parameters are not valid."""
    design: np.ndarray | None = None
    """If the predictors are linear."""


def sparse_data(rng, cuts):
    rows = int(rng.integers(8, 45))
    a = rng.normal(size=rows).round(int(rng.integers(0, 3)))
    x = np.column_stack([a, rng.random(rows) < rng.uniform(0.1, 0.5)])
    latent = x @ rng.normal(0, 1.5, 2) + rng.logistic(size=rows)
    y = np.digitize(latent, np.sort(rng.normal(0, 1.5, cuts)))
    z = np.digitize(rng.normal() * latent + rng.logistic(size=rows), [-1, 1])
    return x, np.unique(y, return_inverse=True)[1], np.unique(z, return_inverse=True)[1]


def one_outcome(kind, x, y, column):
    levels, link = y.max() + 1, kind if kind in oracle.G else "logit"
    design = oracle.cut_design(
        x, levels, [column] * (kind == "trend"), [column] * (kind == "nominal")
    )
    size = design.shape[2]
    options = {} if kind in oracle.G else {kind: "ab"[column]}

    def probabilities(p):
        scale = np.exp(p[-1] * x[:, [column]]) if kind == "scale" else 1
        return oracle.level_probabilities(design @ p[:size] / scale, link)

    def gaps(p):
        """Far in a tail, cuts can cross without a probability showing it."""
        return -np.diff(design @ p)

    return Problem(
        oj.Cumulative("y ~ a + b", link=link, **options),
        y,
        np.pad(np.linspace(1, -1, levels - 1), (0, size - levels + 1 + (kind == "scale"))),
        probabilities,
        gaps if kind in ("trend", "nominal") else None,
        None if kind == "scale" else design,
    )


def two_outcomes(kind, x, y, z):
    design, free = oracle.cut_design(x, 3), kind == "free"

    def probabilities(p):
        log_odds = p[8:].reshape(1, 2, 2) if free else (p[8] + p[9] * x[:, 1])[:, None, None]
        margins = oracle.above(design @ p[:4]), oracle.above(design @ p[4:8])
        cells = oracle.cell_probabilities(*margins, np.broadcast_to(log_odds, (len(x), 2, 2)))
        return -abs(cells) if p[0] < p[1] and p[4] < p[5] else cells

    def relative(p):
        """The cells over their margins' product, so that the tails count too."""
        first, second = (oracle.level_probabilities(design @ own) for own in (p[:4], p[4:8]))
        independent = (first[:, :, None] * second[:, None]).reshape(len(x), -1)
        return probabilities(p) / np.maximum(independent, 1e-12)

    return Problem(
        oj.GlobalOdds("y ~ a + b", "z ~ a + b", oj.Association(baseline="free") if free else "b"),
        3 * y + z,
        np.array([1, -1, 0, 0] * 2 + [0] * (4 if free else 2), float),
        probabilities,
        relative if free else None,
    )


def fault(fit, problem, starts):
    if fit.status == "not converged":
        return None if "keeps rising" in " ".join(fit.notes) else "did not converge, and no cause"
    best = oracle.maximise(problem.probabilities, problem.cells, starts, problem.slack)
    if best > fit.loglik + 1e-3:
        return f"loglik {fit.loglik:.5f} is below {best:.5f}"
    own = oracle.loglik(problem.probabilities(fit.point), problem.cells)
    if abs(own - fit.loglik) > (1e-3 if fit.status == "separated" else 1e-5):
        return "the log-likelihood is not that of the estimates"
    if not (fit.predict().to_numpy() >= 0).all():
        return "a fitted probability is negative"
    infinite = fit.params.isna().to_numpy()
    if problem.design is not None:
        # Between these two are parameters that the constraint bounds, but may not fix.
        least = oracle.unbounded(problem.design, problem.cells, problem.slack is not None)
        most = oracle.unbounded(problem.design, problem.cells)
        # A finite maximum can also be flat to rounding, where every row that it rests on is sure.
        for i, step in enumerate(np.eye(len(most))):
            moved = oracle.loglik(problem.probabilities(fit.point + step), problem.cells)
            most[i] |= abs(moved - own) < 1e-8
        if (least > infinite).any() or (infinite > most).any():
            return f"not finite: {infinite * 1}, but by linear program {least * 1}"
    for i in np.flatnonzero(~infinite & (fit.status == "separated") & fit.likelihood.on_covariates):
        away = fit.point + 20 * np.sign(fit.point) * (np.arange(len(infinite)) == i)
        if (
            problem.slack is None
            and abs(oracle.loglik(problem.probabilities(away), problem.cells) - own) < 1e-6
        ):
            return f"{fit.params.index[i]} has an estimate, but makes no difference"
    if (fit.status == "separated") != infinite.any() or not fit.se[~infinite].lt(1e4).all():
        return f"estimates {fit.params.round(1).tolist()}, errors {fit.se.round(1).tolist()}"
    return None if fit.constrained else fault_in_errors(fit, problem)


def fault_in_errors(fit, problem):
    errors, finer = (
        oracle.standard_errors(problem.probabilities, problem.cells, fit.point, step)
        for step in (3e-4, 5e-5)
    )
    # Differences fail across the creases that an infinite association or scale makes.
    known = (errors < 10) & np.isclose(errors, finer, rtol=1e-3)
    if problem.design is None:
        known &= fit.status == "converged" and known.all()
    if not np.allclose(fit.se[known], errors[known], rtol=0.01):
        return f"errors {fit.se.round(2).tolist()}, but by differences {errors.round(2)}"
    return None


def disagreement(seed):
    """The kind of model, the fit's status, and what is wrong with it, if anything."""
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    two = kind in ("pair", "free")
    x, y, z = sparse_data(rng, 2 if two else 3)
    too_few = y.max() < (1 if kind in oracle.G else 2) or (two and z.max() < 2)
    if too_few or np.linalg.matrix_rank(x - x[0]) < 2:
        return kind, "skipped", None
    column = int(rng.integers(2))
    problem = two_outcomes(kind, x, y, z) if two else one_outcome(kind, x, y, column)
    fit = quietly(oj.fit, problem.model, pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y, "z": z}))
    starts = [problem.start, np.clip(fit.point, -30, 30)]
    if kind in ("cauchit", "scale", "pair"):
        moves = rng.normal(size=(3, len(problem.start))) * fit.likelihood.on_covariates
        starts += list(problem.start + moves)
    with np.errstate(all="ignore"):
        return kind, fit.status, fault(fit, problem, starts)


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    seen = Counter()
    for seed in range(first, first + count):
        kind, status, found = disagreement(seed)
        seen[kind, status] += 1
        if found:
            print(seed, kind, status, found, flush=True)
    print(pd.Series(seen).unstack(fill_value=0))
