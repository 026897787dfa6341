"""A short tour: `python -m ordjax`."""

import time

import numpy as np
import pandas as pd

import ordjax as oj
from ordjax.backend import cache, resources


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
    table = infarcts()
    print("1. Gross and microscopic brain infarcts (Capuano and others 2018, Table 1)\n")
    print(table.pivot(index="micro", columns="gross", values="n"), end="\n\n")
    observed = oj.observed_odds(table, "gross", "micro", weights="n").loc["global odds ratio"]
    print(observed.iloc[:, :3].round(2), end="\n\n")
    print(oj.fit(oj.GlobalOdds("gross ~ 1", "micro ~ 1"), table, weights="n"))

    print("\n2. Trend odds, on a simulated trial whose odds ratio is 1.5 and doubles at each cut\n")
    scenario = oj.Scenario.groups([0.35, 0.45, 0.13, 0.07], odds_ratio=1.5, trend=2, n=400)
    fit = oj.fit(oj.Cumulative("y ~ x", trend="x"), scenario.sample(seed=0))
    print(fit, fit.odds_ratios().round(3), sep="\n\n")

    print("\n3. Bootstrap refits of that model\n")
    oj.bootstrap(fit, 5000, seed=0, progress=False)  # The first call compiles or loads.
    start = time.perf_counter()
    refits = oj.bootstrap(fit, 20_000, seed=0, progress=False)
    seconds = time.perf_counter() - start
    print(np.exp(refits.confint()).loc[["x", "x[trend]"]].round(3))
    print(f"\n{len(refits):,} refits in {seconds:.2f} s: {len(refits) / seconds:,.0f} a second")

    if (folder := cache.folder()) is None:
        print("\nCompiled programs are not kept: ORDJAX_CACHE is off, or no private folder.")
    else:
        compile_common_models()
        print(f"\nThe programs for the common small models are now kept in {folder}")


if __name__ == "__main__":
    main()
