"""Measurements, beside peers and in one run. docs/reference/performance.md has the figures."""
