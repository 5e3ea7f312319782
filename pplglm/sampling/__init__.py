"""Posterior sampling, by the cheapest method that is valid for the model."""
