"""Terms such as I(x - x.mean()), whose value in one row depends on the other rows.

Unlike center(x), they remember nothing of the fitted rows, so they cannot be computed for others.
"""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np
from formulaic.parser.types import Term

from ordjax.design.coding import code
from ordjax.design.design import Design
from ordjax.design.formulas import is_lookup, label, names_read
from ordjax.design.frames import Column
from ordjax.design.layout import Layout
from ordjax.errors import DataError

_known: WeakKeyDictionary[Layout, list[Term]] = WeakKeyDictionary()


def row_dependent_terms(design: Design) -> list[Term]:
    if design.layout not in _known:
        _known[design.layout] = _changed_in_isolation(design)
    return _known[design.layout]


def recode(design: Design, covariates: Mapping[str, Column], rows: int) -> list[np.ndarray]:
    """`Layout.code`, unless that would give a term another meaning than it has in the fit."""
    for term in row_dependent_terms(design):
        for name in names_read(term.factors) & set(covariates):
            if not np.array_equal(covariates[name][0], design.covariates[name][0]):
                raise DataError(
                    f"The term {label(term)!r} depends on all of the fit's rows, so it cannot be "
                    f"computed for other values of {name!r}. Write it with center() or scale(), "
                    "which remember those rows, or compute it as a column before fitting."
                )
    return design.layout.code(covariates, rows)


def _changed_in_isolation(design: Design) -> list[Term]:
    """The terms that change when the rows of their extremes are coded by themselves."""
    layout = design.layout
    computed = [
        (term, label(term) if term in coding.side.terms else "offset")
        for coding in layout.codings
        for term in coding.side.terms + coding.side.offsets
        if not all(map(is_lookup, term.factors))
    ]
    names, changed = {name for _, name in computed}, set()
    columns = [i for i, source in enumerate(layout.sources) if source.term in names]
    for extreme in (np.argmin, np.argmax) if columns else ():
        rows = np.unique([extreme(design.x[i]) for i in columns])
        some = {name: column.take(rows) for name, column in design.covariates.items()}
        coded = [code(c.side, some, len(rows), c, checked=False)[1] for c in layout.codings]
        alone = layout.arrange(coded)
        for i in columns:
            if not np.allclose(alone[i], design.x[i][rows], 0, 1e-9 * abs(design.x[i]).max()):
                changed.add(layout.sources[i].term)
    return [term for term, name in computed if name in changed]
