"""HTTP, MCP and A2A. Each translates onto the gateway's RPCs, and holds no rule of its own."""
