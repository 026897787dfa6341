"""The devices, threads and memory that fits may use."""

import math
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import jax
from jax._src import xla_bridge
lazy from threadpoolctl import ThreadpoolController

from ordjax.errors import ModelError, OrdjaxError


@dataclass(frozen=True)
class Resources:
    devices: tuple[Any, ...] | None = None
    threads: int | None = None
    memory: float | None = None


_current: ContextVar[Resources] = ContextVar("resources", default=Resources())  # noqa: B039
_worker = threading.local()
_blas_lock = threading.Lock()
_forked = False


@contextmanager
def using(
    devices: Sequence[Any] | None = None, *, threads: int | None = None, memory: float | None = None
) -> Iterator[None]:
    """Set what the fits inside a `with` block run on.

    `devices` are JAX devices, by default this process's own. Devices of several hosts work after
    `jax.distributed.initialize`, if every process makes the same calls on the same data. `threads`
    defaults to the number of cores, or to a container's CPU quota. `memory` is the budget in bytes
    for the data in progress: by default 2 GB, or on an accelerator what it has.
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
    _refuse_forked()
    if (chosen := _chosen_devices()) is not None:
        return chosen
    # A small job is over on the CPU before a GPU has started on it.
    return (host(),) if rows < 200_000 else tuple(jax.local_devices())


def are_cpus(devices: Sequence[Any]) -> bool:
    return devices[0].platform == "cpu"


def host() -> Any:
    """This process's CPU, unless JAX was told to do without it."""
    config: Any = jax.config
    has_cpu = "cpu" in (config.jax_platforms or "cpu")
    return jax.local_devices(backend="cpu" if has_cpu else None)[0]


def _chosen_devices() -> tuple[Any, ...] | None:
    """Those of `using`, or else JAX's default device if the caller has set one."""
    config: Any = jax.config
    chosen, default = _current.get().devices, config.jax_default_device
    if chosen is not None or default is None:
        return chosen
    return (jax.local_devices(backend=default)[0] if isinstance(default, str) else default,)


@contextmanager
def on(device: Any) -> Iterator[None]:
    """Run on a device in float64, whatever the caller's JAX settings. These hold for one thread.

    A failed search holds NaN and inf by design, so the checks for those are off.
    """
    with (
        jax.enable_x64(True),
        jax.default_device(device),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def locally() -> AbstractContextManager[None]:
    """Run `on` this process's device for small jobs."""
    _refuse_forked()
    return on(host())


def _note_fork() -> None:
    global _forked
    _forked = xla_bridge.backends_are_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _refuse_forked() -> None:
    if _forked:
        raise OrdjaxError(
            "This process was forked from one that had run JAX, and JAX would hang in it. Start "
            'workers with multiprocessing.get_context("spawn"), or use oj.fit_many.'
        )


def memory() -> float:
    return _current.get().memory or 2e9


def device_memory(device: Any) -> float:
    """The budget on an accelerator: the caller's, or else all that JAX may take of it."""
    local = device if device.process_index == jax.process_index() else jax.local_devices()[0]
    return _current.get().memory or (local.memory_stats() or {}).get("bytes_limit", memory())


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(
        error, jax.errors.JaxRuntimeError | ValueError
    ) and "RESOURCE_EXHAUSTED" in str(error)


def threads() -> int:
    """How many threads the caller may use: one in a worker, and one where hosts must keep step."""
    resources = _current.get()
    remote = any(d.process_index != jax.process_index() for d in resources.devices or ())
    if remote or getattr(_worker, "busy", False):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return resources.threads or min(cores or 1, cpu_quota() or cores or 1)


@cache
def cpu_quota(root: Path = Path("/")) -> int | None:
    """The cores that a container's limit on CPU time amounts to, if Linux has set one.

    A process sees all of the host's cores, and threads past its quota only make each other wait.
    """
    quotas = []
    with suppress(OSError):
        groups = re.findall(
            r":(|[\w,]*\bcpu\b[\w,]*):/(.*)", (root / "proc/self/cgroup").read_text()
        )
        for controllers, group in groups:
            # Version 2 of control groups names no controller. A parent's limit also binds.
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # The second, for a quota of "max".
                    place = root / "sys/fs/cgroup" / controllers / folder
                    quota, period = " ".join((place / name).read_text() for name in files).split()
                    quotas.append(math.ceil(int(quota) / int(period)))
    return min((quota for quota in quotas if quota > 0), default=None)


def spread[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], most: int | None = None
) -> Iterator[Result]:
    """`map` over threads, in order, with few items in progress. Compiled calls release the GIL."""
    _refuse_forked()
    count = min(threads(), most or threads())
    if count == 1 or len(items) < 2:
        yield from map(function, items)
        return
    context, pool, waiting = _workers_context(), _pool(count), iter(items)
    pending: deque[Future[Result]] = deque()
    try:
        for _ in items:
            with one_blas_thread():
                more = islice(waiting, 2 * count + 1 - len(pending))
                pending.extend(pool.submit(context.copy().run, function, item) for item in more)
                result = pending.popleft().result()
            yield result
    finally:
        for future in pending:
            future.cancel()


def in_background(prepare: Callable[[], Any]) -> None:
    """Start work whose only effect is to save time later, if there is a core for it."""
    if threads() > 1:
        _pool(1).submit(_workers_context().run, prepare)


def _workers_context() -> Context:
    """JAX's default device is the calling thread's alone, so the workers are told of it."""
    context = copy_context()
    context.run(_current.set, replace(_current.get(), devices=_chosen_devices()))
    return context


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """While the caller waits for our threads, BLAS's own would spin on their cores.

    The limit is the whole process's, and only the thread that set it can lift it. So one caller
    at a time sets it, and lifts it before any of the user's code runs.
    """
    with ExitStack() as stack:
        if _blas_lock.acquire(blocking=False):
            stack.callback(_blas_lock.release)
            stack.enter_context(_blas().limit(limits=1))
        yield


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@cache
def _pool(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "ordjax", lambda: setattr(_worker, "busy", True))
