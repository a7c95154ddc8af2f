"""The RPCs of the sandbox service."""
