"""The array family that a model's coded terms make."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from formulaic.parser.types import Term

from ordjax.core.families import CumulativeFamily, Family, GlobalOddsFamily
from ordjax.core.likelihood import Likelihood
from ordjax.design.formulas import Side, label, term_named
from ordjax.design.outcomes import remaining_cuts
from ordjax.errors import ModelError, suggestion
from ordjax.models import Cumulative, Model, ScoresByTerm


class Structure(NamedTuple):
    family: Family
    width: int
    """The number of columns of the family's x."""
    likelihood: Likelihood
    columns: list[int]
    """Those that the likelihood reads, in its order."""


@lru_cache(64)
def structure(
    model: Model,
    sides: tuple[tuple[Side, tuple[int, ...]], ...],
    outcomes: tuple[tuple[str, bytes], ...],
) -> Structure:
    """Each side comes with its terms' numbers of columns, and each outcome with its used levels."""
    numbers, columns = count(), []
    roles: list[dict[str, Any]] = []
    for side, widths in sides:
        own = {
            term: list(islice(numbers, width))
            for term, width in zip(side.terms, widths, strict=True)
        }
        columns.append(own)
        roles.append(
            {
                "columns": [
                    c for term in side.terms if term not in side.nominal for c in own[term]
                ],
                "nominal": [c for term in side.nominal for c in own[term]],
                "offset": next(numbers) if side.offsets else None,
            }
        )
    levels = [(name, np.frombuffer(used, bool)) for name, used in outcomes]
    margins = []
    for i, (margin, (name, used)) in enumerate(zip(model.margins, levels, strict=True)):
        trend = sides[2 * i][0].trend
        scores = zip(trend, _trend_scores(margin, trend, name, used), strict=True)
        by_column = {column: own for term, own in scores for column in columns[2 * i][term]}
        margins.append(
            CumulativeFamily(
                int(used.sum()),
                link=margin.link,
                trend=list(by_column),
                scores=np.array(list(by_column.values())) if by_column else None,
                scale=roles[2 * i + 1]["columns"],
                **roles[2 * i],
            )
        )
    family: Family = margins[0]
    if not isinstance(model, Cumulative):
        given = model.association.scores or [np.arange(1, len(used)) for _, used in levels]
        pair = tuple(_at_cuts(own, *outcome) for own, outcome in zip(given, levels, strict=True))
        family = GlobalOddsFamily(
            margins[0], margins[1], baseline=model.association.baseline, scores=pair, **roles[4]
        )
    width = next(numbers)
    return Structure(family, width, *family.bind(width))


def _trend_scores(
    margin: Cumulative, terms: Sequence[Term], outcome: str, used: np.ndarray
) -> list[np.ndarray]:
    default, scores = np.arange(len(used) - 1), margin.scores
    if isinstance(scores, ScoresByTerm):
        by_term = {term_named(name): own for name, own in scores}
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
    return [_at_cuts(own, outcome, used) for own in scores]


def _at_cuts(scores: Any, outcome: str, used: np.ndarray) -> np.ndarray:
    if len(scores) != len(used) - 1:
        raise ModelError(
            f"There are {len(scores)} scores, but {outcome!r} has {len(used):,} levels, and needs "
            "a score for each cut between two of them. State levels that no row has with levels=."
        )
    return np.asarray(scores, float)[remaining_cuts(used)]
