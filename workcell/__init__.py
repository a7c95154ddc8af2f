"""Workcell: a coding agent and a command sandbox, as gRPC services."""
