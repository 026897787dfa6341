"""A padded model is the same model."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ordjax import core
from ordjax.backend.packing import pack, packed_length, problem_template, result_template, unpack
from ordjax.backend.padding import pad, split
from ordjax.core.likelihood import level_map

C = core.CumulativeFamily
MODELS = {
    "no columns": C(3).bind(0)[0],
    "every term": C(4, trend=[0], nominal=[2], scale=[1], offset=3).bind(4)[0],
    "band": C(40, trend=[0]).bind(3)[0],
    "pair": core.GlobalOddsFamily(C(3), C(4, trend=[1]), columns=[0], baseline="additive").bind(3)[
        0
    ],
}


def random_record(template, count=2):
    packed = np.random.default_rng(0).integers(1, 99, (count, packed_length(template)))
    return unpack(packed.astype(float), template)


def test_similar_models_get_one_shape():
    def shape(levels, columns):
        return jax.tree.structure(pad(C(levels).bind(columns)[0], True).likelihood)

    assert shape(2, 1) == shape(7, 7) != shape(8, 7) != shape(8, 8)
    assert shape(33, 1) == shape(63, 5) != shape(64, 5)


def test_only_a_band_is_padded_unasked():
    for name, likelihood in MODELS.items():
        assert (pad(likelihood, False).likelihood.size > likelihood.size) == (name == "band")


@pytest.mark.parametrize(
    "padding",
    [*(pad(m, True) for m in MODELS.values()), split(MODELS["every term"], (1, 2))],
    ids=[*MODELS, "split"],
)
def test_the_predictors_keep_their_values(padding):
    original, padded, rng = padding.original, padding.likelihood, np.random.default_rng(0)
    params, x = rng.normal(size=original.size), rng.normal(size=(original.columns, 5))
    wide_params, wide_x = np.zeros(padded.size), np.full((padded.columns, 5), np.nan)
    wide_params[padding.params], wide_x[padding.columns], wide_x[padding.blanks] = params, x, 0
    for narrow, wide in zip(original.predictors, padded.predictors, strict=True):
        values = wide.at_every_cut(wide_params, wide_x)[: narrow.cuts]
        assert_allclose(values, narrow.at_every_cut(params, x))


def test_each_varying_column_becomes_a_term():
    terms = split(C(3).bind(5)[0], (0, 3)).likelihood.terms
    assert [term.columns and list(term.columns) for term in terms] == [None, [0], [1, 2], [3], [4]]


@pytest.mark.parametrize("name", MODELS)
def test_added_parameters_are_fixed_at_zero_and_added_levels_absent(name):
    original, padding = MODELS[name], pad(MODELS[name], True)
    complete = tuple(level_map(np.ones((2, levels), bool)) for levels in original.levels)
    problems = random_record(problem_template(original.size, original.band))
    wide = padding.widen(problems._replace(level_maps=complete))
    added = np.delete(np.arange(padding.likelihood.size), padding.params)
    assert not (wide.criterion.free[:, added].any() or wide.guess[:, added].any())
    assert_array_equal(wide.guess[:, padding.params], problems.guess)
    b, wide_b = problems.guess[0, original.band :], wide.guess[0, padding.likelihood.band :]
    assert wide_b @ wide.criterion.penalty[0] @ wide_b == b @ problems.criterion.penalty[0] @ b
    for maps, few, many in zip(
        wide.level_maps, original.levels, padding.likelihood.levels, strict=True
    ):
        assert_array_equal(maps[0], level_map(np.arange(many) < few))


@pytest.mark.parametrize("name", MODELS)
def test_results_are_narrowed_to_the_original_parameters(name):
    original, padding = MODELS[name], pad(MODELS[name], True)
    wide = random_record(result_template(padding.likelihood.size, padding.likelihood.band))
    narrow = padding.narrow(wide)
    assert pack(narrow, (2,)).shape[1] == packed_length(
        result_template(original.size, original.band)
    )
    assert_array_equal(narrow.endpoint.params, wide.endpoint.params[:, padding.params])
    dense = padding.params[original.band :] - padding.likelihood.band
    block = wide.derivatives.information.dense_block
    assert_array_equal(narrow.derivatives.information.dense_block, block[:, dense][..., dense])
