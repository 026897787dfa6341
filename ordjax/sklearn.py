"""A cumulative link model as a scikit-learn classifier."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from ordjax.errors import DataError, warn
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
            categorical y, or else the sorted order.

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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        order = self.levels
        if order is None and getattr(getattr(y, "dtype", None), "ordered", False):
            order = y.dtype.categories.tolist()
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        weights = _check_sample_weight(sample_weight, X)
        self.classes_ = np.unique(y)
        if len(np.unique(y[weights != 0])) < 2:
            raise DataError(
                "The rows with weights other than zero hold at most one class, and a model needs "
                "two."
            )
        if order is None:
            order = self.classes_.tolist()
            if len(order) > 2 and y.dtype.kind in "OSU" and isinstance(y[0], str):
                warn(
                    f"The classes are taken in alphabetical order, {order}. State their order "
                    "with levels=."
                )
        spread = np.sqrt(np.average((X - np.average(X, 0, abs(weights))) ** 2, 0, abs(weights)))
        self._spread = np.where(spread > 1e-12 * abs(X).max(0), spread, 1)
        frame = self._frame(X)
        model = Cumulative(f"y ~ {' + '.join(frame)}", link=self.link, levels=order)
        self._fit = fit(model, frame.assign(y=y), weights, penalty=Ridge(self.ridge))
        self.levels_ = self._fit.layout.outcomes[0].levels.to_numpy()
        self.intercept_, slopes = np.split(self._fit.point, [len(self.levels_) - 1])
        self.coef_ = slopes / self._spread
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        frame = self._frame(validate_data(self, X, dtype=np.float64, reset=False))
        table = self._fit.predict(frame).reindex(columns=self.classes_, fill_value=0.0)
        return table.to_numpy(copy=True)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class."""
        most = self.predict_proba(X).argmax(1)
        return self.classes_[most]

    def _frame(self, X: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(X / self._spread).add_prefix("x")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # on the checks' classes, which have no order
        return tags
