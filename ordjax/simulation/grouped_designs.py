"""A fixed design under random effects, which grows by whole groups and is randomised by them."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.design.frames import Frame
from ordjax.design.grouping import patterns
from ordjax.design.layout import Layout
from ordjax.errors import ModelError
from ordjax.fitting.hierarchy import lies_within
from ordjax.refits import draws, whole_groups
from ordjax.simulation.randomisation import Randomisation, apportioned, interleaved


def outer_groups(layout: Layout, rows: pd.DataFrame) -> np.ndarray | None:
    """Each row's independent group, or None if there are no random effects or crossed ones."""
    factors = sorted(whole_groups.read_codes(layout, Frame(rows)), key=np.max)
    nested = 0 < len(factors) <= 2 and lies_within(factors[-1], factors[0])
    return factors[0] if nested else None


class GroupedDesign(NamedTuple):
    layout: Layout
    rows: pd.DataFrame
    """One for each observation."""
    randomisation: Randomisation | None = None
    """Of which it takes the arms and their allocation."""

    def rows_for(self, n: int) -> pd.DataFrame:
        """About n rows, in copies of whole groups that are numbered anew."""
        if n == len(self.rows) and self.randomisation is None:
            return self.rows
        if (unit := outer_groups(self.layout, self.rows)) is not None:
            rows, copy = draws.copies_of_rows(self._copies(unit, n)[unit])
            owner = patterns([copy, unit[rows]], len(rows))[0]
            order = np.argsort(owner, kind="stable")
            return self._renumbered(rows[order], owner[order])
        if n != len(self.rows):
            raise ModelError(
                f"A design with crossed factors has its {len(self.rows):,} rows, and could grow in "
                "either factor. State another frame, or a function that draws n rows."
            )
        return self.rows

    def assignment(self, rows: pd.DataFrame) -> Assignment | None:
        """Those units get an arm that had one arm in the pilot: the largest groups, or the rows."""
        if (randomisation := self.randomisation) is None:
            return None
        arms = self.rows[randomisation.arms.name].factorize()[0]
        pilot, own = (whole_groups.read_codes(self.layout, Frame(f)) for f in (self.rows, rows))
        factors = sorted(range(len(pilot)), key=lambda factor: pilot[factor].max())
        constant = [own[factor] for factor in factors if lies_within(pilot[factor], arms)]
        unit = constant[0] if constant else np.arange(len(rows))
        around = [own[f] for f in factors if own[f] is not unit and lies_within(unit, own[f])]
        blocks = np.zeros(unit.max() + 1, int)
        blocks[unit] = around[-1] if around else 0
        return Assignment(rows, unit, blocks, randomisation)

    @property
    def has_equal_groups(self) -> bool:
        unit = outer_groups(self.layout, self.rows)
        return unit is not None and np.ptp(np.bincount(unit)) == 0

    def size_from(self, n: float) -> int:
        """The least size from n up that `rows_for` gives."""
        unit = outer_groups(self.layout, self.rows)
        assert unit is not None
        totals = np.tile(np.bincount(unit)[self._order(unit)], 2).cumsum()
        rounds, rest = divmod(math.ceil(n) - 1, len(unit))
        return int(max(rounds * len(unit) + totals[totals > rest][0], totals[1]))

    def _copies(self, unit: np.ndarray, n: int) -> np.ndarray:
        """Of each group, as two or more join in their `_order`, until they come nearest to n."""
        order, (rounds, rest) = self._order(unit), divmod(n, len(unit))
        totals = np.append(0, np.bincount(unit)[order].cumsum())
        count = max(rounds * len(order) + abs(totals - rest).argmin(), 2)
        return np.bincount(np.resize(order, count), minlength=len(order))

    def _order(self, unit: np.ndarray) -> np.ndarray:
        """The groups, such that the first so many are like all of them in covariates and size."""
        sizes, first = np.bincount(unit), np.unique(unit, return_index=True)[1]
        columns = (column.factorize(use_na_sentinel=False)[0] for _, column in self.rows.items())
        own = (np.unique(c[first], return_inverse=True)[1] for c in columns if lies_within(unit, c))
        shared = [codes for codes in own if codes.max() < len(sizes) / 2]
        return interleaved(sorted(shared, key=np.max), sizes)

    def _renumbered(self, rows: np.ndarray, owner: np.ndarray) -> pd.DataFrame:
        labels: dict[str, np.ndarray] = {}
        names = whole_groups.label_columns(self.layout)
        codes = whole_groups.read_codes(self.layout, Frame(self.rows))
        # A column of both factors names the outer one's groups.
        for bar, own in sorted(
            zip(self.layout.factors, codes, strict=True), key=lambda f: -f[1].max()
        ):
            numbers = patterns([owner, own[rows]], len(rows))[0]
            labels |= {name: numbers for name in bar.factor if name in names}
        return self.rows.iloc[rows].reset_index(drop=True).assign(**labels)


class Assignment(NamedTuple):
    """Keeps a design's rows, and deals its units to the arms anew, evenly within each block."""

    rows: pd.DataFrame
    unit: np.ndarray
    blocks: np.ndarray
    """Of each unit."""
    randomisation: Randomisation

    def __call__(self, rng: np.random.Generator, n: int) -> dict[Any, Any]:
        counts = apportioned(self.randomisation.allocation, len(self.blocks))
        # Each arm is spread evenly along the units, which lie block by block in a random order.
        places = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
        blocks = rng.permutation(self.blocks.max() + 1)[self.blocks]
        arms = np.empty(len(blocks), int)
        arms[np.lexsort([rng.random(len(blocks)), blocks])] = np.arange(len(counts)).repeat(counts)[
            np.argsort(places, kind="stable")
        ]
        return self.randomisation._replace(subjects=self.rows).columns(
            np.arange(n), arms[self.unit]
        )
