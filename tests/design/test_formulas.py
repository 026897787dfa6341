"""What a formula may say, columns of any name, and the limits on its size."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax.design import coding, formulas
from ordjax.design.frames import read
from ordjax.design.linear_forms import linear_hypothesis
from tests.support import sample

DATA = sample(300)


def sides_and_columns(model, frame):
    model = oj.Cumulative(model) if isinstance(model, str) else model
    sides = formulas.parse(model, tuple(frame)).sides
    return sides, {name: read(name, frame[name]) for name in frame}


def labels(model, columns=()):
    return [list(map(formulas.label, side.terms)) for side in formulas.parse(model, columns).sides]


@pytest.mark.parametrize(
    ("terms", "remedy"),
    [
        ("a + a**2", "I(a**2)"),
        ("a^2", "I(a**2)"),
        ("(a)**3", "I(a**3)"),
        ("t:b**0.5", "I(b**0.5)"),
        ("np.log(b)**2", "I(np.log(b)**2)"),
        ("`a b`**2", "I(`a b`**2)"),
        ("(a:b)**2", "I((a * b)**2)"),
        ("a * a", "I(a**2)"),
        ("a + a:a", "I(a**2)"),
        ("(a + b)**0.5", "I()"),
        ("I(a^2)", "I(a**2)"),
        ("log(1 + t^2)", "log(1 + t**2)"),
        ("log(b, 2)", "log(base)"),
        ("exp10(a)", "I(10**x)"),
        ("lag(a)", "shift()"),
        ("hashed(g, 5)", "C(x)"),
        ("rcs(a, 4)", "cr(x"),
        ("t:ns(a, df = 3)", "cr(x"),
        ("factor(t)", "C(x)"),
        ("as.factor(t)", "C(x)"),
        ("relevel(g, ref = 'q')", "contr.treatment"),
    ],
)
def test_misleading_spellings_are_refused_with_the_right_one(terms, remedy):
    for model in [
        f"y ~ {terms}",
        *(oj.Cumulative("y ~ 1", **{role: terms}) for role in ("trend", "nominal", "scale")),
        oj.GlobalOdds("y ~ 1", "z ~ 1", terms),
    ]:
        with pytest.raises(oj.ModelError) as error:
            oj.fit(model, DATA)
        assert remedy in str(error.value)


def test_a_power_of_a_sum_is_its_interactions():
    assert labels(oj.Cumulative("y ~ (a + b + t)**2"))[0] == ["a", "b", "t", "a:b", "a:t", "b:t"]
    assert labels(oj.Cumulative("y ~ (a + b)^99"))[0] == ["a", "b", "a:b"]


def test_a_dot_stands_for_the_columns_wherever_it_is():
    assert labels(oj.Cumulative("y~t*.", scale=".-t"), ("y", "a", "t")) == [
        ["t", "a", "t:a"],
        ["a"],
    ]
    assert labels(oj.Cumulative("y ~ . - a.b - `c`"), ("y", "a.b", "c", "d"))[0] == ["d"]


NAMES = ["1", "0", "offset", "C", "I", "np", "scale", "center", "Intercept", "Sum", "Q", "a:b", "."]
NAMES += ["lambda", "True", "b_", 'it\'s "so" \\', "\N{MICRO SIGN}g", "log(b)", "exp10(b)"]
EVERY_USE = (
    "y ~ `a` * t + center(np.sin(`a`)):C(g, Sum)"
    " + scale(np.exp(`a`)) + I(center(`b+`)**2) + offset(`b+`)"
)


@pytest.mark.parametrize("name", NAMES)
def test_a_columns_name_changes_nothing(name):
    data = DATA.rename(columns={"b": "b+"})
    wanted, renamed = oj.fit(EVERY_USE, data), data.rename(columns={"a": name})
    fit = oj.fit(EVERY_USE.replace("`a`", f"`{name}`"), renamed)
    assert_allclose(fit.params, wanted.params)
    assert_allclose(fit.predict(renamed[:5]), wanted.predict()[:5])


def test_columns_of_like_names_keep_their_own_centres():
    data = DATA.rename(columns={"a": "x 1", "b": "x-1"})
    fit = oj.fit(
        "y ~ center(`x 1`) + center(`x-1`) + I(`x 1` * `x 1 b`)",
        data.assign(**{"x 1 b": DATA["t"]}),
    )
    centred = DATA.assign(a=DATA["a"] - DATA["a"].mean(), b=DATA["b"] - DATA["b"].mean())
    assert_allclose(
        fit.params, oj.fit("y ~ a + b + u", centred.assign(u=DATA["a"] * DATA["t"])).params
    )


def test_integer_column_labels():
    data, wanted = (
        DATA[["a", "b", "t", "y"]].set_axis([0, 1, 2, "y"], axis=1),
        oj.fit("y ~ a + b + t", DATA),
    )
    for formula in ("y ~ .", "y ~ 1 + `0` + `1` + `2`"):
        fit = oj.fit(formula, data)
        assert list(fit.params.index[3:]) == ["0", "1", "2"]
        assert_allclose(fit.params, wanted.params)


def test_an_unused_column_named_like_a_module_drops_no_rows():
    assert oj.fit("y ~ np.log(b) + C(g, Sum)", DATA.assign(np=np.nan, Sum=np.nan)).nobs == 300


def test_a_level_may_start_with_underscores():
    data = DATA.assign(g=pd.Categorical(DATA["g"]).rename_categories({"r": "__other__"}))
    assert_allclose(oj.fit("y ~ a * g", data).params, oj.fit("y ~ a * g", DATA).params)


@pytest.mark.parametrize(
    ("terms", "name"),
    [
        ("g + `g[T.q]`", "g[T.q]"),
        ("g * a + `g[T.q]` * b", "g[T.q]"),
        ("g * a + `g[T.q]`", "g[T.q]"),
        ("a:b + `a:b`", "a:b"),
        ("g:b + `g:b`", "g:b"),
        ("log(b) + `log(b)`", "log(b)"),
        ("log(b):`log(b)`", "log(b)"),
    ],
)
def test_two_things_of_one_name_are_refused(terms, name):
    with pytest.raises(oj.ModelError, match="Rename") as error:
        oj.fit(f"y ~ {terms}", DATA.assign(**{name: DATA["z"]}))
    assert repr(name) in str(error.value)


@pytest.mark.parametrize(
    "terms",
    [
        "a + g + C(t) + offset(b)",
        "g:C(z) + a:g + np.where(a > 0, 'up', 'down')",
        "g * bs(a, df=5) + bs(b, knots=[2], degree=2) + poly(a, 3):C(t, levels=[0, 1, 2])",
        "cr(a, df=4, constraints='center') + cc(center(b), 3)",
    ],
)
def test_widths_are_those_of_the_coded_columns(terms):
    (side, _), columns = sides_and_columns(f"y ~ {terms}", DATA)
    assert coding.widths(side, columns, 300) == coding.code(side, columns, 300)[0].widths


def peak_megabytes(function, *args):
    tracemalloc.start()
    try:
        function(*args)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "terms",
    [
        "u + v",
        "u + C(v)",
        "u + u:a",
        "u + bs(a, df=1500)",
        "bs(a, df=1600) + cr(b, 1600)",
        "bs(a, df=60):poly(b, 60)",
        "poly(a, 10**9)",
        "C(t, levels=range(5000))",
    ],
)
def test_too_many_columns_are_refused_before_any_is_made(terms):
    rows = np.arange(20_000)
    data = sample(len(rows)).assign(u=pd.Categorical(rows % 2000), v=pd.Categorical(rows // 10))

    def refuse():
        with pytest.raises(oj.ModelError, match="parameter"):
            oj.fit(f"y ~ {terms}", data)

    assert peak_megabytes(refuse) < 15


def test_too_many_interactions_are_refused_before_they_are_listed():
    with pytest.raises(oj.ModelError, match="3,000 terms"):
        formulas.parse(oj.Cumulative("y ~ .**4"), tuple(f"x{i}" for i in range(200)))


@pytest.mark.parametrize(
    ("model", "levels", "total"),
    [
        (oj.Cumulative("y ~ a", nominal="u"), [5], 1 + 4 * 1100),
        (oj.Cumulative("y ~ u", trend="u", scale="u"), [5], 3 * 1100),
        (oj.GlobalOdds("y ~ u", "z ~ a", oj.Association(nominal="u")), [4, 3], 1 + 7 * 1100),
    ],
)
def test_the_limit_counts_every_side_and_cut(model, levels, total):
    data = sample(4000).assign(u=pd.Categorical(np.arange(4000) % 1101))
    sides, columns = sides_and_columns(model, data)
    with pytest.raises(oj.ModelError, match=f"{total:,} parameters"):
        coding.check_size(sides, levels, columns, 4000)


def test_a_hypothesis_is_linear_in_the_number_of_names():
    names = [*(f"Intercept[>={level}]" for level in range(5000)), "1", "a", "g[T.q]"]
    text = "2 * g[T.q] - (a + `1`) / 4 = 1 + `Intercept[>=3]`"
    assert peak_megabytes(linear_hypothesis, text, names) < 2
    weights, value = linear_hypothesis(text, names)
    assert (weights, value) == ({"g[T.q]": 2, "a": -0.25, "1": -0.25, "Intercept[>=3]": -1}, 1)
    with pytest.raises(oj.ModelError, match="Did you mean 'g\\[T.q\\]'"):
        linear_hypothesis("a - g[T.x]", names)
