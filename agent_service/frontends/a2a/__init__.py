"""Workcell as an A2A agent."""
