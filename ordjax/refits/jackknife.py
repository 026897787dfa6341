"""The jackknife."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ordjax.errors import checks_keywords
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import Changes, Given, joined
from ordjax.inference.tables import wald_table
from ordjax.refits import resampling
from ordjax.refits.blocks import Block
from ordjax.refits.fits import Fits
from ordjax.refits.progress import with_progress


@dataclass(frozen=True, eq=False, repr=False)
class Jackknife(Fits):
    """The refits of a jackknife, with a row per row or cluster left out.

    The jackknife's standard errors are in `summary`. `se` holds each refit's own, which are NaN if
    the fit's are robust.
    """

    fit: Fitted
    copies: np.ndarray

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Estimates with their jackknife bias and standard error, NaN if any refit lacks them.

        Tests and intervals use t, with one degree of freedom fewer than there are units. Random
        effects' deviations and correlations get none.
        """
        total = self.copies.sum()
        values = np.where(self.has_maximum[:, None], self.params, np.nan)
        mean = self.copies @ values / total
        bias = (total - 1) * (mean - self.fit.params)
        se = np.sqrt((total - 1) / total * self.copies @ (values - mean) ** 2)
        fit = self.fit
        tested = np.where(fit.likelihood.having("effect")[fit.kept], np.nan, se)
        tests = wald_table(fit.params, tested, fit.index, level, total - 1)
        table = pd.DataFrame({"estimate": fit.params, "bias": bias, "se": se})
        return table.join(tests[["p", "lower", "upper"]])


@checks_keywords
def jackknife(fit: Fitted, *, cluster: Any = None, progress: bool | None = None) -> Jackknife:
    """Refit without each row, or each cluster or group of random effects.

    A row with a frequency weight loses one count. Clusters are numbered from zero, in the order of
    their labels.
    """
    units = resampling.units(fit, "A jackknife", cluster, merge=False)
    count = len(units.copies)

    def without(left_out: range) -> Changes:
        return Changes(units.weights(units.copies - np.eye(len(left_out), count, left_out.start)))

    parts = resampling.reweighted(fit, units, range(count), Given(), without)
    parts = with_progress(parts, count, progress, lambda part: len(part[0]))
    keys = fit.design.kept(fit.design.frame.index)
    if units.clustered:
        keys = pd.RangeIndex(count, name="cluster")
    block = Block.of_refits(fit, joined(fits for _, fits in parts), keys)
    result = Jackknife([block], fit, units.copies)
    result.warn_of_failures()
    return result
