"""Times one contender on one workload, in a process of its own, and prints the result as JSON."""

import json
import os
import re
import sys
import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from statistics import median


def resident(field):
    """Bytes in memory, now (VmRSS) or at the peak (VmHWM)."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def main(name, contender, scale, platform):
    linux = sys.platform == "linux"
    if contender == "one core" and linux:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    import formulaic, jax, numpy, pandas  # noqa: E401, F401, I001

    start = time.perf_counter()
    import ordjax

    imported = time.perf_counter() - start
    from benchmarks.workloads import workloads

    warnings.simplefilter("ignore", ordjax.OrdjaxWarning)
    workload = workloads(float(scale))[name]
    with ordjax.using(jax.devices("gpu")) if platform == "gpu" else nullcontext():
        data = workload.data()
        call = workload.python.get(contender, workload.ordjax)(data)
        if linux:
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, times = resident("VmRSS") if linux else 0, []
        while len(times) < 2 or (len(times) < 30 and sum(times[1:]) < 3):
            start = time.perf_counter()
            values = call()
            times.append(time.perf_counter() - start)
            if len(times) == 1:
                peak = resident("VmHWM") - before if linux else numpy.nan
    result = {"import": imported, "cold": times[0], "warm": median(times[1:]), "peak": peak}
    print(
        json.dumps(
            result
            | {"values": numpy.ravel(values).tolist(), "device": jax.devices()[0].device_kind}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
