"""A solution's troubles, in words."""

from itertools import compress

import numpy as np

from ordjax.core.kinds import KINDS
from ordjax.design import names
from ordjax.design.layout import Layout
from ordjax.errors import listed
from ordjax.estimation.solution import BOUNDARY, NOT_CONVERGED, SEPARATED, Solution

_EXTREME_LOG_SCALE, _EXTREME_LOG_ODDS = 2, 10
"""Per typical deviation of a column. They only name the cause of a search's failure."""


def diagnose(layout: Layout, solution: Solution) -> list[str]:
    """What the user must be warned of. The solution is that of one data set."""
    if not (solution.status or solution.dropped.any() or solution.active.any()):
        return []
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
        messages.append(_separation(unbounded))
    if solution.status == NOT_CONVERGED:
        assert solution.standard is not None
        size = abs(solution.standard.params)
        scales = called(layout.likelihood.having("scale") & (size > _EXTREME_LOG_SCALE))
        associations = called(~layout.likelihood.marginal & (size > _EXTREME_LOG_ODDS))
        messages.append(_no_maximum(*([p.name for p in group] for group in (scales, associations))))
    if solution.active.any():
        active = list(compress(layout.parts, solution.active))
        at_fault = [p for p in parameters if p.part in active and _varies(p)]
        terms = listed(dict.fromkeys(_term_name(p, layout) for p in at_fault), 20)
        if solution.status == BOUNDARY or (solution.status == SEPARATED and solution.constrained):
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
    return messages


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


def _separation(unbounded: list[names.Parameter]) -> str:
    on_covariates = [p.name for p in unbounded if not p.is_intercept or p.part == "association"]
    named = listed(on_covariates or [p.name for p in unbounded], 20)
    if on_covariates and len(on_covariates) < len(unbounded):
        named += " and intercepts"
    if all(p.part == "association" for p in unbounded):
        cause = "Empty cells make the association infinite, or leave it undetermined"
        remedy = "Merge sparse levels, simplify the association, or add a penalty"
    else:
        cause = "The data are separated, so the likelihood has no unique finite maximum"
        remedy = (
            "Merge sparse levels, drop those terms, or get finite estimates with penalty=oj.Firth()"
        )
    return f"{cause}: there is no finite estimate for {named}. The other estimates stand. {remedy}."


def _no_maximum(collapsing: list[str], associations: list[str]) -> str:
    cause = "Look for extreme covariate values, or simplify the model."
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
