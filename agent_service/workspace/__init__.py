"""A task's sandboxes, their setup, and the patch."""
