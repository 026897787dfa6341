"""Equal rows, merged into counts."""

from dataclasses import replace

import numpy as np

from ordjax.design.design import Design
from ordjax.design.grouping import patterns

_FROM_ROWS = 5000


def merged(design: Design) -> Design:
    """The design with equal rows as one, if that leaves few. Its rows are then not the frame's."""
    if design.size < _FROM_ROWS or design.groups:
        return design
    # A factor's own dummies follow from its labels, but a transform may look at other rows.
    sources = zip(design.x, design.layout.sources, strict=True)
    coded = [x for x, source in sources if source.term not in design.covariates]
    raw = [column[0] for column in design.covariates.values()]
    columns = [*{id(column): column for column in (*raw, *coded)}.values(), *design.y]
    sample = np.arange(0, design.size, design.size // 2000 + 1)
    if len(patterns((column[sample] for column in columns), len(sample))[1]) > len(sample) / 2:
        return design
    codes, first = patterns(columns, design.size)
    return replace(
        design,
        covariates={name: column.take(first) for name, column in design.covariates.items()},
        x=[column[first] for column in design.x],
        y=design.y[:, first],
        weights=np.bincount(codes, design.weights).astype(float),
    )
