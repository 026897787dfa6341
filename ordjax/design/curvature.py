"""Which combinations of some terms' columns depend on one variable, or are no line in it.

Formulas may hold any function, so the terms are evaluated, and compared with simpler ones.
"""

import ast
import re
from collections.abc import Container, Mapping
from itertools import compress
from typing import Any

import numpy as np
import scipy
from formulaic.parser.types import Term

from ordjax.design.expressions import columns_read
from ordjax.design.formulas import label
from ordjax.design.frames import Column, Labels, Numbers
from ordjax.design.materialiser import evaluate
from ordjax.design.references import factor_levels
from ordjax.design.variables import Equation

_ROUNDING, _NULL = 1e-11, 1e-8
"""Shares of a column's size below which an entry, and a singular value, are zero."""


def row_space(matrix: np.ndarray) -> np.ndarray:
    """Independent rows that span those of a matrix, whatever the units of its columns."""
    sizes = np.linalg.norm(matrix, axis=0)
    upper = np.linalg.qr(matrix / np.where(sizes > 0, sizes, 1), mode="r")
    _, spreads, axes = np.linalg.svd(upper, full_matrices=False)
    return axes[spreads > _NULL] * sizes


def departures_from_line(
    equation: Equation, terms: list[Term], variable: str, data: Mapping[str, Column]
) -> tuple[list[str], np.ndarray]:
    """The terms' columns, and weights (count, columns) that are zero on just the straight lines."""
    data = {name: data[name] for name in equation.variables(terms)}
    # A spline of log(x) contains the lines in log(x), and none in x.
    arguments = {argument for argument, _ in _bases(equation, variable)}
    axis = data[variable][0]
    if len(arguments) == 1:
        axis = evaluate(arguments.pop(), data, equation.coding.spec)
    ends = [np.full(len(axis), extreme(axis)) for extreme in (np.argmin, np.argmax)]
    share = ((axis - axis.min()) / (np.ptp(axis) or 1))[:, None]
    names, own = _columns(equation, terms, data)
    low, high = (
        _columns(equation, terms, {**data, variable: data[variable].take(end)})[1] for end in ends
    )
    with np.errstate(all="ignore"):
        departures = own - (1 - share) * low - share * high
        departures[abs(departures) <= _ROUNDING * (abs(own) + abs(low) + abs(high))] = 0
    return names, row_space(departures[np.isfinite(departures).all(1)])


def dependence_on(
    equation: Equation,
    terms: list[Term],
    variable: str,
    joint: bool,
    data: Mapping[str, Column],
    estimated: Container[str],
) -> tuple[list[str], np.ndarray]:
    """The terms' `estimated` columns, and weights (count, columns) that are zero on just the
    functions of the other variables; if `joint`, also on those of the variable alone.
    """
    data = {name: data[name] for name in equation.variables(terms)}
    first = {name: column.take(np.zeros(len(column[0]), int)) for name, column in data.items()}
    held = [data | {variable: first[variable]}] + [first | {variable: data[variable]}] * joint
    names, own = _columns(equation, terms, data)
    own = own[:, (kept := [name in estimated for name in names])]
    simpler = np.column_stack(
        [np.ones(len(own)), *(_columns(equation, terms, each)[1] for each in held)]
    )
    simpler = np.nan_to_num(simpler, posinf=0, neginf=0)
    basis = scipy.linalg.orth(simpler / np.linalg.norm(simpler, axis=0).clip(1e-300), _NULL)
    rest = own - basis @ (basis.T @ own)
    rest *= np.linalg.norm(rest, axis=0) > _NULL * np.linalg.norm(own, axis=0)
    return list(compress(names, kept)), row_space(rest)


def synthetic_rows(
    equation: Equation, terms: list[Term], estimated: Container[str]
) -> dict[str, Column] | None:
    """Made-up rows that tell the terms' `estimated` columns apart, if such rows are found."""
    width = sum(len(equation.coding.columns.get(term, ())) for term in terms)
    rng, count, data = np.random.default_rng(0), 2000 + 50 * width, {}
    for name in equation.variables(terms):
        if not len((values := _values(equation, terms, name))[0]):
            return None
        data[name] = values.take(rng.integers(len(values[0]), size=count))
    names, columns = _columns(equation, terms, data)
    defined = np.isfinite(columns).all(1)
    design = np.column_stack([np.ones(count), columns[:, [name in estimated for name in names]]])
    if len(row_space(design[defined])) < design.shape[1]:
        return None
    return {name: column.take(defined) for name, column in data.items()}


def _values(equation: Equation, terms: list[Term], variable: str) -> Column:
    """A factor's levels; or numbers within its splines, or around those that its terms mention."""
    column = equation.layout.covariates[variable]
    if isinstance(column, Labels):
        return column._replace(codes=np.arange(len(column.levels)))
    if (levels := factor_levels(equation.layout, variable)) is not None:
        return column._replace(values=np.array(levels, float))
    states = [state for _, state in _states(equation, variable)]
    mentioned = re.findall(r"(?<![\w.])\d+\.?\d*", " ".join(map(label, terms)))
    centres = [state.get("center") or state.get("alpha", {}).get(0, 0) for state in states]
    values = np.linspace(-2, 2, 4001) * abs(np.array([1, *mentioned, *centres], float)).max()
    splines = [each for each in _bases(equation, variable) if "knots" in each[1]]
    for _, state in splines:
        knots = np.unique(state["knots"])
        inside = np.linspace(knots[:-1], knots[1:], 500).ravel()
        values = np.concatenate([values, inside, np.geomspace(1e-6, 1e9, 5000)])
    for argument, state in splines:
        axis = evaluate(argument, {variable: Numbers(values)}, equation.coding.spec)
        values = values[(state["lower_bound"] <= axis) & (axis <= state["upper_bound"])]
    return column._replace(values=values)


def _states(equation: Equation, variable: str) -> list[tuple[str, dict[str, Any]]]:
    """What the transforms of one variable learnt from the fit's rows, each with its argument."""
    spec, states = equation.coding.spec, []
    for call, state in spec.transform_state.items() if spec else ():
        match ast.parse(call, mode="eval").body:
            case ast.Call(args=[first, *_]):
                # It keeps its aliases, so that a column's name is never read as Python.
                if columns_read(argument := ast.unparse(first)) == (variable,):
                    states.append((argument, state))
    return states


def _bases(equation: Equation, variable: str) -> list[tuple[str, dict[str, Any]]]:
    """The `_states` of splines and polynomials."""
    return [each for each in _states(equation, variable) if each[1].keys() & {"knots", "alpha"}]


def _columns(
    equation: Equation, terms: list[Term], data: Mapping[str, Column]
) -> tuple[list[str], np.ndarray]:
    """Their names and values (rows, columns), which may be undefined."""
    columns = equation.code(terms, data, len(next(iter(data.values()))[0]), checked=False)
    del columns[""]
    return list(columns), np.column_stack(list(columns.values()))
