"""The wait in a first analysis, of twenty models and their follow-up calls.

`python -m benchmarks.analysis` prints the time and the compilations of each kind of call. Run it
twice with `ORDJAX_CACHE` set to a new folder, for a first run and a later one.
"""

import time
import warnings
from collections import Counter

import jax
import pandas as pd

import ordjax as oj
from benchmarks.data import survey

BASE = "y ~ arm + x0 + x1"
MODELS = [
    "y ~ 1",
    "y ~ arm",
    BASE,
    f"{BASE} + region",
    f"{BASE} + arm:x0",
    f"{BASE} + x2 + x3 + x4 + x5 + region",
    "y ~ arm + bs(x0, df=4) + x1",
    "y ~ arm * region + x0 + x1 + x2 + x3",
    oj.Cumulative(BASE, link="probit"),
    oj.Cumulative(BASE, link="cloglog"),
    oj.Cumulative(BASE, trend="arm"),
    oj.Cumulative(BASE, trend="arm + x0"),
    oj.Cumulative(f"{BASE} + region", trend="x0"),
    oj.Cumulative(BASE, nominal="arm"),
    oj.Cumulative(BASE, scale="arm"),
    "z ~ arm + x0",
    "z ~ arm + x0 + x1 + region",
    oj.GlobalOdds(BASE, "z ~ arm + x0"),
    oj.GlobalOdds(BASE, "z ~ arm + x0", "arm"),
    oj.GlobalOdds(f"{BASE} + region", "z ~ arm + x0 + x1", "arm + x0"),
]


def calls(data):
    """Each call of the analysis with its kind. Every fourth model gets the heavier ones too."""
    for i, model in enumerate(MODELS):
        yield "fit", lambda model=model: oj.fit(model, data)
        with warnings.catch_warnings(action="ignore"):
            fit = oj.fit(model, data)
        outcome = {"outcome": "y"} if isinstance(model, oj.GlobalOdds) else {}
        yield "summary", lambda fit=fit: str(fit.summary())
        yield "predict", fit.predict
        yield "probabilities", lambda fit=fit: fit.probabilities(data.head())
        yield "test_terms", lambda fit=fit: fit.test_terms("lr")
        yield "residuals", fit.residuals
        if i:
            yield "marginal_effects", lambda fit=fit, o=outcome: fit.marginal_effects(**o)
        if i % 4 == 2:
            yield "cluster=", lambda model=model: oj.fit(model, data, cluster="site")
            yield "profile", lambda fit=fit: fit.confint(method="profile")
            yield "check_odds", fit.check_odds
            yield "bootstrap", lambda fit=fit: oj.bootstrap(fit, 200, 0, progress=False)
        if outcome and i % 4 == 2:
            yield "check_association", fit.check_association


def main():
    counts, data, rows = Counter(), survey(1500), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **__: counts.update([event.rpartition("/")[2]])
    )
    warnings.simplefilter("ignore", oj.OrdjaxWarning)
    for run in ("Cold", "Warm"):
        for kind, call in calls(data):
            counts.clear()
            start = time.perf_counter()
            call()
            seconds = time.perf_counter() - start
            rows.append({"Call": kind, run: seconds, "Calls": run == "Cold"})
            rows[-1]["Compilations"] = counts["backend_compile_duration"]
    table = pd.DataFrame(rows).groupby("Call", sort=False).sum()
    table.loc["All"] = table.sum()
    print(table[["Calls", "Compilations", "Cold", "Warm"]].to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
