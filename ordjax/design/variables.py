"""A model's linear predictors, in terms of the data's variables. None of this needs rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from formulaic.parser.types import Term

from ordjax.core.predictors import Predictor
from ordjax.design.coding import Coding, code
from ordjax.design.formulas import names_read
from ordjax.design.frames import Column
from ordjax.design.layout import Layout
from ordjax.design.names import cut_names


@dataclass(frozen=True, eq=False)
class Equation:
    """One linear predictor: a margin's location or log scale, or the association."""

    layout: Layout
    part: str
    is_scale: bool
    coding: Coding
    predictor: Predictor

    @cached_property
    def cuts(self) -> list[str]:
        """The names of its cuts, or of the association's pairs of cuts."""
        each = {o.name: cut_names(o.levels) for o in self.layout.outcomes}
        if self.part in each:
            return each[self.part]
        first, second = each.values()
        return [f"{i},{j}" for i in first for j in second]

    @property
    def has_odds_ratios(self) -> bool:
        """Is it a log odds, or a log odds ratio?"""
        margins = self.layout.likelihood.margins
        own = (m for m in margins if self.predictor in (m.location, m.scale))
        return all(margin.link == "logit" and margin.scale is None for margin in own)

    @property
    def terms(self) -> tuple[Term, ...]:
        """With the offsets."""
        return self.coding.side.terms + self.coding.side.offsets

    def variables(self, terms: Iterable[Term] | None = None) -> list[str]:
        """Those that some terms read, by default all of its terms."""
        factors = (f for term in (self.terms if terms is None else terms) for f in term.factors)
        names = chain(*(sorted(names_read([factor])) for factor in factors))
        return [name for name in dict.fromkeys(names) if name in self.layout.covariates]

    def reading(self, variable: str) -> list[Term]:
        return self._readers.get(variable, [])

    @cached_property
    def _readers(self) -> dict[str, list[Term]]:
        readers: dict[str, list[Term]] = {}
        for term in self.terms:
            for name in names_read(term.factors):
                readers.setdefault(name, []).append(term)
        return readers

    def modifiers(self, variable: str) -> list[str]:
        """The other variables on which its effect depends."""
        return [name for name in self.variables(self.reading(variable)) if name != variable]

    def among(self, terms: list[Term]) -> list[Term]:
        """All its terms that read no variables but those of some."""
        variables = set(self.variables(terms))
        return [term for term in self.coding.side.terms if variables >= set(self.variables([term]))]

    def holds_margins(self, term: Term) -> bool:
        """Is it an interaction whose columns may span a lower term that the model lacks?"""
        own, factors = {frozenset(each.factors) for each in self.terms}, frozenset(term.factors)
        return len(factors) > 1 and any(factors - {factor} not in own for factor in factors)

    def code(
        self, terms: list[Term], data: Mapping[str, Column], rows: int, checked: bool = True
    ) -> dict[str, np.ndarray]:
        """Some terms' columns by name, with the sum of any offsets under the empty name."""
        coded = code(self.coding.side, data, rows, self.coding, checked, terms)[1]
        columns = {"": np.zeros(rows)}
        for term, values in coded.items():
            if term in self.coding.side.offsets:
                columns[""] += np.sum(values, axis=0)
            else:
                pairs = zip(self.coding.columns[term], values, strict=True)
                columns |= {name: np.asarray(column, float) for name, column in pairs}
        return columns


def bars_of(layout: Layout, part: int) -> list[Equation]:
    """The slopes of one outcome's random effects."""
    name, location = layout.parts[part], layout.likelihood.margins[part].location
    codings = (c for c in layout.codings if c.side.bar and c.side.bar.part == part)
    return [Equation(layout, name, False, coding, location) for coding in codings]


def equations_with_bars(layout: Layout, part: int) -> list[Equation]:
    """All that one part depends on, starting with its location."""
    own = [each for each in equations_of(layout) if each.part == layout.parts[part]]
    return own + (bars_of(layout, part) if part < len(layout.outcomes) else [])


def equations_of(layout: Layout) -> list[Equation]:
    """In the order of their parameters."""
    likelihood, every = layout.likelihood, []
    for i, (part, margin) in enumerate(zip(layout.parts, likelihood.margins, strict=False)):
        every.append(Equation(layout, part, False, layout.codings[2 * i], margin.location))
        if margin.scale is not None:
            every.append(Equation(layout, part, True, layout.codings[2 * i + 1], margin.scale))
    if likelihood.association is not None:
        every.append(
            Equation(layout, "association", False, layout.codings[4], likelihood.association)
        )
    return every
