"""The array family that a model's coded terms make."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np
from formulaic.parser.types import Term

from ordjax.core.effects import Entry
from ordjax.core.families import CumulativeFamily, Family, GlobalOddsFamily
from ordjax.core.kinds import default_scores
from ordjax.core.likelihood import Likelihood
from ordjax.design.bars import Bar
from ordjax.design.formulas import Side, label, term_named
from ordjax.design.outcomes import remaining_cuts
from ordjax.design.random_terms import Effect, entries
from ordjax.errors import ModelError, suggestion
from ordjax.models import Cumulative, Model, ScoresByTerm


class Structure(NamedTuple):
    family: Family
    width: int
    """The number of columns of the family's x."""
    likelihood: Likelihood
    columns: list[int]
    """Those that the likelihood reads, in its order."""
    random: tuple[Entry, ...]


class _SideColumns(NamedTuple):
    """Where a side's terms lie in the family's x."""

    roles: dict[str, Any]
    """A family's arguments `columns`, `nominal` and `offset`."""
    scored: dict[str, dict[Term, list[int]]]
    of_bar: list[int]
    """A bar's column of ones, and that of its groups."""


@lru_cache(64)
def structure(
    model: Model,
    sides: tuple[tuple[Side, tuple[int, ...]], ...],
    outcomes: tuple[tuple[str, bytes], ...],
) -> Structure:
    """Each side comes with its terms' numbers of columns, and each outcome with its used levels."""
    numbers = count()
    columns = [_number_columns(side, widths, numbers) for side, widths in sides]
    width = next(numbers)
    levels = [(name, np.frombuffer(used, bool)) for name, used in outcomes]
    margins = [
        _margin_family(margin, columns[2 * i], columns[2 * i + 1], *levels[i])
        for i, margin in enumerate(model.margins)
    ]
    family: Family = margins[0]
    if not isinstance(model, Cumulative):
        given = model.association.scores or [np.arange(1, len(used)) for _, used in levels]
        pair = tuple(
            _at_cuts(scores, *outcome) for scores, outcome in zip(given, levels, strict=True)
        )
        baseline, roles = model.association.baseline, columns[4].roles
        family = GlobalOddsFamily(margins[0], margins[1], baseline=baseline, scores=pair, **roles)
    bars = [(side.bar, each) for (side, _), each in zip(sides, columns, strict=True) if side.bar]
    random = entries(_effects(bars, len(margins)))
    likelihood, reads = family.bind(width, random)
    if random and likelihood.association is not None and likelihood.association.varies:
        raise ModelError(
            "An association that varies over the cuts gives negative probabilities at some values "
            'of the random effects. Use baseline="constant", without nominal terms.'
        )
    return Structure(family, width, likelihood, reads, random)


def _effects(bars: Sequence[tuple[Bar, _SideColumns]], outcomes: int) -> list[Effect]:
    """A bar's effects are correlated, and so are two outcomes' intercepts, unless under ||."""
    effects, groups = [], {bar.name: columns.of_bar[1] for bar, columns in reversed(bars)}
    for i, (bar, columns) in enumerate(bars):
        for column in columns.of_bar[: bar.intercept] + columns.roles["columns"]:
            block = (bar.name, i if outcomes == 1 else 0) if bar.correlated else column
            effects.append(Effect(bar, column, groups[bar.name], block, column in columns.of_bar))
    return effects


def _number_columns(side: Side, widths: Sequence[int], numbers: Iterator[int]) -> _SideColumns:
    by_term = {t: list(islice(numbers, n)) for t, n in zip(side.terms, widths, strict=True)}
    roles = {
        "columns": [c for term in side.terms if term not in side.nominal for c in by_term[term]],
        "nominal": [c for term in side.nominal for c in by_term[term]],
        "offset": next(numbers) if side.offsets else None,
    }
    scored = {role: {term: by_term[term] for term in terms} for role, terms in side.scored}
    return _SideColumns(roles, scored, list(islice(numbers, 2 if side.bar else 0)))


def _margin_family(
    margin: Cumulative, location: _SideColumns, scale: _SideColumns, outcome: str, used: np.ndarray
) -> CumulativeFamily:
    trend = location.scored["trend"]
    by_term = zip(trend.values(), _trend_scores(margin, list(trend), outcome, used), strict=True)
    scores = [values for columns, values in by_term for _ in columns]
    scored: Any = {role: list(chain(*terms.values())) for role, terms in location.scored.items()}
    return CumulativeFamily(
        int(used.sum()),
        link=margin.link,
        scores=np.array(scores) if scores else None,
        scale=scale.roles["columns"],
        **scored,
        **location.roles,
    )


def _trend_scores(
    margin: Cumulative, terms: Sequence[Term], outcome: str, used: np.ndarray
) -> list[np.ndarray]:
    default = default_scores(len(used) - 1)["trend"]
    scores = margin.scores
    if isinstance(scores, ScoresByTerm):
        by_term = {term_named(name): values for name, values in scores}
        for term in by_term.keys() - set(terms):
            raise ModelError(
                f"scores names {label(term)!r}, which is not a trend term. "
                f"{suggestion(label(term), map(label, terms))}"
            )
        scores = [by_term.get(term, default) for term in terms]
    elif scores is None or np.ndim(scores[0]) == 0:
        scores = [default if scores is None else scores] * len(terms)
    if len(scores) != len(terms):
        raise ModelError(
            f"There are {len(scores)} lists of scores for {len(terms)} trend terms. Give one "
            "list, or one per term."
        )
    return [_at_cuts(values, outcome, used) for values in scores]


def _at_cuts(scores: Any, outcome: str, used: np.ndarray) -> np.ndarray:
    if len(scores) != len(used) - 1:
        raise ModelError(
            f"There are {len(scores)} scores, but {outcome!r} has {len(used):,} levels, and needs "
            "a score for each cut between two of them. State levels that no row has with levels=."
        )
    return np.asarray(scores, float)[remaining_cuts(used)]
