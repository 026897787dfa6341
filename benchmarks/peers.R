# Times R's fitters. Usage: Rscript peers.R FOLDER TASK PEER...
# FOLDER holds the data as binary matrices. Prints a line per peer: name, seconds, log-likelihoods.
suppressMessages({library(rms); library(ordinal); library(VGAM)})
arguments <- commandArgs(TRUE)

read <- function(name) {
  file <- file(file.path(arguments[1], name), "rb")
  on.exit(close(file))
  shape <- readBin(file, "double", 2)
  matrix(readBin(file, "double", prod(shape)), shape[1])
}
x <- read("x")
colnames(x) <- paste0("x", seq_len(ncol(x)))
y <- drop(read("y"))
frame <- function() data.frame(y = ordered(y), x)
formula <- reformulate(colnames(x), "y")

# Each of these prepares what it can, untimed, and returns the call to time.
fitters <- list(
  orm.fit = function(x, y) function() -tail(orm.fit(x, y, compstats = FALSE)$deviance, 1) / 2,
  lrm.fit = function(x, y) function() -tail(lrm.fit(x, y, compstats = FALSE)$deviance, 1) / 2,
  clm.fit = function(x, y, weights = rep(1, length(y))) {
    x <- cbind("(Intercept)" = 1, x)
    y <- ordered(y)
    function() clm.fit(y, x, weights = weights)$logLik
  }
)
singles <- list(
  clm = function(data = frame()) { force(data); function() clm(formula, data = data)$logLik },
  orm = function(data = frame()) { force(data); function() -tail(orm(formula, data = data)$deviance, 1) / 2 },
  confint = function(fit = clm(formula, data = frame())) { force(fit); function() { confint(fit); fit$logLik } },
  vglm = function(data = frame()) {
    cuts <- nlevels(data$y) - 1
    constraints <- c(list(diag(cuts)), rep(list(cbind(1, seq_len(cuts) - 1)), ncol(x)))
    names(constraints) <- c("(Intercept)", colnames(x))
    function() logLik(vglm(formula, cumulative(reverse = TRUE), data, constraints = constraints))
  },
  binom2.or = function(data = data.frame(y, z = drop(read("z")), x)) {
    force(data)
    function() logLik(vglm(cbind(y, z) ~ ., binom2.or(zero = NULL), data))
  }
)

task <- arguments[2]
extra <- if (task != "single") read("extra")
count <- if (task != "single") ncol(extra) else 1
case <- function(peer, i) switch(task,
  single = if (peer %in% names(singles)) singles[[peer]]() else fitters[[peer]](x, y),
  rows = { own_x <- x[extra[, i], , drop = FALSE]; own_y <- y[extra[, i]]; fitters[[peer]](own_x, own_y) },
  columns = { own_x <- cbind(x, candidate = extra[, i]); fitters[[peer]](own_x, y) },
  weights = { own <- extra[, i]; fitters[[peer]](x, y, own) }
)
timed <- function(peer, cases) {
  seconds <- 0
  values <- vapply(cases, function(i) {
    call <- case(peer, i)
    start <- Sys.time()
    value <- call()
    seconds <<- seconds + as.numeric(Sys.time() - start, units = "secs")
    value
  }, 0)
  c(seconds, values)
}

peers <- arguments[-(1:2)]
if (task != "single") {
  # A trial on a few cases picks the fastest peer, which then does them all.
  trial <- function(peer) { timed(peer, 1); timed(peer, seq_len(min(count, 30)))[1] }
  peers <- peers[which.min(sapply(peers, trial))]
}
for (peer in peers) {
  runs <- list(timed(peer, seq_len(count)))
  while (task == "single" && length(runs) < 20 && sum(sapply(runs, `[`, 1)) < 8) runs <- c(runs, list(timed(peer, 1)))
  warm <- if (length(runs) > 1) runs[-1] else runs
  cat(peer, format(c(median(sapply(warm, `[`, 1)), runs[[1]][-1]), digits = 15), "\n")
}
