"""The pages about many things at once: tasks, sandboxes, usage, models and the queue."""
