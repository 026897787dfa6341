"""The results of many fits, as frames."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from ordjax.design.layout import Layout
from ordjax.design.names import parameters
from ordjax.design.references import Reference
from ordjax.errors import ModelError, choose, warn
from ordjax.fitting.between import combined
from ordjax.fitting.jobs import NOT_CONVERGED
from ordjax.inference.tables import two_sided
from ordjax.refits.blocks import STATUSES, Block, common_references, line_up

_STATUS = pd.CategoricalDtype(STATUSES)


@dataclass(frozen=True, eq=False, repr=False)
class Fits:
    """Fits of one model, with a row per data set.

    A column of `params` is the same contrast in every row. It is NaN where a data set has no
    finite estimate of that contrast. Where the data sets have few levels of the outcome in common,
    as continuous outcomes have, the intercepts get no columns: see `intercepts`.
    """

    blocks: Sequence[Block]
    _: KW_ONLY
    notes: list[str] = field(default_factory=list)
    warned: int = 0
    """How many data sets have a warning among the notes, though they converged."""
    order: np.ndarray | None = None
    """The blocks' rows, if they are wanted in another order."""
    settled: Mapping[str, Reference] = field(default_factory=dict)
    """The factors' references in earlier chunks."""

    @classmethod
    def concat(cls, parts: Iterable[Self]) -> Self:
        """Join chunks, or runs over different ranges of replicates. Parameters align by name."""
        if not (parts := list(parts)):
            raise ModelError("There are no fits to join.")
        blocks = [block for part in parts for block in part.blocks]
        notes = list(dict.fromkeys(note for part in parts for note in part.notes))
        positions = np.cumsum([0, *map(len, parts)])
        order = None
        if any(part.order is not None for part in parts):
            order = np.concatenate(
                [first + part._rows for first, part in zip(positions, parts, strict=False)]
            )
        warned = sum(part.warned for part in parts)
        return replace(parts[0], blocks=blocks, notes=notes, warned=warned, order=order, settled={})

    def in_order_of(self, keys: pd.Index) -> Self:
        """With the rows in the order of these keys. Equal keys keep their order."""
        if self._keys.equals(keys):
            return self
        codes = keys.append(self._keys).factorize()[0]
        order = np.empty(len(keys), int)
        order[np.argsort(codes[: len(keys)], kind="stable")] = np.argsort(
            codes[len(keys) :], kind="stable"
        )
        return replace(self, order=order)

    def __len__(self) -> int:
        return sum(len(block.keys) for block in self.blocks)

    @property
    def params(self) -> pd.DataFrame:
        return self._estimates[0]

    @property
    def se(self) -> pd.DataFrame:
        return self._estimates[1]

    @cached_property
    def table(self) -> pd.DataFrame:
        """Each data set's status, loglik, nobs, df and number of dropped parameters."""
        columns = {
            name: np.concatenate([block.table[name] for block in self.blocks])[self._rows]
            for name in self.blocks[0].table
        }
        status = pd.Categorical.from_codes(columns["status"], dtype=_STATUS)
        return pd.DataFrame(columns | {"status": status}, self._index)

    def intercepts(self, key: Any) -> pd.DataFrame:
        """One data set's intercepts and their standard errors, named after its own levels."""
        if key not in self._keys:
            choose("data set", key, self._keys)
        block = next(block for block in self.blocks if key in block.keys)
        if block.layout is None:
            raise ModelError(f"Data set {key!r} was not fitted: see its status.")
        row = np.ravel(np.arange(len(block.keys))[block.keys.get_loc(key)])[0]
        columns = {"estimate": block.params[row], "se": block.se[row]}
        return pd.DataFrame(columns, block.names_of(row))[block.intercepts]

    @property
    def references(self) -> dict[str, Reference]:
        return common_references(self.blocks) | dict(self.settled)

    @cached_property
    def _keys(self) -> pd.Index:
        return self.blocks[0].keys.append([block.keys for block in self.blocks[1:]])

    @property
    def _rows(self) -> np.ndarray:
        return np.arange(len(self)) if self.order is None else self.order

    @cached_property
    def _index(self) -> pd.Index:
        return self._keys if self.order is None else self._keys[self.order]

    @cached_property
    def _estimates(self) -> list[pd.DataFrame]:
        names, *tables = line_up(self.blocks, self.references)
        ordered = tables if self.order is None else [table[self.order] for table in tables]
        return [pd.DataFrame(table, self._index, pd.Index(names), copy=False) for table in ordered]

    @property
    def status(self) -> pd.Series:
        """One of `Fit.status`; or "one level" or "refused", where `oj.fit` would raise an error."""
        return self.table["status"].astype(str)

    @property
    def loglik(self) -> pd.Series:
        return self.table["loglik"]

    @property
    def nobs(self) -> pd.Series:
        return self.table["nobs"]

    @property
    def df_residual(self) -> pd.Series:
        """The degrees of freedom of each data set's t reference, as in `Fit.df_residual`."""
        each = [
            np.full(len(block.keys), np.inf) if block.df_residual is None else block.df_residual
            for block in self.blocks
        ]
        return pd.Series(np.concatenate(each)[self._rows], self._index, name="df_residual")

    @property
    def parameter_df(self) -> np.ndarray:
        """Of each estimate's t reference, as an array that broadcasts to `params`."""
        return combined(self.df_residual.to_numpy()[:, None], self.between_df)

    @cached_property
    def between_df(self) -> np.ndarray:
        """What `parameter_df` owes to the groups of random effects."""
        if not self.of_effects.any():
            return np.full((1, 1), np.inf)
        blocks = [
            b._replace(params=np.full_like(b.se, b.between.parameter_df() if b.between else np.inf))
            for b in self.blocks
        ]
        return replace(self, blocks=blocks).params.fillna(np.inf).to_numpy()

    @cached_property
    def counts(self) -> pd.Series:
        """The number of data sets with each status that occurs."""
        counts = self.table["status"].value_counts(sort=False)
        return counts[counts > 0].rename(index=str)

    @property
    def has_maximum(self) -> np.ndarray:
        """Which searches reached one, though it may be on the boundary or at infinity."""
        return self.table["status"].cat.codes.to_numpy() < NOT_CONVERGED

    @property
    def layouts(self) -> list[Layout]:
        return list({id(b.layout): b.layout for b in self.blocks if b.layout}.values())

    @cached_property
    def of_effects(self) -> np.ndarray:
        """Which columns of `params` are deviations or correlations of random effects."""
        every = (p for layout in self.layouts if layout.factors for p in parameters(layout))
        return self.params.columns.isin({p.name for p in every if p.role == "effect"})

    def tidy(self) -> pd.DataFrame:
        """The long form: a row per data set and parameter, with a Wald test and the status."""
        estimate = self.params.rename_axis(columns="parameter").stack()
        se = self.se.rename_axis(columns="parameter").stack()
        long = pd.DataFrame({"estimate": estimate, "se": se})
        # A variance's null lies on the boundary, where a Wald test does not hold.
        tested = ~np.tile(self.of_effects, len(self))
        long["z"] = (long["estimate"] / long["se"]).where(tested)
        long["p"] = two_sided(
            long["z"], np.broadcast_to(self.parameter_df, self.params.shape).ravel()
        )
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
            statuses = self.describe_statuses()
            warn(f"Not every fit is an ordinary maximum: {statuses}. See .status and .notes.")
        if self.warned:
            warn(f"oj.fit would warn of {self.warned:,} converged data sets. See .notes.")

    def __repr__(self) -> str:
        title = f"{len(self):,} fits: {self.describe_statuses()}"
        return "\n".join([title, *self.notes, repr(self.params)])
