"""Fitting one design: from the estimator's solution to estimates with their covariance."""

from dataclasses import replace

import numpy as np
import scipy.linalg

from ordjax.backend.plan import row_order
from ordjax.core.coordinates import Coordinates
from ordjax.design import formulas
from ordjax.design.design import Design, build, stacked
from ordjax.design.frames import Numbers
from ordjax.design.merging import merged
from ordjax.estimation.solution import Overrides, Standardised
from ordjax.fitting import estimability
from ordjax.fitting.between import Between
from ordjax.fitting.covariance import Covariance
from ordjax.fitting.diagnosis import diagnose, of_laplace, of_lone_clusters
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.group_checks import check_groups, outer_factor, with_groups
from ordjax.fitting.jobs import NOT_CONVERGED, STATUS_NAMES, Batch, Job, Solution, select
from ordjax.fitting.quantity import Gap, Matrix
from ordjax.fitting.sandwich import INDEPENDENT, Sampling
from ordjax.fitting.settings import Settings
from ordjax.fitting.tridiagonal import Tridiagonal
from ordjax.fitting.working import Working
from ordjax.models import Model
lazy from ordjax.fitting.replicate_weights import replicated
lazy from ordjax.fitting.survey_variance import ReplicateWeights


def fit_design[Result: Fitted](
    kind: type[Result], design: Design, settings: Settings, sampling: Sampling = INDEPENDENT
) -> Result:
    """Fit without warning. The notes past the design's are the ones to warn of."""
    if design.groups:
        sampling = with_groups(design, sampling)
        check_groups(design)
    if sampling.weighted:
        design = replace(design, weights=design.frequencies() / design.frequencies().mean())
    distinct = merged(design)
    return from_solution(kind, design, distinct, settings, sampling, _solve(distinct, settings))


def from_solution[Result: Fitted](
    kind: type[Result],
    design: Design,
    distinct: Design,
    settings: Settings,
    sampling: Sampling,
    solution: Solution,
) -> Result:
    """The fit of one data set, from a solution that still has its standard coordinates."""
    working, covariance = _working(distinct, solution)
    fit = kind(
        design.layout,
        STATUS_NAMES[solution.status],
        solution.params,
        solution.se,
        kept=~solution.dropped,
        infinite=np.isnan(solution.params) & ~solution.dropped,
        loglik=float(solution.loglik),
        nobs=float(solution.nobs),
        df=float(solution.df),
        df_residual=sampling.df_residual,
        has_likelihood=not (sampling.robust or solution.status == NOT_CONVERGED),
        notes=design.notes + diagnose(design.layout, solution, settings.firth),
        working=working,
        covariance=covariance,
        between=Between.of(design.layout.likelihood, design.x, design.weights, sampling.robust),
        design=design,
        settings=settings,
        sampling=sampling,
        distinct=distinct,
        bread=covariance,
        constrained=bool(solution.constrained),
    )
    if design.groups and outer_factor(design) is None and solution.status != NOT_CONVERGED:
        fit = _with_laplace_error(fit)
    return _with_sandwich(fit) if sampling.robust and solution.status != NOT_CONVERGED else fit


def refit(fit: Fitted, model: Model) -> Fitted:
    """Another model of the same rows and variables, with the same kind of errors."""
    design, names = fit.design, formulas.parse(model, tuple(fit.design.covariates)).outcomes
    outcomes = {
        outcome.name: outcome.labels(codes).as_categorical()
        for outcome, codes in zip(fit.layout.outcomes, design.y, strict=True)
        if outcome.name in names
    }
    frame = design.frame.take(design.variables, design.positions, outcomes)
    design = build(model, frame, {"": Numbers(design.frequencies())})
    settings = Settings(fit.settings.constrain)
    return fit_design(Fitted, design, settings, fit.sampling.of_rows(design.rows))


def _solve(design: Design, settings: Settings) -> Solution:
    """The solution without its axis of data sets."""
    x, y, weights = design.x, design.y, design.weights
    if (order := row_order(design.layout.likelihood, y)) is not None:
        x, y = [column[order] for column in x], y[:, order]
        weights = None if weights is None else weights[order]
    job = Job(design.layout, settings, 1, design.size)
    return select(job.solve_in_full(Batch.single(x, y, weights), Overrides()), 0)


def _working(design: Design, solution: Solution) -> tuple[Working, Covariance]:
    """The estimator's columns are mixed, and lack the aliased ones. Working columns are neither."""
    likelihood, standard = design.layout.likelihood, solution.standard
    assert isinstance(standard, Standardised)
    (centre, scale, mix), params, factor = (
        standard.coordinates,
        standard.params,
        standard.cov_factor,
    )
    flat = factor[:, :0] if standard.flat is None else standard.flat[:, standard.flat.any(0)]
    if mix is not None:
        unmixing = Coordinates(np.zeros_like(centre), np.ones_like(scale), mix)
        params, both = unmixing.restore(likelihood, params, np.hstack([factor, flat]))
        factor, flat = np.split(both, [factor.shape[1]], axis=1)
    if likelihood.effects:  # Those that count as zero are so in every prediction.
        zeroed = Working.at(likelihood, Coordinates(centre, scale), solution.point).params
        params = np.where(likelihood.having("effect"), zeroed, params)
    working = Working(likelihood, Coordinates(centre, scale), params)
    if solution.status == NOT_CONVERGED:
        return working, Covariance(factor * np.nan)
    band = Tridiagonal(*standard.information[:2]) if likelihood.band else None
    unidentified = None
    if solution.dropped.any():
        x = working.coordinates.apply(stacked(design.x, design.size))
        unidentified = estimability.unidentified(
            likelihood, params, x, ~design.missing, solution.dropped
        )
    return working, Covariance(factor, band, None, unidentified, flat if flat.size else None)


def _with_laplace_error[Result: Fitted](fit: Result) -> Result:
    value, gradient = fit.posterior.laplace_error()
    moves = fit.each_parameter().gradient @ fit.covariance.times(gradient[:, None])[:, 0]
    note, warnings = of_laplace(fit.layout, value, np.nan_to_num(moves / fit.errors))
    design = replace(fit.design, notes=[*fit.design.notes, note])
    notes = design.notes + fit.notes[len(fit.design.notes) :] + warnings
    return replace(fit, design=design, distinct=design, notes=notes)


def _with_sandwich[Result: Fitted](fit: Result) -> Result:
    scores = fit.by_unit(fit.row_scores())
    covariance = replace(fit.bread.robust(scores), unseen=_unseen(fit, scores))
    lost, survey = np.zeros_like(fit.kept), fit.sampling.survey
    notes: list[str] = []
    if isinstance(survey, ReplicateWeights):
        covariance, lost, notes = replicated(fit, survey, covariance.unseen)
    if fit.settings.firth:
        covariance = covariance.at_least(fit.bread)
    # A parameter that carries an aliased one's effect has an error all the same.
    plain = replace(covariance, unidentified=None, unbounded=None)
    _, se, gap = plain.assess(fit.each_parameter())
    lone = (gap == Gap.LONE_CLUSTER) & ~np.isnan(fit.errors) & ~lost
    return replace(
        fit,
        errors=np.where(np.isnan(fit.errors), np.nan, se),
        notes=fit.notes + notes + of_lone_clusters(fit.layout, lone, fit.sampling.cluster_name),
        covariance=covariance,
    )


def _unseen(fit: Fitted, scores: Matrix) -> np.ndarray | None:
    """The directions that one unit alone determines, of length one in the information.

    That unit's score along them is zero at the maximum, so a sandwich sees no variance there.
    """
    factor, band, design = fit.covariance.factor, fit.covariance.band, fit.design
    if band is None and fit.settings.penalty is None and fit.status == "converged":
        whitened = scores @ factor[:, factor.any(0)]
        variances = np.linalg.eigvalsh(whitened.T @ whitened)
        if variances[0] > 1e-8 * variances[-1]:
            return None
    units = fit.sampling.units(design.size)
    directions = estimability.of_one_unit(
        fit.likelihood, fit.working.params, fit.working_x(), ~design.missing, units, fit.kept
    )
    if not directions.size:
        return None
    head = fit.likelihood.band
    whitened = np.linalg.lstsq(factor[head:], directions[head:])[0]
    if band is not None:
        whitened = np.vstack([whitened, band.scaled(directions[:head] - factor[:head] @ whitened)])
    return directions @ np.linalg.lstsq(whitened, scipy.linalg.orth(whitened))[0]
