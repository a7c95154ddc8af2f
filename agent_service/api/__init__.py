"""The doors to the agent service."""
