import ast
import pickle
import subprocess
import sys
import tomllib
from dataclasses import fields
from pathlib import Path

import pandas as pd
import pytest

import ordjax
from benchmarks import calls
from ordjax.__main__ import main
from ordjax.fitting.estimates import Estimates
from tests.support import TREND, sample

LAYERS = [
    "errors",
    "core",
    "backend",
    "estimation",
    "penalties",
    "models",
    "design",
    "fitting",
    "inference",
    "report",
    "results",
    "refits",
    "loading",
    "simulation",
    "plot",
    "latent",
    "sklearn",
    "nn",
    "numpyro",
]
PACKAGE = Path(ordjax.__file__).parent


def imports(path):
    """The dotted names that a file imports, each with the name that it takes from there."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def files():
    for path in PACKAGE.rglob("*.py"):
        if not (layer := path.relative_to(PACKAGE).parts[0].removesuffix(".py")).startswith("__"):
            yield layer, path


def test_imports_flow_one_way():
    for layer, path in files():
        names = [name.split(".") for name in imports(path)]
        used, libraries = (
            {name[1] for name in names if name[0] == "ordjax"},
            {name[0] for name in names},
        )
        assert used <= set(LAYERS[: LAYERS.index(layer) + 1]), path
        assert layer not in ("core", "backend", "estimation") or "pandas" not in libraries, path
        assert layer == "design" or "formulaic" not in libraries, path


def test_only_fitting_sees_the_engine():
    storage = {
        "band",
        "working",
        "working_x",
        "row_scores",
        "covariance",
        "bread",
        "estimator",
        "plan",
        "standard",
    }
    for layer, path in files():
        if LAYERS.index(layer) > LAYERS.index("fitting"):
            hidden = ("ordjax.backend", "ordjax.estimation", "ordjax.fitting.covariance")
            hidden += () if layer in ("nn", "numpyro") else ("jax",)
            assert not [name for name in imports(path) if name.startswith(hidden)], path
            nodes = ast.walk(ast.parse(path.read_text()))
            assert not storage & {n.attr for n in nodes if isinstance(n, ast.Attribute)}, path


def test_statuses_are_decided_without_the_hardware():
    hardware = ("jax", "ordjax.backend.resources", "ordjax.backend.kernel", "ordjax.backend.compil")
    for path in (PACKAGE / "estimation").glob("*.py"):
        # One file is traced into a program, for whichever device the backend chooses.
        banned = hardware[1:] if path.name == "replicate_fits.py" else hardware
        assert not [name for name in imports(path) if name.startswith(banned)], path


def test_no_two_files_share_a_name():
    names = [path.name for path in PACKAGE.rglob("*.py") if path.name != "__init__.py"]
    assert len(names) == len(set(names))


def test_estimates_answer_without_their_rows():
    fit, new = ordjax.fit(TREND, sample(2000)), sample(3)
    stored = pickle.dumps(Estimates(*(getattr(fit, field.name) for field in fields(Estimates))))
    assert len(stored) < 12_000  # One column of the rows would take 16,000.
    for call, *arguments in [
        ("tidy",),
        ("odds_ratios",),
        ("contrast", "a - t"),
        ("probabilities", new),
        ("mean", new),
    ]:
        function = getattr(ordjax.Fit, call)
        pd.testing.assert_frame_equal(
            function(pickle.loads(stored), *arguments), function(fit, *arguments)
        )


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert ordjax.__version__ == project["version"]


def test_importing_loads_no_optional_library():
    optional = {"equinox", "optax", "matplotlib", "sklearn", "numpyro", "polars"}
    script = f"import sys, ordjax; sys.exit(len({optional} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.slow
def test_the_tour(capsys):
    main()
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("3.18", "x[trend]", "refits in"))


@pytest.mark.slow
def test_the_benchmark_of_calls_runs(capsys, monkeypatch):
    monkeypatch.setattr(calls.shutil, "which", lambda _: None)
    calls.main(["Fit 50 x", "residuals, 2,000"])
    assert capsys.readouterr().out.count(" ms | ") >= 2


@pytest.mark.slow
def test_the_benchmark_runs_and_its_peers_agree():
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "large", "--scale", "0.001"],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[1],
    )
    assert done.returncode == 0
    assert "plain JAX" in done.stdout and "statsmodels" in done.stdout
