"""Models that are too large to fit, refused before anything is allocated."""

import math
from collections.abc import Mapping, Sequence

from ordjax.errors import ModelError

PARAMETERS = 3000
"""Not counting the intercepts of a single outcome."""
DESIGN_VALUES = 2_000_000_000
LEVELS_FOR_NOMINAL = 100
CELLS = 10_000
CUT_PAIRS = 900
"""For a free baseline or a nominal association term."""


def check_factor(name: str, levels: int, rows: int) -> None:
    if levels > PARAMETERS or (levels > 100 and levels > rows / 2):
        raise ModelError(
            f"The factor {name!r} has {levels:,} levels in {rows:,} rows, and each would get a "
            "parameter. If it identifies subjects, leave it out and pass it as cluster=; if it "
            "holds numbers, convert it; otherwise merge its rare levels."
        )


def check_parameters(sizes: Mapping[str, int], rows: int) -> None:
    """`sizes` holds the number of parameters of each term."""
    total = sum(sizes.values())
    if total > PARAMETERS or total * rows > DESIGN_VALUES:
        term = max(sizes, key=sizes.__getitem__)
        raise ModelError(
            f"The model has {total:,} parameters for {rows:,} rows, {sizes[term]:,} of them from "
            f"{term!r}. The limits are {PARAMETERS:,} parameters and {DESIGN_VALUES:,} for their "
            "product with the rows. Drop that term, merge its levels or lower its df."
        )


def check_terms(count: int) -> None:
    if count > PARAMETERS:
        raise ModelError(
            f"The formula's interactions make more than {PARAMETERS:,} terms, and the limit is "
            f"{PARAMETERS:,} parameters. Cross fewer columns."
        )


def check_nominal(outcome: str, levels: int) -> None:
    if levels > LEVELS_FOR_NOMINAL:
        raise ModelError(
            f"The outcome {outcome!r} has {levels:,} levels, so each nominal column would get "
            f"{levels - 1:,} parameters. Nominal terms allow up to {LEVELS_FOR_NOMINAL} levels: "
            "use trend= or scale= instead, or group the outcome."
        )


def check_pair(outcomes: Sequence[str], levels: Sequence[int], per_pair: bool) -> None:
    pairs = math.prod(count - 1 for count in levels)
    sizes = f"{outcomes[0]!r} and {outcomes[1]!r} have {levels[0]:,} and {levels[1]:,} levels"
    if per_pair and pairs > CUT_PAIRS:
        raise ModelError(
            f"{sizes}, so a free baseline or a nominal association term would get {pairs:,} "
            f"parameters; the limit is {CUT_PAIRS}. Choose another baseline, or group the outcomes."
        )
    if math.prod(levels) > CELLS:
        raise ModelError(
            f"{sizes}, which make {math.prod(levels):,} cells; the limit is {CELLS:,}. Group the "
            "outcomes."
        )
