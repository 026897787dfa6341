"""Which parameters a term's name stands for. It is the same in every call."""

from collections import defaultdict
from itertools import compress

import numpy as np

from ordjax.core.kinds import KINDS
from ordjax.design.formulas import label, names_read
from ordjax.design.layout import Layout
from ordjax.design.names import Parameter, parameters
from ordjax.errors import choose, warn


def term_masks(layout: Layout) -> dict[tuple[str, str], np.ndarray]:
    """The parameters of each part's terms, trend and nominal ones included.

    A scale term is apart from its namesake, as "x[scale]".
    """
    every = parameters(layout)
    masks: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(len(every), bool))
    for i, parameter in enumerate(every):
        if not parameter.is_intercept and parameter.role != "effect":
            masks[parameter.part, parameter.tested_as][i] = True
    return dict(masks)


def term_mask(layout: Layout, term: str, part: str | None = None) -> np.ndarray:
    """The parameters of a term as `term_masks` names it, in one part or in every part.

    "x[trend]" is a term's trend alone, and "y:x" is x in the part y. A variable that is not a term
    stands for all the terms that read it.
    """
    if part is not None:
        layout.part(part, association=True)  # Refuses a part that the model lacks.
    names = _names(layout, part, term)
    known = list(dict.fromkeys(name for each in names for name in each))
    if term not in known:  # b:a is a:b.
        factors = set(str(term).split(":"))
        term = next((name for name in known if set(name.split(":")) == factors), term)
    choose("term", term, known)
    return np.array([term in each for each in names])


def parameters_named(layout: Layout, name: str, kept: np.ndarray) -> list[str]:
    """The `kept` parameters that a term's or a variable's name stands for. Else just that name."""
    each = zip(parameters(layout), _names(layout, None, name), kept, strict=True)
    return [p.name for p, names, is_kept in each if is_kept and name in names] or [name]


def _names(layout: Layout, part: str | None, wanted: str) -> list[tuple[str, ...]]:
    """What each parameter goes by. Its variables count in the parts that lack the `wanted` term."""
    every = parameters(layout)
    terms = (term for coding in layout.codings for term in coding.side.terms)
    variables = {label(term): sorted(names_read(term.factors)) for term in terms}
    with_term = {p.part for p in every if wanted in _names_of(p)}

    def names(p: Parameter) -> tuple[str, ...]:
        others = () if p.part in with_term else variables.get(p.term, ())
        return sum((_names_of(p._replace(term=name)) for name in others), _names_of(p))

    return [names(p) if part in (None, p.part) else () for p in every]


def narrowest_term(parameter: Parameter) -> str:
    """The name that tests a trend by itself, and any other parameter with its term."""
    return parameter.term + KINDS[parameter.role].suffix


def inside_interactions(layout: Layout) -> set[tuple[str, str]]:
    """The keys of `term_masks` whose term is a part of another."""
    parts = [(o.name, suffix) for o in layout.outcomes for suffix in ("", KINDS["scale"].suffix)]
    sides = zip([*parts, ("association", "")], layout.codings, strict=False)
    return {
        (part, label(term) + suffix)
        for (part, suffix), coding in sides
        for term in coding.side.terms
        if any(set(term.factors) < set(other.factors) for other in coding.side.terms)
    }


def warn_of_margins(layout: Layout, tested: np.ndarray) -> None:
    """Warn if a term is tested without the interactions that it is in."""
    keys = {(p.part, p.tested_as) for p in compress(parameters(layout), tested)}
    if len({term for _, term in keys}) == 1 and keys & inside_interactions(layout):
        warn(
            f"{keys.pop()[1]!r} is also in an interaction, so it is tested only where the other "
            "variables are zero or at their reference level. Centre or relevel them to move that."
        )


def _names_of(parameter: Parameter) -> tuple[str, ...]:
    if parameter.is_intercept or parameter.role == "effect":
        return ()
    names = [parameter.tested_as, narrowest_term(parameter)]
    if KINDS[parameter.role].suffix:  # One column's trend or scale can be named too.
        names.append(parameter.label)
    return *names, *(f"{parameter.part}:{name}" for name in names)
