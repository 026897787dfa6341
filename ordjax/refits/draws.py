"""The numbers, seeds and observations from which replicates are drawn."""

from numbers import Integral

import numpy as np

from ordjax.errors import DataError, ModelError
from ordjax.fitting.fitted import Fitted

MOST_ROWS = 20_000_000
"""Of a data set whose frequency weights have to be written out as rows."""


def as_range(replicates: int | range) -> range:
    numbers = range(replicates) if isinstance(replicates, Integral) else replicates
    if not isinstance(numbers, range) or numbers.step != 1 or numbers.start < 0 or not numbers:
        raise ModelError(
            "replicates must be a positive count, or a range such as range(1000, 2000), not "
            f"{replicates!r}."
        )
    return numbers


def observations(fit: Fitted, purpose: str) -> np.ndarray:
    """The number of observations in each row."""
    weights = np.ones(fit.design.size) if fit.sampling.weighted else fit.design.frequencies()
    if (weights % 1).any():
        raise DataError(
            f"{purpose} needs whole counts, and the fit has fractional_weights. If they come from "
            "a survey, fit with sampling_weights=."
        )
    return weights.astype(np.int64)


def written_out(repeats: np.ndarray) -> np.ndarray:
    """The row of each observation."""
    if repeats.sum() > MOST_ROWS:
        raise DataError(
            f"This needs a row for each of {repeats.sum():,} observations, and the limit is "
            f"{MOST_ROWS:,}."
        )
    return np.repeat(np.arange(len(repeats)), repeats)


def copies_of_rows(repeats: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each copy's row, and its number among that row's copies."""
    rows = written_out(repeats)
    return rows, np.arange(len(rows)) - (repeats.cumsum() - repeats)[rows]
