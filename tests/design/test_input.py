"""Frames as people have them: the clean result, or a message that names the cause."""

import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from tests.support import quietly, sample

DATA, FORMULA = sample(200), "y ~ a + t + g"
NAMES = np.array(["none", "mild", "bad", "worst"])

SAME_DATA = {
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda d: d.astype(object),
    "booleans": lambda d: d.assign(t=d["t"] == 1),
    "decimals": lambda d: d.assign(a=d["a"].map(Decimal)),
    "bytes": lambda d: d.assign(g=d["g"].str.encode("utf-8")),
    "small integers": lambda d: d.astype({"t": "int8", "y": "uint8"}),
    "repeated index": lambda d: d.set_axis([7] * len(d)),
    "unused categories": lambda d: d.assign(g=pd.Categorical(d["g"], ["o", "p", "q", "r", "s"])),
    "ordered outcome": lambda d: d.assign(y=pd.Categorical(NAMES[d["y"]], NAMES, ordered=True)),
    "unsorted numeric categories": lambda d: d.assign(y=pd.Categorical(d["y"], [2, 0, 3, 1])),
    "csv": lambda d: pd.read_csv(io.StringIO(d.to_csv())),
    "mapping": lambda d: d.to_dict("list"),
    "polars": pl.from_pandas,
    "polars lazy": lambda d: pl.from_pandas(d).lazy(),
    "polars enums": lambda d: pl.from_pandas(d.assign(y=NAMES[d["y"]])).cast(
        {"y": pl.Enum(NAMES), "g": pl.Enum([*"pqr"])}
    ),
    "polars categorical": lambda d: pl.from_pandas(d).cast({"g": pl.Categorical, "t": pl.Boolean}),
}


@pytest.mark.parametrize("form", SAME_DATA)
def test_the_same_data_in_another_form(form):
    data, clean = SAME_DATA[form](DATA), oj.fit(FORMULA, DATA)
    fit = oj.fit(FORMULA, data)
    assert list(fit.params.index[3:]) == ["a", "t", "g[T.q]", "g[T.r]"]
    assert_allclose(fit.params, clean.params, rtol=1e-9)
    assert_allclose(fit.predict(data), clean.predict(DATA), atol=1e-10)


@pytest.mark.parametrize(
    "form",
    ["nullable", "arrow", "objects", "repeated index", "polars", "nan in polars", "blank text"],
)
def test_missing_values_are_dropped_and_counted(form):
    holed = DATA.assign(
        a=DATA["a"].mask(DATA.index < 3),
        g=DATA["g"].mask(DATA.index == 5),
        y=DATA["y"].mask(DATA.index == 6),
    )
    forms = SAME_DATA | {
        "nan in polars": lambda d: pl.from_pandas(d).with_columns(
            pl.col("a", "y").fill_null(np.nan)
        ),
        "blank text": lambda d: d.fillna({"g": " "}),
    }
    fit = oj.fit("y ~ center(a) + g", forms[form](holed))
    assert fit.notes == ["5 of 200 rows were dropped for missing values (y: 1, a: 3, g: 1)."]
    assert_allclose(fit.params, oj.fit("y ~ center(a) + g", holed.dropna()).params)


def test_another_librarys_frame_is_refused_by_name():
    lazy = type("DataFrame", (), {"__module__": "dask.dataframe.core"})()
    with pytest.raises(oj.DataError, match=r"not dask's DataFrame.*to pandas"):
        oj.fit(FORMULA, lazy)


def test_a_stata_file(tmp_path):
    DATA.assign(y=pd.Categorical(NAMES[DATA["y"]], NAMES)).to_stata(tmp_path / "data.dta")
    assert_allclose(
        oj.fit(FORMULA, pd.read_stata(tmp_path / "data.dta")).params, oj.fit(FORMULA, DATA).params
    )


@pytest.mark.parametrize(
    "dates",
    [lambda d: d, lambda d: d.dt.date, lambda d: d.dt.tz_localize("UTC"), lambda d: d - d[0]],
)
def test_dates_count_in_days(dates):
    days = (100 * DATA["a"]).round()
    fit = oj.fit(
        "y ~ when", DATA.assign(when=dates(pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")))
    )
    assert fit.params["when"] == pytest.approx(
        oj.fit("y ~ when", DATA.assign(when=days)).params["when"]
    )


def test_names_with_spaces_and_accents():
    data = DATA.rename(columns={"y": "gravité", "b": "dose (mg)", "g": "my group"})
    fit = oj.fit("gravité ~ log(`dose (mg)`) + `my group`", data)
    assert_allclose(fit.params, oj.fit("y ~ log(b) + g", DATA).params)


def test_a_dot_stands_for_the_other_columns():
    fit = oj.fit("y ~ .", DATA[["y", "a", "t"]].assign(w=2), weights="w")
    assert list(fit.params.index[3:]) == ["a", "t"]


def test_integers_do_not_overflow_in_transforms():
    data = DATA.assign(n=(DATA["b"] * 40).astype("int8"))
    assert_allclose(
        oj.fit("y ~ I(n ** 2)", data).params,
        oj.fit("y ~ m", data.assign(m=data["n"] ** 2.0)).params,
    )


def test_a_formula_without_an_intercept_is_the_same_model():
    fit = oj.fit("y ~ 0 + g", DATA)
    assert_allclose(fit.params, oj.fit("y ~ g", DATA).params)
    assert "intercepts stay" in fit.notes[0]


def test_c_keeps_an_enums_order_and_whole_numbers_names():
    data = pl.from_pandas(DATA).cast({"g": pl.Enum([*"rqp"]), "t": pl.Float64})
    assert list(oj.fit("y ~ C(g) + C(t)", data).params.index[3:]) == [
        "C(g)[T.q]",
        "C(g)[T.p]",
        "C(t)[T.1]",
    ]


def test_an_unused_level_does_not_shift_the_scores():
    data = sample(600).assign(y=lambda d: d["y"] + (d["y"] > 0))
    fit = oj.fit(oj.Cumulative("y ~ a", trend="t", levels=range(5)), data)
    assert_allclose(
        fit.params, oj.fit(oj.Cumulative("y ~ a", trend="t", scores=[1, 2, 3]), data).params
    )
    assert fit.notes == ["Levels of 'y' that no row has were dropped: 1."]


def text(column, **changes):
    return DATA.assign(
        **{column: [changes.get(f"at{i}", str(value)) for i, value in enumerate(DATA[column])]}
    )


REFUSED = [
    (FORMULA, text("a", at0="n/a"), {}, ["'a'", "'n/a'", "numbers as text"]),
    (FORMULA, text("t", at0=" 3"), {}, ["'t'", "' 3'"]),
    (
        FORMULA,
        DATA.assign(a=DATA["b"].round(1).astype(str).str.replace(".", ",")),
        {},
        ["'a'", "'1,1'", "decimal"],
    ),
    (
        FORMULA,
        DATA.assign(a=DATA["a"].astype(object).mask(DATA.index == 0, "?")),
        {},
        ["'a'", "'?'"],
    ),
    (
        FORMULA,
        DATA.assign(a=[f"2020-01-{i % 28 + 1:02}" for i in range(200)]),
        {},
        ["'a'", "to_datetime"],
    ),
    (FORMULA, text("g", at0="P ", at1="p"), {}, ["'g'", "'P '", "case or spaces"]),
    (FORMULA, DATA.assign(y=NAMES[DATA["y"]]), {}, ["'y'", "order", "levels=["]),
    (FORMULA, DATA.assign(y=pd.Categorical(NAMES[DATA["y"]])), {}, ["'y'", "order"]),
    (FORMULA, DATA.assign(y=1), {}, ["'y'", "one level"]),
    (oj.Cumulative(FORMULA, levels=[0, 1, 2]), DATA, {}, ["'y'", "not in levels", "3"]),
    (FORMULA, DATA.assign(a=np.inf), {}, ["'a'", "infinite"]),
    (FORMULA, DATA.assign(a=np.nan), {}, ["no rows", "a: 200"]),
    ("y ~ log(t)", DATA, {}, ["log(t)", "infinite"]),
    ("y ~ C(g, levels=['p', 'q'])", DATA, {}, ["'r'"]),
    ("y ~ center(aa)", DATA, {}, ["'aa'", "Did you mean 'a'"]),
    ("y ~ a + y", DATA, {}, ["also a covariate"]),
    ("y ~ a:offset(b)", DATA, {}, ["offset"]),
    ("a + b", DATA, {}, ["outcome"]),
    (FORMULA, pd.concat([DATA, DATA["a"]], axis=1), {}, ["2 columns named 'a'"]),
    (FORMULA, DATA.to_numpy(), {}, ["DataFrame"]),
    (FORMULA, DATA, {"weights": "a"}, ["'a'", "negative"]),
    (FORMULA, DATA, {"weights": DATA["b"][::-1]}, ["index"]),
    (FORMULA, DATA, {"wieghts": "b"}, ["Did you mean 'weights'"]),
    (FORMULA, DATA, {"penalty": 1.0}, ["Ridge"]),
    (oj.Cumulative(FORMULA, trend="a", scores=[0, 1]), DATA, {}, ["2 scores", "4 levels"]),
]


@pytest.mark.parametrize(
    ("model", "data", "options", "words"), REFUSED, ids=[case[3][-1] for case in REFUSED]
)
def test_refusals_name_the_cause(model, data, options, words):
    with pytest.raises(oj.OrdjaxError) as error:
        oj.fit(model, data, **options)
    assert [word for word in words if word not in str(error.value)] == []


def test_misspelt_options_get_the_nearest_name():
    with pytest.raises(ValueError, match="Did you mean 'probit'"):
        oj.Cumulative(FORMULA, link="probbit")
    with pytest.raises(ValueError, match="Did you mean 'nominal'"):
        oj.Cumulative(FORMULA, nominl="a")


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("y ~ id", "'id' has 100,000 levels"),
        ("y ~ C(a)", "100,000 levels"),
        ("y ~ C(u):C(v)", "parameters"),
        (oj.Cumulative("a ~ b", nominal="t"), "'a' has 100,000 levels"),
        (oj.GlobalOdds("a ~ 1", "y ~ 1", oj.Association(baseline="free")), "free baseline"),
    ],
)
def test_a_model_too_large_is_refused(model, words):
    data = sample(100_000).assign(
        id=lambda d: "s" + d.index.astype(str),
        u=lambda d: d.index % 300,
        v=lambda d: d.index // 300,
    )
    with pytest.raises(oj.ModelError, match=words):
        oj.fit(model, data)


def test_aliasing_is_judged_on_the_rows_used():
    data = DATA.assign(
        c=np.where(DATA.index < 5, 9, 2 * DATA["a"]),
        k=np.where(DATA.index < 5, 0, 0.1 + 0.2),
        w=DATA.index >= 5,
    )
    data.loc[::2, "k"] = 0.3
    with pytest.warns(oj.OrdjaxWarning, match="'c', 'k'"):
        fit = oj.fit("y ~ a + c + k", data, weights="w")
    assert_allclose(fit.se, oj.fit("y ~ a", data[5:]).se, rtol=1e-6)


def test_prediction_keeps_every_row():
    fit, new = oj.fit("y ~ center(a) + g", DATA), DATA.head(4).set_axis([*"xxyz"])
    found = fit.predict(new.assign(a=[np.nan, *new["a"][1:]]))
    assert list(found.index) == [*"xxyz"]
    assert found.iloc[0].isna().all()
    assert_allclose(found[1:], fit.predict(DATA)[1:4])
    assert fit.predict(new[:0]).shape == (0, 4)


@pytest.mark.parametrize("formula", ["y ~ a + g + C(t)", "y ~ a * g + C(t)"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"g": "s"}, "not seen: 's'"),
        ({"g": 1}, "not seen: 1"),
        ({"t": 2}, "not seen: 2"),
        ({"a": "1"}, "'a' held numbers"),
        ({"a": np.inf}, "infinite"),
    ],
)
def test_prediction_refuses_other_levels_and_types(formula, change, words):
    with pytest.raises(oj.DataError, match=words):
        oj.fit(formula, DATA).predict(DATA.head().assign(**change))


def test_prediction_outside_the_valid_region():
    fit = quietly(oj.fit, oj.Cumulative("y ~ a", trend="a"), DATA)
    with pytest.warns(oj.OrdjaxWarning, match="1 row is NaN.*negative") as caught:
        found = fit.predict({"a": [0, 1e3 * np.sign(fit.params["a[trend]"]), 1]})
    assert (len(caught), found.isna().all(axis=1).tolist()) == (1, [False, True, False])


def test_a_transform_that_returns_text_is_a_factor():
    data = sample(200).assign(side=lambda d: np.where(d["a"] > 0, "up", "down"))
    fit, column = oj.fit("y ~ np.where(a > 0, 'up', 'down')", data), oj.fit("y ~ side", data)
    assert_allclose(fit.params, column.params)
    ups = data[data["a"] > 0]
    assert_allclose(fit.predict(ups), column.predict(ups))


@pytest.mark.parametrize("term", ["np.diff(a)", "a.mean()", "I(a[a > 0])", "b:np.diff(a)"])
def test_a_term_without_a_value_per_row_is_refused(term):
    with pytest.raises(oj.DataError, match="a value for each of the 200 rows"):
        oj.fit(f"y ~ {term}", sample(200))
