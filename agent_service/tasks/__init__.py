"""Tasks: their journal, their loop, and who runs them."""
