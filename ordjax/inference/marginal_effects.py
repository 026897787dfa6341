"""Effects averaged over the sample, through whatever the formula does to a variable."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.column_slopes import column_slopes
from ordjax.design.design import stacked
from ordjax.design.formulas import is_lookup, label, names_read
from ordjax.design.references import factor_levels, reference_first
from ordjax.errors import ModelError, checks_keywords, choose, listed, warn
from ordjax.fitting.averages import Average
from ordjax.fitting.events import Events
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.mixed_averages import MixedAverage
from ordjax.fitting.quantity import Estimated, Gap, Quantity
from ordjax.inference.samples import Sample, measure, on_few_rows
from ordjax.inference.tables import explained_table
from ordjax.inference.typical import as_column


@checks_keywords
def marginal_effects(
    fit: Fitted,
    variables: str | Sequence[str] | None = None,
    kind: str | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    outcome: str | None = None,
    scores: Sequence[float] | None = None,
    effects: str = "average",
    level: float = 0.95,
) -> pd.DataFrame:
    """Average marginal effects of the data's variables, by default all of them.

    For a number the effect is the derivative for an increase, and for a factor a difference from
    its reference level. `kind` says on what: each "level"'s probability (the default),
    "cumulative" probabilities, the "mean" (the only choice from 32 levels up), or the "joint"
    probabilities of two outcomes. `at` sets variables to given values in every row. Random
    `effects` are averaged over, which gives the effect on the population, or are at "zero".

    The standard errors hold the sample's covariates fixed.
    """
    fit = on_few_rows(fit)
    (events, labels), sample = measure(fit, kind, outcome, scores), Sample.of(fit, effects).at(at)
    if variables is None:
        terms = [term for coding in fit.layout.codings for term in coding.side.terms]
        read = names_read(factor for term in terms for factor in term.factors)
        variables = [name for name in fit.design.covariates if name in read]
    average, names, changes = sample.average(events), [], []
    for variable in [variables] if isinstance(variables, str) else variables:
        choose("variable", variable, fit.design.covariates)
        if (values := factor_levels(fit.layout, variable)) is None:
            names.append(variable)
            changes.append(_derivative(sample, variable, average))
            continue
        values = reference_first(fit.layout, variable, values)
        (base, base_invalid), *others = _at_each(sample, variable, values, events)
        names += [f"{variable}[T.{value}]" for value in values[1:]]
        changes += [
            (mean.minus(base), Gap.INVALID * (invalid or base_invalid)) for mean, invalid in others
        ]
    if not changes:
        raise ModelError("The model has no variables whose effects could be averaged.")
    quantities, gaps = zip(*changes, strict=True)
    every = Quantity(*map(np.array, zip(*quantities, strict=True)))
    results = fit.assess(every, events.unit)
    for gap in set(gaps) - {Gap.NONE}:
        results = results.without(np.equal(gaps, gap)[:, None], gap)
    index = pd.MultiIndex.from_product(
        [names, pd.Index(labels, tupleize_cols=False)], names=["variable", "on"]
    )
    return explained_table(
        Estimated(*map(np.ravel, results)), np.ravel(fit.df_of(every)), index, level
    )


def _at_each(
    sample: Sample, variable: str, values: list[Any], events: Events
) -> list[tuple[Quantity, bool]]:
    """The mean with every row at each of a variable's values, and whether a row is then invalid."""
    fit, terms = sample.fit, sample.fit.layout.terms_reading(variable)
    if any(names_read(term.factors) != {variable} for term in terms) or fit.design.row_dependent:
        averages = (sample.at({variable: value}).average(events) for value in values)
        return [(average.mean(), average.is_invalid()) for average in averages]
    # Without interactions, a value moves every row alike, and need be coded in only one.
    row = {name: each.take(np.zeros(len(values), int)) for name, each in sample.covariates.items()}
    row[variable] = as_column(fit, variable, values)
    coded = stacked(fit.layout.code(row, len(values)), len(values))
    return sample.at({variable: values[0]}).average(events).after(coded - coded[:, :1])


def _derivative(
    sample: Sample, variable: str, average: Average | MixedAverage
) -> tuple[Quantity, int]:
    """The derivative of the mean, and the `Gap` if it has none."""
    layout, design = sample.fit.layout, sample.fit.design
    terms, gap = layout.terms_reading(variable), Gap.INVALID * average.is_invalid()
    if all(len(term.factors) == 1 and is_lookup(term.factors[0]) for term in terms):
        step = np.array([source.term == variable for source in layout.sources], float)
        return average.derivative_along(step), gap
    slopes = column_slopes(design, sample.covariates, variable)
    # A term whose columns have no slope in any of the fit's rows acts in steps.
    observed = (
        slopes if sample.x is design.x else column_slopes(design, design.covariates, variable)
    )
    sloped = {
        source.term for source, row in zip(layout.sources, observed, strict=True) if row.any()
    }
    coded = {source.term for source in layout.sources}
    steps = [name for name in dict.fromkeys(map(label, terms)) if name in coded - sloped]
    if not sloped or np.isnan(slopes).any():
        gap = Gap.NO_DERIVATIVE
    elif steps:
        warn(
            f"The effect of {variable!r} is its derivative between the steps of {listed(steps)}. "
            "For the size of a step, compare the values on its two sides with treatment_effect."
        )
    return average.derivative_by_row(np.nan_to_num(slopes)), gap
