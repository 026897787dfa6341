"""A truth to simulate from: a model, its parameters, and a design."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ordjax.design.design import Design, build
from ordjax.design.frames import Frame
from ordjax.design.groups import patterns
from ordjax.design.names import cell_names, names
from ordjax.design.sample import read_weights
from ordjax.engine.task import CONVERGED, Solution
from ordjax.errors import DataError, ModelError, checks_keywords, choose, listed
from ordjax.fitting.fitted import Fitted, given
from ordjax.fitting.settings import Settings
from ordjax.inference.prediction import invalid_rows, points, raw_probabilities
from ordjax.models import GlobalOdds, Model, as_model
from ordjax.refits import draws
from ordjax.results import Fit
from ordjax.simulation.two_groups import two_groups

Generator = Callable[[np.random.Generator, int], Any]


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Scenario:
    """A model with known parameters, and the covariates of each sample.

    Args:
        model: With `levels` stated for each outcome.
        params: Every parameter's value, by the name that a fit would give it.
        covariates: A frame that every sample shares, or a function `(rng, n)` that draws a frame
            or a mapping of columns anew for each.
        weights: For a frame, how many subjects each row stands for.
        n: The number of subjects. A frame's rows are then repeated in proportion.
    """

    truth: Fit
    """The model at the true parameters, whose predictions and effects are the true ones."""
    covariates: pd.DataFrame
    """The distinct rows of a fixed design, or a large draw of a random one."""
    shares: np.ndarray
    n: int
    generator: Generator | None

    @checks_keywords
    def __init__(
        self,
        model: Model | str,
        params: Mapping[str, float] | pd.Series,
        covariates: Any,
        *,
        weights: Any = None,
        n: int | None = None,
    ) -> None:
        model, generator = as_model(model), covariates if callable(covariates) else None
        if any(margin.levels is None for margin in model.margins):
            raise ModelError(
                'A scenario needs its outcome\'s levels, as in oj.Cumulative("y ~ x", levels=[0, '
                "1, 2])."
            )
        if generator and (n is None or weights is not None):
            raise ModelError("Covariates that are drawn anew need n=, and take no weights.")
        frame = Frame(generator(np.random.default_rng(0), 10_000) if generator else covariates)
        design = build(
            model,
            frame,
            read_weights(frame, weights),
            levels=[pd.Index(m.levels) for m in model.margins],
        )
        if len(design.layout.read(frame, lenient=True)[1]) < len(frame) and weights is None:
            raise DataError(f"A scenario's covariates must be complete. {' '.join(design.notes)}")
        self._set(_truth(design, dict(params)), n, generator)

    def _set(
        self, truth: Fit, n: int | None, generator: Generator | None, fitted: bool = False
    ) -> None:
        design = truth.design
        # Analysis models may use columns that the truth does not, unless it came from a fit.
        outcomes = [outcome.name for outcome in truth.layout.outcomes]
        variables = (
            design.covariates
            if fitted
            else [name for name in design.frame.names if name not in outcomes]
        )
        table = pd.DataFrame(
            {name: design.kept(design.frame.series(name).array) for name in variables},
            pd.RangeIndex(design.size),
        )
        codes, first = patterns(
            (table[name].factorize(use_na_sentinel=False)[0] for name in table), design.size
        )
        totals = np.bincount(codes, design.frequencies())
        if n is None and (totals.sum() % 1 > 1e-6 and -totals.sum() % 1 > 1e-6):
            raise ModelError(
                "The weights are not whole numbers. Give the number of subjects as n=."
            )
        values = (
            truth,
            table.iloc[first].reset_index(drop=True),
            totals / totals.sum(),
            _size(round(totals.sum()) if n is None else n),
            generator,
        )
        for name, value in zip(self.__dataclass_fields__, values, strict=True):
            object.__setattr__(self, name, value)
        self.check(self.covariates)

    @classmethod
    def from_fit(cls, fit: Fitted, n: int | None = None) -> "Scenario":
        """A fit's estimates as the truth, and its covariates and group sizes as the design."""
        if fit.status not in ("converged", "boundary"):
            raise ModelError(
                f"A fit whose status is {fit.status!r} has no estimates to stand as the truth."
            )
        scenario = object.__new__(cls)
        scenario._set(
            Fit(fit.design, fit.settings, fit.solution, [], fit.covariance), n, None, fitted=True
        )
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
    ) -> "Scenario":
        """Two groups, x = 0 and x = 1, with an outcome y, or two outcomes y and z, of levels 0, 1,
        ...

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
        sizes = [_size(size) for size in np.broadcast_to(n, 2)]
        return cls(model, params, pd.DataFrame({"x": [0, 1]}), weights=sizes)

    @property
    def model(self) -> Model:
        """The model, with the levels that it has."""
        model, outcomes = self.truth.model, self.truth.layout.outcomes
        margins = [
            replace(m, levels=o.declared.tolist())
            for m, o in zip(model.margins, outcomes, strict=True)
        ]
        return (
            GlobalOdds(margins[0], margins[1], model.association)
            if isinstance(model, GlobalOdds)
            else margins[0]
        )

    @property
    def params(self) -> pd.Series:
        return self.truth.params.rename("true")

    @cached_property
    def counts(self) -> np.ndarray:
        """The subjects at each row of `covariates`, rounded so that they sum to n."""
        return np.diff(np.floor(np.cumsum(self.shares) * self.n + 0.5).astype(np.int64), prepend=0)

    def resized(self, n: int) -> "Scenario":
        """The same scenario with n subjects in all."""
        scenario = object.__new__(type(self))
        scenario.__dict__.update(
            {name: getattr(self, name) for name in self.__dataclass_fields__}, n=_size(n)
        )
        return scenario

    def probabilities(self, data: Any = None) -> pd.DataFrame:
        """The true probabilities for the rows of `data`, by default the design's distinct rows."""
        found = self.truth.predict(self.covariates if data is None else data)
        labelled = data is None and len(self.covariates.columns)
        return (
            found.set_index([self.covariates[name] for name in self.covariates])
            if labelled
            else found
        )

    def sample(self, seed: int | None = None) -> pd.DataFrame:
        """One data set, with a row per subject."""
        rng = np.random.default_rng(draws.as_seed(seed))
        covariates = self.draw_covariates(rng)
        codes = draws.outcome_sampler(self.truth, self.check(covariates))(rng.random((1, self.n)))
        return self.with_outcomes(covariates, codes)

    def draw_covariates(self, *generators: np.random.Generator) -> pd.DataFrame:
        """A fixed design's rows, or a draw from each random generator, end to end."""
        if self.generator is None:
            return self.covariates.iloc[draws.written_out(self.counts)].reset_index(drop=True)
        each = [self.generator(rng, self.n) for rng in generators]
        frames = [own if isinstance(own, Mapping) else Frame(own).columns() for own in each]
        if sizes := {len(column) for frame in frames for column in frame.values()} - {self.n}:
            raise DataError(
                f"The covariates' function was asked for {self.n:,} rows, and gave {sizes.pop():,}."
            )
        # Plain arrays are joined many times faster than frames.
        plain = all(isinstance(column, np.ndarray) for column in frames[0].values())
        join = (
            np.concatenate
            if plain
            else lambda parts: pd.concat(map(pd.Series, parts), ignore_index=True)
        )
        return pd.DataFrame(
            {name: join([frame[name] for frame in frames]) for name in frames[0]}, copy=False
        )

    def with_outcomes(self, covariates: pd.DataFrame, codes: np.ndarray) -> pd.DataFrame:
        """Outcomes whose levels are rising numbers are numbers, and others ordered categories."""
        columns = {}
        for outcome, own in zip(self.truth.layout.outcomes, codes, strict=True):
            numeric = (
                outcome.declared.dtype.kind in "iuf" and outcome.declared.is_monotonic_increasing
            )
            declared = np.flatnonzero(outcome.used)[own]
            columns[outcome.name] = (
                outcome.declared.to_numpy()[declared]
                if numeric
                else pd.Categorical.from_codes(declared, outcome.declared, ordered=True)
            )
        return covariates.assign(**columns)

    def check(self, covariates: pd.DataFrame) -> np.ndarray:
        """The covariates' standard x. Where some probability is negative, an error says so."""
        truth, at = self.truth, points(self.truth, covariates)
        if len(at.complete) < len(covariates):
            raise DataError("A scenario's covariates must not have missing values.")
        if len(invalid := np.flatnonzero(invalid_rows(truth, at.x))):
            chances = raw_probabilities(truth, at.x[:, invalid[:1]])[:, 0]
            where = (
                ", ".join(
                    f"{name} = {value}" for name, value in covariates.iloc[invalid[0]].items()
                )
                or "every row"
            )
            cell = cell_names(truth.layout).tolist()[chances.argmin()]
            raise ModelError(
                f"The scenario is impossible: at {where}, level {cell!r} has the probability "
                f"{chances.min():.3g} (rows with a negative one: {len(invalid):,}). "
                "Weaken the trend or nominal terms."
            )
        return at.x

    def __repr__(self) -> str:
        design = (
            "drawn anew"
            if self.generator
            else f"fixed, with {len(self.covariates):,} distinct rows"
        )
        params = self.params.to_string(max_rows=40)
        return f"{self.n:,} subjects, covariates {design}\n{self.truth.model!r}\n{params}"


def _size(n: Any) -> int:
    if not (isinstance(n, int | float | np.number) and n >= 1 and n == int(n)):
        raise ModelError(f"n must be a whole number of subjects, not {n!r}.")
    return int(n)


def _truth(design: Design, params: dict[str, float]) -> Fit:
    likelihood, wanted = design.layout.likelihood, names(design.layout)
    for name in params.keys() - set(wanted):
        choose("parameter", name, wanted)
    if absent := [name for name in wanted if not np.isfinite(params.get(name, np.nan))]:
        raise ModelError(f"The scenario needs finite values for {listed(absent, 20)}.")
    values, none = np.array([params[name] for name in wanted], float), np.zeros(len(wanted), bool)
    for margin in likelihood.margins:
        if not margin.can_cross and (np.diff(values[margin.location.terms[0].params]) > 0).any():
            raise ModelError(
                "The intercepts must fall from cut to cut, or some level has a negative "
                "probability."
            )
    standard, covariance = given(likelihood, values)
    solution = Solution(
        values,
        values * np.nan,
        np.nan,
        design.frequencies().sum(),
        len(values),
        CONVERGED,
        0,
        none,
        none,
        False,
        none[:0],
        standard=standard,
    )
    return Fit(design, Settings(), solution, [], covariance)
