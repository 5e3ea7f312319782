# Times one fit with group effects: Rscript groups.R <tool> <csv> <family> <formula> <factors> <points>
arguments <- commandArgs(trailingOnly = TRUE)
tool <- arguments[1]
family <- arguments[3]
formula <- as.formula(arguments[4])
suppressMessages(library(tool, character.only = TRUE))
data <- read.csv(arguments[2], stringsAsFactors = TRUE)
for (name in strsplit(arguments[5], ",")[[1]]) data[[name]] <- factor(data[[name]])

fit <- function(rows) {
  if (tool == "glmmTMB") {
    linear <- family == "linear"
    glmmTMB(formula, rows, if (linear) gaussian() else binomial(), REML = linear)
  } else if (family == "linear") {
    lmer(formula, rows)
  } else {
    glmer(formula, rows, binomial(), nAGQ = as.integer(arguments[6]))
  }
}
invisible(try(suppressWarnings(fit(head(data, 2000))), silent = TRUE)) # loads what it needs
seconds <- system.time(vcov(result <- fit(data)))[["elapsed"]]
if (seconds < 10) seconds <- min(seconds, system.time(vcov(fit(data)))[["elapsed"]])
cat(seconds, format(as.numeric(logLik(result)), digits = 12), "\n")
