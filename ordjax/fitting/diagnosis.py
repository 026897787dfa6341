"""A solution's troubles, in words."""

from itertools import compress

import numpy as np

from ordjax.core.kinds import KINDS
from ordjax.design import names
from ordjax.design.layout import Layout
from ordjax.errors import listed
from ordjax.estimation.solution import BOUNDARY, NOT_CONVERGED, SEPARATED, Solution

_EXTREME_LOG_SCALE, _EXTREME_LOG_ODDS, _EXTREME_EFFECT = 2, 10, 5
"""Per typical deviation of a column. They only name the cause of a search's failure."""
_LAPLACE_MATTERS = 0.3
"""A bias of so many standard errors takes a 95% interval's coverage to 94%."""


def diagnose(layout: Layout, solution: Solution, firth: bool) -> list[str]:
    """What the user must be warned of. The solution is that of one data set."""
    of_trends = _of_trends(layout, float(solution.nobs))
    if not (solution.status or solution.dropped.any() or solution.active.any()):
        return of_trends
    parameters, messages = names.parameters(layout), []

    def called(which: np.ndarray) -> list[names.Parameter]:
        return [parameters[i] for i in np.flatnonzero(which)]

    dropped = called(solution.dropped)
    kept_slopes = {
        (p.part, p.column) for p in called(~solution.dropped) if p.role in ("slope", "intercept")
    }
    if scores := [
        p.name
        for p in dropped
        if KINDS[p.role].variation == "scored" and (p.part, p.column) in kept_slopes
    ]:
        messages.append(
            f"Dropped because the scores do not vary over the cuts: {listed(scores, 20)}."
        )
    if aliased := [p.name for p in dropped if p.name not in scores]:
        messages.append(
            "Dropped as constant, or as aliased with other columns, in the rows used: "
            f"{listed(aliased, 20)}."
        )
    if solution.status == SEPARATED:
        unbounded = called(np.isnan(solution.params) & ~solution.dropped)
        messages.append(_separation(unbounded, firth))
    if solution.status == NOT_CONVERGED:
        assert solution.standard is not None
        size = abs(solution.standard.params)
        scales = called(layout.likelihood.having("scale") & (size > _EXTREME_LOG_SCALE))
        associations = called(~layout.likelihood.marginal & (size > _EXTREME_LOG_ODDS))
        effects = called(layout.likelihood.having("effect") & (size > _EXTREME_EFFECT))
        groups = ([p.name for p in group] for group in (scales, associations, effects))
        messages.append(_no_maximum(*groups))
    if solution.status == BOUNDARY and layout.factors:
        messages += _singular(layout, solution)
    if solution.active.any():
        active = list(compress(layout.parts, solution.active))
        at_fault = [p for p in parameters if p.part in active and _varies(p)]
        terms = listed(dict.fromkeys(_term_name(p, layout) for p in at_fault), 20)
        if solution.constrained and solution.status in (BOUNDARY, SEPARATED):
            messages.append(
                "The ordinary maximum gives some rows a negative probability, through the terms "
                f"{terms}. These estimates are the maximum at which none is negative, and lie on "
                "that boundary, so standard errors and tests are approximate. Consider simpler "
                "terms."
            )
        elif not solution.constrained:
            messages.append(
                f"With constrain=False, the terms {terms} give some rows a negative probability, "
                "where predictions are NaN."
            )
    return messages + of_trends


def _of_trends(layout: Layout, nobs: float) -> list[str]:
    """The gap between two intercepts absorbs a lone row's trend, which the information misses.

    A true trend of zero is rejected in 24% of samples with one row per level, and 7% with three.
    """
    likelihood = layout.likelihood
    if (
        layout.many_levels
        and likelihood.having("trend").any()
        and nobs < 3 * max(likelihood.levels)
    ):
        return [
            "With under 3 rows per level, a trend is estimated too far from zero, and its tests "
            "reject too often. Use a scale term, or round the outcome to fewer levels."
        ]
    return []


def of_lone_clusters(layout: Layout, lone: np.ndarray, cluster_name: str) -> list[str]:
    """The warning for the parameters, if any, whose robust error cannot be computed."""
    if not lone.any():
        return []
    unit = f"cluster of {cluster_name!r}" if cluster_name else "row"
    return [
        f"A single {unit} determines {listed(compress(names.names(layout), lone))}, so robust "
        "errors cannot see how those vary, and are NaN. Merge that level with another, or use "
        "model-based errors for them."
    ]


def _varies(parameter: names.Parameter) -> bool:
    free_baseline = (
        parameter.part == "association" and parameter.is_intercept and "[" in parameter.label
    )
    return free_baseline or (
        not parameter.is_intercept and KINDS[parameter.role].variation != "uniform"
    )


def _term_name(parameter: names.Parameter, layout: Layout) -> str:
    term = "baseline" if parameter.is_intercept else parameter.term
    return term if len(layout.outcomes) == 1 else f"{parameter.part}:{term}"


def _separation(unbounded: list[names.Parameter], firth: bool) -> str:
    on_covariates = [p.name for p in unbounded if not p.is_intercept or p.part == "association"]
    named = listed(on_covariates or [p.name for p in unbounded], 20)
    if on_covariates and len(on_covariates) < len(unbounded):
        named += " and intercepts"
    if all(p.part == "association" for p in unbounded):
        cause = "Empty cells make the association infinite, or leave it undetermined"
        remedy = "Merge sparse levels, simplify the association, or add a penalty"
    else:
        cause = "The data are separated, so the likelihood has no unique finite maximum"
        other = "oj.Ridge(1)" if firth else "oj.Firth()"
        remedy = "Merge sparse levels, drop those terms, or get finite estimates with "
        remedy += f"penalty={other}"
    return f"{cause}: there is no finite estimate for {named}. The other estimates stand. {remedy}."


def _singular(layout: Layout, solution: Solution) -> list[str]:
    """The warning, if any, for random effects whose covariance is singular."""
    effects, every = layout.likelihood.effects, names.names(layout)
    assert effects is not None
    if solution.point[np.array(effects.params)[effects.is_sd]].all():
        return []
    values, at_edge = solution.params, np.isnan(solution.se) & ~np.isnan(solution.params)
    edges = [f"{every[i]} is {values[i]:.0f}" for i in effects.params if at_edge[i]]
    what = ", ".join(edges) or "one random effect is a combination of the others"
    return [
        f"The maximum lies on the boundary, where {what}. The fit stands, but such an estimate has "
        'no standard error: use confint(method="profile"), or simplify the random effects.'
    ]


def of_laplace(layout: Layout, loglik: float, moves: np.ndarray) -> tuple[str, list[str]]:
    """The note on that approximation and any warning, from its errors, the second in SEs."""
    worst = int(abs(moves).argmax())
    name, size = names.names(layout)[worst], abs(moves[worst])
    note = (
        "These random effects are integrated by the Laplace approximation. Its estimated error "
        f"is {abs(loglik):.2g} in the log-likelihood, and at most {size:.2g} standard errors in an "
        "estimate."
    )
    warning = (
        f"The Laplace approximation makes {name} too {'small' if moves[worst] > 0 else 'large'}, "
        f"by about {size:.2g} standard errors, as groups have few informative rows. A model with "
        "one grouping factor, or two nested ones, is exact: consider fixed terms for the others."
    )
    return note, [warning] * bool(size > _LAPLACE_MATTERS)


def _no_maximum(collapsing: list[str], associations: list[str], effects: list[str]) -> str:
    cause = "Look for extreme covariate values, or simplify the model."
    if effects:
        cause = (
            f"The outcome hardly varies within groups, so {listed(effects, 20)} is too large to "
            "integrate over. Simplify the random effects, or fit one row per group."
        )
    if associations:
        cause = (
            f"The likelihood keeps rising as empty cells drive {listed(associations, 20)} towards "
            "infinity. Merge sparse levels, simplify the association, or add a penalty."
        )
    if collapsing:
        cause = (
            f"The likelihood keeps rising as {listed(collapsing, 20)} drives the scale of some "
            "rows towards zero. Drop those scale terms, or add penalty=oj.Ridge(strength)."
        )
    return (
        "The search did not reach a checked maximum, so the estimates are only its last point "
        f"and have no standard errors. {cause}"
    )
