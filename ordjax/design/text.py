"""Text columns that are not the factors they would be taken for."""

import re
from collections import defaultdict

import numpy as np

from ordjax.design.frames import Labels
from ordjax.errors import DataError, listed

_NUMBER = re.compile(
    r"\s*[<>~]?\s*[-+\u2212(]?[$€£]?\s*(\d[\d.,' \xa0\u202f]*|[.,]\d+)([eE][-+]?\d+)?\s*[%$€£)]?\s*"
)
_PLAIN_NUMBER = re.compile(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?")
_DATE = re.compile(
    r"\s*(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}[- ]?[A-Za-z]{3}[- ]?\d{2,4})([ T:].*)?\s*"
)
_MISSING = re.compile(
    r"\s*(n/?a|nan|null|none|missing|unknown|n\.?[ad]\.?|[-.?]+|#.*)\s*", re.IGNORECASE
)
_JUDGED = 2000
"""Levels enough to tell what a column holds."""


def check_not_numbers(name: str, labels: Labels, as_factor: bool = True) -> None:
    """Refuse a text column that holds numbers or dates, and would silently become a factor.

    `as_factor` says whether the message may offer C(name), which an outcome cannot use.
    """
    if labels.kind != "text":
        return
    counts = np.bincount(labels.codes + 1, minlength=len(labels.levels) + 1)[1:]
    judged = np.flatnonzero(counts)[:: len(counts) // _JUDGED + 1]
    values = dict(zip(labels.levels[judged].tolist(), counts[judged], strict=True))
    rows = sum(count for value, count in values.items() if not _MISSING.fullmatch(str(value)))

    def mostly(pattern: re.Pattern[str]) -> bool:
        matching = sum(count for value, count in values.items() if pattern.fullmatch(str(value)))
        return bool(matching > 0.8 * rows)

    factor = f" To use it as a factor, write C({name})." if as_factor else ""
    if mostly(_DATE):
        raise DataError(
            f"Column {name!r} holds dates as text, such as {listed(list(values)[:3])}. Convert it "
            f"with pd.to_datetime.{factor}"
        )
    if mostly(_NUMBER):
        odd = [value for value in labels.levels[counts > 0].tolist() if not _is_plain(value)]
        odd.sort(key=lambda value: _NUMBER.fullmatch(str(value)) is not None)
        cause = f"such as {listed(list(values)[:3])}"
        if odd:
            cause = f"because of values such as {listed(odd)}"
        raise DataError(
            f"Column {name!r} holds numbers as text, {cause}. Convert it with pd.to_numeric, or "
            f"read the file with na_values= and decimal=.{factor}"
        )


def _is_plain(value: object) -> bool:
    return not isinstance(value, str) or _PLAIN_NUMBER.fullmatch(value) is not None


def check_spelling(name: str, labels: Labels) -> None:
    """Refuse labels that differ only in case or spaces."""
    spellings = defaultdict(list)
    if labels.levels.dtype.kind == "O":
        for level in labels.levels.tolist():
            spellings[" ".join(str(level).split()).casefold()].append(level)
    if clashes := [listed(group) for group in spellings.values() if len(group) > 1]:
        raise DataError(
            f"Column {name!r} has labels that differ only in case or spaces: "
            f"{'; '.join(clashes[:4])}. Merge them with .str.strip().str.lower(), or rename them "
            "if they are distinct."
        )
