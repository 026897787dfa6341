"""The bootstrap."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy

from ordjax.errors import (
    ModelError,
    OrdjaxError,
    as_seed,
    checks_keywords,
    choose,
    counted,
    listed,
    warn,
    without_warnings,
)
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import Solution
from ordjax.fitting.sandwich import sum_by
from ordjax.inference.tables import critical
from ordjax.refits import draws, resampling
from ordjax.refits.blocks import Block
from ordjax.refits.fits import Fits
from ordjax.refits.progress import with_progress
from ordjax.refits.replicate import Replicate
from ordjax.refits.resampling import Resamples, Resimulations, Units

Statistic = Callable[[Any], Any]


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Fits):
    """The refits of a bootstrap, with a row per replicate.

    The bootstrap's standard errors are in `summary`. `se` holds each refit's own, of the same kind
    as the fit's.
    """

    fit: Fitted
    units: Units | None
    """None for a parametric bootstrap, which resamples nothing."""

    @classmethod
    def concat(cls, parts: Iterable[Self]) -> Self:
        """Join chunks, or runs over different ranges of replicates, of one fit's bootstrap."""
        joined = super().concat(parts := list(parts))
        if not all(map(joined._is_like, parts)):
            raise ModelError("These bootstraps are of different fits, or of different kinds.")
        drawn = [(block.source.seed, key) for block in joined.blocks for key in block.keys.tolist()]
        if repeats := len(drawn) - len(set(drawn)):
            raise ModelError(
                f"{counted(repeats, 'replicate occurs', 'replicates occur')} twice, with the same "
                "number and seed. Give each run its own range of replicates."
            )
        return joined

    def _is_like(self, other: Bootstrap) -> bool:
        same_kind = (self.units is None) == (other.units is None)
        return same_kind and math.isclose(self.fit.loglik, other.fit.loglik)

    @cached_property
    def se(self) -> pd.DataFrame:
        return self.apply(lambda fit: fit.se) if self.fit.sampling.robust else super().se

    def apply(self, function: Statistic) -> pd.DataFrame:
        """A function of the fit, such as `lambda fit: fit.predict(new)`, at every replicate.

        The function gets that replicate's own fit, with its rows and covariance, and returns a
        number, an array, a mapping, a series or a frame. Labelled results line up by their labels.
        A replicate is NaN where the function's value is, where the function is refused, and where
        the refit has no maximum.
        """
        return self._at_replicates(function, self.blocks, np.flatnonzero(self.has_maximum))

    @checks_keywords
    def confint(
        self, level: float = 0.95, method: str = "percentile", function: Statistic | None = None
    ) -> pd.DataFrame:
        """Intervals, "percentile" or "bca", for the parameters or a `function` as in `apply`.

        An infinite estimate counts in its tail, so a limit may be infinite. It warns of any other
        replicates that failed, which the intervals leave out.
        """
        table, left_out = self._summary(level, method, function)
        if len(failed := left_out[left_out > 0]):
            warn(
                f"Up to {failed.max():,} of {len(self):,} replicates failed for "
                f"{listed(failed.index)}, and an interval from the others can be too narrow. "
                "summary() counts them."
            )
        return table[["lower", "upper"]]

    @checks_keywords
    def summary(
        self, level: float = 0.95, method: str = "percentile", function: Statistic | None = None
    ) -> pd.DataFrame:
        """Estimates with their bootstrap bias, standard error, interval and failed replicates.

        `failed` counts those without a finite value, which the bias and the error leave out. The
        interval is that of `confint`.
        """
        return self._summary(level, method, function)[0]

    def _summary(
        self, level: float, method: str, function: Statistic | None
    ) -> tuple[pd.DataFrame, pd.Series]:
        """With the number of replicates that each interval leaves out."""
        choose("method", method, ["percentile", "bca"])
        observed = self.fit.params if function is None else _flat(function(self.fit))
        values = self.params if function is None else self.apply(function)
        values = values.mask(self.table["status"] == "not converged", axis=0)
        ranked = self._with_infinities(values, function)
        stretch = 1.0 if self.units is None else self.units.lost_to_strata**0.5
        z = stretch * critical(level) * np.array([[-1], [1]])
        if method == "bca":
            with np.errstate(all="ignore"):
                # Discrete data give ties, which count half.
                side = np.sign(((ranked - observed) / values.std()).round(7))
                bias = scipy.special.ndtri(((1 - side.mean()) / 2).to_numpy())
                z = bias + (bias + z) / (1 - self._acceleration(function) * (bias + z))
            z = np.where(ranked.min() == ranked.max(), 0, z)  # Any quantile then serves.
        shares = np.broadcast_to(scipy.special.ndtr(z), (2, len(observed))).T
        limits = np.array(list(map(_quantiles, ranked.to_numpy().T, shares)))
        table = pd.DataFrame(
            {
                "estimate": observed,
                "bias": values.mean() - observed,
                "se": stretch * values.std(),
                "lower": limits[:, 0],
                "upper": limits[:, 1],
                "failed": len(self) - values.count(),
            }
        )
        return table, len(self) - ranked.count()

    def _with_infinities(self, values: pd.DataFrame, function: Statistic | None) -> pd.DataFrame:
        """Separated replicates are the most extreme ones, and an interval must not lose them."""
        if not len(separated := np.flatnonzero(self.status == "separated")):
            return values
        blocks = [b if b.limits is None else b._replace(params=b.limits) for b in self.blocks]
        if function is None:
            limits = Fits(blocks).params.to_numpy()
        else:
            with np.errstate(all="ignore"):
                limits = self._at_replicates(function, blocks, separated).to_numpy()
        return values.mask(values.isna().to_numpy() & self.has_maximum[:, None], limits)

    def _at_replicates(
        self, function: Statistic, blocks: Sequence[Block], chosen: np.ndarray
    ) -> pd.DataFrame:
        observed = _flat(function(self.fit))
        values = np.full((len(self), len(observed)), np.nan)
        rows = [(block, row) for block in blocks for row in range(len(block.keys))]
        with without_warnings():
            for i in chosen:
                with suppress(OrdjaxError, KeyError):  # The second, for a label that it lacks.
                    values[i] = _aligned(function(Replicate(*rows[i])), observed)
        return pd.DataFrame(values, self.table.index, observed.index)

    def _acceleration(self, function: Statistic | None) -> np.ndarray:
        """A sixth of the skewness of the units' influence, as in the infinitesimal jackknife."""
        fit, units = self.fit, self.units or resampling.units(self.fit, "A BCa interval")
        # Many intercepts get no acceleration, which would take a dense matrix.
        skipped = fit.layout.folded if function is None else 0
        positions = np.flatnonzero(fit.kept)[skipped:]
        if function is None:
            weights = np.eye(len(positions))
        else:
            weights = _gradients(fit, function, positions)
        influence = fit.influence_on(fit.combination(weights, positions))
        pulls = sum_by(units.unit, units.share, influence[units.rows])
        stratum_sizes = np.bincount(units.strata, units.copies)
        stratum_means = sum_by(units.strata, units.copies, pulls) / stratum_sizes[:, None]
        pulls -= stratum_means[units.strata]
        skew = np.nan_to_num(units.copies @ pulls**3 / (6 * (units.copies @ pulls**2) ** 1.5))
        return np.pad(skew, (skipped, 0))


def _quantiles(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    known = values[~np.isnan(values)]
    if not (len(known) and np.isfinite(shares).all()):
        return np.full(len(shares), np.nan)
    below, above = (np.quantile(known, shares, method=side) for side in ("lower", "higher"))
    with np.errstate(invalid="ignore"):  # NumPy does not interpolate towards an infinity.
        return np.where(np.isfinite(below + above), np.quantile(known, shares), below + above)


def _vector(result: Any) -> np.ndarray:
    result = list(result.values()) if isinstance(result, Mapping) else result
    return np.ravel(np.asarray(result, float))


def _flat(result: Any) -> pd.Series:
    if isinstance(result, pd.DataFrame):
        labels = [axis.to_flat_index() for axis in result.axes]
        return pd.Series(result.to_numpy(float).ravel(), pd.MultiIndex.from_product(labels))
    labelled = isinstance(result, pd.Series | Mapping)
    return pd.Series(result if labelled else _vector(result)).astype(float)


def _aligned(result: Any, observed: pd.Series) -> Any:
    """A replicate's result in the places of the observed one's."""
    if not isinstance(result, pd.Series | pd.DataFrame | Mapping):
        values = _vector(result)
        return values if len(values) == len(observed) else np.nan
    values = _flat(result)
    if values.index.equals(observed.index):
        return values
    return values[~values.index.duplicated()].reindex(observed.index)


def _gradients(fit: Fitted, function: Statistic, positions: np.ndarray) -> np.ndarray:
    """A function's gradients (outputs, positions). It may use pandas, so by differences."""
    if len(positions) > 3000:
        raise ModelError(
            'BCa intervals of a function take a call per parameter. Use method="percentile".'
        )
    slopes = []
    with without_warnings():
        for position in positions:
            step = np.zeros(len(fit.kept))
            step[position] = 1e-6 * np.nan_to_num(fit.errors[position], nan=1)
            up, down = (_vector(function(fit.moved(sign * step))) for sign in (1, -1))
            slopes.append((up - down) / (2 * step[position]))
    return np.array(slopes).T


@checks_keywords
def bootstrap(
    fit: Fitted,
    replicates: int | range = 2000,
    seed: int | None = None,
    *,
    cluster: Any = None,
    strata: Any = None,
    parametric: bool = False,
    chunked: bool = False,
    progress: bool | None = None,
) -> Any:
    """Refit to resamples of a fit's data.

    Args:
        fit: Its frequency weights are resampled as counts, and its clusters or the groups of
            its random effects as wholes.
        replicates: A count, or a range of replicate numbers to run a part of a longer bootstrap.
        seed: With a seed, a replicate depends only on its number.
        cluster: A column whose groups are resampled, in place of rows.
        strata: A column within whose groups the resampling is done.
        parametric: Draw the outcomes, and any random effects, from the fit instead.
        chunked: Return an iterator of `Bootstrap`, a chunk of replicates at a time.
        progress: Show a progress bar. By default it appears after two seconds.

    Returns:
        A `Bootstrap`.
    """
    numbers, stream = draws.as_range(replicates), as_seed(seed)
    if parametric and (cluster is not None or strata is not None):
        raise ModelError("A parametric bootstrap keeps the rows, so it takes no cluster or strata.")
    fit.require_resampling("A bootstrap")
    units = (
        None if parametric else resampling.units(fit, "A bootstrap of the data", cluster, strata)
    )
    source = Resimulations(fit, stream) if units is None else Resamples(fit, units, stream)

    def as_bootstrap(chunk: range, fits: Solution) -> Bootstrap:
        block = Block.of_refits(fit, fits, pd.RangeIndex(chunk, name="replicate"))
        if (infinite := np.isnan(fits.params) & ~fits.dropped).any():
            infinite &= ~(fits.confounded | fit.infinite | fit.likelihood.having("effect"))
            limits = np.where(infinite, np.copysign(np.inf, fits.point), block.params)
            block = block._replace(limits=limits)
        return Bootstrap([block._replace(source=source)], fit, units)

    parts = with_progress(starmap(as_bootstrap, source.refits(numbers)), len(numbers), progress)
    if chunked:
        return parts
    result = Bootstrap.concat(parts)
    result.warn_of_failures()
    return result
