"""Times ordjax beside its peers on the same data, and prints a table in Markdown."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.tables import seconds

HERE = Path(__file__).parent
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
PEER_SECONDS = 45


def in_python(name, contender, options, environment):
    """The result, or the reason that there is none."""
    command = [
        sys.executable,
        "-m",
        "benchmarks.measure",
        name,
        contender,
        str(options.scale),
        "gpu" if options.gpu else "cpu",
    ]
    limit = None if contender == "ordjax" else PEER_SECONDS
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=limit, env=environment, cwd=HERE.parent
        )
    except subprocess.TimeoutExpired:
        return f"stopped after {PEER_SECONDS} s"
    return (
        json.loads(done.stdout.splitlines()[-1])
        if done.returncode == 0
        else done.stderr.strip().splitlines()[-1]
    )


def in_r(workload, rscript):
    from benchmarks.data import matrix

    data = workload.data()
    task, extra = workload.r_loop(data) if workload.r_loop else ("single", [[]])
    arrays = {"x": matrix(data), "extra": extra} | {
        name: data[[name]] for name in "yz" if name in data
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, values in arrays.items():
            np.append(np.shape(values), np.asarray(values, float).ravel("F")).tofile(
                Path(folder, name)
            )
        # A loop is credited with every core, so each of its fits gets one.
        threads = {"OPENBLAS_NUM_THREADS": "1"} if workload.r_loop else {}
        done = subprocess.run(
            [rscript, HERE / "peers.R", folder, task, *workload.r],
            capture_output=True,
            text=True,
            env=os.environ | threads,
        )
    if done.returncode:
        return {"R": done.stderr.strip().splitlines()[0]}
    lines = (line.split() for line in done.stdout.splitlines())
    cores = CORES if workload.r_loop else 1
    return {
        peer: {"warm": float(seconds) / cores, "values": list(map(float, values))}
        for peer, seconds, *values in lines
    }


def report(workload, own, others):
    """A row of the table, and whether the peers' log-likelihoods agree."""
    ratios, cells, agree = {}, [], True
    for peer, result in others.items():
        if isinstance(result, str):
            cells.append(f"{peer}: {result}")
            continue
        same = workload.tolerance == np.inf or np.allclose(
            result["values"], own["values"], 1e-7, workload.tolerance
        )
        ratios[peer], agree = result["warm"] / own["warm"], agree and same
        cells.append(
            f"{peer} {seconds(result['warm'])} ({ratios[peer]:.3g}x)" + " DISAGREES" * (not same)
        )
    if in_r_too := [ratios[peer] for peer in workload.r if peer in ratios]:
        ratios["R"] = min(in_r_too)
    verdict = ""
    if workload.target and workload.target[0] in ratios:
        peer, least = workload.target
        verdict = f"{least:g}x {peer}: {'met' if ratios[peer] >= least else 'MISSED'}"
    row = [
        workload.title,
        seconds(own["warm"]),
        seconds(own["cold"]),
        seconds(own["first run"]),
        f"{own['peak'] / 1e6:.0f} MB",
        "; ".join(cells),
        verdict,
    ]
    return "| " + " | ".join(row) + " |", agree


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads to run; by default all")
    parser.add_argument("--gpu", action="store_true", help="run the JAX contenders on the GPU")
    parser.add_argument("--alone", action="store_true", help="skip the peers")
    parser.add_argument(
        "--scale", type=float, default=1, help="multiply the sizes, to try nearby ones"
    )
    options = parser.parse_args()
    environment = os.environ | ({} if options.gpu else {"JAX_PLATFORMS": "cpu"})
    os.environ["JAX_PLATFORMS"] = "cpu"  # This process only prepares data.
    import jax

    from benchmarks.workloads import workloads

    every, rscript = workloads(options.scale), shutil.which("Rscript")
    if unknown := set(options.names) - set(every):
        parser.error(f"no workload {unknown.pop()!r}; choose from {', '.join(every)}")
    if not rscript:
        print("Rscript is not on the PATH, so the R peers are left out. See docs/performance.md.\n")
    print(
        "| Work | Warm | Later run | First run | Peak memory | Peers (their time / ours) "
        "| At least |\n|---|---|---|---|---|---|---|"
    )
    sound, own = True, None
    for name in options.names or every:
        with tempfile.TemporaryDirectory() as folder:
            cached = environment | {"ORDJAX_CACHE": folder}
            first, own = (in_python(name, "ordjax", options, cached) for _ in range(2))
        if isinstance(first, str) or isinstance(own, str):
            sys.exit(f"{name}: {first if isinstance(first, str) else own}")
        workload, own["first run"] = every[name], first["cold"]
        others = in_r(workload, rscript) if rscript and workload.r and not options.alone else {}
        others |= {
            peer: in_python(name, peer, options, environment | {"ORDJAX_CACHE": "off"})
            for peer in workload.python
            if not options.alone
        }
        row, agree = report(workload, own, others)
        print(row, flush=True)
        sound &= agree
    print(
        f"\nJAX {jax.__version__} on {own['device']}, {CORES} cores. Importing ordjax took "
        f"{seconds(own['import'])}."
    )
    sys.exit(not sound)


if __name__ == "__main__":
    main()
