"""How the analysis models of a study performed, with Monte Carlo errors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ordjax.errors import checks_keywords, choose
from ordjax.fitting.jobs import NOT_CONVERGED, STATUS_NAMES
from ordjax.fitting.user_functions import Function
from ordjax.refits.blocks import Block
from ordjax.refits.fits import Fits
from ordjax.simulation.measures import measures
from ordjax.simulation.quantities import Run, quantities


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The result of `study`."""

    runs: dict[tuple[Any, Any], Run]
    replicates: pd.Index
    grid: bool

    @cached_property
    def fits(self) -> dict[Any, Fits]:
        """Every replicate's fit, by model; for a grid, by (scenario, model)."""
        return {
            key if self.grid else key[1]: Fits(
                [Block.of(run.layout, run.solution, self.replicates)]
            )
            for key, run in self.runs.items()
        }

    @property
    def counts(self) -> pd.DataFrame:
        """How many replicates ended with each status."""
        counts = {}
        for key, run in self.runs.items():
            row = np.bincount(run.solution.status, minlength=len(STATUS_NAMES))
            counts[key] = pd.DataFrame([row], columns=STATUS_NAMES)
        return self._joined(counts).droplevel(-1)

    @checks_keywords
    def summary(
        self, of: str | Function = "parameters", level: float = 0.95, data: Any = None
    ) -> pd.DataFrame:
        """Bias, MSE, coverage and power, with a row per analysis model and quantity.

        Args:
            of: "parameters"; "odds_ratios", at each cut; "probabilities" of each level or cell; or
                a function of the parameters by name, as for `Fit.delta`.
            level: Of the Wald intervals. Tests are at 1 - level.
            data: The covariates for "probabilities", by default the design's distinct rows.

        Each measure has its Monte Carlo error in a column that ends in "_mcse". `failed` counts
        the replicates without a finite estimate of that quantity, which the measures leave out.
        Where the true value is zero, power is the test's size.
        """
        if not callable(of):
            choose("summary", of, ["parameters", "odds_ratios", "probabilities"])
        tables = {key: _summarise(run, of, level, data) for key, run in self.runs.items()}
        return self._joined(tables)

    def _joined(self, tables: dict[Any, pd.DataFrame]) -> pd.DataFrame:
        flat = {
            (str(scenario) if isinstance(scenario, tuple) else scenario, model): table
            for (scenario, model), table in tables.items()
        }
        table = pd.concat(flat, names=["scenario", "model"])
        return table if self.grid else table.droplevel(0)

    def __repr__(self) -> str:
        return f"Study of {len(self.replicates):,} replicates\n{self.counts}"


def _summarise(run: Run, of: str | Function, level: float, data: Any) -> pd.DataFrame:
    labels, true, estimates, se = quantities(run, of, data)
    usable = (run.solution.status < NOT_CONVERGED)[:, None] & np.isfinite(se)
    estimates = np.where(usable, estimates, np.nan)
    lr = run.lr if of == "parameters" else None
    index = pd.Index(labels, name="parameter" if of == "parameters" else "quantity")
    table = pd.DataFrame(measures(true, estimates, se, level, of == "odds_ratios", lr), index)
    return table.drop(columns=["power", "power_mcse"]) if of == "probabilities" else table
