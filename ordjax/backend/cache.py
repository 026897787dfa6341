"""The folder of compiled programs. An entry is run as code, so only a private folder is used."""

import hashlib
import os
import platform
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import platformdirs

LIMIT = 500_000_000
"""Bytes. Past this, the entries that were used longest ago are deleted."""
_SUFFIX = ".ordjax"
_DIGEST = hashlib.sha256().digest_size


def folder() -> Path | None:
    """The cache's folder, made if need be. None if it is off, out of reach or not private."""
    setting = os.environ.get("ORDJAX_CACHE", "")
    if setting.lower() == "off":
        return None
    try:
        path = Path(setting or platformdirs.user_cache_dir("ordjax", appauthor=False)).expanduser()
        path.mkdir(0o700, parents=True, exist_ok=True)
        return path if _is_private(path.stat()) else None
    except OSError, RuntimeError:  # The second is Python's word for no home folder.
        return None


def key(devices: Sequence[jax.Device], *description: Any) -> str:
    """The name of the entry of a program, which covers all that its machine code depends on."""
    settings = {
        name: value
        for name, value in jax.config.values.items()
        if re.search("optimization|memory_fitting|precision|dtype", name)
    }
    target = [(d.platform, d.device_kind, d.id, d.client.platform_version) for d in devices]
    parts = _installation(), os.environ.get("XLA_FLAGS"), settings, target, description
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def read(key: str) -> bytes | None:
    """An entry's content, if it is there and unaltered."""
    if (root := folder()) is None or not (path := root / (key + _SUFFIX)).exists():
        return None
    with path.open("rb") as file:
        if not _is_private(os.fstat(file.fileno())):
            return None
        digest, content = file.read(_DIGEST), file.read()
    with suppress(OSError):  # A read-only cache still serves.
        path.touch()
    return content if digest == _digest(key, content) else None


def write(key: str, content: bytes) -> None:
    """Store an entry whole or not at all, so that processes can share the folder."""
    if (root := folder()) is None:
        return
    handle, draft = tempfile.mkstemp(_SUFFIX, "draft-", root)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(_digest(key, content) + content)
        os.replace(draft, root / (key + _SUFFIX))
    finally:
        Path(draft).unlink(missing_ok=True)
    _evict(root)


def _evict(root: Path) -> None:
    entries = [(path.stat(), path) for path in root.glob("*" + _SUFFIX)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if (total := total + status.st_size) > LIMIT:
            path.unlink(missing_ok=True)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _is_private(status: os.stat_result) -> bool:
    """Is it this user's, and can nobody else write to it? Windows keeps users' folders apart."""
    return os.name == "nt" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


@cache
def _installation() -> tuple[Any, ...]:
    """The package's source, the versions that it runs on, and the CPU's features."""
    package = Path(__file__).parents[1]
    source = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(package.rglob("*.py")))))
    versions = jax.__version__, jaxlib.__version__, np.__version__, sys.version
    return source.hexdigest(), versions, platform.machine(), _cpu_features()


def _cpu_features() -> Any:
    """Linux lists them all. Elsewhere there are NumPy's, and the name of the processor."""
    if sys.platform != "linux":
        return np.show_config("dicts")["SIMD Extensions"], platform.processor()
    with open("/proc/cpuinfo") as file:
        first_core = takewhile(str.strip, file)
        return [line for line in first_core if re.match("model name|flags|Features|CPU ", line)]
