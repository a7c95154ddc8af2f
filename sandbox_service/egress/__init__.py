"""The one way out to the network, for sandboxes and for Fetch."""
