"""Second-order autodiff of elementwise functions, in stages.

XLA's fusion recomputes whatever a large expression shares, so one big Hessian expression is slow.
Here JAX differentiates each small stage on its own, the results are pinned in memory, and the
chain rule joins them. Given plain arrays, every function below is plain evaluation, so a
likelihood is written once for both uses.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial, reduce
from itertools import product
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Jet(NamedTuple):
    """A value with its derivatives in numbered variables; those not listed are zero."""

    value: Array
    first: dict[int, Any]
    """Arrays, or the integer 1 for a variable's derivative in itself."""
    second: dict[tuple[int, int], Array]
    """Keyed by (a, b) with a <= b."""


Number = Array | Jet


@jax.custom_jvp
def pin(arrays: Any) -> Any:
    """Make XLA store these arrays instead of recomputing them wherever they are used."""
    return lax.platform_dependent(arrays, cpu=lax.optimization_barrier, default=lambda same: same)


pin.defjvp(lambda arrays, tangents: (pin(*arrays), *tangents))


def stored(array: Any) -> Any:
    """`pin`, in code that also runs in NumPy."""
    return array if isinstance(array, np.ndarray | np.generic) else pin(array)


# JAX's own rules for these three divide again at every order; these share one division.
@jax.custom_jvp
def reciprocal(x: Array) -> Array:
    return 1 / x


@jax.custom_jvp
def log(x: Array) -> Array:
    return jnp.log(x)


@jax.custom_jvp
def sqrt(x: Array) -> Array:
    return jnp.sqrt(x)


reciprocal.defjvps(lambda tangent, result, x: -result * tangent * result)
log.defjvps(lambda tangent, result, x: reciprocal(x) * tangent)
sqrt.defjvps(lambda tangent, result, x: 0.5 * reciprocal(result) * tangent)


def variable(value: Array, number: int) -> Jet:
    return Jet(value, {number: 1}, {})


def value_of(number: Number) -> Array:
    return number.value if isinstance(number, Jet) else number


def stack(numbers: Sequence[Number]) -> Array:
    """The values on a new first axis. Under `vmap`, `jnp.stack` would cost a transpose."""
    return jnp.concatenate([value_of(number)[None] for number in numbers])


def stage(function: Callable[..., Array], *arguments: Number) -> Number:
    """Apply an elementwise function, and carry the arguments' derivatives through it."""
    if not isinstance(arguments[0], Jet):
        return function(*arguments)
    return _chain(_differentiate(function, [value_of(a) for a in arguments]), arguments)


def stage_each(function: Callable[..., Array], calls: Sequence[Sequence[Number]]) -> list[Number]:
    """`stage` for several calls at once: the function gets them stacked on a first axis."""
    stacked = [stack(column) for column in zip(*calls, strict=True)]
    if not isinstance(calls[0][0], Jet):
        return list(function(*stacked))
    local = _differentiate(function, pin(stacked))
    return [
        _chain(jax.tree.map(lambda each, i=i: each[i], local), arguments)
        for i, arguments in enumerate(calls)
    ]


def total(numbers: Sequence[Number]) -> Number:
    """The sum of numbers."""
    value = total_of(map(value_of, numbers))
    if not isinstance(numbers[0], Jet):
        return value
    return _chain(Jet(value, dict.fromkeys(range(len(numbers)), 1), {}), numbers)


def _differentiate(function: Callable[..., Array], values: Sequence[Array]) -> Jet:
    """The function's value and derivatives in its own arguments."""

    def with_gradient(*point: Array) -> tuple[Array, tuple[Array, ...]]:
        value, pullback = jax.vjp(function, *point)
        return value, pullback(jnp.ones_like(value))

    traced_once = jax.jit(with_gradient, inline=True)
    second: dict[tuple[int, int], Any] = {}
    for a, at in enumerate(values):
        (value, first), (_, row) = jax.jvp(
            lambda moved, a=a: traced_once(*values[:a], moved, *values[a + 1 :]),
            (at,),
            (jnp.ones_like(at),),
        )
        second |= {(a, b): row[b] for b in range(a, len(values))}
    return pin(Jet(value, dict(enumerate(first)), second))


def _chain(outer: Jet, inner: Sequence[Any]) -> Jet:
    """The chain rule for f(u): first f_i u_ia, and second f_i u_iab + f_ij u_ia u_jb."""
    first: dict[int, Any] = {}
    second: dict[tuple[int, int], Any] = {}
    for i, slope in outer.first.items():
        for a, derivative in inner[i].first.items():
            _add(first, a, times(slope, derivative))
        for pair, derivative in inner[i].second.items():
            _add(second, pair, times(slope, derivative))
    for (i, j), curvature in outer.second.items():
        for one, other in {(i, j), (j, i)}:
            for (a, da), (b, db) in product(inner[one].first.items(), inner[other].first.items()):
                if a <= b:
                    _add(second, (a, b), times(times(curvature, da), db))
    return Jet(outer.value, first, second)


def times(a: Any, b: Any) -> Any:
    """Multiply, without tracing a product by the constant one."""
    return b if isinstance(a, int) else a if isinstance(b, int) else a * b


total_of: Callable[[Iterable[Any]], Any] = partial(reduce, add)
"""`sum`, without a first addition to zero."""


def _add(sums: dict[Any, Any], key: Hashable, term: Any) -> None:
    sums[key] = sums[key] + term if key in sums else term
