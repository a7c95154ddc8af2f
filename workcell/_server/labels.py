"""The labels that both services know."""

LEASE_LABEL = "workcell.lease"
"""Marks a checkpoint that must not outlast its task."""
EVICTABLE_LABEL = "workcell.evictable"
"""Marks a checkpoint that is deleted when its tenant's quota has no room for a newer one."""
