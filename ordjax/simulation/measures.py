"""Measures of an estimator's performance over replicates, with Monte Carlo errors."""

import numpy as np

from ordjax.simulation.margins import Intervals


def measures(
    true: np.ndarray,
    estimates: np.ndarray,
    intervals: Intervals,
    alpha: float,
    ratio: bool,
    lr: np.ndarray | None,
) -> dict[str, np.ndarray]:
    """The columns of a summary, from arrays (replicates, quantities).

    A `ratio` is tested and covered on the log scale, and described on its own.
    """
    lower, upper, rejected = intervals
    known = np.isfinite(estimates)
    used = known.sum(0)
    with np.errstate(all="ignore"):
        values, target = (np.exp(estimates), np.exp(true)) if ratio else (estimates, true)
        covered = (lower <= true) & (true <= upper)
        averaged = {
            "mean": values,
            "bias": values - target,
            "mse": (values - target) ** 2,
            "coverage": np.where(known & np.isfinite(true) & ~np.isnan(lower), covered, np.nan),
            "power": np.where(known, rejected, np.nan),
        }
        if lr is not None:
            averaged["power_lr"] = np.where(np.isnan(lr), np.nan, lr < alpha)
        means, errors = {}, {}
        for name, each in averaged.items():
            means[name], errors[f"{name}_mcse"] = _mean_and_error(each)
        median, errors["median_mcse"] = _median_and_error(values, used)
    location = {"true": target, "mean": means.pop("mean"), "median": median}
    return {**location, **means, "failed": len(values) - used, **errors}


def _mean_and_error(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each column's finite values."""
    rows = np.ascontiguousarray(values.T)
    finite = np.isfinite(rows)
    count = finite.sum(1)
    filled = np.where(finite, rows, 0)
    mean = filled.sum(1) / count
    squares = (((filled - mean[:, None]) * finite) ** 2).sum(1)
    return mean, np.sqrt(squares / (count - 1) / count)


def _median_and_error(values: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The error comes from the ranks one standard deviation to each side of the median."""
    ordered = np.sort(values.T, axis=1)
    count = used[:, None]
    ranks = np.clip((count - 1 + np.sqrt(count) * [-1, 0, 1]) / 2, 0, np.maximum(count - 1, 0))
    below = np.take_along_axis(ordered, np.floor(ranks).astype(int), 1)
    above = np.take_along_axis(ordered, np.ceil(ranks).astype(int), 1)
    low, median, high = (below + above).T / 2
    return median, (high - low) / 2
