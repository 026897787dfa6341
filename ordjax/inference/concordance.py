"""The share of pairs that a prediction orders rightly, in n log n time."""

import numpy as np

_BITS = 3
"""Of the outcome's rank, that one pass over the rows takes."""


def concordance(predictions: np.ndarray, ranks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Among the pairs of rows with different outcomes, with a tie in the prediction counting half.

    Args:
        predictions: (models, rows).
        ranks: The outcome's, from zero (rows,).
        weights: (samples, models, rows). A pair weighs the product of its rows' weights.

    Returns:
        (samples, models), which is NaN if the outcome does not vary.
    """
    order = np.argsort(predictions, axis=1)
    flat = order + order.shape[1] * np.arange(len(order))[:, None]
    values, ranks = predictions.take(flat), ranks.take(order)
    weights = weights.reshape(len(weights), -1).take(flat, axis=1)
    # A matrix product can round equal rows differently.
    size = abs(values[:, [len(ranks.T) // 4, -1 - len(ranks.T) // 4]]).max(1, keepdims=True)
    rises = np.diff(values, axis=1) > 1e-13 * np.maximum(size, abs(values[:, 1:]))
    if rises.all():
        return _rising_share(ranks, weights)
    groups = np.pad(rises.cumsum(1), [(0, 0), (1, 0)]) * (ranks.max() + 1)
    # Tied rows in the best order, and then in the worst.
    best, worst = (_sorted_by(groups + sign * ranks, ranks, weights) for sign in (1, -1))
    return (_rising_share(*best) + _rising_share(*worst)) / 2


def _sorted_by(keys: np.ndarray, ranks: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(keys, axis=1, kind="stable")
    return [np.take_along_axis(ranks, order, 1), np.take_along_axis(weights, order[None], 2)]


def _rising_share(ranks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weight of the pairs in which the later row has the higher rank, over that of all.

    A pair is counted at the highest digit in which its ranks differ, as in a radix sort.
    """
    rising, every = np.zeros((2, *weights.shape[:2]))
    highest = (max(int(ranks.max()).bit_length(), 1) - 1) // _BITS * _BITS
    for shift in range(highest, -1, -_BITS):
        digits, starts = (ranks >> shift & (1 << _BITS) - 1).astype(np.int8), None
        if shift < highest:
            starts = _run_starts(ranks >> shift + _BITS)
        for digit in range(digits.max()):
            own, higher = weights * (digits == digit), weights * (digits > digit)
            earlier = own.cumsum(2)
            if starts is not None:
                earlier -= np.take_along_axis(earlier - own, starts[None], 2)
            rising += np.vecdot(earlier, higher)
        if shift:
            ranks, weights = _sorted_by(ranks >> shift, ranks, weights)
    for sample, model in np.ndindex(every.shape):
        totals = np.bincount(ranks[model], weights[sample, model])
        every[sample, model] = totals[1:] @ totals.cumsum()[:-1]
    with np.errstate(invalid="ignore"):
        return rising / every


def _run_starts(keys: np.ndarray) -> np.ndarray:
    """For each position in sorted keys (models, rows), the first one that has its key."""
    changes = np.diff(keys, axis=1, prepend=-1) != 0
    return np.maximum.accumulate(changes * np.arange(keys.shape[1]), axis=1)
