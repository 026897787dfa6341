"""Compiled programs: XLA's options for them, and their reuse within and between processes."""

import pickle
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled
lazy from jaxlib.cpu import _lapack

from ordjax.backend import cache
from ordjax.core.links import LINKS

_TUNED = {
    # By default XLA leaves half of an AVX-512 register empty.
    "xla_cpu_prefer_vector_width": 512,
    # Both passes split operations that are only a block long, and our threads have the cores.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter",
}
_QUICK = {"xla_backend_optimization_level": 1}
_BUILT_IN_LINKS = dict(LINKS)


def jit(
    function: Callable[..., Any], *, small: bool = True, devices: tuple[jax.Device, ...] = ()
) -> Program:
    """Like `jax.jit`, favouring a short compilation over a short run if the work is small."""
    return Program(function, _TUNED | _QUICK if small else _TUNED, devices)


@dataclass(eq=False)
class Program:
    """A function of arrays, compiled for each signature. Call it under `resources.on`.

    If it is one of the package's own functions, or a `partial` of one with plain arguments, its
    executables are kept in the `cache`, from which a later process loads them without tracing.
    """

    function: Callable[..., Any]
    options: dict[str, Any]
    devices: tuple[jax.Device, ...] = ()
    """If it runs on several, and not on the default one."""
    _executables: dict[Any, Compiled] = field(default_factory=dict)
    _locks: dict[Any, threading.Lock] = field(default_factory=dict)

    def __call__(self, *arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        config: Any = jax.config
        types = tuple((x.shape, x.dtype) if hasattr(x, "shape") else type(x) for x in leaves)
        signature = tree, types, self.devices or (config.jax_default_device,)
        if signature not in self._executables:
            with self._locks.setdefault(signature, threading.Lock()):
                if signature not in self._executables:
                    self._executables[signature] = self._obtain(*signature, leaves)
        return self._executables[signature](*leaves)

    def _obtain(
        self, tree: Any, types: Any, devices: tuple[Any, ...], leaves: list[Any]
    ) -> Compiled:
        name = _name_of(self.function)
        # A program knows a link only by its name, and hosts must compile in step.
        storable = (
            name and LINKS == _BUILT_IN_LINKS and len({d.process_index for d in devices}) == 1
        )
        if not (storable and cache.folder()):
            return self._compile(tree, leaves)
        key = cache.key(devices, name, tree, types, self.options)
        # Whatever goes wrong with an entry costs a compilation, and no more.
        with suppress(Exception):
            if (entry := cache.read(key)) is not None:
                return _loaded(entry, devices)
        # An executable that came out of JAX's own cache is stored without its code, and would
        # fail when run. Under a new name it is never found there.
        executable = self._compile(tree, leaves, f"ordjax_{uuid.uuid4().hex}")
        with suppress(Exception):
            cache.write(key, pickle.dumps(serialize_executable.serialize(executable)))
        return executable

    def _compile(self, tree: Any, leaves: list[Any], name: str = "ordjax") -> Compiled:
        def of_leaves(*leaves: Any) -> Any:
            return self.function(*tree.unflatten(leaves))

        of_leaves.__name__ = name
        lowered = jax.jit(of_leaves).lower(*leaves)
        try:
            return lowered.compile(self.options)
        except jax.errors.JaxRuntimeError:  # XLA drops options from release to release.
            return lowered.compile()


def _name_of(function: Any) -> str | None:
    """What tells one of the package's functions from all others, or None for any other."""
    if isinstance(function, partial):
        bound = [*function.args, *function.keywords.values()]
        names = [_name_of(function.func), *(_name_of(x) if callable(x) else repr(x) for x in bound)]
        return None if None in names else f"{names}{list(function.keywords)}"
    name = f"{function.__module__}.{function.__qualname__}"
    return name if name.startswith("ordjax.") and "<" not in name else None


def _loaded(entry: bytes, devices: tuple[jax.Device, ...]) -> Compiled:
    # Only lowering sets up the LAPACK handlers, without which a loaded program would crash.
    _lapack.initialize()
    serialized, in_tree, out_tree = pickle.loads(entry)
    return serialize_executable.deserialize_and_load(
        serialized, in_tree, out_tree, devices[0].client, devices
    )
