"""The labels that both services know."""

LEASE_LABEL = "workcell.lease"
"""Marks a checkpoint that must not outlast its task."""
