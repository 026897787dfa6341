"""Linear hypotheses written as text, such as "a - 2 * b = 1"."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection

import numpy as np
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize

from ordjax.errors import ModelError, choose

_SIDE = re.compile(r"(?:`[^`]*`|\([^)]*\)|\[[^]]*\]|[^=])+")
"""An equals sign inside backticks or brackets belongs to a name."""
_SCIENTIFIC = re.compile(r"[\d.]+[eE]\d*")
"""The start of a number such as 1e-3, which formulaic takes for a name."""


def equations(text: str) -> list[str]:
    """The hypotheses in a text: "a = b = 0" holds "a = 0" and "b = 0"."""
    *sides, last = [side.strip() for side in _SIDE.findall(text)] or [text]
    return [f"{side} = {last}" for side in sides] if len(sides) > 1 else [text]


def linear_hypothesis(text: str, names: Collection[str]) -> tuple[dict[str, float], float]:
    """The weight of each name that one equation has, and the value of their sum."""
    named: dict[str, int] = defaultdict(lambda: len(named) + 1)
    try:
        # With the spaces, a side that is left empty is found, and fails to parse.
        sides = [_as_python(side, names, named) for side in _SIDE.findall(f" {text} ")]
        with np.errstate(all="raise"):
            left, *right = (_form(side, np.eye(len(named) + 1)) for side in sides)
        constant, *weights = (left - sum(right)).tolist()
    except ModelError:
        raise
    except FormulaicError, ArithmeticError, SyntaxError, ValueError:
        raise ModelError(
            f'Cannot read {text!r} as a linear hypothesis, such as "age - `sex[T.M]` = 0". '
            "A name with a colon, a space or brackets goes in backticks."
        ) from None
    return dict(zip(named, weights, strict=True)), -constant


def _as_python(text: str, names: Collection[str], named: dict[str, int]) -> ast.expr:
    """An expression that is parsed and never run, with _1, _2 and so on for the `named`."""
    words = []
    for token in tokenize(text):
        word = token.token
        is_name = token.kind in (token.Kind.NAME, token.Kind.PYTHON)
        if is_name and (word in names or not _SCIENTIFIC.fullmatch(word)):
            choose("parameter", word, names)
            word = f"_{named[word]}"
        words.append(word)
    source = re.sub(r"(?<=[eE]) ([+-]) ", r"\1", " ".join(words))
    return ast.parse(source, mode="eval").body


def _form(node: ast.expr, unit: np.ndarray) -> np.ndarray:
    """An expression's constant, and then its weights. `unit` is an identity matrix of that size."""
    match node:
        case ast.Constant(int() | float() as number):
            return number * unit[0]
        case ast.Name(name):
            return unit[int(name[1:])]
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return _form(operand, unit) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left, operator, right):
            a, b = _form(left, unit), _form(right, unit)
            match operator:
                case ast.Add():
                    return a + b
                case ast.Sub():
                    return a - b
                case ast.Mult() if not a[1:].any():
                    return a[0] * b
                case ast.Mult() if not b[1:].any():
                    return a * b[0]
                case ast.Div() if not b[1:].any():
                    return a / b[0]
    raise ValueError("not linear")
