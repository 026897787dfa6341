"""A short tour: `python -m ordjax`."""

import time
from typing import Any

import numpy as np
import pandas as pd

import ordjax as oj
from ordjax.backend import cache, resources

TOUR = {
    "1. Does a treatment act alike at every cut? In this simulated trial it does not.": [
        "truth = oj.Scenario.groups([0.35, 0.45, 0.13, 0.07], odds_ratio=1.5, trend=2, n=400)",
        "trial = truth.sample(seed=0)",
        'same = oj.fit("y ~ x", trial)',
        "print(same.check_odds().round(3))",
    ],
    "2. Trend odds let it grow. The table also has to_latex() and to_html().": [
        'trend = oj.fit(oj.Cumulative("y ~ x", trend="x"), trial)',
        "print(oj.side_by_side(trend, odds_ratios=True))",
    ],
    "3. Refits run as one batch: 20,000 resamples, then 10,000 trials of each size.": [
        "boot = oj.bootstrap(trend, 20_000, seed=0, progress=False)",
        'print(boot.confint(method="bca").tail(2).round(3))',
        "print(oj.power(truth, [100, 200], replicates=10_000, seed=0).round(3))",
    ],
    "4. Two outcomes: brain infarcts in 1,135 autopsies (Capuano and others 2018).": [
        'both = oj.fit(oj.GlobalOdds("gross ~ 1", "micro ~ 1"), infarcts, weights="n")',
        "print(both.global_odds_ratios(infarcts[:1]).head(1).round(2))",
    ],
}
"""Each title, and the lines that are shown and then run."""


def infarcts() -> pd.DataFrame:
    """Table 1 of Capuano, Wilson, Schneider, Leurgans and Bennett (2018): 1,135 autopsies."""
    levels = pd.CategoricalIndex(names := ["None", "Single", "Multiple"], names, ordered=True)
    cells = pd.MultiIndex.from_product([levels, levels], names=["micro", "gross"])
    return cells.to_frame(index=False).assign(n=[585, 122, 104, 110, 48, 46, 41, 27, 52])


def compile_common_models() -> None:
    """Proportional models of up to 7 levels and 15 columns, and the calls on their fits."""
    rng = np.random.default_rng(0)
    data = (
        pd.DataFrame(rng.normal(size=(200, 15))).add_prefix("x").assign(y=rng.integers(4, size=200))
    )

    def analyse(shape: tuple[str, int]) -> None:
        link, columns = shape
        model = oj.Cumulative(f"y ~ {' + '.join(data.columns[:columns])}", link=link)
        fit = oj.fit(model, data)
        if columns == 7:
            fit.predict(), fit.probabilities(data[:1]), fit.marginal_effects(), fit.residuals()

    list(resources.spread(analyse, [("logit", 7), ("probit", 7), ("logit", 11), ("logit", 15)]))


def main() -> None:
    names: dict[str, Any] = {"oj": oj, "infarcts": infarcts()}
    print(f"ordjax {oj.__version__}, after `import ordjax as oj`")
    for title, lines in TOUR.items():
        print(f"\n{title}")
        for line in lines:
            print(f">>> {line}", flush=True)
            exec(line, names)

    start = time.perf_counter()
    oj.bootstrap(names["trend"], 20_000, seed=0, progress=False)
    print(
        f"\nOnce compiled, this machine runs 20,000 refits in {time.perf_counter() - start:.2f} s."
    )
    print("The guide goes on to plots, random effects, surveys, imputation and validation.")
    if (folder := cache.folder()) is None:
        print("Compiled programs are not kept: ORDJAX_CACHE is off, or no private folder.")
    else:
        compile_common_models()
        print(f"The programs for the common small models are now kept in {folder}")


if __name__ == "__main__":
    main()
