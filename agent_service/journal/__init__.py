"""A task's events, and the state that they fold into."""
