"""The right-hand side of a formula, expanded into terms by formulaic."""

import re
from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
from formulaic.parser.types import Factor, Operator, OrderedSet, Term, Token
from formulaic.parser.utils import merge_operator_tokens

from ordjax.design import limits
from ordjax.design.expressions import alias, aliased, check_arithmetic, check_functions, unaliased
from ordjax.errors import ModelError


def parse_terms(text: str, columns: Sequence[str] = ()) -> tuple[list[Term], bool]:
    """The terms in the order written, and whether the intercept is kept. "." is the `columns`."""
    check_functions(text)
    parser = _Parser(_Operators(), include_intercept=False, feature_flags=_Parser.FeatureFlags.NONE)
    context = {
        "__formulaic_variables_available__": [alias(name) for name in columns],
        "__formulaic_variables_used_lhs__": [],
    }
    try:
        parsed = parser.get_terms(aliased(text), context=context).root
    except (FormulaicError, SyntaxError) as error:
        reason = unaliased(str(error).split("\n")[0])
        raise ModelError(
            f"Cannot read the terms {text.strip()!r}: {reason} Put a column name with spaces or "
            "symbols in backticks, and arithmetic inside I(). Random effects go in the "
            "main formula, in brackets: (1 | id)."
        ) from None
    terms = [[_restored(factor) for factor in term.factors] for term in parsed if term.degree]
    check_factors_differ(factor for factors in terms for factor in factors)
    return list(map(Term, terms)), len(terms) < len(parsed)


def check_factors_differ(factors: Iterable[Factor]) -> None:
    """Refuse a column that is named like an expression beside it."""
    methods: dict[str, Factor.EvalMethod] = {}
    for factor in factors:
        if methods.setdefault(factor.expr, factor.eval_method) is not factor.eval_method:
            raise ModelError(
                f"{factor.expr!r} is both a column and an expression in the formula. Rename the "
                "column."
            )


def _restored(factor: Factor) -> Factor:
    """The factor with its columns' own names."""
    if factor.eval_method is not Factor.EvalMethod.PYTHON:
        return Factor(unaliased(factor.expr), eval_method=factor.eval_method)
    expression = unaliased(factor.expr, "`")
    check_arithmetic(expression)
    return Factor(expression, eval_method=factor.eval_method)


class _Parser(DefaultFormulaParser):
    """Gives a column one alias, whether it is written bare, in backticks or as ".".

    It also adds the intercept. In doing that, formulaic would run any calls on the left of a ~,
    and parsing must run nothing: a saved model's terms are checked only afterwards.
    """

    def get_tokens_from_formula(
        self, formula: str, *, context: MutableMapping[str, Any]
    ) -> list[Token]:
        tokens = list(super().get_tokens_from_formula(formula, context=context))
        for token in tokens:
            if token.kind is Token.Kind.NAME:
                token.token = alias(unaliased(token.token))
        one, plus = Token("1", kind=Token.Kind.VALUE), Token("+", kind=Token.Kind.OPERATOR)
        return list(merge_operator_tokens([one, plus, *tokens], {"+", "-"})) if tokens else [one]


class _Operators(DefaultOperatorResolver):
    """Refuses to cross a term with itself, which would leave it as it is and lose its square."""

    @property
    def operators(self) -> list[Operator]:
        crossing = {"**": _power, "^": _power, "*": _with_margins, ":": _crossed}
        return [
            Operator(
                default.symbol,
                arity=2,
                precedence=default.precedence,
                associativity=default.associativity,
                to_terms=crossing[default.symbol],
            )
            if default.symbol in crossing
            else default
            for default in super().operators
        ]


def _crossed(left: OrderedSet[Term], right: OrderedSet[Term]) -> OrderedSet[Term]:
    """left:right."""
    if len(left) == 1 and list(left) == list(right):
        raise _lost_power(left, "2")
    crossed: dict[Term, None] = {}
    for first in left:
        crossed.update(dict.fromkeys(first * second for second in right))
        limits.check_terms(len(crossed))
    return OrderedSet(crossed)


def _with_margins(left: OrderedSet[Term], right: OrderedSet[Term]) -> OrderedSet[Term]:
    """left * right."""
    return OrderedSet([*left, *right, *_crossed(left, right)])


def _power(base: OrderedSet[Term], exponent: OrderedSet[Term]) -> OrderedSet[Term]:
    """base**exponent: the terms of the base, and their interactions up to that order."""
    order = _written(exponent)
    if len(base) == 1:
        raise _lost_power(base, order)
    if not order.isdecimal() or int(order) < 1:
        raise ModelError(
            f"({_written(base)})**k is the interactions up to order k, a whole number from 1. "
            "For a power of the sum, put it inside I()."
        )
    terms = base
    for _ in range(min(int(order), len(base)) - 1):
        terms = _crossed(terms, base)
    return terms


def _lost_power(base: OrderedSet[Term], exponent: str) -> ModelError:
    x = _written(base)
    x = f"({x})" if " * " in x else x
    return ModelError(
        f"In a formula, **, ^, * and : make interactions, and {x} crossed with itself is just {x}. "
        f"For a power, write I({x}**{exponent}); for a polynomial, poly({x}, degree)."
    )


def _written(terms: Iterable[Term]) -> str:
    """The terms as arithmetic."""
    text = " + ".join(" * ".join(factor.expr for factor in term.factors) for term in terms)
    return re.sub(r"`([^\W\d]\w*)`", r"\1", unaliased(text, "`"))
