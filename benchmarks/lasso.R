# Times glmnet's path: Rscript lasso.R <folder> <rows> <family> <thresh>. Files are raw doubles.
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(glmnet))
setwd(arguments[1])
numbers <- function(name) readBin(name, "double", file.size(name) / 8)
X <- matrix(numbers("X"), as.integer(arguments[2]))
y <- numbers("y")
alphas <- numbers("alphas")
glmnet.control(fdev = 0, devmax = 1, thresh = as.numeric(arguments[4]), maxit = 1e7)
fit <- function() {
  glmnet(X, y, arguments[3], lambda = alphas, standardize = FALSE,
         thresh = as.numeric(arguments[4]), maxit = 1e7)
}
seconds <- system.time(result <- fit())[["elapsed"]]
if (seconds < 3) seconds <- min(seconds, system.time(fit())[["elapsed"]])
writeBin(c(seconds, as.vector(result$beta)), "result")
