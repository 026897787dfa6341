"""Models, stated by formulas."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import numpy as np

from ordjax.core.families import BASELINES
from ordjax.core.links import LINKS
from ordjax.errors import ModelError, checks_keywords, choose


def _helpful[Class](cls: type[Class]) -> type[Class]:
    """Name the nearest keyword for a misspelt one, and show only what differs from the defaults."""

    def show(self: Any) -> str:
        values = ((field, getattr(self, field.name)) for field in fields(self))
        shown = (
            f"{f.name}={v!r}" if f.kw_only else repr(v)
            for f, v in values
            if not f.kw_only or v != f.default
        )
        return f"{cls.__name__}({', '.join(shown)})"

    cls.__init__ = checks_keywords(cls.__init__)  # type: ignore[method-assign]
    cls.__repr__ = show  # type: ignore[method-assign]
    return cls


@_helpful
@dataclass(frozen=True)
class Cumulative:
    """A model of one ordinal outcome. At cut i, with G the link's distribution function:

        P(Y >= level i+1) = G((alpha_i + x'beta + t_i x_trend'gamma + x_nominal'delta_i + offset)
                              / exp(z'zeta))

    Args:
        formula: Such as `"grade ~ age + sex + offset(log_time)"`.
        link: "logit", "probit", "cauchit", "cloglog" or "loglog".
        trend: Terms whose effect changes along the cuts with the scores, such as `"age + sex"`.
        scores: The t_i, by default 0, 1, 2, ...: one list, a list per trend term, or a mapping
            from trend terms to lists.
        nominal: Terms with their own coefficient at every cut.
        scale: Terms z of the log scale.
        levels: The outcome's levels from lowest to highest, if its type does not order them.
    """

    formula: str
    _: KW_ONLY
    link: str = "logit"
    trend: str | None = None
    scores: Any = None
    nominal: str | None = None
    scale: str | None = None
    levels: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        _check_text(
            formula=self.formula,
            trend=self.trend or "",
            nominal=self.nominal or "",
            scale=self.scale or "",
        )
        choose("link", self.link, LINKS)
        if self.scores is not None:
            if not self.trend:
                raise ModelError("scores apply to trend terms: name those in trend=.")
            object.__setattr__(self, "scores", _frozen_scores(self.scores))
        if self.levels is not None:
            levels = () if isinstance(self.levels, str | set) else tuple(self.levels)
            if len(set(levels)) < max(2, len(levels)):
                raise ModelError(
                    f"levels must list two or more distinct values in order, not {self.levels!r}."
                )
            object.__setattr__(self, "levels", levels)

    @property
    def margins(self) -> tuple[Cumulative, ...]:
        return (self,)


@_helpful
@dataclass(frozen=True)
class Association:
    """The log global odds ratio at cuts (i, j): baseline_ij + x'beta + x_nominal'delta_ij.

    Args:
        formula: The terms x, such as `"age + sex"`.
        baseline: "constant" (alpha), "trend" (alpha + gamma v_i w_j), "additive"
            (alpha + row_i + column_j), "free" (alpha_ij) or "independent" (0, with no terms).
        scores: The pair (v, w) of the trend baseline, by default 1, 2, ... for each outcome.
        nominal: Terms with their own coefficient at every pair of cuts.
    """

    formula: str = "1"
    _: KW_ONLY
    baseline: str = "constant"
    scores: Any = None
    nominal: str | None = None

    def __post_init__(self) -> None:
        _check_text(formula=self.formula, nominal=self.nominal or "")
        choose("baseline", self.baseline, BASELINES)
        if self.scores is not None:
            scores = _frozen_scores(self.scores)
            if self.baseline != "trend" or list(map(type, scores)) != [tuple, tuple]:
                raise ModelError(
                    'The association\'s scores are a pair of lists, for baseline="trend".'
                )
            object.__setattr__(self, "scores", scores)


@_helpful
@dataclass(frozen=True, init=False)
class GlobalOdds:
    """Dale's model of two ordinal outcomes: a model of each, and one of their association.

    A formula may stand for each of the three. With `association=None` they are independent.
    """

    first: Cumulative
    second: Cumulative
    association: Association

    def __init__(
        self,
        first: Cumulative | str,
        second: Cumulative | str,
        association: Association | str | None = "1",
    ) -> None:
        if association is None:
            association = Association(baseline="independent")
        for field, given, kind in zip(
            fields(self),
            (first, second, association),
            (Cumulative, Cumulative, Association),
            strict=True,
        ):
            part = kind(given) if isinstance(given, str) else given
            if not isinstance(part, kind):
                raise ModelError(
                    f"{field.name} must be a formula or an oj.{kind.__name__}, not {given!r}."
                )
            object.__setattr__(self, field.name, part)

    @property
    def margins(self) -> tuple[Cumulative, ...]:
        return self.first, self.second


Model = Cumulative | GlobalOdds


def as_model(model: Model | str) -> Model:
    if isinstance(model, str):
        return Cumulative(model)
    if not isinstance(model, Model):
        raise ModelError(
            "The model must be a formula, an oj.Cumulative or an oj.GlobalOdds, not a "
            f"{type(model).__name__}."
        )
    return model


def _check_text(**formulas: Any) -> None:
    for name, formula in formulas.items():
        if not isinstance(formula, str):
            raise ModelError(f'{name} must be text, such as "age + sex", not {formula!r}.')


class ScoresByTerm(tuple[tuple[str, tuple[float, ...]], ...]):
    """A mapping of scores, in a form that can be hashed."""

    def __repr__(self) -> str:
        return repr(dict(self))


def _frozen_scores(scores: Any) -> tuple[Any, ...]:
    def numbers(values: Any) -> tuple[float, ...]:
        array = np.asarray(values, float)
        if array.ndim != 1 or not np.isfinite(array).all():
            raise ValueError
        return tuple(array.tolist())

    try:
        if isinstance(scores, Mapping | ScoresByTerm):
            return ScoresByTerm((term, numbers(each)) for term, each in dict(scores).items())
        return tuple(map(numbers, scores)) if np.ndim(next(iter(scores))) else numbers(scores)
    except TypeError, ValueError, StopIteration:
        raise ModelError(f"scores must be lists of finite numbers, not {scores!r}.") from None
