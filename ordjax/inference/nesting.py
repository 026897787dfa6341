"""Whether one fit's model is a special case of another's, whatever their formulas look like."""

import numpy as np
import scipy.linalg

from ordjax.core.predictors import Predictor
from ordjax.fitting.estimability import triangular
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.hierarchy import lies_within


def embedding_of(small: Fitted, large: Fitted) -> tuple[np.ndarray, np.ndarray] | None:
    """The affine map that gives the large model the small one's predictors, if there is one.

    With many levels, only some cuts are looked at, and only the map's existence is known. It
    leaves out any random effects.
    """
    if [m.link for m in small.likelihood.margins] != [m.link for m in large.likelihood.margins]:
        return None
    upper = triangular([np.ones(small.design.size), *small.design.x, *large.design.x])
    ones, small_x, large_x = np.split(upper, [1, 1 + small.likelihood.columns], axis=1)
    dense = not large.layout.many_levels
    matrix = np.zeros((large.likelihood.size * dense, small.likelihood.size))
    shift = np.zeros(large.likelihood.size)
    for inner, outer in zip(_parts(small), _parts(large), strict=True):
        chosen = cuts_to_compare(inner, outer, not dense)
        wanted, given, offset = design_of(inner, small_x, ones, chosen, small.kept)
        basis, available, base = design_of(outer, large_x, ones, chosen, large.kept)
        target, lengths = np.column_stack([wanted, offset - base]), np.linalg.norm(basis, axis=0)
        solved = np.linalg.lstsq(basis / lengths, target, rcond=1e-13)[0] / lengths[:, None]
        sizes = np.linalg.norm(np.column_stack([wanted, abs(offset) + abs(base)]), axis=0)
        if (np.linalg.norm(basis @ solved - target, axis=0) > 1e-9 * sizes).any():
            return None
        if dense:
            matrix[np.ix_(available, given)], shift[available] = solved[:, :-1], solved[:, -1]
    return matrix, shift


def cuts_to_compare(one: Predictor | None, other: Predictor | None, many: bool) -> np.ndarray:
    """All, or of `many` an even few and those at which the two predictors' scores differ most."""
    given = [predictor for predictor in (one, other) if predictor]
    count = given[0].cuts if given else 1
    if not many:
        return np.arange(count)
    scores = [term.scores for each in given for term in each.terms if term.variation == "scored"]
    rows = np.vstack([np.ones(count), *scores])
    pivots = scipy.linalg.qr(rows, mode="r", pivoting=True)[1][: len(rows)]
    return np.union1d(np.linspace(0, count - 1, 16).astype(int), pivots)


def effects_within(small: Fitted, large: Fitted) -> np.ndarray | None:
    """T, if the large model's random effects can be T times the small one's."""
    inner, outer = small.likelihood.effects, large.likelihood.effects
    if inner is None or outer is None:
        return None if inner else np.zeros((outer.size if outer else 0, 0))
    matrix, candidates = np.zeros((outer.size, inner.size)), _effects(large)
    for a, (part, groups, column) in enumerate(_effects(small)):
        alike = [
            b
            for b, (other_part, others, _) in enumerate(candidates)
            if other_part == part and lies_within(groups, others) and lies_within(others, groups)
        ]
        if not alike:
            return None
        basis = np.array([candidates[b][2] for b in alike]).T
        lengths, size = np.linalg.norm(basis, axis=0), np.linalg.norm(column)
        solved = np.linalg.lstsq(basis / lengths, column / size)[0]
        if np.linalg.norm(basis / lengths @ solved - column / size) > 1e-9:
            return None
        matrix[alike, a] = np.where(abs(solved) > 1e-9, solved, 0) * size / lengths
    # Each covariance that the small model has must be one that the large model may have.
    needed, allowed = abs(matrix) @ _covariances(small) @ abs(matrix).T, _covariances(large)
    return None if needed[~allowed].any() else matrix


def _effects(fit: Fitted) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """Each random effect's outcome, groups and column."""
    effects, x = fit.likelihood.effects, fit.design.x
    assert effects is not None
    entries = map(effects.effect.index, range(effects.size))
    return [
        (effects.parts[entry], x[effects.groups[factor]], x[effects.columns[entry]])
        for entry, factor in zip(entries, effects.factors, strict=True)
    ]


def _covariances(fit: Fitted) -> np.ndarray:
    """Which of the effects' covariances are estimated."""
    assert fit.likelihood.effects is not None
    root = fit.likelihood.effects.root(fit.kept * 1.0)
    return root @ root.T > 0


def _parts(fit: Fitted) -> list[Predictor | None]:
    margins = [part for m in fit.likelihood.margins for part in (m.location, m.scale)]
    return [*margins, fit.likelihood.association]


def design_of(
    predictor: Predictor | None,
    x: np.ndarray,
    ones: np.ndarray,
    cuts: np.ndarray,
    kept: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A predictor's design over rows and cuts, the parameter of each column, and its offset."""
    designs, params = [np.empty((len(x) * len(cuts), 0))], [np.empty(0, int)]
    for term in predictor.terms if predictor else ():
        if term.role == "effect":
            continue
        within = cuts if term.variation == "each" else np.arange(term.width)
        profile = np.eye(len(cuts)) if term.variation == "each" else np.ones((len(cuts), 1))
        if term.variation == "scored":
            profile = term.scores[:, cuts].T
        designs.append(np.kron(x[:, term.columns] if term.columns else ones, profile))
        params.append(
            (term.params[0] + term.width * np.arange(term.count)[:, None] + within).ravel()
        )
    offset = np.zeros(len(x))
    if predictor is not None and predictor.offset is not None:
        offset = x[:, predictor.offset]
    live = kept[np.concatenate(params)]
    return np.hstack(designs)[:, live], np.concatenate(params)[live], offset.repeat(len(cuts))
