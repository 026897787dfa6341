"""Values that are one level, although they are not equal."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from tests.support import sample

DATA = sample(300)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("unit", [10, 3])
def test_outcome_values_that_differ_by_rounding(unit, dtype):
    before = np.arange(300, dtype=dtype) % 17
    change = (before + (DATA["y"] - 1).to_numpy(dtype)) / unit - before / unit
    assert len(np.unique(change)) > 8
    fit = oj.fit("y ~ a", DATA.assign(y=change))
    assert "rounding" in fit.notes[0]
    assert_allclose(fit.params, oj.fit("y ~ a", DATA).params)
    assert_allclose(fit.predict().columns, np.arange(-1, 3) / unit, atol=1e-4)


@pytest.mark.parametrize(
    "transform", [lambda z: np.exp(15 * z), lambda z: 1.7e9 + z / 10, lambda z: z * 1e-200]
)
def test_distinct_values_stay_distinct(transform):
    fit = oj.fit("y ~ t", DATA.assign(y=transform(DATA["a"])))
    assert not fit.notes
    assert fit.loglik == pytest.approx(oj.fit("a ~ t", DATA).loglik)


def test_one_label_in_two_unicode_forms():
    def spelt(codes, labels):
        forms = np.resize(["NFC", "NFD"], len(codes))
        return [
            unicodedata.normalize(form, labels[code])
            for form, code in zip(forms, codes, strict=True)
        ]

    levels = ["aucun", "léger", "modéré", "sévère"]
    data = DATA.assign(y=spelt(DATA["y"], levels), g=spelt(DATA["t"], ["Bern", "Zürich"]))
    fit = oj.fit(oj.Cumulative("y ~ g", levels=levels), data)
    assert "Unicode" in fit.notes[0]
    assert_allclose(fit.params, oj.fit("y ~ t", DATA).params)
    both = pd.DataFrame({"g": spelt([0, 0], ["Zürich"])})
    assert_allclose(*fit.predict(both).to_numpy())
