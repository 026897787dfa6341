"""What the parameters of an analysis model stand for in a scenario's truth."""

from itertools import groupby

import numpy as np

from ordjax.design import formulas
from ordjax.design.layout import Layout
from ordjax.design.names import Parameter, parameters
from ordjax.fitting.fitted import Fitted
from ordjax.inference.odds import cut_effects
from ordjax.models import GlobalOdds


def true_values(truth: Fitted, layout: Layout) -> np.ndarray:
    """The true value of each parameter of an analysis model.

    That is the parameter of the same name, or else the true effect at its cut, or zero for an
    effect that the truth lacks. A slope stands for the effect at the first cut. The effect of
    another outcome, or one under another link, has no true value. Nor has one that is averaged over
    random effects, unless it is zero.
    """
    named = {_key(p): v for p, v in zip(truth.parameters, truth.finite_values, strict=True)}
    true_links = _links(truth.layout)
    effects = {
        (outcome, column): effect.at(truth.point)
        for part, outcome in enumerate(true_links)
        for column, effect in cut_effects(truth.layout, part, truth.kept).items()
    }
    relinked = {outcome for outcome, link in _links(layout).items() if link != true_links[outcome]}
    outcome_terms = _terms_reading(layout, set(true_links))

    values = []
    # The parameters of one column in one role follow each other, a cut at a time.
    for _, block in groupby(parameters(layout), lambda p: (p.part, p.role, p.term, p.column)):
        for cut, p in enumerate(block):
            if p.term in outcome_terms or p.part in relinked:
                values.append(np.nan)
            elif _key(p) in named:
                values.append(named[_key(p)])
            elif p.role == "effect":
                values.append(0 if p.label.startswith("sd(") else np.nan)
            elif p.part == "association":
                values.append(_association_value(truth, named, p))
            else:
                values.append(_margin_value(effects.get((p.part, p.column)), p.role, cut))
    averaged = averaged_parts(truth, layout)
    lost = np.array([p.part in averaged for p in parameters(layout)])
    return np.where(lost & ~(layout.likelihood.on_covariates & np.equal(values, 0)), np.nan, values)


def as_start(layout: Layout, true: np.ndarray) -> np.ndarray | None:
    """For `Job.solve`, if all the true values are known."""
    if not np.isfinite(true).all():
        return None
    effects = layout.likelihood.effects
    return (effects.from_reported(true) if effects else true)[None]


def averaged_parts(truth: Fitted, layout: Layout) -> set[str]:
    """The parts of an analysis model that lack one of the truth's random effects."""
    own = {_key(p) for p in parameters(layout)}
    parts = {
        p.part
        for p, value in zip(truth.parameters, truth.finite_values, strict=True)
        if p.role == "effect" and p.label.startswith("sd(") and value and _key(p) not in own
    }
    return parts | {"association"} if parts else parts


def _key(p: Parameter) -> tuple[str, str]:
    """The same in a model of one outcome as in one of two."""
    return p.part, p.label.replace(f"sd({p.part}:", "sd(") if p.role == "effect" else p.label


def _links(layout: Layout) -> dict[str, str]:
    return {o.name: m.link for o, m in zip(layout.outcomes, layout.model.margins, strict=True)}


def _terms_reading(layout: Layout, columns: set[str]) -> set[str]:
    terms = [term for coding in layout.codings for term in coding.side.terms]
    return {formulas.label(term) for term in terms if columns & formulas.names_read(term.factors)}


def _association_value(truth: Fitted, named: dict[tuple[str, str], float], p: Parameter) -> float:
    if p.is_intercept:
        if not (
            isinstance(truth.model, GlobalOdds) and truth.model.association.baseline == "constant"
        ):
            return np.nan
        return named[p.part, "Intercept"] if p.role == "intercept" else 0
    varies = any(part == p.part and label.startswith(f"{p.column}[") for part, label in named)
    return named.get((p.part, p.column), np.nan if varies else 0)


def _margin_value(effect: np.ndarray | None, role: str, cut: int) -> float:
    """`effect` is the column's true effect at each cut, if the truth has the column."""
    if effect is None:
        return 0
    by_role = {"slope": effect[0], "nominal": effect[cut], "trend": np.nan if np.ptp(effect) else 0}
    return by_role.get(role, 0)
