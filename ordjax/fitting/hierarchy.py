"""The grouping factors of random effects: how they lie in each other, and other rows' groups."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ordjax.backend.marginal.grouped import nesting
from ordjax.design.design import Design
from ordjax.design.frames import Frame, read_labels
from ordjax.errors import DataError, listed


class Hierarchy(NamedTuple):
    """It holds no group's label, so a saved model keeps it."""

    counts: dict[str, int]
    """Each factor's number of groups."""
    within: dict[str, list[str]]
    """The other factors that each is nested in."""
    exact: bool
    """Are the effects integrated exactly, and not by the Laplace approximation?"""

    @classmethod
    def of(cls, design: Design) -> Hierarchy:
        codes = {name: labels.codes for name, labels in design.groups.items()}
        within = {
            name: [other for other in codes if other != name and lies_within(own, codes[other])]
            for name, own in codes.items()
        }
        counts = {name: int(labels.used().sum()) for name, labels in design.groups.items()}
        return cls(counts, within, not codes or nesting(list(codes.values())) is not None)

    @property
    def outermost(self) -> list[str]:
        return [name for name, others in self.within.items() if not others]


def lies_within(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Do the rows of each inner group, coded from zero, share their outer group or value?"""
    inner = inner.astype(np.intp, copy=False)
    some = np.empty(inner.max() + 1, outer.dtype)
    some[inner] = outer
    return bool((some[inner] == outer).all())


def known_groups(design: Design, frame: Frame) -> np.ndarray:
    """The design's codes (factors, rows) for a frame's groups, with -1 for any that it lacks."""
    columns = dict.fromkeys(name for bar in design.layout.factors for name in bar.factor)
    if absent := [name for name in columns if name not in frame]:
        raise DataError(
            f'effects="groups" needs the groups in {listed(absent)}, which the data lack. Add '
            'them, or use effects="average".'
        )
    fitted, wanted = {}, {}
    for name in columns:
        own, new = (read_labels(name, each.series(name)) for each in (design.frame, frame))
        fitted[name], wanted[name] = design.kept(own.codes), new.recoded(own.levels).codes
    found = []
    for bar in design.layout.factors:
        codes, firsts = np.unique(design.groups[bar.name].codes, return_index=True)
        groups = pd.MultiIndex.from_arrays([fitted[name][firsts] for name in bar.factor])
        places = groups.get_indexer(pd.MultiIndex.from_arrays([wanted[n] for n in bar.factor]))
        found.append(np.where(places < 0, -1, codes[places]))
    return np.array(found)
