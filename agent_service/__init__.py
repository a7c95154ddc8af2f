"""The agent service: tasks, their journal, the model and the tools."""
