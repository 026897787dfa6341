"""The bootstrap."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import pandas as pd
import scipy

from ordjax.errors import ModelError, checks_keywords, choose
from ordjax.estimation.solution import Solution
from ordjax.fitting.covariance import Covariance
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.sandwich import scores, sum_by
from ordjax.inference.wald import critical
from ordjax.refits import draws, resampling
from ordjax.refits.fits import Fits
from ordjax.refits.resampling import Units
from ordjax.refits.work import with_progress

Statistic = Callable[[Any], Any]


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Fits):
    """The refits of a bootstrap, with a row per replicate.

    The bootstrap's standard errors are in `summary`. `se` holds each refit's own, which take its
    rows as independent.
    """

    fit: Fitted
    units: Units

    def apply(self, function: Statistic) -> pd.DataFrame:
        """A function of the fit, such as `lambda fit: fit.predict(new)`, at every replicate.

        The function gets the fit with that replicate's estimates and standard errors, and returns
        a number, an array, a series or a frame. Replicates that lack some estimate are NaN.
        """
        observed = _flat(function(self.fit))
        values = np.full((len(self), len(observed)), np.nan)
        params, se = np.full((2, len(self), len(self.fit.shown)), np.nan)
        params[:, self.fit.shown], se[:, self.fit.shown] = self.params, self.se
        status = self.table["status"].cat.codes.to_numpy()
        loglik = self.loglik.to_numpy()
        for i in np.flatnonzero(self._usable.notna().all(axis=1)):
            replicate = self.fit.at(params[i], se=se[i], loglik=loglik[i], status=status[i])
            values[i] = _vector(function(replicate))
        return pd.DataFrame(values, self.table.index, observed.index)

    @checks_keywords
    def confint(
        self, level: float = 0.95, method: str = "percentile", function: Statistic | None = None
    ) -> pd.DataFrame:
        """Intervals, "percentile" or "bca", for the parameters or a `function` as in `apply`."""
        return self.summary(level, method, function)[["lower", "upper"]]

    @checks_keywords
    def summary(
        self, level: float = 0.95, method: str = "percentile", function: Statistic | None = None
    ) -> pd.DataFrame:
        """Estimates with their bootstrap bias, standard error, interval and failed replicates."""
        choose("method", method, ["percentile", "bca"])
        observed = self.fit.params if function is None else _flat(function(self.fit))
        values = self._usable if function is None else self.apply(function)
        z = critical(level) * np.array([[-1], [1]])
        if method == "bca":
            with np.errstate(all="ignore"):
                # Discrete data give ties, which count half.
                side = np.sign(((values - observed) / values.std()).round(7))
                bias = scipy.special.ndtri(((1 - side.mean()) / 2).to_numpy())
                z = bias + (bias + z) / (1 - self._acceleration(function) * (bias + z))
        shares = np.broadcast_to(scipy.special.ndtr(z), (2, len(observed))).T
        limits = np.array(list(map(_quantiles, values.to_numpy().T, shares)))
        return pd.DataFrame(
            {
                "estimate": observed,
                "bias": values.mean() - observed,
                "se": values.std(),
                "lower": limits[:, 0],
                "upper": limits[:, 1],
                "failed": len(self) - values.count(),
            }
        )

    @property
    def _usable(self) -> pd.DataFrame:
        return self.params.mask(self.table["status"] == "not converged", axis=0)

    def _acceleration(self, function: Statistic | None) -> np.ndarray:
        """A sixth of the skewness of the units' influence, as in the infinitesimal jackknife."""
        fit, units = self.fit, self.units
        # A band of intercepts gets no acceleration, which would take a dense matrix.
        skipped = fit.likelihood.band if function is None else 0
        positions = np.flatnonzero(fit.shown)[skipped:]
        gradients = fit.jacobian(positions) if function is None else _gradients(fit, function)
        unit_scores = sum_by(units.unit, units.share, scores(fit)[units.rows])
        pulls = unit_scores @ Covariance.of(fit.standard).times(gradients.T)
        stratum_sizes = np.bincount(units.strata, units.copies)
        stratum_means = sum_by(units.strata, units.copies, pulls) / stratum_sizes[:, None]
        pulls -= stratum_means[units.strata]
        skew = np.nan_to_num(units.copies @ pulls**3 / (6 * (units.copies @ pulls**2) ** 1.5))
        return np.pad(skew, (skipped, 0))


def _quantiles(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    known = values[~np.isnan(values)]
    if len(known) and np.isfinite(shares).all():
        return np.quantile(known, shares)
    return np.full(len(shares), np.nan)


def _vector(result: Any) -> np.ndarray:
    return np.ravel(np.asarray(result, float))


def _flat(result: Any) -> pd.Series:
    if isinstance(result, pd.DataFrame):
        labels = [axis.to_flat_index() for axis in result.axes]
        return pd.Series(result.to_numpy(float).ravel(), pd.MultiIndex.from_product(labels))
    return result.astype(float) if isinstance(result, pd.Series) else pd.Series(_vector(result))


def _gradients(fit: Fitted, function: Statistic) -> np.ndarray:
    """A function's gradients in the standard parameters. It may use pandas, so by differences."""
    positions = np.flatnonzero(fit.shown)
    if len(positions) > 3000:
        raise ModelError(
            'BCa intervals of a function take a call per parameter. Use method="percentile".'
        )
    rows = []
    for position in positions:
        step = np.zeros(len(fit.shown))
        step[position] = 1e-6 * np.nan_to_num(fit.solution.se[position], nan=1)
        up = _vector(function(fit.at(fit.point + step)))
        down = _vector(function(fit.at(fit.point - step)))
        rows.append((up - down) / (2 * step[position]))
    return np.array(rows).T @ fit.jacobian(positions)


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
        fit: Its frequency weights are resampled as counts, and its clusters as wholes.
        replicates: A count, or a range of replicate numbers to run a part of a longer bootstrap.
        seed: With a seed, a replicate depends only on its number.
        cluster: A column whose groups are resampled, in place of rows.
        strata: A column within whose groups the resampling is done.
        parametric: Draw the outcomes from the fit instead.
        chunked: Return an iterator of `Bootstrap`, a chunk of replicates at a time.
        progress: Show a progress bar. By default it appears after two seconds.

    Returns:
        A `Bootstrap`.
    """
    lanes, stream = draws.as_range(replicates), draws.as_seed(seed)
    if parametric and (cluster is not None or strata is not None):
        raise ModelError("A parametric bootstrap keeps the rows, so it takes no cluster or strata.")
    units = resampling.units(fit, "A bootstrap", cluster, strata)

    def copies(own: range) -> np.ndarray:
        return draws.drawn(stream, own, len(units.copies), partial(resampling.redraw, units))

    def as_bootstrap(own: range, solution: Solution) -> Bootstrap:
        fits = resampling.as_fits(fit, solution, pd.RangeIndex(own, name="replicate"))
        return Bootstrap(fits.params, fits.se, fits.table, [], fit, units)

    if parametric:
        solutions = resampling.resimulated(fit, lanes, stream)
    else:
        solutions = resampling.reweighted(fit, units, lanes, copies)
    parts = with_progress(starmap(as_bootstrap, solutions), len(lanes), progress)
    if chunked:
        return parts
    result = Bootstrap.concat(parts)
    result.warn_of_failures()
    return result
