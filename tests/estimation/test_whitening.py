"""Orthonormal coordinates, and the aliased columns that they reveal."""

import numpy as np
from numpy.testing import assert_allclose

from ordjax.core.rows import Rows
from ordjax.estimation.whitening import whiten
from tests.estimation.support import estimator_for

RNG = np.random.default_rng(0)


def whitened(x, weights):
    """Of data sets (data sets, columns, rows), under a proportional model."""
    estimator = estimator_for(x.shape[1])
    rows = Rows(x, np.zeros((len(x), 1, x.shape[2]), int), weights)
    return whiten(estimator, rows, np.ones((len(x), estimator.likelihood.size), bool), False)


def test_columns_become_orthonormal_under_the_weights():
    a, b, c = RNG.uniform(size=(3, 50))
    x, weights = np.array([[2000 + a, 1e-6 * (a + b), 1e6 * c]]), RNG.uniform(1, 3, (1, 50))
    z = whitened(x, weights).coordinates.apply(x)[0]
    assert_allclose(z @ weights[0], 0, atol=1e-8)
    assert_allclose(np.cov(z, aweights=weights[0], bias=True), np.eye(3), atol=1e-9)


def test_a_combination_is_aliased_only_in_the_data_sets_where_it_holds():
    a, b, c, d = RNG.normal(size=(4, 30))
    white = whitened(
        np.array([[a, b, c, a - 2 * c], [a, b, c, d], [a, 0 * b, c, d]]), np.ones((3, 30))
    )
    assert white.aliased[:, 2:].tolist() == [[0, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0]]
    assert white.confounded[0, 2:5].tolist() == [1, 0, 1]


def test_an_extreme_row_does_not_make_the_others_look_alike():
    x = RNG.normal(size=(1, 2, 30))
    x[..., 0] = 1e12
    white = whitened(x, np.ones((1, 30)))
    assert not white.aliased.any()
    assert white.distance[0, 0] > 1e11 > 20 > white.distance[0, 1:].max()


def test_rows_of_no_weight_change_nothing():
    x = RNG.normal(size=(1, 2, 1500))
    padded, weights = x.repeat(3, 2), np.tile([0.0, 1, 0], (1, 1500))
    padded[..., ::3] = 1e9
    alone, among = whitened(x, np.ones((1, 1500))), whitened(padded, weights)
    for expected, actual in zip(alone.coordinates, among.coordinates, strict=True):
        assert_allclose(actual, expected, atol=1e-12)
    assert among.distance.max() == alone.distance.max()
