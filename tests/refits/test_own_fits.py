"""A data set's result in a batch is that of its own fit, whichever others share the batch."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax.refits import by_group
from tests.support import assert_each_equals_its_own, quietly, sample

MODELS = {
    "plain": "y ~ a + t",
    "trend": oj.Cumulative("y ~ a + t", trend="t"),
    "nominal": oj.Cumulative("y ~ a", nominal="t"),
    "scale": oj.Cumulative("y ~ a", scale="t"),
    "spline": "y ~ bs(a, df=4) + I(b - b.mean())",
    "pair": oj.GlobalOdds("y ~ a", "z ~ a", oj.Association(baseline="trend")),
}


def messy(rng, rows=None):
    """A data set with its own size, levels, gaps, rounding errors and weights."""
    data = sample(rows or rng.integers(250, 400), rng.integers(1000), rng.integers(3, 6))
    values = np.sort(rng.choice(8, 5, replace=False)) / 10
    noise = rng.integers(50, size=len(data)) / 10 * (rng.random() < 0.3)
    data["y"] = (values[data["y"]] + noise) - noise
    data["w"] = rng.integers(0, 4, len(data))
    if rng.random() < 0.4:  # This level is in incomplete rows alone.
        data.loc[data["y"].round(3) == values[1], "a"] = np.nan
    return data.assign(y=data["y"].mask(rng.random(len(data)) < 0.05))


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_groups_and_frames(model):
    rng = np.random.default_rng(1)
    frames = {key: messy(rng) for key in range(7)}
    data = pd.concat(frames, names=["set"]).reset_index("set").sample(frac=1, random_state=0)
    for fits in (
        quietly(oj.fit_many, model, data, by="set", weights="w"),
        quietly(oj.fit_many, model, frames, weights="w"),
    ):
        assert_each_equals_its_own(fits, model, frames, weights="w")


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_matrices(model):
    rng = np.random.default_rng(2)
    data = sample(300, 3).assign(w=rng.integers(0, 3, 300))
    data.loc[:4, "a"] = np.nan
    outcomes = pd.DataFrame(
        {i: (data["y"] * (1 + i % 3) + i).mask(rng.random(300) < 0.1 * i) for i in range(4)}
    )
    outcomes[4] = pd.Categorical(data["y"], [3, 2, 1, 0], ordered=True)
    pair = isinstance(model, oj.GlobalOdds)
    given = (outcomes, np.tile(data[["z"]], 5)) if pair else outcomes
    fits = quietly(oj.fit_many, model, data, outcomes=given, weights="w")
    assert_each_equals_its_own(
        fits, model, {i: data.assign(y=outcomes[i]) for i in outcomes}, weights="w"
    )
    weights = rng.poisson(1, (300, 4))
    weights[data["y"] == 1, 1] = 0
    fits = quietly(oj.fit_many, model, data, weights=weights)
    assert_each_equals_its_own(
        fits, model, {i: data.assign(w=weights[:, i]) for i in range(4)}, weights="w"
    )


@pytest.mark.parametrize("keyword", ["fractional_weights", "sampling_weights"])
def test_the_other_kinds_of_weights(keyword):
    data = sample(600)
    groups = dict(list(data.groupby("g")))
    assert_each_equals_its_own(
        oj.fit_many("y ~ a", data, "g", **{keyword: "b"}), "y ~ a", groups, **{keyword: "b"}
    )
    matrix = data[["b"]].assign(square=data["b"] ** 2)
    frames = {name: data.assign(w=matrix[name]) for name in matrix}
    assert_each_equals_its_own(
        oj.fit_many("y ~ a", data, **{keyword: matrix}), "y ~ a", frames, **{keyword: "w"}
    )
    for refused in ({"by": "g", "weights": "b"}, {"weights": matrix}):
        with pytest.raises(oj.DataError, match="'b'.*sampling_weights.*fractional_weights"):
            oj.fit_many("y ~ a", data, **refused)


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas], ids=["pandas", "polars"])
def test_frames_keep_their_own_order_of_levels(convert):
    def ward(seed, order):
        data = sample(300, seed).query("y in @order")
        labels = data["y"].map(str)
        if convert is pl.from_pandas:
            return convert(data.assign(y=labels)).cast({"y": pl.Enum(list(map(str, order)))})
        return data.assign(y=pd.Categorical(labels, list(map(str, order)), ordered=True))

    frames = dict(enumerate([ward(0, [3, 2, 1, 0]), ward(1, [2, 1, 0]), ward(2, [0, 1, 2, 3])]))
    fits = oj.fit_many("y ~ a", frames)
    assert_each_equals_its_own(fits, "y ~ a", frames)
    assert list(np.sign(fits.params["a"])) == [-1, -1, 1]


@pytest.mark.parametrize("bundle", [1, 10**6])
@pytest.mark.parametrize("penalty", [None, oj.Ridge(1)])
@pytest.mark.parametrize(
    ("formula", "lost"),
    [
        ("y ~ a + b + g", "Intercept|g"),
        ("y ~ a * g + b", "Intercept|g|^a$"),
        ("y ~ a + b + C(g, contr.sum)", "Intercept|g"),
    ],
)
def test_a_column_is_one_contrast(formula, lost, penalty, bundle, monkeypatch):
    monkeypatch.setattr(by_group, "_ROWS_PER_BUNDLE", bundle)
    frames = dict(enumerate([sample(seed=1).query("g != 'p'"), sample(), sample(seed=2)]))
    fits = oj.fit_many(formula, frames, penalty=penalty)
    assert_each_equals_its_own(fits, formula, frames, {0: lost}, penalty=penalty)
    assert fits.params["b"].notna().all()


def test_chunks_keep_the_first_chunks_references(monkeypatch):
    monkeypatch.setattr(by_group, "_ROWS_PER_BUNDLE", 1)
    frames = [sample(), sample(seed=1).query("g != 'p'")]
    first, second = oj.fit_many("y ~ a + g", iter(frames), chunked=True)
    assert first.params.notna().all(axis=None)
    assert second.params.notna().iloc[0].tolist() == [False] * 3 + [True, False]


def test_an_alias_that_all_have_keeps_the_estimates():
    data = sample(600).assign(twice=lambda d: 2 * d["a"] + 1)
    fits = oj.fit_many("y ~ a + twice", data, by="g")
    assert_each_equals_its_own(fits, "y ~ a + twice", dict(list(data.groupby("g"))))
    fits = oj.fit_many("y ~ a + twice", data, weights=np.ones((600, 2)))
    assert_each_equals_its_own(fits, "y ~ a + twice", {1: data})


@pytest.mark.parametrize("model", ["y ~ a + t", oj.Cumulative("y ~ a", trend="t")])
def test_continuous_outcomes_have_their_intercepts_on_request(model):
    data, rng = sample(60), np.random.default_rng(0)
    outcomes = (data[["a"]].to_numpy() + rng.normal(size=(60, 30))).round(2)
    fits = quietly(oj.fit_many, model, data, outcomes=outcomes)
    assert not fits.params.columns.str.contains("Intercept").any()
    assert_each_equals_its_own(fits, model, {i: data.assign(y=outcomes[:, i]) for i in (0, 7, 29)})


def test_a_data_set_that_its_own_fit_refuses_has_a_status():
    model = oj.Cumulative("y ~ a", trend="a", scores=[0, 1, 3])
    frames = [sample(), sample().query("y != 1")]
    with pytest.warns(oj.OrdjaxWarning, match="1 refused"):
        fits = oj.fit_many(model, frames)
    assert "Data set 1: There are 3 scores" in fits.notes[0]
    assert_each_equals_its_own(fits, model, {0: frames[0]})
    with pytest.raises(oj.ModelError, match="3 scores"):
        oj.fit_many(model, frames[1:])


def test_masks_are_missing_values():
    data, rng = sample(), np.random.default_rng(0)
    mask = rng.random((300, 2)) < 0.2
    for keyword, values in (
        ("outcomes", data[["y", "z"]].to_numpy()),
        ("weights", np.full((300, 2), 2)),
    ):
        masked = oj.fit_many(
            "y ~ a", data, **{keyword: np.ma.array(np.where(mask, -9, values), mask=mask)}
        )
        blanked = oj.fit_many("y ~ a", data, **{keyword: np.where(mask, np.nan, values)})
        assert_allclose(masked.params, blanked.params)
    calls, fit = (
        np.ma.array(rng.integers(3, size=(300, 2), dtype=np.int8), mask=mask),
        oj.fit("y ~ a", data),
    )
    for test in ("score", "lr"):
        pd.testing.assert_frame_equal(
            oj.scan(fit, calls, test), oj.scan(fit, calls.astype(float).filled(np.nan), test)
        )
    weights = np.ma.array(np.ones(300), mask=mask[:, 0])
    assert (
        oj.fit("y ~ a", {**data, "a": np.ma.array(data["a"], mask=mask[:, 1])}, weights).nobs
        == (~mask.any(1)).sum()
    )


@pytest.mark.parametrize("options", [{}, {"cluster": "site", "weights": "n"}])
def test_an_unusable_row_refuses_only_its_own_data_set(options):
    data = sample(400).assign(k=lambda d: d.index % 4, site=lambda d: d.index // 10, n=2)
    data.loc[0, "a"], data.loc[5, "b"], data.loc[10, "a"] = np.nan, 0, np.inf
    model, frames = "y ~ a + np.log(b)", dict(list(data.groupby("k")))
    for given, by in ((data, {"by": "k"}), (frames, {})):
        with pytest.warns(oj.OrdjaxWarning, match="2 refused"):
            fits = oj.fit_many(model, given, **by, **options)
        assert fits.status.tolist() == ["converged", "refused", "refused", "converged"]
        assert_each_equals_its_own(fits, model, {k: frames[k] for k in (0, 3)}, **options)
        assert any(note.startswith("Data sets 2: Column 'a' is infinite") for note in fits.notes)


def test_a_frame_of_other_types_is_refused_alone():
    good = sample(100)[["y", "t"]]
    bad = good.assign(t=good["t"].where(good.index > 0, np.inf))
    assert quietly(oj.fit_many, "y ~ t", [good, bad]).status.tolist() == ["converged", "refused"]
    with pytest.raises(oj.DataError, match="infinite"):
        oj.fit_many("y ~ t", [bad])


def test_a_dot_leaves_out_every_column_of_by():
    data = sample(600)[["y", "a", "g", "t"]]
    dotted, named = (oj.fit_many(model, data, by=["g", "t"]) for model in ("y ~ .", "y ~ a"))
    assert dotted.params.equals(named.params)
