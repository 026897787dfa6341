"""Whole scripts, each in a new process: `python -m benchmarks.scripts`.

A first run has an empty cache of compiled programs, and a later run has what the first left.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.data import survey
from benchmarks.tables import seconds

HERE, REPEATS = Path(__file__).parent, 5


def timed(*command, cache="off"):
    """The seconds from a process's start to its end, and what it printed."""
    start = time.perf_counter()
    done = subprocess.run(
        command,
        check=True,
        capture_output=True,
        text=True,
        cwd=HERE.parent,
        env=os.environ | {"ORDJAX_CACHE": str(cache)},
    )
    return time.perf_counter() - start, done.stdout


def logliks(printed):
    return np.array(printed.splitlines()[-1].split()[1:], float)


def main():
    rscript, times = shutil.which("Rscript"), {}
    with tempfile.TemporaryDirectory() as folder:
        survey(1525).to_csv(data := Path(folder, "survey.csv"), index=False)
        everyday = {"The everyday script": "4", "The same, with one model profiled and tested": "1"}
        scripts = {name: ["benchmarks.everyday", data, count] for name, count in everyday.items()}
        scripts["The tour"] = ["ordjax"]
        for repeat in range(REPEATS):
            once = {"imports": timed(sys.executable, "-c", "import formulaic, jax, pandas")}
            for name, arguments in scripts.items():
                for run in ("first", "later"):
                    once[name, run] = timed(
                        sys.executable, "-m", *arguments, cache=Path(folder, f"{name} {repeat}")
                    )
                if rscript and name in everyday:
                    once[name, "R"] = timed(rscript, HERE / "everyday.R", *arguments[1:])
                    both = (logliks(once[name, run][1]) for run in ("later", "R"))
                    np.testing.assert_allclose(*both, 1e-8)
            for key, (elapsed, _) in once.items():
                times.setdefault(key, []).append(elapsed)
    times = {key: median(values) for key, values in times.items()}
    print("| Script | Run | Beyond the imports | In all | R in all (over ours beyond them) |")
    print("|---|---|---|---|---|")
    for name in scripts:
        for run in ("first", "later"):
            beyond, peer = times[name, run] - times["imports"], ""
            if in_r := times.get((name, "R")):
                peer = f"{seconds(in_r)} ({in_r / beyond:.2g}x)"
            print(f"| {name} | {run} | {seconds(beyond)} | {seconds(times[name, run])} | {peer} |")
    print(
        f"\nMedians of {REPEATS}. jax, pandas and formulaic import in {seconds(times['imports'])}."
    )


if __name__ == "__main__":
    main()
