"""Standard coordinates: centred and scaled columns, and the way back for the parameters.

Fits run in these, so that nothing depends on the covariates' units. The functions take NumPy or
JAX arrays, with any leading axes for data sets.
"""

from typing import Any, NamedTuple

import numpy as np

from ordjax.core.likelihood import Likelihood
from ordjax.core.links import LINKS
from ordjax.core.predictors import Predictor, Term


class Coordinates(NamedTuple):
    """A standard column j is the sum over i of (x[i] - centre[i]) * scale[i] * mix[i, j]."""

    centre: Any
    scale: Any
    mix: Any = None
    """None for no mixing. A term's columns mix only with each other and with nominal ones."""

    def apply(self, x: Any) -> Any:
        """The standard form of x (..., columns, rows)."""
        x = x - self.centre[..., None]
        x *= self.scale[..., None]
        return x if self.mix is None else self.mix.mT @ x

    def inverse(self) -> "Coordinates":
        """Coordinates whose `restore` takes parameters to these, which must not mix."""
        return Coordinates(-self.centre * self.scale, 1 / self.scale)

    def restore(
        self, likelihood: Likelihood, params: Any, directions: Any = None
    ) -> tuple[Any, Any]:
        """Map parameters (..., size) back, and directions (..., size, count) by the Jacobian."""
        xp = params.__array_namespace__()
        vectors = params[..., None, :]
        if directions is not None:
            vectors = xp.concatenate([vectors, directions.mT], axis=-2)
        restored = {id(p): self._linear(p, vectors) for p in likelihood.predictors}
        for margin in likelihood.margins:
            if margin.scale is not None:
                # Moving the scale's origin multiplies the whole location by a factor.
                shift = (
                    restored[id(margin.scale)] @ _own(self.centre, margin.scale.terms[0])[..., None]
                )
                location = restored[id(margin.location)]
                moved = location[..., 1:, :] + shift[..., 1:, :] * location[..., :1, :]
                location = xp.concatenate([location[..., :1, :], moved], axis=-2)
                restored[id(margin.location)] = location * xp.exp(shift[..., :1, :])
        vectors = xp.concatenate(list(restored.values()), axis=-1)
        return vectors[..., 0, :], vectors[..., 1:, :].mT

    def _linear(self, predictor: Predictor, vectors: Any) -> Any:
        xp, terms = vectors.__array_namespace__(), predictor.terms
        blocks = []
        for term in terms:
            block = term.coefficients(vectors)
            if term.columns and self.mix is not None:
                block = sum(
                    _own(_own(self.mix, other).mT, term).mT[..., None, :, :]
                    @ (
                        block
                        if other is term
                        else _per_cut(other, other.coefficients(vectors), term)
                    )
                    for other in terms
                    if other is term or mixes(term, other)
                )
            blocks.append(
                block * _own(self.scale, term)[..., None, :, None] if term.columns else block
            )
        for term, block in zip(terms[1:], blocks[1:], strict=True):
            if term.columns and _spans(terms[0], term):
                shift = _own(self.centre, term)[..., None, None, :] @ block
                blocks[0] = blocks[0] - _per_cut(term, shift, terms[0])
        return xp.concatenate(
            [
                block.reshape(*block.shape[:-2], len(t.params))
                for t, block in zip(terms, blocks, strict=True)
            ],
            axis=-1,
        )


def mixes(source: Term, target: Term) -> bool:
    """May the target's standard columns take in the source's, when they are other terms?"""
    return source.is_nominal and target.columns is not None and target is not source


def _spans(intercept: Term, term: Term) -> bool:
    return intercept.variation == "each" or intercept.variation == term.variation == "uniform"


def _per_cut(term: Term, block: Any, onto: Term) -> Any:
    """A block of the term's parameters, written as parameters of a term that spans it."""
    if term.variation == "scored":
        return block @ term.scores
    return block.__array_namespace__().broadcast_to(block, (*block.shape[:-1], onto.width))


def _own(per_column: Any, term: Term) -> Any:
    assert term.columns is not None
    return per_column[..., term.columns.start : term.columns.stop]


def movable(likelihood: Likelihood, *, linear: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Per column of x: may it be centred, and may it be scaled, without changing the model?

    With `linear`, the scale terms stay uncentred, so that the way back is a linear map.
    """
    centred, scaled = np.zeros((2, likelihood.columns), bool)
    for predictor in likelihood.predictors:
        for term in predictor.terms:
            if term.columns:
                scaled[term.columns] = True
                centred[term.columns] = _spans(predictor.terms[0], term)
    for margin in likelihood.margins:
        if margin.scale is not None and (linear or margin.location.offset is not None):
            centred[margin.scale.terms[0].columns] = False
    return centred, scaled


def median_scaling(likelihood: Likelihood, sample: Any, *, linear: bool = False) -> Coordinates:
    """Coordinates from the medians of a sample (..., columns, rows), in which NaN is no row.

    Unlike means, these describe the bulk of the rows whatever the outliers are. The scale comes
    from the deviations that are not zero, so a dummy keeps its own.
    """
    xp = sample.__array_namespace__()
    centred, scaled = movable(likelihood, linear=linear)
    centre = xp.where(centred, _median(sample), 0)
    deviation = abs(sample - centre[..., None])
    noise = 64 * xp.finfo(sample.dtype).eps * abs(centre)
    spread = _median(xp.where(deviation > noise[..., None], deviation, np.nan))
    spread = xp.where(spread > 0, spread, abs(centre))
    return Coordinates(centre, 1 / xp.where(scaled & (spread > 0), spread, 1))


def _median(values: Any) -> Any:
    """The lower median of the values that are not NaN, or zero if there are none."""
    xp = values.__array_namespace__()
    middle = xp.maximum((~xp.isnan(values)).sum(-1, keepdims=True) - 1, 0) // 2
    median = xp.take_along_axis(xp.sort(values, axis=-1), middle, axis=-1)[..., 0]
    return xp.where(xp.isnan(median), 0, median)


def per_parameter(likelihood: Likelihood, per_column: Any) -> Any:
    """Give each parameter its column's value (..., columns), and 1 if it has no column."""
    xp = per_column.__array_namespace__()
    one = xp.ones((*per_column.shape[:-1], 1), per_column.dtype)
    source = [np.repeat(term.columns or [-1], term.width) for term in likelihood.terms]
    return xp.concatenate([per_column, one], axis=-1)[..., np.concatenate(source)]


def reach(likelihood: Likelihood, largest: Any) -> Any:
    """`Criterion.max_abs_x`, from the largest absolute value (..., columns) of each standard column."""
    xp = largest.__array_namespace__()
    scores = [
        xp.tile(abs(t.scores).max(-1), t.count)
        if t.variation == "scored"
        else xp.ones(len(t.params))
        for t in likelihood.terms
    ]
    return per_parameter(likelihood, largest) * xp.concatenate(scores).astype(largest.dtype)


def start(likelihood: Likelihood, counts: list[Any], typical: Any) -> Any:
    """The maximum without covariates, from each outcome's weight per level (..., levels).

    `typical` holds a typical value of each column, which serves to allow for offsets.
    """
    xp, parts = counts[0].__array_namespace__(), []
    for margin, count in zip(likelihood.margins, counts, strict=True):
        floor = xp.finfo(count.dtype).eps ** 0.6  # keeps the cuts finite and apart
        shares = (
            count / xp.maximum(count.sum(-1, keepdims=True), xp.finfo(count.dtype).tiny) + floor
        )
        above = 1 - xp.cumsum(shares, axis=-1)[..., :-1] / shares.sum(-1, keepdims=True)
        offset = 0 if margin.location.offset is None else typical[..., margin.location.offset, None]
        parts.append((margin.location.terms[0], LINKS[margin.link].quantile(above, xp) - offset))
    intercepts = {id(term): values for term, values in parts}
    lead = counts[0].shape[:-1]
    return xp.concatenate(
        [
            intercepts.get(id(t), xp.zeros((*lead, len(t.params)), counts[0].dtype))
            for t in likelihood.terms
        ],
        axis=-1,
    )
