"""Select lam along ridge and lasso paths, by leave-one-out loss, evidence or cross-validation."""
