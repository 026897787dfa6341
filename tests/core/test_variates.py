import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_array_equal

from ordjax.core import variates

STREAMS = variates.bits(variates.root(0), np.arange(40_000))


def test_the_bits_are_those_of_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert variates.bits(np.array([1234567], np.uint64), np.arange(3)).tolist() == published


def test_neighbouring_streams_and_positions_are_uniform_and_uncorrelated():
    numbers = variates.uniform(STREAMS, 4)
    assert scipy.stats.kstest(numbers.ravel(), "uniform").pvalue > 0.001
    correlations = np.corrcoef(np.hstack([numbers[1:], numbers[:-1]]).T) - np.eye(8)
    assert abs(correlations).max() < 0.02


@pytest.mark.parametrize(
    ("n", "p"), [(1, 0.3), (30, 0.3), (20, 0.5), (150, 0.93), (10**6, 4e-6), (10**9, 0.2)]
)
def test_binomial_counts_have_the_binomial_law(n, p):
    counts, law = (
        variates.binomial(STREAMS, np.array(float(n)), np.array(p)),
        scipy.stats.binom(n, p),
    )
    edges = np.unique(law.ppf(np.linspace(0.001, 0.999, 40)))
    edges = edges[edges < n]
    expected = np.diff(law.cdf(edges), prepend=0, append=1) * len(counts)
    observed = np.bincount(np.searchsorted(edges, counts), minlength=len(expected))
    assert scipy.stats.chisquare(observed, expected).pvalue > 0.001


@pytest.mark.slow
def test_multinomial_counts_are_the_same_compiled_and_padded(x64):
    totals, masses = np.array([150.0, 7]), np.array([[3, 1, 0, 2, 4.0], [1, 1, 1, 0, 0]])
    counts = variates.multinomial(STREAMS, totals, masses)
    shares = masses / masses.sum(1, keepdims=True)
    assert (counts.sum(2) == totals).all()
    assert abs(counts.mean(0) - totals[:, None] * shares).max() < 0.1
    law = scipy.stats.multinomial(150, shares[0])
    assert abs(np.cov(counts[:, 0].T) - law.cov()).max() < 1
    padded = jax.jit(variates.multinomial)(STREAMS, totals, np.pad(masses, [(0, 0), (0, 3)]))
    assert_array_equal(padded[..., :5], counts)
