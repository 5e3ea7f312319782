"""Parse a formula into terms, and encode those terms as design matrix columns."""
