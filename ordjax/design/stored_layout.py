"""A layout as plain data and back: the model, its levels and what its transforms have learnt."""

import datetime
import decimal
import math
from typing import Any

import numpy as np
import pandas as pd
from formulaic.parser.types import Factor

from ordjax.design import formulas, names
from ordjax.design.allowed import check_allowed, check_expressions
from ordjax.design.coding import Coding, _split, code
from ordjax.design.expressions import unaliased, with_aliases
from ordjax.design.frames import Column, Labels, Numbers
from ordjax.design.layout import Layout
from ordjax.design.materialiser import _spec
from ordjax.design.outcomes import Outcome
from ordjax.errors import ModelError, OrdjaxError
from ordjax.models import Association, Cumulative, GlobalOdds, Model, ScoresByTerm

Json = Any
Summaries = dict[str, dict[str, Any]]
"""For each variable, values of it or lists of them."""

# The file's own names. These tables keep it the same if the classes or formulaic change.
_OF_MARGIN = ("formula", "link", "trend", "scores", "nominal", "scale", "levels")
_OF_ASSOCIATION = ("formula", "baseline", "scores", "nominal")
_LEARNT = {
    "centre": "center",
    "spread": "scale",
    "lower": "lower_bound",
    "upper": "upper_bound",
    "knots": "knots",
    "constraints": "constraints",
    "recurrence_centres": "alpha",
    "recurrence_norms": "norms2",
}
"""What a transform learns from the rows, and its key in formulaic's state."""


def stored_layout(layout: Layout, columns: tuple[str, ...]) -> Json:
    """`columns` are the frame's, whose order a formula's dot follows."""
    check_allowed((coding.side for coding in layout.codings), layout.covariates)
    model, variables = layout.model, sorted(layout.covariates, key=columns.index)
    association = model.association if isinstance(model, GlobalOdds) else None
    stored = {
        "margins": [_statement(margin, _OF_MARGIN) for margin in model.margins],
        "association": association and _statement(association, _OF_ASSOCIATION),
        "outcomes": [
            {
                "name": o.name,
                "levels": _plain(o.declared),
                "absent": _plain(np.flatnonzero(~o.used)),
            }
            for o in layout.outcomes
        ],
        "variables": [_variable(name, layout.covariates[name]) for name in variables],
        "codings": [_place(layout, i) | _learnt(c) for i, c in enumerate(layout.codings)],
    }
    try:
        faithful = names.names(restored_layout(stored)) == names.names(layout)
    except OrdjaxError:
        faithful = False
    if not faithful:
        raise ModelError(
            "This model cannot be rebuilt from its formula and levels, and so cannot be saved. If "
            "the formula has a dot, write its terms out."
        )
    return stored


def restored_layout(stored: Json) -> Layout:
    """Parsing evaluates nothing, and the terms are checked before they are coded."""
    margins = [Cumulative(**_arguments(margin)) for margin in stored["margins"]]
    model: Model = margins[0]
    if stored["association"] is not None:
        model = GlobalOdds(margins[0], margins[1], Association(**stored["association"]))
    variables = {each["name"]: _column(each) for each in stored["variables"]}
    parsed = formulas.parse(model, tuple(variables))
    check_allowed(parsed.sides, variables)
    covariates = {name: variables[name] for name in formulas.variables(parsed.sides, variables)}
    outcomes = []
    for name, each in zip(parsed.outcomes, stored["outcomes"], strict=True):
        used = np.ones(len(each["levels"]), bool)
        used[each["absent"]] = False
        outcomes.append(Outcome(name, _levels(each["levels"]), used))
    sides = zip(parsed.sides, stored["codings"], strict=True)
    codings = tuple(_coding(side, learnt, covariates) for side, learnt in sides)
    return Layout(model, tuple(outcomes), covariates, codings)


def stored_summaries(summaries: Summaries) -> Json:
    return _plain(summaries)


def restored_summaries(stored: Json, layout: Layout) -> Summaries:
    def restored(name: str, key: str) -> Any:
        value = stored[name][key]
        return _label(value) if key == "held" or value is None else list(map(_label, value))

    return {name: {key: restored(name, key) for key in stored[name]} for name in layout.covariates}


def _place(layout: Layout, number: int) -> Json:
    """Which of the model's predictors a coding is of."""
    if bar := layout.codings[number].side.bar:
        return {"part": layout.outcomes[bar.part].name, "role": "random", "group": [*bar.factor]}
    part = [*(outcome.name for outcome in layout.outcomes), "association"][number // 2]
    return {"part": part, "role": ("location", "scale")[number % 2]}


def _statement(part: Cumulative | Association, keys: tuple[str, ...]) -> Json:
    given = {key: getattr(part, key) for key in keys}
    return {name: _plain(value) for name, value in given.items() if value is not None}


def _arguments(margin: Json) -> dict[str, Any]:
    return margin | ({"levels": map(_label, margin["levels"])} if "levels" in margin else {})


def _variable(name: str, column: Column) -> Json:
    levels = {"levels": _plain(column.levels)} if isinstance(column, Labels) else {}
    return {"name": name, "kind": column.kind, **levels}


def _column(stored: Json) -> Column:
    if "levels" in stored:
        return Labels(np.empty(0, np.int32), _levels(stored["levels"]), stored["kind"])
    return Numbers(np.empty(0), stored["kind"])


def _learnt(coding: Coding) -> Json:
    transforms, categories = {}, {}
    if coding.spec is not None:
        for call, state in coding.spec.transform_state.items():
            transforms[unaliased(call, "`")] = {
                ours: _plain(
                    [value[i] for i in sorted(value)] if isinstance(value, dict) else value
                )
                for ours, key in _LEARNT.items()
                if (value := state.get(key)) is not None
            }
        for factor, (kind, state) in coding.spec.encoder_state.items():
            if kind is Factor.Kind.CATEGORICAL:
                categories[factor] = _plain(state["categories"])
    columns = [name for term in coding.side.terms for name in coding.columns.get(term, ())]
    return {"columns": columns, "transforms": transforms, "categories": categories}


def _coding(side: formulas.Side, learnt: Json, covariates: dict[str, Column]) -> Coding:
    """Coding no rows, with what was learnt, leaves formulaic to work out the rest."""
    check_expressions(learnt["transforms"], covariates)  # anova evaluates these calls' arguments.
    spec = _spec(_split(side)[1]).update(
        transform_state={
            with_aliases(call, covariates): _state(state)
            for call, state in learnt["transforms"].items()
        },
        encoder_state={
            factor: (Factor.Kind.CATEGORICAL, {"categories": list(map(_label, levels))})
            for factor, levels in learnt["categories"].items()
        },
    )
    coding = code(side, covariates, 0, Coding(side, {}, spec, frozenset()))[0]
    if any(learnt[key] != found for key, found in _learnt(coding).items()):
        raise ModelError("Its terms do not give the columns that it lists.")
    return coding


def _state(learnt: Json) -> dict[str, Any]:
    """formulaic's state. It fills in the rest from the transform's arguments."""

    def value(ours: str) -> Any:
        if ours.startswith("recurrence"):
            return dict(enumerate(map(float, learnt[ours])))
        return np.array(learnt[ours], float)

    return {key: value(ours) for ours, key in _LEARNT.items() if ours in learnt}


def _plain(value: Any) -> Json:
    """Labels, numbers and their collections in JSON's types."""
    match value:
        case pd.Interval():
            return {"interval": _plain([value.left, value.right]), "closed": value.closed}
        case datetime.datetime():
            return {"time": value.isoformat()}
        case datetime.date():
            return {"date": value.isoformat()}
        case datetime.timedelta():
            return {"duration": pd.Timedelta(value).isoformat()}
        case np.ndarray() | np.generic() | pd.Index():
            return _plain(value.tolist())
        case decimal.Decimal():
            return float(value)
        case float() if not math.isfinite(value):
            return {"number": str(value)}
        case None | str() | int() | float():
            return value
        case dict() | ScoresByTerm():
            return {key: _plain(each) for key, each in dict(value).items()}
        case list() | tuple():
            return list(map(_plain, value))
    raise ModelError(
        f"A level such as {value!r} cannot be saved. Convert its column to text or numbers."
    )


def _label(stored: Json) -> Any:
    match stored:
        case {"interval": [left, right], "closed": closed}:
            return pd.Interval(_label(left), _label(right), closed)
        case {"time": str(text)}:
            return pd.Timestamp(text)
        case {"date": str(text)}:
            return datetime.date.fromisoformat(text)
        case {"duration": str(text)}:
            return pd.Timedelta(text)
        case {"number": str(text)}:
            return float(text)
    return tuple(map(_label, stored)) if isinstance(stored, list) else stored


def _levels(stored: Json) -> pd.Index:
    return pd.Index(list(map(_label, stored)), tupleize_cols=False)
