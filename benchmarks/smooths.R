# Times each of mgcv's routes: Rscript smooths.R <csv> <formula> <family> <route>...
# Prints a line for each: its name, seconds and edf.
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(mgcv))
data <- read.csv(arguments[1], stringsAsFactors = TRUE)
formula <- as.formula(arguments[2])
routes <- list(
  gam = function(rows) gam(formula, arguments[3], rows, method = "REML"),
  bam = function(rows) bam(formula, arguments[3], rows),
  discrete = function(rows) bam(formula, arguments[3], rows, discrete = TRUE),
  discrete_2_threads = function(rows) bam(formula, arguments[3], rows, discrete = TRUE, nthreads = 2)
)
for (name in arguments[-(1:3)]) {
  invisible(routes[[name]](head(data, 1000))) # loads what it needs
  seconds <- system.time(result <- routes[[name]](data))[["elapsed"]]
  for (run in seq_len(if (seconds < 1) 4 else if (seconds < 5) 1 else 0)) {
    seconds <- min(seconds, system.time(routes[[name]](data))[["elapsed"]])
  }
  cat(name, seconds, sum(result$edf), "\n")
}
