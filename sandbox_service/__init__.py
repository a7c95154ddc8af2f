"""The sandbox service: untrusted commands in locked-down containers."""
