"""A model's formulas, parsed into terms and the columns that they need."""

import builtins
import re
from collections import Counter
from collections.abc import Container, Iterable
from functools import lru_cache
from typing import NamedTuple

from formulaic.parser.types import Factor, Term
from formulaic.transforms import TRANSFORMS

from ordjax.core.kinds import default_scores
from ordjax.design.bars import Bar, without_bars
from ordjax.design.expressions import columns_read
from ordjax.design.term_parser import check_factors_differ, parse_terms
from ordjax.errors import ModelError
from ordjax.models import Association, Cumulative, GlobalOdds, Model

_FORMULA = re.compile(r"\s*(?:`([^`]+)`|([^~`()+*|:]*[^~`()+*|:\s]))\s*~(.*)", re.DOTALL)
"""An outcome with or without backticks, and the right-hand side."""


class Side(NamedTuple):
    """The terms of one linear predictor, which are coded together."""

    terms: tuple[Term, ...]
    scored: tuple[tuple[str, tuple[Term, ...]], ...] = ()
    """The terms of each kind that adds to a slope."""
    nominal: tuple[Term, ...] = ()
    offsets: tuple[Term, ...] = ()
    bar: Bar | None = None
    """If its terms are random slopes."""

    @property
    def factors(self) -> list[Factor]:
        return [factor for term in self.terms + self.offsets for factor in term.factors]

    def margins(self, term: Term) -> list[Term]:
        """Its terms in some but not all of an interaction's variables, however transformed."""

        def read(term: Term) -> set[str]:
            return set(variables((Side((term,)),), ()))

        whole = read(term)
        return [each for each in self.terms if len(whole) > 1 and set() < read(each) < whole]


class Parsed(NamedTuple):
    outcomes: tuple[str, ...]
    sides: tuple[Side, ...]
    """Each margin's location and scale, then any association, then any bars."""
    notes: tuple[str, ...]

    @property
    def grouping(self) -> list[str]:
        """The columns that identify the groups of random effects."""
        return list(dict.fromkeys(name for s in self.sides if s.bar for name in s.bar.factor))


def parse(model: Model, unused: tuple[str, ...]) -> Parsed:
    """`unused` are the columns that a "." in a formula may stand for, outcomes aside."""
    parts = [*model.margins, model.association] if isinstance(model, GlobalOdds) else [model]
    texts = [value for part in parts for value in vars(part).values() if isinstance(value, str)]
    # Without a ".", one parse serves every frame.
    return _parse(model, unused if "." in "".join(texts) else ())


@lru_cache(256)
def _parse(model: Model, columns: tuple[str, ...]) -> Parsed:
    halves = [_halves(margin.formula) for margin in model.margins]
    outcomes = tuple(outcome for outcome, _ in halves)
    if len(set(outcomes)) < len(outcomes):
        raise ModelError(
            f"Both margins have the outcome {outcomes[0]!r}. Name two different columns."
        )
    rights, bars = zip(
        *(without_bars(right, i) for i, (_, right) in enumerate(halves)), strict=True
    )
    random = [Side(tuple(terms), bar=bar) for each in bars for bar, terms in each]
    grouping = {name for side in random if side.bar for name in side.bar.factor}
    columns = tuple(name for name in columns if name not in (*outcomes, *grouping))
    sides, notes = [], []
    for margin, right in zip(model.margins, rights, strict=True):
        sides += [_side(right, margin, columns), _side(margin.scale or "1", None, columns)]
        if not parse_terms(right, columns)[1]:
            notes.append(
                f"The intercepts stay in the model, although {margin.formula!r} removes them."
            )
    if isinstance(model, GlobalOdds):
        right = model.association.formula.strip().removeprefix("~")
        if not parse_terms(right, columns)[1]:
            raise ModelError(
                f"The association always has a baseline: drop the 0 or -1 from {right!r}. For "
                "independent outcomes, pass association=None."
            )
        sides.append(_side(right, model.association, columns))
    sides += random
    covariates = grouping | names_read(factor for side in sides for factor in side.factors)
    for name in outcomes:
        if name in covariates:
            raise ModelError(
                f"The outcome {name!r} is also a covariate. Remove it from the right-hand side."
            )
    return Parsed(outcomes, tuple(sides), tuple(notes))


def _halves(formula: str) -> tuple[str, str]:
    halves = _FORMULA.fullmatch(formula)
    if not halves:
        raise ModelError(
            f"The formula {formula!r} must name one outcome column and its covariates, as in "
            '"grade ~ age". '
            "Compute a derived outcome as a column first; for two outcomes, use oj.GlobalOdds."
        )
    return halves[1] or halves[2], halves[3]


def term_named(text: str) -> Term:
    """The one term that a text stands for."""
    terms = parse_terms(text)[0]
    if len(terms) != 1:
        raise ModelError(f"{text!r} must be a single term.")
    return terms[0]


def _side(text: str, part: Cumulative | Association | None, columns: tuple[str, ...]) -> Side:
    def named(text: str | None) -> list[Term]:
        return parse_terms(text.strip().removeprefix("~"), columns)[0] if text else []

    main = sorted(named(text), key=_degree)
    scored = {role: tuple(named(getattr(part, role, None))) for role in default_scores()}
    trend = [term for terms in scored.values() for term in terms]
    nominal = sorted(named(getattr(part, "nominal", None)), key=_degree)
    check_factors_differ(factor for term in main + trend + nominal for factor in term.factors)
    if both := [term for term in trend if term in nominal]:
        raise ModelError(
            f"{label(both[0])!r} is both a trend and a nominal term. A nominal term holds any "
            "trend: keep one."
        )
    offsets = [term for term in main if part and len(term.factors) == 1 and _is_offset(term)]
    distinct = dict.fromkeys(term for term in main + trend + nominal if term not in offsets)
    terms = sorted(distinct, key=_degree)
    check_names_differ(map(label, terms), "terms")
    if misplaced := [term for term in terms + trend + nominal if _is_offset(term)]:
        raise ModelError(
            f"{label(misplaced[0])!r}: an offset must be a term of its own in the main formula."
        )
    return Side(tuple(terms), tuple(scored.items()), tuple(nominal), tuple(offsets))


def check_names_differ(names: Iterable[str], what: str) -> None:
    """Refuse two terms or coded columns of one name, such as a:b and a column `a:b`."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ModelError(
                f"{count} {what} are named {name!r}. Rename the column or level that gives one of "
                "them that name."
            )


def _degree(term: Term) -> int:
    return term.degree


def _is_offset(term: Term) -> bool:
    return any(
        not is_lookup(factor) and factor.expr.startswith("offset(") for factor in term.factors
    )


def label(term: Term) -> str:
    return ":".join(factor.expr for factor in term.factors)


def is_lookup(factor: Factor) -> bool:
    """Is the factor just a column's name?"""
    return factor.eval_method is Factor.EvalMethod.LOOKUP


def names_read(factors: Iterable[Factor]) -> set[str]:
    return {name for factor in factors for name in names_in(factor.expr, is_lookup(factor))}


def names_in(expression: str, lookup: bool) -> tuple[str, ...]:
    """The names that a factor reads."""
    return (expression,) if lookup else columns_read(expression)


def variables(sides: tuple[Side, ...], available: Container[str]) -> dict[str, bool]:
    """The columns that the sides read, and for each whether it appears only inside C()."""
    only_in_c: dict[str, bool] = {}
    for factor in (factor for side in sides for factor in side.factors):
        inside_c = not is_lookup(factor) and factor.expr.startswith("C(")
        for name in names_in(factor.expr, is_lookup(factor)):
            predefined = name in TRANSFORMS or hasattr(builtins, name)
            if is_lookup(factor) or name in available or not predefined:
                only_in_c[name] = only_in_c.get(name, True) and inside_c
    return only_in_c
