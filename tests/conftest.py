import os
from collections import Counter
from pathlib import Path

import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Workers and later runs share their compilations, and the user's own cache is left alone.
os.environ.setdefault("ORDJAX_CACHE", str(Path(__file__).parents[1] / ".pytest_cache" / "ordjax"))


@pytest.fixture
def x64():
    import jax

    with jax.enable_x64(True):
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if marker := item.get_closest_marker("slow_after"):
            seen[item.function] += 1
            if seen[item.function] > marker.args[0]:
                item.add_marker("slow")
