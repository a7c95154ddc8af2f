"""The connection to a sandbox's guest."""
