"""Benchmarks against other libraries. Run ``python -m benchmarks.NAME`` on an idle machine."""
