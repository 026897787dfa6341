"""What a table or a figure calls a model's variables, levels, terms and cuts."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from ordjax.design.expressions import alias, aliased, columns_read, unaliased
from ordjax.design.formulas import Term, is_lookup
from ordjax.design.references import factor_variable
from ordjax.errors import ModelError
from ordjax.inference.typical import shown

Labels = Mapping[Any, str] | None
"""Text for a variable or an outcome, for a level, or for a pair (variable, level)."""

_TRANSFORMS = {
    **dict.fromkeys(["bs", "cr", "cs", "cc"], "{} (spline)"),
    **dict.fromkeys(["scale", "standardize"], "{} (per SD)"),
    **dict.fromkeys(["I", "C"], "{}"),
    "center": "{} (centred)",
    "poly": "{} (polynomial)",
}
_SIGNS = {" ** 2": "²", " ** 3": "³", " ** ": "^", " >= ": " ≥ ", " == ": " = ", "np.": ""}
_TIMES = " \N{MULTIPLICATION SIGN} "


class Labeller:
    """The caller's labels, and readable ones for everything else."""

    def __init__(self, labels: Labels) -> None:
        if labels is not None and not isinstance(labels, Mapping):
            raise ModelError('labels is a mapping, as in {"age": "Age (years)", "M": "Men"}.')
        self._given = dict(labels or {})

    def name(self, variable: str, default: str | None = None) -> str:
        return str(self._given.get(variable, default or variable))

    def effect(self, name: str) -> str:
        """A random effect or a grouping factor, such as time, y:Intercept or school:class."""
        if name in self._given:
            return self.name(name)
        if match := re.fullmatch(r"([^:]+)\[T\.(.*)\]", name):
            return f"{self.name(match[1])}[T.{self.level(match[1], match[2])}]"
        return ":".join(map(self.name, name.split(":")))

    def level(self, variable: str, value: Any, is_number: bool = False) -> str:
        """A level may be given by its text. A number on a scale is never a level by itself."""
        for key, label in self._given.items():
            if isinstance(key, tuple) and key[0] == variable and _same(key[-1], value):
                return str(label)
        alone = (label for key, label in self._given.items() if _same(key, value))
        return shown(value) if is_number else str(next(alone, shown(value)))

    def where(self, values: Mapping[str, Any]) -> str:
        return ", ".join(
            f"{self.name(name)} = {self.level(name, value, isinstance(value, float))}"
            for name, value in values.items()
        )

    def cut(self, outcome: str, level: Any) -> str:
        return f"≥ {self.level(outcome, level, isinstance(level, float))}"

    def column(self, term: Term, column: str) -> tuple[str, str]:
        """A coded column's term, and its level or number within that term."""
        pattern = ":".join(rf"{re.escape(f.expr)}(?:\[(.*)\])?" for f in term.factors)
        if column in self._given or not (match := re.fullmatch(pattern, column, re.DOTALL)):
            return self.name(column), ""
        names, levels = [], []
        for factor, piece in zip(term.factors, match.groups(), strict=True):
            plain = is_lookup(factor) or factor.expr in self._given
            names.append(self.name(factor.expr) if plain else self._expression(factor.expr))
            if piece is not None and (is_lookup(factor) or factor.expr.startswith("C(")):
                levels.append(self.level(factor_variable(factor.expr), piece.removeprefix("T.")))
            elif piece is not None:
                levels.append(piece)
        return _TIMES.join(names), _TIMES.join(levels)

    def _expression(self, expression: str) -> str:
        """Without the formula's own syntax: log(x) for np.log(x), and x (spline) for bs(x, ...)."""
        tree, form = ast.parse(aliased(expression).strip(), mode="eval").body, "{}"
        match tree:
            case ast.Call(ast.Name(function), [argument, *_]) if function in _TRANSFORMS:
                tree, form = argument, _TRANSFORMS[function]
        variables = columns_read(expression)
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and unaliased(node.id) in variables:
                node.id = alias(self.name(unaliased(node.id)))
        text = ast.unparse(tree)
        for sign, printed in _SIGNS.items():
            text = re.sub(re.escape(sign) + r"(?![\d.])" * sign[-1].isdigit(), printed, text)
        return form.format(unaliased(text))


def _same(key: Any, value: Any) -> bool:
    """A coded column's name has its level as text."""
    return str(key) in (str(value), shown(value))
