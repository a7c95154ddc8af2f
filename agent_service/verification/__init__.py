"""Decides whether a patch would pass the caller's checks after the merge."""
