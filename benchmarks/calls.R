# Times R calls on one frame. Usage: Rscript calls.R FOLDER SETUP CALL...
# FOLDER holds each column as doubles. Prints the seconds of each call.
suppressMessages({library(rms); library(ordinal); library(VGAM)})
arguments <- commandArgs(TRUE)
files <- dir(arguments[1], full.names = TRUE)
d <- data.frame(setNames(lapply(files, function(f) readBin(f, "double", file.size(f) / 8)), basename(files)))
f <- reformulate(setdiff(names(d), c("y", "z", "id")), "y")
for (name in grep("^g", names(d), value = TRUE)) d[[name]] <- factor(d[[name]])
d$y <- ordered(d$y)
invisible(eval(parse(text = arguments[2])))
for (call in lapply(arguments[-(1:2)], str2lang)) {
  times <- NULL
  while (length(times) < 30 && sum(times) < 1.5) {
    start <- Sys.time()
    eval(call)
    times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
  }
  cat(if (length(times) > 2) median(times[-1]) else min(times), "\n")
}
