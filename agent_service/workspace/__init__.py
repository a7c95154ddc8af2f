"""A task's sandboxes, their set-up, and the patch."""
