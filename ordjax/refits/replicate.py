"""One replicate of a bootstrap, as a fit of its own."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import STATUS_NAMES
from ordjax.fitting.single import fit_design
from ordjax.refits.blocks import Block
from ordjax.results import Fit


class LazyFit(Fit):
    """A fit that is only made when something is asked that a subclass does not hold."""

    @cached_property
    def _whole(self) -> Fit:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dataclass_fields__:
            raise AttributeError(f"'Fit' object has no attribute {name!r}")
        return getattr(self._whole, name)

    @property
    def compact(self) -> Any:
        return self._whole.compact


class Replicate(LazyFit):
    """What the bootstrap's table holds is read from there. Anything more refits the replicate.

    Its `params` have the names of the original fit's, with NaN for what it cannot estimate.
    """

    def __init__(self, block: Block, row: int) -> None:
        original: Fitted = block.source.fit
        # A fit scales its own sampling weights, which the table's refits do not.
        known = ("df",) if original.sampling.weighted else ("df", "loglik", "nobs")
        table = {name: float(block.table[name][row]) for name in known}
        status = STATUS_NAMES[block.table["status"][row]]
        self.__dict__.update(table, status=status, _block=block, _row=row, _original=original)

    @property
    def params(self) -> pd.Series:
        return pd.Series(
            self._block.params[self._row, self._block.shown], self._original.index, name="estimate"
        )

    @property
    def se(self) -> pd.Series:
        if self._original.sampling.robust:
            return self._whole.se.reindex(self._original.index)
        return pd.Series(
            self._block.se[self._row, self._block.shown], self._original.index, name="se"
        )

    @property
    def cov(self) -> pd.DataFrame:
        return self._whole.cov.reindex(index=self._original.index, columns=self._original.index)

    @cached_property
    def _whole(self) -> Fit:
        design, sampling = self._block.source.rows_of(self._block.keys[self._row])
        fit = fit_design(Fit, design, self._original.settings, sampling)
        # A parameter that stands in for a lost column is not the one that its name says.
        lost = np.zeros_like(fit.kept)
        lost[fit.kept] = self.params.reindex(fit.index).isna()
        values, errors = (np.where(lost, np.nan, each) for each in (fit.values, fit.errors))
        return replace(fit, values=values, errors=errors)
