"""What the parameters of an analysis model stand for in a scenario's truth."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from ordjax.design import formulas
from ordjax.design.design import Design
from ordjax.design.layout import Layout
from ordjax.design.names import Parameter, parameters
from ordjax.fitting.fitted import Fitted
from ordjax.inference.differences import CutEffects
from ordjax.inference.odds import cut_effects
from ordjax.models import GlobalOdds
from ordjax.simulation.recoding import Recoding


class TrueValues(NamedTuple):
    values: np.ndarray
    named_parts: set[str]
    """Those that cannot equal the truth's, but have its coding."""


def true_values(truth: Fitted, design: Design) -> TrueValues:
    """The true value of each parameter of an analysis model, given on some of a scenario's rows.

    Where a part can equal the truth's, they are the values at which it does. Else they go
    `_by_name`, if it has the truth's coding. The effect of another outcome, or one under another
    link or order of the levels, has no true value. Nor has one that is averaged over random
    effects, unless it is zero.
    """
    layout, recoding, named_parts = design.layout, Recoding(truth, design), set()
    values, every = _by_name(truth, layout), parameters(layout)
    parts, unlike = np.array([p.part for p in every]), _unlike(truth.layout, layout)
    is_sd = np.array([p.role == "effect" and p.label.startswith("sd(") for p in every])
    for part in set(parts.tolist()) - unlike:
        if (exact := recoding.exact(part)) is not None:
            positions, found = list(exact[0]), np.array(list(exact[0].values()))
            stated = np.isclose(found, values[positions], 1e-8, 0)  # These have no rounding.
            if not stated[np.less(positions, layout.folded)].all():
                values[: layout.folded] = np.nan  # Only a few of many intercepts are solved for.
            values[positions] = np.where(stated, values[positions], found)
            values[is_sd & (parts == part)] *= exact[1]
        elif recoding.is_recoded(part):
            unlike.add(part)
        else:
            named_parts.add(part)
    averaged = averaged_parts(truth, layout)
    of_outcomes = _terms_reading(layout, {outcome.name for outcome in truth.layout.outcomes})
    lost = np.isin(parts, list(averaged)) & ~(layout.likelihood.on_covariates & (values == 0))
    lost |= [p.term in of_outcomes or p.part in unlike for p in every]
    return TrueValues(np.where(lost | ~recoding.kept, np.nan, values), named_parts - averaged)


def _by_name(truth: Fitted, layout: Layout) -> np.ndarray:
    """The parameter of the same name, or else the true effect at its cut, or else zero.

    A slope stands for the effect at the first cut. A column that could stand in for a true one that
    the model lacks has no value, and neither has a trend with other scores.
    """
    named = {_key(p): v for p, v in zip(truth.parameters, truth.finite_values, strict=True)}
    effects, own_effects = _effects(truth.layout, truth.kept), _effects(layout, None)
    stand_ins = _stand_ins(truth, layout)
    values = []
    # The parameters of one column in one role follow each other, a cut at a time.
    for _, block in groupby(parameters(layout), lambda p: (p.part, p.role, p.term, p.column)):
        for cut, p in enumerate(block):
            effect, own = effects.get((p.part, p.column)), own_effects.get((p.part, p.column))
            rescored = (
                p.role == "trend"
                and effect
                and own
                and not np.array_equal(effect.weights, own.weights)
            )
            if _key(p) in named and not rescored:
                values.append(named[_key(p)])
            elif p.role == "effect":
                values.append(0 if p.label.startswith("sd(") else np.nan)
            elif effect is None and (p.part, p.term) in stand_ins:
                values.append(np.nan)
            elif p.part == "association":
                values.append(_association_value(truth, named, p))
            else:
                values.append(_margin_value(effect and effect.at(truth.point), p.role, cut))
    return np.array(values, float)


def _effects(layout: Layout, kept: np.ndarray | None) -> dict[tuple[str, str], CutEffects]:
    return {
        (outcome.name, column): effect
        for part, outcome in enumerate(layout.outcomes)
        for column, effect in cut_effects(layout, part, kept).items()
    }


def _stand_ins(truth: Fitted, layout: Layout) -> set[tuple[str, str]]:
    """Each part's terms that share a variable with a true effect that it lacks."""
    own = {(p.part, p.column) for p in parameters(layout)}
    each = zip(truth.parameters, truth.finite_values, strict=True)
    lacking = {(p.part, p.term) for p, value in each if value and (p.part, p.column) not in own}
    variables = _variables(truth.layout)
    return {
        (part, term)
        for part, true_term in lacking
        for term in _terms_reading(layout, variables.get(true_term, set()))
    }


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


def _unlike(truth: Layout, layout: Layout) -> set[str]:
    """The parts of an analysis model whose link or order of levels is not the truth's."""
    true, own = (
        {
            o.name: (m.link, o.levels.tolist())
            for o, m in zip(each.outcomes, each.model.margins, strict=True)
        }
        for each in (truth, layout)
    )
    reordered = any(true[name][1] != levels for name, (_, levels) in own.items())
    if list(true) != list(own):  # With the outcomes swapped, so are the association's cuts.
        associations = (each.likelihood.association for each in (truth, layout))
        reordered |= any(each.varies for each in associations if each)
    return {name for name in own if own[name] != true[name]} | (
        {"association"} if reordered else set()
    )


def _variables(layout: Layout) -> dict[str, set[str]]:
    terms = [term for coding in layout.codings for term in coding.side.terms]
    return {formulas.label(term): formulas.names_read(term.factors) for term in terms}


def _terms_reading(layout: Layout, columns: set[str]) -> set[str]:
    return {term for term, variables in _variables(layout).items() if columns & variables}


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
