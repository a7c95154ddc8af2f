"""Runs one task: model turns, tool calls, and its completion."""
