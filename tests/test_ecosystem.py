"""Neural heads, and the adapters against the real libraries."""

import jax
import numpy as np
import numpyro
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import ordjax as oj
from ordjax import core, nn
from ordjax.numpyro import Outcome
from ordjax.sklearn import OrdinalClassifier
from tests.support import PAIR, TREND, quietly, sample

DATA = sample(400)


def chances(head, x):
    return np.asarray(jax.jit(lambda head, x: head(x).probs())(head, x)).reshape(len(x), -1)


def test_heads_are_valid_for_any_weights_and_inputs():
    rng = np.random.default_rng(0)
    head = nn.GlobalOddsHead(
        nn.TrendOddsHead(3, 4, scores=[0, 2, 1]), nn.ProportionalOddsHead(3, 3)
    )
    head, x = (
        jax.tree.map(lambda a: rng.normal(0, 2, a.shape).astype("float32"), head),
        rng.standard_cauchy((500, 3)),
    )
    assert chances(head.first, x).min() >= 0
    assert chances(head, x).min() > -1e-6
    assert_allclose(chances(head, x).sum(1), 1, atol=1e-5)


@pytest.mark.parametrize("model", ["y ~ a + offset(b)", TREND, PAIR])
def test_a_head_starts_from_a_fit(model):
    fit = oj.fit(model, DATA)
    assert_allclose(chances(nn.from_fit(fit), fit.arrays(DATA).x), fit.predict(), atol=1e-5)


def test_minibatch_training_reaches_newtons_estimate():
    fit = oj.fit("y ~ a + t", DATA)
    _, params, x, y, *_ = fit.arrays()
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 1200))
    head, losses = nn.train(
        nn.ProportionalOddsHead(2, 4), nn.minibatches(x, y, size=100, epochs=300, seed=0), optimizer
    )
    assert_allclose([*head.intercepts, *head.weight], params, atol=0.01)
    assert losses[-40:].mean() == pytest.approx(-fit.loglik / 400, abs=1e-3)


def test_scikit_learns_checks():
    results = quietly(check_estimator, OrdinalClassifier(), on_skip=None)
    assert {result["status"] for result in results} <= {"passed", "skipped"}


def test_ordered_labels_in_a_grid_search():
    names = np.array(["none", "mild", "bad", "worst"])
    y, features = pd.Series(pd.Categorical(names[DATA["y"]], names, ordered=True)), DATA[["a", "t"]]
    pipeline = make_pipeline(StandardScaler(), OrdinalClassifier())
    search = GridSearchCV(
        pipeline, {"ordinalclassifier__ridge": [0, 1e4]}, scoring="neg_log_loss", cv=3
    ).fit(features, y)
    assert list(search.best_estimator_[-1].levels_) == list(names)
    assert_allclose(
        search.predict_proba(features),
        oj.fit("y ~ a + t", DATA).predict().to_numpy()[:, names.argsort()],
        atol=1e-8,
    )


def test_numpyros_posterior_under_flat_priors_matches_the_fit():
    fit = oj.fit("y ~ a + t", DATA)
    _, _, x, y, *_ = fit.arrays()
    constraints, flat = numpyro.distributions.constraints, numpyro.distributions.ImproperUniform

    def model():
        thresholds = numpyro.sample("thresholds", flat(constraints.ordered_vector, (), (3,)))
        slopes = numpyro.sample("slopes", flat(constraints.real_vector, (), (2,)))
        with numpyro.plate("rows", 400):
            numpyro.sample("y", Outcome(core.Ordinal(-thresholds, x @ slopes)), obs=y)

    sampler = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model), num_warmup=300, num_samples=1000, progress_bar=False
    )
    sampler.run(jax.random.key(0))
    draws = np.hstack([-sampler.get_samples()["thresholds"], sampler.get_samples()["slopes"]])
    assert (abs(draws.mean(0) - fit.params) < 0.25 * fit.se).all()
    assert_allclose(draws.std(0), fit.se, rtol=0.15)
