"""The results of many fits, as frames."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import scipy

from ordjax.design.layout import Layout
from ordjax.design.names import names
from ordjax.errors import warn
from ordjax.estimation.solution import STATUS_NAMES, Solution

_STATUS = pd.CategoricalDtype(STATUS_NAMES)


@dataclass(frozen=True, eq=False, repr=False)
class Fits:
    """Fits of one model, with a row per data set.

    A parameter is NaN where a data set has no finite estimate of it, or no use for it.
    """

    params: pd.DataFrame
    se: pd.DataFrame
    table: pd.DataFrame
    """Each data set's status, loglik, nobs, df and number of dropped parameters."""
    notes: list[str]

    @staticmethod
    def of(
        layout: Layout,
        solution: Solution,
        index: pd.Index,
        notes: Iterable[str] = (),
        shown: np.ndarray | None = None,
    ) -> "Fits":
        """With `shown`, only those parameters count."""
        columns = pd.Index(names(layout))
        if shown is not None and not shown.all():
            columns = columns[shown]
            solution = solution._replace(
                params=solution.params[:, shown],
                se=solution.se[:, shown],
                dropped=solution.dropped[:, shown],
            )
        table = {
            "status": pd.Categorical.from_codes(solution.status, dtype=_STATUS),
            "loglik": solution.loglik,
            "nobs": solution.nobs,
            "df": solution.df,
            "dropped": solution.dropped.sum(1),
        }
        params = pd.DataFrame(solution.params, index, columns, copy=False)
        se = pd.DataFrame(solution.se, index, columns, copy=False)
        return Fits(params, se, pd.DataFrame(table, index), list(notes))

    @classmethod
    def concat(cls, parts: Iterable[Self]) -> Self:
        """Join chunks, or runs over different ranges of replicates. Parameters align by name."""
        parts = list(parts)
        return replace(
            parts[0],
            params=pd.concat([part.params for part in parts]),
            se=pd.concat([part.se for part in parts]),
            table=pd.concat([part.table for part in parts]),
            notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        )

    def __len__(self) -> int:
        return len(self.table)

    @property
    def status(self) -> pd.Series:
        """One of `Fit.status`, or "one level" for a data set whose outcome does not vary."""
        return self.table["status"].astype(str)

    @property
    def loglik(self) -> pd.Series:
        return self.table["loglik"]

    @property
    def nobs(self) -> pd.Series:
        return self.table["nobs"]

    @cached_property
    def counts(self) -> pd.Series:
        """The number of data sets with each status that occurs."""
        counts = self.table["status"].value_counts(sort=False)
        return counts[counts > 0].rename(index=str)

    def tidy(self) -> pd.DataFrame:
        """The long form: a row per data set and parameter, with a Wald test and the status."""
        estimate = self.params.rename_axis(columns="parameter").stack()
        se = self.se.rename_axis(columns="parameter").stack()
        long = pd.DataFrame({"estimate": estimate, "se": se})
        long["z"] = long["estimate"] / long["se"]
        long["p"] = scipy.special.erfc(abs(long["z"]) / np.sqrt(2))
        long["status"] = np.repeat(self.status.to_numpy(), self.params.shape[1])
        return long

    def wide(self) -> pd.DataFrame:
        """The wide form: a row per data set, with its status, estimates and standard errors."""
        se = self.se.add_prefix("se(").add_suffix(")")
        return pd.concat([self.table, self.params, se], axis=1)

    def describe_statuses(self) -> str:
        text = ", ".join(f"{count:,} {status}" for status, count in self.counts.items())
        reduced = np.count_nonzero(self.table["dropped"][self.table["status"] != "one level"])
        if not reduced:
            return text
        cause = "an absent level or a constant or aliased column"
        return f"{text}; {reduced:,} lack some parameter, through {cause}"

    def warn_of_failures(self) -> None:
        if list(self.counts.index) != ["converged"]:
            warn(f"Not every fit is an ordinary maximum: {self.describe_statuses()}. See .status.")

    def __repr__(self) -> str:
        title = f"{len(self):,} fits: {self.describe_statuses()}"
        return "\n".join([title, *self.notes, repr(self.params)])
