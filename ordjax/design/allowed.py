"""What the terms of a saved model may say. formulaic evaluates them as Python."""

import ast
from collections.abc import Collection, Iterable

import numpy as np
from formulaic.parser.types import Factor

from ordjax.design.expressions import alias, unaliased, with_aliases
from ordjax.design.formulas import Side
from ordjax.errors import ModelError

LEARNING = ("bs", "cc", "cr", "cs", "center", "poly", "scale", "standardize")
"""The transforms that remember something of the fitted rows."""
_PLAIN = "C I Q offset abs exp exp2 log log10 log2"
_NUMPY = (
    "abs absolute arccos arcsin arcsinh arctan cbrt ceil clip cos cosh digitize exp exp2 expm1 "
    "floor isin log log10 log1p log2 logical_and logical_not logical_or maximum minimum mod power "
    "round sign sin sinh sqrt square tan tanh where"
)
_CONTRASTS = {
    *(f"contr.{name}" for name in ("SAS", "custom", "diff", "helmert", "poly", "sum", "treatment")),
    *("Diff", "Helmert", "Poly", "Sum", "Treatment"),
}
FUNCTIONS = {*LEARNING, *_PLAIN.split(), *_CONTRASTS, *(f"np.{name}" for name in _NUMPY.split())}
"""None looks at other rows, so a saved model codes new rows as the fit would."""
_CONSTANTS = {"np.e", "np.inf", "np.pi", *_CONTRASTS}


def check_allowed(sides: Iterable[Side], columns: Collection[str]) -> None:
    """Refuse any term that is more than columns, constants, operators and the `FUNCTIONS`."""
    factors = (factor for side in sides for factor in side.factors)
    check_expressions(
        [f.expr for f in factors if f.eval_method is Factor.EvalMethod.PYTHON], columns
    )


def check_expressions(expressions: Iterable[str], columns: Collection[str]) -> None:
    known = {*_CONSTANTS, *map(alias, columns)}
    for expression in expressions:
        # This is the very text that would be evaluated.
        tree = ast.parse(with_aliases(expression, columns), mode="eval")
        if (fault := _fault(tree.body, known)) is not None:
            raise ModelError(
                f"A saved model cannot have the term {expression!r}, because of "
                f"{unaliased(ast.unparse(fault))}. Its terms may use only columns, operators and "
                "the transforms that the manual lists under Saved models, so that opening a file "
                "runs no code. Compute that term as a column, and fit again."
            )


def _fault(node: ast.AST, known: set[str]) -> ast.AST | None:
    """The first part of an expression that is not allowed."""
    parts: list[ast.AST]
    match node:
        case ast.Name() | ast.Attribute() if ast.unparse(node) in known:
            return None
        case ast.Constant(int() | float() | None):
            return None
        case ast.Constant(str(text)) if "`" not in text:
            return None
        case ast.List(items) | ast.Tuple(items):
            parts = [*items]
        case ast.Dict(keys, values) if all(keys):
            parts = [*filter(None, keys), *values]
        case ast.UnaryOp(_, operand):
            parts = [operand]
        case ast.Compare(left, _, others):
            parts = [left, *others]
        case ast.BinOp(left, _, right) if _is_arithmetic(node):
            parts = [left, right]
        case ast.Call(_, arguments, keywords) if _is_plain_call(node):
            parts = [*arguments, *(keyword.value for keyword in keywords)]
        case _:
            return node
    return next(filter(None, (_fault(part, known) for part in parts)), None)


def _is_arithmetic(node: ast.BinOp) -> bool:
    """Python's own * and ** can fill the memory from a few characters, as in 9**9**9."""
    if isinstance(node.op, ast.LShift | ast.MatMult):
        return False
    for operand in (node.left, node.right):
        match operand:
            case ast.List() | ast.Tuple() | ast.Dict() | ast.Constant(str()):
                return False
    match node:
        case ast.BinOp(ast.Constant(), ast.Pow(), ast.Constant(int(n) | float(n))):
            return n < 100
        case ast.BinOp(op=ast.Pow()):
            return unaliased(text := ast.unparse(node)) != text
    return True


def _is_plain_call(node: ast.Call) -> bool:
    name, keywords = ast.unparse(node.func), [keyword.arg or "_" for keyword in node.keywords]
    if name not in FUNCTIONS or any(key.startswith("_") or key == "out" for key in keywords):
        return False
    if name in LEARNING:  # formulaic pastes such a call's text between quotes, and evaluates that.
        return not set('"\\') & set(ast.unparse(node))
    # One more argument would be an array to write to.
    most = {"np.clip": 3, "np.round": 2}.get(name, len(node.args))
    return len(node.args) <= getattr(getattr(np, name.removeprefix("np."), None), "nin", most)
