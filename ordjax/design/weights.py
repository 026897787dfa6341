"""The three kinds of weights."""

from typing import Any, NamedTuple

import numpy as np

from ordjax.design.frames import Frame, Numbers, read_numbers
from ordjax.errors import DataError, ModelError, counted, listed


class Weights(NamedTuple):
    """A call's weights, as they were given."""

    keyword: str = "weights"
    given: Any = None

    @classmethod
    def of(cls, weights: Any, fractional_weights: Any, sampling_weights: Any) -> Weights:
        every = (
            cls("weights", weights),
            cls("fractional_weights", fractional_weights),
            cls("sampling_weights", sampling_weights),
        )
        given = [kind for kind in every if kind.given is not None]
        if len(given) > 1:
            keywords = listed(kind.keyword for kind in given)
            raise ModelError(f"Give one kind of weights, not both of {keywords}.")
        return given[0] if given else cls()

    @property
    def sampling(self) -> bool:
        return self.keyword == "sampling_weights"

    def read(self, frame: Frame) -> dict[str, Numbers]:
        """The weights under their name, if there are any."""
        if self.given is None:
            return {}
        name, series = frame.aligned(self.given, self.keyword)
        return {name: Numbers(self.checked(name, read_numbers(name, series).values))}

    def checked(self, name: Any, values: np.ndarray) -> np.ndarray:
        """Values that are valid for this kind. Counts lose any rounding error."""
        for fault, wrong in (("negative", values < 0), ("infinite", values == np.inf)):
            if wrong.any():
                raise DataError(
                    f"The weights {name!r} are {fault} in {counted(wrong.sum())}. "
                    "Correct them, or set them to zero to leave those rows out."
                )
        if self.keyword != "weights":
            return values
        counts = values.round()
        if (broken := abs(values - counts) > 1e-12 * counts).any():
            raise DataError(
                f"weights= takes counts, but {name!r} has values such as {values[broken][0]:g}. "
                "Pass survey or inverse-probability weights as sampling_weights=, and frequencies "
                "that need not be whole as fractional_weights=."
            )
        return counts


def unnamed(weights: dict[str, Numbers]) -> dict[str, Numbers]:
    """Weights that were read, for a frame that no longer has their column."""
    return dict(zip([""], weights.values(), strict=False))
