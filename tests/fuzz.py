"""Small, sparse random data sets, against an independent optimiser and a linear program.

`python -m tests.fuzz COUNT` prints the faults in COUNT data sets, and a table by kind of model.
Judge a change to the estimator by that table, on seeds that it was not tuned on.
"""

import argparse
import shelve
import time
import warnings
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import pandas as pd

import ordjax as oj
from tests import oracle
from tests.support import quietly

KINDS = ("logit", "probit", "cloglog", "trend", "nominal", "cauchit", "scale", "pair", "free")
RANDOM_STARTS = {"cauchit": 6, "scale": 6, "pair": 3, "free": 1}
"""Of the oracle, for the kinds that can have several maxima."""
SAME_HEIGHT = 1e-3


class Case(NamedTuple):
    kind: str
    column: str
    """The covariate, "a" or "b", of any trend, nominal or scale term."""
    rows: list
    """Each holds a, b, y and z."""

    @property
    def frame(self):
        return pd.DataFrame(self.rows, columns=list("abyz")).astype({"y": int, "z": int})

    @property
    def models(self):
        frame = self.frame
        x, y, z = frame[["a", "b"]].to_numpy(float), frame["y"].to_numpy(), frame["z"].to_numpy()
        if self.kind in ("pair", "free"):
            return two_outcomes(self.kind, x, y, z)
        return one_outcome(self.kind, x, y, "ab".index(self.column))


class Models(NamedTuple):
    """A model, and the same model as the oracle sees it."""

    model: oj.Cumulative | oj.GlobalOdds
    cells: np.ndarray
    start: np.ndarray
    probabilities: Callable
    slack: Callable | None = None
    """Negative where the parameters are not valid."""
    design: np.ndarray | None = None
    """If the predictors are linear."""

    def loglik(self, point):
        return oracle.loglik(self.probabilities(point), self.cells)

    def local_maxima(self, starts):
        return oracle.local_maxima(self.probabilities, self.cells, starts, self.slack)


def draw(kind, seed):
    """A data set of 8 to 44 rows, which depends on nothing but the kind's name and the seed."""
    rng, two = np.random.default_rng([zlib.crc32(kind.encode()), seed]), kind in ("pair", "free")
    while True:
        rows = int(rng.integers(8, 45))
        a = rng.normal(size=rows).round(int(rng.integers(0, 3)))
        x = np.column_stack([a, rng.random(rows) < rng.uniform(0.1, 0.5)])
        latent = x @ rng.normal(0, 1.5, 2) + rng.logistic(size=rows)
        y = np.digitize(latent, np.sort(rng.normal(0, 1.5, 2 if two else 3)))
        z = np.digitize(rng.normal() * latent + rng.logistic(size=rows), [-1, 1])
        y, z = (np.unique(codes, return_inverse=True)[1] for codes in (y, z))
        enough_levels = y.max() >= (1 if kind in oracle.G else 2) and (z.max() == 2 or not two)
        if enough_levels and np.linalg.matrix_rank(x - x[0]) == 2:
            return Case(kind, "ab"[rng.integers(2)], np.column_stack([x, y, z]).tolist())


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

    return Models(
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
        first, second = (oracle.level_probabilities(design @ half) for half in (p[:4], p[4:8]))
        independent = (first[:, :, None] * second[:, None]).reshape(len(x), -1)
        return probabilities(p) / np.maximum(independent, 1e-12)

    return Models(
        oj.GlobalOdds("y ~ a + b", "z ~ a + b", oj.Association(baseline="free") if free else "b"),
        3 * y + z,
        np.array([1, -1, 0, 0] * 2 + [0] * (4 if free else 2), float),
        probabilities,
        relative if free else None,
    )


def oracle_maxima(case):
    """Where the oracle's searches end, from starts that owe nothing to the package."""
    models = case.models
    moves = np.random.default_rng(0).normal(
        size=(RANDOM_STARTS.get(case.kind, 0), len(models.start))
    )
    return models.local_maxima([models.start, *models.start + moves * (models.start == 0)])


def fault(case, fit, maxima=None):
    """What is wrong with the fit, or None. `maxima` are `oracle_maxima`, if already known."""
    models = case.models
    with np.errstate(all="ignore"):
        maxima = oracle_maxima(case) if maxima is None else maxima
        maxima = maxima + models.local_maxima([np.clip(fit.point, -30, 30)])
        if fit.status == "not converged":
            return fault_in_giving_up(fit, models, maxima)
        return (
            fault_in_height(fit, models, maxima)
            or fault_in_separation(fit, models)
            or (None if fit.constrained else fault_in_errors(fit, models))
        )


def fault_in_giving_up(fit, models, maxima):
    """Only a likelihood that is not concave, and is highest towards infinity, is an excuse."""
    if models.design is not None and models.model.link != "cauchit":
        return "gave up on a concave likelihood"
    highest = max([models.loglik(fit.point), *(height for height, _ in maxima)])
    for height, point in maxima:
        errors = oracle.standard_errors(models.probabilities, models.cells, point, 3e-4)
        if height > highest - SAME_HEIGHT and abs(point).max() < 30 and errors.max() < 30:
            return f"gave up, but there is a finite maximum of {height:.5f}"
    return None


def fault_in_height(fit, models, maxima):
    highest = max((height for height, _ in maxima), default=-np.inf)
    if highest > fit.loglik + SAME_HEIGHT:
        return f"loglik {fit.loglik:.5f} is below {highest:.5f}"
    tolerance = SAME_HEIGHT if fit.status == "separated" else 1e-5
    if abs(models.loglik(fit.point) - fit.loglik) > tolerance:
        return "the log-likelihood is not that of the estimates"
    # Separation may leave a row's prediction undetermined, which has a warning of its own.
    with warnings.catch_warnings(record=True, action="always") as caught:
        predicted = fit.predict().to_numpy()
    if (predicted < 0).any() or any("separated" not in str(w.message) for w in caught):
        return "a fitted probability is negative"
    return None


def fault_in_separation(fit, models):
    infinite, height = fit.params.isna().to_numpy(), models.loglik(fit.point)
    steps = np.eye(len(infinite))
    if models.design is not None:
        # Between these two are parameters that the constraint bounds, but may not fix.
        least = oracle.unbounded(models.design, models.cells, models.slack is not None)
        most = oracle.unbounded(models.design, models.cells)
        # A finite maximum can also be flat to rounding, where every row that it rests on is sure.
        most |= [abs(models.loglik(fit.point + step) - height) < 1e-8 for step in steps]
        if (least > infinite).any() or (infinite > most).any():
            return f"not finite: {infinite * 1}, but by linear program {least * 1}"
    if fit.status == "separated" and models.slack is None:
        for i in np.flatnonzero(~infinite & fit.likelihood.on_covariates):
            if abs(models.loglik(fit.point + 20 * np.sign(fit.point) * steps[i]) - height) < 1e-6:
                return f"{fit.params.index[i]} has an estimate, but makes no difference"
    if (fit.status == "separated") != infinite.any() or not fit.se[~infinite].lt(1e4).all():
        return f"estimates {fit.params.round(1).tolist()}, errors {fit.se.round(1).tolist()}"
    return None


def fault_in_errors(fit, models):
    errors, finer = (
        oracle.standard_errors(models.probabilities, models.cells, fit.point, step)
        for step in (3e-4, 5e-5)
    )
    # Differences fail across the creases that an infinite association or scale makes.
    known = (errors < 10) & np.isclose(errors, finer, rtol=1e-3)
    if models.design is None:
        known &= fit.status == "converged" and known.all()
    if not np.allclose(fit.se[known], errors[known], rtol=0.01):
        return f"errors {fit.se.round(2).tolist()}, but by differences {errors.round(2)}"
    return None


def fit_case(case):
    return quietly(oj.fit, case.models.model, case.frame)


def tally(kind, seed, known_maxima):
    """One data set's row of the table."""
    case, key = draw(kind, seed), f"{kind} {seed}"
    model, frame = case.models.model, case.frame
    began = time.process_time()
    fit = quietly(oj.fit, model, frame)
    seconds = time.process_time() - began
    if key not in known_maxima:
        known_maxima[key] = oracle_maxima(case)
    if message := fault(case, fit, known_maxima[key]):
        print(f"{key} ({fit.status}): {message}", flush=True)
    gave_up = fit.status == "not converged"
    return {
        "kind": kind,
        "status": fit.status,
        "sets": 1,
        "silently wrong": bool(message) and not gave_up,
        "not converged": gave_up,
        "needlessly": bool(message) and gave_up,
        "CPU s": seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="data sets, shared equally among the kinds")
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--cache", help="a file that keeps the oracle's maxima between runs")
    options = parser.parse_args()
    kinds = options.kinds
    for kind in kinds:  # Compile before the clock runs.
        for seed in range(10):
            fit_case(draw(kind, seed))
    with shelve.open(options.cache) if options.cache else nullcontext({}) as known_maxima:
        table = pd.DataFrame(
            tally(kinds[i % len(kinds)], options.first_seed + i // len(kinds), known_maxima)
            for i in range(options.count)
        )
    for by in ("kind", "status"):
        sums = table.groupby(by, sort=False).sum(numeric_only=True)
        print(sums.round(2).to_string(), end="\n\n")


if __name__ == "__main__":
    main()
