"""The fits of several imputations as one batch, pooled by Rubin's rules."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import compress, pairwise, starmap
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from ordjax.backend.batch import select_shared
from ordjax.core.likelihood import Likelihood
from ordjax.design import names
from ordjax.design.design import Design
from ordjax.errors import DataError, ModelError, listed
from ordjax.estimation.solve import solve
from ordjax.fitting.covariance import Covariance, square_factor
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.jobs import STATUS_NAMES, Batch, Job
from ordjax.fitting.quantity import Matrix, Quantity
from ordjax.fitting.rubin import Pooling, between
from ordjax.fitting.sandwich import Sampling
from ordjax.fitting.settings import Settings
from ordjax.fitting.single import fit_design, from_solution
from ordjax.fitting.working import Working, in_terms_of_root

_REMEDY = "Merge rare levels, or impute only observed values, as predictive mean matching does."


def _check_levels(stack: Design, edges: np.ndarray) -> None:
    for outcome, codes in zip(stack.layout.outcomes, stack.y, strict=True):
        for number, own in enumerate(np.split(codes, edges[1:-1])):
            absent = np.bincount(own, minlength=len(outcome.levels) + 1)[:-1] == 0
            if absent.any():
                raise DataError(
                    f"Frame {number} lacks levels of {outcome.name!r} that other frames have, so "
                    f"they cannot be pooled: {listed(outcome.levels[absent])}. {_REMEDY} Or "
                    "leave the outcome missing in the completed frames."
                )


def _fit_each(
    stack: Design, edges: np.ndarray, settings: Settings, samplings: Sequence[Sampling]
) -> list[Fitted]:
    """The fit of each run of rows between the `edges`, all in the stack's coding."""
    if stack.groups:
        parts = zip(pairwise(edges), samplings, strict=True)
        return [
            fit_design(Fitted, stack.take(slice(*ends)), settings, each) for ends, each in parts
        ]
    sizes = np.diff(edges)
    job = Job(stack.layout, settings, len(sizes), int(sizes.mean()), longest=int(sizes.max()))

    def fitted(chunk: range) -> list[Fitted]:
        rows = stack.take(slice(edges[chunk.start], edges[chunk.stop]))
        solution = solve(job.estimator, Batch(rows.x, rows.y, rows.weights, sizes[chunk]))
        each = [(stack.take(slice(*edges[i : i + 2])), samplings[i]) for i in chunk]
        if solution.standard is None:  # Only some were hard, so they share no coordinates.
            return [fit_design(Fitted, part, settings, sampling) for part, sampling in each]
        return [
            from_solution(Fitted, part, part, settings, sampling, select_shared(solution, i))
            for i, (part, sampling) in enumerate(each)
        ]

    return [fit for chunk in job.map(fitted, range(len(sizes))) for fit in chunk]


def pool(fits: Sequence[Estimates]) -> Estimates:
    """The mean estimate, with the mean covariance plus (1 + 1/m) times that of the estimates."""
    first, count = fits[0], len(fits)
    if (uneven := np.any([fit.kept != first.kept for fit in fits], axis=0)).any():
        raise DataError(
            "Some imputations lack a level or a column that others have, and cannot estimate "
            f"{listed(compress(names.names(first.layout), uneven))}. {_REMEDY}"
        )
    # Random effects are pooled as they are reported, since the columns of L have arbitrary signs.
    points, effects = np.array([fit.finite_values for fit in fits]), first.likelihood.effects
    point, spread = points.mean(0), between(points).T
    if effects:
        point = effects.from_reported(point)
        spread = in_terms_of_root(effects, point, spread)
    working = Working.at(first.likelihood, first.working.coordinates, point)
    each = [_adopted(working, fit, fit.covariance) for fit in fits]
    within = tuple(Covariance(one.factor, one.band, one.meat) for one in each)
    if not first.likelihood.band:
        factors = np.hstack([one.factor for one in each]) / np.sqrt(count)
        within = (Covariance(square_factor(factors)),)

    def together(name: str) -> Any:
        found = [directions for one in each if (directions := getattr(one, name)) is not None]
        return np.hstack(found) if found else None

    # As mice does, take an ordinary fit to have its rows less its parameters. Many intercepts
    # count as one, as a continuous outcome's would in a linear model.
    nobs, df = np.mean([(fit.nobs, fit.df) for fit in fits], axis=0).tolist()
    complete_df = min(
        max(nobs - df + max(first.layout.intercepts_hidden - 1, 0), 1),
        *(fit.df_residual for fit in fits),
    )
    status = max((fit.status for fit in fits), key=STATUS_NAMES.index)
    covariance = Covariance(
        working.from_user_units(spread),
        unidentified=together("unidentified"),
        unbounded=together("unbounded"),
        unseen=together("unseen"),
        pooling=(pooling := Pooling(within, count, complete_df)),
    )
    values = np.array([fit.values for fit in fits])
    variance = np.mean([fit.errors**2 for fit in fits], 0) + (between(values) ** 2).sum(0)
    pooled = Estimates(
        first.layout,
        status,
        values.mean(0),
        np.sqrt(variance),
        kept=first.kept,
        infinite=np.any([fit.infinite for fit in fits], axis=0),
        loglik=np.nan,
        nobs=nobs,
        df=df,
        df_residual=np.inf,
        has_likelihood=False,
        notes=[],
        working=working,
        covariance=covariance,
        between=first.between,
    )
    known = np.isfinite(variance) & (np.arange(len(variance)) >= first.layout.folded)
    df_each = pooling.df(pooled.share_between(pooled.each_parameter()))
    return replace(pooled, df_residual=float(df_each[known].min(initial=complete_df)))


def _adopted(working: Working, fit: Estimates, covariance: Covariance) -> Covariance:
    """One of a fit's covariances, in the pooled parameters."""
    covariance = fit.working.export(covariance)
    if effects := fit.likelihood.effects:
        point, _ = working.coordinates.restore(fit.likelihood, working.params)

        def moved(directions: np.ndarray) -> np.ndarray:
            reported = np.nan_to_num(effects.reported(fit.point, directions)[1], posinf=0, neginf=0)
            return in_terms_of_root(effects, point, reported)

        covariance = covariance.mapped(moved, moved)  # Only a band needs the way back.
    return working.adopt(covariance)


class Completed(NamedTuple):
    """One completed data set within the stack of all."""

    rows: slice
    sampling: Sampling
    bread: Covariance


@dataclass(frozen=True, eq=False, repr=False)
class PooledRows(Fitted):
    """Pooled estimates with the rows of all m imputations, each at 1/m of its weight."""

    completed: tuple[Completed, ...]

    @classmethod
    def of(
        cls, stack: Design, edges: np.ndarray, settings: Settings, samplings: Sequence[Sampling]
    ) -> Self:
        """The notes past the stack's are the ones to warn of."""
        _check_levels(stack, edges)
        weights, count = stack.frequencies(), len(samplings)
        if samplings[0].weighted:
            means = np.add.reduceat(weights, edges[:-1]) / np.diff(edges)
            stack = replace(stack, weights=(weights := weights / means.repeat(np.diff(edges))))
        fits = _fit_each(stack, edges, settings, samplings)
        pooled, stack = pool(fits), replace(stack, weights=weights / count)
        breads = (_adopted(pooled.working, fit, fit.bread) for fit in fits)
        samplings = [fit.sampling for fit in fits]
        completed = tuple(map(Completed, starmap(slice, pairwise(edges)), samplings, breads))
        stated = f"pooled over {count} imputations"
        stated += f" ({samplings[0].description})" if samplings[0].robust else ""
        troubles = Counter(note for fit in fits for note in fit.notes[len(fit.design.notes) :])
        of_first = [f"In the first imputation: {note}" for note in fits[0].design.notes]
        stack = replace(stack, notes=stack.notes + of_first)
        notes = [f"In {n} of {count} imputations: {note}" for note, n in troubles.items()]
        return cls(
            **vars(replace(pooled, notes=stack.notes + notes)),
            design=stack,
            settings=settings,
            sampling=samplings[0]._replace(stated=stated),
            distinct=stack,
            bread=pooled.covariance,
            constrained=any(fit.constrained for fit in fits),
            completed=completed,
        )

    def require_maximum(self, purpose: str, allow_robust: bool = False) -> NoReturn:
        raise ModelError(
            f"{purpose} needs one data set and its likelihood, and this fit pools several "
            "imputations. Use a Wald test, or run it on oj.fit of each completed frame."
        )

    def require_resampling(self, purpose: str) -> NoReturn:
        self.require_maximum(purpose)

    def job(self, count: int = 1, variant: Likelihood | None = None) -> NoReturn:
        self.require_maximum("A refit")

    @property
    def near(self) -> NoReturn:
        self.require_maximum("A refit")

    @property
    def posterior(self) -> NoReturn:
        raise ModelError(
            "The effects of known groups come from one data set, and this fit pools several "
            'imputations. Use effects="average" or "zero", or oj.fit of each completed frame.'
        )

    def row_scores(self) -> Matrix:
        if not self.likelihood.effects:
            return super().row_scores()
        weights = self.imputations * self.design.frequencies()
        whole = replace(self.design, weights=weights)
        parts = (whole.take(one.rows) for one in self.completed)
        own: Any = {each.name: getattr(self, each.name) for each in fields(Fitted) if each.init}
        return np.vstack([Fitted(**own | {"design": part}).row_scores() for part in parts])

    def clustered(self, codes: np.ndarray) -> Self:
        each = (e._replace(sampling=Sampling.of_clusters(codes[e.rows])) for e in self.completed)
        return replace(self, completed=tuple(each))

    def influence_on(self, quantity: Quantity, rows: Batch | None = None) -> np.ndarray:
        scores, gradients = self.row_scores(), quantity.gradient.T
        return np.vstack([scores[one.rows] @ one.bread.times(gradients) for one in self.completed])

    def by_unit(self, rows: np.ndarray) -> np.ndarray:
        """Rubin's rules for a weighted sum."""
        count = self.imputations
        weights = count * self.design.frequencies()
        within = [e.sampling.by_unit(weights[e.rows], rows[e.rows]) for e in self.completed]
        sums = np.array([weights[each.rows] @ rows[each.rows] for each in self.completed])
        return np.vstack([np.vstack(within) / np.sqrt(count), between(sums)])
