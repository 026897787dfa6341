"""Saved models: the same answers without the rows, the format itself, and files that are wrong."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace
from decimal import Decimal
from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import ordjax as oj
from ordjax.design.allowed import FUNCTIONS
from ordjax.fitting import model_file
from ordjax.fitting.between import Between
from tests.support import CASES, PAIR, TREND, quietly, sample


@cache
def data(rows=300):
    frame, rng = sample(rows), np.random.default_rng(1)
    shift = np.random.default_rng(2).integers(-1, 2, (2, rows))[:, np.arange(rows) // 6]
    return frame.assign(
        u=np.clip(frame["y"] + shift[0] + shift[1] * (2 * frame["b"] - 4).round(), 0, 3),
        v=(frame["a"] + rng.logistic(size=rows)).round(1),
        site=np.arange(rows) // 6,
        w=rng.uniform(1, 3, rows),
        twice=2 * frame["a"],
        top=(frame["y"] == 3) & (frame["b"] > 2.5),
        band=pd.cut(frame["b"], [1, 1.5, 2.2, 3]),
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta((100 * frame["b"]).round(), "D"),
        grade=pd.Categorical.from_codes(frame["y"], ["none", "mild", "bad", "worst", "?"], True),
        far=1e6 + frame["a"],
    ).rename(columns={"twice": "a (twice)"})


def imputed(model, **options):
    noise = np.random.default_rng(0).normal(size=(3, 300)) * (np.arange(300) < 60)
    return oj.fit_imputed(model, [data().assign(a=data()["a"] + e) for e in noise], **options)


def plain(model, **options):
    return lambda: oj.fit(model, data(), **options)


SPLINES = 'grade ~ cr(a, df=3, constraints="center") + poly(b, 2) * t + C(g, contr.treatment("q"))'
QUICK = {
    "trend": plain(TREND, cluster="site"),
    "two outcomes": plain(PAIR),
    "splines": plain(SPLINES),
    "many levels": plain("v ~ a + t"),
    "imputed": lambda: imputed("y ~ a + b + t"),
}
SLOW = {
    "transforms": plain("y ~ bs(a, df=4) + scale(log(b)) + offset(t / 2) + center(w):g"),
    "cyclic": plain("y ~ cc(a, df=3, constraints='center') + standardize(b) + I(w > 2)"),
    "kinds of column": plain("y ~ band + day + C(t) + np.clip(`a (twice)`, -1, 1)"),
    "scale": plain(oj.Cumulative("y ~ far + t", scale="b", nominal="t", link="probit")),
    "scores": plain(oj.Cumulative("y ~ a + t", trend="t", scores={"t": [0, 1, 3]})),
    "aliased": plain("y ~ a + `a (twice)` + t"),
    "separated": plain("y ~ a + top"),
    "ridge": plain("y ~ a + top", penalty=oj.Ridge(2)),
    "smooth": plain(oj.Cumulative("y ~ a", nominal="t"), penalty=oj.Smooth(3, "trend")),
    "firth": plain("y ~ a + top", penalty=oj.Firth()),
    "random slope": plain("u ~ a + t + (1 + center(b) | site)"),
    "random slope, far": plain("u ~ a + t + (1 + I(b + 20) | site)"),
    "random, two outcomes": plain(oj.GlobalOdds("u ~ a + (1 | site)", "z ~ a", "t")),
    "random, imputed": lambda: imputed("u ~ a + t + (1 | site)"),
    "no terms": plain("y ~ 1"),
    "independent": plain(oj.GlobalOdds("y ~ a", "z ~ a", None)),
    "survey": plain("y ~ a + t", survey=oj.Survey("w", strata="g")),
    "many levels, robust": plain("v ~ a + t", robust=True),
    "many levels, clusters": plain("v ~ a + t", cluster="site"),
    "many levels, imputed": lambda: imputed("v ~ a + t"),
}
MODELS = [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]


def answers(fit):
    new, outcome = data()[5:9], fit.layout.outcomes[0].name
    last = fit.tidy().query("role != 'effect'").index[-1]
    tables = [fit.tidy(), fit.cov, fit.confint(), fit.predict(new), fit.contrast(last)]
    tables += [fit.mean(new, outcome=outcome), fit.probabilities(new), fit.test_terms()]
    return [*tables, fit.quantiles(new, outcome=outcome), fit.anova()]


@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_model_gives_the_same_answers(name, tmp_path):
    fit = quietly((QUICK | SLOW)[name])
    fit.save(tmp_path / "model.json")
    loaded = oj.load(tmp_path / "model.json")
    assert str(loaded) == str(fit) and loaded.model == fit.model and isinstance(loaded, oj.Fit)
    for ours, theirs in zip(quietly(answers, loaded), quietly(answers, fit), strict=True):
        assert_frame_equal(ours, theirs, rtol=1e-6, atol=1e-9)
    if not name.startswith("random"):
        assert_allclose(loaded.arrays(data()[:3]).x, fit.arrays(data()[:3]).x)
    pickle.loads(pickle.dumps(loaded)).save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == (tmp_path / "model.json").read_text()


def test_a_loaded_model_has_the_same_default_values(tmp_path):
    frame = data().assign(dose=data()["site"] % 4, money=data()["w"].round(2).map(Decimal))
    model = "y ~ bs(a, df=4) + t * b + g * day + dose * band + money"
    (fit := oj.fit(model, frame, sampling_weights="w")).save(tmp_path / "model.json")
    loaded = oj.load(tmp_path / "model.json")
    for call in (oj.Fit.odds_ratios, lambda fit: fit.odds_ratios("band", by="dose")):
        assert_frame_equal(call(loaded), call(fit), rtol=1e-6)
    plt.switch_backend("Agg")
    ours, theirs = (
        oj.plot.probabilities(each, "a").lines[0].get_xydata() for each in (loaded, fit)
    )
    plt.close("all")
    assert_allclose(ours, theirs, rtol=1e-6)
    assert_allclose(ours[[0, -1], 0], [frame["a"].min(), frame["a"].max()])


def keys(document):
    if isinstance(document, dict):
        return {key: keys(value) for key, value in document.items()}
    return list(map(keys, document)) if isinstance(document, list) else None


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, name) for name in QUICK]
    + [pytest.param(version, "random slope", marks=pytest.mark.slow) for version in (1, 2)],
)
def test_files_of_every_version(version, name, tmp_path):
    """These files must never be written again: they are what users have."""
    path = CASES / "saved" / f"{version}-{name.replace(' ', '-')}.json"
    loaded, fit = oj.load(path), quietly((QUICK | SLOW)[name])
    if version == 1:  # It gives the large-sample intervals that it gave when it was saved.
        fit = replace(fit, between=Between.none(len(fit.kept)))
    # Another quadrature may move a new fit within its own accuracy.
    atol = 1e-3 if fit.likelihood.effects else 1e-6
    for ours, theirs in zip(answers(loaded), answers(fit), strict=True):
        assert_frame_equal(ours, theirs, rtol=max(1e-4, atol), atol=atol)
    fit.save(tmp_path / "model.json")  # Any other layout needs another version.
    now, then = (json.loads(each.read_text()) for each in (tmp_path / "model.json", path))
    now["fit"]["notes"] = then["fit"]["notes"]
    assert (now["version"], keys(now)) == (version, keys(then))


@pytest.mark.slow
def test_in_another_process(tmp_path):
    (fit := quietly(QUICK["splines"])).save(tmp_path / "model.json")
    script = (
        "import sys, ordjax as oj; new = {'a': 0.3, 'b': 2.0, 't': 1, 'g': 'r'};"
        "print(*oj.load(sys.argv[1]).probabilities(new).to_numpy().ravel())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.json"])
    expected = fit.probabilities({"a": 0.3, "b": 2.0, "t": 1, "g": "r"})
    assert_allclose(np.array(printed.split(), float), expected.to_numpy().ravel())


@pytest.mark.parametrize("options", [{}, {"robust": True}, {"cluster": "site"}])
def test_the_file_does_not_grow_with_the_rows(options, tmp_path):
    frame = data(3000).assign(v=lambda d: (8 * d["v"]).round().clip(-20, 20))
    oj.fit("v ~ a + t", frame, **options).save(tmp_path / "model.json")
    assert (tmp_path / "model.json").stat().st_size < (60_000 if "cluster" in options else 15_000)


@pytest.mark.parametrize(
    "call",
    [
        *(oj.Fit.predict, oj.Fit.residuals, oj.Fit.marginal_effects, oj.Fit.check_odds),
        *(oj.Fit.null_test, oj.Fit.goodness_of_fit, oj.Fit.influence, oj.Fit.leave_one_out),
        *(oj.Fit.brant_test, oj.bootstrap, oj.jackknife, oj.cross_validate),
        lambda fit: fit.confint(method="profile"),
        lambda fit: fit.treatment_effect("t"),
        lambda fit: oj.permutation_test(fit, "t"),
        lambda fit: oj.scan(fit, data()[["w"]]),
    ],
)
def test_calls_that_need_rows_say_so(call):
    with pytest.raises(oj.ModelError, match="rows"):
        call(oj.load(CASES / "saved" / "1-splines.json"))


@pytest.mark.parametrize(
    "term", ["I(a - a.mean())", "np.sort(a)", "I(a.abs())", "I(a[::-1].values)"]
)
def test_other_terms_are_refused_at_saving(term, tmp_path):
    with pytest.raises(oj.ModelError, match="saved model cannot have"):
        oj.fit(f"y ~ {term} + b + t", data()).save(tmp_path / "model.json")
    assert not list(tmp_path.iterdir())


def edited(folder, change, name="trend"):
    """A copy of a good file, changed, with a checksum to match."""
    document = json.loads((CASES / "saved" / f"1-{name}.json").read_text())
    content = {key: document[key] for key in ("model", "fit")}
    change(content)
    model_file.write(content, folder / "edited.json")
    return folder / "edited.json"


@pytest.mark.parametrize(
    ("field", "text"),
    [("formula", "y ~ {}"), ("formula", "y ~ ({} | g)"), ("trend", "{}"), ("scale", "{}")],
)
@pytest.mark.parametrize(
    "term",
    [
        "I(open('mark', 'w'))",
        "np.save('mark', a)",
        "I(a.to_csv('mark'))",
        "center(a + (lambda: open('mark', 'w'))())",
        "C(g, [open('mark', 'w') for _ in [1]])",
        "np.log(a, a)",
    ],
)
def test_other_terms_are_refused_at_loading(term, field, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = text.format(term)
    path = edited(tmp_path, lambda content: content["model"]["margins"][0].update({field: text}))
    with pytest.raises(oj.DataError, match=r"cannot have the term|takes no base"):
        oj.load(path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("field", ["formula", "trend", "scale", "scores"])
def test_what_precedes_a_second_tilde_is_not_run(field, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "center(open('mark', 'w').close()) ~ a"
    value = {"formula": f"y ~ {text}", "scores": {text: [0, 1, 2]}}.get(field, text)
    path = edited(tmp_path, lambda content: content["model"]["margins"][0].update({field: value}))
    with pytest.raises(oj.DataError, match="Cannot read the terms"):
        oj.load(path)
    assert list(tmp_path.iterdir()) == [path]


def test_the_calls_that_name_a_transforms_state_are_checked_too(tmp_path, monkeypatch):
    """anova evaluates their arguments."""
    monkeypatch.chdir(tmp_path)
    state = {"bs(open('mark', 'w').close() or `a`)": {"knots": [0, 1], "lower": 0, "upper": 1}}
    path = edited(
        tmp_path, lambda c: c["model"]["codings"][0]["transforms"].update(state), "splines"
    )
    with pytest.raises(oj.DataError, match="cannot have the term"):
        oj.load(path).anova()
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:500], "damaged"),
        (lambda text: "", "not JSON"),
        (lambda text: "[1]", "not a model"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "version 99.*Upgrade"),
        (lambda text: text.replace('"nobs": 300', '"nobs": 301'), "checksum"),
    ],
)
def test_damaged_and_newer_files(change, message, tmp_path):
    (tmp_path / "bad.json").write_text(change((CASES / "saved" / "1-trend.json").read_text()))
    with pytest.raises(oj.DataError, match=f"bad.json.*{message}"):
        oj.load(tmp_path / "bad.json")


@pytest.mark.parametrize("name", ["trend", "splines", "many-levels"])
def test_another_program_may_write_the_file_again(name, tmp_path):
    """JavaScript drops the point of a whole number, and databases sort the keys."""
    path = CASES / "saved" / f"1-{name}.json"
    document = json.loads(
        path.read_text(), parse_float=lambda t: int(x) if (x := float(t)).is_integer() else x
    )
    (tmp_path / "model.json").write_text(json.dumps(document, indent=2, sort_keys=True), "utf-16")
    assert str(oj.load(tmp_path / "model.json")) == str(oj.load(path))


@pytest.mark.parametrize("key", ["estimates", "names", "centre"])
def test_parts_that_do_not_fit_together(key, tmp_path):
    with pytest.raises(oj.DataError, match="Cannot load"):
        oj.load(edited(tmp_path, lambda content: content["fit"][key].pop()))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    (path := tmp_path / "model.json").write_text("old")
    monkeypatch.setattr(model_file.os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        QUICK["trend"]().save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_the_manual_lists_what_a_term_may_use():
    page = (CASES.parents[1] / "docs" / "saving.md").read_text()
    assert [name for name in FUNCTIONS if f"`{name.split('.')[-1]}`" not in page] == []
