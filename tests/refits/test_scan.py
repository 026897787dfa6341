import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy
from numpy.testing import assert_allclose
from scipy import stats

import ordjax as oj
from ordjax.design.design import build
from ordjax.design.frames import Frame
from ordjax.design.names import names
from ordjax.design.terms import term_mask
from ordjax.fitting.candidate_start import OneMoreSlope
from ordjax.fitting.jobs import Changes
from ordjax.refits.scan_model import ScanModel
from ordjax.refits.scan_table import p_columns
from ordjax.refits.score_tails import ScoreTails
from tests.support import PAIR, quietly, sample

DATA = sample(400).assign(id=np.arange(400) // 5, stratum=np.arange(400) // 100)
MODEL, TESTS = "y ~ a + t", ["score", "wald", "lr"]


def variants(count, share=0.3, rows=400, seed=0):
    return np.random.default_rng(seed).binomial(2, share, (rows, count)).astype(np.int8)


def carried_by(*levels):
    """A candidate with a carrier for each of these levels."""
    column = np.zeros(400)
    for i, level in enumerate(levels):
        column[np.flatnonzero(DATA["y"] == level)[i]] = 1
    return column


@pytest.mark.parametrize("test", TESTS)
def test_every_test_has_what_a_meta_analysis_needs(test):
    counts = 20 + DATA["id"] % 3
    candidates = pd.DataFrame({"weak": DATA["b"].mask(DATA.index % 200 == 9), "strong": DATA["z"]})
    candidates["strong"] += DATA["y"] / 2
    table = oj.scan(oj.fit(MODEL, DATA, counts), candidates, test)
    for name, column in candidates.items():
        known = column.notna()
        assert table.loc[name, "n"] == counts[known].sum()
        mean = np.average(column[known], weights=counts[known])
        assert table.loc[name, "mean"] == pytest.approx(mean)
    own = oj.fit(MODEL + " + c", DATA.assign(c=candidates["weak"]), counts).tidy().loc["c"]
    close = 0.03 if test == "score" else 1e-5
    assert_allclose(
        table.iloc[0][["estimate", "se"]].tolist(), own[["estimate", "se"]].tolist(), close
    )
    statistic, p, logged = table.loc["strong", ["statistic", "p", "minus_log10_p"]]
    assert p == 0
    normal = -(np.log(2) + stats.norm.logsf(statistic**0.5)) / np.log(10)
    assert logged == pytest.approx(normal, rel=0.2 if test == "score" else 1e-6)


@pytest.mark.parametrize(("df", "df_residual"), [(3, np.inf), (1, 400), (2, 20_000)])
def test_far_tails_against_arbitrary_precision(df, df_residual):
    import mpmath

    x = 1e5
    if np.isinf(df_residual):
        tail = mpmath.gammainc(df / 2, x / 2, regularized=True)
    else:
        tail = mpmath.betainc(df_residual / 2, df / 2, 0, df_residual / (df_residual + x), True)
    with np.errstate(divide="ignore"):
        found = p_columns(np.array([x]), df, df_residual)["minus_log10_p"].item()
    assert found == pytest.approx(-float(mpmath.log10(tail)), abs=1e-3)


@pytest.mark.parametrize("test", TESTS)
@pytest.mark.parametrize("term", ["t", pytest.param("g", marks=pytest.mark.slow), "a"])
def test_an_interaction_is_tested_beside_the_candidate(test, term):
    model = MODEL + " + g" * (term == "g")
    candidates = pd.DataFrame({"none": variants(1)[:, 0], "strong": DATA["z"]})
    candidates["holed"] = candidates["strong"].mask(DATA["y"].eq(3) & (DATA.index < 200))
    table = oj.scan(oj.fit(model, DATA), candidates, test, interaction=term)
    for name, column in candidates.items():
        data = DATA.assign(c=column).dropna()
        small, wide = oj.fit(f"{model} + c", data), oj.fit(f"{model} + c + c:{term}", data)
        expected = oj.compare(small, wide, test=test).iloc[1]
        close = 0.05 if (name, test) == ("none", "score") else 1e-4
        assert table.loc[name, "statistic"] == pytest.approx(expected["statistic"], close, close)
        assert table.loc[name, "df"] == expected["df"]
        first = wide.tidy().iloc[-int(expected["df"])]
        assert_allclose(
            table.loc[name, ["estimate", "se"]].tolist(),
            [first["estimate"], first["se"]],
            close,
            close,
        )
    with pytest.raises(oj.ModelError, match="must itself have"):
        oj.scan(oj.fit(model, DATA), candidates, test, interaction="b")


@pytest.mark.parametrize("test", TESTS)
def test_rare_candidates_get_firths_estimate(test):
    columns = [carried_by(3, 3, 3), 2 - carried_by(0, 0, 0, 0), carried_by(3, 3, 3, 3, 2)]
    columns[0][7] = np.nan
    table = oj.scan(oj.fit(MODEL, DATA), np.column_stack(columns), test)
    assert table["firth"].tolist() == [True, True, False]
    for column, (_, row) in zip(columns, table.iterrows(), strict=True):
        data = DATA.assign(c=column).dropna()
        own = oj.fit(MODEL + " + c", data, penalty=oj.Firth() if row["firth"] else None)
        assert_allclose([row["estimate"], row["se"]], [own.params["c"], own.se["c"]], 0.03)
        if test == "lr":
            gain = quietly(oj.fit, MODEL + " + c", data).loglik - oj.fit(MODEL, data).loglik
            assert row["statistic"] == pytest.approx(2 * gain, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("b ~ a", {}),
        (PAIR, {"part": "y"}),
        (MODEL, {"interaction": "t"}),
        (oj.Cumulative(MODEL, link="cloglog"), {}),
    ],
)
def test_other_models_have_finite_estimates_for_rare_candidates(model, options):
    highest = DATA["b"].rank() > 399 if model == "b ~ a" else carried_by(*[3] * 8)
    row = oj.scan(oj.fit(model, DATA), np.c_[highest], "wald", **options).iloc[0]
    assert row["firth"] and row["status"] == "separated"
    assert np.isfinite(row["se"]) and (row["estimate"] > 1 or "interaction" in options)


@pytest.mark.parametrize("test", TESTS)
@pytest.mark.parametrize("centre", ["p", "r"])
def test_a_separated_centre_or_a_penalty_does_not_block_a_scan(test, centre):
    small = (DATA["y"] == 0) & (DATA.index < 40)
    data = DATA.assign(g=np.where(small, centre, np.where(DATA["g"] == "q", "q", "qq")))
    model, candidates = MODEL + " + g", np.c_[variants(2), DATA["z"], carried_by(3, 3)]
    expected = oj.scan(oj.fit(model, data[~small]), candidates[~small], test)
    for penalty in (None, oj.Firth(), oj.Ridge(5.0)):
        table = oj.scan(quietly(oj.fit, model, data, penalty=penalty), candidates, test)
        assert_allclose(table[["estimate", "se", "p"]], expected[["estimate", "se", "p"]], 1e-3)
        assert_allclose(table[["n", "mean"]].T, [[400] * 4, candidates.mean(0)])


@pytest.mark.parametrize(
    ("model", "errors"),
    [
        (MODEL, {"cluster": "id"}),
        (MODEL, {"sampling_weights": "b"}),
        (MODEL, {"survey": oj.Survey("b", strata="stratum", cluster="id")}),
        pytest.param("b ~ a", {"cluster": "id"}, marks=pytest.mark.slow),
    ],
)
def test_a_robust_scan_has_the_errors_of_the_wider_fit(model, errors):
    candidates = np.c_[variants(3), variants(3, rows=80).repeat(5, 0)].astype(float)
    candidates[::50, 0] = np.nan
    fit = oj.fit(model, DATA, **errors)
    wald, score = (oj.scan(fit, candidates, test) for test in ("wald", "score"))
    for i, column in enumerate(candidates.T):
        own = oj.fit(model + " + c", DATA.assign(c=column), **errors).tidy().loc["c"]
        assert_allclose(
            wald[["estimate", "se", "p"]].iloc[i], own[["estimate", "se", "p"]].tolist(), 1e-4
        )
    assert_allclose(score["se"], wald["se"], 0.06)
    with pytest.raises(oj.ModelError, match="Wald test"):
        oj.scan(fit, candidates, "lr")


class Lazy:
    """What zarr and h5py have in common."""

    def __init__(self, values):
        self._values, self.shape, self.dtype = values, values.shape, values.dtype
        self.chunks, self.reads = (100, 7), []

    def __getitem__(self, key):
        self.reads.append(key[1])
        return self._values[key].copy()


@pytest.mark.parametrize("test", ["score", "wald"])
def test_sources_of_candidates(test, tmp_path):
    fit, values = oj.fit(MODEL, DATA), variants(60)
    np.save(tmp_path / "rows.npy", values)
    np.save(tmp_path / "columns.npy", values.T.copy())
    expected = oj.scan(fit, values, test)
    for source in (
        Lazy(values),
        scipy.sparse.csr_matrix(values),
        scipy.sparse.coo_array(values),
        np.load(tmp_path / "rows.npy", mmap_mode="r"),
        np.load(tmp_path / "columns.npy", mmap_mode="r").T,
        iter([values[:, :1], scipy.sparse.csc_array(values[:, 1:50]), Lazy(values[:, 50:])]),
    ):
        with oj.using(memory=16 * 400 * 25):
            pd.testing.assert_frame_equal(oj.scan(fit, source, test), expected, rtol=1e-4)
    for source, message in [(iter([]), "used up"), (Lazy(values.T), "Transpose")]:
        with pytest.raises(oj.DataError, match=message):
            oj.scan(fit, source, test)


def test_several_outcomes_share_one_pass():
    data = DATA.assign(z=DATA["z"].mask(DATA.index < 30))
    fits, values = [oj.fit(MODEL, data), oj.fit("z ~ a", data)], variants(40)
    with oj.using(memory=16 * 400 * 25):
        table = oj.scan(fits, source := Lazy(values))
    assert source.reads == [slice(0, 21), slice(21, 40)]
    for name, fit in zip("yz", fits, strict=True):
        pd.testing.assert_frame_equal(table.loc[name], oj.scan(fit, values))
    with pytest.raises(oj.DataError, match="same rows"):
        oj.scan([fits[0], oj.fit(MODEL, DATA[1:])], values)


def test_candidates_are_never_held_whole():
    fit, block = oj.fit(MODEL, sample(4000)), variants(250, rows=4000)
    tracemalloc.start()
    with oj.using(memory=5e7):
        oj.scan(fit, (block.copy() for _ in range(60)), progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60 * block.nbytes / 4


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.3, 0.01])
@pytest.mark.parametrize("errors", [{"cluster": "id"}, {"sampling_weights": "w"}])
def test_a_robust_score_scan_holds_its_size(share, errors):
    rng, families = np.random.default_rng(0), np.arange(2000) // 4
    latent = rng.logistic(size=2000) + ("cluster" in errors) * 2 * rng.normal(size=500)[families]
    data = pd.DataFrame({"a": rng.normal(size=2000), "id": families, "w": rng.gamma(3, size=2000)})
    fit = oj.fit("y ~ a", data.assign(y=np.digitize(latent + data["a"], [1.5, 3, 4])), **errors)
    shared = rng.binomial(1, share, (500, 10_000)).astype(np.int8)[families]
    p = oj.scan(fit, shared + (rng.random(shared.shape) < share), progress=False)["p"]
    assert (0.04 if share > 0.1 else 0.015) < (p < 0.05).mean() < 0.06
    assert (p < 1e-3).sum() < 25


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.3, 0.01])
def test_an_interaction_scan_holds_its_size(share):
    data = sample(1000)
    # Candidates that follow the outcome alike in both groups have only their own effect.
    data["t"] = np.random.default_rng(1).permutation(data["t"])
    odds = share * np.exp(0.25 * (data[["y"]].to_numpy() - 1.5) * (np.arange(2000) % 2))
    fit = oj.fit(MODEL, data)
    p = oj.scan(fit, variants(2000, odds, 1000), interaction="t", progress=False)["p"]
    assert 0.03 < (p < 0.05).mean() < 0.065


@pytest.mark.parametrize("model", ["y ~ a + t + g", oj.Cumulative("y ~ a + t", nominal="t")])
def test_the_series_starts_a_refit_at_its_maximum(model):
    data = sample(4000)
    candidate = variants(1, rows=4000)[:, 0] / 2 + data["a"].to_numpy() / 4
    scan = ScanModel.of(oj.fit(model, data), None, "proportional", None)
    start = OneMoreSlope.of(scan.fit, scan.wider).at(Changes(columns=candidate[None, None]))[0]
    wider = replace(scan.fit.model, formula=scan.fit.model.formula + " + c")
    assert_allclose(start, oj.fit(wider, data.assign(c=candidate)).params, atol=3e-6)


@pytest.mark.parametrize("test", ["lr", "score"])
def test_an_interactions_margins_are_modified_too(test):
    data = DATA.assign(a=DATA["a"] + 5, c=DATA["b"] + DATA["y"] * DATA["t"] / 4)
    found = oj.scan(oj.fit("y ~ t * a", data), data[["c"]], test, interaction="a:t")
    fits = (oj.fit(model, data) for model in ("y ~ t * a + c * (t + a)", "y ~ t * a * c"))
    expected = oj.compare(*fits, test=test)["statistic"].iloc[1]
    assert found["statistic"].item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("model", "term"),
    [("y ~ a + t + center(a):t", "center(a):t"), ("y ~ I(2 * a) + a * t", "y:a:t")],
)
def test_margins_are_found_however_they_are_written(model, term):
    data = DATA.assign(a=DATA["a"] + 5)
    found = oj.scan(quietly(oj.fit, model, data), data[["b"]], "lr", interaction=term)
    expected = oj.scan(oj.fit("y ~ a * t", data), data[["b"]], "lr", interaction="a:t")
    assert_allclose(found["statistic"], expected["statistic"], rtol=1e-5)


@pytest.mark.parametrize("errors", [{}, {"sampling_weights": "b"}, {"weights": 1 + DATA["t"]}])
def test_the_screen_passes_every_candidate_that_is_far_from_normal(errors):
    model = ScanModel.of(oj.fit(MODEL, DATA, **errors), None, "proportional", None)
    rng, tails = np.random.default_rng(0), ScoreTails(model.added, model.fit)
    candidates = np.hstack(
        [rng.standard_t(3, (400, 200)), rng.random((400, 200)) < np.linspace(0.02, 0.5, 200)]
    )
    moments, statistic = model.added.moments(candidates), rng.uniform(1, 12, 400)
    far = tails.are_far_from_normal(candidates.T - moments.mean[:, None], statistic)
    passed = tails.may_be_far_from_normal(moments, statistic)
    assert far.any() and passed[far].all() and not passed.all()


def test_each_part_keeps_its_own_spelling_of_an_interaction():
    layout = build(oj.GlobalOdds("y ~ a * t", "z ~ t * a"), Frame(DATA), {}).layout
    for part, term in [("y", "a:t"), ("z", "t:a")]:
        for spelling in ("a:t", "t:a"):
            chosen = np.array(names(layout))[term_mask(layout, spelling, part)]
            assert chosen.tolist() == [f"{part}:{term}"]


@pytest.mark.parametrize("errors", [{"robust": True}, {"sampling_weights": "b"}])
def test_dosages_of_rare_variants_are_tested_as_their_calls(errors):
    rng, fit = np.random.default_rng(0), oj.fit("y ~ a + t", sample(600), **errors)
    calls = 1.0 * (rng.random((600, 60)).argsort(0) < 2)
    dosages = abs(calls - rng.integers(4, size=calls.shape) / 1000)
    hard, soft = (oj.scan(fit, each, "wald") for each in (calls, dosages))
    assert soft["p"].min() > 1e-3
    assert_allclose(soft["se"][~hard["firth"]], hard["se"][~hard["firth"]], rtol=0.05)


def test_a_score_scan_keeps_a_candidate_whose_gaps_leave_a_site_separated():
    data, rng = sample(600), np.random.default_rng(0)
    data["small"], data.loc[:5, "y"] = data.index < 6, [3, 3, 3, 3, 3, 0]
    values = (data["y"] + 3 * rng.normal(size=600)).mask((data["y"] == 0) & (data.index % 5 == 0))
    fit = oj.fit("y ~ a + small", data)
    score, ratio = (oj.scan(fit, values.to_frame(), test).iloc[0] for test in ("score", "lr"))
    assert_allclose(score["statistic"], ratio["statistic"])
    with pytest.raises(oj.DataError, match="'day' of candidates holds text or times"):
        oj.scan(fit, pd.DataFrame({"day": pd.date_range("2020", periods=600)}))
