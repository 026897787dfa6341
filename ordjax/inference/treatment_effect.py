"""The effect of a treatment on the population that the sample was drawn from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ordjax.errors import ModelError, checks_keywords, choose, listed
from ordjax.fitting.factors import factor_values, reference_first
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.quantity import Gap, Quantity
from ordjax.inference.samples import Sample, kinds_of_measure, measure, on_few_rows
from ordjax.inference.tables import explained_table


@checks_keywords
def treatment_effect(
    fit: Fitted,
    variable: str,
    treated: Any = None,
    control: Any = None,
    *,
    at: Mapping[str, Any] | None = None,
    outcome: str | None = None,
    scores: Sequence[float] | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """Compare the sample with everyone treated against the sample with everyone a control.

    Gives the difference in each level's probability and each cumulative one (below 32 levels), in
    the mean, and the "superiority": the chance that a treated subject has a higher outcome than an
    independent control, with ties counting half, tested against 1/2. For a variable with two
    values, the control is by default the reference level, or the lower number. `at` sets other
    variables to given values in every row.

    The standard errors include the sampling of the covariates that are averaged over.
    """
    fit = fit if fit.sampling.robust else on_few_rows(fit)
    treated, control = _arms(fit, variable, treated, control)
    measures = {kind: measure(fit, kind, outcome, scores) for kind in kinds_of_measure(fit)}
    events, sample = measures["mean"].events, Sample.of(fit)
    arms = [sample.at({**(at or {}), variable: v}).average(events) for v in (treated, control)]
    high, low = (np.concatenate([[1], arm.probabilities, [0]]) for arm in arms)
    matrix = np.concatenate([each.events.matrix for each in measures.values()])
    values = np.append(matrix @ (high - low)[1:-1], -np.diff(low) @ (high[:-1] + high[1:]) / 2)
    # Superiority is linear in each arm's cumulative probabilities, given the other arm's.
    linear = [
        replace(events, matrix=np.vstack([matrix, (other[:-2] - other[2:]) / 2]))
        for other in (low, high)
    ]
    means = arms[0].mean(linear[0]).minus(arms[1].mean(linear[1]))
    results = fit.assess(Quantity(values, means.gradient), linear[0].unit)
    by_row = arms[0].by_row(linear[0].matrix) - arms[1].by_row(linear[1].matrix)
    results = results._replace(se=_with_covariates(fit, means, by_row, results.se))
    results = results.without(any(arm.is_invalid() for arm in arms), Gap.INVALID)

    keys = [(kind, label) for kind, each in measures.items() for label in each.labels]
    index = pd.MultiIndex.from_tuples([*keys, ("superiority", "")], names=["measure", "on"])
    table = explained_table(fit, results, index, level, np.append(np.zeros(len(matrix)), 0.5))
    return table.rename_axis(columns=f"{treated} vs {control}")


def _with_covariates(
    fit: Fitted, means: Quantity, by_row: np.ndarray, se: np.ndarray
) -> np.ndarray:
    """Standard errors to which each row also adds its own term (rows, means) of the means.

    Under the model that term is uncorrelated with the row's score. Robust errors do not assume so.
    """
    influence = (by_row - means.value) / fit.nobs
    if not fit.sampling.robust:
        return np.hypot(se, np.linalg.norm(fit.by_unit(influence), axis=0))
    robust = np.linalg.norm(fit.by_unit(influence + fit.influence_on(means)), axis=0)
    return np.where(np.isnan(se), np.nan, robust)


def _arms(fit: Fitted, variable: str, treated: Any, control: Any) -> tuple[Any, Any]:
    """The treated and the control value, which a variable with two values implies."""
    choose("variable", variable, fit.design.covariates)
    if treated is not None and control is not None:
        return treated, control
    values = factor_values(fit, variable) or np.unique(fit.design.covariates[variable][0]).tolist()
    others = [v for v in reference_first(fit, variable, values) if v not in (treated, control)]
    if len(others) != (treated is None) + (control is None):
        raise ModelError(
            f"Give both the treated and the control value of {variable!r}, which has the values "
            f"{listed(values)}."
        )
    return others[-1] if treated is None else treated, others[0] if control is None else control
