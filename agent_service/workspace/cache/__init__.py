"""The setup cache: checkpoints of sandboxes in which only the caller's own setup has run."""
