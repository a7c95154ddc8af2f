"""The tools of the operator's MCP servers."""
