"""A task's page, and the form that starts a task."""
