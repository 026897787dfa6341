import ast
import subprocess
import sys
from pathlib import Path

import ordjax
from benchmarks import calls
from ordjax.__main__ import main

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
    "simulation",
]
PACKAGE = Path(ordjax.__file__).parent


def test_imports_flow_one_way():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        nodes = list(ast.walk(ast.parse(path.read_text())))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        modules += [
            alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names
        ]
        if layer in LAYERS:
            used = {module.split(".")[1] for module in modules if module.startswith("ordjax.")}
            assert used <= set(LAYERS[: LAYERS.index(layer) + 1]), path
        assert layer not in ("core", "backend", "estimation") or "pandas" not in modules, path
        assert layer == "design" or not any(module.startswith("formulaic") for module in modules), (
            path
        )


def test_importing_loads_no_optional_library():
    optional = {"optax", "matplotlib", "sklearn", "numpyro", "polars"}
    script = f"import sys, ordjax; sys.exit(len({optional} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_tour(capsys):
    main()
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("1.1581", "x[trend]", "refits in"))


def test_the_benchmark_of_calls_runs(capsys, monkeypatch):
    monkeypatch.setattr(calls.shutil, "which", lambda _: None)
    calls.main(["Fit 50 x", "residuals, 2,000"])
    assert capsys.readouterr().out.count(" ms | ") >= 2


def test_the_benchmark_runs_and_its_peers_agree():
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "large", "--scale", "0.001"],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[1],
    )
    assert done.returncode == 0
    assert "plain JAX" in done.stdout and "statsmodels" in done.stdout
