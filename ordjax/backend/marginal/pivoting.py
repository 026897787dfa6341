"""The same covariance of the effects, from a root that is triangular in another order.

Where a pivot of Cholesky's method is near zero, the later columns of L can turn about each other
and hardly change the covariance. Newton's method crawls along such a circle. With the largest
pivots first there is none.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from ordjax.core.effects import Effects
from ordjax.core.likelihood import Likelihood
from ordjax.core.newton import NewtonResult
from ordjax.core.predictors import Term

Order = tuple[int, ...]
"""The effects as pivots. The model's own order is from the last to the first."""


def own_order(effects: Effects) -> Order:
    return tuple(reversed(range(effects.size)))


def best_order(effects: Effects, params: np.ndarray) -> Order:
    """The largest first. An earlier effect, such as the intercept, wins unless far smaller."""
    if effects.is_sd.all():
        return own_order(effects)
    rest, order = effects.root(params), list[int]()
    for _ in range(effects.size):
        lengths = np.where(np.isin(range(effects.size), order), -1, np.linalg.norm(rest, axis=1))
        order.append(int(np.argmax(lengths >= lengths.max() / 2)))
        _, rest = _eliminated(rest, order[-1])
    return tuple(order)


@lru_cache(64)
def pivoted(likelihood: Likelihood, order: Order) -> Likelihood:
    """Each entry L_ab whose pivots change places becomes L_ba, and keeps its parameter."""
    effects = likelihood.effects
    assert effects is not None
    if order == own_order(effects):
        return likelihood
    pairs = zip(effects.effect, effects.normal, strict=True)
    normal, effect = zip(*(sorted(pair, key=order.index) for pair in pairs), strict=True)
    firsts = [effects.effect.index(a) for a in effect]
    columns, parts = (tuple(field[i] for i in firsts) for field in (effects.columns, effects.parts))
    margins = []
    for part, margin in enumerate(likelihood.margins):
        terms = [term for term in margin.location.terms if term.role != "effect"]
        for param, column, owner in zip(effects.params, columns, parts, strict=True):
            entry = Term("effect", "uniform", range(column, column + 1), range(param, param + 1))
            terms += [entry] * (owner == part)
        margins.append(replace(margin, location=replace(margin.location, terms=tuple(terms))))
    moved = effects._replace(columns=columns, parts=parts, effect=effect, normal=normal)
    return Likelihood(tuple(margins), likelihood.association, moved)


def converted(params: np.ndarray, source: Effects, target: Effects, order: Order) -> np.ndarray:
    """Parameters (1, size) with the same covariance, for the target with that order."""
    if source is target:
        return params
    rest, root = source.root(params[0]), np.zeros((target.size,) * 2)
    for pivot in order:
        root[:, pivot], rest = _eliminated(rest, pivot)
    params = params.copy()
    params[0, target.params] = root[target.effect, target.normal]
    return params


def restored(end: NewtonResult, source: Effects, target: Effects) -> NewtonResult:
    """A search's end in the model's own order. Directions change the covariance as they did."""
    if source is target:
        return end
    params, trial = (
        converted(each, source, target, own_order(target))
        for each in (end.params, end.params + end.step)
    )

    def changes(effects: Effects, point: np.ndarray) -> np.ndarray:
        half = effects.root(np.eye(len(point))[list(effects.params)]) @ effects.root(point).T
        return (half + half.mT).reshape(len(half), -1).T

    cov_factor, given = end.cov_factor.copy(), changes(source, end.params[0])
    if np.isfinite(given).all():
        jacobian = np.linalg.lstsq(changes(target, params[0]), given, rcond=1e-7)[0]
        cov_factor[0, target.params] = jacobian @ cov_factor[0, source.params]
    return end._replace(params=params, step=trial - params, cov_factor=cov_factor)


def _eliminated(root: np.ndarray, pivot: int) -> tuple[np.ndarray, np.ndarray]:
    """A step of Gram and Schmidt on the rows: a column of the triangular root, and the rest."""
    direction = root[pivot] / max(np.linalg.norm(root[pivot]), 1e-150)
    return root @ direction, root - np.outer(root @ direction, direction)
