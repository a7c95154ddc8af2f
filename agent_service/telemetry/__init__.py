"""What the agent service tells the outside about its work: traces, metrics and the webhook."""
