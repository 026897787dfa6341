"""Small, sparse random data sets, against an independent optimiser and a linear program.

`python -m tests.fuzz COUNT [FIRST_SEED]` prints the disagreements. The test suite runs a few.
"""

import sys
from collections import Counter

import numpy as np
import pandas as pd

import ordjax as oj
from tests import oracle
from tests.support import quietly

KINDS = ("logit", "probit", "cloglog", "trend", "nominal", "cauchit", "scale", "pair", "free")


def disagreement(seed):
    """The kind of model, the fit's status, and what is wrong with it, if anything."""
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    rows, two = int(rng.integers(8, 45)), kind in ("pair", "free")
    x = np.column_stack(
        [
            rng.normal(size=rows).round(int(rng.integers(0, 3))),
            rng.random(rows) < rng.uniform(0.1, 0.5),
        ]
    )
    latent = x @ rng.normal(0, 1.5, 2) + rng.logistic(size=rows)
    y = np.unique(
        np.digitize(latent, np.sort(rng.normal(0, 1.5, 2 if two else 3))), return_inverse=True
    )[1]
    z = np.unique(
        np.digitize(rng.normal() * latent + rng.logistic(size=rows), [-1, 1]), return_inverse=True
    )[1]
    levels, link = y.max() + 1, kind if kind in oracle.G else "logit"
    if (
        levels < (2 if kind in oracle.G else 3)
        or (two and z.max() < 2)
        or np.linalg.matrix_rank(x - x[0]) < 2
    ):
        return kind, "skipped", None
    j = int(rng.integers(2))
    design = oracle.cut_design(x, levels, [j] * (kind == "trend"), [j] * (kind == "nominal"))
    size, cells, options = (
        design.shape[2],
        y,
        {kind: "ab"[j]} if kind in ("trend", "nominal", "scale") else {},
    )
    model = oj.Cumulative("y ~ a + b", link=link, **options)
    start = np.pad(np.linspace(1, -1, levels - 1), (0, size - levels + 1 + (kind == "scale")))

    def probabilities(p):
        if two:
            log_odds = (
                p[8:].reshape(1, 2, 2) if kind == "free" else (p[8] + p[9] * x[:, 1])[:, None, None]
            )
            margins = oracle.above(design @ p[:4]), oracle.above(design @ p[4:8])
            return oracle.cell_probabilities(*margins, np.broadcast_to(log_odds, (rows, 2, 2)))
        return oracle.level_probabilities(
            design @ p[:size] / (np.exp(p[-1] * x[:, [j]]) if kind == "scale" else 1), link
        )

    if two:
        association = oj.Association(baseline="free") if kind == "free" else "b"
        model, cells = oj.GlobalOdds(model, "z ~ a + b", association), 3 * y + z
        start = np.concatenate([start, start, np.zeros(4 if kind == "free" else 2)])
    fit = quietly(oj.fit, model, pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y, "z": z}))
    constrained, infinite = kind in ("trend", "nominal", "free"), fit.params.isna().to_numpy()
    starts = [start, np.clip(fit.point, -30, 30)] + [
        start + rng.normal(0, 1, len(start)) * (np.arange(len(start)) >= levels - 1)
        for _ in range(3 * (kind in ("cauchit", "scale")))
    ]
    best = oracle.maximise(probabilities, cells, starts, constrained)
    if fit.status == "not converged":
        # A scale that shrinks to zero, or a barrier on a crease, can defeat the search. It says so.
        return kind, fit.status, None if kind in ("scale", "free") else "did not converge"
    if best > fit.loglik + 1e-3:
        return kind, fit.status, f"loglik {fit.loglik:.5f} is below {best:.5f}"
    if (
        fit.status != "separated"
        and abs(oracle.loglik(probabilities(fit.point), cells) - fit.loglik) > 1e-5
    ):
        return kind, fit.status, "the log-likelihood is not that of the estimates"
    if not (fit.predict().to_numpy() >= 0).all():
        return kind, fit.status, "a fitted probability is negative"
    if not two and kind != "scale":
        # Between these two are parameters that the constraint bounds, but may not fix.
        least, most = (oracle.unbounded(design, y, valid) for valid in (constrained, False))
        if (least > infinite).any() or (infinite > most).any():
            return (
                kind,
                fit.status,
                f"not finite: {infinite * 1}, but by linear program {least * 1}",
            )
    if (fit.status == "separated") != infinite.any() or not fit.se[~infinite].lt(1e4).all():
        return (
            kind,
            fit.status,
            f"the estimates are {fit.params.round(1).tolist()} with errors "
            f"{fit.se.round(1).tolist()}",
        )
    return kind, fit.status, None


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    seen = Counter()
    for seed in range(first, first + count):
        kind, status, fault = disagreement(seed)
        seen[kind, status] += 1
        if fault:
            print(seed, kind, status, fault, flush=True)
    print(pd.Series(seen).unstack(fill_value=0))
