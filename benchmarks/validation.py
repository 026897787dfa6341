"""`oj.validate` beside rms's `validate`, in one run: `python -m benchmarks.validation`."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import ordjax as oj
from benchmarks.data import frame, terms
from benchmarks.tables import seconds

ROWS, COLUMNS, ROUNDS = 2000, 10, 3

IN_R = """
suppressMessages(library(rms))
arguments <- commandArgs(TRUE)
data <- read.csv(arguments[1])
for (fitter in c(lrm, orm)) {
    fit <- fitter(as.formula(arguments[2]), data, x = TRUE, y = TRUE)
    invisible(validate(fit, B = 3))
    set.seed(0)
    elapsed <- system.time(table <- validate(fit, B = as.integer(arguments[3])))[["elapsed"]]
    cat(elapsed, table["Dxy", "index.orig"], table[c("Dxy", "Slope"), "optimism"], "\n")
}
"""


def timed(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def in_r(data, formula, replicates):
    """For lrm and for orm: the seconds, the apparent D, and the optimism of D and of the slope."""
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(rows := Path(folder, "data.csv"), index=False)
        (script := Path(folder, "validate.R")).write_text(IN_R)
        printed = subprocess.check_output(["Rscript", script, rows, formula, str(replicates)])
    return np.array(printed.split(), float).reshape(2, 4)


def main(replicates=200):
    data = frame(ROWS, COLUMNS)
    fit = oj.fit(formula := f"y ~ {terms(data)}", data)
    first, table = timed(lambda: oj.validate(fit, replicates, seed=0))
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours.append(median(timed(lambda: oj.validate(fit, replicates, 0))[0] for _ in range(9)))
        if shutil.which("Rscript"):
            theirs.append(in_r(data, formula, replicates))
    print(f"{ROWS:,} x {COLUMNS} with {replicates} resamples. Medians of {ROUNDS} rounds.\n")
    print("| Call | Time | Over ours (range) | Somers' D | Its optimism | The slope's optimism |")
    print("|---|---|---|---|---|---|")
    row = "| {} | {} | {} | {:.4f} | {:.4f} | {:.3f} |".format
    values = (
        table.loc["somers_d", "apparent"],
        *table["optimism"][["somers_d", "calibration_slope"]],
    )
    print(row("`oj.validate`", f"{seconds(median(ours))} (first: {seconds(first)})", "", *values))
    for name, runs in zip(["lrm", "orm"], zip(*theirs, strict=True), strict=False):
        times, ratios = np.array(runs)[:, 0], np.array(runs)[:, 0] / ours
        ratio = f"{median(ratios):.0f}x ({ratios.min():.0f} to {ratios.max():.0f})"
        print(row(f"rms's `validate` of `{name}`", seconds(median(times)), ratio, *runs[0][1:]))
        np.testing.assert_allclose(runs[0][1], values[0], atol=1e-3)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
