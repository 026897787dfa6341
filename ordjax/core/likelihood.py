"""A family bound to the columns of a design: from parameters and rows to probabilities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise, repeat
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import register_dataclass

from ordjax.core import cells
from ordjax.core.arrays import AnyArray, ArrayT, namespace, take
from ordjax.core.cells import Interval
from ordjax.core.effects import Effects
from ordjax.core.jets import Jet, Number, stage, variable
from ordjax.core.links import LINKS
from ordjax.core.predictors import STATIC, Predictor, Term

BANDED_FROM = 32
"""The number of levels from which a tridiagonal solve beats a dense one."""

LevelMaps = Sequence[AnyArray]
"""Each outcome's `level_map`."""


class Place[ArrayT: Any](NamedTuple):
    """The cuts of one outcome between which each row's level lies. Cut i is that of P(Y > i)."""

    upper: ArrayT
    """The cut of P(Y >= level)."""
    lower: ArrayT
    """The cut of P(Y > level)."""
    lowest: ArrayT
    """Where there is no upper cut, so that P(Y >= level) is one."""
    highest: ArrayT
    """Where there is no lower cut, so that P(Y > level) is zero."""

    @property
    def cuts(self) -> tuple[ArrayT, ArrayT]:
        return self.upper, self.lower

    @property
    def ends(self) -> tuple[ArrayT, ArrayT]:
        return self.lowest, self.highest

    @property
    def is_certain(self) -> ArrayT:
        """Where it spans all levels, as a missing outcome and an absent level do."""
        return self.lowest & self.highest


def place_between(floor: AnyArray, ceiling: AnyArray, levels: int) -> Place:
    """The place of the event floor <= Y < ceiling."""
    xp = namespace(floor, ceiling)
    upper, lower = xp.maximum(floor - 1, 0), xp.minimum(ceiling - 1, levels - 2)
    return Place(upper, lower, xp.equal(floor, 0), xp.equal(ceiling, levels))


def place_of(y: AnyArray, levels: int, merged: AnyArray | None = None) -> Place:
    """The place of each code, under the `level_map` `merged` if the data lack some levels."""
    if merged is not None:
        floor, ceiling = take(merged[:2], y)
        return place_between(floor, ceiling, levels)
    xp = namespace(y)
    return place_between(xp.where(y == levels, 0, y), xp.minimum(y + 1, levels), levels)


class RowModel(NamedTuple):
    """How a row's probability follows from its slots: the few predictor values that it needs.

    They are each margin's location at the upper and the lower cut and any log scale, then the
    association, if any, at the cell's corners, or once if it is the same at all.
    """

    links: tuple[str, ...]
    scaled: tuple[bool, ...]
    two_by_two: bool = False
    """Are they two binary outcomes with one log odds ratio, whose cells have one corner each?"""

    def cell(
        self, slots: Sequence[Number], ends: Sequence[Sequence[Array]]
    ) -> tuple[list[Interval], list[Number]]:
        """The arguments of the functions in `cells`. `ends` are each outcome's `Place.ends`."""
        remaining, levels = iter(slots), []
        for link, scaled, (lowest, highest) in zip(self.links, self.scaled, ends, strict=True):
            cuts = [next(remaining), next(remaining)]
            if scaled:
                log_scale = next(remaining)
                cuts = [stage(lambda c, s: c * jnp.exp(-s), cut, log_scale) for cut in cuts]
            levels.append(Interval(LINKS[link], cuts[0], cuts[1], lowest, highest))
        association = list(remaining)
        is_repeated = len(association) == 1 and not self.two_by_two
        return levels, association * 4 if is_repeated else association

    def jet(self, slots: Sequence[Array], ends: Sequence[Sequence[Array]]) -> Jet:
        """The log-probability with its first and second derivatives in the slots."""
        variables = [variable(value, i) for i, value in enumerate(slots)]
        return cells.log_probability(*self.cell(variables, ends))


@register_dataclass
@dataclass(frozen=True, eq=False)
class Margin:
    """The model of one outcome."""

    link: str = field(metadata=STATIC)
    location: Predictor
    scale: Predictor | None

    @cached_property
    def levels(self) -> int:
        return self.location.cuts + 1

    @cached_property
    def can_cross(self) -> bool:
        """Can its cuts be out of order in some rows and not in others?"""
        return any(t.variation != "uniform" and t.columns for t in self.location.terms)

    def at_every_cut(self, params: AnyArray, x: ArrayT) -> ArrayT:
        """The link's argument, as (cuts, rows)."""
        return self.rescaled(self.location.at_every_cut(params, x), params, x)

    def at_cut(self, params: AnyArray, x: ArrayT, cut: AnyArray) -> ArrayT:
        """The link's argument at each row's own cut."""
        return self.rescaled(self.location.values(params, x, [cut])[0][None], params, x)[0]

    def rescaled(self, location: ArrayT, params: AnyArray, x: ArrayT) -> ArrayT:
        """A location (..., rows) divided by each row's scale."""
        if self.scale is None:
            return location
        return location * namespace(location).exp(-self.scale.at_every_cut(params, x))


@register_dataclass
@dataclass(frozen=True, eq=False)
class Likelihood:
    """One or two margins, and their association unless they are independent."""

    margins: tuple[Margin, ...]
    association: Predictor | None = None
    effects: Effects | None = field(default=None, metadata=STATIC)
    """With random effects, the methods here are conditional on them: see `Effects.given`."""

    @cached_property
    def predictors(self) -> list[Predictor]:
        parts = [part for margin in self.margins for part in (margin.location, margin.scale)]
        return [part for part in (*parts, self.association) if part is not None]

    @cached_property
    def terms(self) -> list[Term]:
        return [term for predictor in self.predictors for term in predictor.terms]

    @cached_property
    def size(self) -> int:
        """The number of parameters."""
        return sum(len(term.params) for term in self.terms)

    @cached_property
    def columns(self) -> int:
        """The number of rows of x."""
        offsets = sum(predictor.offset is not None for predictor in self.predictors)
        groups = len(self.effects.groups) if self.effects else 0
        return offsets + groups + sum(len(term.columns) for term in self.terms if term.columns)

    @cached_property
    def marginal(self) -> np.ndarray:
        """Which parameters belong to the margins."""
        first_joint = self.association.terms[0].params[0] if self.association else self.size
        return np.arange(self.size) < first_joint

    @cached_property
    def on_covariates(self) -> np.ndarray:
        """Which parameters are not intercepts or baselines, nor of random effects."""
        columns = [np.full(len(term.params), term.columns is not None) for term in self.terms]
        return np.concatenate(columns) & ~self.having("effect")

    @cached_property
    def levels(self) -> tuple[int, ...]:
        return tuple(margin.levels for margin in self.margins)

    @property
    def parts(self) -> int:
        """How many margins and associations it has."""
        return len(self.margins) + (self.association is not None)

    @cached_property
    def cells(self) -> int:
        return math.prod(self.levels)

    @cached_property
    def row_model(self) -> RowModel:
        links = tuple(margin.link for margin in self.margins)
        scaled = tuple(margin.scale is not None for margin in self.margins)
        is_constant = self.association is not None and not self.association.varies
        return RowModel(links, scaled, is_constant and self.levels == (2, 2))

    @cached_property
    def band(self) -> int:
        """How many leading parameters are solved as a tridiagonal band."""
        banded = len(self.margins) == 1 and self.levels[0] >= BANDED_FROM
        # A group's effect joins all the intercepts of its rows.
        return self.levels[0] - 1 if banded and not self.effects else 0

    @cached_property
    def can_be_invalid(self) -> bool:
        """Can a level or cell that a row does not have get a negative probability?"""
        association_varies = self.association is not None and self.association.varies
        return association_varies or any(margin.can_cross for margin in self.margins)

    @cached_property
    def has_odds_ratios(self) -> bool:
        """Are the margins' coefficients log odds ratios?"""
        return all(m.link == "logit" and m.scale is None for m in self.margins)

    @cached_property
    def can_have_several_maxima(self) -> bool:
        return any(m.scale is not None or not LINKS[m.link].log_concave for m in self.margins)

    @cached_property
    def is_concave(self) -> bool:
        """Then the information is singular only if the data leave some parameter undetermined."""
        return self.association is None and not (self.effects or self.can_have_several_maxima)

    def having(self, role: str) -> np.ndarray:
        """Which parameters belong to terms of one kind."""
        return np.concatenate([np.full(len(t.params), t.role == role) for t in self.terms])

    def by_outcome(self, values: np.ndarray) -> list[np.ndarray]:
        """Each outcome's part of an array (..., levels of all the outcomes)."""
        return np.split(values, np.cumsum(self.levels)[:-1], axis=-1)

    def places(self, y: AnyArray, level_maps: LevelMaps | None = None) -> list[Place]:
        """Place the rows among the cuts, with `level_map` where data lack some levels."""
        return list(map(place_of, y, self.levels, level_maps or repeat(None)))

    def cuts(self, places: list[Place]) -> list[list[Any]]:
        """For each predictor, the cuts at which the rows' probabilities need it."""
        cuts = []
        for margin, place in zip(self.margins, places, strict=True):
            cuts.append(list(place.cuts))
            if margin.scale is not None:
                cuts.append([place.upper])
        if self.association is not None:
            first, second = (place.cuts for place in places)
            corners = [first[i] * (self.levels[1] - 1) + second[j] for i, j in cells.CORNERS]
            cuts.append(corners if self.association.varies else corners[:1])
        return cuts

    def slot_cuts(self, places: list[Place]) -> list[Any]:
        """`cuts` as one list, which has an entry for each slot."""
        return [cut for cuts in self.cuts(places) for cut in cuts]

    @cached_property
    def slot_ranges(self) -> list[range]:
        """Which slots are each predictor's."""
        counts = map(len, self.cuts([Place(*np.zeros(4, int))] * len(self.margins)))
        return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]

    @cached_property
    def shifts(self) -> np.ndarray:
        """(margins, slots): which slots are each margin's location."""
        shifts = np.zeros((len(self.margins), self.slot_ranges[-1].stop))
        for shift, margin in zip(shifts, self.margins, strict=True):
            shift[self.slot_ranges[self.predictors.index(margin.location)]] = 1
        return shifts

    def slots(self, params: AnyArray, x: ArrayT, places: list[Place]) -> list[ArrayT]:
        """Each row's slots: see `RowModel`."""
        pairs = zip(self.predictors, self.cuts(places), strict=True)
        return [value for predictor, cuts in pairs for value in predictor.values(params, x, cuts)]

    def _cell(
        self, params: Array, x: Array, places: list[Place]
    ) -> tuple[list[Interval], list[Number]]:
        return self.row_model.cell(self.slots(params, x, places), [place.ends for place in places])

    def log_probability(self, params: Array, x: Array, y: Array) -> Array:
        """Each row's log-probability of its outcome."""
        return cells.log_probability(*self._cell(params, x, self.places(y)))

    def probabilities(self, params: Array, x: Array, level_maps: LevelMaps | None = None) -> Array:
        """The probability of every level or cell, as (cells, rows); negative where not valid."""

        def at(cell: AnyArray) -> Array:
            y = jnp.broadcast_to(cell[:, None], (len(cell), x.shape[1]))
            places = self.places(y, level_maps)
            probability = cells.probability(*self._cell(params, x, places)).value()
            absent = jnp.stack([place.is_certain for place in places]).any(0)
            return jnp.where(absent, 0, probability)

        every = every_cell(self.levels).T
        return jax.vmap(at)(every) if len(every) <= 64 else lax.map(at, every)


def every_cell(levels: tuple[int, ...]) -> np.ndarray:
    """The codes (outcomes, cells) of all cells, the first outcome varying slowest."""
    return np.indices(levels, np.int32).reshape(len(levels), -1)


def level_map(present: np.ndarray) -> np.ndarray:
    """A table (..., 3, levels + 1) that merges the cuts around levels that data do not have.

    Code k has the probability P(floor[k] <= Y < ceiling[k]), which is 1 for a missing or absent
    level, and P(Y >= k) is P(Y >= edge[k]). The table holds floor, ceiling and edge.
    """
    levels = present.shape[-1]
    present = np.concatenate([present, np.zeros_like(present[..., :1])], axis=-1)
    floor = np.where(present & (present.cumsum(-1) > 1), np.arange(levels + 1), 0)
    edge = np.minimum.accumulate(np.where(present, floor, levels)[..., ::-1], -1)[..., ::-1]
    ceiling = np.where(present, np.roll(edge, -1, -1), levels)
    return np.stack([floor, ceiling, edge], axis=-2).astype(np.int32)
