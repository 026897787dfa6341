"""What each parameter is called, and what it is."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from ordjax.core.kinds import KINDS
from ordjax.core.predictors import Term
from ordjax.design.layout import Layout, Source
from ordjax.models import GlobalOdds

INTERCEPT = Source("Intercept", "Intercept", False)


class Parameter(NamedTuple):
    name: str
    part: str
    """An outcome's name, or "association"."""
    role: str
    """Its entry in `KINDS`."""
    term: str
    column: str
    label: str
    """The name without the part."""


def _blocks(layout: Layout) -> Iterator[tuple[str, Term, Source, list[str]]]:
    """Each column of each term, with its part and its parameters' suffixes."""
    likelihood = layout.likelihood
    cuts = [cut_names(outcome.levels) for outcome in layout.outcomes]
    parts = [
        (outcome.name, own, predictor)
        for outcome, own, margin in zip(layout.outcomes, cuts, likelihood.margins, strict=True)
        for predictor in (margin.location, margin.scale)
        if predictor is not None
    ]
    if likelihood.association is not None:
        pairs = [f"{i},{j}" for i in cuts[0] for j in cuts[1]]
        parts.append(("association", pairs, likelihood.association))
    for part, own, predictor in parts:
        for term in predictor.terms:
            suffixes = _suffixes(term, own, layout)
            for source in [layout.sources[column] for column in term.columns or ()] or [INTERCEPT]:
                yield part, term, source, suffixes


def names(layout: Layout) -> list[str]:
    found = []
    for part, _, source, suffixes in _blocks(layout):
        stem = f"{part}:{source.name}" if len(layout.outcomes) > 1 else source.name
        found += [stem + suffix for suffix in suffixes]
    return found


def parameters(layout: Layout) -> list[Parameter]:
    described = (
        (part, term.role, source.term, source.name, source.name + end)
        for part, term, source, ends in _blocks(layout)
        for end in ends
    )
    return [Parameter(name, *rest) for name, rest in zip(names(layout), described, strict=True)]


def cut_names(levels: pd.Index) -> list[str]:
    return [f">={level}" for level in levels.tolist()[1:]]


def cell_names(layout: Layout) -> pd.Index:
    """The levels, or the cells with the first outcome varying slowest."""
    levels = [outcome.levels for outcome in layout.outcomes]
    return levels[0] if len(levels) == 1 else pd.MultiIndex.from_product(levels)


def _suffixes(term: Term, cuts: list[str], layout: Layout) -> list[str]:
    if term.variation == "each":
        return [f"[{cut}]" for cut in cuts]
    baseline = layout.model.association.baseline if isinstance(layout.model, GlobalOdds) else None
    if term.role == "baseline" and baseline == "additive":
        return [f"[{o.name}{cut}]" for o in layout.outcomes for cut in cut_names(o.levels)[1:]]
    return [KINDS[term.role].suffix]
