"""The metrics of a fit, corrected for its having seen the rows that it is scored on."""

from typing import Any

import numpy as np
import pandas as pd

from ordjax.errors import ModelError, as_seed, checks_keywords, listed, warn
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.held_out import probabilities_under_refit
from ordjax.fitting.jobs import BOUNDARY, NOT_CONVERGED, Job, Solution, joined, select
from ordjax.fitting.sandwich import sum_by
from ordjax.inference.metrics import METRICS, metrics, metrics_of, metrics_of_table, own_rows
from ordjax.refits import draws, resampling
from ordjax.refits.resampling import Resamples

_UNBOUNDED = np.isin(METRICS, ["log_score", "calibration_slope"])
"""The metrics that have no finite limit as a separation's estimates grow."""


@checks_keywords
def validate(
    fit: Fitted,
    replicates: int | range = 200,
    seed: int | None = None,
    *,
    outcome: str | None = None,
    cluster: Any = None,
    strata: Any = None,
) -> pd.DataFrame:
    """`Fit.metrics`, corrected for optimism by the bootstrap (Efron 1983; Harrell and others 1996).

    The optimism is the mean, over the refits to resamples, of a refit's metric in its own resample
    less that in the original rows. The resamples are those of `bootstrap` with the same arguments.

    Returns:
        A row per metric: its "apparent" value, the "optimism", the "corrected" value, and the
        number of "replicates" that gave one. A continuous outcome's log score has no correction,
        since no resample has its levels.
    """
    part, numbers = fit.layout.part(outcome), draws.as_range(replicates)
    units = resampling.units(fit, "Validation", cluster, strata)
    if fit.status not in ("converged", "boundary"):
        raise ModelError(
            f"Validation needs finite estimates, and this fit is {fit.status}. Add a penalty."
        )
    resamples = Resamples(fit, units, as_seed(seed))
    scored = np.flatnonzero(~fit.design.missing[part, units.rows])
    model, observed = own_rows(fit, part, units.rows[scored])
    original = units.weights(units.copies[None])[0, scored]
    # At a maximum, the slope in the fitted rows is one if it is one of the model's directions.
    calibrated = model.is_shift and model.margin.location.offset is None
    calibrated &= fit.settings.penalty is None and len(fit.layout.outcomes) == 1
    refits: Solution = joined(each for _, each in resamples.refits(numbers))
    usable = (refits.status < NOT_CONVERGED) & ~(refits.aliased & fit.kept).any(1)

    def averaged(refit: Solution, samples: list[np.ndarray]) -> list[pd.Series]:
        """The metrics of predictions that are averaged over the random effects."""
        table = probabilities_under_refit(fit, refit, units.rows[scored])
        if np.isnan(table).any():
            return [pd.Series(np.nan, METRICS)] * len(samples)
        table = table.reshape(len(table), fit.likelihood.levels[0], -1).sum(2 - part)
        return [metrics_of_table(table, observed, weights) for weights in samples]

    @np.errstate(invalid="ignore")
    def optimism(chunk: range) -> np.ndarray:
        own = slice(chunk.start - numbers.start, chunk.stop - numbers.start)
        weights = resamples.weights(chunk)[:, scored]
        present = sum_by(observed.y, np.ones(len(scored)), weights.T).T > 0
        values, keep = np.full((len(chunk), len(METRICS)), np.nan), usable[own]
        if fit.design.groups:
            for i in np.flatnonzero(keep).tolist():
                training, test = averaged(select(refits, own.start + i), [weights[i], original])
                values[i] = training - test
        elif keep.any():
            models = model._replace(points=refits.point[own], present=present).some(keep)
            training, test = metrics_of(models, observed, [weights[keep], original], calibrated)
            values[keep] = training - test
        if fit.layout.many_levels:  # Merged levels are more probable, which is no optimism.
            values[~present.all(1), METRICS.index("log_score")] = np.nan
        return values

    job = Job(fit.layout, fit.settings, len(numbers), len(scored))
    values = np.concatenate(list(job.map(optimism, numbers)))
    values[np.outer(refits.status > BOUNDARY, _UNBOUNDED)] = np.nan
    known = pd.DataFrame(np.where(np.isfinite(values), values, np.nan), columns=METRICS)
    apparent = metrics(fit, None, outcome, None, None, "average")
    table = pd.DataFrame({"apparent": apparent, "optimism": known.mean()})
    table = table.assign(corrected=apparent - table["optimism"], replicates=known.count())
    expected = apparent.drop(["log_score"] if fit.layout.many_levels else []).dropna().index
    if len(short := table["replicates"][expected].loc[lambda count: count < len(numbers)]):
        warn(
            f"Up to {len(numbers) - short.min():,} of {len(numbers):,} replicates gave no "
            f"{listed(short.index)}: they are separated, lack a factor's level, or rule out a "
            "row's outcome. The true optimism is likely larger. Merge rare levels, or add a "
            "penalty."
        )
    return table.rename_axis("metric")
