"""Estimates together with their rows, which can be refitted."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ordjax.core.likelihood import Likelihood
from ordjax.core.rows import Rows
from ordjax.design.design import Design, stacked
from ordjax.design.frames import Column
from ordjax.errors import ModelError
from ordjax.fitting.covariance import Covariance
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.hierarchy import Hierarchy
from ordjax.fitting.jobs import STATUS_NAMES, Batch, Job, Solution
from ordjax.fitting.quantity import Matrix, Quantity
from ordjax.fitting.response import Response
from ordjax.fitting.sandwich import INDEPENDENT, Sampling, row_scores
from ordjax.fitting.settings import Settings
from ordjax.fitting.working import in_terms_of_root
lazy from ordjax.fitting.posterior import Posterior


class Maximum(NamedTuple):
    """What a test against a restricted refit needs of a fit. A `Solution` has the same fields."""

    loglik: Any
    status: Any
    dropped: np.ndarray
    df: Any


class GroupEffects(NamedTuple):
    levels: pd.Index
    terms: list[str]
    mode: np.ndarray
    """(levels, terms)."""
    sd: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Fitted(Estimates):
    design: Design
    settings: Settings
    sampling: Sampling
    distinct: Design
    """The design with equal rows merged, where that saves time."""
    bread: Covariance
    """The model-based covariance, which is the fit's own unless that is a sandwich."""
    constrained: bool
    """Was the ordinary maximum replaced, since it gave a negative probability?"""

    @classmethod
    def given_at(cls, design: Design, values: np.ndarray) -> Self:
        """Known values of the parameters, with the covariates of some rows."""
        known = Estimates.given(design.layout, values, float(design.frequencies().sum()))
        return cls(
            **vars(known),
            design=design,
            settings=Settings(),
            sampling=INDEPENDENT,
            distinct=design,
            bread=known.covariance,
            constrained=False,
        )

    def response(self, effects: str = "average") -> Response:
        """The model at the fit's own rows."""
        return Response(self, self.design.x, self.design.size, effects)

    @cached_property
    def posterior(self) -> Posterior:
        rows = Rows(self.working_x(), self.design.y, self.design.frequencies())
        return Posterior(self.likelihood, self.working.params, rows)

    @cached_property
    def hierarchy(self) -> Hierarchy:
        return Hierarchy.of(self.design)

    def group_effects(self) -> dict[str, GroupEffects]:
        """Of each grouping factor."""
        if (effects := self.likelihood.effects) is None:
            raise ModelError("The model has no random effects. Add a term such as (1 | id).")
        posterior, x, root, each = self.posterior, self.working_x(), effects.root(self.point), {}
        for factor, (name, labels) in enumerate(self.design.groups.items()):
            codes, firsts = np.unique(labels.codes, return_index=True)
            own = np.flatnonzero(np.equal(effects.factors, factor))
            (z, covariance), loadings = posterior.normals(x[:, firsts]), root[own]
            sd = np.sqrt(np.einsum("ea,abn,eb->ne", loadings, covariance, loadings))
            terms = [self.layout.effect_names[a] for a in own]
            each[name] = GroupEffects(labels.levels[codes], terms, (loadings @ z).T, sd)
        return each

    @property
    def maximum(self) -> Maximum:
        return Maximum(self.loglik, STATUS_NAMES.index(self.status), ~self.kept, self.df)

    @property
    def compact(self) -> Self:
        """The same fit on as few rows as possible, for results that are sums over the rows."""
        return self if self.distinct is self.design else replace(self, design=self.distinct)

    def code(self, covariates: Mapping[str, Column], rows: int) -> list[np.ndarray]:
        return self.design.code(covariates, rows)

    def require_maximum(self, purpose: str, allow_robust: bool = False) -> None:
        """Refuse what rests on the likelihood's own curvature or height, where those mislead."""
        if self.sampling.survey is not None and not allow_robust:
            raise ModelError(
                f"{purpose} would ignore the survey's design. Use check_odds, or a Wald test such "
                'as oj.compare(fit, wider_fit, test="wald").'
            )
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

    def require_resampling(self, purpose: str) -> None:
        """Refuse what takes the rows, or the clusters, for draws from one population."""
        if self.sampling.survey is not None:
            raise ModelError(
                f"{purpose} would ignore the survey's design. The fit's own errors follow it, as "
                "do those of its effects and of fit.delta."
            )

    # Refits

    def job(self, count: int = 1, variant: Likelihood | None = None) -> Job:
        """For that many refits to as many rows as `batch` has, of this model or of a variant."""
        size = self.distinct.size
        return Job(variant or self.layout, self.settings, count, size, one_off=variant is not None)

    def batch(self, count: int = 1) -> Batch:
        """The fit's rows, as that many data sets."""
        design = self.distinct
        return Batch.repeated(design.x, design.y, design.weights, count)

    @property
    def near(self) -> dict[str, Any]:
        """The arguments of `Job.solve` for a refit to similar data."""
        start = self.point[None] if self.status == "converged" else None
        return {"start": start, "fixed": ~self.kept[None]}

    # Independent units

    def influence_on(self, quantity: Quantity, rows: Batch | None = None) -> np.ndarray:
        """How much quantities rise (rows, count) per unit of weight on these or other rows."""
        scores = (
            self.row_scores() if rows is None else row_scores(*self.working, list(rows.x), rows.y)
        )
        return scores @ self.bread.times(quantity.gradient.T)

    def by_unit(self, rows: Matrix) -> Matrix:
        """From terms (rows, ...) of a weighted sum, S (units, ...) with S'S its variance."""
        return self.sampling.by_unit(self.design.frequencies(), rows)

    def by_group(self, rows: Matrix) -> Matrix:
        """`by_unit`, for terms that may be alike within the groups of random effects.

        Crossed factors' variances are added, which counts each row's own twice.
        """
        if self.sampling.robust or not self.design.groups:
            return self.by_unit(rows)
        each = (self.design.groups[name].codes for name in self.hierarchy.outermost)
        return np.vstack([self.clustered(codes).by_unit(rows) for codes in each])

    def clustered(self, codes: np.ndarray) -> Self:
        """With these as the units of `by_unit`."""
        return replace(self, sampling=Sampling.of_clusters(codes))

    def sandwich_of(
        self, variant: Likelihood, x: list[np.ndarray], y: np.ndarray, fit: Solution
    ) -> np.ndarray:
        """H, such that H H' is the sandwich of a variant's `detailed` fit to these rows."""
        if variant.effects is None:
            scores, factor = row_scores(variant, None, fit.point, x, y), fit.cov_factor
        else:
            rows = Rows(stacked(x, self.design.size), y, self.design.frequencies())
            scores = Posterior(variant, fit.point, rows).row_scores()
            factor = in_terms_of_root(variant.effects, fit.point, fit.cov_factor)
        return fit.cov_factor @ (self.by_unit(scores) @ factor).T

    # These two are in working coordinates, and so are for this package alone.

    def row_scores(self) -> Matrix:
        if self.likelihood.effects:
            return self.posterior.row_scores()
        return row_scores(*self.working, self.design.x, self.design.y)

    def working_x(self) -> np.ndarray:
        return self.working.coordinates.apply(stacked(self.design.x, self.design.size))
