"""What runs a sandbox's container."""
