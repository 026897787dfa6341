import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import ordjax as oj
from tests.support import sample
from tests.test_calibration import assert_rates

DATA = sample(400)


def test_each_subgroup_is_averaged_over_its_own_rows():
    data = DATA.assign(n=1 + DATA.index % 2)
    fit = oj.fit("y ~ t * g + a", data, weights="n")
    table = fit.treatment_effect("t", by="g")
    for name, rows in data.groupby("g"):
        change = fit.predict(rows.assign(t=1)) - fit.predict(rows.assign(t=0))
        wanted = np.average(change, 0, rows["n"])
        assert_allclose(table.loc[name].loc["level", "estimate"], wanted)
    repeated = oj.fit("y ~ t * g + a", data.loc[data.index.repeat(data["n"])])
    assert_allclose(table, repeated.treatment_effect("t", by="g"), rtol=1e-4)


def test_in_a_saturated_model_the_test_compares_independent_risk_differences():
    data = DATA.assign(y=DATA["y"] >= 2)
    table = oj.fit("y ~ t * g", data).treatment_effect("t", by="g").xs("mean", level="measure")
    cells = data.groupby(["g", "t"])["y"].agg(["mean", "size"])
    variance = (cells["mean"] * (1 - cells["mean"]) / cells["size"]).groupby("g").sum()
    change = cells["mean"].unstack().diff(axis=1)[1]
    cochran_q = ((change - np.average(change, weights=1 / variance)) ** 2 / variance).sum()
    assert_allclose(table["se"], np.sqrt(variance), rtol=1e-5)
    assert_allclose(table["p_interaction"], np.exp(-cochran_q / 2), rtol=1e-5)


def test_without_an_interaction_in_the_model_there_is_no_test():
    with pytest.warns(oj.OrdjaxWarning, match="no interaction of 't' with 'g'"):
        table = oj.fit("y ~ t + a", DATA).treatment_effect("t", by="g")
    assert table["p_interaction"].isna().all() and table["se"].notna().all()
    with pytest.raises(oj.ModelError, match="pd.cut"):
        oj.fit("y ~ t + a", DATA).treatment_effect("t", by="a")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"cluster": "site"}], ids=["plain", "clustered"])
def test_size_and_coverage(options):
    rng, cuts, events = np.random.default_rng(0), np.array([-1.0, 0.0, 1.2]), []
    grid = np.linspace(-2, 2, 2001)[:, None]
    truth = (expit(1 + grid - cuts) - expit(grid - cuts)).sum(1).mean()
    for _ in range(250):
        data = pd.DataFrame({"t": rng.integers(2, size=400), "a": rng.uniform(-2, 2, 400)})
        data = data.assign(g=rng.choice(["p", "q"], 400), site=data.index // 8)
        data["y"] = np.digitize(data["t"] + data["a"] + rng.logistic(size=400), cuts)
        fit = oj.fit("y ~ t * g + a + I(a**2)", data, **options)
        mean, anova = fit.treatment_effect("t", by="g").loc[("q", "mean", "mean")], fit.anova()["p"]
        events.append(
            {
                "misses": not mean["lower"] <= truth <= mean["upper"],
                "interaction": mean["p_interaction"] < 0.05,
                "nonlinear": anova["a", "nonlinear"] < 0.05,
                "any": anova["g", "any"] < 0.05,
            }
        )
    assert_rates(events, 0.05)
