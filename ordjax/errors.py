"""What ordjax raises and warns, and help with misspelt names."""

import difflib
import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any, Self, SupportsInt, cast
lazy import secrets

_OF_THE_MODEL = ("link", "trend", "scores", "nominal", "scale", "levels")
_silenced = ContextVar("silenced", default=False)


class OrdjaxError(ValueError):
    """Input that cannot be used."""


class ModelError(OrdjaxError):
    """The model or an option is not well formed."""


class KeywordError(ModelError, TypeError):
    """A call has a keyword that does not exist."""


class DataError(OrdjaxError):
    """The data cannot be used as they are."""


class UnusableRowsError(DataError):
    """Only some rows are at fault."""

    positions: Any = None
    """Theirs in a frame that was to be fitted."""

    def at(self, mask: Any, rows: Any) -> Self:
        """With the `positions` of a mask over some `rows` of the frame, or with None over all."""
        self.positions = mask.nonzero()[0] if rows is None else rows[mask]
        return self


class NothingToFitError(DataError):
    """There are no rows, or the outcome does not vary."""


class OrdjaxWarning(UserWarning):
    """A result needs care: its message says why."""


def listed(names: Iterable[object], most: int = 6) -> str:
    """Names for a message, with a long list cut short."""
    quoted = [repr(name) if isinstance(name, str) else str(name) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def counted(count: SupportsInt, one: str = "row", several: str | None = None) -> str:
    """A count for a message, with the words that agree with it."""
    return f"{int(count):,} {one if count == 1 else several or one + 's'}"


def suggestion(name: object, options: Iterable[object]) -> str:
    """A sentence that offers the nearest option, or else all of them."""
    by_text = {str(option).lower(): option for option in options}
    nearest = difflib.get_close_matches(str(name).lower(), by_text, n=1)
    if nearest:
        return f"Did you mean {by_text[nearest[0]]!r}?"
    return f"Choose from {listed(by_text.values(), 12)}."


def choose(what: str, name: object, options: Iterable[object]) -> None:
    """Refuse a name that is not among the options."""
    options = list(options)
    if name not in options:
        raise ModelError(f"Unknown {what} {name!r}. {suggestion(name, options)}")


def checks_keywords[Function: Callable[..., Any]](function: Function) -> Function:
    """Make a function answer a misspelt keyword with the nearest right one."""
    code = function.__code__
    known = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    @functools.wraps(function)
    def checked(*args: Any, **keywords: Any) -> Any:
        for name in keywords:
            if name not in known:
                caller = function.__qualname__.removesuffix(".__init__")
                hint = suggestion(name, known[len(args) :] or known)
                if name in _OF_THE_MODEL and "model" in known:
                    hint = f"It belongs to the model: oj.Cumulative(formula, {name}=...)."
                raise KeywordError(f"{caller}() has no keyword {name!r}. {hint}")
        return function(*args, **keywords)

    return cast(Function, checked)


@contextmanager
def without_warnings() -> Iterator[None]:
    """Silence `warn` in this thread, where the caller counts the failures itself."""
    token = _silenced.set(True)
    try:
        yield
    finally:
        _silenced.reset(token)


def warn(message: str) -> None:
    """Warn at the first caller outside the package."""
    if _silenced.get():
        return
    frame, level = sys._getframe(), 1
    while (
        frame.f_back
        and frame.f_globals.get("__package__", "")
        and frame.f_globals["__package__"].partition(".")[0] == "ordjax"
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, OrdjaxWarning, stacklevel=level)


def as_seed(seed: int | None) -> int:
    """The user's seed, or a random one."""
    if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
        raise ModelError(f"seed must be a whole number from zero up, or None, not {seed!r}.")
    return secrets.randbits(63) if seed is None else int(seed)
