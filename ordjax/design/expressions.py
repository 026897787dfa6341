"""The Python inside a formula's terms: which of its names are columns, and what it may not say.

formulaic confuses a column with a number, a function or another column of a like name. So it is
only ever given a column's alias, a Python name that can stand for nothing else.
"""

import ast
import keyword
import re
import unicodedata
from collections.abc import Container
from functools import lru_cache

from ordjax.errors import ModelError

_ALIAS = re.compile(r"_column_((?:[0-9a-f]{2})*)_")
_STRING = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_NAME = re.compile(rf"{_STRING}|`(?P<quoted>[^`]+)`|(?P<word>\w+)")
_CALL = re.compile(rf"{_STRING}|(?P<function>[\w.]+)\(")
_MODULES = ("np", "contr")

_SPELLINGS = {
    "rcs": 'cr(x, df=4, constraints="center") for five knots',
    "ns s pspline": 'cr(x, df=4, constraints="center") for a natural spline',
    "lsp": "bs(x, knots=[...], degree=1)",
    "pol": "poly(x, 2, raw=True)",
    "factor as.factor as.character catg hashed": "C(x)",
    "ordered as.ordered": "C(x, contr.poly)",
    "relevel": 'C(x, contr.treatment("reference"))',
    "interaction": "a:b",
    "ifelse": "np.where(test, yes, no)",
    "pmin": "np.minimum(a, b)",
    "pmax": "np.maximum(a, b)",
    "sqrt": "np.sqrt(x)",
    "cut": "C(np.digitize(x, [...], right=True))",
    "c": "a list, [1, 2]",
    "as.numeric as.integer": "a column of numbers, made with pd.to_numeric",
    "exp10": "I(10**x)",
    "lag": 'a column made with data["x"].shift()',
}
_INSTEAD = {name: ours for names, ours in _SPELLINGS.items() for name in names.split()}
"""R's functions, and three of formulaic's: its exp10(x) is x**10, its lag steps over the rows that
were dropped, and its hashed merges levels and cannot code new rows."""


def alias(column: str) -> str:
    return f"_column_{column.encode(errors='surrogatepass').hex()}_"


def unaliased(text: str, quote: str = "") -> str:
    """The text with each alias as its column's name, between the quotes."""
    return _ALIAS.sub(
        lambda match: quote + bytes.fromhex(match[1]).decode(errors="surrogatepass") + quote, text
    )


def aliased(text: str) -> str:
    """The text without backticks, and with an alias for each name that Python would misread."""

    def replace(match: re.Match[str]) -> str:
        if name := match["quoted"]:
            plain = name.isidentifier() and not keyword.iskeyword(name) and _is_normal(name)
            return f" {name if plain else alias(name)} "
        return alias(match[0]) if match["word"] and not _is_normal(match[0]) else match[0]

    return _NAME.sub(replace, text)


def _is_normal(name: str) -> bool:
    """Python reads a name in its normal form, in which the micro sign is the letter mu."""
    return unicodedata.is_normalized("NFKC", name)


def check_functions(text: str) -> None:
    """Refuse a function that has another spelling here."""
    for name in _CALL.findall(aliased(text)):
        if name in _INSTEAD:
            raise ModelError(
                f"The terms {text.strip()!r} use {name}(), which formulas here do not have. "
                f"Instead, use {_INSTEAD[name]}."
            )


def check_arithmetic(expression: str) -> None:
    """Refuse R's powers and logarithms to a base, which mean something else in Python."""
    for node in ast.walk(_tree(expression)):
        match node:
            case ast.BinOp(ast.Compare(), ast.BitXor(), ast.Compare()):
                pass
            case ast.BinOp(op=ast.BitXor()):
                raise ModelError(
                    f"In {expression!r}, ^ is not a power: write {expression.replace(' ^ ', '**')}."
                    " For an exclusive or, write !=."
                )
            case ast.Call(ast.Name("log") | ast.Attribute(ast.Name("np"), "log"), [_, _]):
                raise ModelError(
                    f"In {expression!r}, log takes no base: write I(log(x) / log(base))."
                )


@lru_cache(4096)
def columns_read(expression: str) -> tuple[str, ...]:
    """The names that may be columns. formulaic's own list misses the x in center(x)."""
    tree = _tree(expression)
    names = [unaliased(node.id) for node in _column_nodes(tree)]
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                names.append(name)
    return tuple(dict.fromkeys(names))


def with_aliases(expression: str, columns: Container[str]) -> str:
    """The expression with an alias wherever it reads one of the columns."""
    tree = _tree(expression)
    for node in _column_nodes(tree):
        if node.id in columns:
            node.id = alias(node.id)
    return ast.unparse(tree)


def _tree(expression: str) -> ast.Expression:
    return ast.parse(aliased(expression).strip(), mode="eval")


def _column_nodes(tree: ast.Expression) -> list[ast.Name]:
    """The names other than a function that is called, a module, C()'s contrasts and a local."""
    others: list[ast.AST] = []
    local = set()
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name("C"), [_, contrasts]):
                others += [node.func, contrasts]
            case ast.Call(value) | ast.keyword("contrasts", value):
                others.append(value)
            case ast.Attribute(ast.Name(name)) if name in _MODULES:
                others.append(node.value)
            case ast.arg(name) | ast.Name(name, ast.Store()):
                local.add(name)
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    return [node for node in names if node not in others and node.id not in local]
