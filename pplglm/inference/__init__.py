"""Covariances, Wald tests and profile likelihoods of an estimate."""
