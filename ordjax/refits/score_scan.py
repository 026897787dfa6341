"""The score test of many candidate columns, from one pass over the fit's rows."""

from typing import Any

import numpy as np

from ordjax.fitting.added_columns import Moments
from ordjax.fitting.carriers import Carriers, inverses, usual_values
from ordjax.refits.rare import Rare
from ordjax.refits.refit_scan import RefitScan
from ordjax.refits.scan_model import ScanModel
from ordjax.refits.scan_table import (
    ALIASED,
    CONSTANT,
    INDEFINITE,
    TESTED,
    Columns,
    centred,
    described,
    estimate_columns,
    overwrite,
    p_columns,
)
from ordjax.refits.score_tails import ScoreTails


class ScoreScan:
    """With the score U and its variance V, the statistic is U' V^-1 U and the estimate V^-1 U.

    A missing value is imputed from the fit's columns, which is valid if being missing has nothing
    to do with the outcome. Where it has, the fit is repeated on the rows that have the candidate.
    """

    def __init__(self, model: ScanModel) -> None:
        self._model, self._fit, self._added = model, model.fit, model.added
        self._refits = RefitScan(model)
        self._tails = ScoreTails(model.added, model.fit)

    def tests(self, candidates: np.ndarray, device: Any = None) -> Columns:
        """The table's columns for candidates (rows, count)."""
        model, count = self._model, candidates.shape[1]
        values, origins = _near_zero(candidates)
        moments = self._added.moments(values, device)
        status, refitted = np.full(count, TESTED, object), np.zeros(count, bool)
        columns = described(self._fit, moments.mean + origins)
        # Missing values and large means are rare, and are only dealt with where they show.
        variance, raw = moments.variance[:, 0, 0], moments.raw_variance[:, 0, 0]
        status[raw == 0] = CONSTANT
        again = np.flatnonzero(~(variance > 1e-3 * raw) & (raw != 0))
        filled, gaps, means = centred(self._added.weights, candidates[:, again])
        if len(again):
            overwrite(columns, again, described(self._fit, means, gaps))
            constant, refitted[again] = ~filled.any(0), self._are_selective(gaps)
            self._added.impute(filled, gaps)
            for array, part in zip(moments, self._added.moments(filled), strict=True):
                array[again] = part
            explained = abs(variance[again]) <= 1e-5 * abs(raw[again])
            status[again] = np.select([constant, explained], [CONSTANT, ALIASED], TESTED)
        spread = None
        if self._fit.sampling.robust:
            spread = self._added.sandwich(values, moments.crossed)
            spread[again] = self._added.sandwich(filled, moments.crossed[again])
        estimates, covariance = self._one_step(moments, spread, status)
        statistic = model.wald(estimates, covariance)
        columns |= estimate_columns(model.labels, estimates, covariance)
        columns |= p_columns(statistic.copy(), len(model.labels), self._fit.df_residual)
        columns |= {"saddlepoint": np.zeros(count, bool), "firth": np.zeros(count, bool)}
        columns["status"] = status

        if model.modifiers:
            # One step stands for the fit of the untested effects only while those are small.
            lower = slice(-len(model.labels))
            variances = np.einsum("caa->ca", moments.variance)[:, lower]
            totals = self._added.row_information[lower].sum(1)
            large = (moments.score[:, lower] ** 2 > 0.05**2 * totals * variances).any(1)
            refitted |= large | (columns["p"] <= 0.05)
        if len(which := np.flatnonzero(refitted & np.isfinite(statistic))):
            # At the null fit of each one's own rows. A robust fit has Wald's test in its place.
            test = "wald" if self._fit.sampling.robust else "score"
            overwrite(columns, which, self._refits.refitted(candidates[:, which], test))
            if not self._fit.sampling.robust:
                moments.score[which] *= np.sqrt(columns["statistic"] / statistic)[which, None]
        if model.modifiers:  # Its small p-values are a refit's already.
            return columns
        groups = self._fit.design.groups
        small = columns["p"] <= (0.01 if groups else 0.05)
        may_be_far = self._tails.may_be_far_from_normal(moments, columns["statistic"])
        if len(suspects := np.flatnonzero(small & may_be_far)):
            rows = values.T[suspects] - moments.mean[suspects, None]
            rows[np.isin(suspects, again)] = filled[:, np.isin(again, suspects)].T
            far = self._tails.are_far_from_normal(rows, columns["statistic"][suspects])
            if len(which := suspects[far]) and groups:
                self._refit_tails(columns, which, candidates[:, which])
            elif len(which):
                self._correct_tails(columns, which, rows[far], moments.score[which])
                which = which[~refitted[which]]
                self._correct_estimates(columns, which, candidates[:, which], moments.variance)
        return columns

    def _one_step(
        self, moments: Moments, spread: np.ndarray | None, status: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The estimates and their covariance. `spread` is a sandwich."""
        tested = status == TESTED
        spreads = np.linalg.eigvalsh(np.nan_to_num(moments.variance))
        definite = spreads[:, 0] > 1e-9 * abs(spreads[:, -1])
        status[tested & ~definite] = ALIASED if self._model.modifiers else INDEFINITE
        inverse = inverses(np.where((tested & definite)[:, None, None], moments.variance, np.nan))
        estimates = (inverse @ moments.score[..., None])[..., 0]
        return estimates, inverse if spread is None else inverse @ spread @ inverse

    def _correct_tails(
        self, columns: Columns, which: np.ndarray, deviations: np.ndarray, scores: np.ndarray
    ) -> None:
        """Give candidates (count, rows), less their means, the saddlepoint's p-value."""
        usual, is_usual = usual_values(deviations.T)
        carriers = Carriers.of(deviations, np.where(is_usual, usual, 0))
        log_p = self._tails.log_p(carriers, scores)
        # The saddlepoint sees no clusters, and a sandwich from few carriers can be far too small.
        used = np.exp(log_p) > (columns["p"][which] if self._fit.sampling.robust else -1)
        tails = {"p": np.exp(log_p[used]), "minus_log10_p": abs(log_p[used]) / np.log(10)}
        overwrite(columns, which[used], tails | {"saddlepoint": used[used]})

    def _refit_tails(self, columns: Columns, which: np.ndarray, candidates: np.ndarray) -> None:
        """A saddlepoint needs independent rows, so take the likelihood ratio's tail if longer."""
        refits = self._refits.refitted(candidates, "lr")
        used = refits["minus_log10_p"] < columns["minus_log10_p"][which]
        tails = {name: refits[name][used] for name in ("p", "minus_log10_p")}
        overwrite(columns, which[used], tails | {"saddlepoint": used[used]})
        found = np.isfinite(refits["se"])
        names = (name for pair in self._model.labels for name in pair)
        overwrite(columns, which[found], {name: refits[name][found] for name in names})

    def _correct_estimates(
        self, columns: Columns, which: np.ndarray, candidates: np.ndarray, variance: np.ndarray
    ) -> None:
        """One step from zero can overshoot far, so rare candidates are fitted on their carriers."""
        rare = Rare.among(self._model, candidates)
        if not len(which := which[rare.chosen]):
            return
        carriers = rare.carriers(candidates, rare.chosen)
        estimates, covariance, firth = self._model.carrier_fits.estimates(carriers, variance[which])
        exact = estimate_columns(self._model.labels, estimates, covariance)
        for _, se in self._model.labels if self._fit.sampling.robust else ():
            exact[se] = np.fmax(exact[se], columns[se][which])
        found = np.isfinite(estimates[:, 0])
        exact = {name: values[found] for name, values in (exact | {"firth": firth}).items()}
        overwrite(columns, which[found], exact)

    def _are_selective(self, gaps: np.ndarray) -> np.ndarray:
        """Could those rows' loss shift a score by 0.2 of its spread, or its variance by 2%?"""
        weights, residuals = self._added.weights, self._added.residuals
        curvature = self._added.row_information
        terms = np.vstack([weights * residuals, weights * residuals**2 - curvature])
        shift, excess = np.split(terms @ gaps, 2)
        total = abs(curvature).sum(1, keepdims=True)
        return ((shift**2 > 0.2**2 * total) | (abs(excess) > 0.02 * total)).any(0)


def _near_zero(candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Candidates less any value that nearly all rows have, which would cost digits; and that."""
    sample = candidates[np.arange(40) * len(candidates) // 40]
    origins = np.where((sample == sample[0]).all(0) & np.isfinite(sample[0]), sample[0], 0)
    if not origins.any():
        return candidates, origins
    exact = np.int16 if candidates.itemsize == 1 else float
    return np.subtract(candidates, origins, dtype=exact), origins
