"""What a fit holds. Everything else about it is a function of this."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd

from ordjax.backend.batch import Batch
from ordjax.backend.plan import plan_for
from ordjax.core.coordinates import Coordinates
from ordjax.core.information import Information
from ordjax.core.likelihood import Likelihood, Rows
from ordjax.design import names
from ordjax.design.design import Design, stacked
from ordjax.design.layout import Layout
from ordjax.errors import ModelError, choose, listed
from ordjax.estimation.solution import STATUS_NAMES, Estimator, Solution, Standardised
from ordjax.fitting.covariance import Covariance
from ordjax.fitting.settings import INDEPENDENT, Sampling, Settings
from ordjax.models import Model


def given(likelihood: Likelihood, params: np.ndarray) -> tuple[Standardised, Covariance]:
    """Parameters that were not estimated here, in the forms that a fit holds."""
    unchanged = Coordinates(np.zeros(likelihood.columns), np.ones(likelihood.columns))
    root, information = np.full((likelihood.size, 1), np.nan), Information(*[np.empty(0)] * 4)
    return Standardised(unchanged, np.nan_to_num(params), root, information), Covariance(root)


@dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    design: Design
    settings: Settings
    solution: Solution
    """The engine's answer, without its axis of lanes."""
    notes: list[str]
    """What was dropped or constrained, and why."""
    covariance: Covariance
    """Of the standard parameters."""
    sampling: Sampling = INDEPENDENT
    distinct: Design | None = None
    """The design with equal rows merged, where that saves time."""

    @property
    def model(self) -> Model:
        return self.layout.model

    @property
    def params(self) -> pd.Series:
        """The estimates, NaN for those that are not finite."""
        return self.named(self.solution.params, "estimate")

    @property
    def se(self) -> pd.Series:
        return self.named(self.solution.se, "se")

    @property
    def cov(self) -> pd.DataFrame:
        shown = np.flatnonzero(self.shown)
        half = self.covariance.half(self.jacobian(shown))
        half[np.isnan(self.solution.se[shown])] = np.nan
        return pd.DataFrame(half @ half.T, self.index, self.index)

    @property
    def loglik(self) -> float:
        """Without any penalty, and without a multinomial constant."""
        return float(self.solution.loglik)

    @property
    def nobs(self) -> float:
        """The sum of the weights used."""
        return float(self.solution.nobs)

    @property
    def status(self) -> str:
        """One of "converged", "boundary", "separated" and "not converged"."""
        return STATUS_NAMES[self.solution.status]

    @property
    def df(self) -> float:
        """The number of parameters; under a penalty, the effective number."""
        return float(self.solution.df)

    @property
    def aic(self) -> float:
        return 2 * self.df - 2 * self.loglik

    @property
    def bic(self) -> float:
        return float(self.df * np.log(self.nobs) - 2 * self.loglik)

    # The rest serves the package's own functions, which work in standard coordinates.

    @property
    def layout(self) -> Layout:
        return self.design.layout

    @property
    def likelihood(self) -> Likelihood:
        return self.layout.likelihood

    @property
    def standard(self) -> Standardised:
        assert self.solution.standard is not None
        return self.solution.standard

    @property
    def shown(self) -> np.ndarray:
        """Which of the likelihood's parameters are in `params`."""
        return ~self.solution.dropped

    @cached_property
    def parameters(self) -> list[names.Parameter]:
        return names.parameters(self.layout)

    @cached_property
    def index(self) -> pd.Index:
        return pd.Index(list(compress(names.names(self.layout), self.shown)))

    def require_maximum(self, purpose: str, allow_robust: bool = False) -> None:
        """Refuse what rests on the likelihood's own curvature or height, where those mislead."""
        if self.sampling.robust and not allow_robust:
            raise ModelError(
                f"{purpose} would assume that the likelihood is right and the rows independent, "
                "which this fit's robust errors do not. Use a bootstrap, check_odds or a Wald test "
                'such as oj.compare(fit, wider_fit, test="wald"), or fit without them.'
            )
        if self.settings.penalty is not None:
            raise ModelError(
                f"{purpose} needs a fit without a penalty. Use a Wald test or a bootstrap."
            )
        if self.status == "not converged":
            raise ModelError(f"{purpose} needs a maximum, and this fit did not converge.")

    @property
    def compact(self) -> Self:
        """The same fit on as few rows as possible, for results that are sums over the rows."""
        distinct = self.distinct or self.design
        return self if distinct is self.design else replace(self, design=distinct)

    def estimator(self, lanes: int = 1, likelihood: Likelihood | None = None) -> Estimator:
        """The engine's estimator for refits to these rows, of this model or of a variant."""
        size = self.compact.design.size
        if likelihood is None:
            return self.settings.estimator(self.layout, plan_for(self.likelihood, size, lanes))
        plan = plan_for(likelihood, size, lanes, one_off=True)
        return Estimator(likelihood, plan, self.settings.constrain)

    def batch(self, lanes: int = 1) -> Batch:
        design = self.compact.design
        return Batch.repeated(design.x, design.y, design.weights, lanes)

    @cached_property
    def point(self) -> np.ndarray:
        """All of the likelihood's parameters in the user's units, finite whatever the status."""
        return self.standard.coordinates.restore(self.likelihood, self.standard.params)[0]

    def at(self, params: np.ndarray, **solution: Any) -> Self:
        """The same model and rows at other parameters, which have no covariance."""
        standard, covariance = given(self.likelihood, params)
        return replace(
            self,
            solution=self.solution._replace(params=params, standard=standard, **solution),
            covariance=covariance,
        )

    def position(self, name: str) -> int:
        choose("parameter", name, self.index)
        return int(np.flatnonzero(self.shown)[self.index.get_loc(name)])

    def part(self, name: str | None, association: bool = False) -> int:
        """The number of an outcome, or 2 for the association. A lone outcome needs no name."""
        parts = [outcome.name for outcome in self.layout.outcomes]
        parts += ["association"] * (association and len(parts) == 2)
        keyword = "part" if association else "outcome"
        if name is None and len(parts) > 1:
            raise ModelError(
                f"Say which part of the model is meant, with {keyword}=: {listed(parts)}."
            )
        choose(keyword, name or parts[0], parts)
        return parts.index(name or parts[0])

    def named(self, values: np.ndarray, name: str) -> pd.Series:
        return pd.Series(values[self.shown], self.index, name=name, copy=False)

    def standardised(self, x: Any, rows: int) -> np.ndarray:
        return self.standard.coordinates.apply(stacked(x, rows))

    def rows(self) -> Rows:
        design = self.design
        return Rows(self.standardised(design.x, design.size), design.y, design.frequencies())

    def jacobian(self, wanted: np.ndarray) -> np.ndarray:
        """The gradients (wanted, parameters) of some estimates in the standard parameters."""
        band = self.likelihood.band
        if (wanted < band).any():
            return self.in_user_units(np.eye(self.likelihood.size))[wanted]
        gradients = np.zeros((len(wanted), self.likelihood.size))
        gradients[:, band:] = self._jacobian_past_band[wanted]
        return gradients

    @cached_property
    def _jacobian_past_band(self) -> np.ndarray:
        size, band = self.likelihood.size, self.likelihood.band
        return self.in_user_units(np.eye(size, size - band, -band))

    def in_user_units(self, directions: np.ndarray) -> np.ndarray:
        """Directions (parameters, count) of the standard parameters, at the estimates."""
        coordinates, params, *_ = self.standard
        return coordinates.restore(self.likelihood, params, directions)[1]
