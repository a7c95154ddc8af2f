"""Measurements, beside peers and in one run. docs/performance.md has the figures."""
