"""The linear map from the parameters to rows' slots, as a NumPy matrix."""

from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ordjax.core.likelihood import Likelihood, Place
from ordjax.core.predictors import Term


class Channel(NamedTuple):
    """Terms that add one design to each of some slots."""

    terms: list[Term]
    slots: range


class SlotJacobian(NamedTuple):
    """How the channels' designs, stacked in one matrix, join the slots to the parameters.

    The intercepts of a band are left out.
    """

    channels: list[Channel]
    spans: list[slice]
    """Each channel's rows of the matrix."""
    params: np.ndarray
    """The parameter of each of those rows."""
    feeds: np.ndarray
    """(slots, rows of the matrix): one where the row adds to the slot."""
    offsets: list[tuple[int, int]]
    """Each slot that has an offset, with its row of x."""

    def design(self, likelihood: Likelihood, x: np.ndarray, places: list[Place]) -> np.ndarray:
        cuts = [cut for own in likelihood.cuts(places) for cut in own]
        parts = [term.design(x, cuts[slots[0]]) for terms, slots in self.channels for term in terms]
        return np.concatenate([x[:0], *parts])

    def moves(self, directions: np.ndarray, design: np.ndarray) -> np.ndarray:
        """How the slots (..., slots, rows) move along directions (..., parameters)."""
        return (directions[..., None, self.params] * self.feeds) @ design


@lru_cache(64)
def slot_jacobian(likelihood: Likelihood) -> SlotJacobian:
    anywhere = [Place(0, 0, False, False)] * len(likelihood.levels)
    ends = list(accumulate(map(len, likelihood.cuts(anywhere)), initial=0))
    channels, offsets = [], []
    for predictor, (first, end) in zip(likelihood.predictors, pairwise(ends), strict=True):
        terms = [term for term in predictor.terms if term.params[0] >= likelihood.band]
        varying = [term for term in terms if term.variation != "uniform"]
        channels.append(Channel([term for term in terms if term not in varying], range(first, end)))
        channels += [Channel(varying, range(slot, slot + 1)) for slot in range(first, end)]
        if predictor.offset is not None:
            offsets += [(slot, predictor.offset) for slot in range(first, end)]
    # With the widest first, a Hessian takes the fewest multiplications.
    channels = sorted((c for c in channels if c.terms), key=lambda c: -len(_params(c)))
    sizes = [len(_params(channel)) for channel in channels]
    feeds = np.array([[slot in c.slots for c in channels] for slot in range(ends[-1])], float)
    return SlotJacobian(
        channels,
        [slice(a, b) for a, b in pairwise(accumulate(sizes, initial=0))],
        np.array([index for channel in channels for index in _params(channel)], int),
        feeds.repeat(sizes, axis=1),
        offsets,
    )


def _params(channel: Channel) -> list[int]:
    return [index for term in channel.terms for index in term.params]
