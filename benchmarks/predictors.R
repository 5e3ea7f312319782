# Times one fit with its standard errors: Rscript predictors.R <package> <csv> <call>
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(arguments[1], character.only = TRUE))
data <- read.csv(arguments[2])
fit <- function(rows) eval(parse(text = arguments[3]))

invisible(fit(head(data, 2000))) # loads what it needs
seconds <- system.time(vcov(result <- fit(data)))[["elapsed"]]
for (run in seq_len(2 * (seconds < 10))) {
  seconds <- min(seconds, system.time(vcov(fit(data)))[["elapsed"]])
}
cat(seconds, format(as.numeric(logLik(result)), digits = 12), "\n")
