"""A truth to simulate from: a model, its parameters, and a design."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.frames import Frame
from ordjax.design.grouping import patterns
from ordjax.design.layout import Layout
from ordjax.design.names import cell_names, names
from ordjax.design.weights import Weights
from ordjax.errors import DataError, ModelError, as_seed, checks_keywords, choose, warn
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.response import Response
from ordjax.inference.points import points
from ordjax.models import GlobalOdds, Model, as_model
from ordjax.refits import draws
from ordjax.refits.whole_groups import read_codes, with_codes
from ordjax.results import Fit
from ordjax.simulation.grouped_designs import GroupedDesign, outer_groups
from ordjax.simulation.randomisation import Randomisation, balanced
from ordjax.simulation.stated import stated_design, stated_truth
from ordjax.simulation.two_groups import per_group, two_groups

Generator = Callable[[np.random.Generator, int], Any]


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Scenario:
    """A model with known parameters, and the covariates of each sample.

    Args:
        model: With `levels` stated for each outcome, unless the frame holds the outcomes. The
            rows and levels are then those that `oj.fit` would use.
        params: Every parameter's value, by the name that a fit would give it.
        covariates: A frame that every sample shares, or a function `(rng, n)` that draws a frame
            or a mapping of columns anew for each.
        weights: For a frame, how many subjects each row stands for.
        fractional_weights: The same, if they are not whole numbers.
        sampling_weights: The rows' shares of the subjects, who are by default as many as the rows.
        n: The number of subjects. A frame's rows are then repeated in proportion. With random
            effects it counts the rows, and a frame's whole groups are repeated to come near it.
    """

    truth: Fit
    """The model at the true parameters, whose predictions and effects are the true ones."""
    covariates: pd.DataFrame
    """The distinct rows of a fixed design, or a large draw of a random one."""
    shares: np.ndarray
    n: int
    generator: Generator | None
    grouped: GroupedDesign | None
    """A fixed design with random effects, from which those of other sizes are made."""

    @checks_keywords
    def __init__(
        self,
        model: Model | str,
        params: Mapping[str, float] | pd.Series,
        covariates: Any,
        *,
        weights: Any = None,
        fractional_weights: Any = None,
        sampling_weights: Any = None,
        n: int | None = None,
    ) -> None:
        model, given = as_model(model), Weights.of(weights, fractional_weights, sampling_weights)
        generator = covariates if callable(covariates) else None
        if generator and (n is None or given.given is not None):
            raise ModelError("Covariates that are drawn anew need n=, and take no weights.")
        frame = Frame(
            generator(np.random.default_rng(0), 10_000) if generator else covariates, keep=True
        )
        design = stated_design(model, frame, given, drawn=generator is not None)
        truth = stated_truth(design, dict(params))
        n = design.size if n is None and given.sampling else n
        # Analysis models may use columns that the truth does not.
        outcomes = [outcome.name for outcome in design.layout.outcomes]
        self._set(truth, [name for name in frame.names if name not in outcomes], n, generator)

    def _set(
        self, truth: Fit, variables: Iterable[str], n: int | None, generator: Generator | None
    ) -> None:
        design = truth.design
        columns = {name: design.column(name) for name in variables}
        table = pd.DataFrame(columns, pd.RangeIndex(design.size))
        covariates, totals = _distinct(table, design.frequencies())
        total = totals.sum()
        if n is None and abs(total - round(total)) > 1e-6:
            raise ModelError(
                "The weights are not whole numbers. Give the number of subjects as n=."
            )
        self.__dict__.update(
            truth=truth,
            covariates=covariates,
            shares=totals / total,
            n=_size(round(total) if n is None else n),
            generator=generator,
            grouped=None,
        )
        self.response(self.covariates)
        if design.groups and generator is None:
            if (totals % 1).any():
                raise ModelError("With random effects, weights must be whole numbers of rows.")
            rows = take_rows(covariates, draws.written_out(totals.astype(int)))
            self._set_groups(GroupedDesign(design.layout, rows), self.n)

    def _set_groups(self, grouped: GroupedDesign, n: int) -> None:
        rows = grouped.rows_for(n)
        if generator := grouped.assignment(rows):
            rows = pd.DataFrame(generator(np.random.default_rng(0), len(rows)))
        covariates, totals = _distinct(rows, np.ones(len(rows)))
        self.__dict__.update(
            covariates=covariates,
            shares=totals / len(rows),
            n=len(rows),
            generator=generator,
            grouped=grouped,
        )

    @classmethod
    @checks_keywords
    def from_fit(
        cls,
        fit: Fitted,
        n: int | None = None,
        *,
        params: Mapping[str, float] | pd.Series | None = None,
        randomize: str | None = None,
        allocation: Mapping[Any, float] | None = None,
    ) -> Scenario:
        """A fit's estimates as the truth, and its covariates and group sizes as the design.

        Only random effects make its rows dependent: `cluster=` and a survey do not carry over.

        Args:
            fit: Such as a pilot's.
            n: The number of subjects; by default the fit's.
            params: Values that replace some of the estimates, such as the effect to plan for.
            randomize: The covariate that holds the arm. Each sample then draws its subjects from
                the fit's and assigns them at random, so that no chance imbalance carries over.
                With random effects the fit's groups stay, and are assigned whole if they were.
            allocation: The arms' relative sizes by their values, by default equal.
        """
        if allocation is not None and randomize is None:
            raise ModelError("allocation= needs randomize=, the column that holds the arm.")
        if fit.status not in ("converged", "boundary"):
            raise ModelError(
                f"A fit whose status is {fit.status!r} has no estimates to stand as the truth."
            )
        if fit.design.missing.any():
            warn(
                "Some of the fit's rows lack an outcome, but a scenario's samples have both in all "
                "rows, and so more power. To keep such gaps, give oj.study a function of frames."
            )
        scenario = object.__new__(cls)
        truth = Fit(*(getattr(fit, field.name) for field in fields(Fitted)))
        if params is not None:
            values = dict(zip(names(fit.layout), fit.finite_values, strict=True))
            values |= {names(fit.layout)[fit.position(k)]: v for k, v in dict(params).items()}
            truth = replace(stated_truth(fit.design, values), kept=fit.kept)
        scenario._set(replace(truth, notes=[]), fit.design.variables, n, None)
        if randomize is not None:
            choose("covariate", randomize, fit.design.covariates)
            grouped = scenario.grouped
            subjects = scenario.covariates if grouped is None else grouped.rows
            shares = scenario.shares if grouped is None else np.ones(len(subjects))
            draw = Randomisation.of(subjects, shares, randomize, allocation)
            covariates, shares = _distinct(*draw.table())
            scenario.__dict__.update(covariates=covariates, shares=shares, generator=draw)
            scenario.response(covariates)
            if grouped is not None:
                scenario._set_groups(grouped._replace(randomisation=draw), n or len(subjects))
        return scenario

    @classmethod
    @checks_keywords
    def groups(
        cls,
        control: Sequence[Any],
        odds_ratio: Any = 1.0,
        *,
        trend: Any = None,
        global_odds_ratio: Any = 1.0,
        n: int | Sequence[int] = 100,
    ) -> Scenario:
        """Two groups, x = 0 and 1, with an outcome y, or outcomes y and z, of levels 0, 1, ...

        Args:
            control: The control group's level probabilities from the lowest up; a pair for two
                outcomes.
            odds_ratio: The treated group's odds of a higher outcome over the control's. For one
                outcome it may be a list with a value per cut; for two, a value per outcome.
            trend: The factor by which the odds ratio grows from each cut to the next; or a pair.
            global_odds_ratio: For two outcomes: one value, or the control's and the treated
                group's.
            n: The size of each group, or the two sizes.
        """
        model, params = two_groups(control, odds_ratio, trend, global_odds_ratio)
        sizes = [_size(size) for size in per_group("n", n)]
        return cls(model, params, pd.DataFrame({"x": [0, 1]}), weights=sizes)

    @property
    def model(self) -> Model:
        """The model, with the levels that it has."""
        return with_levels(self.truth.layout)

    @property
    def params(self) -> pd.Series:
        return self.truth.params.rename("true")

    @cached_property
    def counts(self) -> np.ndarray:
        """The subjects at each row of `covariates`, rounded so that they sum to n."""
        return balanced(self.covariates, self.shares, self.n)

    @cached_property
    def group_count(self) -> int | None:
        """The independent groups of random effects in a sample. Crossed factors have none."""
        sizes = self.group_sizes()
        return None if sizes is None else len(sizes)

    def group_sizes(self) -> np.ndarray | None:
        """Of those groups, in one sample."""
        if not self.truth.layout.factors:
            return None
        codes = outer_groups(self.truth.layout, self.draw_covariates(np.random.default_rng(0)))
        return None if codes is None else np.bincount(codes)

    def resized(self, n: int) -> Scenario:
        """The same scenario with n subjects in all, or with as many groups as have about n rows."""
        scenario = object.__new__(type(self))
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        scenario.__dict__.update(parts, n=_size(n))
        if self.grouped is not None and scenario.n != self.n:
            scenario._set_groups(self.grouped, scenario.n)
        return scenario

    def probabilities(self, data: Any = None) -> pd.DataFrame:
        """The true probabilities for the rows of `data`, by default the design's distinct rows."""
        table = self.truth.predict(self.covariates if data is None else data)
        if data is None and len(self.covariates.columns):
            return table.set_index([self.covariates[name] for name in self.covariates])
        return table

    def sample(self, seed: int | None = None) -> pd.DataFrame:
        """One data set, with a row per subject."""
        rng = np.random.default_rng(as_seed(seed))
        covariates = self.draw_covariates(rng)
        sampler = self.response(covariates).sampler()
        return self.with_outcomes(covariates, sampler.at(rng.random((1, sampler.size)))[0])

    def draw_covariates(self, *generators: np.random.Generator) -> pd.DataFrame:
        """A fixed design's rows, or a draw from each random generator, end to end."""
        if self.generator is None:
            return take_rows(self.covariates, draws.written_out(self.counts))
        each = [self.generator(rng, self.n) for rng in generators]
        frames = [draw if isinstance(draw, Mapping) else Frame(draw).columns() for draw in each]
        if sizes := {len(column) for frame in frames for column in frame.values()} - {self.n}:
            raise DataError(
                f"The covariates' function was asked for {self.n:,} rows, and gave {sizes.pop():,}."
            )
        pieces = {name: [frame[name] for frame in frames] for name in frames[0]}
        # Plain arrays are joined many times faster than frames.
        plain = all(isinstance(column, np.ndarray) for column in frames[0].values())
        join: Any = np.concatenate if plain else _join_series
        return pd.DataFrame({name: join(columns) for name, columns in pieces.items()}, copy=False)

    def with_outcomes(self, covariates: pd.DataFrame, codes: np.ndarray) -> pd.DataFrame:
        """Outcomes whose levels are rising numbers are numbers, and others ordered categories."""
        columns = {}
        for outcome, drawn in zip(self.truth.layout.outcomes, codes, strict=True):
            levels = outcome.declared
            positions = np.flatnonzero(outcome.used)[drawn]
            if levels.dtype.kind in "iuf" and levels.is_monotonic_increasing:
                columns[outcome.name] = levels.to_numpy()[positions]
            else:
                columns[outcome.name] = pd.Categorical.from_codes(positions, levels, ordered=True)
        return covariates.assign(**columns)

    def response(self, covariates: pd.DataFrame) -> Response:
        """The truth at some covariates. Where a probability is negative, an error says so."""
        truth = self.truth
        at = points(truth, covariates)
        if len(at.complete) < len(covariates):
            raise DataError("A scenario's covariates must not have missing values.")
        if len(invalid := np.flatnonzero(at.response.invalid())):
            (probabilities,) = points(
                truth, covariates.iloc[invalid[:1]]
            ).response.raw_probabilities()
            row = covariates.iloc[invalid[0]]
            where = ", ".join(f"{name} = {value}" for name, value in row.items()) or "every row"
            cell = cell_names(truth.layout).tolist()[probabilities.argmin()]
            raise ModelError(
                f"The scenario is impossible: at {where}, level {cell!r} has the probability "
                f"{probabilities.min():.3g} (rows with a negative one: {len(invalid):,}). "
                "Weaken the trend or nominal terms."
            )
        if not truth.layout.factors:
            return at.response
        x = with_codes(truth.layout, at.x, read_codes(truth.layout, Frame(covariates)))
        return Response(truth, x, len(covariates))

    def __repr__(self) -> str:
        fixed = f"fixed, with {len(self.covariates):,} distinct rows"
        design = "drawn anew" if self.generator else fixed
        params = self.params.to_string(max_rows=40)
        size = f"{self.n:,} {'rows' if self.truth.layout.factors else 'subjects'}"
        size += f" in {self.group_count:,} groups" if self.group_count else ""
        design = "fixed, with arms drawn anew" if self.generator and self.grouped else design
        return f"{size}, covariates {design}\n{self.truth.model!r}\n{params}"


def with_levels(layout: Layout) -> Model:
    """Its model, stating the levels, so that a sample that lacks one keeps each cut's score."""
    margins = [
        replace(margin, levels=outcome.declared.tolist())
        for margin, outcome in zip(layout.model.margins, layout.outcomes, strict=True)
    ]
    if isinstance(layout.model, GlobalOdds):
        return GlobalOdds(margins[0], margins[1], layout.model.association)
    return margins[0]


def take_rows(frame: pd.DataFrame, positions: np.ndarray) -> pd.DataFrame:
    return frame.iloc[positions].reset_index(drop=True)


def _distinct(table: pd.DataFrame, weights: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """The distinct rows, with their total weights."""
    column_codes = (table[name].factorize(use_na_sentinel=False)[0] for name in table)
    codes, first = patterns(column_codes, len(table))
    return take_rows(table, first), np.bincount(codes, weights)


def _join_series(pieces: Any) -> Any:
    return pd.concat(map(pd.Series, pieces), ignore_index=True)


def _size(n: Any) -> int:
    if not (isinstance(n, int | float | np.number) and n >= 1 and n == int(n)):
        raise ModelError(f"n must be a whole number of subjects, not {n!r}.")
    return int(n)
