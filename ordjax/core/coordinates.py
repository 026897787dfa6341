"""Standard coordinates: centred and scaled columns, and the way back for the parameters.

Fits run in these, so that nothing depends on the covariates' units. The functions take NumPy or
JAX arrays, with any leading axes for data sets.
"""

from typing import Any, NamedTuple

import numpy as np

from ordjax.core.arrays import ArrayT, matmul, namespace
from ordjax.core.jets import total_of
from ordjax.core.likelihood import Likelihood
from ordjax.core.links import LINKS
from ordjax.core.predictors import Predictor, Term


class Coordinates[ArrayT: Any](NamedTuple):
    """A standard column j is the sum over i of (x[i] - centre[i]) * scale[i] * mix[i, j]."""

    centre: ArrayT
    scale: ArrayT
    mix: ArrayT | None = None
    """None for no mixing. A term's columns mix only with each other and with nominal ones."""

    def apply(self, x: ArrayT) -> ArrayT:
        """The standard form of x (..., columns, rows)."""
        x = x - self.centre[..., None]
        x *= self.scale[..., None]
        return x if self.mix is None else matmul(self.mix.mT, x)

    def inverse(self) -> Coordinates:
        """Coordinates whose `restore` takes parameters to these, which must not mix."""
        return Coordinates(-self.centre * self.scale, 1 / self.scale)

    def restore(
        self, likelihood: Likelihood, params: ArrayT, directions: ArrayT | None = None
    ) -> tuple[ArrayT, ArrayT]:
        """Map parameters (..., size) back, and directions (..., size, count) by the Jacobian."""
        xp = namespace(params)
        vectors = params[..., None, :]
        if directions is not None:
            vectors = xp.concatenate([vectors, directions.mT], axis=-2)
        restored = {p: self._linear(p, vectors) for p in likelihood.predictors}
        for margin in likelihood.margins:
            if margin.scale is not None:
                # Moving the scale's origin multiplies the whole location by a factor.
                centre = _of_term(self.centre, margin.scale.terms[0])
                shift = matmul(restored[margin.scale], centre[..., None])
                location = restored[margin.location]
                moved = location[..., 1:, :] + shift[..., 1:, :] * location[..., :1, :]
                location = xp.concatenate([location[..., :1, :], moved], axis=-2)
                restored[margin.location] = location * xp.exp(shift[..., :1, :])
        vectors = xp.concatenate(list(restored.values()), axis=-1)
        return vectors[..., 0, :], vectors[..., 1:, :].mT

    def _linear(self, predictor: Predictor, vectors: ArrayT) -> ArrayT:
        """Undo the mixing, scaling and centring for a predictor's share of vectors (..., size)."""
        terms = predictor.terms
        blocks = [self._unscaled(term, terms, vectors) for term in terms]
        for term, block in zip(terms[1:], blocks[1:], strict=True):
            if term.columns and _spans(terms[0], term):
                shift = matmul(_of_term(self.centre, term)[..., None, None, :], block)
                blocks[0] = blocks[0] - _per_cut(term, shift, terms[0])
        if max(terms[-1].origins, default=-1) >= 0:
            absorbs = np.arange(terms[-1].count)[:, None] == terms[-1].origins
            shift = _of_term(self.centre, terms[-1])[..., None, :, None] * blocks[-1]
            blocks[-1] = blocks[-1] - matmul(absorbs.astype(float), shift)
        flat = [b.reshape(*b.shape[:-2], len(t.params)) for t, b in zip(terms, blocks, strict=True)]
        return namespace(vectors).concatenate(flat, axis=-1)

    def _unscaled(self, term: Term, terms: tuple[Term, ...], vectors: ArrayT) -> ArrayT:
        """A term's coefficients (..., columns, width) on its centred but otherwise raw columns."""
        block = term.coefficients(vectors)
        if term.columns is None:
            return block
        if self.mix is not None:
            block = total_of(
                _of_term(_of_term(self.mix, other).mT, term).mT[..., None, :, :]
                @ (block if other is term else _per_cut(other, other.coefficients(vectors), term))
                for other in terms
                if other is term or mixes(term, other)
            )
        return block * _of_term(self.scale, term)[..., None, :, None]


def mixes(source: Term, target: Term) -> bool:
    """May the target's standard columns take in the source's, when they are other terms?"""
    return source.is_nominal and target.columns is not None and target is not source


def _spans(intercept: Term, term: Term) -> bool:
    """Can the intercepts absorb a constant added to the term's columns?"""
    if term.role == "effect":
        return False
    return intercept.variation == "each" or intercept.variation == term.variation == "uniform"


def _per_cut(term: Term, block: ArrayT, onto: Term) -> ArrayT:
    """A block of the term's parameters, written as parameters of a term that spans it."""
    if term.variation == "scored":
        return matmul(block, term.scores)
    return namespace(block).broadcast_to(block, (*block.shape[:-1], onto.width))


def _of_term(per_column: ArrayT, term: Term) -> ArrayT:
    assert term.columns is not None
    return per_column[..., term.columns.start : term.columns.stop]


def movable(
    likelihood: Likelihood, *, linear: bool = False, free: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Per column of x: may it be centred, and may it be scaled, without changing the model?

    With `linear`, the scale terms stay uncentred, so that the way back is a linear map. A random
    slope stays so if some data set's `free` parameters have it, but not what would absorb that.
    """
    centred, scaled = np.zeros((2, likelihood.columns), bool)
    for predictor in likelihood.predictors:
        for term in predictor.terms:
            if term.columns:
                scaled[term.columns] = True
                centred[term.columns] = _spans(predictor.terms[0], term)
            for i, origin in enumerate(term.origins):
                pinned = (
                    free is not None
                    and (free[:, term.params[i]] > free[:, term.params[origin]]).any()
                )
                centred[term.columns[i]] = origin >= 0 and not pinned  # type: ignore[index]
    for margin in likelihood.margins:
        if margin.scale is not None and (linear or margin.location.offset is not None):
            centred[margin.scale.terms[0].columns] = False
    return centred, scaled


def median_scaling(
    likelihood: Likelihood, sample: ArrayT, *, linear: bool = False, free: np.ndarray | None = None
) -> Coordinates:
    """Coordinates from the medians of a sample (..., columns, rows), in which NaN is no row.

    Unlike means, these describe the bulk of the rows whatever the outliers are. The scale comes
    from the deviations that are not zero, so a dummy keeps its own.
    """
    xp = namespace(sample)
    centred, scaled = movable(likelihood, linear=linear, free=free)
    centre = xp.where(centred, _median(sample), 0)
    deviation = abs(sample - centre[..., None])
    noise = 64 * xp.finfo(sample.dtype).eps * abs(centre)
    spread = _median(xp.where(deviation > noise[..., None], deviation, np.nan))
    spread = xp.where(spread > 0, spread, abs(centre))
    return Coordinates(centre, 1 / xp.where(scaled & (spread > 0), spread, 1))


def _median(values: ArrayT) -> ArrayT:
    """The lower median of the values that are not NaN, or zero if there are none."""
    xp = namespace(values)
    middle = xp.maximum((~xp.isnan(values)).sum(-1, keepdims=True) - 1, 0) // 2
    median = xp.take_along_axis(xp.sort(values, axis=-1), middle, axis=-1)[..., 0]
    return xp.where(xp.isnan(median), 0, median)


def per_parameter(likelihood: Likelihood, per_column: ArrayT) -> ArrayT:
    """Give each parameter its column's value (..., columns), and 1 if it has no column."""
    xp = namespace(per_column)
    one = xp.ones((*per_column.shape[:-1], 1), per_column.dtype)
    source = [np.repeat(term.columns or [-1], term.width) for term in likelihood.terms]
    return xp.concatenate([per_column, one], axis=-1)[..., np.concatenate(source)]


def max_abs_x(likelihood: Likelihood, largest: ArrayT) -> ArrayT:
    """`Criterion.max_abs_x`, from each standard column's largest absolute value (..., columns)."""
    xp = namespace(largest)
    scores = [
        xp.tile(abs(t.scores).max(-1), t.count)
        if t.variation == "scored"
        else xp.ones(len(t.params))
        for t in likelihood.terms
    ]
    return per_parameter(likelihood, largest) * xp.concatenate(scores).astype(largest.dtype)


def start(likelihood: Likelihood, counts: list[ArrayT], typical: ArrayT) -> ArrayT:
    """The maximum without covariates, from each outcome's weight per level (..., levels).

    `typical` holds a typical value of each column, which serves to allow for offsets.
    """
    xp, dtype, lead = namespace(counts[0]), counts[0].dtype, counts[0].shape[:-1]
    values = {term: xp.zeros((*lead, len(term.params)), dtype) for term in likelihood.terms}
    floor = xp.finfo(dtype).eps ** 0.6  # Keeps the cuts finite and apart.
    for margin, count in zip(likelihood.margins, counts, strict=True):
        shares = count / xp.maximum(count.sum(-1, keepdims=True), xp.finfo(dtype).tiny) + floor
        above = 1 - xp.cumsum(shares, axis=-1)[..., :-1] / shares.sum(-1, keepdims=True)
        offset = 0 if margin.location.offset is None else typical[..., margin.location.offset, None]
        values[margin.location.terms[0]] = LINKS[margin.link].quantile(above, xp) - offset
    return xp.concatenate(list(values.values()), axis=-1)
