"""The sandwich covariances of the fits of a batch, as `oj.fit` would give each."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ordjax.core.coordinates import median_scaling
from ordjax.core.likelihood import Likelihood
from ordjax.design.design import stacked
from ordjax.fitting.batch_scores import Stacked, whitened_scores
from ordjax.fitting.covariance import firth_root
from ordjax.fitting.estimability import of_one_unit
from ordjax.fitting.jobs import CONVERGED, NOT_CONVERGED, Batch, Solution, select
from ordjax.fitting.sandwich import Sampling
from ordjax.fitting.survey_variance import ReplicateWeights, Stages
from ordjax.penalties import Firth, Penalty
lazy from ordjax.fitting.many_groups import of_groups, whitened_group_scores

_ROWS = 31_000
"""Taken at a time, to stay in the cache."""


def with_sandwiches(
    likelihood: Likelihood,
    batch: Batch,
    fits: Solution,
    sampling: Sampling,
    rows: np.ndarray,
    penalty: Penalty | None = None,
) -> tuple[Solution, np.ndarray]:
    """`detailed` fits with their robust errors, and each one's `df_residual`.

    `rows` has the place in `sampling` of each row of each data set, of which a survey takes each
    as a domain. With R R' the model's covariance and S the units' scores, the sandwich is
    R (SR)'(SR) R'. Many intercepts get no errors, since R lacks their covariance.
    """
    band, every = likelihood.band, Stacked.of(batch, rows)
    if likelihood.effects:
        sampling, every = of_groups(likelihood, sampling, every)
    whitened = whitened_group_scores if likelihood.effects else whitened_scores
    factor = np.nan_to_num(fits.cov_factor[..., : likelihood.size - band])
    meat, df = np.empty((len(batch), *[factor.shape[2]] * 2)), np.empty(len(batch))
    for which in np.array_split(np.arange(len(batch)), min(len(rows) // _ROWS + 1, len(batch))):
        span = slice(which[0], which[-1] + 1)
        part, some = every.datasets(span), select(fits, span)
        units = _Units(sampling, part)
        meat[span] = whitened(likelihood, part, some, factor[span], units.totals)
        df[span] = units.df
    meat[~np.isfinite(meat).all((1, 2))] = 0
    live, unit = np.asarray(factor.any(1)), np.eye(factor.shape[2])
    sizes = np.einsum("dii->d", meat)[:, None, None].clip(1e-300)
    lower, regular = _roots(meat + unit * sizes * ~live[:, None])
    if isinstance(penalty, Firth):
        lower = firth_root(meat)
    robust = factor @ lower
    se = np.sqrt(np.einsum("dij,dij->di", robust, robust))
    usable: np.ndarray = (fits.status < NOT_CONVERGED) & (df > 0) & meat.any((1, 2))
    # A unit's score is zero along any direction that it alone determines.
    ordinary = regular & (fits.status == CONVERGED) & (penalty is None)
    for i in np.flatnonzero(usable & ~ordinary).tolist():
        unseen = _unseen(likelihood, every.datasets(slice(i, i + 1)), select(fits, i), sampling)
        se[i, (unseen**2).sum(1) > se[i] ** 2 / 10] = np.nan
    se[np.isnan(fits.se) | ~usable[:, None] | (np.arange(likelihood.size) < band)] = np.nan
    return fits._replace(se=se, cov_factor=robust), df


def _roots(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An L with L L' for each, and which are far from singular."""
    sizes = np.einsum("dii->d", matrices)[:, None, None].clip(1e-300)
    lower = np.linalg.cholesky(matrices + 1e-13 * sizes * np.eye(matrices.shape[1]))
    return lower, np.einsum("dii->di", lower).min(1, initial=np.inf) ** 2 > 1e-8 * sizes[:, 0, 0]


def _unseen(likelihood: Likelihood, rows: Stacked, fit: Solution, sampling: Sampling) -> np.ndarray:
    """`Covariance.unseen` of one data set, in the user's units."""
    rows, band = rows.with_weight(), likelihood.band
    x, factor = stacked(rows.x, len(rows.places)), fit.cov_factor[:, : likelihood.size - band]
    coordinates = median_scaling(likelihood, x[:, :: x.shape[1] // 128 + 1])
    params, _ = coordinates.inverse().restore(likelihood, fit.point)
    seen = rows.y < np.array(likelihood.levels)[:, None]
    units = sampling.of_rows(rows.places).units(len(rows.places))
    directions = of_one_unit(likelihood, params, coordinates.apply(x), seen, units, ~fit.dropped)
    if not directions.size:
        return directions
    directions = coordinates.restore(likelihood, params, directions)[1]
    factor = np.nan_to_num(factor)
    return factor @ np.linalg.qr(np.linalg.lstsq(factor[band:], directions[band:])[0])[0]


class _Units:
    """`Sampling.by_unit` for some data sets at once. It leaves their `df` behind."""

    def __init__(self, sampling: Sampling, rows: Stacked) -> None:
        self._sampling, self._count = sampling, len(rows.sizes)
        self.df = np.full(self._count, np.inf)

    def totals(self, rows: Stacked, scores: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Sets of terms (count, parameters) whose squares add up to the variances, each with its
        data sets' sizes. The scores (parameters, rows) are of rows that have weight.
        """
        sampling, weights = self._sampling, rows.weights
        if isinstance(sampling.survey, ReplicateWeights):
            for i in np.flatnonzero(rows.sizes):
                own = rows.owner == i
                each = sampling.of_rows(rows.places[own])
                terms = each.by_unit(rows.frequencies()[own], scores[:, own].T)
                self.df[i] = each.df_residual
                yield terms, len(terms) * (np.arange(self._count) == i)
            return
        if weights is not None:
            by_row = sampling.survey is None and sampling.clusters is None
            scores *= np.sqrt(weights) if by_row and not sampling.weighted else weights
        if sampling.survey is not None:
            yield from self._in_strata(sampling.survey, rows, scores)
        elif sampling.clusters is None:
            yield scores.T, rows.sizes
        else:
            clusters = _Groups(rows.owner, sampling.clusters[rows.places])
            counts = self._sizes(clusters.owner)
            self.df = counts - 1.0
            factors = np.sqrt(counts / self.df.clip(1))[clusters.owner]
            yield (clusters.sums(scores) * factors).T, counts

    def _in_strata(
        self, survey: Stages, rows: Stacked, scores: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The units' totals less their stratum's mean, where those without rows have zero."""
        for stage in reversed(survey.stages):
            units = _Groups(rows.owner, stage.unit[rows.places])
            labels = stage.stratum[rows.places[units.row]]
            strata, totals = _Groups(units.owner, labels), units.sums(scores)
            used = labels[strata.row]
            sampled, scale = stage.sampled[used], stage.scale_in(used, strata.owner)
            means = strata.sums(totals) / sampled
            deviations = (totals - means[:, strata.codes]) * np.sqrt(scale)[strata.codes]
            yield deviations.T, self._sizes(units.owner)
            if (absent := np.nan_to_num(sampled - np.bincount(strata.codes), posinf=0)).any():
                yield (means * np.sqrt(scale * absent)).T, self._sizes(strata.owner)
        self.df[:] = survey.stated_df or self._sizes(units.owner) - self._sizes(strata.owner)

    def _sizes(self, owner: np.ndarray) -> np.ndarray:
        return np.bincount(owner, minlength=self._count)


class _Groups:
    """The pairs of a data set and a label that some rows have, in order of appearance."""

    def __init__(self, owner: np.ndarray, labels: np.ndarray) -> None:
        keys = owner * (int(labels.max(initial=0)) + 1) + labels
        self._in_runs = (keys[1:] >= keys[:-1]).all()  # As they often are, which is quicker.
        if self._in_runs:
            self.row = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
            self.codes = np.arange(len(self.row)).repeat(np.diff(self.row, append=len(keys)))
        else:
            self.codes, pairs = pd.factorize(keys)
            self.row = np.empty(len(pairs), int)
            self.row[self.codes] = np.arange(len(keys))
        self.owner = owner[self.row]

    def sums(self, values: np.ndarray) -> np.ndarray:
        """From (count, rows) to (count, groups)."""
        if self._in_runs:
            return np.add.reduceat(values, self.row, axis=1)
        return np.array([np.bincount(self.codes, each) for each in values])
