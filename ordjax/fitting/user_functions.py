"""A user's function of the parameters by name, with its derivatives by autodiff."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from ordjax.backend import resources
from ordjax.errors import ModelError, choose

Function = Callable[[Mapping[str, Any]], Any]
Spelling = Callable[[str], str]
"""From another name for a parameter to its own."""


class Linearised(NamedTuple):
    labels: pd.Index
    values: np.ndarray
    """(points, outputs)."""
    gradients: np.ndarray
    """(points, outputs, parameters read)."""
    read: np.ndarray
    """The positions of the parameters that the function reads."""


class _ByName(Mapping[str, Any]):
    def __init__(self, names: pd.Index, value_at: Callable[[int], Any], spell: Spelling) -> None:
        self._names, self._value_at, self._spell = names, value_at, spell

    def __getitem__(self, name: str) -> Any:
        if (name := self._spell(name)) not in self._names:
            choose("parameter", name, self._names)
        return self._value_at(self._names.get_loc(name))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def linearise(
    function: Function, names: pd.Index, points: np.ndarray, spell: Spelling = str
) -> Linearised:
    """At points (count, names). The function returns a number, an array or a mapping of numbers."""
    inputs: dict[int, Any] = {}

    def noting(position: int) -> Any:
        inputs[position] = points[:, position]
        return jnp.asarray(points[0, position])

    def outputs(inputs: dict[int, Any]) -> tuple[Any, Any]:
        result = function(_ByName(names, inputs.__getitem__, spell))
        leaves = list(result.values()) if isinstance(result, Mapping) else result
        return (jax.tree.leaves(leaves),) * 2

    differentiate = jax.jacrev(outputs, has_aux=True)
    try:
        with resources.locally():
            first = function(_ByName(names, noting, spell))
            # One point needs no tracing, and so may pass through Python's branches.
            if len(points) == 1:
                slopes, values = differentiate({i: column[0] for i, column in inputs.items()})
            else:
                slopes, values = jax.jit(jax.vmap(differentiate))(inputs)
            slopes, values = jax.tree.map(
                lambda a: np.reshape(np.asarray(a), (len(points), -1)), (slopes, values)
            )
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ModelError(
            "The function must compute with jax.numpy, so that it can be differentiated: write "
            "jnp.exp for np.exp or math.exp."
        ) from error
    values = np.hstack(values)
    gradients = np.empty((*values.shape, len(inputs)))
    for column, position in enumerate(inputs):
        gradients[..., column] = np.hstack([slope[position] for slope in slopes])
    labels = pd.Index(list(first)) if isinstance(first, Mapping) else pd.RangeIndex(values.shape[1])
    return Linearised(labels, values, gradients, np.array(list(inputs), int))
