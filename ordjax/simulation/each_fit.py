"""Quantities that a study computes from each replicate's own fit."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.names import cut_names, names
from ordjax.errors import ModelError, OrdjaxError, without_warnings
from ordjax.inference.odds import cut_effects
from ordjax.refits.fits import Fits
from ordjax.refits.replicate import LazyFit
from ordjax.results import Fit
from ordjax.simulation.of_frames import FrameRun
from ordjax.simulation.quantities import Quantities, Run

_COLUMNS = ["estimate", "se", "lower", "upper", "p", "between_df"]


class _Probe(Mapping[str, Any]):
    looked_up = False

    def __getitem__(self, name: str) -> Any:
        self.looked_up = True
        raise LookupError(name)

    def __iter__(self) -> Iterator[str]:
        self.looked_up = True
        return iter(())

    def __len__(self) -> int:
        return 0


def reads_by_name(function: Callable[[Any], Any], run: Run | FrameRun) -> bool:
    """Does it fail on a fit, and look a mapping up? Its own errors are left to the real calls."""
    probe = _Probe()
    with suppress(Exception), without_warnings():
        function(_Replicate(run.fits, 0, run.own_fit))
        return False
    with suppress(Exception):
        function(probe)
    return probe.looked_up


class _Replicate(LazyFit):
    """What the study's table holds is read from there. Anything more refits the replicate."""

    def __init__(self, fits: Fits, row: int, own_fit: Callable[[int], Fit]) -> None:
        self.__dict__.update(_fits=fits, _row=row, _own_fit=own_fit)

    @property
    def params(self) -> pd.Series:
        return self._fits.params.iloc[self._row].rename("estimate")

    @property
    def se(self) -> pd.Series:
        return self._fits.se.iloc[self._row].rename("se")

    @cached_property
    def _whole(self) -> Fit:
        return self._own_fit(self._fits.table.index[self._row])


def of_each_fit(run: Run | FrameRun, function: Callable[[Fit], Any]) -> Quantities:
    """A replicate is NaN where the function is refused, or lacks a label that others have."""
    fits, tables, refusal = run.fits, {}, None
    with without_warnings():
        for row in np.flatnonzero(fits.has_maximum).tolist():
            try:
                tables[row] = _as_table(function(_Replicate(fits, row, run.own_fit)))
            except (OrdjaxError, KeyError) as error:
                refusal = error
        if not tables:
            raise refusal or ModelError("No replicate has a fit to give to the function.")
        labels = list(dict.fromkeys(label for labels, _ in tables.values() for label in labels))
        place = {label: i for i, label in enumerate(labels)}
        values = np.full((len(_COLUMNS), len(fits), len(labels)), np.nan)
        for row, (own, table) in tables.items():
            values[:, row, [place[label] for label in own]] = table
        true = _true(run, function, fits.table.index[[min(tables), max(tables)]])
    true_values = np.array([true.get(label, np.nan) for label in labels])
    # An estimate with only its error gets the summary's Wald interval and test.
    has_only_errors = np.isnan(values[2:5]).all() and not np.isnan(values[1]).all()
    own_limits = None if has_only_errors else values[2:5]
    df = np.where(np.isnan(values[5]), fits.between_df.min(1, keepdims=True), values[5])
    return Quantities(labels, true_values, values[0], values[1], False, own_limits, df)


def of_frames(run: FrameRun, of: Any, data: Any) -> Quantities:
    """`quantities`, for replicates that share no layout."""
    if of == "parameters":
        fits, true = run.fits, np.array(list(run.stated.values()), float)
        effects = {
            name
            for layout in fits.layouts
            for name in np.array(names(layout))[layout.likelihood.on_covariates]
        }
        labels, is_effect = list(fits.params), fits.params.columns.isin(effects)
        estimates, se = fits.params.to_numpy(), fits.se.to_numpy()
        return Quantities(labels, true, estimates, se, is_effect, df=fits.between_df)
    if of == "odds_ratios":
        return of_each_fit(run, _log_odds_ratios)._replace(effects=True)
    if of == "probabilities" and data is None:
        raise ModelError("A function of frames has no design. Give rows of covariates as data=.")
    if of == "probabilities":
        return of_each_fit(run, lambda fit: fit.probabilities(data)[_COLUMNS[:2]])
    return of_each_fit(run, lambda fit: fit.delta(of)[_COLUMNS[:2]])


def _log_odds_ratios(fit: Fit) -> pd.DataFrame:
    if not fit.likelihood.has_odds_ratios:
        raise ModelError("Odds ratios need the logit link without scale terms.")
    rows: dict[str, Any] = {}
    for part, outcome in enumerate(fit.layout.outcomes):
        prefix = f"{outcome.name}:" if len(fit.layout.outcomes) > 1 else ""
        for column, effect in cut_effects(fit.layout, part, fit.kept).items():
            value, se, _ = fit.assess_combinations(effect.weights, effect.positions)
            labels = (f"{prefix}{column}[{cut}]" for cut in cut_names(outcome.levels))
            df = np.full(len(se), fit.between.parameter_df()[effect.positions].min())
            rows |= zip(labels, zip(value, se, df, strict=True), strict=False)
    return pd.DataFrame(rows, ["estimate", "se", "between_df"]).T


def _as_table(result: Any) -> tuple[list[Any], np.ndarray]:
    """A result's labels, and its `_COLUMNS` (columns, labels)."""
    result = getattr(result, "table", result)
    if isinstance(result, Mapping):
        result = pd.Series(result)
    if isinstance(result, pd.Series) and "estimate" in result.index:  # One row of a table.
        result = result.to_frame().T
    if isinstance(result, pd.DataFrame) and "estimate" in result:
        return result.index.tolist(), result.reindex(columns=_COLUMNS).to_numpy(float).T
    values = np.ravel(np.asarray(result, float))
    labels: list[Any] = list(range(len(values)))
    if isinstance(result, pd.Series):
        labels = result.index.tolist()
    elif isinstance(result, pd.DataFrame):
        labels = [(row, column) for row in result.index for column in result.columns]
    return labels, np.vstack([values, np.full((len(_COLUMNS) - 1, len(values)), np.nan)])


def _true(
    run: Run | FrameRun, function: Callable[[Fit], Any], numbers: pd.Index
) -> dict[Any, float]:
    """The function's value at the scenario's truth, or else at the true values of the parameters.

    That is taken on two replicates' rows, with two sets of values for any unknown parameters, and
    only what is the same both times is known.
    """

    def at(fit: Fit) -> dict[Any, float]:
        # Known parameters have no errors, and a scenario no outcomes, which the function may need.
        with suppress(Exception), np.errstate(all="ignore"):
            labels, table = _as_table(result := function(fit))
            # A decision, such as p < 0.05, has a rate and no true value.
            if np.asarray(result).dtype != bool:
                return dict(zip(labels, table[0], strict=True))
        return {}

    def at_stated(number: int, shrinkage: float) -> dict[Any, float]:
        fit = run.own_fit(number)
        stated = np.array([run.stated.get(name, np.nan) for name in names(fit.layout)], float)
        guess = fit.finite_values * (1 - shrinkage) + shrinkage
        return at(Fit.given_at(fit.design, np.where(np.isnan(stated), guess, stated)))

    one, other = map(at_stated, numbers, (0, 0.01))
    known = {k: v for k, v in one.items() if np.isclose(v, other.get(k, np.nan), 1e-9, 1e-12)}
    if not isinstance(run, Run):
        return known
    # A model that contains the truth may give one of its labels another meaning.
    is_exact = not run.named_parts and np.isfinite(run.true).all()
    return at(run.scenario.truth) | known if is_exact else known | at(run.scenario.truth)
