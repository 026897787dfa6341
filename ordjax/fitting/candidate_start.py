"""Close starting values for refits with a candidate column. Each class is a `Guess`."""

from itertools import accumulate
from operator import mul
from typing import NamedTuple, Self

import numpy as np

from ordjax.backend.rowwise import scores_along
from ordjax.core.arrays import AnyArray, matmul, namespace
from ordjax.fitting.extension import Extension
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import Changes, Pad
from ordjax.fitting.working import Working

_POWERS = np.arange(1, 5)


class OneMoreColumn(NamedTuple):
    """Newton's first step from a fit with a candidate of d parameters: see `AddedColumns`."""

    working: Working
    factor: AnyArray
    """F, such that F F' is the fit's covariance."""
    linear: AnyArray
    """(d + d * parameters, rows): r, then B F."""
    curvature: AnyArray
    """(d * d, rows): W."""
    order: AnyArray
    """`Extension.order`."""

    def at(self, changes: Changes) -> AnyArray:
        (likelihood, coordinates, point), values = self.working, changes.columns[:, 0]
        xp, df = namespace(values), round(len(self.curvature) ** 0.5)
        sums, raw = values @ self.linear.T, (values * values) @ self.curvature.T
        crossed = sums[:, df:].reshape(len(values), df, -1)
        variance = raw.reshape(-1, df, df) - crossed @ crossed.mT + 1e-12 * np.eye(df)
        new = xp.linalg.solve(variance, sums[:, :df, None])[..., 0]
        new = xp.where((abs(new) < 2).all(1, keepdims=True), new, 0)  # Only a short step is safe.
        moved = point + (new[..., None] * crossed).sum(1) @ self.factor.T
        return xp.concatenate([coordinates.restore(likelihood, moved)[0], new], 1)[:, self.order]

    def padded(self, pad: Pad) -> Self:
        return self._replace(linear=pad(self.linear), curvature=pad(self.curvature))


class OneMoreSlope(NamedTuple):
    """The maximum of a series in a candidate's one slope b, which is mostly the refit's own.

    Let g be what the fit's columns leave of the candidate, so that the other parameters hardly
    move. Each row's scores are a power series in b g, so their sums are one in b. With the fit's
    own whitened scores u(b), the profile log-likelihood is l(b) + |u(b)|^2 / 2.
    """

    working: Working
    factor: AnyArray
    order: AnyArray
    columns: AnyArray
    """(columns, rows), on which the candidate is regressed."""
    regression: AnyArray
    """(columns, rows): from a candidate to its coefficients."""
    directions: AnyArray
    """(columns, parameters): the change that adds each column to the predictor."""
    series: AnyArray
    """(powers, 1 + parameters, rows): each row's factor of (b g)^k in b l'(b), then in u(b)."""

    @classmethod
    def of(cls, fit: Fitted, wider: Extension) -> Self:
        likelihood, weights = wider.likelihood, fit.design.frequencies()
        x = np.array(wider.x(fit.working_x(), [np.ones(len(weights))]))
        identity, point = np.eye(likelihood.size), wider.placed(fit.working.params)
        unit, slopes = identity[wider.added], np.linspace(-0.01, 0.01, len(_POWERS))
        # The polynomial through each row's exact Hessian at those slopes, integrated.
        first, second = zip(
            *(scores_along(likelihood, point + b * unit[0], unit, x, fit.design.y) for b in slopes),
            strict=True,
        )
        through = np.linalg.inv(np.vander(slopes, increasing=True))
        series = np.tensordot(through / _POWERS[:, None], [each.dense[0] for each in second], 1)
        at_zero = np.tensordot(through[:1], [each.dense[wider.added] for each in first], 1)
        own = np.concatenate([at_zero, series[:-1, wider.added]])
        series = np.concatenate([own, fit.bread.factor.T @ series[:, wider.old]], 1) * weights

        (intercept, *_), term = wider.predictor.terms, wider.slopes
        kept = wider.placed(fit.kept)[term.params]
        columns, directions = term.covariates(x)[kept], identity[term.params][kept]
        if intercept.variation != "scored":
            columns = np.vstack([columns, np.ones(len(weights))])
            directions = np.vstack([directions, identity[intercept.params].sum(0)])
        regression = np.linalg.pinv(columns * weights @ columns.T) @ columns * weights
        columns, regression, series = (a.astype(np.float32) for a in (columns, regression, series))
        return cls(
            fit.working,
            fit.bread.factor,
            wider.order,
            columns,
            regression,
            directions[:, wider.old],
            series,
        )

    def at(self, changes: Changes) -> AnyArray:
        likelihood, coordinates, point = self.working
        values = changes.columns[:, 0].astype(np.float32)
        xp, explained = namespace(values), matmul(values, self.regression.T)
        powers = accumulate([values - matmul(explained, self.columns)] * len(_POWERS), mul)
        sums = [matmul(g, each.T) for g, each in zip(powers, self.series, strict=True)]
        own, old = xp.split(xp.stack(sums, -1).astype(float), [1], 1)

        def polynomial(coefficients: AnyArray, b: AnyArray) -> AnyArray:
            return (coefficients * xp.stack([b**k for k in range(len(_POWERS))], -1)).sum(-1)

        b = xp.zeros((len(values), 1))
        information = 1e-12 - own[..., 1] - (old[..., 0] ** 2).sum(1, keepdims=True)
        for _ in range(4):  # The chord method.
            moved = b * polynomial(old, b) * polynomial(old * _POWERS, b)
            b = b + (polynomial(own, b) + moved.sum(1, keepdims=True)) / information
            b = xp.where(abs(b) < 2, b, 0)  # The series is no guide far from the fit.
        step = polynomial(old, b) @ self.factor.T - explained.astype(float) @ self.directions
        others = coordinates.restore(likelihood, point + b * step)[0]
        return xp.concatenate([others, b], 1)[:, self.order]

    def padded(self, pad: Pad) -> Self:
        return self._replace(
            columns=pad(self.columns), regression=pad(self.regression), series=pad(self.series)
        )
