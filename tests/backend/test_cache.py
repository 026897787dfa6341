"""The folder of compiled programs can never change a result or break a run."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from ordjax.backend import cache, compiling, resources
from ordjax.core.cells import dependence
from ordjax.core.links import LINKS


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ORDJAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    done, compile_ = [], compiling.Program._compile
    monkeypatch.setattr(compiling.Program, "_compile", lambda *a: done.append(1) or compile_(*a))
    return done


def is_right(function=dependence):
    """Run a program anew, as another process would."""
    with resources.locally():
        ratio = compiling.jit(function)(*np.full((4, 1), 0.5), np.log([9.0]))
    return float(ratio[0]) == pytest.approx(1.5)


def test_a_program_is_compiled_once(folder, compilations):
    assert is_right() and is_right()
    assert len(compilations) == len(list(folder.iterdir())) == 1
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:900] + bytes([b[900] ^ 1]) + b[901:]],
)
def test_a_damaged_entry_is_replaced(folder, compilations, damage):
    is_right()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert is_right() and is_right()
    assert len(compilations) == 2


@pytest.mark.parametrize("code", [28, 30], ids=["full", "read-only"])
@pytest.mark.parametrize("call", ["tempfile.mkstemp", "os.replace"])
def test_a_disk_that_takes_nothing(folder, monkeypatch, call, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(call, refuse)
    assert is_right()
    assert not list(folder.iterdir())


def test_no_home_and_no_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for name in ("ORDJAX_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    assert cache.folder() is None and is_right()
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.folder().is_relative_to(tmp_path)
    monkeypatch.setenv("ORDJAX_CACHE", "off")
    assert cache.folder() is None and is_right()


@pytest.mark.parametrize("exposed", ["folder", "entry", "owner"])
def test_what_others_could_have_written_is_not_read(folder, compilations, monkeypatch, exposed):
    is_right()
    if exposed == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    else:
        (folder if exposed == "folder" else next(folder.iterdir())).chmod(0o770)
    assert is_right()
    assert len(compilations) == 2


def test_the_entries_used_longest_ago_go(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 3500)
    cache.folder().joinpath("notes.txt").write_bytes(bytes(9000))
    for age, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.ordjax", (age, age))
    cache.read("a")
    cache.write("d", bytes(1000))
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d", "notes"]


def test_the_key_covers_the_installation_and_the_flags(monkeypatch):
    def key():
        cache._installation.cache_clear()
        return cache.key(jax.devices()[:1], "program")

    original, read = key(), Path.read_bytes
    for change in (
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
        lambda patch: patch.setattr(jax, "__version__", "0"),
        lambda patch: patch.setattr(cache.jaxlib, "__version__", "0"),
        lambda patch: patch.setattr(cache, "_cpu_features", list),
        lambda patch: patch.setattr(
            Path, "read_bytes", lambda p: read(p) + b"#" * (p.name == "links.py")
        ),
    ):
        with monkeypatch.context() as patch:
            change(patch)
            assert key() != original
    assert key() == original


def test_a_users_function_or_link_is_not_stored(folder, monkeypatch):
    assert is_right(lambda *arguments: dependence(*arguments))
    monkeypatch.setitem(LINKS, "logit", LINKS["probit"])
    assert is_right()
    assert not list(folder.glob("*"))


SCRIPT = """
import jax, ordjax as oj
from tests.support import TREND, sample
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
fit = oj.fit("y ~ a + t", sample())
results = fit.loglik, fit.se["a"], fit.mean()["se"].sum(), fit.check_odds()["p"].sum()
print(*results, sum("compile" in event for event in events))
"""


def start(**environment):
    command = [sys.executable, "-c", SCRIPT]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    )


@pytest.mark.slow
def test_sixteen_processes_at_once_and_then_no_compilation(folder):
    *wanted, _ = start(ORDJAX_CACHE="off").communicate()[0].split()
    assert len(wanted) == 4
    for process in [start() for _ in range(16)]:
        assert process.communicate()[0].split()[:-1] == wanted
    assert start().communicate()[0].split() == [*wanted, "0"]


@pytest.mark.slow
def test_beside_jaxs_own_cache(folder, tmp_path):
    theirs = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    *wanted, _ = start(ORDJAX_CACHE="off", **theirs).communicate()[0].split()
    assert (
        start(ORDJAX_CACHE=str(tmp_path / "other"), **theirs).wait() == start(**theirs).wait() == 0
    )
    assert start(**theirs).communicate()[0].split() == [*wanted, "0"]
