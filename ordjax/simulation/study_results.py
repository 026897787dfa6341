"""How the analysis models of a study performed, with Monte Carlo errors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy

from ordjax.errors import ModelError, checks_keywords, choose, listed, warn
from ordjax.fitting.between import combined
from ordjax.inference.tables import critical
from ordjax.refits.fits import Fits
from ordjax.simulation.each_fit import of_each_fit, of_frames, reads_by_name
from ordjax.simulation.margins import Intervals, Null
from ordjax.simulation.measures import measures
from ordjax.simulation.of_frames import FrameRun
from ordjax.simulation.quantities import Quantities, Run, quantities


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The result of `study`."""

    runs: dict[tuple[Any, ...], Run | FrameRun]
    """By scenario, model and any look."""
    replicates: pd.Index
    grid: bool
    null: Null
    alpha: float | None

    @cached_property
    def fits(self) -> dict[Any, Fits]:
        """Every replicate's fit, by model; for a grid or with looks, by (scenario, model, n)."""
        keys = (key if self.grid else key[1:] for key in self.runs)
        pairs = zip(keys, self.runs.values(), strict=True)
        return {key if len(key) > 1 else key[0]: run.fits for key, run in pairs}

    @property
    def counts(self) -> pd.DataFrame:
        """How many replicates ended with each status."""
        counts = {
            key: fits.table["status"].value_counts(sort=False).rename(index=str).to_frame().T
            for key, fits in zip(self.runs, self.fits.values(), strict=True)
        }
        table = self._joined(counts).droplevel(-1).rename_axis(columns=None)
        return table if table["refused"].any() else table.drop(columns="refused")

    def z(self, parameter: str) -> pd.DataFrame:
        """A coefficient's Wald statistic against the margin, with a row per replicate.

        There is a column for each model that has it, or for each look. A statistic with a t
        reference is given as the normal one with the same p-value.
        """
        choose("parameter", parameter, [name for f in self.fits.values() for name in f.params])
        columns = {}
        for key, fits in zip(self.runs, self.fits.values(), strict=True):
            if parameter in fits.params:
                t = (fits.params[parameter] - self.null.value) / fits.se[parameter]
                each = np.broadcast_to(fits.parameter_df, fits.se.shape)
                df = each[:, fits.se.columns.get_loc(parameter)]
                z = -np.sign(t) * scipy.special.ndtri(scipy.special.stdtr(df, -abs(t)))
                columns[key] = t.where(np.isinf(df), z).to_frame().T
        table = self._joined(columns).droplevel(-1).T
        if "n" in table.columns.names and len(table.columns.unique("model")) == 1:
            return table.droplevel("model", axis=1)
        return table

    @checks_keywords
    def summary(
        self,
        of: str | Callable[[Any], Any] = "parameters",
        level: float = 0.95,
        data: Any = None,
        *,
        true: Any = None,
    ) -> pd.DataFrame:
        """Bias, MSE, coverage and power, with a row per analysis model and quantity.

        Args:
            of: "parameters"; "odds_ratios", at each cut; "probabilities" of each level or cell; or
                a function. That gets each replicate's fit, as in `Bootstrap.apply`, and a table
                with an `estimate` gives its own intervals and tests. A function that looks its
                argument up by name gets the parameters, as in `Fit.delta`, which is far quicker.
            level: Of the Wald intervals. Tests are at 1 - level, unless the study has an `alpha`.
            data: The covariates for "probabilities", by default the design's distinct rows.
            true: The quantities' true values, in place of those that the truth implies.

        Each measure has its Monte Carlo error in a column that ends in "_mcse". `failed` counts
        the replicates without a finite estimate of that quantity, which the measures leave out.
        Where the true value is the null's, power is the test's size.
        """
        if not callable(of):
            choose("summary", of, ["parameters", "odds_ratios", "probabilities"])
        elif self.null != Null():
            warn(
                "A function's power is that of a test against zero, or of its table's own p. The "
                "study's margin does not apply to it, nor its alternative to such a p."
            )
        critical(level)  # Refuses a level that is none.
        tables = {}
        for (key, run), fits in zip(self.runs.items(), self.fits.values(), strict=True):
            if callable(of) and not reads_by_name(of, run):
                found = of_each_fit(run, of)
            elif isinstance(run, Run):
                found = quantities(run, of, data)
            else:
                found = of_frames(run, of, data)
            if true is not None:
                stated = _stated(true, found)
                found = found._replace(true=np.log(stated) if of == "odds_ratios" else stated)
            tables[key] = self._summarise(found, fits, of, level, run.lr)
        return self._joined(tables)

    def _summarise(
        self, found: Quantities, fits: Fits, of: Any, level: float, lr: np.ndarray | None
    ) -> pd.DataFrame:
        alpha, (labels, true, estimates, se, effects, own, df) = self.alpha or 1 - level, found
        usable = fits.has_maximum[:, None]
        if own is not None:
            rejected = np.where(np.isnan(own[2]), np.nan, own[2] < alpha)
            intervals = Intervals(own[0], own[1], rejected)
        else:
            df = combined(fits.df_residual.to_numpy()[:, None], df)
            df = df[:1] if (df == df[0]).all() else df
            half = scipy.special.stdtrit(df, (1 + level) / 2) * se
            with np.errstate(all="ignore"):
                rejected = self.null.rejects(
                    (estimates - self.null.value * effects) / se, df, alpha
                )
            intervals = Intervals(estimates - half, estimates + half, rejected)
            # A deviation of zero is an estimate without an error, and is no place for Wald's test.
            random = fits.params.columns[fits.of_effects].tolist()
            of_effects = np.isin(labels, random) if of == "parameters" else False
            intervals = Intervals(*(np.where(of_effects, np.nan, each) for each in intervals))
            usable = usable & (np.isfinite(se) | of_effects)
        estimates, lr = np.where(usable, estimates, np.nan), lr if of == "parameters" else None
        name = "parameter" if of == "parameters" else "quantity"
        columns = measures(true, estimates, intervals, alpha, of == "odds_ratios", lr)
        table = pd.DataFrame(columns, pd.Index(labels, name=name, tupleize_cols=False))
        return table.drop(columns=["power", "power_mcse"]) if of == "probabilities" else table

    def _joined(self, tables: dict[Any, pd.DataFrame]) -> pd.DataFrame:
        flat = {
            (str(scenario) if isinstance(scenario, tuple) else scenario, *rest): table
            for (scenario, *rest), table in tables.items()
        }
        table = pd.concat(flat, names=["scenario", "model", "n"][: len(next(iter(flat)))])
        return table if self.grid else table.droplevel(0)

    def __repr__(self) -> str:
        notes = list(dict.fromkeys(note for fits in self.fits.values() for note in fits.notes))
        more = [f"{len(notes) - 3:,} more notes are in .fits."] * (len(notes) > 3)
        title = f"Study of {len(self.replicates):,} replicates"
        return "\n".join([title, str(self.counts), *notes[:3], *more])


def _stated(true: Any, found: Quantities) -> np.ndarray:
    if isinstance(true, Mapping | pd.Series) and set(found.labels) <= set(true.keys()):
        true = [true[label] for label in found.labels]
    count = len(found.labels)
    if isinstance(true, Mapping) or np.ndim(true) > 1 or np.size(true) not in (1, count):
        raise ModelError(f"true must be a number, or one for each of {listed(found.labels)}.")
    return np.broadcast_to(np.asarray(true, float), count)
