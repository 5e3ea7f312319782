"""The functions that are minimized or sampled: a regression's joint density, or a user's model."""
