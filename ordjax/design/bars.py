"""Random effects in a formula, written as in lme4: (1 + time | id)."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from formulaic.parser.types import Factor, Term

from ordjax.design.term_parser import parse_terms
from ordjax.errors import ModelError

_QUOTED = re.compile(r"`[^`]*`|'[^']*'|\"[^\"]*\"")


class Bar(NamedTuple):
    """The effects of one grouping factor in one pair of brackets."""

    part: int
    factor: tuple[str, ...]
    """The columns whose combinations are its groups."""
    intercept: bool
    correlated: bool

    @property
    def name(self) -> str:
        return ":".join(self.factor)


def without_bars(text: str, part: int) -> tuple[str, list[tuple[Bar, list[Term]]]]:
    """A right-hand side with a 1 for each bar, and the bars with the terms of their slopes."""
    bars: list[tuple[Bar, list[Term]]] = []
    for start, bar, stop in reversed(list(_spans(text))):
        before, after = text[:start].rstrip(), text[stop + 1 :].lstrip()
        if before[-1:] not in ("", "+") or after[:1] not in ("", "+", "-"):
            raise ModelError(
                f"{text[start : stop + 1]!r} must be added to the other terms, as in "
                '"y ~ x + (1 | id)".'
            )
        left, right = text[start + 1 : bar], text[bar + 1 : stop]
        terms, intercept = parse_terms(left)
        if not (terms or intercept):
            raise ModelError(f"{text[start : stop + 1]!r} has no effects. Write (1 | group).")
        correlated = not right.startswith("|")
        bars[:0] = [
            (Bar(part, factor, intercept, correlated), terms)
            for factor in _factors(right.removeprefix("|"))
        ]
        text = f"{before} 1 {after}" if not before else f"{before[:-1]} {after}"
    return text, bars


def _spans(text: str) -> Iterator[tuple[int, int, int]]:
    """Where each bar's brackets open, its first | is, and they close. A call's are no bar's."""
    plain, depth, start, bar = _QUOTED.sub(lambda quoted: "_" * len(quoted[0]), text), 0, 0, 0
    for i, character in enumerate(plain):
        if character in "({[":
            start, bar, depth = (start, bar, depth + 1) if depth else (i, 0, 1)
        elif character == "|" and depth == 1:
            bar = bar or i
        elif character in ")}]" and not (depth := depth - 1):
            is_call = re.search(r"\w\s*$", plain[:start])
            if bar and character == ")" and not is_call:
                yield start, bar, i


def _factors(text: str) -> list[tuple[str, ...]]:
    """school/class stands for school and school:class."""
    factors = [term.factors for term in parse_terms(text)[0]]
    lookups = all(f.eval_method is Factor.EvalMethod.LOOKUP for each in factors for f in each)
    if not (factors and lookups) or re.search(r"[-+*]", _QUOTED.sub("", text)):
        raise ModelError(
            f"The groups {text.strip()!r} must be a column, several joined by a colon, or nested "
            "ones joined by a slash. Compute anything else as a column first."
        )
    return [tuple(factor.expr for factor in each) for each in factors]
