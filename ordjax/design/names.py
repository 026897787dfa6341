"""What each parameter is called, and what it is."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from ordjax.core.kinds import KINDS
from ordjax.core.predictors import Term
from ordjax.design.layout import Layout, Source
from ordjax.errors import DataError, listed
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
    is_intercept: bool
    """Is it an intercept, or a part of the association's baseline?"""

    @property
    def tested_as(self) -> str:
        """The name of its term in tests, where a scale term is apart from its namesake."""
        return self.term + KINDS["scale"].suffix if self.role == "scale" else self.term


def _columns(
    layout: Layout, cuts: list[list[str]]
) -> Iterator[tuple[str, Term, Source, list[str]]]:
    """Each column of each term, with its part and its parameters' suffixes."""
    likelihood = layout.likelihood
    parts = [
        (outcome.name, labels, predictor)
        for outcome, labels, margin in zip(layout.outcomes, cuts, likelihood.margins, strict=True)
        for predictor in (margin.location, margin.scale)
        if predictor is not None
    ]
    if likelihood.association is not None:
        pairs = [f"{i},{j}" for i in cuts[0] for j in cuts[1]]
        parts.append(("association", pairs, likelihood.association))
    for part, labels, predictor in parts:
        for term in predictor.terms:
            suffixes = _suffixes(term, labels, cuts, layout)
            if term.role == "effect":
                yield from ((part, term, _of_effect(layout, i), suffixes) for i in term.params)
                continue
            for source in [layout.sources[column] for column in term.columns or ()] or [INTERCEPT]:
                yield part, term, source, suffixes


def _of_effect(layout: Layout, param: int) -> Source:
    """What is reported for an entry of L. A correlation's term is that of its later effect."""
    effects, names = layout.likelihood.effects, layout.effect_names
    assert effects is not None
    entry = effects.params.index(param)
    a, b = effects.normal[entry], effects.effect[entry]
    term = f"{names[a]}|{layout.factors[effects.factors[a]].name}"
    return Source(f"sd({term})" if a == b else f"cor({names[b]},{term})", term, False)


def names(layout: Layout, levels: Sequence[pd.Index] | None = None) -> list[str]:
    """The parameters' names. `levels` are other labels for each outcome's."""
    cuts = list(map(cut_names, levels or [outcome.levels for outcome in layout.outcomes]))
    every = []
    for part, term, source, suffixes in _columns(layout, cuts):
        prefixed = len(layout.outcomes) > 1 and term.role != "effect"
        stem = f"{part}:{source.name}" if prefixed else source.name
        every += [stem + suffix for suffix in suffixes]
    return every


def parameters(layout: Layout) -> list[Parameter]:
    cuts = [cut_names(outcome.levels) for outcome in layout.outcomes]
    described = (
        (part, term.role, source.term, source.name, source.name + suffix, source is INTERCEPT)
        for part, term, source, suffixes in _columns(layout, cuts)
        for suffix in suffixes
    )
    return [Parameter(name, *rest) for name, rest in zip(names(layout), described, strict=True)]


def check_names(layout: Layout) -> None:
    """Refuse columns whose names would make two parts, terms or parameters go by one name."""
    given = [*layout.covariates, *(outcome.name for outcome in layout.outcomes)]
    if not (odd := [name for name in given if re.search(r"[\[:]|^(Intercept|association)$", name)]):
        return
    every = parameters(layout)
    terms = {(p.part, p.term, p.role == "scale"): p for p in every if not p.is_intercept}.values()
    for labels in (layout.parts, names(layout), [f"{p.part}:{p.tested_as}" for p in terms]):
        if repeated := [label for label, count in Counter(labels).items() if count > 1]:
            raise DataError(
                f"Two parts of the model would both be called {repeated[0]!r}. Rename the column "
                f"{listed(odd)}."
            )


def cut_names(levels: pd.Index) -> list[str]:
    return [f">={level}" for level in levels.tolist()[1:]]


def cell_names(layout: Layout) -> pd.Index:
    """The levels, or the cells with the first outcome varying slowest."""
    levels = [outcome.as_reported.levels for outcome in layout.outcomes]
    return levels[0] if len(levels) == 1 else pd.MultiIndex.from_product(levels)


def _suffixes(term: Term, labels: list[str], cuts: list[list[str]], layout: Layout) -> list[str]:
    """`labels` are those of its predictor's cuts, and `cuts` those of each outcome's."""
    if term.variation == "each":
        return [f"[{label}]" for label in labels]
    baseline = layout.model.association.baseline if isinstance(layout.model, GlobalOdds) else None
    if term.role == "baseline" and baseline == "additive":
        outcomes = zip(layout.outcomes, cuts, strict=True)
        return [f"[{outcome.name}{cut}]" for outcome, labels in outcomes for cut in labels[1:]]
    return [KINDS[term.role].suffix]
