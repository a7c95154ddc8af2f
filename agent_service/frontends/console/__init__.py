"""The web console: pages that make the same RPCs as every other front end."""
