# The analysis of everyday.py, with the ordinal package.
library(ordinal)
d <- read.csv(commandArgs(TRUE)[1], stringsAsFactors = TRUE)
d$y <- ordered(d$y)
fits <- list(
  clm(y ~ arm + x0 + x1 + region, data = d),
  clm(y ~ arm + x0 + x1 + region, data = d, link = "probit"),
  clm(y ~ x0 + x1 + region, nominal = ~arm, data = d),
  clm(y ~ arm + x0 + x1 + region, scale = ~arm, data = d)
)
for (fit in fits) {
  print(summary(fit))
  print(predict(fit, head(d[names(d) != "y"], 5))$fit)
}
for (fit in head(fits, as.integer(commandArgs(TRUE)[2]))) {
  print(confint(fit))
  print(drop1(fit, test = "Chisq"))
}
print(nominal_test(fits[[1]]))
print(anova(fits[[1]], fits[[3]]))
print(anova(fits[[1]], fits[[4]]))
cat("loglik", format(sapply(fits, logLik), digits = 12), "\n")
