"""Decides when and where tasks run, and deletes what is due."""
