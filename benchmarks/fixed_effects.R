# Times fixest on one thread and on two: Rscript fixed_effects.R <directory> <formula> <family>
# Each file in the directory is a column of doubles. Prints the seconds, a slope and its error.
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(fixest))
paths <- list.files(arguments[1], full.names = TRUE)
data <- setNames(lapply(paths, \(path) readBin(path, "double", file.size(path) / 8)), basename(paths))
data <- as.data.frame(data)
for (name in c("worker", "firm", "product")) data[[name]] <- as.integer(data[[name]])
fit <- if (arguments[3] == "linear") feols else fepois
seconds <- c()
for (threads in c(2, 1, 2, 1)) {
  if (sum(seconds) > 10) break
  seconds <- c(seconds, system.time(
    result <- coeftable(fit(as.formula(arguments[2]), data, vcov = ~firm, nthreads = threads, notes = FALSE))
  )[["elapsed"]])
}
cat(min(seconds), format(result[1, 1:2], digits = 12), "\n")
