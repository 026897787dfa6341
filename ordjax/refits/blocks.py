"""Fits that share a layout, and the lining up of different layouts' parameters by name."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ordjax.design.layout import Layout
from ordjax.design.names import names
from ordjax.design.references import Reference, depending_on, references
from ordjax.fitting.between import Between
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import STATUS_NAMES, Solution

STATUSES = (*STATUS_NAMES, "refused")
REFUSED = STATUSES.index("refused")


class OwnLevels(NamedTuple):
    """Each data set's levels of one outcome, as codes (data sets, count) into labels."""

    labels: pd.Index
    codes: np.ndarray


class Block(NamedTuple):
    keys: pd.Index
    table: dict[str, np.ndarray]
    """The columns of `Fits.table`, with the status as its number."""
    layout: Layout | None
    """None if nothing could be fitted."""
    params: np.ndarray
    se: np.ndarray
    shown: np.ndarray
    """Which of the layout's parameters get a column."""
    levels: Sequence[OwnLevels] | None = None
    """If the layout's levels stand for others in each data set."""
    source: Any = None
    """For replicates, what can draw them again. For a refusal, the error."""
    df_residual: np.ndarray | None = None
    """Of each data set's t reference. None stands for the normal one."""
    between: Between | None = None
    """With random effects: the same for all the block's data sets."""
    limits: np.ndarray | None = None
    """For replicates of which some are separated: `params`, with their infinities written in."""

    @classmethod
    def of(
        cls, layout: Layout, fits: Solution, keys: pd.Index, shown: np.ndarray | None = None
    ) -> Block:
        """A parameter that also carries a lost column's effect has another meaning, and is NaN."""
        shown = np.ones(layout.likelihood.size, bool) if shown is None else shown
        table = {name: getattr(fits, name) for name in ("status", "loglik", "nobs", "df")}
        table["dropped"] = (fits.dropped & shown).sum(1)
        return cls(keys, table, layout, fits.params, fits.se, shown).without(fits.confounded)

    @classmethod
    def of_refits(cls, fit: Fitted, refits: Solution, keys: pd.Index) -> Block:
        """Their errors take the rows as independent, so they are left out if the fit's do not."""
        block = cls.of(fit.layout, refits, keys, fit.kept)
        if not fit.sampling.robust:
            return block
        return block._replace(se=block.se * np.nan, df_residual=np.full(len(keys), fit.df_residual))

    @classmethod
    def of_fit(cls, fit: Fitted, key: pd.Index) -> Block:
        row = {"status": fit.maximum.status, "loglik": fit.loglik, "nobs": fit.nobs, "df": fit.df}
        table = {name: np.array([value]) for name, value in row.items()}
        table["dropped"] = (~fit.kept).sum(keepdims=True)
        shown = np.ones_like(fit.kept)
        block = cls(key, table, fit.layout, fit.values[None], fit.errors[None], shown)
        return block._replace(df_residual=np.array([fit.df_residual]), between=fit.between)

    @classmethod
    def unfitted(cls, keys: pd.Index, status: int, nobs: Any = 0.0) -> Block:
        row = {"status": status, "loglik": np.nan, "nobs": nobs, "df": 0.0, "dropped": 0}
        table = {name: np.full(len(keys), value) for name, value in row.items()}
        none = np.empty((len(keys), 0))
        return cls(keys, table, None, none, none, np.empty(0, bool))

    def take(self, rows: np.ndarray) -> Block:
        return self._replace(
            keys=self.keys[rows],
            table={name: column[rows] for name, column in self.table.items()},
            params=self.params[rows],
            se=self.se[rows],
            levels=self.levels and [own._replace(codes=own.codes[rows]) for own in self.levels],
            df_residual=None if self.df_residual is None else self.df_residual[rows],
        )

    def without(self, where: np.ndarray) -> Block:
        """With NaN for some parameters."""
        if not where.any():
            return self
        params, se = (np.where(where, np.nan, each) for each in (self.params, self.se))
        return self._replace(params=params, se=se)

    @property
    def intercepts(self) -> np.ndarray:
        """Which parameters are the margins' intercepts."""
        assert self.layout is not None
        return self.layout.likelihood.having("intercept") & self.layout.likelihood.marginal

    def names_of(self, row: int) -> list[str]:
        assert self.layout is not None
        levels = self.levels and [labels[codes[row]] for labels, codes in self.levels]
        return names(self.layout, levels)

    def by_names(self, shown: np.ndarray) -> Iterator[tuple[np.ndarray, tuple[str, ...]]]:
        """The sets of rows in which some parameters have the same names, with those names."""
        assert self.layout is not None
        likelihood, patterns = self.layout.likelihood, np.zeros(len(self.keys), int)
        uniform = (
            likelihood.having("slope") | likelihood.having("trend") | likelihood.having("scale")
        )
        if self.levels is not None and not uniform[shown].all():
            codes = np.hstack([each.codes for each in self.levels])
            patterns = np.unique(codes, axis=0, return_inverse=True)[1]
        for rows in pd.RangeIndex(len(patterns)).groupby(patterns).values():
            yield rows.to_numpy(), tuple(compress(self.names_of(rows[0]), shown))


def shares_levels(blocks: Sequence[Block]) -> bool:
    """Have the data sets enough levels in common for a column of `params` per intercept?"""
    for outcome in range(max((len(b.layout.outcomes) for b in blocks if b.layout), default=0)):
        labels, most = [], 0
        for block in {(id(b.layout), id(b.levels)): b for b in blocks if b.layout}.values():
            assert block.layout is not None
            levels = block.layout.outcomes[outcome].levels
            most = max(most, len(levels))
            if block.levels is not None:
                levels = block.levels[outcome].labels[
                    pd.unique(block.levels[outcome].codes.ravel())
                ]
            labels.append(levels)
        if len(labels[0].append(labels[1:]).unique()) > max(100, 2 * most):
            return False
    return True


def common_references(blocks: Sequence[Block]) -> dict[str, Reference]:
    """For each factor, the first reference that no data set compares with an earlier level."""
    candidates: dict[str, dict[Reference, None]] = {}
    for layout in {id(b.layout.codings): b.layout for b in blocks if b.layout}.values():
        for factor, reference in references(layout).items():
            candidates.setdefault(factor, {})[reference] = None
    chosen = {}
    for factor, each in candidates.items():
        compared = {level for r in each for level in r.levels if level not in r.baseline}
        chosen[factor] = max(each, key=lambda r: (len(r.baseline), r.baseline[0] not in compared))
    return chosen


def line_up(
    blocks: Sequence[Block], wanted: Mapping[str, Reference]
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The names, estimates and errors of all blocks. One with other references than those `wanted`
    has NaN for the parameters that depend on them.
    """
    with_intercepts, pieces, first = shares_levels(blocks), [], 0
    known: dict[int, list[tuple[Any, tuple[str, ...]]]] = {}
    for block in blocks:
        start, first = first, first + len(block.keys)
        if (layout := block.layout) is None:
            continue
        shown = block.shown & (with_intercepts | ~block.intercepts)
        values = np.array([block.params[:, shown], block.se[:, shown]])
        if others := {f for f, r in references(layout).items() if r.baseline != wanted[f].baseline}:
            values[..., depending_on(layout, others)[shown]] = np.nan
        if block.levels is not None:
            pieces += [
                (start + rows, labels, values[:, rows]) for rows, labels in block.by_names(shown)
            ]
        else:
            if id(layout) not in known:
                known[id(layout)] = list(block.by_names(shown))
            pieces.append((np.arange(start, first), known[id(layout)][0][1], values))
    columns = _merged_names([labels for _, labels, _ in pieces])
    position = {name: i for i, name in enumerate(columns)}
    table = np.full((2, first, len(columns)), np.nan)
    for rows, labels, values in pieces:
        if len(labels) == len(columns) and list(labels) == columns:
            table[:, rows] = values
        else:
            table[:, rows[:, None], [position[name] for name in labels]] = values
    return columns, table[0], table[1]


def _merged_names(lists: list[tuple[str, ...]]) -> list[str]:
    """All names, the longest list's first. A new one comes where it does in its own list."""
    merged: list[str] = []
    for labels in sorted(dict.fromkeys(lists), key=len, reverse=True):
        after: dict[str | None, list[str]] = {None: []}
        present, last = set(merged), None
        for name in labels:
            if name in present:
                last = name
            else:
                after.setdefault(last, []).append(name)
        merged = [*after[None], *chain.from_iterable([n, *after.get(n, ())] for n in merged)]
    return merged
