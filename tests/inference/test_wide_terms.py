"""check_odds for a term with many columns, whose forms are fitted one by one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from ordjax.core import assembly
from ordjax.core.jacobian import SlotDesign
from ordjax.core.jets import Jet
from tests.support import sample


@pytest.mark.slow
@pytest.mark.parametrize(("test", "robust"), [("lr", False), ("wald", True)])
def test_it_compares_the_three_fits(test, robust):
    data = sample(1500).assign(site=lambda d: (d.index % 12).astype(str).map("s{}".format))
    forms = [{}, {"trend": "site"}, {"nominal": "site"}]
    options = {"weights": 1 + data.index % 2, "robust": robust}
    fits = [oj.fit(oj.Cumulative("y ~ a + site", **form), data, **options) for form in forms]
    wanted = oj.compare(*fits, test=test)[["statistic", "df"]][1:]
    for fit in fits:
        assert_allclose(fit.check_odds().loc["site", ["statistic", "df"]][:2], wanted, rtol=1e-4)


def test_a_wide_nominal_terms_hessian_skips_only_zeros():
    rng, rows = np.random.default_rng(0), 1300
    cut, weights = np.sort(rng.integers(3, size=rows)), rng.normal(size=(1, rows))
    a, b = (
        rng.normal(size=(300, 1, rows)) * (np.arange(300)[:, None, None] % 4 == cut + i)
        for i in (0, 1)
    )
    jet = Jet(weights, {}, {(0, 1): weights})
    found = assembly._pair(jet, SlotDesign({0: 1}, a), SlotDesign({1: 1}, b))
    assert_allclose(found, [(a[:, 0] * weights) @ b[:, 0].T], atol=1e-10)
