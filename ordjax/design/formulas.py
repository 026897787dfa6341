"""A model's formulas, parsed into terms and the columns that they need."""

import ast
import builtins
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import Factor, Term
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names
from formulaic.utils.constraints import LinearConstraints

from ordjax.core.kinds import default_scores
from ordjax.errors import ModelError, choose
from ordjax.models import Association, Cumulative, GlobalOdds, Model

ONE = Term([Factor("1", eval_method="literal")])
"""The intercept."""
_FORMULA = re.compile(r"\s*(?:`([^`]+)`|([^~`()+*|:]*[^~`()+*|:\s]))\s*~(.*)", re.DOTALL)
"""An outcome with or without backticks, and the right-hand side."""


class Side(NamedTuple):
    """The terms of one linear predictor, which are coded together."""

    terms: tuple[Term, ...]
    scored: tuple[tuple[str, tuple[Term, ...]], ...] = ()
    """The terms of each kind that adds to a slope."""
    nominal: tuple[Term, ...] = ()
    offsets: tuple[Term, ...] = ()

    @property
    def factors(self) -> list[Factor]:
        return [factor for term in self.terms + self.offsets for factor in term.factors]


class Parsed(NamedTuple):
    outcomes: tuple[str, ...]
    sides: tuple[Side, ...]
    """Each margin's location and scale, then the association if there is one."""
    notes: tuple[str, ...]


def parse(model: Model, unused: tuple[str, ...]) -> Parsed:
    """`unused` are the columns that a "." in a formula may stand for, outcomes aside."""
    has_dot = re.search(r"[~+( ]\.(?![\w.])", repr(model))
    return _parse(model, unused if has_dot else ())


@lru_cache(256)
def _parse(model: Model, columns: tuple[str, ...]) -> Parsed:
    halves = [_halves(margin.formula) for margin in model.margins]
    outcomes = tuple(outcome for outcome, _ in halves)
    if len(set(outcomes)) < len(outcomes):
        raise ModelError(
            f"Both margins have the outcome {outcomes[0]!r}. Name two different columns."
        )
    columns = tuple(name for name in columns if name not in outcomes)
    sides, notes = [], []
    for margin, (_, right) in zip(model.margins, halves, strict=True):
        sides += [_side(right, margin, columns), _side(margin.scale or "1", None, columns)]
        if ONE not in _terms(right, columns):
            notes.append(
                f"The intercepts stay in the model, although {margin.formula!r} removes them."
            )
    if isinstance(model, GlobalOdds):
        right = model.association.formula.strip().removeprefix("~")
        if ONE not in _terms(right, columns):
            raise ModelError(
                f"The association always has a baseline: drop the 0 or -1 from {right!r}."
            )
        sides.append(_side(right, model.association, columns))
    covariates = names_read(factor for side in sides for factor in side.factors)
    for name in outcomes:
        if name in covariates:
            raise ModelError(
                f"The outcome {name!r} is also a covariate. Remove it from the right-hand side."
            )
    return Parsed(outcomes, tuple(sides), tuple(notes))


def _halves(formula: str) -> tuple[str, str]:
    found = _FORMULA.fullmatch(formula)
    if not found:
        raise ModelError(
            f"The formula {formula!r} must name one outcome column and its covariates, as in "
            '"grade ~ age". '
            "Compute a derived outcome as a column first; for two outcomes, use oj.GlobalOdds."
        )
    return found[1] or found[2], found[3]


def _terms(text: str, columns: tuple[str, ...] = (), ordering: Any = "degree") -> tuple[Term, ...]:
    parser = DefaultFormulaParser(feature_flags=set())
    try:
        context = {"__formulaic_variables_available__": columns}
        formula: Any = Formula(text, _parser=parser, _ordering=ordering, _context=context)
    except (FormulaicError, SyntaxError) as error:
        reason = str(error).split("\n")[0]
        raise ModelError(
            f"Cannot read the terms {text.strip()!r}: {reason} Put a column name with spaces or "
            "symbols in backticks. Random effects such as (1 | id) are not supported: see cluster=."
        ) from None
    return tuple(formula)


def term_named(text: str) -> Term:
    """The one term that a text stands for."""
    terms = [term for term in _terms(text) if term != ONE]
    if len(terms) != 1:
        raise ModelError(f"{text!r} must be a single term.")
    return terms[0]


def linear_hypothesis(text: str, names: list[str]) -> tuple[Any, float]:
    """The weights of the names, and the value, in a text such as "a - 2 * b = 1"."""
    try:
        parsed = LinearConstraints.from_spec(text, variable_names=names)
        (weights,), (value,) = parsed.constraint_matrix, parsed.constraint_values
    except KeyError as error:
        choose("parameter", error.args[0], names)
    except (FormulaicError, ValueError, RuntimeError):
        raise ModelError(
            f'Cannot read {text!r} as one linear hypothesis, such as "age - `sex[T.M]` = 0". '
            "A name with a colon, a space or brackets goes in backticks."
        ) from None
    return weights, value


def _side(text: str, part: Cumulative | Association | None, columns: tuple[str, ...]) -> Side:
    def named(text: str | None, ordering: str = "degree") -> list[Term]:
        terms = _terms(text.strip().removeprefix("~"), columns, ordering) if text else ()
        return [term for term in terms if term != ONE]

    main = named(text)
    scored = {role: tuple(named(getattr(part, role, None), "none")) for role in default_scores()}
    trend = [term for terms in scored.values() for term in terms]
    nominal = named(getattr(part, "nominal", None))
    if both := [term for term in trend if term in nominal]:
        raise ModelError(
            f"{label(both[0])!r} is both a trend and a nominal term. A nominal term holds any "
            "trend: keep one."
        )
    offsets = [term for term in main if part and len(term.factors) == 1 and _is_offset(term)]
    distinct = dict.fromkeys(term for term in main + trend + nominal if term not in offsets)
    terms = sorted(distinct, key=lambda term: term.degree)
    if misplaced := [term for term in terms + trend + nominal if _is_offset(term)]:
        raise ModelError(
            f"{label(misplaced[0])!r}: an offset must be a term of its own in the main formula."
        )
    return Side(tuple(terms), tuple(scored.items()), tuple(nominal), tuple(offsets))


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


@lru_cache(4096)
def names_in(expression: str, lookup: bool) -> tuple[str, ...]:
    """The names that a factor reads. formulaic's own list misses the x in center(x)."""
    if lookup:
        return (expression,)
    aliases: dict[str, str] = {}
    nodes = list(ast.walk(ast.parse(sanitize_variable_names(expression, {}, aliases), mode="eval")))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    functions = {call.func for call in calls}
    names = [node for node in nodes if isinstance(node, ast.Name) and node not in functions]
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    plain = [aliases.get(node.id, node.id) for node in names if node.id not in local]
    quoted = [ast.literal_eval(c.args[0]) for c in calls if getattr(c.func, "id", "") == "Q"]
    return tuple(dict.fromkeys(plain + quoted))


def variables(sides: tuple[Side, ...], available: Any) -> dict[str, bool]:
    """The columns that the sides read, and for each whether it appears only inside C()."""
    found: dict[str, bool] = {}
    for factor in (factor for side in sides for factor in side.factors):
        inside_c = not is_lookup(factor) and factor.expr.startswith("C(")
        for name in names_in(factor.expr, is_lookup(factor)):
            predefined = name in TRANSFORMS or hasattr(builtins, name)
            if is_lookup(factor) or name in available or not predefined:
                found[name] = found.get(name, True) and inside_c
    return found
