"""Terms such as I(x - x.mean()), whose value in one row depends on the other rows.

Unlike center(x), they remember nothing of the fitted rows, so they cannot be computed for others.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from formulaic.parser.types import Term

from ordjax.design.coding import Coding, code
from ordjax.design.formulas import is_lookup
from ordjax.design.frames import Column


def row_dependent_terms(
    codings: Sequence[Coding], covariates: Mapping[str, Column], size: int
) -> list[Term]:
    """The terms that change when the rows of their extremes are coded by themselves."""
    changed = []
    for coding in codings:
        terms = coding.side.terms + coding.side.offsets
        if not (computed := [term for term in terms if not all(map(is_lookup, term.factors))]):
            continue
        together = code(coding.side, covariates, size, coding)[1]
        columns = [column for term in computed for column in together.get(term, [])]
        for extreme in (np.argmin, np.argmax) if columns else ():
            rows = np.unique(list(map(extreme, columns)))
            some = {name: column.take(rows) for name, column in covariates.items()}
            alone = code(coding.side, some, len(rows), coding, checked=False)[1]
            changed += [
                term
                for term in computed
                for apart, whole in zip(alone.get(term, []), together.get(term, []), strict=True)
                if not np.allclose(apart, whole[rows], 0, 1e-9 * abs(whole).max())
            ]
    return list(dict.fromkeys(changed))
