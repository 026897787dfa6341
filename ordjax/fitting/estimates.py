"""What was estimated, without the rows that it was estimated from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import compress
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from ordjax.core.coordinates import Coordinates
from ordjax.core.likelihood import Likelihood
from ordjax.design import names
from ordjax.design.frames import Column
from ordjax.design.layout import Layout
from ordjax.errors import ModelError, choose
from ordjax.fitting.between import Between, combined
from ordjax.fitting.covariance import Covariance
from ordjax.fitting.quantity import Estimated, Gap, Quantity
from ordjax.fitting.sandwich import with_intercepts
from ordjax.fitting.working import Working
from ordjax.models import Model
lazy from ordjax.fitting.posterior import Posterior


@lru_cache(8)
def _as_index(labels: tuple[str, ...]) -> pd.Index:
    """pandas takes a twentieth of a small fit's time to make one."""
    return pd.Index(labels)


@dataclass(frozen=True, eq=False, repr=False)
class Estimates:
    """Its arrays have an entry for each of the likelihood's parameters, dropped ones included."""

    layout: Layout
    status: str
    """One of "converged", "boundary", "separated" and "not converged"."""
    values: np.ndarray
    """The estimates: NaN where dropped, or not finite."""
    errors: np.ndarray
    kept: np.ndarray
    """Which are in `params`. The others are aliased, and held at zero."""
    infinite: np.ndarray
    """Which have no finite estimate."""
    loglik: float
    """Without any penalty, and without a multinomial constant."""
    nobs: float
    """The sum of the weights used."""
    df: float
    """The number of parameters; under a penalty, the effective number."""
    df_residual: float
    """The degrees of freedom of t and F references, infinite for normal and chi-square ones."""
    has_likelihood: bool
    """Is `loglik` the maximum of the data's own likelihood, as AIC and BIC need?"""
    notes: list[str]
    """What was dropped or constrained, and why."""
    working: Working
    covariance: Covariance
    """Of the working parameters. Only this package reads either."""
    between: Between
    """What is estimated between the groups of random effects, unless the errors are robust."""

    @classmethod
    def given(cls, layout: Layout, values: np.ndarray, nobs: float) -> Self:
        """Known values of the parameters, which have no covariance."""
        likelihood, size = layout.likelihood, len(values)
        point = likelihood.effects.from_reported(values) if likelihood.effects else values
        unchanged = Coordinates(np.zeros(likelihood.columns), np.ones(likelihood.columns))
        return cls(
            layout,
            "converged",
            values,
            errors=np.full(size, np.nan),
            kept=np.ones(size, bool),
            infinite=np.zeros(size, bool),
            loglik=np.nan,
            nobs=nobs,
            df=size,
            df_residual=np.inf,
            has_likelihood=False,
            notes=[],
            working=Working(likelihood, unchanged, point),
            covariance=Covariance(np.full((size, 1), np.nan)),
            between=Between.none(size),
        )

    @property
    def model(self) -> Model:
        return self.layout.model

    @property
    def params(self) -> pd.Series:
        """The estimates, NaN for those that are not finite."""
        return pd.Series(self.values[self.kept], self.index, name="estimate", copy=False)

    @property
    def se(self) -> pd.Series:
        return pd.Series(self.errors[self.kept], self.index, name="se", copy=False)

    @property
    def cov(self) -> pd.DataFrame:
        positions = np.flatnonzero(self.kept)
        factor = self.cov_factor(self.combination(np.eye(len(positions)), positions))
        factor[np.isnan(self.errors[positions])] = np.nan
        return pd.DataFrame(factor @ factor.T, self.index, self.index)

    @property
    def aic(self) -> float:
        """NaN for a fit with robust errors, or without a maximum."""
        return 2 * self.df - 2 * self.loglik if self.has_likelihood else np.nan

    @property
    def bic(self) -> float:
        return float(self.aic + self.df * (np.log(self.nobs) - 2))

    # The rest serves the package's own functions.

    summaries: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """In a saved model, each variable's typical values, which other fits find in their rows."""

    @property
    def likelihood(self) -> Likelihood:
        return self.layout.likelihood

    @cached_property
    def parameters(self) -> list[names.Parameter]:
        return names.parameters(self.layout)

    @cached_property
    def index(self) -> pd.Index:
        return _as_index(tuple(compress(names.names(self.layout), self.kept))).copy()

    @cached_property
    def point(self) -> np.ndarray:
        """Where the search ended: `values`, but finite throughout, and with random effects' L."""
        return self.working.coordinates.restore(self.likelihood, self.working.params)[0]

    @property
    def confounded(self) -> np.ndarray:
        """Which parameters also carry the effect of an aliased one."""
        if self.covariance.unidentified is None:
            return np.zeros_like(self.kept)
        return self.kept & (self.assess(self.each_parameter()).gap == Gap.NOT_ESTIMABLE)

    @property
    def posterior(self) -> Posterior:
        """Of the groups' random effects."""
        raise ModelError(
            "The effects of known groups come from the fit's rows, and this model has none. Use "
            'effects="average" or "zero", or the original fit.'
        )

    def require_no_effects(self, purpose: str, instead: str) -> None:
        """Refuse what takes the rows for independent, given their covariates."""
        if self.likelihood.effects:
            raise ModelError(f"{purpose} would ignore the random effects. {instead}")

    def position(self, name: str) -> int:
        if name not in self.index:
            choose("parameter", name, self.index)
        return int(np.flatnonzero(self.kept)[self.index.get_loc(name)])

    def code(self, covariates: Mapping[str, Column], rows: int) -> list[np.ndarray]:
        """The likelihood's x for other rows."""
        return self.layout.code(covariates, rows)

    def moved(self, step: np.ndarray) -> Self:
        """The same in every way, but for a small step in the parameters."""
        params = self.working.params + self.working.from_user_units(step[:, None])[:, 0]
        working = self.working._replace(params=params)
        if effects := self.likelihood.effects:
            point = effects.from_reported(self.finite_values + step)
            working = Working.at(self.likelihood, working.coordinates, point)
        return replace(self, values=self.values + step, working=working)

    def combination(self, weights: np.ndarray, positions: np.ndarray | None = None) -> Quantity:
        """Linear functions (count, positions) of some parameters, by default of all.

        Infinite parameters can have a finite combination, as two levels have a difference when
        their reference level is separated.
        """
        positions = np.arange(self.likelihood.size) if positions is None else positions
        value, gradient = linear = self._linear(weights, positions)

        def reads(parameters: np.ndarray) -> np.ndarray:
            return (weights[:, parameters[positions]] != 0).any(1)

        undefined = reads(self.infinite)
        if undefined.any() and self.covariance.unbounded is not None:
            undefined &= np.isnan(self.assess(linear, 0).value)
        # On the boundary a standard deviation has no error, and its correlations no value.
        of_effects = self.likelihood.having("effect") & self.kept
        undefined |= reads(of_effects & np.isnan(self.values))
        on_edge = reads(of_effects & np.isnan(self.errors))
        value = np.where(undefined, np.nan, value)
        return Quantity(value, np.where((undefined | on_edge)[:, None], np.nan, gradient))

    def _linear(self, weights: np.ndarray, positions: np.ndarray) -> Quantity:
        """`combination` where the search ended, whether or not the data determine it."""
        band, (stretch, others) = self.likelihood.band, self._jacobian
        gradient = np.zeros((len(weights), self.likelihood.size))
        gradient[:, positions[positions < band]] = stretch * weights[:, positions < band]
        gradient[:, band:] = weights @ others[positions]
        return Quantity(weights @ self.finite_values[positions], gradient)

    def each_parameter(self) -> Quantity:
        """All the parameters, with gradients that are sparse if there are many levels."""
        size, band, (stretch, others) = self.likelihood.size, self.likelihood.band, self._jacobian
        if not band:
            return Quantity(self.finite_values, others)
        cuts = np.arange(size)
        gradient = with_intercepts(band, cuts.clip(0, band - 1), stretch * (cuts < band), others)
        return Quantity(self.point, gradient)

    def assess(self, quantity: Quantity, unit: Any = 1.0) -> Estimated:
        """A quantity with its standard error, or NaN where the data do not determine it."""
        return self.covariance.assess(quantity, unit)

    def assess_combinations(self, weights: np.ndarray, positions: np.ndarray) -> Estimated:
        """`assess` for very many combinations (count, positions) of a few coefficients."""
        value, gradient = self._linear(np.eye(len(positions)), positions)
        return self.covariance.in_basis(gradient).assess(Quantity(weights @ value, weights), 0)

    def df_of(self, quantity: Quantity) -> Any:
        """The df of each one's t reference, which differ after imputation or between groups."""
        pooling = self.covariance.pooling
        df = self.df_residual if pooling is None else pooling.df(self.share_between(quantity))
        if not self.likelihood.effects:
            return df
        return combined(df, self.between.df_of(self._shares(quantity)))

    @property
    def prediction_df(self) -> float:
        """One for all predictions: that of the intercepts, on which each of them rests."""
        return combined(self.df_residual, self.between.parameter_df()[0])

    def _shares(self, quantity: Quantity) -> np.ndarray:
        """(..., parameters): each working parameter's part in the variance."""
        unit = np.eye(len(self.kept))
        gradients = quantity.gradient.reshape(-1, len(unit))
        factor = self.covariance.factor_of(unit)
        return self.between.shares(gradients, factor).reshape(*quantity.value.shape, -1)

    @property
    def imputations(self) -> int:
        """How many were pooled, or zero."""
        return 0 if self.covariance.pooling is None else self.covariance.pooling.imputations

    @property
    def complete_df(self) -> float:
        """`df_residual`, had no value been imputed."""
        pooling = self.covariance.pooling
        return self.df_residual if pooling is None else pooling.complete_df

    @property
    def parameter_df(self) -> np.ndarray:
        """`df_of` each parameter."""
        df = np.full(len(self.kept), self.df_residual)
        if (pooling := self.covariance.pooling) is not None:
            df = pooling.df(self.share_between(self.each_parameter()))
        return combined(df, self.between.parameter_df()) if self.likelihood.effects else df

    def missing_information(self) -> np.ndarray:
        """After imputation, its fraction for each parameter (Rubin 1987)."""
        share = self.share_between(self.each_parameter())
        fraction = share + (1 - share) * 2 / (self.parameter_df + 3)
        return np.where(np.isnan(self.errors), np.nan, fraction)

    def share_between(self, quantity: Quantity) -> np.ndarray:
        """After imputation, the share of each one's variance that the missing values cause."""
        gradients = quantity.gradient.reshape(-1, len(self.kept))
        return self.covariance.share_between(gradients).reshape(quantity.value.shape)

    def cov_factor(self, quantity: Quantity) -> np.ndarray:
        """H, such that H H' is the covariance of a list of quantities."""
        return self.covariance.factor_of(quantity.gradient)

    def for_joint_test(self, quantity: Quantity) -> tuple[np.ndarray, float]:
        """The `cov_factor` of a Wald test of all the quantities, and its F's denominator's df."""
        if (pooling := self.covariance.pooling) is None:
            return self.cov_factor(quantity), self.joint_df(quantity, self.df_residual)
        factor, df = pooling.joint(quantity.gradient, quantity.gradient @ self.covariance.factor)
        return factor, self.joint_df(quantity, df)

    def joint_df(self, quantity: Quantity, df: float) -> float:
        """A joint Wald test's denominator's df, less what the number of groups costs."""
        if not (self.likelihood.effects and len(quantity.value)):
            return df
        shares = self._shares(quantity)
        shares = (shares / shares.sum(1, keepdims=True).clip(1e-300)).sum(0)
        return combined(df, self.between.df_of(shares, count=len(quantity.value)))

    def regression_on(self, positions: np.ndarray) -> np.ndarray:
        """The covariance (positions, parameters) of some estimates with all, if model-based."""
        gradient = self.combination(np.eye(len(positions)), positions).gradient
        return self.working.in_user_units(self.covariance.times(gradient.T)).T

    @cached_property
    def _jacobian(self) -> tuple[float, np.ndarray]:
        """Of the parameters in the working ones: a multiple of the identity for any band, and
        the columns (parameters, others) past it.
        """
        size, band = self.likelihood.size, self.likelihood.band
        columns = self.working.in_user_units(
            np.hstack([np.eye(size, 1), np.eye(size, size - band, -band)])
        )
        if effects := self.likelihood.effects:
            columns = np.nan_to_num(effects.reported(self.point, columns)[1], posinf=0, neginf=0)
        return columns[0, 0], columns[:, 1:]

    @cached_property
    def finite_values(self) -> np.ndarray:
        """`point`, but with standard deviations and correlations."""
        effects = self.likelihood.having("effect")
        return np.where(effects, np.nan_to_num(self.values), self.point)
