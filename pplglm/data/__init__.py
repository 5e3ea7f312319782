"""Convert a table or an array to validated columns."""
