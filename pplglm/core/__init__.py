"""Errors, checks, JAX settings and the parameter layout, which every other package uses."""
