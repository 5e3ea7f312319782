"""What users hold and read: fits, tables, predictions, plots and ArviZ data."""
