"""The devices, threads and memory that fits may use."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, TypeVar

import jax

from ordjax.errors import ModelError

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Resources:
    devices: tuple[Any, ...] | None = None
    threads: int | None = None
    memory: float = 2e9


_current: ContextVar[Resources] = ContextVar("resources", default=Resources())  # noqa: B039
_worker = threading.local()


@contextmanager
def using(
    devices: Sequence[Any] | None = None, *, threads: int | None = None, memory: float | None = None
) -> Iterator[None]:
    """Set what the fits inside a `with` block run on.

    `devices` are JAX devices, by default this process's own. Devices of several hosts work after
    `jax.distributed.initialize`, if every process makes the same calls on the same data. `threads`
    defaults to the number of cores. `memory` is the budget in bytes for the data in progress.
    """
    given = {
        "devices": None if devices is None else tuple(devices),
        "threads": threads,
        "memory": memory,
    }
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if not (value if name == "devices" else value > 0):  # type: ignore[operator]
            raise ModelError(f"{name} must be more than none, not {value!r}.")
    token = _current.set(replace(_current.get(), **given))  # type: ignore[arg-type]
    try:
        yield
    finally:
        _current.reset(token)


def devices(rows: float) -> tuple[Any, ...]:
    """The devices for a job of that many rows in all."""
    chosen = _current.get().devices
    if chosen is not None:
        return chosen
    config: Any = jax.config
    default = config.jax_default_device
    if default is not None:
        return (jax.local_devices(backend=default)[0] if isinstance(default, str) else default,)
    # A small job is over on the CPU before a GPU has started on it.
    if rows < 200_000 and "cpu" in (config.jax_platforms or "cpu"):
        return (jax.local_devices(backend="cpu")[0],)
    return tuple(jax.local_devices())


@contextmanager
def locally() -> Iterator[None]:
    """Compute in float64, on this process's device for small jobs."""
    process = jax.process_index()
    own = [device for device in devices(0) if device.process_index == process]
    with jax.enable_x64(True), jax.default_device((own or jax.local_devices())[0]):
        yield


def memory() -> float:
    return _current.get().memory


def threads() -> int:
    """How many threads the caller may use: one in a worker, and one where hosts must keep step."""
    resources = _current.get()
    remote = any(d.process_index != jax.process_index() for d in resources.devices or ())
    if remote or getattr(_worker, "busy", False):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return resources.threads or cores or 1


def spread(
    function: Callable[[Item], Result], items: Sequence[Item], most: int | None = None
) -> Iterator[Result]:
    """`map` over threads, in order, with few items in progress. Compiled calls release the GIL."""
    count = min(threads(), most or threads())
    if count == 1 or len(items) < 2:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(
                _pool(count, os.getpid()).submit(
                    copy_context().run, _one_blas_thread, function, item
                )
            )
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


class _OneBlasThread:
    """Runs work with BLAS on one thread. Its own threads would spin on the cores of ours."""

    def __init__(self) -> None:
        self._lock, self._running = threading.Lock(), 0

    @cached_property
    def _controller(self) -> Any:
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController().select(user_api="blas")

    def __call__(self, function: Callable[[Item], Result], item: Item) -> Result:
        with self._lock:
            if not self._running:
                self._limit = self._controller.limit(limits=1)
            self._running += 1
        try:
            return function(item)
        finally:
            with self._lock:
                self._running -= 1
                if not self._running:
                    self._limit.restore_original_limits()


_one_blas_thread = _OneBlasThread()


@cache
def _pool(count: int, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "ordjax", lambda: setattr(_worker, "busy", True))
