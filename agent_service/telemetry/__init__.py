"""What the agent service tells the outside about its work: traces and metrics."""
