"""Copies a sandbox's files exactly: into an archive and back, or from one folder to another."""
