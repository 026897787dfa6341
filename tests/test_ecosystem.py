"""Neural heads, and the adapters against the real libraries."""

import pickle

import jax
import numpy as np
import numpyro
import optax
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingClassifier, StackingClassifier, VotingClassifier
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import ordjax as oj
from ordjax import core, nn
from ordjax.numpyro import Outcome
from ordjax.sklearn import OrdinalClassifier
from tests.support import PAIR, TREND, quietly, sample

DATA = sample(400)


def probabilities(head, x):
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
    assert probabilities(head.first, x).min() >= 0
    assert probabilities(head, x).min() > -1e-6
    assert_allclose(probabilities(head, x).sum(1), 1, atol=1e-5)


@pytest.mark.parametrize(
    "model", ["y ~ a + offset(b)", TREND, PAIR, oj.GlobalOdds("y ~ a", "z ~ t", None)]
)
def test_a_head_starts_from_a_fit(model):
    fit = oj.fit(model, DATA)
    assert_allclose(probabilities(nn.from_fit(fit), fit.arrays(DATA).x), fit.predict(), atol=1e-5)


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


NAMES = ["none", "mild", "severe", "grave"]
FEATURES, RANKS = DATA[["a", "t"]].to_numpy(), DATA["y"].to_numpy()
WRAPPERS = {
    "voting": lambda model: VotingClassifier([("ordinal", model)], voting="soft"),
    "stacking": lambda model: StackingClassifier([("ordinal", model)], cv=KFold(2)),
    "bagging": lambda model: BaggingClassifier(model, 2, random_state=0),
    "calibration": lambda model: CalibratedClassifierCV(model, cv=KFold(2), ensemble=False),
    "search": lambda model: GridSearchCV(model, {"ridge": [1]}, cv=KFold(2)),
}


@pytest.mark.parametrize("levels", [NAMES, [4, 3, 2, 1], [1, 2, 0, 3], [2, 4, 1, 3]], ids=str)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_stated_levels_inside_a_wrapper(wrapper, levels):
    stated = WRAPPERS[wrapper](OrdinalClassifier(levels=levels))
    quietly(stated.fit, FEATURES, np.array(levels)[RANKS])
    ranked = quietly(WRAPPERS[wrapper](OrdinalClassifier()).fit, FEATURES, RANKS)
    wanted = ranked.predict_proba(FEATURES)[:, np.argsort(levels)]
    assert_allclose(stated.predict_proba(FEATURES), wanted, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
def test_a_fold_that_lacks_a_class_is_right_or_refused():
    def predicted(levels, lacking):
        folds = [(np.flatnonzero(DATA["y"] != lacking), np.arange(400))]
        model, y = OrdinalClassifier(ridge=0, levels=levels), np.array(levels)[RANKS]
        return cross_val_predict(model, FEATURES, y, cv=folds, method="predict_proba")

    for levels, lacking in [(NAMES, 1), ([4, 3, 2, 1], 0), ([4, 3, 2, 1], 3)]:
        wanted = oj.fit("y ~ a + t", DATA.query("y != @lacking")).predict(DATA)
        wanted = wanted.reindex(columns=np.argsort(levels), fill_value=0)
        assert_allclose(predicted(levels, lacking), wanted, atol=1e-8)
    for levels, lacking in [(NAMES, 2), ([1, 3, 2, 4], 0)]:
        with pytest.raises(oj.DataError, match="order is unknown"):
            predicted(levels, lacking)


def test_classes_outside_the_levels_are_refused():
    with pytest.raises(oj.DataError, match="'grave'"):
        OrdinalClassifier(levels=NAMES[:3]).fit(FEATURES, np.array(NAMES)[RANKS])


def test_a_polars_enum_gives_the_order():
    y = pl.Series(np.array(NAMES)[RANKS], dtype=pl.Enum(NAMES))
    classifier = OrdinalClassifier(ridge=0).fit(FEATURES, y)
    assert list(classifier.levels_) == NAMES
    assert_allclose([*classifier.intercept_, *classifier.coef_], oj.fit("y ~ a + t", DATA).params)


def test_a_classifier_keeps_nothing_of_the_callers():
    x, y, weights = FEATURES.copy(), RANKS.copy(), np.ones(400)
    classifier = OrdinalClassifier().fit(x, y, weights)
    before = pickle.dumps(classifier)
    x[:], y[:], weights[:] = 0, 0, 0
    assert pickle.dumps(classifier) == before


def test_sample_weights_may_be_fractions():
    counts = RANKS % 2 + 1
    classifier = OrdinalClassifier(ridge=0).fit(FEATURES, RANKS, counts / 7)
    assert_allclose(classifier.coef_, oj.fit("y ~ a + t", DATA, weights=counts).params[3:], 1e-6)


@pytest.mark.slow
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


def test_summaries_of_an_ordinal():
    cuts, shift = np.array([1.5, 0.2, 0.2, -1.0]), np.array([-3.0, 0.0, 0.7, 200.0])
    outcome, points = core.Ordinal(cuts, shift, "probit"), np.array([-1, 0, 1.5, 3, 4, 9])
    shares = -np.diff(stats.norm.cdf(cuts + shift[:, None]), prepend=1, append=0)
    laws = [stats.rv_discrete(values=(range(5), row)) for row in shares]
    for name in ("mean", "median", "entropy"):
        assert_allclose(getattr(outcome, name)(), [getattr(law, name)() for law in laws], atol=1e-6)
    assert_allclose(outcome.cdf(points[:, None]).T, [law.cdf(points) for law in laws], atol=1e-6)
    assert np.isfinite(jax.grad(lambda s: core.Ordinal(cuts, s).entropy().sum())(shift)).all()


def test_numpyros_outcome_enumerates_and_validates():
    first, second = core.Ordinal([1, 0, -1], np.arange(5.0)), core.Ordinal([0.5])
    for outcome in map(Outcome, (first, core.OrdinalPair(first, second, 1.0))):
        values = outcome.enumerate_support()
        shares = np.exp(outcome.log_prob(outcome.enumerate_support(expand=False)))
        assert_allclose(shares.sum(0), 1, atol=1e-6)
        assert_allclose(outcome.mean, np.einsum("cr,cr...->r...", shares, values), atol=1e-5)
    assert Outcome(first).has_enumerate_support
    with pytest.raises(ValueError, match="must fall"):
        Outcome(core.Ordinal([-1.0, 1.0]), validate_args=True)
    Outcome(core.Ordinal([-1.0, 1.0]), validate_args=False)


def test_the_loss_takes_a_column_of_codes_and_batches_go_by_position():
    data = sample(60).sort_values("a")
    x, y, weights = data[["a", "b"]].to_numpy(), data["y"].to_numpy(), data["b"].to_numpy()
    head = nn.ProportionalOddsHead(2, 4)
    assert_allclose(nn.loss(head, x, y[:, None], weights), nn.loss(head, x, y, weights))
    assert_allclose(nn.loss(head, x, y.astype(np.uint8)), nn.loss(head, x, y))
    assert np.isnan(nn.loss(head, x, y - 2))
    first, second = next(nn.minibatches(x[:, 0], data["a"], size=10, seed=0))
    assert_allclose(first, second)
    with pytest.raises(oj.ModelError, match="same rows"):
        next(nn.minibatches(x, y[1:], size=10))
