"""Workcell as an MCP server."""
