"""A fitted model, written out as formulas and equations."""

from collections.abc import Sequence

import numpy as np

from ordjax.core.kinds import KINDS
from ordjax.design.names import cut_names
from ordjax.design.outcomes import Outcome
from ordjax.fitting.fitted import Fitted
from ordjax.models import GlobalOdds

_ASSOCIATION_SYMBOLS = {"slope": "x'beta", "nominal": "x'delta_ij"}
_BASELINES = {
    "constant": "alpha",
    "trend": "alpha + gamma v_i w_j",
    "additive": "alpha + row_i + column_j",
    "free": "alpha_ij",
}


def equations(fit: Fitted) -> list[str]:
    lines = [line for part in range(len(fit.layout.outcomes)) for line in _margin(fit, part)]
    if isinstance(fit.model, GlobalOdds) and fit.likelihood.association is not None:
        roles = {term.role for term in fit.likelihood.association.terms}
        symbols = [_BASELINES[fit.model.association.baseline]]
        symbols += [symbol for role, symbol in _ASSOCIATION_SYMBOLS.items() if role in roles]
        lines.append(f"association ~ {fit.model.association.formula.strip(' ~')}")
        lines.append(f"  log global odds ratio = {' + '.join(symbols)}")
        if fit.model.association.baseline == "trend":
            stated = fit.model.association.scores or ()
            v, w = [", ".join(f"{s:g}" for s in each) for each in stated] or ["1, 2, ..."] * 2
            lines.append(f"  Scores v_i: {v}; w_j: {w}")
    elif len(fit.layout.outcomes) == 2:
        lines.append("The outcomes are independent, given the covariates")
    return lines


def slope_places(fit: Fitted) -> dict[tuple[str, str], str]:
    """For each part and trend column, where its effect equals its slope: where the score is 0."""
    places = {}
    for margin, outcome in zip(fit.likelihood.margins, fit.layout.outcomes, strict=True):
        for term in (term for term in margin.location.terms if term.role == "trend"):
            zeros = np.flatnonzero(term.scores[0] == 0)
            place = cut_names(outcome.levels)[zeros[0]] if len(zeros) else "score 0"
            for column in term.columns or ():
                places[outcome.name, fit.layout.sources[column].name] = place
    return places


def _margin(fit: Fitted, part: int) -> list[str]:
    margin, outcome = fit.likelihood.margins[part], fit.layout.outcomes[part]
    roles = {term.role for term in margin.location.terms}
    right = " + ".join(kind.symbol for role, kind in KINDS.items() if role in roles)
    if margin.location.offset is not None:
        right += " + offset"
    if margin.scale is not None:
        right = f"({right}) / exp(z'zeta)"
    probability = f"P({outcome.name} >= level i+1)"
    spelled_out = {
        "cloglog": f"-log(-log {probability})",
        "loglog": f"log(-log(1 - {probability}))",
    }
    left = spelled_out.get(margin.link, f"{margin.link} {probability}")
    lines = [
        fit.model.margins[part].formula.strip(),
        f"  {left} = {right}",
        f"  Levels: {in_order(outcome)}",
    ]
    for term in margin.location.terms:
        if term.role == "trend":
            names = dict.fromkeys(fit.layout.sources[column].term for column in term.columns or ())
            scores = [f"{score:g}" for score in term.scores[0]]
            lines.append(f"  Scores t_i of {', '.join(names)}: {_abridged(scores, ', ')}")
    if "effect" in roles:
        lines.append("  b holds the normal random effects of a row's groups, and w their columns")
    if "trend" in roles:
        lines.append("  A trend term's slope is its effect where t_i is 0")
    return lines


def in_order(outcome: Outcome) -> str:
    return _abridged(outcome.levels.tolist(), " < ")


def _abridged(values: Sequence[object], separator: str) -> str:
    if len(values) > 12:
        values = [*values[:3], f"... ({len(values):,} in all) ...", *values[-2:]]
    return separator.join(map(str, values))
