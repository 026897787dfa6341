import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from tests.refits.test_many import troubled
from tests.support import PAIR, TREND, assert_each_equals_its_own, quietly, sample

SURVEY = oj.Survey("b", strata="stratum", cluster="id")
ERRORS = [
    {"robust": True, "weights": "count"},
    {"cluster": "id", "weights": "count"},
    {"sampling_weights": "b"},
    {"cluster": "id", "sampling_weights": "b", "penalty": oj.Ridge(3.0)},
    {"survey": SURVEY},
    {"survey": oj.Survey("b", strata="stratum", cluster=["id", "row"], fpc=["most", "half"])},
]


def clustered(data):
    row = np.arange(len(data))
    columns = {"id": row % 24, "stratum": row % 3, "count": 1 + row % 2, "most": 0.8, "half": 0.5}
    return data.assign(row=row, **columns)


@pytest.mark.parametrize(
    ("model", "options"),
    [("y ~ a + b + t", each) for each in ERRORS]
    + [
        pytest.param(model, ERRORS[1], marks=pytest.mark.slow)
        for model in (TREND, PAIR, oj.Cumulative("y ~ a + offset(b)", scale="t"), "b ~ a")
    ],
)
def test_each_frame_has_its_own_sandwich(model, options):
    frames = {name: clustered(frame) for name, frame in troubled().items()}
    del frames["constant"], frames["separated"]
    frames["lone"] = frames["plain"].assign(t=lambda d: (d["id"] == 2).astype(int))
    fits = quietly(oj.fit_many, model, frames, **options)
    assert_each_equals_its_own(fits, model, frames, **options)
    own = quietly(oj.fit, model, frames["top"], **options)
    name = fits.params.columns[-1]
    assert fits.df_residual["top"] == own.df_residual
    assert fits.tidy().loc[("top", name), "p"] == pytest.approx(own.tidy().loc[name, "p"], rel=1e-3)


def test_groups_and_matrices_with_clusters():
    data = clustered(sample(600)).assign(id=lambda d: d["id"].mask(d.index < 9))
    data.loc[data["g"] == "r", "id"] = 1
    fits = quietly(oj.fit_many, "y ~ a", data, "g", cluster="id")
    assert fits.status["r"] == "refused" and "single cluster" in fits.notes[-1]
    groups = {name: data[data["g"] == name] for name in "pq"}
    assert_each_equals_its_own(fits, "y ~ a", groups, cluster="id")
    weights = np.column_stack([data["count"], data["id"] > 5])
    frames = {i: data.assign(w=column) for i, column in enumerate(weights.T)}
    fits = oj.fit_many("y ~ a", data, weights=weights, cluster="id")
    assert_each_equals_its_own(fits, "y ~ a", frames, weights="w", cluster="id")
    outcomes = data[["y", "z"]].assign(z=data["z"].mask(data["id"] == 4))
    fits = oj.fit_many("y ~ a", data, outcomes=outcomes, cluster="id")
    frames = {name: data.assign(y=outcomes[name]) for name in outcomes}
    assert_each_equals_its_own(fits, "y ~ a", frames, cluster="id")


@pytest.mark.parametrize("replicated", [False, True])
def test_a_group_of_a_survey_is_a_domain(replicated):
    data = clustered(sample(600)).assign(g=lambda d: d["g"].mask(d["id"] < 7, "p"))
    design = {"strata": "stratum", "cluster": "id"}
    if replicated:
        factors = (data[["id"]].to_numpy() != np.arange(24)) * 24 / 23
        design = {"replicates": factors * data[["b"]].to_numpy(), "method": "jackknife"}
    fits = oj.fit_many("y ~ a", data, "g", survey=oj.Survey("b", **design))
    for name in "pqr":
        own = oj.fit("y ~ a", data, survey=oj.Survey("b", domain=data["g"] == name, **design))
        assert_allclose(fits.se.loc[name], own.se, rtol=1e-5)
        assert fits.df_residual[name] == own.df_residual


def test_several_frames_need_the_names_of_their_columns():
    with pytest.raises(oj.ModelError, match="must name"):
        oj.fit_many("y ~ a", [sample()], cluster=pd.Series(np.arange(300) % 9))


@pytest.mark.slow
def test_random_effects_reach_no_path_for_independent_rows():
    rng, ids, model = np.random.default_rng(0), np.arange(300) // 5, "y ~ a + (1 | id)"
    latent = 1.5 * rng.normal(size=60)[ids] + rng.logistic(size=300)
    data = sample().assign(id=ids, site=ids // 2, t=ids // 30, y=np.digitize(latent, [-1, 1]))
    fits = oj.fit_many(model, data, "t", cluster="site")
    assert_each_equals_its_own(fits, model, dict(list(data.groupby("t"))), cluster="site")
