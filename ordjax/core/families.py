"""The model families, stated as roles of the columns of an array."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import groupby
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from ordjax.core.arrays import AnyArray
from ordjax.core.effects import Effects, Entry
from ordjax.core.kinds import KINDS, Variation, default_scores
from ordjax.core.likelihood import Likelihood, Margin
from ordjax.core.links import LINKS
from ordjax.core.predictors import Predictor, Term
from ordjax.errors import ModelError, choose

BASELINES = ("constant", "trend", "additive", "free", "independent")


def _indices(columns: Sequence[int] | None) -> tuple[int, ...] | None:
    return None if columns is None else tuple(map(int, columns))


def _array(values: ArrayLike | None) -> AnyArray | None:
    return values if values is None or isinstance(values, jax.Array) else np.asarray(values, float)


def _runs(columns: Sequence[int], scores: AnyArray) -> list[tuple[Sequence[int], AnyArray]]:
    """The trend columns in runs that are known to share their scores."""
    if scores.ndim == 1:
        return [(columns, scores)]
    runs = groupby(
        range(len(columns)),
        (lambda i: i) if isinstance(scores, jax.Array) else lambda i: tuple(scores[i]),
    )
    members = [list(run) for _, run in runs]
    return [([columns[i] for i in run], scores[run[0]]) for run in members]


class _Allocator:
    """Hands out consecutive parameters and rows of x, and records which column fills each row."""

    def __init__(self, available: int, random: Sequence[Entry]) -> None:
        self.available, self.random = available, random
        self.sources: list[int] = []
        self.size = 0

    def rows(self, columns: Sequence[int]) -> range:
        if outside := [column for column in columns if not 0 <= column < self.available]:
            raise ModelError(f"The family uses columns {outside}, but x has {self.available}.")
        self.sources += columns
        return range(len(self.sources) - len(columns), len(self.sources))

    def term(
        self,
        role: str,
        columns: Sequence[int] | None,
        width: int = 1,
        scores: AnyArray | None = None,
        variation: Variation | None = None,
    ) -> list[Term]:
        """The term, or nothing if it would have no parameters."""
        variation = variation or KINDS[role].variation
        size = width * (1 if columns is None else len(columns))
        if size == 0:
            return []
        self.size += size
        rows = None if columns is None else self.rows(columns)
        return [Term(role, variation, rows, range(self.size - size, self.size), scores)]

    def effects(self, part: int) -> list[Term]:
        entries = [entry for entry in self.random if entry.part == part]
        intercepts = {e.normal: i for i, e in enumerate(entries) if e.is_intercept}
        origins = tuple(-1 if e.is_intercept else intercepts.get(e.normal, -1) for e in entries)
        terms = self.term("effect", [entry.column for entry in entries])
        return [replace(term, origins=origins) for term in terms]

    def predictor(self, cuts: int, terms: list[Term], offset: int | None = None) -> Predictor:
        return Predictor(cuts, tuple(terms), None if offset is None else self.rows([offset])[0])

    def bound(
        self, margins: tuple[Margin, ...], association: Predictor | None = None
    ) -> tuple[Likelihood, list[int]]:
        """The likelihood, and the columns that it reads."""
        if not self.random:
            return Likelihood(margins, association), self.sources
        terms = [t for margin in margins for t in margin.location.terms if t.role == "effect"]
        parts, _, groups, effect, normal, _ = zip(*self.random, strict=True)
        by_effect = [column for _, column in sorted(set(zip(effect, groups, strict=True)))]
        factors = list(dict.fromkeys(by_effect))
        effects = Effects(
            tuple(param for term in terms for param in term.params),
            tuple(column for term in terms for column in term.columns or ()),
            parts,
            effect,
            normal,
            tuple(map(factors.index, by_effect)),
            self.rows(factors),
        )
        return Likelihood(margins, association, effects), self.sources


class _Pytree:
    """A frozen dataclass whose leaves are its scores. Equinox would double the time to import."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        names = tuple(name for name in ("first", "second", "scores") if name in vars(self))
        static = tuple(sorted(item for item in vars(self).items() if item[0] not in names))
        return [getattr(self, name) for name in names], (names, static)

    @classmethod
    def _unflatten(cls, structure: tuple[Any, ...], children: Any) -> Self:
        (names, static), family = structure, object.__new__(cls)  # JAX's stand-ins skip the checks.
        vars(family).update(static, **dict(zip(names, children, strict=True)))
        return family

    def __eq__(self, other: object) -> bool:
        (leaves, tree), (others, other_tree) = jax.tree.flatten(self), jax.tree.flatten(other)
        return str(tree) == str(other_tree) and all(map(np.array_equal, leaves, others))

    def __hash__(self) -> int:
        return hash(jax.tree.structure(self))


@dataclass(frozen=True, eq=False)
class CumulativeFamily(_Pytree):
    """One ordinal outcome with codes 0 to `levels` - 1.

    `columns`, `trend`, `nominal`, `scale` and `offset` number columns of x. `columns` get a slope,
    and default to all but the nominal ones and the offset. `scores` has one value per cut, or
    one such row per trend column.

    The parameters are the intercepts, the slopes, the trends, the nominal coefficients (column
    by column) and the log-scale coefficients.
    """

    levels: int
    _: KW_ONLY
    link: str = "logit"
    columns: Any = None
    trend: Any = ()
    scores: Any = None
    nominal: Any = ()
    scale: Any = ()
    offset: int | None = None

    def __post_init__(self) -> None:
        roles = {
            role: _indices(getattr(self, role)) for role in ("columns", "trend", "nominal", "scale")
        }
        vars(self).update(roles, scores=_array(self.scores))
        choose("link", self.link, LINKS)
        if self.levels < 2:
            raise ModelError(f"An outcome needs at least two levels, not {self.levels}.")
        cuts = self.levels - 1
        if self.scores is not None and self.scores.shape not in [(cuts,), (len(self.trend), cuts)]:
            raise ModelError(
                f"scores has shape {self.scores.shape}. Give one score for each of the {cuts} "
                "cuts, or one such row for each trend column."
            )

    def bind(self, columns: int, random: Sequence[Entry] = ()) -> tuple[Likelihood, list[int]]:
        """The likelihood for an x of that many columns, and the columns that it reads, in order.

        The entries of any `random` effects are in the order of their parts.
        """
        allocator = _Allocator(columns, random)
        return allocator.bound((self._margin(allocator, 0),))

    def _margin(self, allocator: _Allocator, part: int) -> Margin:
        cuts, slopes = self.levels - 1, self.columns
        if slopes is None:
            slopes = [
                c for c in range(allocator.available) if c not in (*self.nominal, self.offset)
            ]
        scores = default_scores(cuts) | ({} if self.scores is None else {"trend": self.scores})
        scored = dict.fromkeys(column for role in scores for column in getattr(self, role))
        terms = allocator.term("intercept", None, cuts)
        terms += allocator.term("slope", [*slopes, *(c for c in scored if c not in slopes)])
        for role, rows in scores.items():
            for columns, shared in _runs(getattr(self, role), rows):
                terms += allocator.term(role, columns, scores=shared[None])
        terms += allocator.term("nominal", self.nominal, cuts)
        terms += allocator.effects(part)
        location = allocator.predictor(cuts, terms, self.offset)
        scale = allocator.term("scale", self.scale)
        return Margin(self.link, location, allocator.predictor(1, scale) if scale else None)


@dataclass(frozen=True, eq=False)
class GlobalOddsFamily(_Pytree):
    """Two ordinal outcomes with any margins, joined by their log global odds ratios.

    `columns`, `nominal` and `offset` number the columns of x in the association. `scores` is the
    pair (v, w) of the trend baseline, by default 1, 2, ... for each outcome's cuts. The baseline
    "independent" leaves the association out.

    The parameters are the first margin's, the second's, the baseline's, the association's slopes
    and its nominal coefficients (column by column, the first outcome's cut varying slowest).
    """

    first: CumulativeFamily
    second: CumulativeFamily
    _: KW_ONLY
    columns: Any = ()
    baseline: str = "constant"
    scores: Any = None
    nominal: Any = ()
    offset: int | None = None

    def __post_init__(self) -> None:
        scores = self.scores and tuple(map(_array, self.scores))
        vars(self).update(
            columns=_indices(self.columns), nominal=_indices(self.nominal), scores=scores
        )
        choose("baseline", self.baseline, BASELINES)
        has_terms = self.columns or self.nominal or self.offset is not None
        if self.baseline == "independent" and has_terms:
            raise ModelError(
                "Independent outcomes have no association to put terms in. Drop the terms, or "
                "choose another baseline."
            )
        shapes = [(self.first.levels - 1,), (self.second.levels - 1,)]
        if self.scores is not None and [scores.shape for scores in self.scores] != shapes:
            raise ModelError(
                f"The association's scores must be two lists, of {shapes[0][0]} and "
                f"{shapes[1][0]} values: one for each cut of each outcome."
            )

    def bind(self, columns: int, random: Sequence[Entry] = ()) -> tuple[Likelihood, list[int]]:
        """As for `CumulativeFamily`."""
        allocator = _Allocator(columns, random)
        margins = self.first._margin(allocator, 0), self.second._margin(allocator, 1)
        if self.baseline == "independent":
            return allocator.bound(margins)
        cuts = (self.first.levels - 1) * (self.second.levels - 1)
        if self.baseline == "free":
            terms = allocator.term("intercept", None, cuts)
        else:
            scores = self._baseline_scores()
            terms = allocator.term("intercept", None, variation="uniform")
            terms += allocator.term("baseline", None, len(scores), scores)
        terms += allocator.term("slope", self.columns)
        terms += allocator.term("nominal", self.nominal, cuts)
        return allocator.bound(margins, allocator.predictor(cuts, terms, self.offset))

    def _baseline_scores(self) -> AnyArray:
        """(parameters beyond the constant, pairs of cuts): how each varies over the pairs."""
        rows, columns = self.first.levels - 1, self.second.levels - 1
        if self.baseline == "trend":
            v, w = self.scores or (np.arange(1.0, rows + 1), np.arange(1.0, columns + 1))
            return (v[:, None] * w[None]).reshape(1, -1)
        if self.baseline == "additive":
            return np.vstack(
                [np.eye(rows).repeat(columns, 1)[1:], np.tile(np.eye(columns), rows)[1:]]
            )
        return np.empty((0, rows * columns))


Family = CumulativeFamily | GlobalOddsFamily
