"""The objective of a user-defined NumPyro model."""
