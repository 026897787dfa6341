"""A data set's result does not depend on which others share its batch."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ordjax as oj
from tests import fuzz
from tests.support import quietly, sample


@pytest.mark.parametrize("kind", ["logit", "nominal", "cauchit", "scale", "pair", "free"])
@pytest.mark.slow
def test_unlike_data_sets_in_one_batch_equal_their_single_fits(kind):
    cases = (fuzz.draw(kind, seed) for seed in range(100))
    sparse = [case for case in cases if case.column == "b" and case.frame["y"].max() == 2][:6]
    long = sample(1500, levels=3).assign(b=lambda d: d["t"])[list("abyz")]
    extreme = long[:60].assign(a=lambda d: d["a"].mask(d.index == 0, 1e7))
    frames = [long, extreme, long[:200].assign(a=lambda d: 2000 + d["a"])]
    frames += [case.frame for case in sparse]
    model = sparse[0].models.model

    together = quietly(
        oj.fit_many, model, pd.concat(frames, keys=range(9), names=["set"]).reset_index(0), by="set"
    )
    for i, frame in enumerate(frames):
        alone = quietly(oj.fit, model, frame)
        assert together.status[i] == alone.status
        if alone.status != "not converged":
            assert together.loglik[i] == pytest.approx(alone.loglik, abs=1e-5)
        # A heavy tail nears its limit too slowly for a choice between symmetric maxima.
        if alone.status != "not converged" and (kind, alone.status) != ("cauchit", "separated"):
            assert_allclose(together.params.loc[i], alone.params, rtol=1e-3, atol=1e-4)
            assert_allclose(together.se.loc[i], alone.se, rtol=1e-2)
