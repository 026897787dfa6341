"""How a linear predictor differs between two values of a variable, at each cut."""

import math
from collections.abc import Container, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from ordjax.core.predictors import Predictor
from ordjax.design.formulas import Term, label
from ordjax.design.frames import Column
from ordjax.design.layout import Layout
from ordjax.design.references import reference_first
from ordjax.design.variables import Equation
from ordjax.errors import ModelError
from ordjax.fitting.estimates import Estimates
from ordjax.fitting.quantity import Estimated, Quantity
from ordjax.inference.typical import (
    By,
    as_column,
    categories,
    groups,
    held,
    quantiles_of,
    rows_of,
)

Steps = dict[str, np.ndarray]
"""Some changes (count,) in each of an equation's columns, as `Equation.code` names them."""

_MOST_GROUPS = 64
"""Beyond so many combinations, the factors that modify an effect are held fixed by default."""


class CutEffects(NamedTuple):
    """A column's effect at each cut, as weights of its parameters."""

    positions: np.ndarray
    weights: np.ndarray
    """(cuts, positions)."""
    row: int
    """Of the likelihood's x."""

    def at(self, params: np.ndarray) -> np.ndarray:
        return self.weights @ params[self.positions]


def column_effects(
    layout: Layout,
    predictor: Predictor,
    kept: np.ndarray | None = None,
    only: Container[str] | None = None,
) -> dict[str, CutEffects]:
    """For each fixed column of a predictor, or `only` some, among the `kept` parameters."""
    effects: dict[str, CutEffects] = {}
    for term in (term for term in predictor.terms if term.columns and term.role != "effect"):
        weights = term.scores.T if term.variation == "scored" else np.eye(term.width)
        for i, row in enumerate(term.columns or ()):
            if only is not None and layout.sources[row].name not in only:
                continue
            positions = term.params[0] + i * term.width + np.arange(term.width)
            live = np.ones(term.width, bool) if kept is None else kept[positions]
            name = layout.sources[row].name
            empty = CutEffects(positions[:0], np.empty((predictor.cuts, 0)), row)
            so_far = effects.get(name, empty)
            if live.any():
                added = np.broadcast_to(weights, (predictor.cuts, term.width))[:, live]
                positions = np.append(so_far.positions, positions[live])
                effects[name] = CutEffects(positions, np.hstack([so_far.weights, added]), row)
    return effects


def step_weights(
    equation: Equation, steps: Steps, kept: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The weights (count, cuts, positions) of some parameters. One cut stands for all if alike."""
    moved = column_effects(equation.layout, equation.predictor, kept, steps)
    varies = any(np.ptp(effect.weights, axis=0).any() for effect in moved.values())
    cuts, count = equation.predictor.cuts if varies else 1, len(steps[""])
    weights = [steps[name][:, None, None] * each.weights[:cuts] for name, each in moved.items()]
    positions = [effect.positions for effect in moved.values()]
    return (
        np.concatenate([np.empty((count, cuts, 0)), *weights], 2),
        np.concatenate([np.empty(0, int), *positions]),
    )


def difference(
    fit: Estimates, equation: Equation, steps: Steps, kept: np.ndarray | None = None
) -> Quantity:
    """The predictor's change (count, cuts), with one cut if it is the same at all.

    Unlike `fit.combination`, it keeps a finite sum of infinite estimates, such as the effect in a
    subgroup whose reference group is separated.
    """
    weights, positions = step_weights(equation, steps, kept)
    value, gradient = fit.each_parameter()
    flat = scipy.sparse.csr_array(weights.reshape(math.prod(weights.shape[:2]), len(positions)))
    return Quantity(weights @ value[positions] + steps[""][:, None], flat @ gradient[positions])


def code_terms(
    fit: Estimates, equation: Equation, terms: list[Term], data: Mapping[str, Column], rows: int
) -> Steps:
    """`Equation.code`, unless other values would give a term another meaning."""
    if (design := rows_of(fit)) is not None:
        design.check_codable(data, terms)
    return equation.code(terms, data, rows)


def row_dependent(fit: Estimates, terms: list[Term]) -> list[Term]:
    design = rows_of(fit)
    return [] if design is None else [term for term in terms if term in design.row_dependent]


def steps_between(
    fit: Estimates,
    equation: Equation,
    variable: str,
    pairs: list[tuple[Any, Any]],
    others: Mapping[str, Column],
) -> Steps:
    """From each pair's first value of a variable to its second, in as many rows of the others."""
    ends = (as_column(fit, variable, values) for values in zip(*pairs, strict=True))
    terms = equation.reading(variable)
    low, high = (
        code_terms(fit, equation, terms, {**others, variable: end}, len(pairs)) for end in ends
    )
    return {name: high[name] - low[name] for name in low}


class Comparisons(NamedTuple):
    """Pairs of a variable's values, each compared in each group."""

    variable: str
    pairs: list[tuple[Any, Any]]
    """The reference value, and the other."""
    by: dict[str, list[Any]]
    at: dict[str, Any]
    """The other variables on which the effect depends."""

    @classmethod
    def of(
        cls,
        fit: Estimates,
        equations: list[Equation],
        variable: str,
        between: Any = None,
        by: By = None,
        at: Mapping[str, Any] | None = None,
    ) -> Comparisons:
        """With the defaults of `odds_ratios`."""
        modifiers = list(dict.fromkeys(n for each in equations for n in each.modifiers(variable)))
        if by is None:
            free = {name: categories(fit, name) for name in modifiers if name not in (at or {})}
            by = {name: values for name, values in free.items() if values}
            by = by if math.prod(map(len, by.values())) <= _MOST_GROUPS else {}
        by = groups(fit, by)
        for name in by.keys() & {variable, *(at or ())}:
            raise ModelError(f"by cannot name {name!r}, which is compared or is set by at.")
        fixed = held(fit, [name for name in modifiers if name not in by], at)
        if between is not None:
            return cls(variable, _pairs(variable, between), by, fixed)
        if values := categories(fit, variable):
            first, *others = reference_first(fit.layout, variable, values)
            return cls(variable, [(first, other) for other in others], by, fixed)
        low, high, least, most = quantiles_of(fit, variable, [0.25, 0.75, 0, 1])
        quartiles = cls(variable, [(low, high)], by, fixed)
        # A dose that is mostly zero, or a step beyond the quartiles, has its effect elsewhere.
        steps = (step for each in equations for step in quartiles.steps(fit, each).values())
        return quartiles if any(map(np.any, steps)) else quartiles._replace(pairs=[(least, most)])

    @property
    def rows(self) -> list[tuple[tuple[Any, Any], dict[str, Any]]]:
        """Each pair with each group."""
        every = product(self.pairs, product(*self.by.values()))
        return [(pair, dict(zip(self.by, group, strict=True))) for pair, group in every]

    def steps(self, fit: Estimates, equation: Equation) -> Steps:
        if not (rows := self.rows):
            raise ModelError(
                f"There are no two values of {self.variable!r} to compare, or no groups."
            )
        others = {
            name: as_column(fit, name, [(self.at | group)[name] for _, group in rows])
            for name in [*self.at, *self.by]
        }
        return steps_between(fit, equation, self.variable, [pair for pair, _ in rows], others)


def _pairs(variable: str, between: Any) -> list[tuple[Any, Any]]:
    if isinstance(between, str | Mapping) or not hasattr(between, "__len__") or len(between) != 2:
        raise ModelError(
            f"between takes a reference value of {variable!r} and another, as in (40, 60), or a "
            f"list of others, as in (40, [50, 60]); not {between!r}."
        )
    reference, others = between
    return [(reference, other) for other in (others if np.ndim(others) else [others])]


class Effect(NamedTuple):
    """One comparison, or one unit of a coded column."""

    equation: Equation
    name: str
    """The variable, or the column."""
    pair: tuple[Any, Any] | None
    where: dict[str, Any]
    results: Estimated
    """At each cut, or once if it is the same at all."""
    df: np.ndarray

    @property
    def cuts(self) -> list[str]:
        return self.equation.cuts if len(self.df) > 1 else ["all"]


def assessed(
    fit: Estimates, equation: Equation, steps: Steps, kept: np.ndarray | None = None
) -> list[tuple[Estimated, np.ndarray]]:
    """Each step's `difference` at the cuts, with its degrees of freedom."""
    value, gradient = difference(fit, equation, steps, kept)
    flat = Quantity(value.ravel(), gradient)
    arrays = (*fit.assess(flat), np.broadcast_to(fit.df_of(flat), value.size))
    by_step = zip(*(array.reshape(value.shape) for array in arrays), strict=True)
    return [(Estimated(*results), df) for *results, df in by_step]


def effects_of(fit: Estimates, equation: Equation, comparisons: Comparisons) -> list[Effect]:
    results = assessed(fit, equation, comparisons.steps(fit, equation))
    return [
        Effect(equation, comparisons.variable, pair, group | comparisons.at, *each)
        for (pair, group), each in zip(comparisons.rows, results, strict=True)
    ]


def as_steps(columns: list[str], changes: np.ndarray) -> Steps:
    """From changes (count, columns) in some coded columns."""
    return {"": np.zeros(len(changes)), **dict(zip(columns, changes.T, strict=True))}


def unit_effects(fit: Estimates, equation: Equation, columns: list[str]) -> list[Effect]:
    """Of one unit of each of some coded columns."""
    results = assessed(fit, equation, as_steps(columns, np.eye(len(columns))), fit.kept)
    return [
        Effect(equation, name, None, {}, *each) for name, each in zip(columns, results, strict=True)
    ]


def overview(
    fit: Estimates, equation: Equation, between: Any, at: Mapping[str, Any] | None
) -> list[Comparisons | list[str]]:
    """What shows each term's effect: its columns where a unit of each means something.

    A variable in a spline or an interaction, or one named in `between`, is compared instead.
    """
    if not isinstance(between := {} if between is None else between, Mapping):
        raise ModelError('Without one variable, between is a mapping, as in {"age": (40, 60)}.')
    held(fit, [], {**dict.fromkeys(between), **(at or {})})  # Refuses unknown variables.
    estimated = column_effects(fit.layout, equation.predictor, fit.kept)
    compared: set[str] = set()
    shown: list[Comparisons | list[str]] = []
    for term in equation.coding.side.terms:
        names, columns = equation.variables([term]), equation.coding.columns.get(term, [])
        related = [each for name in names for each in equation.reading(name)]
        readable = len(columns) < 2 and term not in equation.coding.categorical
        readable |= all(column.startswith(f"{label(term)}[T.") for column in columns)
        alone = set(related) <= {term} and len(term.factors) == 1 and not between.keys() & names
        if (readable and alone) or row_dependent(fit, related):
            shown.append([column for column in columns if column in estimated])
            continue
        for name in names:
            if name not in compared and len(categories(fit, name) or ()) != 1:  # A constant.
                shown.append(Comparisons.of(fit, [equation], name, between.get(name), None, at))
            compared.add(name)
    return [each for each in shown if each]


def entry_effects(
    fit: Estimates, equation: Equation, entries: list[Comparisons | list[str]]
) -> Iterator[Effect]:
    """The effects that an `overview` lists."""
    for entry in entries:
        if isinstance(entry, Comparisons):
            yield from effects_of(fit, equation, entry)
        else:
            yield from unit_effects(fit, equation, entry)
