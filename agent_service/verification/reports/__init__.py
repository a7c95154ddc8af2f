"""Reads what a check's test runners report, and compares two runs test by test."""
