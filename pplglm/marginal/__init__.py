"""Mixed models: estimate the covariances of random effects by marginal likelihood."""
