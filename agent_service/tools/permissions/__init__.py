"""Decides which tool calls may run."""
