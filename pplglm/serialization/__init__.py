"""Serialize a fit as JSON, without its data rows. docs/saving.md defines the format."""
