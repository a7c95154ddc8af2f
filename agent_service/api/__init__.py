"""AgentService's RPCs, and the checks that a request must pass."""
