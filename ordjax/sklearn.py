"""A cumulative link model as a scikit-learn classifier, and scorers of ordinal predictions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.pipeline import Pipeline
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from ordjax.errors import DataError, ModelError, choose, listed, warn
from ordjax.inference.metrics import Observed, metrics_of_table
from ordjax.models import Cumulative
from ordjax.penalties import Ridge
from ordjax.results import fit


class OrdinalClassifier(ClassifierMixin, BaseEstimator):
    """A proportional odds model, or its like under another link.

    Args:
        link: As for `Cumulative`.
        ridge: The strength of a ridge penalty on the standardised features. The default is just
            enough to keep the estimates finite when the classes are separated.
        levels: The classes from lowest to highest. By default, the order of an ordered
            categorical or polars Enum y, or else the sorted order. State them inside wrappers such
            as `VotingClassifier`, which replace y by its codes 0, 1, ... among the sorted classes.

    Attributes:
        classes_: The classes in sorted order, which is that of `predict_proba`.
        levels_: The classes from lowest to highest.
        coef_: The slopes, in the features' own units.
        intercept_: The intercept of each cut.
    """

    def __init__(
        self, link: str = "logit", ridge: float = 1e-4, levels: Sequence[Any] | None = None
    ) -> None:
        self.link, self.ridge, self.levels = link, ridge, levels

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        declared = _declared_order(y)
        features, labels = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(labels)
        weights = _check_sample_weight(sample_weight, features, copy=True)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(np.unique(codes[weights != 0])) < 2:
            raise DataError(
                "The rows with weights other than zero hold at most one class, and a model needs "
                "two."
            )
        order = self._order(declared)
        self._ranks = order.argsort()
        centred = features - np.average(features, 0, abs(weights))
        spread = np.sqrt(np.average(centred**2, 0, abs(weights)))
        self._spread = np.where(spread > 1e-12 * abs(features).max(0), spread, 1)
        frame = self._frame(features)
        model = Cumulative(f"y ~ {' + '.join(frame)}", link=self.link)
        self._fit = fit(
            model,
            frame.assign(y=self._ranks[codes]),
            fractional_weights=weights,
            penalty=Ridge(self.ridge),
        )
        self.levels_ = self.classes_[order[self._fit.layout.outcomes[0].levels]]
        self.intercept_, slopes = np.split(self._fit.point, [len(self.levels_) - 1])
        self.coef_ = slopes / self._spread
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The probabilities (rows, classes), in the order of `classes_`."""
        check_is_fitted(self)
        frame = self._frame(validate_data(self, X, dtype=np.float64, reset=False))
        table = self._fit.predict(frame).reindex(columns=self._ranks, fill_value=0.0)
        return table.to_numpy(copy=True)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable class."""
        most = self.predict_proba(X).argmax(1)
        return self.classes_[most]

    def _order(self, declared: list[Any] | None) -> np.ndarray:
        """The positions in `classes_` of the classes from lowest to highest."""
        if self.levels is not None:
            return _stated_order(self.classes_, list(self.levels))
        if declared is not None:
            return pd.Index(declared).get_indexer(self.classes_).argsort()
        if len(self.classes_) > 2 and isinstance(self.classes_[0], str):
            warn(
                f"The classes are taken in alphabetical order, {self.classes_.tolist()}. State "
                "their order with levels=."
            )
        return np.arange(len(self.classes_))

    def _frame(self, X: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(X / self._spread).add_prefix("x")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # on the checks' classes, which have no order
        return tags


def scorer(name: str, levels: Sequence[Any] | None = None) -> Callable[..., float]:
    """One of `Fit.metrics` for `scoring=`, of any classifier that has `predict_proba`.

    Args:
        name: "concordance", "somers_d", "neg_rps" or "neg_log_score", of which more is better; or
            "calibration_slope", on the logit scale, which is best at one.
        levels: The classes from lowest to highest. By default, as an `OrdinalClassifier` has them,
            or in the order of an ordered y, or of numbers.
    """
    names = ["concordance", "somers_d", "neg_rps", "neg_log_score", "calibration_slope"]
    choose("scorer", name, names)
    return partial(_score, name, None if levels is None else list(levels))


def _score(
    name: str, levels: Any, estimator: Any, X: Any, y: Any, sample_weight: Any = None
) -> float:
    labels, classes = np.ravel(np.asarray(y)), estimator.classes_
    order = pd.Index(levels or _order_to_score(estimator, y, labels))
    if len(unknown := [c for c in pd.unique(np.append(classes, labels)) if c not in order]):
        raise DataError(f"The place of {listed(unknown)} is unknown. Give scorer all the levels=.")
    table = np.zeros((len(labels), len(order)))
    table[:, order.get_indexer(classes)] = estimator.predict_proba(X)
    scores = order.to_numpy(float) if order.dtype.kind in "iuf" else np.arange(len(order))
    observed = Observed.of(order.get_indexer(labels), scores)
    weights = _check_sample_weight(sample_weight, table, dtype=float)
    value = metrics_of_table(table, observed, weights)[name.removeprefix("neg_")]
    return float(-value if name.startswith("neg_") else value)


def _order_to_score(estimator: Any, y: Any, labels: np.ndarray) -> list[Any]:
    while isinstance(estimator, Pipeline) or hasattr(estimator, "best_estimator_"):
        estimator = estimator[-1] if isinstance(estimator, Pipeline) else estimator.best_estimator_
    stated = estimator.levels if isinstance(estimator, OrdinalClassifier) else None
    if stated is not None or (stated := _declared_order(y)) is not None:
        return list(stated)
    classes = np.union1d(estimator.classes_, labels).tolist()
    if len(classes) > 2 and isinstance(classes[0], str):
        raise DataError(f"The classes {listed(classes)} have no order. Give scorer their levels=.")
    return classes


def _declared_order(y: Any) -> list[Any] | None:
    """The categories of an ordered categorical or a polars Enum, alone or as a frame's column."""
    dtype: Any = next(iter(y.dtypes)) if hasattr(y, "columns") else getattr(y, "dtype", None)
    ordered = getattr(dtype, "ordered", False) or type(dtype).__name__ == "Enum"
    return list(dtype.categories) if ordered else None


def _stated_order(classes: np.ndarray, levels: list[Any]) -> np.ndarray:
    """The positions of the sorted classes from lowest to highest, if they have just one order.

    The classes may be labels from `levels`, or a wrapper's codes: c for the c-th of the sorted
    labels that the wrapper's data have. Every possible reading must give the same order.
    """
    index = pd.Index(levels)
    if not index.is_unique:
        raise ModelError(f"levels={levels!r} has a class twice. List each once.")
    ranks = index.get_indexer(classes)
    orders = [ranks.argsort()] if (ranks >= 0).all() else []
    ambiguous = False
    if classes.dtype.kind in "iu" and classes[0] >= 0 and classes[-1] < len(index):
        orders.append(index.argsort()[classes].argsort())
        # Without the last code, the wrapper's data may lack any level, and later codes shift.
        monotonic = index.is_monotonic_increasing or index.is_monotonic_decreasing
        ambiguous = classes[-1] < len(index) - 1 and not monotonic
    if not orders:
        raise DataError(
            f"y has classes that are not in levels={levels!r}: "
            f"{listed(classes[ranks < 0].tolist())}. Add them, or correct them."
        )
    if ambiguous or not np.array_equal(orders[0], orders[-1]):
        raise DataError(
            f"y has only the classes {listed(classes)}, which may be a wrapper's codes for some of "
            f"levels={levels!r}, so their order is unknown. Number the classes 0, 1, ... from "
            "lowest to highest and leave out levels=, or give each fold every listed class."
        )
    return orders[0]
